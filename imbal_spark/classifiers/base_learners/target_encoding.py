"""Fits the target encoding of categorical features that have more than MAX_LEVELS levels."""

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.predictors.target_encoding import TargetEncoder, fill_null_codes

_FOLD_COUNT, _MAX_ENCODED_CLASSES = 5, 4


def fit_target_encoder(
    x: Array, y: Array, weights: Array, level_counts: list[int], entity_keys: Array
) -> tuple[TargetEncoder, Array]:
    """Return the encoder and the transformed `x`, which is cross-fitted so that no label leaks within an entity."""
    class_counts, high_cardinality = np.bincount(y), np.flatnonzero(np.array(level_counts) > MAX_LEVELS)
    rare_classes = np.argsort(class_counts, kind="stable")[: min(_MAX_ENCODED_CLASSES, len(class_counts) - 1)]
    row_observed = (y[:, None] == rare_classes) * weights[:, None]
    folds = (entity_keys >> 32 if entity_keys.any() else np.arange(len(y))) % _FOLD_COUNT
    row_expected = np.outer(weights, row_observed.sum(axis=0) / weights.sum())
    column_indices, tables, cross_fitted = high_cardinality + x.shape[1] - len(level_counts), [], []
    for column, level_count in zip(column_indices, np.array(level_counts)[high_cardinality].tolist()):
        codes = fill_null_codes(x[:, column], level_count)
        observed, expected = (
            _sum_by_fold(folds, codes, rows, level_count + 1) for rows in (row_observed, row_expected)
        )
        tables.append(_compute_smoothed_log_ratio(observed.sum(axis=0), expected.sum(axis=0)))
        out_of_fold = _compute_smoothed_log_ratio(observed.sum(axis=0) - observed, expected.sum(axis=0) - expected)
        cross_fitted.append(out_of_fold[folds, codes])
    encoder = TargetEncoder(column_indices, tables)
    return encoder, encoder.stack_columns(cross_fitted, x)


def count_encoded_columns(level_counts: list[int], class_count: int) -> int:
    """Return the number of columns that target encoding adds to the feature matrix."""
    return sum(count > MAX_LEVELS for count in level_counts) * min(_MAX_ENCODED_CLASSES, class_count - 1)


def _sum_by_fold(folds: Array, codes: Array, values: Array, code_count: int) -> Array:
    """Sum the [row, class] `values` to [fold, code, class]."""
    sums = [np.bincount(folds * code_count + codes, column, _FOLD_COUNT * code_count) for column in values.T]
    return np.stack(sums, axis=1).reshape(_FOLD_COUNT, code_count, -1)


def _compute_smoothed_log_ratio(observed: Array, expected: Array) -> Array:
    """Add-one smoothing shrinks the ratio of a level with few rows toward 1."""
    return np.log((observed + 1) / (expected + 1)).astype(np.float32)
