"""One boosted model without bagging, and the parameters that it shares with bagging."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.classifiers.bagging.bag_plan import MAX_BAG_CELLS
from imbal_spark.classifiers.base import CLASSIFIER_PARAM_DOCS, FeatureClassifier, create_uncalibrated_rule
from imbal_spark.classifiers.base_learners.fit_errors import convert_learner_errors
from imbal_spark.classifiers.base_learners.lightgbm_params import (
    get_boosting_params,
    is_lightgbm_param,
    reject_unsupported_params,
    resolve_aliases,
)
from imbal_spark.classifiers.base_learners.lightgbm_trees import fit_boosted_trees
from imbal_spark.classifiers.holdout import score_out_of_fold
from imbal_spark.classifiers.importances import estimate_importances
from imbal_spark.classifiers.model import FeatureModel
from imbal_spark.classifiers.training_data import TrainingBatch, summarize_batch
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.population import is_resampled
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError, check_choice, check_integer
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.scorer import Predictor, Scorer
from imbal_spark.losses.class_weights import (
    PerClass,
    cap_extreme_weights,
    compute_class_weights,
    resolve_per_class_values,
)
from imbal_spark.ml.params import ParamWithDefault, define_param

_DEFAULT_GAMMA = 2.0
ALPHA_DOC = (
    'Class weights: None, "balanced", "sqrt", "effective", a dict by label, or the weight of the positive class.'
)


class BaseBoostingClassifier(FeatureClassifier):
    """A classifier whose default base learner is LightGBM."""

    estimator_params: ParamWithDefault[dict[str, Any] | None] = define_param(
        default=None, doc="Parameters of the base learner. By default that is LightGBM, and its aliases are accepted."
    )
    loss: ParamWithDefault[str] = define_param(default="log_loss", doc='"log_loss" or "focal".')
    gamma: ParamWithDefault[PerClass] = define_param(
        default=_DEFAULT_GAMMA, doc='For loss="focal", the focusing exponent: a number, a list or a dict by label.'
    )
    max_bag_rows: ParamWithDefault[int] = define_param(
        default=200_000, doc="The maximum number of training rows of one base learner. Wide rows lower it."
    )

    monotone_constraints: ParamWithDefault[Mapping[str, int] | None] = define_param(
        default=None,
        doc="With two classes, 1 or -1 by numeric column: the score never falls, or never rises, as that column rises.",
    )

    def validate_params(self) -> None:
        super().validate_params()
        options = self.options
        check_choice("loss", options.loss, ("log_loss", "focal"))
        check_integer("max_bag_rows", options.max_bag_rows, 100)
        if not isinstance(options.estimator_params, dict | None):
            raise ImbalSparkError(f"estimator_params must be a dict, not {options.estimator_params!r}.")
        constraints = {} if options.monotone_constraints is None else options.monotone_constraints
        if not isinstance(constraints, Mapping) or any(sign not in (-1, 0, 1) for sign in constraints.values()):
            raise ImbalSparkError(
                f"monotone_constraints must be a dict of 1 or -1 by column name, not {constraints!r}."
            )
        if options.loss != "focal" and not np.array_equal(options.gamma, _DEFAULT_GAMMA):
            raise ImbalSparkError(f'gamma={options.gamma!r} applies only to loss="focal". Set that, or remove gamma.')

    def _create_unknown_param_error(self, name: str) -> ImbalSparkError:
        if not is_lightgbm_param(name):
            return super()._create_unknown_param_error(name)
        return ImbalSparkError(f'{name} is a parameter of the base learner. Pass estimator_params={{"{name}": ...}}.')

    def _resolve_gamma(self, classes: list[Any]) -> Array | None:
        """Return gamma by class, or None for log loss."""
        is_focal = self.options.loss == "focal"
        return resolve_per_class_values("gamma", self.options.gamma, classes, _DEFAULT_GAMMA) if is_focal else None

    def _resolve_constraints(self, table: ProfiledTable, encoder: Encoder) -> Array | None:
        """Return the monotone constraint on the margin of class 1, for each column of the feature matrix."""
        if not (signs := self.options.monotone_constraints):
            return None
        if len(table.classes) > 2:
            raise ImbalSparkError(f"monotone_constraints needs two classes, and the label has {len(table.classes)}.")
        constraints = np.zeros(len(encoder.source_names), int)
        for name, sign in signs.items():
            if name in table.column_roles and name not in encoder.numeric_columns:
                raise ImbalSparkError(
                    f'monotone_constraints needs numeric features, and the role of "{name}" is '
                    f'{table.column_roles[name].role}. If it is a quantity, set column_roles={{"{name}": "numeric"}}.'
                )
            check_choice("column in monotone_constraints:", name, encoder.numeric_columns)
            constraints[encoder.numeric_columns.index(name)] = sign
        return constraints if create_uncalibrated_rule(table, self.options.pos_label).positive_index else -constraints

    def _validate_lightgbm_params(self, table: ProfiledTable, encoder: Encoder) -> None:
        is_focal, is_numeric = self.options.loss == "focal", encoder.source_names == encoder.numeric_columns
        reject_unsupported_params(self.options.estimator_params or {}, len(table.classes), is_focal, is_numeric)

    def _get_max_rows(self, feature_count: int, class_count: int) -> int:
        return min(self.options.max_bag_rows, MAX_BAG_CELLS // (feature_count + 4 * class_count))


class BoostedClassifier(BaseBoostingClassifier):
    """One LightGBM model, fitted on the driver to at most `max_bag_rows` rows that are weighted to represent the table.

    It is the boosted baseline of `compare`, so by default it is neither calibrated nor tuned. Calibrating or tuning
    it costs three more fits, and excludes synthetic rows.
    """

    calibrate: ParamWithDefault[bool | None] = define_param(
        default=None,
        doc="Whether to calibrate the probabilities on out-of-fold scores. None does so if the table was resampled, or "
        "if a parameter asks for a threshold to be selected.",
    )
    beta: ParamWithDefault[float | None] = define_param(default=None, doc=CLASSIFIER_PARAM_DOCS["beta"])
    alpha: ParamWithDefault[str | PerClass | None] = define_param(default=None, doc=ALPHA_DOC)

    def _fit_model(self, training_set: TrainingSet) -> "BoostedModel":
        table, encoder = training_set.table, training_set.get_encoder()
        options, class_count = self.options, len(table.classes)
        rule = replace(create_uncalibrated_rule(table, options.pos_label), threshold=options.threshold)
        class_sizes = table.profile.weights.by_class / table.profile.weight_scale
        alpha = compute_class_weights(options.alpha, table.classes, class_sizes, rule.positive_index)
        self._validate_lightgbm_params(table, encoder)
        constraints = self._resolve_constraints(table, encoder)
        sample = training_set.sample_rows(encoder, self._get_max_rows(len(encoder.source_names), class_count))
        # Trials run beside each other and beside Spark's tasks, and LightGBM's threads spin while they wait for a core.
        thread_count = int(np.clip((os.cpu_count() or 1) // (4 if training_set.is_trial else 1), 1, 4))
        params = get_boosting_params(min(len(sample.y), 1000), sample.x.shape[1], class_count)
        params |= {"seed": options.random_state, "max_delta_step": 4, "num_threads": thread_count}
        params, gamma = params | resolve_aliases(options.estimator_params or {}), self._resolve_gamma(table.classes)
        params |= {} if constraints is None else {"monotone_constraints": constraints.tolist()}

        def fit_predictor(rows: TrainingBatch) -> Predictor:
            weights = rows.weights * alpha[rows.y]
            weights /= cap_extreme_weights(weights).mean()
            with convert_learner_errors():
                return fit_boosted_trees(rows.x, rows.y, weights, class_count, len(encoder.levels), gamma, params)

        if training_set.is_trial:
            return self._initialize_model(BoostedModel(), scorer=Scorer(encoder, fit_predictor(sample)))
        statistics = summarize_batch(sample, encoder, table.profile.original_sizes.real_by_class)
        is_tuned = set(self.get_threshold_criterion().specified_params) - {"threshold"}
        calibrates_by_default = is_resampled(table) or options.beta is not None
        if is_tuned or (calibrates_by_default if options.calibrate is None else options.calibrate):
            sample, synthetic_count = sample[sample.is_real], table.counts.synthetic.sum()
            notes = [f"{synthetic_count:,} synthetic rows were excluded. To use such rows, fit a ResampledClassifier."]
            holdout = score_out_of_fold(sample, class_count, lambda rows, x: fit_predictor(rows).predict_proba(x))
            training_weights = table.profile.weights.real_by_class * alpha
            rule = self._fit_decision_rule(table, holdout, training_weights, notes=notes if synthetic_count else [])
        importances = estimate_importances(sample, encoder, fit_predictor)
        return self._initialize_model(
            BoostedModel(),
            decision_rule_=rule,
            scorer=Scorer(encoder, fit_predictor(sample), importances, statistics.summary),
            _column_roles=table.describe_columns(statistics),
        )


class BoostedModel(FeatureModel):
    """A fitted `BoostedClassifier`."""
