"""Calibration and a tuned threshold around any Spark ML classifier."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pyspark.ml import Estimator, Model
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from imbal_spark.arrays import Array
from imbal_spark.classifiers.base import Classifier, build_column_params
from imbal_spark.classifiers.holdout import score_without_saturation, split_holdout
from imbal_spark.classifiers.model import MODEL_ATTRIBUTES, MODEL_DEFAULTS, OUTPUT_PARAMS, ClassificationModel
from imbal_spark.classifiers.nested_stages import HasClassifier, ModelOutput, find_label_col, find_nested_param
from imbal_spark.classifiers.spark_scoring import ScoringPlan
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.class_counts import IS_REAL_SQL
from imbal_spark.data.column_types import list_nested_fields, normalize_column_names
from imbal_spark.data.input_schema import describe_input, require_same_slots
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.errors import ImbalSparkError, check_number
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.inputs import InputColumn
from imbal_spark.inference.predictors.calibrated import wrap_scorer
from imbal_spark.inference.role_table import ColumnRole, ColumnRoleTable
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.threshold import ThresholdCriterion
from imbal_spark.ml.params import ParamWithDefault, define_param
from imbal_spark.runtime import sql
from imbal_spark.runtime.intermediate_store import IntermediateStore

# The parameters of a classifier whose raw scores something else calibrates.
UNCALIBRATED_PARAMS = {
    **asdict(ThresholdCriterion()),
    **dict.fromkeys(OUTPUT_PARAMS),
    "probability_col": "imbal_raw_probability",
    "calibrate": False,
}


class CalibratedClassifier(HasClassifier, Classifier):
    """Adds true probabilities and a tuned threshold to any classifier, from real rows that it is not fitted on.

    To resample, pass a `ResampledClassifier`. Synthetic rows in the input would leak the holdout into training, so
    they are excluded. A fitted model is calibrated on all rows, which must be new to it. `label_col`, `pos_label`,
    `group_cols`, `time_col` and the threshold parameters default to those of `classifier`.

    >>> from pyspark.ml.classification import LogisticRegression
    >>> from pyspark.ml.feature import VectorAssembler
    >>> df = spark.range(2000).selectExpr("sin(id) + int(id < 200) as x", "int(id < 200) as label")
    >>> df = VectorAssembler(inputCols=["x"], outputCol="features").transform(df)
    >>> model = CalibratedClassifier(ResampledClassifier(SMOTE(), LogisticRegression())).fit(df)
    >>> round(model.transform(df).groupBy().avg("score").first()[0], 1)
    0.1
    """

    holdout: ParamWithDefault[float] = define_param(
        default=0.25, doc="The fraction of each class's real rows to hold out."
    )

    def __post_init__(self) -> None:
        if not isinstance(classifier := self.options.classifier, Estimator | Model):
            return
        inherited = {name: find_nested_param(classifier, name) for name in ("pos_label", "group_cols", "time_col")}
        inherited["label_col"] = find_label_col(classifier)
        criteria = asdict(ThresholdCriterion())
        if find_nested_param(classifier, "random_state") is not None and not any(map(self.isSet, criteria)):
            inherited |= {name: find_nested_param(classifier, name) for name in criteria}  # Spark's `threshold` differs
        self.setParams(
            **{name: value for name, value in inherited.items() if value is not None and not self.isSet(name)}
        )

    def validate_params(self) -> None:
        super().validate_params()
        check_number("holdout", self.options.holdout, 0, 0.9, excludes_minimum=True)

    def _profile_table(self, df: DataFrame, store: IntermediateStore) -> ProfiledTable:
        """The classifier's own column parameters apply too, unless a stage of a pipeline adds their columns."""
        classifier, fields, params = self.get_classifier(), list_nested_fields(df.schema), vars(self.options)
        for name in ("feature_cols", "categorical_cols", "exclude_cols", "id_col", "column_roles"):
            value = find_nested_param(classifier, name)
            if value and all(column in fields for column in normalize_column_names(value)):
                params[name] = value
        is_fitted = not isinstance(classifier, Estimator)  # then all rows are the holdout
        params |= {"group_cols": None, "time_col": None} if is_fitted else {}
        return profile_table(
            df, build_column_params(params), infers_features=False, infers_keys=not is_fitted, store=store
        )

    def _fit_model(self, training_set: TrainingSet) -> "CalibratedModel":
        table = training_set.table
        table.profile.require_weights(table.view)
        model, notes = self.get_classifier(), []
        rows, counts = table.rows.where(IS_REAL_SQL), table.counts.keep_strata(table.counts.real_strata)
        if isinstance(model, Estimator):
            training_rows, rows, counts = split_holdout(table, self.options.holdout, self.options.random_state)
            model = model.fit(training_rows)
            if synthetic_count := table.counts.synthetic.sum():
                notes = [
                    f"{synthetic_count:,} synthetic rows were excluded. To use such rows, wrap a ResampledClassifier."
                ]
        model = getattr(model, "bestModel", model)  # of a CrossValidator or a TrainValidationSplit
        holdout, compresses_margins = score_without_saturation(model, table, rows, counts)
        if table.has_time_holdout:
            model = self.get_classifier().fit(table.view.restore_column_names(table.rows.where(IS_REAL_SQL)))
            model = getattr(model, "bestModel", model)
        rule = self._fit_decision_rule(table, holdout, table.counts.real_by_class, notes=notes)
        class_indices = ModelOutput.from_model(model, model.transform(table.view.df), table).class_indices
        vector_col = find_nested_param(model, "featuresCol")
        return self._initialize_model(
            CalibratedModel(),
            decision_rule_=rule,
            model=model,
            class_indices=class_indices,
            compresses_margins=compresses_margins,
            vector_input=describe_input(table.view.fields[vector_col]) if vector_col in table.view.sql_names else None,
            _column_roles=getattr(model, "column_roles_", None) or _describe_external_columns(table),
        )


