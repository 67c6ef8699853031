"""Neighbor search over a table. This module is the interface of the package."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import (
    STRATA_PER_CLASS,
    ClassCounts,
    StratumMask,
    get_group_class_index,
    is_real_stratum,
)
from imbal_spark.data.table import ProfiledTable
from imbal_spark.neighbors import mutual_nearest
from imbal_spark.neighbors.distance import NULL_CODE, DistanceMetric
from imbal_spark.neighbors.feature_space import FeatureSpace, PointSample
from imbal_spark.neighbors.neighbor_batch import NeighborBatch
from imbal_spark.neighbors.planner import SearchParams, SearchPlanner, SearchReport
from imbal_spark.neighbors.point_reader import PointReader
from imbal_spark.neighbors.point_sample import compute_point_weights
from imbal_spark.neighbors.point_table import PointSources, PointTable, profile_points
from imbal_spark.neighbors.points import (
    COUNTED_IDENTITY_WIDTH,
    DUPLICATE_COUNT,
    PRIMARY_HASH,
    STRATUM,
)
from imbal_spark.neighbors.row_set import Columns, RowSet
from imbal_spark.neighbors.search_result import (
    NO_KEY,
    REAL_NEIGHBOR_COLUMNS,
    SELECTION_COLUMNS,
    BatchFunction,
    SearchResult,
    build_selection,
)
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.progress import track_phase

__all__ = [
    "NULL_CODE",
    "FeatureSpace",
    "NeighborBatch",
    "NeighborSearch",
    "PointSample",
    "PointSources",
    "PointTable",
    "RowSet",
    "SearchParams",
    "SearchReport",
    "SearchResult",
]

MAX_NEIGHBORS = 200
_MAX_SAMPLED_DUPLICATES, _MAX_SAMPLE_CELLS = 20, 3_000_000
SEARCH_PARAM_DOCS = {
    "scale": '"standard" divides each numeric feature by its standard deviation. None uses the raw values.',
    "metric": '"euclidean", or "cosine" to compare each array or vector column by its angle. If there is no such '
    "column, the numeric columns together are compared so.",
    "recall": "The minimum fraction of the true neighbors to find. 1.0 is an exact search.",
    "random_state": "The seed. The same rows and seed give the same result, whatever the partitioning.",
}


class NeighborSearch(SearchPlanner):
    """Finds neighbors within each group of a table. Query and reference rows are selected by stratum masks."""

    @staticmethod
    def from_table(
        table: ProfiledTable,
        params: SearchParams,
        store: IntermediateStore,
        sources: PointSources,
        *,
        searched_strata: StratumMask | None = None,
        tag_sql: str | None = None,
    ) -> "NeighborSearch":
        """Prepare `table` for searching, which costs at most one pass over its features.

        With `searched_strata`, no other rows may be used. `tag_sql` replaces the secondary hash.
        """
        table.require_features()
        reader = PointReader.from_table(table, params.metric, tag_sql)
        with track_phase(table.spark, "profile features"):
            points, moments = profile_points(table, reader, sources, searched_strata)
        sample = points.driver_points.select_sample(table.counts.nonempty_strata, is_uniform=False)
        sample = sample if len(sample) else points.driver_points.points[:1]
        weights = compute_point_weights(sample, table.counts)
        metric = DistanceMetric(moments, sample, params.scale is not None, weights, reader.normalized_blocks)
        return NeighborSearch(points, params, store, metric, [])

    @cached_property
    def feature_sample(self) -> tuple[Array, Array]:
        """A sample of the real rows in random order, and their class indices. Categories are hashes, and come last."""
        points = self.points.driver_points.select_sample(self.table.counts.real_strata, is_uniform=False)
        indices = np.repeat(np.arange(len(points)), np.minimum(points[:, DUPLICATE_COUNT], _MAX_SAMPLED_DUPLICATES))
        points = points[indices[: max(len(points), _MAX_SAMPLE_CELLS // self.point_width)]]
        codes = points[:, self.point_width - self.points.reader.category_count :]
        x = np.hstack([self.metric.get_numeric_values(points), np.where(codes == NULL_CODE, np.nan, codes)])
        return x, get_group_class_index(points[:, STRATUM]) % self.counts.class_count

    def get_sample(self) -> PointSample:
        """Return the real rows that the first pass has collected."""
        driver_points = self.points.driver_points
        points = driver_points.points[is_real_stratum(driver_points.points[:, STRATUM])]
        sampled_counts = self.counts.keep_strata(driver_points.plan.collection_rates < 1)
        return PointSample(FeatureSpace(self.table, self.points.reader), points, sampled_counts.real_by_class == 0)

    def find_neighbors(
        self,
        queries: StratumMask,
        references: StratumMask,
        k: int,
        *,
        query_rows: RowSet | None = None,
        same_class: bool = False,
        keeps_values: bool = False,
    ) -> SearchResult:
        """Return the `k` nearest other rows in `references` of each row in `queries`.

        The materialized `query_rows` narrows the queries, and makes the search exact. `same_class` narrows the
        references of each query to its class. `keeps_values` includes the neighbors' features in the result.
        """
        queries = queries & self.counts.nonempty_strata
        overlaps = bool((queries & references).any())
        if query_rows:
            result = self.search_from_points(
                self._read_points(queries, query_rows), references, k + overlaps, keeps_values
            )
        else:
            strata_per_group = STRATA_PER_CLASS * (1 if same_class else self.counts.class_count)
            points, summary = self.points.select_points(queries), self._summarize_points(queries, strata_per_group)
            result = self._run_search(
                points, summary, references, k + overlaps, strata_per_group, keeps_values, queries
            )
        return result.drop_self_matches() if overlaps else result

    def count_neighbor_classes(self, queries: StratumMask, references: StratumMask, k: int) -> RowSet:
        """Return each query with `neighbor_count` (at most `k`) and `other_class_count` among its nearest rows."""
        return self.find_neighbors(queries, references, k).compute_columns(
            ("neighbor_count", "other_class_count"),
            lambda batch: np.column_stack([batch.is_present.sum(axis=1), batch.is_other_class.sum(axis=1)]),
        )

    def find_mutual_nearest(self, *, different_class: bool) -> RowSet:
        """Return the rows that are each the strictly nearest neighbor of the other, whose key is in `cause_key`.

        An approximate search may miss a pair but never reports a false one, because both endpoints are verified.
        """
        # A pair of different classes has an endpoint outside the largest class, so that class needs no queries.
        is_query_class = (np.arange(self.counts.class_count) != self.counts.by_class.argmax()) | (not different_class)
        references = self.counts.nonempty_strata
        result = self.find_neighbors(self.counts.select_classes(is_query_class), references, 2, keeps_values=True)
        steps: list[BatchFunction] = [
            partial(
                mutual_nearest.build_candidate_queries, is_query_class=is_query_class, different_class=different_class
            )
        ]
        for build_queries in steps if result.is_exact else [*steps, mutual_nearest.build_reverse_queries]:
            with track_phase(self.table.spark, "search neighbors"):  # a large result is computed only here
                queries = result.map_batches(build_queries, self.point_width).materialize_rows(
                    self.store, result.query_count
                )
            result = self.search_from_points(queries, references, 3, keeps_values=True)
        endpoints = result.map_batches(
            partial(mutual_nearest.select_endpoints, metric=self.metric), len(SELECTION_COLUMNS)
        )
        return RowSet(endpoints, SELECTION_COLUMNS, 2 * result.query_count)

    def find_nearest_remaining(self, removed: RowSet, removed_counts: ClassCounts) -> RowSet:
        """Return each real row of the selection `removed` with `nearest_key`: its nearest real row outside it."""
        strata = removed_counts.real_strata
        unresolved = removed.select_strata(strata).filter_rows(lambda columns: columns["duplicate_count"] > 0)
        # The search that selected a row has usually found that neighbor already.
        removed_keys = None if removed.local_columns is None else removed.local_columns["key"]

        def find_known_key(columns: Columns) -> Array:
            keys = np.column_stack([columns[name] for name in REAL_NEIGHBOR_COLUMNS])
            keys = np.where(removed_keys is None or np.isin(keys, removed_keys), NO_KEY, keys)
            return keys[np.arange(len(keys)), (keys != NO_KEY).argmax(axis=1)]

        rows = unresolved.select_columns(nearest_key=find_known_key)
        resolved = rows.filter_rows(lambda columns: columns["nearest_key"] != NO_KEY)
        unresolved = rows.filter_rows(lambda columns: columns["nearest_key"] == NO_KEY)
        if unresolved.local_columns is not None and not len(unresolved.local_columns["key"]):
            return resolved
        remaining = self.exclude_rows(removed, removed_counts)
        result = remaining.search_from_points(self._read_points(strata, unresolved), remaining.counts.real_strata, 1)
        found = result.compute_columns(["nearest_key"], lambda batch: batch.neighbor_keys[:, 0])
        return resolved.union_rows(found).materialize_rows(self.store)

    def count_duplicates(self, selection: RowSet, strata: StratumMask) -> RowSet:
        """Return `selection`, whose rows are in `strata`, with each row counted exactly once."""
        selection = selection.materialize_rows(self.store)
        counted = self.points.select_points(strata, selection).map_chunks(
            lambda points: build_selection(points[:, :COUNTED_IDENTITY_WIDTH], NO_KEY), len(SELECTION_COLUMNS)
        )
        uncounted = selection.packed.map_chunks(_clear_duplicate_counts, len(SELECTION_COLUMNS))
        return RowSet(uncounted.union_rows(counted), SELECTION_COLUMNS, selection.max_row_count + self.counts.total)

    def look_up_duplicate_counts(self, keys: Array) -> Array | None:
        """Return the number of rows with each of `keys`, or None unless all of them are on the driver."""
        points = self.points.driver_points.points
        matches = points[np.minimum(np.searchsorted(points[:, PRIMARY_HASH], keys), len(points) - 1)]
        return matches[:, DUPLICATE_COUNT] if (matches[:, PRIMARY_HASH] == keys).all() else None

    def exclude_rows(self, rows: RowSet, row_counts: ClassCounts) -> "NeighborSearch":
        """Return a search of the other rows, with the same metric."""
        return replace(self, points=self.points.exclude_rows(rows, row_counts))


def _clear_duplicate_counts(rows: Array) -> Array:
    return np.where(np.arange(rows.shape[1]) == DUPLICATE_COUNT, 0, rows)
