"""The layout of a point, which is a table row encoded as int64 fields, and the handling of duplicate points.

An array of points has the shape [point, HEADER_WIDTH + feature]. The header is followed by the numeric features, as
float64 bit patterns with NaN for null, and then by one hash code for each categorical feature.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from imbal_spark.arrays import Array, find_run_starts, iter_slices, rank_in_run
from imbal_spark.runtime.packed_rows import get_chunk_row_count

PRIMARY_HASH = 0  # the key: a hash of the features, the stratum and the id, if any. It also breaks distance ties
SECONDARY_HASH = 1  # an independent hash, which extends the key to a 128-bit row identifier
STRATUM = 2  # the flat index of (group, class, is synthetic)
DUPLICATE_COUNT = 3  # the number of table rows that the point represents
BUCKET = 4  # the index of the nearest centroid, or -1 until it is assigned
SQUARED_RADIUS = 5  # float64, for a query: the maximum squared distance of a neighbor
PROBE_RADIUS = 6  # float64, for a query: an approximate search skips buckets whose distance bound exceeds it
HEADER_WIDTH = 7
IDENTITY_WIDTH = 3  # PRIMARY_HASH, SECONDARY_HASH and STRATUM
COUNTED_IDENTITY_WIDTH = 4  # the identity and DUPLICATE_COUNT

INFINITY = np.array(np.inf).view(np.int64)  # the bit pattern of float64 infinity


def fill_point_chunks(parts: Iterable[Any], width: int, fill_points: Callable[[Array, Any], None]) -> Iterator[Array]:
    """Yield chunks of points. Each overwrites the previous one, because allocating costs more than copying.

    `fill_points(points, part)` sets the identity and the features of `points` from a slice of one of `parts`.
    """
    capacity = get_chunk_row_count(width)
    chunk, row_count = np.empty((capacity, width), np.int64), 0
    for part in (large[block] for large in parts for block in iter_slices(len(large), capacity // 8)):
        if row_count + len(part) > capacity:
            yield chunk[:row_count]
            row_count = 0
        points = chunk[row_count : (row_count := row_count + len(part))]
        points[:, DUPLICATE_COUNT:HEADER_WIDTH] = 1, -1, INFINITY, INFINITY  # the count, the bucket and the radii
        fill_points(points, part)
    if row_count:
        yield chunk[:row_count]


def merge_duplicates(points: Array) -> Array:
    """Return one point for each key, sorted by key, with the sum of that key's DUPLICATE_COUNT fields."""
    order = np.argsort(points[:, PRIMARY_HASH])
    starts = find_run_starts(points[order, PRIMARY_HASH])
    distinct_points = points.take(order[starts], axis=0)
    if len(distinct_points) < len(points):
        distinct_points[:, DUPLICATE_COUNT] = np.add.reduceat(points[order, DUPLICATE_COUNT], starts)
    return distinct_points


def limit_duplicates(points: Array, search_groups: Array, k: int) -> Array:
    """Return indices into `points`, with at most `k` for each distinct feature vector in a search group.

    `search_groups` has one value for each point. An index is repeated up to the point's DUPLICATE_COUNT. Among equal
    vectors the lowest keys are retained, since they win ties, so no query loses one of its `k` nearest neighbors.
    This keeps the search from being quadratic in the number of duplicates.
    """
    indices = np.repeat(np.arange(len(points)), np.minimum(points[:, DUPLICATE_COUNT], k))
    multipliers = np.random.default_rng(0).integers(2**62, size=points.shape[1] - HEADER_WIDTH) * 2 + 1
    hashes = (np.einsum("ij,j->i", points[:, HEADER_WIDTH:], multipliers) + search_groups)[indices]
    sorted_hashes = np.sort(hashes)
    exceeds_limit = np.isin(hashes, sorted_hashes[k:][sorted_hashes[k:] == sorted_hashes[:-k]])
    if not exceeds_limit.any():
        return indices
    # The multiplicative hash often collides for round floats, whose low bits are zero. The candidates are therefore
    # sorted by a stronger hash, and compared by value.
    candidates = indices[exceeds_limit]
    values = np.column_stack([points[candidates, HEADER_WIDTH:], search_groups[candidates]])
    values ^= values >> 32
    order = np.lexsort((points[candidates, PRIMARY_HASH], np.einsum("ij,j->i", values, np.append(multipliers, 1))))
    values = values[order]
    vector_ids = np.cumsum(np.append(True, (values[1:] != values[:-1]).any(axis=1)))
    return np.concatenate([indices[~exceeds_limit], candidates[order][rank_in_run(vector_ids) < k]])
