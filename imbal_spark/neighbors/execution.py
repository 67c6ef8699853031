"""The three execution strategies of a search. All run the same kernel and return the same neighbors.

Each returns rows in the layout of `NeighborBatch`, with the first `neighbor_width` fields of each neighbor.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from threadpoolctl import threadpool_limits

from imbal_spark.arrays import Array, concatenate_into_chunks, iter_slices, view_as_float64
from imbal_spark.neighbors.index import BucketIndex
from imbal_spark.neighbors.kernel import ReferenceSearcher
from imbal_spark.neighbors.neighbor_batch import PARTITION_ID, NeighborBatch
from imbal_spark.neighbors.partitioner import SearchPartitioner
from imbal_spark.neighbors.points import (
    DUPLICATE_COUNT,
    IDENTITY_WIDTH,
    PRIMARY_HASH,
    PROBE_RADIUS,
    SQUARED_RADIUS,
    STRATUM,
    limit_duplicates,
    merge_duplicates,
)
from imbal_spark.neighbors.tuning import PointSetSummary
from imbal_spark.runtime.packed_rows import (
    BLOB_SCHEMA,
    Batches,
    PackedRows,
    can_collect,
    collect_fields,
    get_chunk_row_count,
    group_by_shuffle_key,
    pack_rows,
    shuffle_blobs,
    spool_blobs,
)
from imbal_spark.runtime.session_capabilities import get_parallelism
from imbal_spark.runtime.tasks import limit_native_threads

_KEYS_PER_TASK = 8  # a merge task has the partial results of one shuffle key in memory at a time


def search_on_driver(index: BucketIndex, queries: Array, points: Array, neighbor_width: int) -> NeighborBatch:
    """Search `points` in a thread pool, for inputs so small that a Spark job would cost more than the search."""
    with threadpool_limits(1), ThreadPoolExecutor(thread_count := min(8, os.cpu_count() or 1)) as pool:
        searcher = ReferenceSearcher(index.assign_buckets(points), index)
        queries = index.set_probe_radius(index.assign_buckets(queries))
        searcher.build_tiles(index.get_segments(queries), pool.map)
        return searcher.find_neighbors(queries, neighbor_width, pool.map, thread_count)


def search_by_broadcast(
    index: BucketIndex, queries: Array, points: PackedRows, task_count: int, neighbor_width: int
) -> PackedRows:
    """Send `queries` in the closure of `task_count` tasks, each of which scans a part of `points` without a shuffle.

    `queries` must have distinct keys, in ascending order. Each task returns a partial result for every query. These
    are merged on the driver if they fit there, and after a shuffle otherwise.
    """
    assert points.source is not None
    queries, k = index.set_probe_radius(index.assign_buckets(queries)), index.k
    width, partial_count = NeighborBatch.get_row_width(k, neighbor_width), len(queries) * task_count
    merges_on_driver = can_collect(partial_count, width)
    merge_task_count = 1 if merges_on_driver else _get_merge_task_count(points, partial_count, width)

    def scan_partition(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
        task_queries, best = queries.copy(), NeighborBatch.create_empty(queries, k, neighbor_width)
        squared_radii = view_as_float64(task_queries)[:, SQUARED_RADIUS]
        for chunk in chunks:
            searcher = ReferenceSearcher(index.assign_buckets(chunk), index)
            for block in iter_slices(len(task_queries), get_chunk_row_count(width) // 2):
                chunk_result = searcher.find_neighbors(task_queries[block], neighbor_width)
                changed = np.flatnonzero(chunk_result.is_present[:, 0])
                chunk_result.rows[:, PARTITION_ID] = 1  # differs from the 0 in `best`, so that the merge uses both
                combined = NeighborBatch(np.concatenate([best.rows[block][changed], chunk_result.rows[changed]]), k)
                best.rows[block][changed] = combined.merge_partial_results().rows  # both sides are sorted by key
            squared_radii[:] = np.minimum(squared_radii, best.squared_distances[:, -1])
        best.rows[:, PARTITION_ID] = task_context.partitionId() if (task_context := TaskContext.get()) else 0
        yield from _pack_partial_results(best.rows, merge_task_count)

    blobs = replace(points, source=points.source.coalesce(task_count)).map_partitions(scan_partition)
    if merges_on_driver:
        partial_results = NeighborBatch(collect_fields(blobs).reshape(-1, width), k)
        return PackedRows(points.spark, width, partial_results.merge_partial_results().rows)
    return _merge_by_shuffle(blobs, merge_task_count, k, width)


def search_by_shuffle(
    index: BucketIndex,
    queries: PackedRows | Array,
    points: PackedRows,
    query_set: PointSetSummary,
    reference_set: PointSetSummary,
    neighbor_width: int,
) -> PackedRows:
    """Shuffle `points` to the search partitions of their buckets, and `queries` to every partition that they probe.

    A second shuffle merges the partial results. If the queries are whole strata of `points`, `queries` can be a
    boolean mask over the strata. Those points are then read, and assigned to buckets, only once.
    """
    k, point_width, width = index.k, points.width, NeighborBatch.get_row_width(index.k, neighbor_width)
    max_rows = 2 * get_chunk_row_count(max(point_width, index.metric.dimension_count // 2))
    partitioner = SearchPartitioner(index, query_set, reference_set, max_rows, 2 * get_parallelism(points.spark))
    merge_task_count = _get_merge_task_count(points, query_set.row_count * min(partitioner.partition_count, 3), width)
    sample, is_query_stratum = reference_set.sample, None if isinstance(queries, PackedRows) else queries.ravel()

    def route_points(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
        router = _PointRouter(index, partitioner, sample)
        for chunk in chunks:
            chunk = index.assign_buckets(merge_duplicates(chunk))
            yield from router.pack_references(chunk)
            if is_query_stratum is not None:
                yield from router.pack_queries(chunk[is_query_stratum[chunk[:, STRATUM]]])

    def route_queries(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
        router = _PointRouter(index, partitioner, sample)
        for chunk in chunks:
            yield from router.pack_queries(index.assign_buckets(merge_duplicates(chunk)))

    def search_partition(batches: Batches) -> Iterator[pa.RecordBatch]:
        with limit_native_threads():
            searcher, loaded_partition_id = ReferenceSearcher(sample[:0], index), -1
            for shuffle_key, arrays in group_by_shuffle_key(batches, point_width):
                partition_id, is_query = divmod(shuffle_key, 2)
                # Reference points exhaust `arrays` here. A partition that has only queries gets an empty searcher.
                if not is_query or partition_id != loaded_partition_id:
                    references = sample[:0] if is_query else np.concatenate(list(arrays))
                    searcher, loaded_partition_id = ReferenceSearcher(references, index), partition_id
                for chunk in concatenate_into_chunks(arrays, get_chunk_row_count(max(width, point_width))):
                    partial_result = searcher.find_neighbors(chunk, neighbor_width)
                    partial_result.rows[:, PARTITION_ID] = partition_id
                    yield from _pack_partial_results(partial_result.rows, merge_task_count)

    blobs = points.map_partitions(lambda chunks: spool_blobs(route_points(chunks)))
    if isinstance(queries, PackedRows):
        blobs = blobs.union(queries.map_partitions(lambda chunks: spool_blobs(route_queries(chunks))))
    partial_results = shuffle_blobs(blobs, partitioner.partition_count, 2).mapInArrow(search_partition, BLOB_SCHEMA)
    return _merge_by_shuffle(partial_results, merge_task_count, k, width)


@dataclass
class _PointRouter:
    """Packs points, whose buckets must be assigned, for the shuffle. `sample` is a sample of the reference points.

    Partition p has the shuffle key 2p for its reference points and 2p + 1 for its queries, which therefore sort last.
    """

    index: BucketIndex
    partitioner: SearchPartitioner
    sample: Array

    def pack_references(self, points: Array) -> Iterator[pa.RecordBatch]:
        points = points.take(limit_duplicates(points, self.index.get_search_groups(points), self.index.k), axis=0)
        points[:, DUPLICATE_COUNT] = 1  # limit_duplicates has expanded the counts into separate rows
        indices, partition_ids = self.partitioner.assign_references(points)
        return _pack_by_key(points, indices, 2 * partition_ids)

    def pack_queries(self, points: Array) -> Iterator[pa.RecordBatch]:
        for block in iter_slices(len(points), 65_536):
            queries = self.index.set_probe_radius(points[block])
            # A query without a finite radius would be sent to every partition of its search group. The distance to
            # its k-th neighbor in the sample is an upper bound of the true one, and serves as its radius.
            is_unbounded = np.isinf(view_as_float64(queries)[:, SQUARED_RADIUS : PROBE_RADIUS + 1]).all(axis=1)
            if (needs_radius := is_unbounded & self.partitioner.is_split[self.index.get_search_groups(queries)]).any():
                sample_result = self._sample_searcher.find_neighbors(queries[needs_radius], IDENTITY_WIDTH)
                view_as_float64(queries)[needs_radius, SQUARED_RADIUS] = sample_result.squared_distances[:, -1]
            indices, partition_ids = self.partitioner.assign_queries(queries)
            yield from _pack_by_key(queries, indices, 2 * partition_ids + 1)

    @cached_property
    def _sample_searcher(self) -> ReferenceSearcher:
        return ReferenceSearcher(self.index.assign_buckets(self.sample.copy()), self.index)


def _pack_by_key(rows: Array, indices: Array, shuffle_keys: Array) -> Iterator[pa.RecordBatch]:
    """Yield blobs in which `rows[indices[i]]` has the key `shuffle_keys[i]`, copying a quarter chunk at a time."""
    order = np.argsort(shuffle_keys, kind="stable")
    for block in iter_slices(len(order), get_chunk_row_count(rows.shape[1]) // 4):
        yield from pack_rows(rows.take(indices[order[block]], axis=0), shuffle_keys[order[block]])


def _get_merge_task_count(points: PackedRows, row_count: int, width: int) -> int:
    """Return enough tasks that a shuffle key has about half a chunk, at most, of the `row_count` partial results."""
    return max(get_parallelism(points.spark), row_count // (_KEYS_PER_TASK * get_chunk_row_count(width) // 2 + 1))


def _pack_partial_results(rows: Array, task_count: int) -> Iterator[pa.RecordBatch]:
    """Yield blobs for `task_count` merge tasks, in which all partial results of a query have the same shuffle key."""
    return _pack_by_key(rows, np.arange(len(rows)), (rows[:, PRIMARY_HASH] >> 8) % (task_count * _KEYS_PER_TASK))


def _merge_by_shuffle(blobs: DataFrame, task_count: int, k: int, width: int) -> PackedRows:
    """Return one row for each query, lazily merged from the `blobs` of `_pack_partial_results`."""

    def read_chunks(batches: Batches) -> Iterator[Array]:
        for _, arrays in group_by_shuffle_key(batches, width):
            yield NeighborBatch(np.concatenate(list(arrays)), k).merge_partial_results().rows

    return PackedRows(blobs.sparkSession, width, None, shuffle_blobs(blobs, task_count, _KEYS_PER_TASK), read_chunks)
