"""The base classes of the classifiers: their parameters, and the fit of the decision rule."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import numpy as np
from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array
from imbal_spark.classifiers.holdout import plan_holdout, weight_to_population
from imbal_spark.classifiers.model import ClassificationModel, FeatureModel, HasOutputCols
from imbal_spark.classifiers.training_data import TrainingBatch
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS, ColumnParams
from imbal_spark.data.column_types import ROLE_METADATA, SAMPLE_WEIGHT_COL, find_column, to_spark_frame
from imbal_spark.data.label_mapping import LabelMapping
from imbal_spark.data.population import Population, require_recoverable_population
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.errors import ImbalSparkError, check_flag, check_seed
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.threshold import CostMatrix, ThresholdCriterion
from imbal_spark.ml.params import ParamWithDefault, define_param
from imbal_spark.ml.persistence import PersistenceMixin
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.spark_errors import logger

CLASSIFIER_PARAM_DOCS = {
    "weight_col": "Row weights. The weight column of an undersampler is applied in addition.",
    "group_cols": "The columns that identify an entity, such as a customer. They are not features, and an entity's "
    "rows are held out together. None infers such a column, and an empty list holds out single rows.",
    "time_col": "The column that orders the rows. The latest rows are then the holdout, scored by a fit on the earlier "
    "ones. The model itself is fitted to all rows.",
    "pos_label": "The class to which the score and the threshold refer. None is the rarer one, or 1 (true) if the "
    "labels are 0 and 1 (false and true) and neither has under 40% of the rows.",
    "threshold": "A fixed threshold on the score. Set at most one of the parameters from `threshold` to `cost_matrix`.",
    "beta": "Select the threshold that maximizes F-beta.",
    "min_precision": "Select the lowest threshold whose precision exceeds this by one standard error.",
    "min_recall": "Select the highest threshold that has this recall.",
    "alert_rate": "Select the threshold that predicts at most this fraction of the rows positive.",
    "max_false_positive_rate": "Select the lowest threshold that predicts at most this fraction of the negative rows "
    "positive.",
    "costs": "Select the threshold with the lowest cost for (false_positive_cost, false_negative_cost). If either is "
    "the name of a column, each row gets the prediction with the lower expected cost.",
    "decision_rule": 'What the predictions maximize: "macro_f1", "balanced" (accuracy) or "most_probable" (plain '
    'accuracy). None is "macro_f1" with more than two classes, and `beta` with two.',
    "cost_matrix": "Predict the class with the lowest expected cost. The costs are by true class and then by predicted "
    "class: lists in the order of the sorted labels, or dicts by label, in which an omitted error costs 1.",
}
_DOCS = COLUMN_PARAM_DOCS | CLASSIFIER_PARAM_DOCS
_LATE_FRACTION = 0.25
_MAX_MEAN_SCORE_ERROR = 0.075  # so that two standard errors are within 15% of the prior


def create_uncalibrated_rule(table: ProfiledTable, pos_label: Any) -> DecisionRule:
    labels = LabelMapping.from_profile(table.view, table.profile, pos_label)
    return DecisionRule(
        labels.classes,
        labels.prediction_type,
        labels.class_order_by_rarity,
        labels.positive_index,
        label_col=labels.label_col,
    )


def build_column_params(params: Mapping[str, Any]) -> ColumnParams:
    """Return the column parameters among a classifier's `params`. Its groups are entities, and not strata."""
    columns = {name: value for name, value in params.items() if hasattr(ColumnParams, name)}
    return ColumnParams(**columns | {"group_cols": None, "entity_cols": params.get("group_cols")})


