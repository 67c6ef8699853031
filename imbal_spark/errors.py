"""The package's exception types, and parameter validators that raise them."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from imbal_spark.masking import mask_urls

_MAX_LISTED_NAMES = 30


class ImbalSparkError(ValueError):
    """The input or a parameter is invalid. The message gives the cause and how to correct it."""

    def __init__(self, message: str) -> None:
        super().__init__(mask_urls(message))


class TargetBusyError(ImbalSparkError):
    """Another run is writing the same target. A retry may succeed."""


class MissingInputError(ImbalSparkError):
    """The rows of a job's input have not arrived. A retry may succeed."""


def create_unknown_name_error(category: str, name: Any, valid_names: Iterable[Any]) -> ImbalSparkError:
    """Return an error that says that `name` is no valid `category`, and suggests the closest of `valid_names`."""
    names = {str(valid_name).lower(): str(valid_name) for valid_name in valid_names}
    matches = difflib.get_close_matches(str(name).lower(), names, n=1)
    suggestion = f' Did you mean "{names[matches[0]]}"?' if matches else ""
    choices = ", ".join(list(names.values())[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
    return ImbalSparkError(f'Unknown {category} "{name}".{suggestion} Choose from: {choices}.')


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in list(choices):
        raise create_unknown_name_error(name, value, choices)


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ImbalSparkError(f"{name} must be true or false, not {value!r}.")


def check_integer(name: str, value: Any, minimum: int = 1, maximum: int = 2**63 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ImbalSparkError(f"{name} must be an integer from {minimum:,} to {maximum:,}, not {value!r}.")


def check_seed(value: Any) -> None:
    check_integer("random_state", value, 0, 2**31 - 1)


def check_number(
    name: str, value: Any, minimum: float = 0, maximum: float = math.inf, *, excludes_minimum: bool = False
) -> None:
    """Require a finite number in [`minimum`, `maximum`], or in (`minimum`, `maximum`] with `excludes_minimum`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum) or (excludes_minimum and number == minimum):
        lower_limit = f"{'above' if excludes_minimum else 'of at least'} {minimum:g}"
        upper_limit = f" and at most {maximum:g}" if math.isfinite(maximum) else ""
        raise ImbalSparkError(f"{name} must be a number {lower_limit}{upper_limit}, not {value!r}.")


def format_label(label: Any) -> str:
    """Return `label` as text that is the same for an integer and the equal float."""
    return str(label).lower() if isinstance(label, bool) else str(label).removesuffix(".0")


def find_class_index(label: Any, classes: list[Any], param_name: str) -> int:
    """Return the index of `label` in `classes`. Its text matches too, because the keys of a TOML table are text."""
    for value, candidates in ((label, classes), (format_label(label), list(map(format_label, classes)))):
        if value in candidates:
            return candidates.index(value)
    raise create_unknown_name_error(f"class in {param_name}:", label, classes)
