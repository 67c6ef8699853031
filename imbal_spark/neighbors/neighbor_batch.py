"""The neighbors of a batch of queries, and the merging of partial results."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, find_run_starts, rank_in_run, view_as_float64
from imbal_spark.data.class_counts import get_group_class_index
from imbal_spark.neighbors.points import (
    COUNTED_IDENTITY_WIDTH,
    DUPLICATE_COUNT,
    IDENTITY_WIDTH,
    INFINITY,
    PRIMARY_HASH,
    STRATUM,
)

TIE_TOLERANCE = 1e-9  # the relative difference up to which two distances are tied
PARTITION_ID = 4  # the field of a partial result that identifies the subset of reference points that was searched
_DISTANCE_OFFSET = 5  # the field of the first squared distance


def select_k_nearest(query_indices: Array, squared_distances: Array, keys: Array, k: int) -> tuple[Array, Array]:
    """Return the indices and the zero-based ranks of the `k` nearest candidates of each query.

    The three arrays have one element for each (query, candidate neighbor) pair. The lower of `keys` wins a tie.
    """
    # One integer sort orders by query and distance. The low 41 bits are the float, with its mantissa rounded to 30.
    sort_keys = (query_indices << 41) | ((np.ascontiguousarray(squared_distances).view(np.int64) + (1 << 21)) >> 22)
    order = np.argsort(sort_keys)
    equals_next = np.diff(sort_keys[order]) == 0
    if equals_next.any():
        tied = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
        order[tied] = order[tied][np.lexsort((keys[order[tied]], sort_keys[order[tied]]))]
    ranks = rank_in_run(query_indices[order])
    return order[ranks < k], ranks[ranks < k]


@dataclass(frozen=True)
class NeighborBatch:
    """The `k` nearest neighbors of each query, nearest first, as an int64 matrix with one row for each query.

    A row consists of the query's identity and duplicate count, PARTITION_ID, `k` squared distances, and the first
    `neighbor_width` fields of each of the `k` neighbor points. An absent neighbor has an infinite distance.
    """

    rows: Array
    k: int

    @staticmethod
    def get_row_width(k: int, neighbor_width: int) -> int:
        return _DISTANCE_OFFSET + k * (1 + neighbor_width)

    @staticmethod
    def create_empty(queries: Array, k: int, neighbor_width: int) -> "NeighborBatch":
        """Return a batch in which all `k` neighbors of each of `queries` are absent."""
        rows = np.zeros((len(queries), NeighborBatch.get_row_width(k, neighbor_width)), np.int64)
        rows[:, :COUNTED_IDENTITY_WIDTH] = queries[:, :COUNTED_IDENTITY_WIDTH]
        rows[:, _DISTANCE_OFFSET : _DISTANCE_OFFSET + k] = INFINITY
        return NeighborBatch(rows, k)

    @property
    def queries(self) -> Array:
        """A view of shape [query, COUNTED_IDENTITY_WIDTH]."""
        return self.rows[:, :COUNTED_IDENTITY_WIDTH]

    @property
    def query_keys(self) -> Array:
        """The PRIMARY_HASH of each query."""
        return self.rows[:, PRIMARY_HASH]

    @property
    def duplicate_counts(self) -> Array:
        """The number of table rows that each query represents."""
        return self.rows[:, DUPLICATE_COUNT]

    @property
    def query_classes(self) -> Array:
        """The flat (group, class) index of each query."""
        return get_group_class_index(self.queries[:, STRATUM])

    @property
    def squared_distances(self) -> Array:
        """A float64 view of shape [query, k]."""
        return view_as_float64(self.rows)[:, _DISTANCE_OFFSET : _DISTANCE_OFFSET + self.k]

    @property
    def neighbor_width(self) -> int:
        """The number of leading point fields that are stored for each neighbor."""
        return (self.rows.shape[1] - _DISTANCE_OFFSET) // self.k - 1

    @property
    def neighbors(self) -> Array:
        """A view of shape [query, k, neighbor_width]."""
        return self.rows[:, _DISTANCE_OFFSET + self.k :].reshape(len(self.rows), self.k, self.neighbor_width)

    @property
    def neighbor_keys(self) -> Array:
        """The PRIMARY_HASH of each neighbor, of shape [query, k]."""
        return self.neighbors[:, :, PRIMARY_HASH]

    @property
    def neighbor_identities(self) -> Array:
        """A view of shape [query, k, IDENTITY_WIDTH]."""
        return self.neighbors[:, :, :IDENTITY_WIDTH]

    @property
    def neighbor_classes(self) -> Array:
        """The flat (group, class) index of each neighbor, or -1 if it is absent, of shape [query, k]."""
        return np.where(self.is_present, get_group_class_index(self.neighbors[:, :, STRATUM]), -1)

    @property
    def is_present(self) -> Array:
        """A mask of shape [query, k], which is false where a query has fewer than `k` neighbors."""
        return np.isfinite(self.squared_distances)

    @property
    def is_other_class(self) -> Array:
        """A mask of shape [query, k] of the present neighbors whose class differs from the query's."""
        return self.is_present & (self.neighbor_classes != self.query_classes[:, None])

    def get_category_codes(self, category_count: int) -> Array:
        """Return the neighbors' codes, of shape [category, query, k]. The search must have kept their values."""
        return np.moveaxis(self.neighbors[:, :, self.neighbor_width - category_count :], 2, 0)

    def is_strictly_nearer(self, rank: int) -> Array:
        """Return, for each query, whether the neighbor at the zero-based `rank` is not tied with the next one."""
        return self.squared_distances[:, rank] * (1 + TIE_TOLERANCE) ** 2 < self.squared_distances[:, rank + 1]

    def select_queries(self, mask: Array) -> "NeighborBatch":
        return NeighborBatch(self.rows[mask], self.k)

    def keep_nearest(self, k: int) -> "NeighborBatch":
        """Return a copy with only the first `k` neighbors of each query."""
        result = NeighborBatch.create_empty(self.queries, k, self.neighbor_width)
        result.squared_distances[:], result.neighbors[:] = self.squared_distances[:, :k], self.neighbors[:, :k]
        return result

    def drop_self_matches(self) -> "NeighborBatch":
        """Return a copy with `k - 1` neighbors, without each query's first match with its own key.

        A query has no such match if `k` duplicates with lower keys precede it. Its last neighbor is dropped instead.
        """
        is_self = self.is_present & (self.neighbor_keys == self.query_keys[:, None])
        is_moved = np.logical_or.accumulate(is_self, axis=1)[:, :-1]
        result = NeighborBatch.create_empty(self.queries, self.k - 1, self.neighbor_width)
        result.squared_distances[:] = np.where(is_moved, self.squared_distances[:, 1:], self.squared_distances[:, :-1])
        result.neighbors[:] = np.where(is_moved[:, :, None], self.neighbors[:, 1:], self.neighbors[:, :-1])
        return result

    def merge_partial_results(self) -> "NeighborBatch":
        """Return one row for each query key, sorted by key, with its `k` nearest neighbors over all partitions.

        Each input row is the result of one query in the partition that its PARTITION_ID field identifies.
        """
        order = np.lexsort((self.rows[:, PARTITION_ID], self.query_keys))
        keys, ids = self.query_keys[order], self.rows[order, PARTITION_ID]
        # Duplicates of a query can arrive in one partition as separate rows, with the same neighbors. One row of each
        # (key, partition) pair supplies the neighbors, and the duplicate counts are summed within the first pair.
        pair_starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (ids[1:] != ids[:-1])))[: len(keys)]
        pair_rows, first_pairs = order[pair_starts], find_run_starts(keys[pair_starts])
        result = NeighborBatch.create_empty(self.queries[pair_rows[first_pairs]], self.k, self.neighbor_width)
        if len(keys):
            result.duplicate_counts[:] = np.add.reduceat(self.duplicate_counts[order], pair_starts)[first_pairs]
        pair_queries = np.repeat(np.arange(len(first_pairs)), np.diff(first_pairs, append=len(pair_starts)))
        pairs, columns = np.nonzero(self.is_present[pair_rows])
        rows, queries, distances = pair_rows[pairs], pair_queries[pairs], self.squared_distances
        kept, ranks = select_k_nearest(queries, distances[rows, columns], self.neighbor_keys[rows, columns], self.k)
        target, source = (queries[kept], ranks), (rows[kept], columns[kept])
        result.squared_distances[target], result.neighbors[target] = distances[source], self.neighbors[source]
        return result