class Classifier(HasOutputCols, PersistenceMixin, Estimator[Any]):
    """An estimator whose model has calibrated probabilities and a tuned threshold."""

    label_col: ParamWithDefault[str] = define_param(default="label", doc=_DOCS["label_col"])
    weight_col: ParamWithDefault[str | None] = define_param(default=None, doc=_DOCS["weight_col"])
    group_cols: ParamWithDefault[Sequence[str] | None] = define_param(default=None, doc=_DOCS["group_cols"])
    time_col: ParamWithDefault[str | None] = define_param(default=None, doc=_DOCS["time_col"])
    pos_label: ParamWithDefault[Any] = define_param(default=None, doc=_DOCS["pos_label"])
    calibrate: ParamWithDefault[bool | None] = define_param(
        default=True, doc="Whether to calibrate the probabilities, on holdout rows, to the table before resampling."
    )
    threshold: ParamWithDefault[float | None] = define_param(default=None, doc=_DOCS["threshold"])
    beta: ParamWithDefault[float | None] = define_param(default=1.0, doc=_DOCS["beta"])
    min_precision: ParamWithDefault[float | None] = define_param(default=None, doc=_DOCS["min_precision"])
    min_recall: ParamWithDefault[float | None] = define_param(default=None, doc=_DOCS["min_recall"])
    alert_rate: ParamWithDefault[float | None] = define_param(default=None, doc=_DOCS["alert_rate"])
    max_false_positive_rate: ParamWithDefault[float | None] = define_param(
        default=None, doc=_DOCS["max_false_positive_rate"]
    )
    costs: ParamWithDefault[Sequence[float | str] | None] = define_param(default=None, doc=_DOCS["costs"])
    decision_rule: ParamWithDefault[str | None] = define_param(default=None, doc=_DOCS["decision_rule"])
    cost_matrix: ParamWithDefault[CostMatrix | None] = define_param(default=None, doc=_DOCS["cost_matrix"])
    random_state: ParamWithDefault[int] = define_param(default=0, doc="The seed.")

    def validate_params(self) -> None:
        """Make every check that reads no rows."""
        check_seed(self.options.random_state)
        check_flag("calibrate", self.options.calibrate is None or self.options.calibrate)
        criterion = self.get_threshold_criterion()
        if self.options.calibrate is False and (criterion.cost_cols or criterion.cost_matrix is not None):
            raise ImbalSparkError(
                f"Expected costs need true probabilities. Remove calibrate=False, or {criterion.specified_params[0]}."
            )

    def get_threshold_criterion(self) -> ThresholdCriterion:
        """Return the parameters that determine the threshold."""
        values = {field.name: self.getOrDefault(field.name) for field in fields(ThresholdCriterion)}
        return ThresholdCriterion(**{name: value for name, value in values.items() if value is not None})

    def _fit(self, dataset: DataFrame) -> Any:
        self.validate_params()
        dataset, criterion = to_spark_frame(dataset), self.get_threshold_criterion()
        with track_phase(dataset.sparkSession, type(self).__name__), IntermediateStore() as store:
            table = self._profile_table(dataset, store)
            table.profile.require_classes(self.options.label_col)
            criterion.validate_classes(table.classes)
            table = table.with_cost_cols(criterion.cost_cols)
            if self.options.calibrate is not False:
                require_recoverable_population(table)
                table = table.with_state_weights()
            name = self.options.score_col == "score" and find_column(table.view.schema, "score")
            renamed = (
                {"score_col": "model_score"} if name and ROLE_METADATA not in table.view.schema[name].metadata else {}
            )
            self._resolve_output_names([*table.roles.features, self.options.label_col], **renamed)
            table, holdout_notes = plan_holdout(table, getattr(self.options, "holdout", _LATE_FRACTION))
            model = self._fit_model(TrainingSet(table, self.options.random_state)).setParams(**renamed)
        model.record_training_params(vars(self.options))
        model.decision_rule_.notes.extend(holdout_notes * bool(model.metrics_) + model.column_roles_.list_warnings())
        if renamed:
            model.decision_rule_.notes.append(f'The table has a column "{name}", so the score is in "model_score".')
        if SAMPLE_WEIGHT_COL in table.roles.features and self.options.feature_cols is None:
            model.decision_rule_.notes.append(
                f'"{SAMPLE_WEIGHT_COL}" is a feature. If it has row weights, set weight_col.'
            )
        for note in model.decision_rule_.notes:
            logger.warning(note)
        return model

    def _profile_table(self, df: DataFrame, store: IntermediateStore) -> ProfiledTable:
        return profile_table(df, build_column_params(vars(self.options)))

    def _fit_model(self, training_set: TrainingSet) -> ClassificationModel:
        raise NotImplementedError

    def _fit_decision_rule(
        self,
        table: ProfiledTable,
        rows: TrainingBatch,
        training_weights: Array,
        smoothing: float = 1e-15,
        **fields: Any,
    ) -> DecisionRule:
        """Calibrate and tune on the scored holdout `rows`. `training_weights` is each class's weight in training."""
        rule = replace(create_uncalibrated_rule(table, self.options.pos_label), **fields)
        population = Population.from_table(table)
        log_prior_ratio = np.log((population.weights + 1e-12) / (training_weights + 1e-12))

        def calibrate_rule(holdout: HoldoutPredictions) -> DecisionRule:
            return rule if self.options.calibrate is False else rule.fit_calibrator(holdout, log_prior_ratio, smoothing)

        holdout = weight_to_population(table, population, rows).reweight_for_cleaning(
            population.cleaned_retention,
            lambda holdout: calibrate_rule(holdout).compute_probabilities(holdout.raw_scores),
        )
        rule.notes.extend(holdout.iter_warnings(rule.classes))
        rule = calibrate_rule(holdout)
        if rule.calibrator and table.profile.state.is_present and len(holdout.y):
            scores = rule.compute_probabilities(holdout.raw_scores)[:, rule.positive_index]
            if (error := holdout.estimate_mean_score_error(scores)) > _MAX_MEAN_SCORE_ERROR:
                rule.notes.append(
                    f"So few rows remain after resampling that the mean score has a standard error of {error:.0%}. "
                    "Keep more rows, or calibrate on untouched rows: model.refit_calibration(rows)."
                )
        return rule.tune_threshold(holdout, self.get_threshold_criterion())


class FeatureClassifier(Classifier):
    """A classifier that reads a table's own columns."""

    feature_cols: ParamWithDefault[Sequence[str] | None] = define_param(default=None, doc=_DOCS["feature_cols"])
    categorical_cols: ParamWithDefault[Sequence[str] | None] = define_param(default=None, doc=_DOCS["categorical_cols"])
    exclude_cols: ParamWithDefault[Sequence[str] | None] = define_param(default=None, doc=_DOCS["exclude_cols"])
    id_col: ParamWithDefault[str | None] = define_param(default=None, doc=_DOCS["id_col"])
    column_roles: ParamWithDefault[Mapping[str, str] | None] = define_param(default=None, doc=_DOCS["column_roles"])

    def fit_scorer(self, training_set: TrainingSet) -> Scorer:
        """Return the uncalibrated part of a fit, for `compare`.

        Args:
            training_set: The rows, profiled with this classifier's column parameters.
        """
        self.validate_params()
        return cast(FeatureModel, self._fit_model(training_set)).scorer
