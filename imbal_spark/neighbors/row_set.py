"""A set of table rows, identified by their hashes, with named integer columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.neighbors.points import DUPLICATE_COUNT, PRIMARY_HASH, STRATUM
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.packed_rows import PackedRows

IDENTITY_COLUMNS = ("key", "tag", "stratum", "duplicate_count")
Columns = dict[str, Array]


@dataclass(frozen=True)
class RowSet:
    """An entry represents `duplicate_count` identical rows. A key may repeat, and its counts then add up."""

    packed: PackedRows
    column_names: tuple[str, ...]  # they start with IDENTITY_COLUMNS
    max_row_count: int  # an upper bound on the number of entries

    @property
    def local_columns(self) -> Columns | None:
        """The columns by name, or None if the rows are distributed."""
        rows = self.packed.local_rows
        return None if rows is None else dict(zip(self.column_names, rows.T))

    def filter_rows(self, predicate: Callable[[Columns], Array]) -> "RowSet":
        names = self.column_names
        packed = self.packed.map_chunks(lambda rows: rows[predicate(dict(zip(names, rows.T)))], len(names))
        return replace(self, packed=packed)

    def select_strata(self, strata: StratumMask) -> "RowSet":
        return self.filter_rows(lambda columns: strata.ravel()[columns["stratum"]])

    def select_columns(self, **functions: Callable[[Columns], Array]) -> "RowSet":
        """Return the IDENTITY_COLUMNS and the columns that `functions` compute, which may replace them."""
        names, new_names = self.column_names, tuple(dict.fromkeys([*IDENTITY_COLUMNS, *functions]))

        def compute_columns(rows: Array) -> Array:
            columns = dict(zip(names, rows.T))
            return np.column_stack([functions[n](columns) if n in functions else columns[n] for n in new_names])

        return RowSet(self.packed.map_chunks(compute_columns, len(new_names)), new_names, self.max_row_count)

    def union_rows(self, other: "RowSet") -> "RowSet":
        return RowSet(self.packed.union_rows(other.packed), self.column_names, self.max_row_count + other.max_row_count)

    def materialize_rows(self, store: IntermediateStore) -> "RowSet":
        return replace(self, packed=self.packed.materialize_rows(store, self.max_row_count))

    def summarize_strata(self, counts: ClassCounts) -> tuple[ClassCounts, Array]:
        """Return the number of rows and the lowest key of each stratum of `counts`."""
        totals, lowest_keys = np.zeros(counts.values.size, np.int64), np.full(counts.values.size, 2**63 - 1)
        if (rows := self.packed.local_rows) is None:
            aggregates = ("min(imbal_key)", "0", "first(imbal_stratum)", "sum(imbal_duplicate_count)")
            aggregated = self.to_frame().groupBy("imbal_stratum").agg(*map(F.expr, aggregates))
            rows = np.array(aggregated.collect(), np.int64).reshape(-1, 1 + len(aggregates))[:, 1:]
        np.add.at(totals, rows[:, STRATUM], rows[:, DUPLICATE_COUNT])
        np.minimum.at(lowest_keys, rows[:, STRATUM], rows[:, PRIMARY_HASH])
        return ClassCounts(totals.reshape(counts.values.shape)), lowest_keys.reshape(counts.values.shape)

    def count_by_stratum(self, counts: ClassCounts) -> ClassCounts:
        return self.summarize_strata(counts)[0]

    def to_frame(self) -> DataFrame:
        """Return the columns with the prefix `imbal_`."""
        return self.packed.to_frame(", ".join(f"imbal_{name} long" for name in self.column_names))

    def filter_frame(self, rows: DataFrame, *, excludes: bool = False) -> DataFrame:
        """Keep, or with `excludes` drop, the rows of this set in a result of `add_row_hashes`."""
        hashes = self.packed.add_join_hint(self.packed.to_frame("imbal_set_key long, imbal_set_tag long"))
        # A range condition keeps the tag out of the join key, and a join on one long is much faster.
        condition = F.expr("imbal_key = imbal_set_key and imbal_tag between imbal_set_tag and imbal_set_tag")
        return rows.join(hashes, condition, "left_anti" if excludes else "left_semi")