def _describe_external_columns(table: ProfiledTable) -> ColumnRoleTable:
    """Return the label, the weights, the keys and the entities. A Spark ML classifier selects its own features."""
    roles = table.column_roles.items()
    external = ColumnRole("passthrough", "passed to the wrapped classifier")
    return ColumnRoleTable({name: external if column.role == "passthrough" else column for name, column in roles})


def calibrate_externally(
    classifier: Classifier, wrap: Callable[[Classifier], Any], **params: Any
) -> CalibratedClassifier:
    """Return a CalibratedClassifier, with the settings of `classifier`, around `wrap` of an uncalibrated copy of it."""
    shared_params = {name: value for name, value in vars(classifier.options).items() if hasattr(Classifier, name)}
    return CalibratedClassifier(wrap(classifier.copy().setParams(**UNCALIBRATED_PARAMS)), **shared_params, **params)


def collect_holdout(model: ClassificationModel, df: DataFrame) -> HoldoutPredictions:
    """Return the scores before calibration of the real rows of `df`, weighted to the rows that they represent."""
    rule, weight_col = model.decision_rule_, model.get_training_params().get("weight_col")
    params: dict[str, Any] = {
        "label_col": rule.label_col or "label",
        "weight_col": weight_col if weight_col in df.columns else None,
    }
    params |= {"costs": rule.criterion.costs} if rule.criterion and rule.cost_cols else {}
    result = CalibratedClassifier(model.copy_probability_model(is_calibrated=False), **params).fit(df).decision_rule_
    if len(result.classes) != len(rule.classes):
        raise ImbalSparkError(f"The rows have the classes {result.classes}. Calibration needs all of {rule.classes}.")
    return result.holdout


class CalibratedModel(ClassificationModel):
    """A fitted `CalibratedClassifier`. `model` is the fitted inner model."""

    _stored_attributes: ClassVar[dict[str, str]] = MODEL_ATTRIBUTES | {
        "model": "model",
        "places": "class_indices",
        "vector_input": "vector_input",
        "compresses_margins": "compresses_margins",
    }
    _stored_defaults: ClassVar[dict[str, Any]] = MODEL_DEFAULTS | {"vector_input": None, "compresses_margins": False}

    def __post_init__(self) -> None:
        self.model: Any
        self.class_indices: list[int]  # the index of each class in the inner model's output
        self.compresses_margins: bool
        self.vector_input: InputColumn | None  # the `featuresCol` of a Spark ML model

    def find_scorer(self) -> Scorer | None:
        """Return the inner model's encoder and calibrated predictor, or None if it is one of Spark ML."""
        scorer = self.model.find_scorer() if isinstance(self.model, ClassificationModel) else None
        return scorer and wrap_scorer(scorer, self.model.decision_rule_.calibrator, self.class_indices)

    def _describe_predictor(self) -> str:
        return f"wraps a {type(self.model).__name__}"

    def _get_output(self, scored: DataFrame) -> ModelOutput:
        return ModelOutput.from_indices(self.model, scored, self.class_indices, self.compresses_margins)

    def _compute_raw_scores(self, frame: pd.DataFrame) -> Array:
        if self.find_scorer():
            return super()._compute_raw_scores(frame)
        output = self._get_output(scored := self.model.transform(SparkSession.active().createDataFrame(frame)))
        return output.convert_to_raw_scores(np.array(scored.select(*output.select_columns(scored)).collect(), float))

    def _plan_scoring(self, dataset: DataFrame) -> ScoringPlan:
        if self.find_scorer():
            return super()._plan_scoring(dataset)
        if self.vector_input and (nested := list_nested_fields(dataset.schema).get(self.vector_input.path[0])):
            require_same_slots(describe_input(nested), self.vector_input)
        output = self._get_output(scored := self.model.transform(dataset))
        # The inner model's outputs are dropped, because they may have the same names as this model's.
        scored = scored.select(
            *map(sql.get_column, dataset.columns), F.array(*output.select_columns(scored)).alias("imbal_raw")
        )

        def compute_raw_scores(columns: Sequence[pd.Series]) -> Array:
            return output.convert_to_raw_scores(np.column_stack(columns))

        inputs = [F.col("imbal_raw")[index] for index in range(len(self.class_indices))]
        return ScoringPlan(scored, inputs, compute_raw_scores, working_cols=("imbal_raw",))
