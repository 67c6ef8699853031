"""Tests whether a retrained model is worse than the stored one, on rows that neither was fitted on.

A model records the hashes of its training rows that fall under a rate. Any other row under that rate is new to it.
Some of those rows are withheld from one more fit of the new estimator, so that they are new to both.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, allocate_max_min_fair, divide_or_default, hash_to_uniform
from imbal_spark.classifiers.holdout import score_holdout_sample
from imbal_spark.classifiers.model import ClassificationModel
from imbal_spark.data.class_counts import IS_REAL_SQL, ClassCounts
from imbal_spark.data.input_schema import select_encoder_inputs
from imbal_spark.data.population import Population
from imbal_spark.data.table import ProfiledTable
from imbal_spark.inference.encoder import Encoder
from imbal_spark.metrics.curves import Curve
from imbal_spark.runtime.frames import create_long_frame

_MAX_HASHES = 60_000
_HASH_MODULUS = 1 << 40
_MAX_WITHHELD_FRACTION = 0.25  # of each class
MIN_RARE_ROWS = 20
_MAX_RANKED_CLASSES, _BOOTSTRAP_COUNT = 10, 100
_MIN_Z_SCORE, _MIN_RELATIVE_LOSS = 2.33, 0.05  # a one-sided test at 1%, of a loss that matters


@dataclass(frozen=True)
class ModelComparison:
    """The field names are report keys."""

    row_count: int
    stored_average_precision: float
    new_average_precision: float
    standard_error: float  # of the difference
    is_worse: bool


@dataclass(frozen=True)
class RowSample:
    """The distinct feature hashes of the real rows of a table that are under the rate of their class."""

    rates: Array  # by class
    hashes: Array
    y: Array
    row_counts: Array

    @staticmethod
    def from_table(table: ProfiledTable, encoder: Encoder) -> "RowSample":
        counts = table.counts.real_by_class
        rates = divide_or_default(allocate_max_min_fair(counts, _MAX_HASHES), counts)
        limit = F.get(F.array(*map(F.lit, (rates * _HASH_MODULUS).tolist())), F.col("imbal_class").cast("int"))
        rows = _add_row_hash(table, encoder).where(IS_REAL_SQL).where(F.pmod("imbal_row_hash", _HASH_MODULUS) < limit)
        groups = table.coalesce_if_small(rows).groupBy("imbal_row_hash", "imbal_class").count().collect()
        return RowSample(rates, *np.array(sorted(groups), np.int64).reshape(-1, 3).T)

    def to_record(self) -> dict[str, Any]:
        """Return what a model stores. The keys are stored names."""
        return {"rates": self.rates, "hashes": np.unique(self.hashes)}

    def select_new_rows(self, record: dict[str, Any], class_counts: Array) -> "RowSample":
        """Return rows that the model of `record` was not fitted on, up to a fraction of `class_counts`."""
        is_new = (self.hashes % _HASH_MODULUS < record["rates"][self.y] * _HASH_MODULUS) & ~np.isin(
            self.hashes, record["hashes"]
        )
        new_counts = np.bincount(self.y[is_new], self.row_counts[is_new], len(class_counts))
        is_new &= (
            hash_to_uniform(self.hashes, 0)
            < divide_or_default(_MAX_WITHHELD_FRACTION * class_counts, new_counts)[self.y]
        )
        return RowSample(self.rates, self.hashes[is_new], self.y[is_new], self.row_counts[is_new])

    def count_rows(self) -> Array:
        return np.bincount(self.y, self.row_counts, len(self.rates)).astype(np.int64)


def _add_row_hash(table: ProfiledTable, encoder: Encoder) -> DataFrame:
    """The hash is of the model's inputs, so other columns, the label and a wider numeric type do not change it."""
    return table.rows.withColumn("imbal_row_hash", F.xxhash64(*select_encoder_inputs(encoder, table.view)))


def compare_with_stored(
    stored: ClassificationModel, encoder: Encoder, estimator: Any, table: ProfiledTable, withheld: RowSample
) -> ModelComparison:
    """Fit `estimator` without the `withheld` rows, and compare it with `stored`, whose `encoder` hashed them."""
    keys = create_long_frame(table.spark, imbal_row_hash=withheld.hashes, imbal_class=withheld.y).hint("broadcast")
    rows, counts = _add_row_hash(table, encoder), withheld.count_rows()
    challenger = estimator.fit(table.view.restore_column_names(rows.join(keys, keys.columns, "left_anti")))
    test_rows = rows.where(IS_REAL_SQL).join(keys, keys.columns, "left_semi")
    old, new = (
        score_holdout_sample(
            model.copy_probability_model(is_calibrated=True),
            table,
            test_rows,
            ClassCounts.from_parts(real=counts[None]),
            False,
        ).scale_class_weights(Population.from_table(table).weights)
        for model in (stored, challenger)
    )
    ranked_classes = [k for k in stored.decision_rule_.alert_class_indices if counts[k]][-_MAX_RANKED_CLASSES:]
    return compare_scores(old.x, new.x, old.y, old.weights, ranked_classes)


def compare_scores(old: Array, new: Array, y: Array, weights: Array, ranked_classes: list[int]) -> ModelComparison:
    """Compare the mean average precision of two [row, class] scores by a paired Bayesian bootstrap."""

    def compute_precisions(row_weights: Array) -> Array:
        curves = [[Curve.from_scores(p[:, k], y == k, row_weights) for k in ranked_classes] for p in (old, new)]
        return np.mean([[c.compute_areas()[0] / c.true_positives[-1] for c in row] for row in curves], axis=1)

    generator, (old_precision, new_precision) = np.random.default_rng(0), compute_precisions(weights).tolist()
    replicates = [compute_precisions(weights * generator.exponential(size=len(y))) for _ in range(_BOOTSTRAP_COUNT)]
    standard_error = float(np.diff(replicates).std())
    is_worse = old_precision - new_precision > max(_MIN_Z_SCORE * standard_error, _MIN_RELATIVE_LOSS * old_precision)
    return ModelComparison(len(y), old_precision, new_precision, standard_error, is_worse)
