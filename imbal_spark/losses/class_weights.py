"""Resolves class weights, and other per-class parameters, to an array in class order."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError, check_choice, check_number, find_class_index

PerClass = float | Sequence[float] | Mapping[Any, float]
WEIGHTING_SCHEMES = ("balanced", "sqrt", "effective")


def cap_extreme_weights(weights: Array) -> Array:
    """Cap `weights` so that no single row outweighs the lightest 95% of the rows together."""
    ascending = np.sort(weights[weights > 0])
    return np.minimum(weights, ascending[: int(np.ceil(0.95 * len(ascending)))].sum())


def resolve_per_class_values(param_name: str, param: PerClass, classes: list[Any], default: float) -> Array:
    """`param` is a scalar, a list in the order of `classes`, or a dict by label, whose omitted labels get `default`."""
    if isinstance(param, Mapping):
        values = [default] * len(classes)
        for label, value in param.items():
            values[find_class_index(label, classes, param_name)] = value
    else:
        values = list(param) if isinstance(param, list | tuple | np.ndarray) else [param] * len(classes)  # type: ignore[list-item]
    if len(values) != len(classes):
        raise ImbalSparkError(f"{param_name} has {len(values)} values for {len(classes)} classes. Pass one per class.")
    for value in values:
        check_number(param_name, value)
    return np.array(values, float)


def resolve_alpha(
    alpha: PerClass | None, classes: list[Any], positive_index: int = 1, param_name: str = "alpha"
) -> Array:
    """With two classes, a scalar `alpha` weights the positive class and 1 - `alpha` the other (Lin et al., 2017)."""
    if isinstance(alpha, Real) and len(classes) == 2:
        check_number(f"{param_name}, as a single number,", alpha, 0, 1)
        return np.where(np.arange(2) == positive_index, float(alpha), 1 - float(alpha))
    return resolve_per_class_values(param_name, 1.0 if alpha is None else alpha, classes, 1.0)


def compute_class_weights(
    scheme: str | PerClass | None,
    classes: list[Any],
    class_sizes: Array,
    positive_index: int,
    beta: float = 0.9999,
    param_name: str = "alpha",
) -> Array:
    """`scheme` is one of WEIGHTING_SCHEMES, normalized to a mean row weight of 1, or a value for `resolve_alpha`.

    "effective" uses the effective number of samples with parameter `beta` (Cui et al., 2019).
    """
    if not isinstance(scheme, str):
        return resolve_alpha(scheme, classes, positive_index, param_name)
    check_choice(param_name, scheme, WEIGHTING_SCHEMES)
    check_number("beta", beta, 0, 1 - 1e-12)
    sizes = np.where(class_sizes > 0, class_sizes, 1.0)
    weights = 1 / {"balanced": sizes, "sqrt": np.sqrt(sizes), "effective": 1 - beta**sizes}[scheme]
    return weights * class_sizes.sum() / (weights @ class_sizes)
