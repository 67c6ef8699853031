"""The in-memory search, which every execution strategy runs.

A float32 matrix product gives a lower bound of each squared distance. The few pairs whose bound is within the query's
radius are candidates, and only their distances are computed in float64.
"""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import numpy as np

from imbal_spark.arrays import Array, iter_runs, iter_slices, view_as_float64
from imbal_spark.neighbors.index import BucketIndex
from imbal_spark.neighbors.neighbor_batch import TIE_TOLERANCE, NeighborBatch, select_k_nearest
from imbal_spark.neighbors.operands import build_left_operand, build_right_operand
from imbal_spark.neighbors.points import BUCKET, PRIMARY_HASH, SQUARED_RADIUS, limit_duplicates

_TILE_ROWS = 2048  # the maximum number of reference points in one matrix product
_PRODUCT_ELEMENTS = 1 << 18  # the maximum size of one matrix product
_MAX_CANDIDATES = 1 << 17  # the number of new candidates above which they are merged and the radii are updated
_TIE_MARGIN = 1 + 8 * TIE_TOLERANCE  # enlarges a squared radius to include the points tied with the k-th neighbor


class ReferenceSearcher:
    """Searches the reference `points`, whose buckets must be assigned, one segment at a time."""

    def __init__(self, points: Array, index: BucketIndex) -> None:
        self.points, self.index = points, index
        rows, segments = limit_duplicates(points, index.get_search_groups(points), index.k), index.get_segments(points)
        rows = rows[np.argsort(segments[rows], kind="stable")]
        self._segment_rows = {segment: rows[run] for segment, run in iter_runs(segments[rows])}
        self._tiles: dict[int, list[tuple[Array, Array, Array]]] = {}
        self.buckets = np.unique(points[:, BUCKET])

    def get_tiles(self, segment: int) -> list[tuple[Array, Array, Array]]:
        """Return the cached tiles of `segment`, each as (indices into `points`, center, right operand).

        A tile's embedding is centered on an approximate median, which preserves float32 precision far from the origin.
        """
        if segment not in self._tiles:
            self._tiles[segment] = list(map(self._build_tile, self._split_segment(segment)))
        return self._tiles[segment]

    def build_tiles(self, segments: Array, mapper: Callable[..., Any]) -> None:
        """Cache the tiles of `segments` through a thread pool's `mapper`, so that no two threads build the same."""
        pending = {segment: self._split_segment(segment) for segment in np.unique(segments).tolist()}
        tiles = iter(mapper(self._build_tile, chain.from_iterable(pending.values())))
        self._tiles |= {segment: list(islice(tiles, len(blocks))) for segment, blocks in pending.items()}

    def _split_segment(self, segment: int) -> list[Array]:
        rows = self._segment_rows.get(segment, np.empty(0, int))
        return [rows[block] for block in iter_slices(len(rows), _TILE_ROWS)]

    def _build_tile(self, rows: Array) -> tuple[Array, Array, Array]:
        embedding = self.index.metric.embed_points(self.points.take(rows, axis=0))
        sorted_sample = np.sort(embedding[:: len(embedding) // 5 + 1], axis=0)
        center = sorted_sample[len(sorted_sample) // 2].copy()
        return rows, center, build_right_operand(embedding - center)

    def find_neighbors(
        self, queries: Array, neighbor_width: int, mapper: Callable[..., Any] = map, thread_count: int = 1
    ) -> NeighborBatch:
        """Return the first `neighbor_width` fields of the `index.k` nearest points of each query, in query order.

        The buckets of `queries` must be assigned. `mapper` runs the query batches, and can be the `map` of a pool
        with `thread_count` threads.
        """
        result = NeighborBatch.create_empty(queries, self.index.k, neighbor_width)
        squared_distances, neighbors = result.squared_distances, result.neighbors

        def search_batch(batch: Array) -> None:
            query_indices, rows, distances, ranks = _QueryBatchSearch(self, queries.take(batch, axis=0)).run_search()
            squared_distances[batch[query_indices], ranks] = distances
            neighbors[batch[query_indices], ranks] = self.points[rows, :neighbor_width]

        if len(self.points):
            list(mapper(search_batch, self.index.split_query_batches(queries, len(self.buckets), thread_count)))
        return result


class _QueryBatchSearch:
    """The state of the search for one batch of `queries`, which are sorted by segment.

    A query's squared radius is an upper bound for its k-th neighbor, and decreases as candidates are found. In the
    methods, `query_indices` are indices into `queries`, and `rows` are indices into `searcher.points`.
    """

    def __init__(self, searcher: ReferenceSearcher, queries: Array) -> None:
        self.searcher, self.index, self.queries = searcher, searcher.index, queries
        self.embedding = self.index.metric.embed_points(queries)
        # Covers the rounding error of the embedding, and float32 underflow.
        self.rounding_tolerance = 1e-14 * np.linalg.norm(self.embedding, axis=1) + 1e-17
        self.squared_radii = view_as_float64(queries)[:, SQUARED_RADIUS] * _TIE_MARGIN
        self.pending: list[tuple[Array, Array]] = []  # candidates as (query indices, rows)
        self.measured = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]  # the same, with distances
        self.candidate_count = 0  # added to either list since the last merge

    def run_search(self) -> tuple[Array, Array, Array, Array]:
        """Search each query's own segment and then its probes. Return the result of `_merge_candidates`."""
        index, queries, searcher, indices = self.index, self.queries, self.searcher, np.arange(len(self.queries))
        for segment, run in iter_runs(index.get_segments(queries)):
            self._search_segment(segment, indices[run])
        if index.bucket_count > 1:
            indices, buckets, bounds = index.find_probes(queries, self.embedding, searcher.buckets, self.squared_radii)
            segments = index.get_search_groups(queries)[indices] * index.bucket_count + buckets
            for segment, run in iter_runs(segments):
                # The radii can have decreased since the probes were selected.
                is_in_radius = np.maximum(bounds[run], 0) <= np.sqrt(self.squared_radii[indices[run]]) * 1.000001
                self._search_segment(segment, indices[run][is_in_radius])
        return self._merge_candidates()

    def _search_segment(self, segment: int, query_indices: Array) -> None:
        for rows, center, right in self.searcher.get_tiles(segment) if len(query_indices) else ():
            left = build_left_operand(self.embedding.take(query_indices, axis=0) - center)
            thresholds = self._get_thresholds(query_indices)
            for block in iter_slices(len(query_indices), _PRODUCT_ELEMENTS // len(rows)):
                self._add_candidates(query_indices[block], rows, right.T @ left[block].T, thresholds[block])
                if self.candidate_count > _MAX_CANDIDATES:
                    self._merge_candidates()

    def _get_thresholds(self, query_indices: Array) -> Array:
        """Return the squared radii, enlarged for rounding errors, as float32."""
        radii = np.sqrt(self.squared_radii[query_indices]) + self.rounding_tolerance[query_indices]
        return np.minimum(radii**2 * 1.000001, 3e38).astype(np.float32)

    def _add_candidates(self, query_indices: Array, rows: Array, bounds: Array, thresholds: Array) -> None:
        """Record the pairs whose lower bound, in `bounds` of shape [row, query], is within the query's threshold."""
        k, is_candidate = self.index.k, bounds <= thresholds
        if np.count_nonzero(is_candidate) > 2 * k * len(query_indices):
            # Too many pairs pass. Reduce each radius to the k-th distance among the rows with the lowest bounds.
            is_lowest = bounds <= _find_upper_limits(bounds, k)
            pair_rows, pair_queries = np.divmod(np.flatnonzero(is_lowest), len(query_indices))
            squared_distances = self._measure_candidates(query_indices[pair_queries], rows[pair_rows])
            kept, ranks = select_k_nearest(pair_queries, squared_distances, pair_rows, k)
            kth_distances = squared_distances[kept[ranks == k - 1]] * _TIE_MARGIN
            self.squared_radii[query_indices] = np.minimum(self.squared_radii[query_indices], kth_distances)
            is_candidate = (bounds <= self._get_thresholds(query_indices)) > is_lowest  # "and not", in one pass
        pair_rows, pair_queries = np.divmod(np.flatnonzero(is_candidate), len(query_indices))
        self.pending.append((query_indices[pair_queries], rows[pair_rows]))
        self.candidate_count += len(pair_queries)

    def _measure_candidates(self, query_indices: Array, rows: Array) -> Array:
        """Return the float64 squared distance of each (query, row) pair, and append the pairs to `measured`."""
        points, squared_distances = self.searcher.points, np.empty(len(query_indices))
        for block in iter_slices(len(query_indices), (1 << 15) // points.shape[1]):
            left, right = self.queries.take(query_indices[block], axis=0), points.take(rows[block], axis=0)
            squared_distances[block] = self.index.metric.compute_squared_distances(left, right)
        self.measured.append((query_indices, rows, squared_distances))
        self.candidate_count += len(query_indices)
        return squared_distances

    def _merge_candidates(self) -> tuple[Array, Array, Array, Array]:
        """Keep the k nearest candidates of each query and update the radii.

        Return the query index, the row, the squared distance and the rank of each retained candidate.
        """
        if self.pending:
            self._measure_candidates(*map(np.concatenate, zip(*self.pending)))
        query_indices, rows, distances = map(np.concatenate, zip(*self.measured))
        in_radius = np.flatnonzero(distances <= self.squared_radii[query_indices])
        k, keys = self.index.k, self.searcher.points[rows[in_radius], PRIMARY_HASH]
        kept, ranks = select_k_nearest(query_indices[in_radius], distances[in_radius], keys, k)
        query_indices, rows, distances = (values[in_radius[kept]] for values in (query_indices, rows, distances))
        self.squared_radii[query_indices[ranks == k - 1]] = distances[ranks == k - 1] * _TIE_MARGIN
        self.measured, self.pending, self.candidate_count = [(query_indices, rows, distances)], [], 0
        return query_indices, rows, distances, ranks


def _find_upper_limits(bounds: Array, k: int) -> Array:
    """Return, for each column, a value that at least `k` of its elements do not exceed, and usually few more.

    It is the k-th lowest of the minima of some groups of rows, which NumPy finds much faster than that of all rows.
    """
    group_count = min(len(bounds), 4 * k)
    groups = bounds[: len(bounds) - len(bounds) % group_count].reshape(-1, group_count, bounds.shape[1])
    return np.partition(groups.min(axis=0), k - 1, axis=0)[k - 1]
