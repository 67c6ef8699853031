"""Sphinx configuration. autodoc imports the package, because docstrings and signatures are completed at import time."""

import inspect

from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

import imbal_spark
from imbal_spark.ml.params import ParamWithDefault

project = "imbal_spark"
release = imbal_spark.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["templates"]
exclude_patterns = ["templates"]
default_role = "py:obj"  # `name` in a docstring is code, and a link if the reference has that name
myst_heading_anchors = 3
smartquotes = False  # quoted values in docstrings are Python strings
add_module_names = False
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
napoleon_use_ivar = True
html_theme = "furo"
html_show_copyright = False
html_copy_source = False

# Other modules of the package call these members. Users do not.
INTERNAL_MEMBERS = {
    *("add_output_columns", "estimate_counts", "get_explicit_params", "list_steps", "profile_input"),
    *("validate_params", "get_classifier", "get_threshold_criterion", "get_state", "from_state"),
    *("add_seconds", "save_audit_row", "save_files", "time_phase"),
}


def skip_member(app, object_type, name, member, is_skipped, options):
    """Omit internal members, and each `Param`, which the parameter list describes already."""
    is_sampler_guard = getattr(member, "__qualname__", "") == "Sampler.fit"  # it only raises an error
    return True if name in INTERNAL_MEMBERS or isinstance(member, ParamWithDefault) or is_sampler_guard else None


def format_class_signature(app, object_type, name, cls, options, signature, return_annotation):
    """Use `__init__`, where autodoc would use the `(*args, **params)` of `Sampler.__new__`."""
    if object_type != "class" or issubclass(cls, dict):
        return None
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    return stringify_signature(inspect.Signature(parameters), show_annotation=False), None


def check_public_names(app, environment):
    documented_names = environment.domains["py"].objects
    for name in imbal_spark.__all__:
        if f"imbal_spark.{name}" not in documented_names:
            logging.getLogger(__name__).warning(f"imbal_spark.{name} is missing from docs/reference.rst.")


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-signature", format_class_signature)
    app.connect("env-check-consistency", check_public_names)
