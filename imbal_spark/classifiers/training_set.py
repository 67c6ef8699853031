"""The passes over a training table that precede a fit. The trials of `compare` share them."""

import threading
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array, allocate_max_min_fair, view_as_float64
from imbal_spark.classifiers.training_data import (
    HEADER_WIDTH,
    TrainingBatch,
    fit_encoder,
    pack_training_batch,
    select_training_columns,
)
from imbal_spark.data.ranking import add_deduplicated_random_key
from imbal_spark.data.table import ProfiledTable
from imbal_spark.inference.encoder import Encoder
from imbal_spark.runtime import sql
from imbal_spark.runtime.packed_rows import Batches, PackedRows, can_collect
from imbal_spark.runtime.progress import track_phase


class TrainingSet:
    """A trial needs raw scores only, so its fit omits the holdout and the importances. Trials may run in threads."""

    def __init__(self, table: ProfiledTable, seed: int, *, is_trial: bool = False) -> None:
        self.table, self.seed, self.is_trial = table, seed, is_trial
        self._lock = threading.RLock()
        self._encoders: dict[bool, Encoder] = {}
        self._keyed_rows: DataFrame | None = None
        self._complete_rows: dict[int, tuple[TrainingBatch, Array]] = {}  # by the id of an encoder

    def get_encoder(self, *, keeps_rare_levels: bool = False) -> Encoder:
        """See `fit_encoder`."""
        with self._lock:
            if (key := keeps_rare_levels and bool(self.table.roles.categorical)) not in self._encoders:
                self._encoders[key] = fit_encoder(self.table, keeps_rare_levels=key)
            return self._encoders[key]

    def get_keyed_rows(self) -> DataFrame:
        """Return the labeled rows with their random keys."""
        with self._lock:
            if self._keyed_rows is None:
                self._keyed_rows = add_deduplicated_random_key(self.table, self.table.labeled_rows, self.seed)
            return self._keyed_rows

    def keeps_all_rows(self, encoder: Encoder) -> bool:
        """Return whether all rows are collected once, so that `sample_rows` needs no further pass."""
        return self.is_trial and can_collect(self.table.counts.total, HEADER_WIDTH + len(encoder.source_names))

    def sample_rows(self, encoder: Encoder, max_rows: int) -> TrainingBatch:
        """Return about `max_rows` rows: each small class entirely, and a sample of the rest, weighted to their size."""
        counts = self.table.counts.values.ravel()
        rates = allocate_max_min_fair(counts, max_rows) / np.maximum(counts, 1)
        if self.keeps_all_rows(encoder):
            with self._lock:
                if id(encoder) not in self._complete_rows:
                    self._complete_rows[id(encoder)] = self._collect_rows(encoder, np.ones(len(rates)))
            rows, draws = self._complete_rows[id(encoder)]
            sample = rows[draws < rates[rows.strata]]
        else:
            sample, _ = self._collect_rows(encoder, rates)
        sample_counts = np.bincount(sample.strata, minlength=len(rates))
        return replace(sample, weights=sample.weights * counts[sample.strata] / sample_counts[sample.strata])

    def _collect_rows(self, encoder: Encoder, rates: Array) -> tuple[TrainingBatch, Array]:
        """Return the rows whose uniform draws are below the `rates` of their strata, and those draws."""
        table, draw = self.table, sql.build_uniform_sql("imbal_random_key")
        rows = self.get_keyed_rows().selectExpr("*", f"{draw} as imbal_draw")
        rows = rows.where(f"imbal_draw < {sql.build_lookup_sql(rates)}")
        source = select_training_columns(table, encoder, rows, "imbal_draw").coalesce(table.task_count)

        def read_chunks(batches: Batches) -> Iterator[Array]:
            for batch in batches:
                draws = batch["imbal_draw"].to_numpy().view(np.int64)
                yield np.column_stack([pack_training_batch(encoder, batch), draws])

        with track_phase(table.spark, "sample rows"):
            width = HEADER_WIDTH + len(encoder.source_names) + 1
            fields = PackedRows(table.spark, width, None, source, read_chunks).collect_rows()
        return TrainingBatch.from_fields(fields[:, :-1]), view_as_float64(fields)[np.argsort(fields[:, 0]), -1]
