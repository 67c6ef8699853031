"""Samples the rows of a common class by how much a pilot model doubts their label, so that every row can matter.

This is local case-control sampling (Fithian and Hastie, 2014), with a floor on the rate of easy rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.arrays import Array, apply_softmax
from imbal_spark.classifiers.bagging.learner_config import BaseLearnerConfig
from imbal_spark.classifiers.training_data import TrainingBatch, select_feature_series
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.scorer import Predictor, Scorer
from imbal_spark.runtime.packed_rows import Batches
from imbal_spark.runtime.tasks import limit_native_threads

PILOT_SAMPLE_ROWS = 48_000
_PILOT_PARAMS = {"num_iterations": 25, "num_leaves": 15, "learning_rate": 0.3, "lambda_l2": 10, "max_bin": 63}
_MIN_FACTOR = 0.1  # so that an easy row's weight is at most ten times that of uniform sampling
_MAX_FACTOR = 300  # so that rows which are too rare for the pilot's sample cannot overfill a bag


@dataclass(frozen=True)
class HardExampleSampler:
    """A row's sampling rate is that of its class times its factor, and at most 1. The arrays are by class."""

    pilot: Predictor
    log_prior_ratio: Array  # from the class ratio of the pilot's rows to that of the table
    scales: Array  # from the pilot's probability of any other class to the factor; 0 samples uniformly

    @staticmethod
    def from_sample(sample: TrainingBatch, counts: Array, config: BaseLearnerConfig, seed: int) -> "HardExampleSampler":
        """Fit the pilot, and the scales at which the bags keep their planned size, on different rows of `sample`."""
        rates, sample_counts = config.plan.sampling_rates, np.bincount(sample.y, minlength=len(counts))
        is_held_out = ((rates < 1) & (sample_counts >= 100))[sample.y] & (np.arange(len(sample.y)) % 2 == 0)
        rows, held_out = sample[~is_held_out], sample[is_held_out]
        pilot_config = replace(
            config, estimator="lightgbm", estimator_params=_PILOT_PARAMS, gamma=None, constraints=None
        )
        [pilot] = pilot_config.fit_base_learners(replace(rows, weights=np.ones(len(rows.y))), seed)
        log_prior_ratio = np.log(counts / np.maximum(np.bincount(rows.y, minlength=len(counts)), 1))
        sampler = HardExampleSampler(pilot, log_prior_ratio, np.zeros(len(counts)))
        errors = sampler._compute_errors(pilot.predict_proba(held_out.x)) if len(held_out.y) else held_out.x
        for k in np.unique(held_out.y):
            sampler.scales[k] = _solve_scale(errors[held_out.y == k, k], float(rates[k]))
        return sampler

    def compute_factors(self, pilot_probabilities: Array) -> Array:
        """Return, as [row, class], the factor that each row would have if it were of each class."""
        factors = _convert_to_factors(self._compute_errors(pilot_probabilities), self.scales)
        return np.where(self.scales > 0, factors, 1)

    def compute_relative_rates(self, x: Array, class_rates: Array) -> Array:
        """Return, as [row, class], the sampling rate of each row divided by `class_rates`."""
        if not len(x):
            return np.empty((0, len(class_rates)))
        return np.minimum(self.compute_factors(self.pilot.predict_proba(x)), 1 / np.clip(class_rates, 1e-300, 1))

    def filter_candidates(self, encoder: Encoder, rows: DataFrame) -> DataFrame:
        """Add `imbal_sampling_factor`, and keep the rows in which it exceeds `imbal_min_factor`.

        `rows` is a result of `select_training_columns` with that column and `imbal_class`.
        """
        scorer, schema = Scorer(encoder, self.pilot), T.StructType([*rows.schema.fields])

        def filter_batches(batches: Batches) -> Iterator[pa.RecordBatch]:
            with limit_native_threads():
                for batch in batches:
                    factors = self.compute_factors(scorer.compute_raw_scores(select_feature_series(encoder, batch)))
                    factors = factors[np.arange(len(factors)), batch["imbal_class"].to_numpy()]
                    columns, names = [*batch.columns, pa.array(factors)], [*batch.schema.names, "imbal_sampling_factor"]
                    is_candidate = factors >= batch["imbal_min_factor"].to_numpy(False)
                    yield pa.RecordBatch.from_arrays(columns, names).filter(pa.array(is_candidate))

        rows = rows.where(f"imbal_min_factor <= {_MAX_FACTOR}")
        return rows.mapInArrow(filter_batches, schema.add("imbal_sampling_factor", T.DoubleType()))

    def _compute_errors(self, pilot_probabilities: Array) -> Array:
        return 1 - apply_softmax(np.log(pilot_probabilities + 1e-300) + self.log_prior_ratio)


def _convert_to_factors(errors: Array, scales: Array | float) -> Array:
    return np.minimum(_MIN_FACTOR + scales * errors, _MAX_FACTOR)


def _solve_scale(errors: Array, rate: float) -> float:
    """Return the scale at which the mean sampling rate of rows with these `errors` is `rate`, or 0 if there is none."""
    from scipy.optimize import brentq

    def compute_excess_rate(log_scale: float) -> float:
        return float(np.minimum(1, rate * _convert_to_factors(errors, np.exp(log_scale))).mean() - rate)

    return float(np.exp(brentq(compute_excess_rate, -5, 40))) if compute_excess_rate(40) > 0 else 0.0
