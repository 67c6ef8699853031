"""Builds the parameter section of a docstring, so that each parameter is documented once and `help` shows them all."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])


def insert_param_docs(docstring: str | None, docs: Mapping[str, str]) -> str:
    """Return `docstring` with an "Args" section for `docs` before its examples."""
    description, prompt, examples = inspect.cleandoc(docstring or "").partition(">>>")
    entries = [
        textwrap.fill(f"{name}: {doc}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, doc in docs.items()
    ]
    example_section = ["", "Examples:", textwrap.indent(prompt + examples, " " * 4)] if prompt else []
    return "\n".join([description.rstrip(), "", "Args:", *entries, *example_section])


def document_params(*shared_docs: Mapping[str, str], **docs: str) -> Callable[[Function], Function]:
    """Return a decorator that documents each parameter of a function from `docs`, or else from `shared_docs`."""

    def add_section(function: Function) -> Function:
        all_docs = {name: doc for mapping in (*shared_docs, docs) for name, doc in mapping.items()}
        names = inspect.signature(function).parameters
        function.__doc__ = insert_param_docs(function.__doc__, {name: all_docs[name] for name in names})
        return function

    return add_section
