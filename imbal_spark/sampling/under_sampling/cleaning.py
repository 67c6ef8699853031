"""What cleaning samplers share. They identify a row by a 128-bit hash of its features, label, group and id."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.neighbors.search import NeighborSearch, RowSet
from imbal_spark.sampling.context import ResampleContext
from imbal_spark.sampling.under_sampling.base import RowRemovingSampler, RowSelection
from imbal_spark.sampling.under_sampling.represented_rows import REPRESENTED_ROWS_COLUMN, replace_removed_rows


@dataclass(frozen=True)
class Removal:
    rows: RowSet
    counts: ClassCounts
    is_last_row_retained: Array  # [group, class]: where every row was selected for removal

    @staticmethod
    def from_rows(search: NeighborSearch, selected: RowSet) -> "Removal":
        """Materialize `selected`, except one row, with its duplicates, of each class that would have no real row."""
        rows = selected.materialize_rows(search.store)
        counts, lowest_keys = rows.summarize_strata(search.counts)
        # A class keeps a synthetic row only if it has no real one.
        protected = search.counts.real_strata | search.counts.select_classes(search.counts.real == 0)
        if (emptied := protected & (counts.values == search.counts.values)).any():
            retained_keys = lowest_keys[emptied]
            rows = rows.filter_rows(lambda columns: ~np.isin(columns["key"], retained_keys))
            counts = rows.count_by_stratum(search.counts)
        return Removal(rows, counts, ClassCounts(emptied).by_group_and_class > 0)

    def __add__(self, other: "Removal") -> "Removal":
        is_last_row_retained = self.is_last_row_retained | other.is_last_row_retained
        return Removal(self.rows.union_rows(other.rows), self.counts + other.counts, is_last_row_retained)


@dataclass(kw_only=True, eq=False)
class CleaningSampler(RowRemovingSampler):
    """The base class of samplers that remove rows because of their neighbors' classes."""

    sampling_type = "clean"
    has_exact_counts = False

    def _select_rows(self, context: ResampleContext) -> RowSelection:
        table, search = context.table, context.search
        removal = self._find_removal(context, context.resolver.select_target_classes(self.sampling_strategy, "clean"))
        context.add_note(removal.is_last_row_retained, "every row met the rule for removal, so one was retained")
        if not removal.counts.total:
            rows, represented_rows = table.rows, "null"
        elif self.record_state:
            rows, represented_rows = replace_removed_rows(search, removal.rows, removal.counts), REPRESENTED_ROWS_COLUMN
        else:
            rows, represented_rows = removal.rows.filter_frame(search.rows, excludes=True), "null"
        find_remaining_points = cache(lambda: search.exclude_rows(removal.rows, removal.counts).points)
        return RowSelection(
            rows,
            table.counts - removal.counts,
            lambda: _join_causes(search, removal.rows),
            represented_rows,
            lambda sample: ~np.isin(sample.keys, find_remaining_points().driver_points.keys),
            find_remaining_points,
        )

    def _find_removal(self, context: ResampleContext, target_classes: Array) -> Removal:
        """Return the rows to remove from the classes in the mask `target_classes`."""
        raise NotImplementedError


def _join_causes(search: NeighborSearch, removed: RowSet) -> DataFrame:
    """Return the `removed` rows, each with the row that caused its removal as the struct `imbal_cause`."""
    known_causes = removed.to_frame().where("imbal_cause_key != 0")
    causes = known_causes.groupBy("imbal_key").agg(F.min("imbal_cause_key").alias("imbal_cause_key"))
    neighbors = search.rows.select(
        F.col("imbal_key").alias("imbal_cause_key"), search.table.view.build_row_struct().alias("imbal_cause")
    )
    neighbors = neighbors.join(removed.packed.add_join_hint(causes), "imbal_cause_key").dropDuplicates(["imbal_key"])
    return removed.filter_frame(search.rows).join(neighbors.hint("merge"), "imbal_key", "left")
