"""The division of a shuffled search into partitions of about equal cost, each of which fits in a worker's memory."""

import numpy as np

from imbal_spark.arrays import Array, find_run_starts, rank_in_run
from imbal_spark.neighbors.index import BucketIndex
from imbal_spark.neighbors.points import BUCKET, DUPLICATE_COUNT, PRIMARY_HASH, limit_duplicates
from imbal_spark.neighbors.tuning import PointSetSummary

_ROW_COST = 2000  # the cost of shuffling one row, measured in distance comparisons


class SearchPartitioner:
    """Assigns reference points and queries to search partitions, so that each query is sent to all its neighbors.

    A unit is one bucket of a large search group, or the whole of a small one. Consecutive units are packed into
    ranges by their estimated size and cost. A range is a grid of [reference shard, query shard] partitions, usually
    1 x 1. If it has too many reference points, they are sharded by key and each query is sent to every reference
    shard. If it costs too much, its queries are sharded by key and each reference point is sent to every query shard.

    `max_rows` is the target number of reference points in a partition, and `task_count` is twice the parallelism.
    """

    def __init__(
        self,
        index: BucketIndex,
        query_set: PointSetSummary,
        reference_set: PointSetSummary,
        max_rows: int,
        task_count: int,
    ) -> None:
        self.index, pair_counts = index, query_set.sizes.astype(float) * reference_set.sizes
        is_large = (reference_set.sizes > max_rows / 2) | (pair_counts > pair_counts.sum() / (4 * task_count))
        self.is_split = index.is_bucketed & is_large  # [search group]: whether each bucket is a separate unit
        self._unit_offsets = np.append(0, np.cumsum(np.where(self.is_split, index.bucket_count, 1)))
        sizes, query_counts = self._estimate_sizes(reference_set, index.k), self._estimate_sizes(query_set, None)
        has_all_buckets = np.repeat(index.is_bucketed & ~self.is_split, np.diff(self._unit_offsets))
        bucket_sizes = np.where(has_all_buckets, sizes / index.bucket_count, sizes)
        # The cost model assumes that a query probes 8 buckets and causes 4 rows to be shuffled.
        costs = query_counts * (bucket_sizes * 8 + 4 * _ROW_COST) + sizes * _ROW_COST + 1
        task_cost = costs.sum() / task_count
        loads = np.maximum(sizes / max_rows, costs / task_cost)  # [unit]: the fraction of a partition that it needs
        ends = np.cumsum(loads)
        core_count = max(1, task_count // 2)
        range_count = core_count * np.ceil(ends[-1] / core_count - 1e-6)  # so that the last wave of tasks is full
        _, self._unit_ranges = np.unique((ends - loads / 2) * range_count // ends[-1], return_inverse=True)
        starts = find_run_starts(self._unit_ranges)
        self._reference_shards = np.maximum(1, np.add.reduceat(sizes, starts) / max_rows + 0.5).astype(int)
        shard_loads = np.add.reduceat(costs, starts) / task_cost / self._reference_shards
        self._query_shards = np.maximum(1, shard_loads + 0.5).astype(int)
        self._partition_offsets = np.append(0, np.cumsum(self._reference_shards * self._query_shards))
        self.partition_count = int(self._partition_offsets[-1])

    def _estimate_sizes(self, point_set: PointSetSummary, k: int | None) -> Array:
        """Return the estimated number of points in each unit, with duplicates limited to `k` unless it is None."""
        sample = self.index.assign_buckets(point_set.sample.copy())
        groups = self.index.get_search_groups(sample)
        kept = slice(None) if k is None else limit_duplicates(sample, groups, k)
        counts = np.bincount(self._get_units(groups[kept], sample[kept, BUCKET]), minlength=self._unit_offsets[-1])
        unit_counts = np.diff(self._unit_offsets)
        weights = point_set.sizes / (np.bincount(groups, sample[:, DUPLICATE_COUNT], len(unit_counts)) + 1)
        # A pseudocount of 1, divided among a search group's units, covers the units that the sample misses.
        return (counts + np.repeat(1 / unit_counts, unit_counts)) * np.repeat(weights, unit_counts)

    def _get_units(self, search_groups: Array, buckets: Array) -> Array:
        return self._unit_offsets[search_groups] + buckets * self.is_split[search_groups]

    def assign_references(self, points: Array) -> tuple[Array, Array]:
        """Return the point indices and the partition IDs of all (point, partition) pairs. Buckets must be assigned."""
        ranges = self._unit_ranges[self._get_units(self.index.get_search_groups(points), points[:, BUCKET])]
        indices = np.repeat(np.arange(len(points)), self._query_shards[ranges])
        ranges = ranges[indices]
        shards = points[indices, PRIMARY_HASH] % self._reference_shards[ranges]
        return indices, self._partition_offsets[ranges] + shards * self._query_shards[ranges] + rank_in_run(indices)

    def assign_queries(self, queries: Array) -> tuple[Array, Array]:
        """Return the query indices and the partition IDs of all (query, partition) pairs. Buckets must be assigned."""
        index, groups, range_count = self.index, self.index.get_search_groups(queries), len(self._reference_shards)
        # A (query, range) pair is encoded as query * range_count + range, so that one sort deduplicates the pairs.
        pairs = [np.arange(len(queries)) * range_count + self._unit_ranges[self._get_units(groups, queries[:, BUCKET])]]
        multi_probe_queries = np.flatnonzero(self.is_split[groups])
        for batch_indices in index.split_query_batches(queries[multi_probe_queries, : BUCKET + 1], index.bucket_count):
            batch = queries.take(multi_probe_queries[batch_indices], axis=0)
            rows, buckets, _ = index.find_probes(batch, index.metric.embed_points(batch), np.arange(index.bucket_count))
            rows = multi_probe_queries[batch_indices][rows]
            pairs.append(_sort_distinct(rows * range_count + self._unit_ranges[self._get_units(groups[rows], buckets)]))
        indices, ranges = np.divmod(_sort_distinct(np.concatenate(pairs)), range_count)
        pair_ids = np.repeat(np.arange(len(indices)), self._reference_shards[ranges])
        indices, ranges = indices[pair_ids], ranges[pair_ids]
        shards = (queries[indices, PRIMARY_HASH] >> 20) % self._query_shards[ranges]
        return indices, self._partition_offsets[ranges] + rank_in_run(pair_ids) * self._query_shards[ranges] + shards


def _sort_distinct(values: Array) -> Array:
    values = np.sort(values)
    return values[find_run_starts(values)]
