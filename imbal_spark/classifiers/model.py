"""The base classes of the fitted classifiers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pyspark.ml import Model
from pyspark.sql import DataFrame

from imbal_spark.classifiers.spark_scoring import ScoringPlan
from imbal_spark.data.column_types import ROLE_METADATA, to_spark_frame
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.drift import DriftAggregator
from imbal_spark.inference.drift_report import DriftLimits, DriftReport
from imbal_spark.inference.model import FittedClassifier
from imbal_spark.inference.reasons import REASONS_COL
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.threshold import ThresholdCriterion
from imbal_spark.ml.params import KeywordParams, ParamWithDefault, define_param
from imbal_spark.ml.persistence import PersistenceMixin
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import find_active_session, get_time_zone

OUTPUT_PARAMS = ("raw_prediction_col", "probability_col", "prediction_col", "score_col")
# The fitted attributes by stored name.
MODEL_ATTRIBUTES = {
    "head": "decision_rule_",
    "column_roles": "_column_roles",
    "training_params": "_training_params",
    "row_hashes": "row_hashes",
}
MODEL_DEFAULTS: dict[str, Any] = {"column_roles": {}, "training_params": {}, "row_hashes": None}
FEATURE_MODEL_ATTRIBUTES = MODEL_ATTRIBUTES | {"scorer": "scorer"}


class HasOutputCols(KeywordParams):
    prediction_col: ParamWithDefault[str | None] = define_param(
        default="prediction", doc="The output column for the predicted label. None omits it."
    )
    probability_col: ParamWithDefault[str | None] = define_param(
        default="probability", doc="The output column for the vector of probabilities, in the order of `classes_`."
    )
    raw_prediction_col: ParamWithDefault[str | None] = define_param(
        default="rawPrediction", doc="The output column for the vector of scores before calibration."
    )
    score_col: ParamWithDefault[str | None] = define_param(
        default="score",
        doc="With two classes, the output column for the probability of the positive one. If the training table has "
        'its own column "score", the default is "model_score".',
    )

    def _resolve_output_names(self, input_names: Sequence[str], **overrides: str) -> dict[str, str]:
        """Return the output columns by parameter, and refuse a name that is already in use."""
        names = {param: name for param in OUTPUT_PARAMS if (name := overrides.get(param, self.getOrDefault(param)))}
        all_names = [name.lower() for name in (*input_names, *names.values())]
        for param, name in names.items():
            if all_names.count(name.lower()) > 1:
                raise ImbalSparkError(
                    f'The output "{name}" conflicts with another column. Rename that, or set {param}.'
                )
        return names


class ClassificationModel(FittedClassifier, HasOutputCols, PersistenceMixin, Model):
    """Adds the methods that take a Spark DataFrame. The executors run the same code as the driver."""

    _stored_attributes: ClassVar[dict[str, str]] = MODEL_ATTRIBUTES
    _stored_defaults: ClassVar[dict[str, Any]] = MODEL_DEFAULTS
    row_hashes: dict[str, Any] | None = None  # of a sample of the training rows, which the train job records

    def explain_predictions(self, df: Any, top_k: int = 3) -> Any:
        if not _is_spark_frame(df):
            return super().explain_predictions(df, top_k)
        plan = self._plan_scoring(df := to_spark_frame(df, allows_streaming=True))
        if REASONS_COL in map(str.lower, df.columns):
            raise ImbalSparkError(f'The output "{REASONS_COL}" conflicts with another column. Rename that.')
        # The outputs of an earlier `transform` are kept.
        input_names = [field.name for field in df.schema if field.metadata.get(ROLE_METADATA) != "output"]
        names = {
            param: name for param, name in self._resolve_output_names(input_names).items() if name not in df.columns
        }
        return plan.add_outputs(self.decision_rule_, names, self._create_explainer(plan.scorer, top_k))

    def compute_drift(self, df: Any, limits: DriftLimits | None = None) -> DriftReport:
        if not _is_spark_frame(df):
            return super().compute_drift(df, limits)
        plan = self._plan_scoring(df := to_spark_frame(df))
        with track_phase(df.sparkSession, "measure drift"):
            sums = plan.sum_drift(self.decision_rule_)
        return DriftAggregator(self.decision_rule_, plan.scorer).build_report(sums, limits or DriftLimits())

    def refit_calibration(self, rows: DataFrame) -> Self:
        """Return a new model that is calibrated on the labeled `rows`, which must be new to it, and tuned on them.

        The learners, and so the ranking of two classes, are unchanged. So is the criterion for the threshold.
        """
        from imbal_spark.classifiers.calibrated import collect_holdout

        rule, holdout = replace(self.decision_rule_, notes=[]), collect_holdout(self, to_spark_frame(rows))
        rule.notes.extend(holdout.iter_warnings(rule.classes))
        smoothing = rule.calibrator.smoothing if rule.calibrator else 0.02 if rule.uses_raw_scores else 1e-15
        rule = rule.fit_calibrator(holdout, np.zeros(len(rule.classes)), smoothing)
        if not rule.criterion and rule.metrics:
            rule.notes.append(
                "A model before format 3 does not record its threshold criterion, so the default applies."
            )
        default = ThresholdCriterion(threshold=None if rule.metrics else rule.threshold)
        return self._replace_rule(rule.tune_threshold(holdout, rule.criterion or default))

    def record_training_params(self, params: Mapping[str, Any]) -> None:
        """Set the result of `get_training_params`. The classifiers call this."""
        self._training_params = _describe_value(params)

    def copy_probability_model(self, *, is_calibrated: bool) -> Self:
        """Return a copy whose only output is a working column with the probabilities."""
        model = self.copy().setParams(**dict.fromkeys(OUTPUT_PARAMS) | {"probability_col": "imbal_raw_probability"})
        calibrator = self.decision_rule_.calibrator if is_calibrated else None
        model.decision_rule_ = replace(self.decision_rule_, calibrator=calibrator, cost_cols=[], default_costs=None)
        return model

    def _copy_with_uid(self, uid: str) -> Self:
        model = type(self)(**vars(self.options))
        vars(model).update({name: getattr(self, name) for name in self._stored_attributes.values()})
        return model._resetUid(uid)  # noqa: SLF001

    def _find_time_zone(self) -> str | None:
        """`toPandas` gives timestamps in the time zone of the active session."""
        encoder = self._get_scorer().encoder
        spark = find_active_session() if encoder.has_time_zone else None
        return get_time_zone(spark) if spark else None

    def _plan_scoring(self, dataset: DataFrame) -> ScoringPlan:
        return ScoringPlan.from_scorer(self._get_scorer(), dataset)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        plan = self._plan_scoring(dataset := to_spark_frame(dataset, allows_streaming=True))
        return plan.add_outputs(self.decision_rule_, self._resolve_output_names(dataset.columns))


class FeatureModel(ClassificationModel):
    """A model that reads a table's own columns."""

    _stored_attributes: ClassVar[dict[str, str]] = FEATURE_MODEL_ATTRIBUTES

    def __post_init__(self) -> None:
        self.scorer: Scorer

    def find_scorer(self) -> Scorer:
        """Return the encoder and the predictor."""
        return self.scorer


def _is_spark_frame(df: Any) -> bool:
    return hasattr(type(df), "sparkSession") or hasattr(type(df), "to_spark")


def _describe_value(value: Any) -> Any:
    """Return `value` with the `repr` of each object in it, so that storing it needs no pickle."""
    if isinstance(value, Mapping):
        return {_describe_value(key): _describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_describe_value, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else repr(value)
