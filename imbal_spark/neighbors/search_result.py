"""The neighbors of a set of queries, and the row sets that samplers derive from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import is_real_stratum
from imbal_spark.neighbors.neighbor_batch import NeighborBatch
from imbal_spark.neighbors.points import IDENTITY_WIDTH
from imbal_spark.neighbors.row_set import IDENTITY_COLUMNS, RowSet
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.packed_rows import PackedRows

BatchFunction = Callable[[NeighborBatch], Array]

NO_KEY = 0
# The keys of a selected row's nearest neighbors, nearest first. A neighbor that is unknown or synthetic has NO_KEY.
REAL_NEIGHBOR_COLUMNS = ("real_neighbor0", "real_neighbor1", "real_neighbor2")
# `cause_key` is the row of another class because of which the row was selected.
SELECTION_COLUMNS = (*IDENTITY_COLUMNS, "cause_key", *REAL_NEIGHBOR_COLUMNS)


@dataclass(frozen=True)
class SearchResult:
    """The rows of NeighborBatches. Unless they are on the driver, each use repeats the search."""

    packed: PackedRows
    k: int
    query_count: int
    is_exact: bool

    @property
    def may_have_duplicates(self) -> bool:
        return self.packed.local_rows is None or len(self.packed.local_rows) < self.query_count

    def map_batches(self, function: BatchFunction, width: int) -> PackedRows:
        k = self.k
        return self.packed.map_chunks(lambda rows: function(NeighborBatch(rows, k)), width)

    def compute_columns(self, names: Sequence[str], function: BatchFunction) -> RowSet:
        """Return the queries with the columns `names`, which `function` returns as a [query, column] array."""
        column_names = (*IDENTITY_COLUMNS, *names)
        packed = self.map_batches(lambda batch: np.column_stack([batch.queries, function(batch)]), len(column_names))
        return RowSet(packed, column_names, self.query_count)

    def select_rows(self, queries: BatchFunction | None = None, neighbors: BatchFunction | None = None) -> RowSet:
        """Return, with SELECTION_COLUMNS, the rows in the masks of shape [query] and [query, k] that these return.

        A selected neighbor may repeat, and has a duplicate count of 0: see `NeighborSearch.count_duplicates`.
        """

        def select_from_batch(batch: NeighborBatch) -> Array:
            selected = batch.select_queries(queries(batch) if queries else np.zeros(len(batch.rows), bool))
            causes = selected.neighbor_keys[np.arange(len(selected.rows)), selected.is_other_class.argmax(axis=1)]
            query_rows = build_selection(selected.queries, causes, selected.neighbor_identities, selected.is_present)
            if not neighbors:
                return query_rows
            query_indices, ranks = np.nonzero(neighbors(batch) & batch.is_present)
            identities = batch.neighbor_identities[query_indices, ranks]
            return np.concatenate([query_rows, build_selection(identities, batch.query_keys[query_indices])])

        max_row_count = self.query_count * (bool(queries) + self.k * bool(neighbors))
        return RowSet(self.map_batches(select_from_batch, len(SELECTION_COLUMNS)), SELECTION_COLUMNS, max_row_count)

    def filter_queries(self, predicate: BatchFunction) -> "SearchResult":
        return self._transform_batches(lambda batch: batch.select_queries(predicate(batch)), self.k)

    def keep_nearest(self, k: int) -> "SearchResult":
        return self if k == self.k else self._transform_batches(lambda batch: batch.keep_nearest(k), k)

    def drop_self_matches(self) -> "SearchResult":
        return self._transform_batches(NeighborBatch.drop_self_matches, self.k - 1)

    def union_queries(self, other: "SearchResult") -> "SearchResult":
        return replace(self, packed=self.packed.union_rows(other.packed))

    def materialize_rows(self, store: IntermediateStore) -> "SearchResult":
        return replace(self, packed=self.packed.materialize_rows(store, self.query_count))

    def _transform_batches(self, function: Callable[[NeighborBatch], NeighborBatch], k: int) -> "SearchResult":
        neighbor_width = NeighborBatch(np.empty((0, self.packed.width)), self.k).neighbor_width
        packed = self.map_batches(lambda batch: function(batch).rows, NeighborBatch.get_row_width(k, neighbor_width))
        return replace(self, packed=packed, k=k)


def build_selection(
    identities: Array, cause_keys: Array | int, neighbors: Array | None = None, is_present: Array | bool = True
) -> Array:
    """Return rows of SELECTION_COLUMNS. `neighbors` has the shape [row, rank, IDENTITY_WIDTH]."""
    rows = np.full((len(identities), len(SELECTION_COLUMNS)), NO_KEY)
    rows[:, : identities.shape[1]], rows[:, len(IDENTITY_COLUMNS)] = identities, cause_keys
    if neighbors is not None:
        keys, _, strata = np.moveaxis(neighbors[:, :, :IDENTITY_WIDTH], 2, 0)
        keys = np.where(is_present & is_real_stratum(strata), keys, NO_KEY)[:, : len(REAL_NEIGHBOR_COLUMNS)]
        rows[:, len(IDENTITY_COLUMNS) + 1 :][:, : keys.shape[1]] = keys
    return rows
