"""The compact description of the training rows that a model stores, for drift and for reasons. It has no real row."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.inference.encoder import Encoder

_MAX_ROWS, _MAX_CELLS = 10_000, 2_000_000
_QUANTILE_COUNT, _MAX_BINNED_LEVELS = 9, 19
MAX_BIN_COUNT = 2 * _QUANTILE_COUNT + 3
_MIN_CONTINUOUS_VALUES = 500


@dataclass(frozen=True)
class ColumnDistribution:
    """The distribution of one input's values, as `summarize_inputs` defines them."""

    edges: Array  # the inclusive upper edge of each bin but the last
    fractions: Array  # by bin, and then of the missing values
    mean: float
    median: float
    low: float  # the 0.5% quantile
    high: float  # the 99.5% quantile
    magnitude: float  # the median absolute value of the nonzero values, or 0 if there are none
    zero_fraction: float
    is_continuous: bool

    @staticmethod
    def from_values(values: Array, level_count: int | None) -> "ColumnDistribution":
        """`level_count` is that of a category, whose values are codes."""
        valid = values[~np.isnan(values)]
        valid = valid if len(valid) else np.zeros(1)
        if level_count is None:
            quantiles = np.quantile(valid, np.arange(1, _QUANTILE_COUNT + 1) / (_QUANTILE_COUNT + 1), method="lower")
            edges, repeat_counts = np.unique(quantiles, return_counts=True)
            edges = np.union1d(edges, np.nextafter(edges[repeat_counts > 1], -np.inf))  # a frequent value gets a bin
        else:
            edges = np.arange(min(level_count, _MAX_BINNED_LEVELS), dtype=float)
        low, median, high = np.quantile(valid, [0.005, 0.5, 0.995]).tolist()
        return ColumnDistribution(
            edges,
            count_by_bin(values, edges) / len(values),
            mean=float(valid.mean()),
            median=median,
            low=low,
            high=high,
            magnitude=float(np.median(np.abs(valid[valid != 0]))) if valid.any() else 0.0,
            zero_fraction=float((valid == 0).mean()),
            is_continuous=len(np.unique(valid)) >= _MIN_CONTINUOUS_VALUES,
        )


@dataclass(frozen=True)
class TrainingSummary:
    distributions: dict[str, ColumnDistribution]  # by input column
    reference_row: Array  # of the feature matrix: medians, and the most frequent level of each category

    @staticmethod
    def from_sample(encoder: Encoder, x: Array, y: Array, class_sizes: Array) -> "TrainingSummary":
        """`x` has rows in random order, sampled by class from a table whose classes have `class_sizes`."""
        weights = np.cumsum(divide_or_default(class_sizes, np.bincount(y, minlength=len(class_sizes)))[y])
        row_count = min(len(y), _MAX_ROWS, max(1000, _MAX_CELLS // x.shape[1]))
        x = x[np.searchsorted(weights, (np.arange(row_count) + 0.5) / row_count * weights[-1])]
        level_counts = dict(zip(encoder.levels, encoder.level_counts))
        distributions = {
            name: ColumnDistribution.from_values(values, level_counts.get(name))
            for name, values in summarize_inputs(encoder, x).items()
        }
        valid_counts = (~np.isnan(x)).sum(axis=0)
        medians = np.sort(x, axis=0)[valid_counts // 2, np.arange(x.shape[1])]
        medians[x.shape[1] - len(level_counts) :] = 0
        return TrainingSummary(distributions, np.where(2 * valid_counts < row_count, np.nan, medians))


def count_by_bin(values: Array, edges: Array) -> Array:
    """Return the number of `values` in each bin, and then the number of NaNs."""
    return np.bincount(np.searchsorted(np.append(edges, np.inf), values), minlength=len(edges) + 2)


def summarize_inputs(encoder: Encoder, x: Array) -> dict[str, Array]:
    """Return one value for each row of the feature matrix `x` and each input. NaN is a missing value.

    That is a number itself, a category's code, an array's norm, and a text's count of known tokens. For a time it is
    its distance in days from another time, or else 0, because the hour and the weekday of a slice are not random.
    """
    derivation, offset = encoder.derivation, len(encoder.numeric_columns)
    values = dict(zip(encoder.numeric_columns, x.T))
    for name, length in encoder.array_lengths.items():
        values[name], offset = np.linalg.norm(x[:, offset : offset + length], axis=1), offset + length
    time_values = list(zip(derivation.time_features, x.T[offset:]))
    for name in derivation.time_columns:
        differences = [column for feature, column in time_values if feature.end_column and feature.source == name]
        others = (0 * column for feature, column in time_values if name in (feature.column, feature.end_column))
        values[name] = differences[0] if differences else next(others)
    offset += len(time_values)
    for name, features in derivation.text_features.items():
        token_counts, offset = x[:, offset : offset + features.width].sum(axis=1), offset + features.width
        values[name] = np.where(token_counts > 0, token_counts, np.nan)
    return values | dict(zip(encoder.levels, x.T[offset:]))
