"""Cleaning samplers that remove rows whose neighbors are of another class."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
from pyspark.sql import types as T

from imbal_spark.arrays import Array, count_row_matches
from imbal_spark.errors import check_choice, check_flag, check_integer, check_number
from imbal_spark.neighbors.search import NeighborBatch, NeighborSearch, SearchResult
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.sampling.base import define_param
from imbal_spark.sampling.context import ResampleContext
from imbal_spark.sampling.strategy import StrategyResolver
from imbal_spark.sampling.under_sampling.cleaning import CleaningSampler, Removal


def is_misclassified_by_vote(classes: Array, voter_classes: Array) -> Array:
    """Return whether the mode of each row of `voter_classes` differs from `classes`.

    The lowest class wins a tie, and -1 is no vote.
    """
    vote_counts = count_row_matches(voter_classes, voter_classes >= 0)
    winners = np.where(vote_counts == vote_counts.max(axis=1, keepdims=True), voter_classes, 2**62).min(axis=1)
    return (winners != classes) & (winners >= 0)


def is_removed_by_enn(batch: NeighborBatch, kind_sel: str) -> Array:
    if kind_sel == "all":
        return np.asarray(batch.is_other_class.any(axis=1))
    return is_misclassified_by_vote(batch.query_classes, batch.neighbor_classes)


@dataclass(kw_only=True, eq=False)
class EditedNearestNeighbours(CleaningSampler):
    """Removes a row unless its nearest neighbors have its class (Wilson, 1972).

    >>> df = spark.range(100).selectExpr("double(id * id) as x", "int(id < 10) as label")
    >>> sampler = EditedNearestNeighbours()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 88, 1: 10}
    """

    n_neighbors: int = define_param(3, "The number of neighbors to examine.")
    kind_sel: str = define_param("all", 'A row is kept if "all" its neighbors, or their "mode", have its class.')

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_choice("kind_sel", self.kind_sel, ("all", "mode"))

    def _find_removal(self, context: ResampleContext, target_classes: Array) -> Removal:
        return self._run_round(context.search, _find_neighbors(context.search, target_classes, self.n_neighbors))

    def _run_round(self, search: NeighborSearch, neighbors: SearchResult) -> Removal:
        return Removal.from_rows(search, neighbors.select_rows(partial(is_removed_by_enn, kind_sel=self.kind_sel)))

    def _run_rounds(
        self,
        context: ResampleContext,
        target_classes: Array,
        neighbor_counts: Iterator[int],
        *,
        stop_on_convergence: bool,
        stop_below_minority_size: bool,
    ) -> Removal:
        """Run one round for each of `neighbor_counts`. A round that would empty a class is the last."""
        search, minority_index = context.search, context.resolver.minority_index
        with IntermediateStore(context.store.scratch_dir) as store:
            initial = _find_neighbors(search, target_classes, self.n_neighbors).materialize_rows(store)
            total = last = self._run_round(search, initial.keep_nearest(next(neighbor_counts)))
            for k in neighbor_counts:
                other_sizes = np.delete((search.counts - total.counts).by_class, minority_index)
                if (
                    (search.counts.group_count == 1 and last.is_last_row_retained.any())
                    or (stop_below_minority_size and (other_sizes < search.counts.by_class[minority_index]).any())
                    or (stop_on_convergence and not last.counts.total)
                ):
                    break
                remaining = search.exclude_rows(total.rows, total.counts)
                resolver = StrategyResolver.from_profile(context.table.profile, total.counts.real_by_class)
                classes = resolver.select_target_classes(self.sampling_strategy, self.sampling_type)
                if (removed := total.rows.local_columns) is not None and (classes == target_classes).all():
                    neighbors = _refresh_neighbors(initial.keep_nearest(k), remaining, removed["key"].copy(), store)
                else:
                    neighbors = _find_neighbors(remaining, classes, k)
                total += (last := self._run_round(remaining, neighbors))
        return total


def _find_neighbors(search: NeighborSearch, query_classes: Array, k: int) -> SearchResult:
    return search.find_neighbors(search.counts.select_classes(query_classes), search.counts.nonempty_strata, k)


def _refresh_neighbors(
    neighbors: SearchResult, remaining: NeighborSearch, removed_keys: Array, store: IntermediateStore
) -> SearchResult:
    """Return the neighbors within `remaining`. Only a row that has a removed neighbor is searched again."""

    def has_removed_neighbor(batch: NeighborBatch) -> Array:
        return np.asarray(np.isin(batch.neighbor_keys, removed_keys).any(axis=1))

    neighbors = neighbors.filter_queries(lambda batch: ~np.isin(batch.query_keys, removed_keys))
    strata = remaining.counts.nonempty_strata
    stale_rows = neighbors.select_rows(has_removed_neighbor).select_columns().materialize_rows(store)
    refreshed = remaining.find_neighbors(strata, strata, neighbors.k, query_rows=stale_rows)
    return neighbors.filter_queries(lambda batch: ~has_removed_neighbor(batch)).union_queries(refreshed)


@dataclass(kw_only=True, eq=False)
class RepeatedEditedNearestNeighbours(EditedNearestNeighbours):
    """Repeats `EditedNearestNeighbours` until a round removes no row (Tomek, 1976).

    >>> df = spark.range(100).selectExpr("double(id * id) as x", "int(id < 10) as label")
    >>> sampler = RepeatedEditedNearestNeighbours()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 87, 1: 10}
    """

    max_iter: int = define_param(100, "The maximum number of rounds.")

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_integer("max_iter", self.max_iter)

    def _find_removal(self, context: ResampleContext, target_classes: Array) -> Removal:
        counts = repeat(self.n_neighbors, self.max_iter)
        return self._run_rounds(
            context, target_classes, counts, stop_on_convergence=True, stop_below_minority_size=True
        )


@dataclass(kw_only=True, eq=False)
class AllKNN(EditedNearestNeighbours):
    """Runs `EditedNearestNeighbours` with 1, 2, ..., `n_neighbors` neighbors (Tomek, 1976).

    >>> df = spark.range(100).selectExpr("double(id * id) as x", "int(id < 10) as label")
    >>> sampler = AllKNN()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 87, 1: 10}
    """

    allow_minority: bool = define_param(
        False, "Whether to continue after a class has become smaller than the minority."
    )

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_flag("allow_minority", self.allow_minority)

    def _find_removal(self, context: ResampleContext, target_classes: Array) -> Removal:
        counts, protects_minority = iter(range(1, self.n_neighbors + 1)), not self.allow_minority
        return self._run_rounds(
            context, target_classes, counts, stop_on_convergence=False, stop_below_minority_size=protects_minority
        )


@dataclass(kw_only=True, eq=False)
class NeighbourhoodCleaningRule(CleaningSampler):
    """Removes rows that their neighbors misclassify, and neighbors that misclassify a minority row (Laurikkala, 2001).

    >>> df = spark.range(100).selectExpr("double(id * id) as x", "int(id % 10 = 5) as label")
    >>> sampler = NeighbourhoodCleaningRule()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 60, 1: 10}
    """

    n_neighbors: int = define_param(3, "The number of neighbors that vote.")
    threshold_cleaning: float = define_param(
        0.5, "Neighbors are removed only from classes that are larger than this multiple of the minority."
    )

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_number("threshold_cleaning", self.threshold_cleaning)

    def _find_removal(self, context: ResampleContext, target_classes: Array) -> Removal:
        search, minority_index, class_count = context.search, context.resolver.minority_index, len(target_classes)
        sizes = search.counts.by_group_and_class
        is_large_target = (target_classes & (sizes > sizes[:, minority_index, None] * self.threshold_cleaning)).ravel()

        def is_misclassified_target(batch: NeighborBatch) -> Array:
            return target_classes[batch.query_classes % class_count] & is_removed_by_enn(batch, "mode")

        def is_misclassifying_neighbor(batch: NeighborBatch) -> Array:
            # As in imbalanced-learn, a minority row is one of its own voters.
            voters = np.column_stack([batch.query_classes, batch.neighbor_classes[:, :-1]])
            is_minority = batch.query_classes % class_count == minority_index
            is_misclassified = is_minority & is_misclassified_by_vote(batch.query_classes, voters)
            return is_misclassified[:, None] & is_large_target[batch.neighbor_classes]

        query_classes = target_classes | (np.arange(class_count) == minority_index)
        neighbors = _find_neighbors(search, query_classes, self.n_neighbors)
        selected = neighbors.select_rows(is_misclassified_target, is_misclassifying_neighbor)
        return Removal.from_rows(search, search.count_duplicates(selected, search.counts.select_classes(query_classes)))
