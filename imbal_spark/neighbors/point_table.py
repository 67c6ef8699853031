"""The first pass over the features of a table, and what it leaves for the searches and for later steps of a chain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array, iter_slices, view_as_float64
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.data.moments import Moments
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.encoder import reject_infinite_values
from imbal_spark.neighbors.point_cache import PointCache, compact_points
from imbal_spark.neighbors.point_reader import PointReader
from imbal_spark.neighbors.point_sample import DriverPoints, SamplingPlan, compute_point_weights, is_sampled
from imbal_spark.neighbors.points import DUPLICATE_COUNT, HEADER_WIDTH, PRIMARY_HASH, STRATUM, merge_duplicates
from imbal_spark.neighbors.row_set import RowSet
from imbal_spark.runtime.frame_cache import FrameCache
from imbal_spark.runtime.packed_rows import PackedRows, concatenate_blobs, get_chunk_row_count, pack_rows, spool_blobs
from imbal_spark.runtime.session_capabilities import get_parallelism

_SAMPLE_BLOBS, _MOMENT_BLOBS, _CACHED_BLOBS = range(3)  # shuffle keys


@dataclass(frozen=True)
class PointTable:
    """The labeled rows of a table as points, each read from the cheapest of the driver, the cache and the source."""

    table: ProfiledTable
    reader: PointReader
    rows: DataFrame  # a result of `reader.add_row_hashes`
    counts: ClassCounts
    driver_points: DriverPoints
    cache: PointCache | None = None

    @property
    def is_local(self) -> bool:
        """Whether all points are on the driver."""
        return bool(self.driver_points.plan.complete_strata[self.counts.nonempty_strata].all())

    def select_points(self, strata: StratumMask, rows: RowSet | None = None) -> PackedRows:
        """Return the points of `strata`, or only those in `rows`."""
        table, width, strata = self.table, self.reader.width, strata & self.counts.nonempty_strata
        columns = rows.local_columns if rows else {}
        if columns is not None and self.driver_points.plan.complete_strata[strata].all():
            points = self.driver_points.points
            is_selected = strata.ravel()[points[:, STRATUM]]
            is_selected &= not rows or np.isin(points[:, PRIMARY_HASH], columns["key"])
            return PackedRows(table.spark, width, points[is_selected])
        if columns is not None and self.cache:
            return self.cache.select_points(strata, columns.get("key"))
        source = table.filter_strata(self.rows, strata)
        source = self.reader.select_columns(rows.filter_frame(source) if rows else source)
        # Use every core, but not thousands of small tasks, whatever the input's partitioning.
        if table.is_skewed:
            source = source.repartition(get_parallelism(table.spark), "imbal_key")
        else:
            source = source.coalesce(max(table.task_count, self.counts.total // (4 * get_chunk_row_count(width))))
        return PackedRows(table.spark, width, None, source, self.reader.read_points)

    def exclude_rows(self, rows: RowSet, row_counts: ClassCounts) -> "PointTable":
        driver_keys, columns = self.driver_points.keys.copy(), rows.local_columns
        on_driver = rows.select_columns().filter_rows(lambda columns: np.isin(columns["key"], driver_keys))
        return replace(
            self,
            rows=rows.filter_frame(self.rows, excludes=True),
            counts=self.counts - row_counts,
            driver_points=self.driver_points.exclude_keys(on_driver.packed.collect_rows()[:, PRIMARY_HASH]),
            cache=self.cache.exclude_keys(columns["key"]) if self.cache and columns is not None else None,
        )


@dataclass(frozen=True)
class PointSources:
    """Where a first pass may cache, and what it may reuse."""

    point_cache: FrameCache  # for the searches
    row_cache: FrameCache  # for the lazy result
    earlier_points: PointTable | None = None  # of the same rows, from an earlier step


def profile_points(
    table: ProfiledTable, reader: PointReader, sources: PointSources, searched_strata: StratumMask | None
) -> tuple[PointTable, Moments]:
    """Return the points of `table` and the moments of their numbers. Refuse a feature without a finite variance.

    If only `searched_strata` will be searched, and the driver can hold them but not the table, Python receives only a
    sample of the other strata. The moments are then estimates, and the result's `rows` may be limited to those strata.
    """
    plan = SamplingPlan.from_counts(table.counts, reader.width)
    earlier = sources.earlier_points if sources.earlier_points and sources.earlier_points.reader == reader else None
    is_local = plan.complete_strata[table.counts.nonempty_strata].all()
    if is_local or (searched_strata is not None and plan.complete_strata[searched_strata].all()):
        plan = plan if is_local or searched_strata is None else replace(plan, complete_strata=searched_strata)
        points = _read_to_driver(table, reader, plan, earlier, None if is_local else sources.row_cache)
        collected = points.driver_points.points
        numbers, weights = _get_numbers(collected, reader), compute_point_weights(collected, table.counts)
        infinite_counts = collected[:, DUPLICATE_COUNT] @ np.isinf(numbers)  # as observed, for the error message
        moments = replace(Moments.from_weighted_matrix(numbers, weights), infinite_counts=infinite_counts)
    else:
        no_points = np.empty((0, reader.width), np.int64)
        unread = DriverPoints(no_points, replace(plan, complete_strata=np.zeros_like(plan.complete_strata)))
        cache = earlier.cache if earlier else None
        points = PointTable(table, reader, reader.add_row_hashes(table), table.counts, unread, cache)
        points, moments = _scan_points(points, plan, sources.point_cache)
    _validate_moments(moments, table.numeric_source_columns)
    return points, moments


def _get_numbers(points: Array, reader: PointReader) -> Array:
    return view_as_float64(points)[:, HEADER_WIDTH : HEADER_WIDTH + reader.number_count]


def _read_to_driver(
    table: ProfiledTable, reader: PointReader, plan: SamplingPlan, earlier: PointTable | None, cache: FrameCache | None
) -> PointTable:
    """Collect the points of `plan`, unless `earlier` has them. A `cache` gets the rows of the complete strata."""
    if driver_points := earlier.driver_points.try_apply_plan(plan) if earlier else None:
        rows = reader.add_row_hashes(table)
        cached = cache.try_add_frame(table.filter_strata(rows, plan.complete_strata)) if cache else None
        return PointTable(table, reader, cached or rows, table.counts, driver_points)
    sampled = reader.add_row_hashes(table, plan.build_filter_sql if cache else None)
    cached = cache.try_add_frame(sampled) if cache else sampled
    source = reader.select_columns((cached or sampled).where("isnotnull(imbal_class)")).coalesce(table.task_count)
    packed = PackedRows(table.spark, reader.width, None, source, reader.read_points)
    driver_points = DriverPoints(
        merge_duplicates(packed.map_chunks(merge_duplicates, reader.width).collect_rows()), plan
    )
    return PointTable(table, reader, cached or reader.add_row_hashes(table), table.counts, driver_points)


def _scan_points(points: PointTable, plan: SamplingPlan, frame_cache: FrameCache) -> tuple[PointTable, Moments]:
    """Read all `points` once: to compute their moments, to collect those of `plan`, and to cache them."""
    reader, rates, packed = points.reader, plan.collection_rates, points.select_points(points.counts.nonempty_strata)

    def scan_partitions(returns_all_points: bool) -> DataFrame:
        def scan_partition(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
            moments = Moments.from_matrix(np.empty((0, reader.number_count)))
            for chunk in chunks:
                for block in iter_slices(len(chunk), (1 << 17) // reader.width):
                    moments += Moments.from_matrix(_get_numbers(chunk[block], reader))
                for block in iter_slices(len(chunk), (1 << 20) // reader.width) if returns_all_points else ():
                    yield from pack_rows(compact_points(chunk[block]), _CACHED_BLOBS)
                yield from pack_rows(merge_duplicates(chunk[is_sampled(chunk, rates)]), _SAMPLE_BLOBS)
            if reader.number_count:
                yield from pack_rows(moments.to_fields(), _MOMENT_BLOBS)

        if returns_all_points:
            return packed.map_partitions(lambda chunks: spool_blobs(scan_partition(chunks)))
        return packed.map_partitions(scan_partition)

    cached = None if points.cache else frame_cache.try_add_frame(scan_partitions(True), is_table_sized=True)
    blobs = (cached or scan_partitions(False)).where(f"shuffle_key < {_CACHED_BLOBS}").collect()
    sample_fields, moment_fields = (
        concatenate_blobs(row.blob for row in blobs if row.shuffle_key == key) for key in (_SAMPLE_BLOBS, _MOMENT_BLOBS)
    )
    points = replace(
        points,
        driver_points=DriverPoints(merge_duplicates(sample_fields.reshape(-1, reader.width)), plan),
        cache=PointCache(cached.where(f"shuffle_key = {_CACHED_BLOBS}"), reader.width) if cached else points.cache,
    )
    return points, Moments.from_fields(moment_fields, reader.number_count)


def _validate_moments(moments: Moments, columns: list[str]) -> None:
    reject_infinite_values(moments.infinite_counts, columns)
    if not (is_finite := np.isfinite(moments.standard_deviation)).all():
        name = columns[np.argmin(is_finite)]
        raise ImbalSparkError(f'Column "{name}" has values too large to square. Replace or rescale them.')
