"""The search index: a point's bucket is its nearest k-means centroid (Paulevé, Jégou and Amsaleg, 2010).

A query is compared with the points of its own bucket first. It then probes each other bucket whose lower bound on
the distance is within the query's radius. An `embedding` is a result of `DistanceMetric.embed_points`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from imbal_spark.arrays import Array, iter_slices, view_as_float64
from imbal_spark.neighbors.centroids import CentroidTree
from imbal_spark.neighbors.distance import DistanceMetric
from imbal_spark.neighbors.operands import BLOCK_ELEMENTS
from imbal_spark.neighbors.points import BUCKET, PROBE_RADIUS, SQUARED_RADIUS, STRATUM

_MIN_BATCH_ROWS = 256  # fewer queries are not worth another thread


@dataclass
class BucketIndex:
    """The parameters of one search, which are sent to every task. The index contains no points.

    A query's neighbors come from its own search group: `strata_per_group` consecutive strata, which are either one
    group of the table or one class of such a group. A segment is one bucket of one search group.
    """

    metric: DistanceMetric
    k: int
    strata_per_group: int
    tree: CentroidTree
    is_bucketed: Array  # [search group]; if false, all points of the search group are in bucket 0
    probe_radius_factor: float = np.inf  # PROBE_RADIUS divided by the distance to the centroid; infinity is exact
    segments_with_k_rows: Array = field(default_factory=lambda: np.empty(0, np.int64))  # as observed in a sample

    @property
    def bucket_count(self) -> int:
        return len(self.tree.centroids)

    def get_search_groups(self, points: Array) -> Array:
        return points[:, STRATUM] // self.strata_per_group

    def get_segments(self, points: Array) -> Array:
        """Return the flat (search group, bucket) index of each point. Buckets must be assigned."""
        return self.get_search_groups(points) * self.bucket_count + points[:, BUCKET]

    def assign_buckets(self, points: Array) -> Array:
        """Set BUCKET and return `points`, or a copy if it is read-only. A bucket is independent of partitioning."""
        points = np.require(points, requirements="W")
        points[:, BUCKET] = 0
        if self.bucket_count > 1:
            for block in self._iter_blocks(points, 4 * BLOCK_ELEMENTS):
                buckets = self.tree.find_buckets(self.metric.embed_points(block))
                block[:, BUCKET] = buckets * self.is_bucketed[self.get_search_groups(block)]
        return points

    def set_probe_radius(self, queries: Array) -> Array:
        """Set PROBE_RADIUS in place, unless the index is exact, and return `queries`. Buckets must be assigned.

        The radius is infinite for a query whose own segment may have fewer than `k` points, so that it still finds `k`.
        """
        for block in self._iter_blocks(queries) if np.isfinite(self.probe_radius_factor) else ():
            distances = self.get_centroid_distances(self.metric.embed_points(block), block[:, BUCKET])
            has_k_rows = np.isin(self.get_segments(block), self.segments_with_k_rows)
            view_as_float64(block)[:, PROBE_RADIUS] = np.where(has_k_rows, self.probe_radius_factor * distances, np.inf)
        return queries

    def _iter_blocks(self, points: Array, element_count: int = BLOCK_ELEMENTS) -> Iterator[Array]:
        """Yield views of `points` whose embeddings have about `element_count` elements."""
        return (points[block] for block in iter_slices(len(points), element_count // self.metric.dimension_count))

    def get_centroid_distances(self, embedding: Array, buckets: Array) -> Array:
        """Return the Euclidean distance between `embedding[i]` and the centroid of `buckets[i]` for each i."""
        return np.linalg.norm(embedding - self.tree.centroids[buckets], axis=1)

    def find_probes(
        self, queries: Array, embedding: Array, buckets: Array, squared_radii: Array | None = None
    ) -> tuple[Array, ...]:
        """Return the (query, bucket) pairs to search, among `buckets` and apart from each query's own bucket.

        `embedding` is that of `queries`, and `squared_radii` defaults to their SQUARED_RADIUS. The result is the query
        indices, the buckets and the distance bounds of the pairs, in the order of the buckets.
        """
        is_bucketed, fields = self.is_bucketed[self.get_search_groups(queries)], view_as_float64(queries)
        radii = np.sqrt(fields[:, SQUARED_RADIUS] if squared_radii is None else squared_radii)
        probes = self.tree.find_probes(embedding, np.where(is_bucketed, radii, -1), fields[:, PROBE_RADIUS], buckets)
        no_probes = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
        query_indices, buckets, bounds = map(np.concatenate, zip(no_probes, *probes))
        kept = np.flatnonzero(buckets != queries[:, BUCKET][query_indices])
        kept = kept[np.argsort(buckets[kept].astype(np.uint16), kind="stable")]  # a radix sort, for 16-bit keys
        return query_indices[kept], buckets[kept], bounds[kept]

    def split_query_batches(self, queries: Array, bucket_count: int, thread_count: int = 1) -> list[Array]:
        """Return indices into `queries`, sorted by segment, in batches that could probe `bucket_count` buckets."""
        order = np.argsort(self.get_segments(queries), kind="stable")
        batch_size = min(16_384, (1 << 22) // max(bucket_count, self.metric.dimension_count, 8 * self.k))
        batch_size = min(batch_size, max(_MIN_BATCH_ROWS, -(-len(order) // thread_count)))
        return [order[block] for block in iter_slices(len(order), batch_size)]
