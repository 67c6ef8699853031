"""Evaluates all candidates on one fold. They share its training, calibration and validation rows."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from threadpoolctl import threadpool_limits

from imbal_spark.arrays import Array, iter_slices
from imbal_spark.classifiers.base import build_column_params, create_uncalibrated_rule
from imbal_spark.classifiers.calibrated import CalibratedClassifier
from imbal_spark.classifiers.holdout import (
    plan_holdout,
    score_holdout_sample,
    score_holdout_with_scorers,
    score_without_saturation,
    split_holdout,
    weight_to_population,
)
from imbal_spark.classifiers.resampled import configure_sampler
from imbal_spark.classifiers.training_data import TrainingBatch
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.population import Population
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.scorer import Scorer
from imbal_spark.metrics.scores import MetricsAggregator
from imbal_spark.model_selection.candidates import Candidate
from imbal_spark.model_selection.comparison import METRIC_NAMES
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.progress import suppress_progress
from imbal_spark.sampling.base import Sampler

_CONCURRENT_FITS, _MAX_SCORERS_PER_PASS = 3, 12


@dataclass(frozen=True)
class Trial:
    record: dict[str, Any]  # a row of `Comparison.folds`
    metric_sums: Array  # from a MetricsAggregator; they can be summed over the folds


@dataclass(frozen=True)
class _Fit:
    model: Any  # a Scorer, or the model of a user's learner
    seconds: float


def _get_fit_key(candidate: Candidate) -> tuple[str, str]:
    """The strategies "none" and "threshold" share their fit."""
    return "none" if candidate.strategy == "threshold" else candidate.strategy, candidate.learner


def persist_evenly(table: ProfiledTable, store: IntermediateStore, rows: DataFrame) -> DataFrame:
    """Repartition first, because Spark would cache all 200 partitions of a shuffle, most of them empty."""
    return store.persist_frame(rows.repartition(table.task_count // 2))


def _describe_inputs(encoder: Encoder) -> str:
    """Return a text that is equal for encoders that select the same inputs from a table."""
    derivation = encoder.derivation
    return repr([encoder.feature_names, encoder.numeric_columns, list(encoder.levels), derivation.input_names])


class FoldEvaluator:
    """`calibrator` has the holdout fraction and the threshold parameters. It is never fitted."""

    def __init__(
        self,
        training: DataFrame,
        validation: DataFrame,
        full_table: ProfiledTable,
        calibrator: CalibratedClassifier,
        common_params: dict[str, Any],
        store: IntermediateStore,
    ) -> None:
        self.full_table, self.calibrator, self.common_params, self.store = full_table, calibrator, common_params, store
        params = replace(full_table.view.params, entity_cols=full_table.entity_cols, time_col=None)
        self.training_table, self.validation_table = (
            profile_table(df, params, infers_features=False, known_columns=full_table.known_columns).with_cost_cols(
                full_table.cost_cols
            )
            for df in (training, validation)
        )
        if not self.training_table.classes == self.validation_table.classes == full_table.classes:
            raise ImbalSparkError("A fold lacks a class. Lower n_splits, or remove group_cols or time_col.")
        self.training_rows, self.calibration_rows, self.calibration_counts = split_holdout(
            self.training_table,
            calibrator.options.holdout,
            common_params["random_state"],
            partial(persist_evenly, full_table, store),
        )
        self.training_set = self._create_training_set(self.training_rows)

    def run_trials(self, candidates: list[Candidate]) -> list[Trial]:
        distinct = {_get_fit_key(candidate): candidate for candidate in reversed(candidates)}
        # The slowest fits come first. Each alternates between the driver and the executors, so they run concurrently.
        groups: dict[Any, list[Candidate]] = {}
        for key, candidate in distinct.items():
            groups.setdefault(candidate.strategy if candidate.sampler else key, []).append(candidate)
        with threadpool_limits(1), ThreadPoolExecutor(_CONCURRENT_FITS) as pool:
            fits = {key: fit for result in pool.map(self._fit_group, groups.values()) for key, fit in result.items()}
            predictions = dict(zip(fits, self._score_models([fit.model for fit in fits.values()])))

            def evaluate_candidate(candidate: Candidate) -> Trial:
                calibration, validation = predictions[key := _get_fit_key(candidate)]
                return self._evaluate_candidate(candidate, calibration, validation, fits[key].seconds)

            return list(pool.map(evaluate_candidate, candidates))

    def _create_training_set(self, rows: DataFrame) -> TrainingSet:
        table = profile_table(rows, build_column_params(self.common_params))
        table.profile.require_classes(table.view.params.label_col)
        table, _ = plan_holdout(table, self.calibrator.options.holdout)
        return TrainingSet(table, self.common_params["random_state"], is_trial=True)

    def _fit_group(self, candidates: list[Candidate]) -> dict[tuple[str, str], _Fit]:
        """Fit `candidates`, which have the same sampler or none, to the same rows."""
        start_time, training_set, fits = time.perf_counter(), self.training_set, {}
        with suppress_progress():
            if sampler := candidates[0].sampler:
                training_set = self._resample_rows(sampler, candidates[0])
            resampling_seconds = time.perf_counter() - start_time
            for candidate in candidates:
                start_time, estimator = time.perf_counter(), candidate.build_base_estimator(self.common_params)
                rows = training_set.table.view.df
                model = estimator.fit(rows) if candidate.user_estimator else estimator.fit_scorer(training_set)
                fits[_get_fit_key(candidate)] = _Fit(model, resampling_seconds + time.perf_counter() - start_time)
        return fits

    def _resample_rows(self, sampler: Sampler, candidate: Candidate) -> TrainingSet:
        overrides = {"scratch_dir": self.store.scratch_dir, "column_roles": self.common_params["column_roles"]}
        estimator = candidate.build_base_estimator(self.common_params)
        sampler = configure_sampler(sampler, estimator, self.training_rows, overrides)
        try:
            rows = sampler.fit_resample(self.training_rows).coalesce(self.full_table.task_count // 2)
            return self._create_training_set(self.store.persist_frame(rows))
        finally:
            sampler.release()

    def _score_models(self, models: list[Any]) -> list[list[HoldoutPredictions]]:
        """Return the predictions of each model on the calibration rows and on the validation rows."""
        training, validation = self.training_table, self.validation_table
        holdouts = [
            (training, self.calibration_rows, self.calibration_counts),
            (validation, validation.rows, validation.counts),
        ]
        batches: dict[int, Sequence[TrainingBatch]] = {}
        indices_by_inputs: dict[str, list[int]] = {}
        for index, model in enumerate(models):
            if isinstance(model, Scorer):
                indices_by_inputs.setdefault(_describe_inputs(model.encoder), []).append(index)
            else:
                calibration_batch, compresses_margins = score_without_saturation(model, *holdouts[0])
                batches[index] = calibration_batch, score_holdout_sample(model, *holdouts[1], compresses_margins)
        for indices in indices_by_inputs.values():
            for block in iter_slices(len(indices), _MAX_SCORERS_PER_PASS):
                scorers = [models[index] for index in indices[block]]
                batches |= zip(indices[block], zip(*(score_holdout_with_scorers(scorers, *rows) for rows in holdouts)))
        populations = [(table, Population.from_table(table)) for table, _, _ in holdouts]
        return [
            [weight_to_population(*population, batch) for population, batch in zip(populations, batches[index])]
            for index in range(len(models))
        ]

    def _evaluate_candidate(
        self, candidate: Candidate, calibration: HoldoutPredictions, validation: HoldoutPredictions, seconds: float
    ) -> Trial:
        rule = create_uncalibrated_rule(self.full_table, self.calibrator.options.pos_label)
        if candidate.strategy != "none":
            rule = rule.fit_calibrator(calibration, np.zeros(len(rule.classes)))
            rule = rule.tune_threshold(calibration, self.calibrator.get_threshold_criterion())
        aggregator = MetricsAggregator(rule.classes, rule.positive_index)
        rows = rule.build_metric_rows(validation)
        metrics = aggregator.compute_metrics(rows)
        record = {"candidate": candidate.name, "learner": candidate.learner, "strategy": candidate.strategy}
        return Trial(
            {**record, **{name: metrics[name] for name in METRIC_NAMES}, "seconds": seconds},
            aggregator.compute_partial_sums(rows),
        )
