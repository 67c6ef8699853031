"""The state that one call of a sampler has, and the state that the steps of a chain share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.data.leak_detection import summarize_features
from imbal_spark.data.role_inference import DetectedColumns
from imbal_spark.data.table import ProfiledTable
from imbal_spark.inference.role_table import ColumnRoleTable
from imbal_spark.neighbors.search import NeighborSearch, PointSources, PointTable, SearchParams, SearchReport
from imbal_spark.runtime.frame_cache import FrameCache
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.sampling.step_sample import RemovalFlagger, StepSample
from imbal_spark.sampling.strategy import StrategyResolver

# Returns the rows with which the result will be stored, or None. A synthetic row must not take one of their keys.
RetainedRowReader = Callable[[], DataFrame | None]
_MAX_NOTED_CLASSES = 30


@dataclass
class ChainContext:
    read_retained_rows: RetainedRowReader = lambda: None
    known_columns: DetectedColumns | None = None
    last_table: ProfiledTable | None = None  # it is reused if the next step has the same input
    last_result: "ResampleResult | None" = None  # its DataFrame is known to be deterministic
    samples: list[StepSample] = field(default_factory=list)  # of each step that has searched
    point_cache: FrameCache = field(default_factory=FrameCache)  # released when the last step returns
    row_cache: FrameCache = field(default_factory=FrameCache)  # released with the result
    _is_running: bool = False

    def run_sampler(self, resample: Callable[[], DataFrame]) -> DataFrame:
        """Return the result of `resample`, which may run steps through this method too."""
        if self._is_running:
            return resample()
        self._is_running = True
        try:
            self.row_cache.release_with(result := resample())
        except BaseException:
            self.row_cache.release()
            raise
        finally:
            self._is_running, self.last_result = False, None
            self.point_cache.release()
        return result

    def is_last_result(self, df: DataFrame) -> bool:
        return self.last_result is not None and self.last_result.df is df

    def find_remaining_points(self, df: DataFrame) -> PointTable | None:
        """Return the points of `df`, if it is the result of a step that has read them."""
        find_points = self.last_result.find_remaining_points if self.last_result and self.is_last_result(df) else None
        return find_points() if find_points else None


@dataclass
class ResampleContext:
    table: ProfiledTable
    search_params: SearchParams
    store: IntermediateStore
    chain: ChainContext
    notes: list[str] = field(default_factory=list)
    prepared_search: NeighborSearch | None = None

    @property
    def resolver(self) -> StrategyResolver:
        return StrategyResolver.from_profile(self.table.profile)

    @property
    def search(self) -> NeighborSearch:
        """Created on first use, because that costs a pass over the features."""
        return self.prepare_search()

    @property
    def search_reports(self) -> list[SearchReport]:
        return self.prepared_search.reports if self.prepared_search else []

    def prepare_search(self, strata: StratumMask | None = None) -> NeighborSearch:
        """Return the search. If this first call gives `strata`, the sampler may use the rows of those only."""
        if not self.prepared_search:
            chain, table = self.chain, self.table
            sources = PointSources(chain.point_cache, chain.row_cache, chain.find_remaining_points(table.view.df))
            self.prepared_search = NeighborSearch.from_table(
                table, self.search_params, self.store, sources, searched_strata=strata
            )
        return self.prepared_search

    def describe_columns(self) -> ColumnRoleTable:
        """Return the roles. They include the probable leaks if a search has sampled the features."""
        table, categorical = self.table, self.table.roles.categorical
        if not self.search_reports:
            return table.column_roles
        names, sizes = table.numeric_source_columns + categorical, table.profile.original_sizes.real_by_class
        return table.describe_columns(summarize_features(*self.search.feature_sample, sizes, names, len(categorical)))

    def add_note(self, mask: Array, message: str) -> None:
        """Report `message` for each class in the [group, class] `mask`."""
        for index in np.flatnonzero(mask.any(axis=0))[:_MAX_NOTED_CLASSES]:
            groups = f" in {mask[:, index].sum():,} of {len(mask):,} groups" if len(mask) > 1 else ""
            self.notes.append(f"Class {self.table.classes[index]!r}{groups}: {message}.")


@dataclass(frozen=True)
class ResampleResult:
    df: DataFrame
    counts: ClassCounts
    # Returns the removed rows of `table.rows`, with `imbal_cause` if a neighbor caused their removal.
    select_removed_rows: Callable[[], DataFrame]
    flag_removed_rows: RemovalFlagger | None = None  # if a search selected them
    find_remaining_points: Callable[[], PointTable] | None = None  # if they are all rows of `df`
    is_reweighted: bool = False  # whether the step wrote weights that restore the class sizes
