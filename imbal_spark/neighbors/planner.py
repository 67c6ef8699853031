"""Reads the points of one search, and selects its index and its execution strategy."""

from dataclasses import dataclass

from pyspark.sql import DataFrame

from imbal_spark.arrays import Array, hash_to_uniform
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import check_choice, check_number, check_seed
from imbal_spark.neighbors import execution
from imbal_spark.neighbors.distance import DistanceMetric
from imbal_spark.neighbors.index import BucketIndex
from imbal_spark.neighbors.neighbor_batch import NeighborBatch
from imbal_spark.neighbors.point_sample import SAMPLE_BYTES
from imbal_spark.neighbors.point_table import PointTable
from imbal_spark.neighbors.points import (
    HEADER_WIDTH,
    IDENTITY_WIDTH,
    PRIMARY_HASH,
    merge_duplicates,
)
from imbal_spark.neighbors.row_set import IDENTITY_COLUMNS, RowSet
from imbal_spark.neighbors.search_result import (
    SearchResult,
)
from imbal_spark.neighbors.tuning import PointSetSummary, build_index, tune_index
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.packed_rows import PackedRows, can_collect
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import get_parallelism


@dataclass(frozen=True)
class SearchParams:
    scale: str | None
    recall: float
    random_state: int
    metric: str = "euclidean"

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, ("euclidean", "cosine"))
        check_choice("scale", self.scale, ("standard", None))
        check_number("recall", self.recall, 0, 1, excludes_minimum=True)
        check_seed(self.random_state)


@dataclass(frozen=True)
class SearchReport:
    """The field names are keys of the run report."""

    route: str  # the execution strategy: "driver", "streaming" (broadcast queries) or "shuffle"
    queries: int
    rows: int
    k: int
    exact: bool
    recall: float  # measured on sampled queries; 1 if exact


@dataclass(frozen=True)
class SearchPlanner:
    points: PointTable
    params: SearchParams
    store: IntermediateStore
    metric: DistanceMetric
    reports: list[SearchReport]

    @property
    def table(self) -> ProfiledTable:
        return self.points.table

    @property
    def rows(self) -> DataFrame:
        """The searchable rows, with their hashes."""
        return self.points.rows

    @property
    def counts(self) -> ClassCounts:
        return self.points.counts

    @property
    def point_width(self) -> int:
        return self.points.reader.width

    def _read_points(self, strata: StratumMask, rows: RowSet) -> PackedRows:
        """Materialize the points of `rows`. Their duplicate counts bound their number, if they have been counted."""
        row_counts = rows.count_by_stratum(self.counts)
        strata, counts = (
            (row_counts.nonempty_strata, row_counts) if row_counts.total else (strata, self.counts.keep_strata(strata))
        )
        return self.points.select_points(strata, rows).materialize_rows(self.store, counts.total)

    def _summarize_points(self, strata: StratumMask, strata_per_group: int) -> PointSetSummary:
        sizes = self.counts.keep_strata(strata).values.reshape(-1, strata_per_group).sum(axis=1)
        return PointSetSummary(sizes, self.points.driver_points.select_sample(strata & self.counts.nonempty_strata))

    def search_from_points(
        self, queries: PackedRows, references: StratumMask, k: int, keeps_values: bool = False
    ) -> SearchResult:
        """Search from the materialized points `queries`. One that is among `references` finds itself."""
        sizes = RowSet(queries, IDENTITY_COLUMNS, 0).count_by_stratum(self.counts).by_group_and_class.sum(axis=1)
        rate = min(1, SAMPLE_BYTES / (8 * self.point_width * max(1, sizes.sum())) / 4)
        sample = queries.map_chunks(lambda rows: rows[hash_to_uniform(rows[:, PRIMARY_HASH], 0) < rate], queries.width)
        summary, strata_per_group = PointSetSummary(sizes, sample.collect_rows()), self.counts.values[0].size
        return self._run_search(queries, summary, references, k, strata_per_group, keeps_values, None)

    def _run_search(
        self,
        queries: PackedRows,
        query_set: PointSetSummary,
        references: StratumMask,
        k: int,
        strata_per_group: int,
        keeps_values: bool,
        query_strata: StratumMask | None,
    ) -> SearchResult:
        """Select an index and an execution strategy. The search is exact unless `queries` are whole strata."""
        reference_set, points = (
            self._summarize_points(references, strata_per_group),
            self.points.select_points(references),
        )

        def search_from_driver(index: BucketIndex, query_points: Array, neighbor_width: int) -> PackedRows:
            distinct = merge_duplicates(query_points)
            if points.local_rows is None and len(distinct):
                task_count = self._count_broadcast_tasks(reference_set.row_count)
                return execution.search_by_broadcast(index, distinct, points, task_count, neighbor_width)
            reference_points = query_points if points.local_rows is None else points.local_rows
            rows = execution.search_on_driver(index, distinct, reference_points, neighbor_width).rows
            return PackedRows(points.spark, rows.shape[1], rows)

        def find_true_neighbors(query_points: Array) -> NeighborBatch:
            rows = search_from_driver(exact_index, query_points, HEADER_WIDTH).collect_rows()
            return NeighborBatch(rows, k).merge_partial_results()

        neighbor_width, seed = self.point_width if keeps_values else IDENTITY_WIDTH, self.params.random_state
        result_width = NeighborBatch.get_row_width(k, neighbor_width)
        min_recall = 1 if query_strata is None else self.params.recall
        is_shuffled = queries.local_rows is None or not can_collect(len(queries.local_rows) / 2, result_width)
        with track_phase(self.table.spark, "search neighbors"):
            exact_index = build_index(self.metric, k, strata_per_group, query_set, reference_set, seed)
            index, recall = tune_index(
                exact_index, query_set, reference_set, min_recall, seed, find_true_neighbors, is_shuffled
            )
            if is_shuffled:
                sent = queries if query_strata is None or (query_strata & ~references).any() else query_strata
                packed = execution.search_by_shuffle(index, sent, points, query_set, reference_set, neighbor_width)
            else:
                packed = search_from_driver(index, queries.collect_rows(), neighbor_width)
        route = "shuffle" if is_shuffled else "streaming" if points.local_rows is None else "driver"
        self.reports.append(
            SearchReport(route, query_set.row_count, reference_set.row_count, k, recall is None, recall or 1.0)
        )
        return SearchResult(packed, k, query_set.row_count, recall is None)

    def _count_broadcast_tasks(self, reference_count: int) -> int:
        """Prefer few long tasks, since each gets faster as its radii shrink, unless they could be uneven."""
        profile = self.table.profile
        is_even = profile.largest_partition_size * profile.partition_count <= 1.5 * profile.row_count
        return get_parallelism(self.table.spark) * (1 if is_even and reference_count < 4_000_000 else 2)
