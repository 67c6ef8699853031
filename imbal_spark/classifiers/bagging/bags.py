"""Trains the bags. Each is one Spark partition, whose task also scores the bag's out-of-bag rows."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module

import numpy as np
import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import SparkSession

from imbal_spark.arrays import Array, find_run_starts, iter_slices
from imbal_spark.classifiers.bagging.bag_rows import select_bag_rows
from imbal_spark.classifiers.bagging.hard_examples import HardExampleSampler
from imbal_spark.classifiers.bagging.learner_config import BaseLearnerConfig
from imbal_spark.classifiers.base_learners.fit_errors import convert_learner_errors
from imbal_spark.classifiers.base_learners.lightgbm_params import resolve_aliases
from imbal_spark.classifiers.duplicates import find_first_duplicate_indices
from imbal_spark.classifiers.importances import compute_loss_increases
from imbal_spark.classifiers.training_data import (
    TrainingBatch,
    pack_training_batch,
    summarize_batch,
)
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.leak_detection import FeatureStatistics
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.predictors.voting import predict_base_learners
from imbal_spark.inference.scorer import Predictor
from imbal_spark.losses.class_weights import cap_extreme_weights
from imbal_spark.runtime.packed_rows import Batches
from imbal_spark.runtime.session_capabilities import get_parallelism
from imbal_spark.runtime.tasks import limit_native_threads

MAX_MODEL_BYTES = 100 << 20  # scoring sends the model in one message, which Spark Connect limits to 128 MiB
_LEARNER_MODULES = {"lightgbm": "lightgbm", "extra_trees": "sklearn.ensemble"}


@dataclass(frozen=True)
class Bag:
    base_learners: list[Predictor]
    class_counts: Array  # of the training rows
    oob_rows: TrainingBatch  # `x` has their probabilities, as [row, class, base learner]
    loss_increases: Array  # [base learner, input column]: the permutation importances
    statistics: FeatureStatistics | None = None  # of the first bag only, if its rows were sampled uniformly


def validate_executors(spark: SparkSession, config: BaseLearnerConfig) -> None:
    """Fail before any heavy work if the executors cannot import a base learner, or it refuses a parameter name."""
    modules = [_LEARNER_MODULES.get(str(learner_type), "numpy") for learner_type in config.learner_types]
    pickled_estimator = cloudpickle.dumps(config.estimator)
    lightgbm_params = config.estimator_params if "lightgbm" in modules else {}

    def import_learners(batches: Batches) -> Iterator[pa.RecordBatch]:
        try:
            pickle.loads(pickled_estimator)
            for module in modules:
                import_module(module)
        except (ImportError, OSError) as error:
            raise ImbalSparkError(
                f"The executors cannot load the base learner ({error}). Install it on the cluster, or set "
                'estimator="extra_trees", which needs only scikit-learn.'
            ) from error
        resolve_aliases(lightgbm_params)
        yield from batches

    spark.range(parallelism := get_parallelism(spark), numPartitions=parallelism).mapInArrow(
        import_learners, "id long"
    ).collect()


def reject_large_model(bag_bytes: int, bag_count: int) -> None:
    if (model_bytes := bag_bytes * bag_count) > MAX_MODEL_BYTES:
        raise ImbalSparkError(
            f"{bag_count} bags of these base learners take about {model_bytes >> 20:,} MB, and the limit is "
            f"{MAX_MODEL_BYTES >> 20} MB. Prune the trees, or lower n_estimators or max_bag_rows."
        )


def train_bags(
    training_set: TrainingSet,
    encoder: Encoder,
    config: BaseLearnerConfig,
    bootstrap: bool,
    sampler: HardExampleSampler | None,
    *,
    holds_out_late_rows: bool = False,
) -> list[Bag]:
    """With `holds_out_late_rows`, only the early rows are trained on, and only the late rows are out of bag."""
    table, seed, is_trial = training_set.table, training_set.seed, training_set.is_trial
    bag_count, class_sizes = config.plan.bag_count, table.profile.original_sizes.real_by_class

    def train_partition(batches: Batches) -> Iterator[pa.RecordBatch]:
        chunks, oob_flags = [], []
        for batch in batches:
            chunks.append(pack_training_batch(encoder, batch))
            oob_flags.append(batch["imbal_is_oob"].to_numpy(False))
            bag_index = batch["imbal_bag"][0].as_py()
        if not chunks:
            return
        training_rows, oob_rows = _split_oob_rows(chunks, np.concatenate(oob_flags))
        with limit_native_threads():
            bag_seed = (seed * 1009 + bag_index) % 2**31
            bag = _train_bag(config, encoder, training_rows, oob_rows, bag_seed, bootstrap, sampler, is_trial)
        if bag_index == 0 and not sampler:
            bag = replace(bag, statistics=summarize_batch(training_rows, encoder, class_sizes))
        reject_large_model(len(cloudpickle.dumps(bag.base_learners)), bag_count)
        yield pa.RecordBatch.from_arrays(
            [pa.array([bag_index]), pa.array([cloudpickle.dumps(bag)])], ["bag", "content"]
        )

    rows = select_bag_rows(
        table, training_set.get_keyed_rows(), encoder, config.plan, seed, sampler, holds_out_late_rows
    )
    results = rows.mapInArrow(train_partition, "bag long, content binary").collect()
    return [pickle.loads(row.content) for row in sorted(results, key=lambda row: row.bag)]


def _split_oob_rows(chunks: list[Array], is_oob: Array) -> tuple[TrainingBatch, TrainingBatch]:
    """Return the training rows and the out-of-bag rows, with duplicates on one side. This empties `chunks`."""
    fields = np.concatenate(chunks)
    chunks.clear()
    rows, is_oob = TrainingBatch.from_fields(fields), is_oob[np.argsort(fields[:, 0])]
    del fields
    is_oob = is_oob[find_first_duplicate_indices(rows.x.view(np.int64), rows.y)]
    return rows[~is_oob], rows[is_oob]


def _train_bag(
    config: BaseLearnerConfig,
    encoder: Encoder,
    rows: TrainingBatch,
    oob_rows: TrainingBatch,
    seed: int,
    bootstrap: bool,
    sampler: HardExampleSampler | None,
    is_trial: bool,
) -> Bag:
    class_count, relative_rates = config.class_count, None
    # Every bag needs every class, and by chance all rows of a tiny class may be out of bag.
    if (is_needed := ~np.isin(oob_rows.y, rows.y)).any():
        rows, oob_rows = TrainingBatch.concatenate_batches([rows, oob_rows[is_needed]]), oob_rows[~is_needed]
    if bootstrap:
        order, generator = np.argsort(rows.y, kind="stable"), np.random.default_rng(seed)
        class_indices = np.split(order, find_run_starts(rows.y[order])[1:])
        rows = rows[np.concatenate([generator.choice(indices, len(indices)) for indices in class_indices])]
    if sampler:
        relative_rates = sampler.compute_relative_rates(rows.x, config.plan.sampling_rates)
        oob_rows = oob_rows.divide_weights(sampler.compute_relative_rates(oob_rows.x, config.plan.oob_sampling_rates))
    rows, counts = _normalize_weights(rows), np.bincount(rows.y, minlength=class_count)
    validation_rows = _normalize_weights(oob_rows).scale_class_weights(counts)
    with convert_learner_errors():
        base_learners = config.fit_base_learners(rows, seed, relative_rates, validation_rows)
    probabilities = np.empty((len(oob_rows.y), class_count, len(base_learners)), np.float32)
    for block in iter_slices(len(probabilities), 8192):
        probabilities[block] = predict_base_learners(base_learners, oob_rows.x[block])
    permuted_rows = validation_rows[:0] if is_trial else validation_rows
    loss_increases = compute_loss_increases(base_learners, encoder, permuted_rows, config.plan.bag_count)
    return Bag(base_learners, counts, replace(oob_rows, x=probabilities), loss_increases)


def _normalize_weights(rows: TrainingBatch) -> TrainingBatch:
    """The bag sets the class balance. Row weights apply within a class here, and between classes in calibration."""
    weights = np.ones(len(rows.y))
    for class_index in np.unique(rows.y[rows.weights > 0]):
        class_weights = cap_extreme_weights(rows.weights[is_in_class := rows.y == class_index])
        weights[is_in_class] = class_weights / class_weights.mean()
    return replace(rows, weights=weights.round(12))
