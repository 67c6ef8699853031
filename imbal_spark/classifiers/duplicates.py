"""Finds duplicate rows. A duplicate among the training rows would leak the label of a holdout row."""

import numpy as np

from imbal_spark.arrays import Array, hash_to_uniform, iter_slices

_SAMPLE_ROWS = 5000  # from which the frequencies of values are estimated
_MAX_GROUP_FRACTION = 0.2  # of its class; keeping a larger group together would leave some bags too few of the class


def find_first_duplicate_indices(features: Array, y: Array) -> Array:
    """Return, for each row of the int64 view `features`, the index of its first duplicate, or else its own index.

    Low-cardinality features produce equal rows by chance, in the rows to be scored too. A group of equal rows therefore
    counts as duplicates only if it has one class, and fewer than 0.5 such rows are expected from independent columns.
    """
    multipliers = (hash_to_uniform(np.arange(features.shape[1]), 0) * 2**53).astype(np.int64) * 2047 | 1
    blocks = iter_slices(len(features), 250_000 // features.shape[1])
    hashes = np.concatenate([(features[block] ^ (features[block] >> 32)) @ multipliers for block in blocks])
    _, first_rows, groups, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    has_one_class = np.bincount(groups, y == y[first_rows][groups]) == sizes
    is_small = sizes <= _MAX_GROUP_FRACTION * np.bincount(y)[y[first_rows]]
    if not len(candidates := np.flatnonzero((sizes > 1) & has_one_class & is_small)):
        return np.arange(len(y))
    expected_counts, sample = np.full(len(candidates), float(len(y))), np.sort(features[:_SAMPLE_ROWS], axis=0)
    for column, sorted_values in enumerate(sample.T):
        values = features[first_rows[candidates], column]
        match_counts = np.searchsorted(sorted_values, values, "right") - np.searchsorted(sorted_values, values)
        expected_counts *= np.maximum(match_counts / len(sorted_values), sizes[candidates] / len(y))
    return np.where(np.isin(groups, candidates[expected_counts < 0.5]), first_rows[groups], np.arange(len(y)))
