"""Logistic regression with focal loss, fitted to all rows in a few passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, apply_softmax, iter_slices
from imbal_spark.classifiers.base import FeatureClassifier, create_uncalibrated_rule
from imbal_spark.classifiers.boosted import ALPHA_DOC
from imbal_spark.classifiers.holdout import score_out_of_fold
from imbal_spark.classifiers.importances import estimate_importances
from imbal_spark.classifiers.model import FEATURE_MODEL_ATTRIBUTES, FeatureModel
from imbal_spark.classifiers.training_data import TrainingBatch, summarize_batch
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.input_schema import select_encoder_inputs
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import check_choice, check_integer, check_number
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.predictors.linear import LinearPredictor
from imbal_spark.inference.scorer import Scorer
from imbal_spark.losses.class_weights import (
    PerClass,
    cap_extreme_weights,
    compute_class_weights,
    resolve_per_class_values,
)
from imbal_spark.losses.focal import add_reference_margin
from imbal_spark.losses.linear_objective import LinearObjective
from imbal_spark.ml.params import ParamWithDefault, define_param
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import get_parallelism
from imbal_spark.runtime.tasks import limit_native_threads

_MAX_ONE_HOT_COLUMNS = 1024
_SAMPLE_ROWS, _SAMPLE_CELLS = 60_000, 6_000_000
_BLOCK_CELLS = 4_000_000


class FocalLogisticRegression(FeatureClassifier):
    """Binary or multinomial logistic regression with focal loss.

    It starts from a fit on a sample, so two or three passes over the table usually suffice. With `gamma=0`,
    `alpha=None`, `scale=None` and `calibrate=False` it equals scikit-learn's `LogisticRegression`, with row weights
    that are scaled to a mean of 1.

    >>> df = spark.range(1000).selectExpr("sin(id) + 2 * int(id < 100) as x", "int(id < 100) as label")
    >>> model = FocalLogisticRegression(gamma=2).fit(df)
    >>> model.predict(pd.DataFrame({"x": [0.0, 2.0]})).tolist()
    [0, 1]
    """

    gamma: ParamWithDefault[PerClass] = define_param(
        default=2.0, doc="The focusing exponent: a number, a list or a dict by label. 0 gives log loss."
    )
    alpha: ParamWithDefault[str | PerClass | None] = define_param(default="balanced", doc=ALPHA_DOC)
    C: ParamWithDefault[float] = define_param(default=1.0, doc="The inverse strength of the L2 penalty.")
    scale: ParamWithDefault[str | None] = define_param(
        default="standard", doc='"standard" penalizes the coefficients of standardized features, and None the raw ones.'
    )
    max_iter: ParamWithDefault[int] = define_param(default=50, doc="The maximum number of passes over the table.")
    tol: ParamWithDefault[float] = define_param(
        default=1e-3, doc="Stop after a step that is predicted to reduce the loss by less than this fraction."
    )

    def validate_params(self) -> None:
        super().validate_params()
        options = self.options
        check_number("C", options.C, excludes_minimum=True)
        check_number("tol", options.tol)
        check_integer("max_iter", options.max_iter)
        check_choice("scale", options.scale, ("standard", None))

    def _fit_model(self, training_set: TrainingSet) -> "FocalLogisticRegressionModel":
        table, encoder = training_set.table, training_set.get_encoder()
        options, class_sizes = self.options, table.profile.weights.by_class / table.profile.weight_scale
        positive_index = create_uncalibrated_rule(table, options.pos_label).positive_index
        alpha = compute_class_weights(options.alpha, table.classes, class_sizes, positive_index)
        gamma = resolve_per_class_values("gamma", options.gamma, table.classes, 2.0)
        width = len(encoder.source_names) + min(sum(encoder.level_counts), _MAX_ONE_HOT_COLUMNS)
        sample = training_set.sample_rows(encoder, min(_SAMPLE_ROWS, _SAMPLE_CELLS // width))
        transformer = DesignMatrixTransformer.from_matrix(
            sample.x, sample.weights, encoder.level_counts, _MAX_ONE_HOT_COLUMNS
        )
        weight_scale = table.profile.weight_scale * cap_extreme_weights(sample.weights).sum() / sample.weights.sum()
        l2_penalty = np.append(np.full(len(transformer.source_indices), weight_scale / options.C), 0)
        l2_penalty[: len(transformer.mean)] /= 1 if options.scale else transformer.standard_deviation**2
        objective = LinearObjective(alpha, gamma, l2_penalty)
        raw_sample, sample = sample, replace(sample, x=transformer.transform_matrix(sample.x))

        coefficients, pass_count, notes = objective.fit_coefficients(sample.x, sample.y, sample.weights), 0, []
        if len(sample.y) < table.counts.total:
            with track_phase(table.spark, "gradient pass"):
                if training_set.keeps_all_rows(encoder):
                    rows = training_set.sample_rows(encoder, table.counts.total)
                    compute_sums = _create_local_objective(rows, transformer, objective)
                else:
                    compute_sums = _create_distributed_objective(table, encoder, transformer, objective)
                coefficients, pass_count, has_converged = objective.minimize_loss(
                    compute_sums, coefficients, options.max_iter, options.tol
                )
            notes = [] if has_converged else [f"Not converged after {pass_count} passes. Raise max_iter or tol."]
        if coefficients.shape[1] > 1:
            coefficients[-1] -= coefficients[-1].mean()
        predictor = LinearPredictor(transformer, coefficients)
        if training_set.is_trial:
            return self._initialize_model(FocalLogisticRegressionModel(), scorer=Scorer(encoder, predictor))

        def refit_and_score(rows: TrainingBatch, x: Array) -> Array:
            refitted = objective.fit_coefficients(rows.x, rows.y, rows.weights, coefficients, 1e-3)
            return apply_softmax(add_reference_margin(x @ refitted[:-1] + refitted[-1]))

        holdout = score_out_of_fold(sample, len(table.classes), refit_and_score)
        rule = self._fit_decision_rule(table, holdout, class_sizes * alpha, notes=notes)

        def fit_predictor(rows: TrainingBatch) -> LinearPredictor:
            design_matrix = transformer.transform_matrix(rows.x)
            refitted = objective.fit_coefficients(design_matrix, rows.y, rows.weights, coefficients, 1e-3)
            return LinearPredictor(transformer, refitted)

        importances = estimate_importances(raw_sample, encoder, fit_predictor)
        statistics = summarize_batch(raw_sample, encoder, table.profile.original_sizes.real_by_class)
        return self._initialize_model(
            FocalLogisticRegressionModel(),
            decision_rule_=rule,
            scorer=Scorer(encoder, predictor, importances, statistics.summary),
            n_iter_=pass_count,
            _column_roles=table.describe_columns(statistics),
        )


def _create_local_objective(
    rows: TrainingBatch, transformer: DesignMatrixTransformer, objective: LinearObjective
) -> Callable[[Array], Array]:
    """Return a function from coefficients to `objective.compute_partial_sums` over `rows`."""

    def compute_sums(coefficients: Array) -> Array:
        blocks = (rows[block] for block in iter_slices(len(rows.y), _BLOCK_CELLS // len(coefficients)))
        arguments = ((transformer.transform_matrix(block.x), block.y, block.weights) for block in blocks)
        return np.asarray(sum(objective.compute_partial_sums(coefficients, *values) for values in arguments))

    return compute_sums


def _create_distributed_objective(
    table: ProfiledTable, encoder: Encoder, transformer: DesignMatrixTransformer, objective: LinearObjective
) -> Callable[[Array], Array]:
    """Return a function from coefficients to `objective.compute_partial_sums` over all rows."""
    features = select_encoder_inputs(encoder, table.view)
    parallelism = get_parallelism(table.spark)
    rows = table.labeled_rows.select("imbal_class", F.expr(f"{table.training_weight_sql} as imbal_weight"), *features)
    rows = rows.coalesce(max(parallelism, min(4 * parallelism, table.counts.total // 1_000_000)))

    def compute_sums(coefficients: Array) -> Array:
        def sum_partition(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
            sums: Array | int = 0
            block_size = _BLOCK_CELLS // len(coefficients)
            with limit_native_threads():
                for frame in (batch.iloc[block] for batch in batches for block in iter_slices(len(batch), block_size)):
                    y, weights, *columns = (frame[name] for name in frame.columns)
                    design_matrix = transformer.transform_matrix(encoder.encode_columns(columns))
                    sums += objective.compute_partial_sums(
                        coefficients, design_matrix, y.to_numpy(), weights.to_numpy()
                    )
            if isinstance(sums, np.ndarray):
                yield pd.DataFrame({"sums": [sums.tobytes()]})

        return np.sum(
            [np.frombuffer(row.sums) for row in rows.mapInPandas(sum_partition, "sums binary").collect()], axis=0
        )

    return compute_sums


class FocalLogisticRegressionModel(FeatureModel):
    """A fitted `FocalLogisticRegression`. `n_iter_` is the number of passes, which is 0 if the sample had all rows."""

    _stored_attributes: ClassVar[dict[str, str]] = FEATURE_MODEL_ATTRIBUTES | {"n_iter_": "n_iter_"}

    @property
    def coefficients_(self) -> pd.DataFrame:
        """The coefficients in the units of the table, with a column for each class, or one column for two classes."""
        encoder, predictor = self.scorer.encoder, self.scorer.predictor
        assert isinstance(predictor, LinearPredictor)
        transformer = predictor.transformer
        coefficients = predictor.coefficients.copy()
        numeric_count = len(predictor.transformer.mean)
        coefficients[:numeric_count] /= transformer.standard_deviation[:, None]
        coefficients[-1] -= transformer.mean @ coefficients[:numeric_count]
        names = encoder.numeric_columns + [
            f"{name}[{i}]" for name, length in encoder.array_lengths.items() for i in range(length)
        ]
        names += encoder.derivation.feature_names
        names += [f"{names[index]} is null" for index in transformer.nullable_indices]
        for (name, levels), width in zip(encoder.levels.items(), transformer.one_hot_widths):
            names += [f"{name}={level}" for level in levels[:width]]
        return pd.DataFrame(coefficients, [*names, "(intercept)"], self.classes_[-coefficients.shape[1] :])
