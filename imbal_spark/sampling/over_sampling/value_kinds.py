"""Decides from a sample of each numeric feature which of its values may occur in a synthetic row."""

from enum import IntEnum

import numpy as np

from imbal_spark.arrays import Array

_MAX_LEVELS = 256
_MIN_ROWS_PER_LEVEL = 4
_MAX_SINGLETON_FRACTION = 0.02  # it estimates the probability that a further row has a new value
_MIN_FREQUENT_ROWS = 5


class ValueKind(IntEnum):
    CONTINUOUS = 0  # interpolated
    WHOLE = 1  # interpolated and rounded
    DISCRETE = 2  # copied from the base row


def classify_values(values: Array) -> ValueKind:
    """A flag or a code has few values, and those between them do not occur. A count has every integer in its range."""
    values = values[~np.isnan(values)]
    is_whole = len(values) > 0 and bool((values == np.rint(values)).all())
    if len(np.unique(values[: 4 * _MAX_LEVELS])) <= _MAX_LEVELS:
        levels, counts = np.unique(values, return_counts=True)
        has_few_levels = len(levels) <= min(_MAX_LEVELS, len(values) / _MIN_ROWS_PER_LEVEL)
        if has_few_levels and (counts == 1).sum() <= _MAX_SINGLETON_FRACTION * len(values):
            frequent = np.flatnonzero(counts >= _MIN_FREQUENT_ROWS)
            has_gaps = len(frequent) > 0 and np.ptp(levels[frequent]) > np.ptp(frequent)
            if not is_whole or len(levels) <= 2 or has_gaps:
                return ValueKind.DISCRETE
    return (
        ValueKind.WHOLE
        if is_whole and len(values) >= _MIN_ROWS_PER_LEVEL * _MIN_FREQUENT_ROWS
        else ValueKind.CONTINUOUS
    )
