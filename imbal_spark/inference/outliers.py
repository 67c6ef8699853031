"""A standard deviation that a few extreme cells cannot change, and the test for a constant with rounding errors."""

import numpy as np

from imbal_spark.arrays import Array

OUTLIER_GAP = 5  # an outlier is this many times as far from the median as the farthest other value
_MAX_OUTLIER_FRACTION = 0.01
_MIN_VALUE_COUNT = 20
_ROUNDING_ERROR = 1e-14  # relative to the mean; about 50 units in the last digit of a double


def find_outliers(values: Array) -> Array:
    """Return a mask of the few `values` that a wide gap separates from all others. A heavy tail has no such gap."""
    deviations = np.abs(values - np.nanmedian(values)) if not np.isnan(values).all() else values
    descending = np.sort(deviations[deviations > 0])[::-1]
    if len(descending) < _MIN_VALUE_COUNT:
        return np.zeros(len(values), bool)
    largest = descending[: min(int(len(values) * _MAX_OUTLIER_FRACTION) + 2, len(descending) // 2)]
    gaps = np.flatnonzero(largest[:-1] > OUTLIER_GAP * largest[1:])
    return deviations >= largest[gaps[-1]] if len(gaps) else np.zeros(len(values), bool)


def compute_moments(x: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the mean, the standard deviation and the largest deviation of each column of `x`, without its NaNs."""
    is_valid = ~np.isnan(x)
    total_weights = np.maximum(weights @ is_valid, 1e-300)
    first_values = np.nan_to_num(x[is_valid.argmax(axis=0), np.arange(x.shape[1])])
    offsets = np.where(is_valid, x - first_values, 0)
    mean_offset = weights @ offsets / total_weights
    squares = np.square(np.where(is_valid, offsets - mean_offset, 0))
    return first_values + mean_offset, np.sqrt(weights @ squares / total_weights), np.sqrt(squares.max(axis=0))


def compute_robust_moments(x: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return `compute_moments` without the outliers of each column."""
    moments = mean, deviation, extent = compute_moments(x, weights)
    for index in np.flatnonzero(extent > 4 * deviation):
        if (is_outlier := find_outliers(x[:, index])).any():
            inlier_moments = compute_moments(x[~is_outlier, index, None], weights[~is_outlier])
            mean[index], deviation[index], extent[index] = (moment[0] for moment in inlier_moments)
    return moments


def is_constant(mean: Array, standard_deviation: Array) -> Array:
    """Return whether each column varies by no more than rounding errors."""
    return standard_deviation <= _ROUNDING_ERROR * np.abs(mean)
