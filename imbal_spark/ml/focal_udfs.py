"""Focal loss, its weight and its derivatives, as pandas UDFs."""

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import Column
from pyspark.sql import functions as F

from imbal_spark.arrays import Array
from imbal_spark.data.column_types import ROLE_METADATA
from imbal_spark.errors import ImbalSparkError, check_number
from imbal_spark.inference.encoder import convert_arrays_to_matrix, convert_vectors_to_matrix
from imbal_spark.losses.class_weights import PerClass, resolve_alpha, resolve_per_class_values
from imbal_spark.losses.focal import FocalLossTerms, add_reference_margin, convert_to_margins
from imbal_spark.runtime import sql
from imbal_spark.signatures import document_params

ColumnOrName = str | Column

_add_param_docs = document_params(
    probability="The probability of label 1 (or true), or an array or vector with one probability for each class.",
    margin="The log odds of label 1 (or true), or an array or vector with one margin for each class.",
    label="The label: 0 to K-1 or a boolean, unless `classes` is given. A null in either column gives null.",
    alpha="Class weights: a list, a dict by label, or for two classes the weight of label 1, where 0 gets 1 - alpha.",
    gamma="The focusing exponent: a number, a list, or a dict by label.",
    from_margins="Whether `probability` contains margins.",
    classes="The labels, in the order of the array or vector.",
    positive="Whether to return a substitute that is never negative, as a learner needs.",
)


@_add_param_docs
def focal_loss(
    probability: ColumnOrName,
    label: ColumnOrName,
    *,
    alpha: PerClass | None = None,
    gamma: PerClass = 2.0,
    from_margins: bool = False,
    classes: Sequence[Any] | None = None,
) -> Column:
    """Return `-alpha * (1 - p) ** gamma * log(p)`, where p is the probability of the row's class (Lin et al., 2017).

    >>> df = spark.createDataFrame([(0.9, 1), (0.9, 0)], "p double, label int")
    >>> [round(row[0], 4) for row in df.select(focal_loss("p", "label", gamma=2)).collect()]
    [0.0011, 1.8651]
    """
    return _build_column("focal_loss", attrgetter("loss"), probability, label, alpha, gamma, from_margins, classes)


@_add_param_docs
def focal_weight(
    probability: ColumnOrName,
    label: ColumnOrName,
    *,
    alpha: PerClass | None = None,
    gamma: PerClass = 2.0,
    from_margins: bool = False,
    classes: Sequence[Any] | None = None,
) -> Column:
    """Return `alpha * (1 - p) ** gamma`: a row weight for a second fit, which is high where the first was wrong."""
    get_term = attrgetter("focal_weight")
    return _build_column("focal_weight", get_term, probability, label, alpha, gamma, from_margins, classes)


@_add_param_docs
def focal_gradient(
    margin: ColumnOrName,
    label: ColumnOrName,
    *,
    alpha: PerClass | None = None,
    gamma: PerClass = 2.0,
    classes: Sequence[Any] | None = None,
) -> Column:
    """Return the derivative of focal loss in the margin: a number for two classes, an array if `classes` has more."""
    return _build_column("focal_gradient", attrgetter("gradient"), margin, label, alpha, gamma, True, classes, True)


@_add_param_docs
def focal_hessian(
    margin: ColumnOrName,
    label: ColumnOrName,
    *,
    alpha: PerClass | None = None,
    gamma: PerClass = 2.0,
    classes: Sequence[Any] | None = None,
    positive: bool = False,
) -> Column:
    """Return the second derivative of focal loss, in the shape of `focal_gradient`. It can be negative."""
    get_term = methodcaller("compute_hessian_diagonal", positive)
    return _build_column("focal_hessian", get_term, margin, label, alpha, gamma, True, classes, True)


def _convert_to_matrix(values: pd.Series | pd.DataFrame) -> Array:
    """Convert numbers, arrays or ML vectors, which a UDF receives as a frame of their fields."""
    first = values.dropna(how="all").head(1)
    if isinstance(values, pd.DataFrame):
        width = len(first["values"].iloc[0]) if len(first) and first["type"].iloc[0] else first["size"].max()
        return convert_vectors_to_matrix(values, int(width) if len(first) else 1)
    if not len(first) or not hasattr(first.iloc[0], "__len__"):
        return values.to_numpy(np.float64, na_value=np.nan)[:, None]
    if isinstance(first.iloc[0], str):
        raise ImbalSparkError(
            f"Probabilities and margins must be numbers, not text such as {first.iloc[0]!r}. Cast them."
        )
    return convert_arrays_to_matrix(values, len(first.iloc[0]), "probability")


def _compute_margins(values: Array, from_margins: bool) -> Array:
    if from_margins:
        return add_reference_margin(np.clip(values, -1e100, 1e100))
    if ((values < 0) | (values > 1)).any():
        raise ImbalSparkError(
            f"Probabilities range from {values.min():g} to {values.max():g}. For margins, set from_margins=True."
        )
    return convert_to_margins(np.hstack([1 - values, values]) if values.shape[1] == 1 else values)


def _build_column(
    name: str,
    get_term: Callable[[FocalLossTerms], Array],
    scores: ColumnOrName,
    label: ColumnOrName,
    alpha: PerClass | None,
    gamma: PerClass,
    from_margins: bool,
    classes: Sequence[Any] | None,
    is_per_class: bool = False,
) -> Column:
    """Return the column `name`. With `is_per_class`, `get_term` returns [row, class] instead of [row]."""
    for param_name, value in (("alpha", alpha), ("gamma", gamma)):
        if not isinstance(value, list | tuple | dict | np.ndarray | None):
            check_number(param_name, value)
    if classes is None and isinstance(alpha, dict) and all(isinstance(key, str) for key in alpha):
        classes = sorted(alpha)
    classes = None if classes is None else list(classes)
    returns_array = is_per_class and len(classes or ()) > 2

    def compute_term(scores: pd.Series, label: pd.Series) -> pd.Series:
        matrix, output = _convert_to_matrix(scores), pd.Series(None, scores.index, object if returns_array else float)
        is_valid = ~np.isnan(matrix).any(axis=1) & label.notna().to_numpy()
        if not is_valid.any():
            return output
        if classes and matrix.shape[1] == 1:
            raise ImbalSparkError(
                f"{name} cannot determine which of classes={list(classes)} a single number refers to. Pass the vector, "
                "or pass the label as a boolean that is true for that class."
            )
        margins = _compute_margins(matrix[is_valid], from_margins)
        labels = list(classes or range(margins.shape[1]))
        y = pd.Index(labels).get_indexer(label[is_valid] if classes else pd.to_numeric(label[is_valid], "coerce") * 1)
        if (y < 0).any() or len(labels) != margins.shape[1] or (is_per_class and not returns_array and len(labels) > 2):
            raise ImbalSparkError(
                f"{name} got {margins.shape[1]} values per row and the labels {label[is_valid].unique()[:5].tolist()}. "
                "List every label, in the order of the values, in `classes`."
            )
        alphas, gammas = resolve_alpha(alpha, labels), resolve_per_class_values("gamma", gamma, labels, 2.0)
        term = get_term(FocalLossTerms.from_margins(margins, y, alphas[y], gammas[y]))
        output[is_valid] = (
            pd.Series(list(term), output.index[is_valid]) if returns_array else term[:, 1] if is_per_class else term
        )
        return output

    udf = F.pandas_udf(compute_term, "array<double>" if returns_array else "double")  # type: ignore[attr-defined]
    return udf(sql.get_column(scores), sql.get_column(label)).alias(name, metadata={ROLE_METADATA: "output"})
