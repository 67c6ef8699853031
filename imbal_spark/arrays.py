"""NumPy utilities that every layer uses."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


def find_run_starts(sorted_values: Array) -> Array:
    """Return the first index of each run of equal values."""
    return np.flatnonzero(np.concatenate([[True], sorted_values[1:] != sorted_values[:-1]]))[: len(sorted_values)]


def iter_runs(sorted_values: Array) -> Iterator[tuple[int, slice]]:
    """Yield the value and the slice of each run of equal integers."""
    starts = find_run_starts(sorted_values).tolist()
    return zip(sorted_values[starts].tolist(), map(slice, starts, [*starts[1:], len(sorted_values)]))


def rank_in_run(sorted_values: Array) -> Array:
    """Return the zero-based index of each value within its run of equal values."""
    starts = find_run_starts(sorted_values)
    return np.arange(len(sorted_values)) - np.repeat(starts, np.diff(starts, append=len(sorted_values)))


def iter_slices(length: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` elements (at least 1) that cover `range(length)`."""
    size = max(1, size)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def concatenate_into_chunks(arrays: Iterable[Array], min_row_count: int) -> Iterator[Array]:
    """Concatenate consecutive `arrays` into chunks. Every chunk but the last has at least `min_row_count` rows."""
    pending: list[Array] = []
    row_count = 0
    for array in arrays:
        pending.append(array)
        row_count += len(array)
        if row_count >= min_row_count:
            chunk, pending, row_count = np.concatenate(pending), [], 0
            yield chunk
    if row_count:
        yield np.concatenate(pending)


def hash_to_uniform(keys: Array, salt: int) -> Array:
    """Return a number in [0, 1) for each 64-bit key. It depends on the key and `salt` only (SplitMix64's finalizer)."""
    z = keys.astype(np.uint64) + np.uint64((int(salt) + 1) * 0x9E3779B97F4A7C15 % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def count_row_matches(values: Array, is_valid: Array) -> Array:
    """Return, for each cell of the matrix `values`, the number of equal valid cells in its row, or 0 if invalid."""
    counts = np.zeros(values.shape, np.int32)
    for column in range(values.shape[1]):
        counts += (values == values[:, column, None]) & is_valid[:, column, None]
    return counts * is_valid


def apply_softmax(margins: Array) -> Array:
    """Return the softmax of each row. Two columns have a separate path, because NumPy reduces a short axis slowly."""
    if margins.shape[1] == 2:
        return 1 / (1 + np.exp(np.minimum(margins[:, ::-1] - margins, 709)))
    exponentials = np.exp(margins - margins.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def allocate_max_min_fair(sizes: Array, total: float) -> Array:
    """Return `sizes` capped at the highest common limit for which their sum is at most `total`."""
    sorted_sizes = np.sort(sizes.ravel())
    limits = (total - (np.cumsum(sorted_sizes) - sorted_sizes)) / np.arange(len(sorted_sizes), 0, -1)
    return np.minimum(sizes, limits.max())


def clip_to_float32(values: Array) -> Array:
    """Return `values` as float32, clipped so that none overflows."""
    return np.clip(values, -1e38, 1e38, out=np.empty_like(values, np.float32))


def divide_or_default(numerator: Array, denominator: Array | float, default: float = 0.0) -> Array:
    """Return the elementwise quotient, with `default` where `denominator` is not positive."""
    shape = np.broadcast(numerator, denominator).shape
    return np.divide(numerator, denominator, out=np.full(shape, default, float), where=np.asarray(denominator) > 0)


def view_as_float64(fields: Array) -> Array:
    """Return a float64 view of the int64 array `fields`."""
    return fields.view(np.float64)
