"""The order of the classes: which is rare, which is positive, and where each is in a model's output."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.profile import MAX_CLASSES, TableProfile
from imbal_spark.data.view import TableView
from imbal_spark.errors import find_class_index, format_label
from imbal_spark.runtime import sql

# Of the labels 0 and 1 (or false and true), 0 is positive by default only below this fraction. The positive class
# would otherwise alternate between two retrainings on a nearly balanced table.
_MAX_POSITIVE_ZERO_FRACTION = 0.4
_PRECHECK_ROW_COUNT = 100  # enough to rule out nearly every column


@dataclass(frozen=True)
class LabelMapping:
    label_col: str | None
    classes: list[Any]  # sorted, as plain Python values
    prediction_type: str
    class_order_by_rarity: list[int]  # by the class sizes before resampling
    positive_index: int

    @staticmethod
    def from_profile(view: TableView, profile: TableProfile, pos_label: Any = None) -> "LabelMapping":
        classes = [label if isinstance(label, bool | str | float) else int(label) for label in profile.classes]
        sizes = profile.original_sizes.real_by_class.astype(np.float32)  # rounded, so that equal sizes tie
        class_order = np.argsort(sizes, kind="stable").tolist()
        if pos_label is not None:
            positive_index = find_class_index(pos_label, classes, "pos_label")
        elif classes == [0, 1]:
            positive_index = int(sizes[0] >= _MAX_POSITIVE_ZERO_FRACTION * sizes.sum())
        else:
            positive_index = 1 if len(classes) == 2 and sizes[0] == sizes[1] else class_order[0]
        # Spark's evaluators require a double, which can represent only the labels 0 to K-1.
        is_indexed = not isinstance(classes[0], bool | str) and classes == list(range(len(classes)))
        label_col = view.params.label_col
        prediction_type = "double" if is_indexed else view.get_type(str(label_col)).simpleString()
        return LabelMapping(label_col, classes, prediction_type, class_order, positive_index)

    def find_output_indices(
        self, output_classes: list[Any] | None, indexer_levels: list[str] | None = None
    ) -> list[int]:
        """Return the index of each class in a model's probability vector.

        `output_classes` are the model's classes, or None for a Spark ML model, whose labels are indices.
        `indexer_levels` are given if the model was fitted on a StringIndexer's output for this label.
        """
        labels = self.classes
        if indexer_levels:
            labels = [find_class_index(label, indexer_levels, "the indexed label") for label in labels]
        if output_classes is None:
            return [int(label) for label in labels]
        return [find_class_index(label, output_classes, "the label, which the model lacks") for label in labels]


def get_indexer_levels(field: T.StructField) -> list[str]:
    """Return the value of each index if a StringIndexer wrote this column, and otherwise an empty list."""
    return [level for level in field.metadata.get("ml_attr", {}).get("vals", []) if level != "__unknown"]


def find_label_aliases(df: DataFrame, label_col: str, classes: list[Any], candidates: list[str]) -> list[str]:
    """Return those `candidates` that are a StringIndexer's output for the label, or its input."""
    schema, conditions, labels = df.schema, {}, set(map(format_label, classes))
    for name in candidates:
        levels = get_indexer_levels(schema[name])
        if 0 < len(levels) <= MAX_CLASSES and labels <= set(map(format_label, levels)):
            conditions[name] = _decode_index(schema[name]) == sql.get_column(label_col).cast("string")
    if get_indexer_levels(schema[label_col]):
        df = df.withColumn("imbal_level", _decode_index(schema[label_col]))
        scalars = (name for name in candidates if isinstance(schema[name].dataType, T.StringType | T.NumericType))
        conditions = {
            name: F.col("imbal_level") == sql.get_column(name).cast("string") for name in scalars
        } | conditions
    if conditions:
        precheck = df.limit(_PRECHECK_ROW_COUNT).select(*map(F.bool_and, conditions.values())).collect()[0]
        conditions = {name: conditions[name] for name, is_equal in zip(conditions, precheck) if is_equal is not False}
    results = df.select(*map(F.bool_and, conditions.values())).collect()[0] if conditions else ()
    return [name for name, is_equal in zip(conditions, results) if is_equal]


def _decode_index(field: T.StructField) -> Column:
    index = F.expr(f"try_cast({sql.quote_identifier(field.name)} as int)")
    return F.get(F.array(*map(F.lit, get_indexer_levels(field))), index)
