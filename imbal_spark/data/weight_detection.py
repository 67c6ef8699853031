"""Identifies the weight columns that this package wrote: by metadata, by the state column, or by name and values.

A name alone never makes a user's column one of them.
"""

import numpy as np
from pyspark.sql import types as T

from imbal_spark.data.column_types import (
    CLASS_WEIGHT_COL,
    ROLE_METADATA,
    SAMPLE_WEIGHT_COL,
    find_column,
    get_feature_type,
)
from imbal_spark.data.profile import TableProfile


def list_marked_weight_cols(schema: T.StructType) -> list[str]:
    return [field.name for field in schema if field.metadata.get(ROLE_METADATA) == "weight"]


def find_unmarked_column(schema: T.StructType, name: str) -> str | None:
    """Return the numeric column `name` if it has no role in its metadata, which CSV, JSON and Iceberg drop."""
    column = find_column(schema, name)
    is_number = column and get_feature_type(schema[column].dataType) == "number"
    return column if column and is_number and ROLE_METADATA not in schema[column].metadata else None


def find_sampling_weight_cols(schema: T.StructType, profile: TableProfile) -> tuple[str, ...]:
    """Return the samplers' weight columns in schema order. `profile` must count `sample_weight` as one of them."""
    names = {*list_marked_weight_cols(schema), *(find_column(schema, name) for name in profile.state.weight_cols)}
    name = None if profile.state.is_complete else find_unmarked_column(schema, SAMPLE_WEIGHT_COL)
    if name and _has_sampling_weights(profile, name):
        names.add(name)
    return tuple(name for name in schema.names if name in names)


def _has_sampling_weights(profile: TableProfile, name: str) -> bool:
    """A sampler's weight is (rows before) / (rows after), so it is at least 1 and restores an imbalance.

    Either the weights are fractions that sum to whole class sizes and some class kept half its rows, or the rarest
    class is untouched and the others have at least half its size. A user's weights usually favor the rare class.
    """
    summaries = [profile.summarize_column(name, label=label) for label in profile.classes]
    limits = np.array([(s.minimum, s.maximum) if s.non_null_count else (1, 1) for s in summaries], float).reshape(-1, 2)
    sizes, counts = profile.restored_sizes.real_by_class, profile.counts.real_by_class
    has_whole_sums = np.allclose(sizes, sizes.round(), rtol=1e-12, atol=1e-6) and np.ptp(sizes) > 0.5
    restores_sizes = (limits % 1).any() and has_whole_sums and limits[:, 1].min() < 2
    is_rarest = sizes == sizes.min()
    keeps_rarest = (limits[is_rarest] == 1).all() and counts[is_rarest].max() <= 2 * counts.min()
    return bool((limits >= 1).all() and (restores_sizes or keeps_rarest))


def find_class_weight_cols(schema: T.StructType, profile: TableProfile) -> list[str]:
    """Return those of `class_weight` and `sample_weight` that are constant within each class, and so leak the label."""
    names = filter(None, (find_unmarked_column(schema, name) for name in (SAMPLE_WEIGHT_COL, CLASS_WEIGHT_COL)))
    summaries = {name: [profile.summarize_column(name, label=label) for label in profile.classes] for name in names}
    return [name for name in summaries if all(summary.minimum == summary.maximum for summary in summaries[name])]
