"""Reads a scored table as the matrix that a MetricsAggregator takes, whichever model scored it."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, view_as_float64
from imbal_spark.data.class_counts import IS_REAL_SQL
from imbal_spark.data.column_roles import ColumnParams
from imbal_spark.data.column_types import get_column_type, get_feature_type, to_spark_frame
from imbal_spark.data.derived_features import derive_array
from imbal_spark.data.label_mapping import LabelMapping, find_label_aliases, get_indexer_levels
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.data.view import TableView
from imbal_spark.errors import ImbalSparkError, find_class_index, format_label
from imbal_spark.metrics.scores import MetricsAggregator
from imbal_spark.runtime.packed_rows import PackedRows
from imbal_spark.runtime.spark_errors import logger


@dataclass(frozen=True)
class ScoredRows:
    aggregator: MetricsAggregator
    table: ProfiledTable
    columns: list[Column]  # of `real_rows`: class, predicted class, weight, and a probability for each class
    output_indices: Array  # of each of the table's classes
    probability_col: str

    @property
    def real_rows(self) -> DataFrame:
        return self.table.rows.where(IS_REAL_SQL)

    def pack_rows(self, *extra_longs: Column) -> PackedRows:
        """Return the rows as the floats that a MetricsAggregator takes, and then `extra_longs`."""
        output_indices, probability_col, width = self.output_indices, self.probability_col, len(self.columns)

        def convert_chunk(chunk: Array) -> Array:
            rows = view_as_float64(chunk)[:, :width]
            if np.isnan(rows).any() or rows[:, 3:].min() < 0 or rows[:, 3:].max() > 1 + 1e-9:
                raise ImbalSparkError(
                    f'"{probability_col}" must be between 0 and 1, and each prediction must be a class, in every '
                    "labeled row. Filter the rows where they are null, or name other columns."
                )
            rows[:, 0] = output_indices[rows[:, 0].astype(int)]
            rows[:, 1] = np.where(rows[:, 1] < 0, rows[:, 3:].argmax(axis=1), rows[:, 1])
            return chunk

        frame = self.real_rows.select(*self.columns, *extra_longs)
        return PackedRows.from_frame(frame).map_chunks(convert_chunk, len(frame.columns))

    def select_ranked_rows(self, group_hash: Column) -> DataFrame:
        """Return the input of `sum_top_rows`."""
        positive_index = self.aggregator.positive_index
        is_positive = F.col("imbal_class").isin(np.flatnonzero(self.output_indices == positive_index).tolist())
        rows = self.real_rows.select(group_hash, self.columns[3 + positive_index], is_positive, self.columns[2])
        return rows.toDF("group_hash", "score", "is_positive", "weight")


def read_scored_rows(
    df: DataFrame,
    label_col: str,
    probability_col: str,
    prediction_col: str | None,
    weight_col: str | None,
    pos_label: Any,
) -> ScoredRows:
    """Return the real, labeled rows of `df`. The parameters are those of `evaluate`."""
    df = to_spark_frame(df)
    if probability_col == "probability" and probability_col not in df.columns:  # the score job writes no vector
        probability_col = next((name for name in ("model_score", "score") if name in df.columns), probability_col)
    probability_type = get_column_type(df.schema, probability_col, "column in probability_col:")
    if (feature_type := get_feature_type(probability_type)) not in ("number", "sequence"):
        raise ImbalSparkError(f'"{probability_col}" must contain numbers, arrays or vectors. Check probability_col.')
    params = ColumnParams(label_col=label_col, weight_col=weight_col)
    view = (table := profile_table(df, params, infers_features=False, infers_keys=False)).view
    table.profile.require_weights(view, in_every_class=False)
    if not table.counts.real.any():
        raise ImbalSparkError("Every labeled row is synthetic. Evaluate on real rows.")
    if table.profile.state.is_present:
        logger.warning(
            "A sampler removed rows from this table, which can bias the metrics. Evaluate on untouched rows."
        )
    metadata, labels = df.schema[probability_col].metadata, LabelMapping.from_profile(view, table.profile)
    values, is_scalar = derive_array(view.get_column(probability_col), probability_type), feature_type == "number"

    if "classes" in metadata:
        model_classes = json.loads(metadata["classes"])
    else:  # Spark's classifiers number the classes from 0, and a fold may lack some
        length = len(labels.classes) if is_scalar else view.internal_df.select(F.array_size(values)).take(1)[0][0] or 0
        model_classes = list(range(length))
    if not (classes := _resolve_indexed_classes(view, labels, model_classes, metadata.get("label"))):
        is_sorted_order = "classes" not in metadata and len(model_classes) == len(labels.classes)
        classes = model_classes = labels.classes if is_sorted_order else model_classes
    if len(classes) < 2 or (is_scalar and len(classes) > 2):
        raise ImbalSparkError(
            f'The label has {len(classes)} classes and "{probability_col}" does not give a probability for each '
            "of two or more. Check label_col and probability_col."
        )
    output_indices = np.array(labels.find_output_indices(classes))
    positive_index = metadata.get("positive", output_indices[labels.positive_index])
    positive_index = positive_index if pos_label is None else find_class_index(pos_label, classes, "pos_label")
    if is_scalar and "positive" not in metadata and pos_label is None and classes == [0, 1] and positive_index == 0:
        raise ImbalSparkError(
            f'Class {classes[1]!r} is the majority, so it is ambiguous which class "{probability_col}" is the '
            "probability of. Name it in pos_label."
        )

    scalar_index = metadata.get("positive", positive_index)
    probabilities = [
        (values if k == scalar_index else 1 - values) if is_scalar else values[k] for k in range(len(classes))
    ]
    predicted_index = _build_predicted_index(view, prediction_col, classes, model_classes)
    columns = [F.col("imbal_class"), predicted_index, F.expr(view.weight_sql), *probabilities]
    aggregator, doubles = MetricsAggregator(classes, int(positive_index)), [one.cast("double") for one in columns]
    return ScoredRows(aggregator, table, doubles, output_indices, probability_col)


def _build_predicted_index(view: TableView, name: str | None, classes: list[Any], model_classes: list[Any]) -> Column:
    """Return the index of the prediction in `classes`: null if it is no class, and -1 if there is no such column."""
    if not name or (name == "prediction" and name not in view.sql_names):
        return F.lit(-1)
    data_type = get_column_type(view.schema, name, "column in prediction_col:")
    is_numeric = get_feature_type(data_type) == "number"
    if is_numeric and isinstance(model_classes[0], str):
        raise ImbalSparkError(
            f'"{name}" has indices of the classes of "{view.params.label_col}", and their order is unknown. Keep the '
            "StringIndexer's output column, or pass it as label_col."
        )
    values = F.array(*(F.lit(label).cast(data_type) for label in (model_classes if is_numeric else classes)))
    position = F.call_function("array_position", values, view.get_column(name))
    return F.when(position > 0, position - 1)


def _resolve_indexed_classes(
    view: TableView, labels: LabelMapping, model_classes: list[Any], model_label_col: str | None
) -> list[Any]:
    """Return the label of each of `model_classes` if the model was fitted on a StringIndexer's output for the label.

    Only this package's models record `model_label_col`. Otherwise return an empty list.
    """
    label_col, schema = str(labels.label_col), view.schema
    candidates = [
        field.name
        for field in schema
        if field.name != label_col and (field.name == model_label_col if model_label_col else get_indexer_levels(field))
    ]
    for name in find_label_aliases(view.df, label_col, labels.classes, candidates):
        if not (levels := get_indexer_levels(schema[name])):
            if all(format_label(level) == str(k) for k, level in enumerate(get_indexer_levels(schema[label_col]))):
                break
            raise ImbalSparkError(
                f'The model was fitted on "{name}", which "{label_col}" indexes differently. Pass label_col="{name}".'
            )
        labels_by_index = dict(zip(labels.find_output_indices(None, levels), labels.classes))
        if set(labels_by_index) <= set(model_classes):
            if (
                not model_label_col
                and set(labels.classes) <= set(model_classes)
                and list(labels_by_index) != labels.classes
            ):
                raise ImbalSparkError(
                    f'"{label_col}" and "{name}" number the same classes differently, and the model may have been '
                    f'fitted on either. Pass label_col="{name}" if it was that one, and otherwise drop it.'
                )
            return [labels_by_index.get(int(k), levels[int(k)]) for k in model_classes if k < len(levels)]
    return []
