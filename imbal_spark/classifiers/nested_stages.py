"""Finds the classifier, its parameters and its output inside pipelines and wrappers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pyspark.ml import Estimator, Model
from pyspark.sql import Column, DataFrame

from imbal_spark.arrays import Array, apply_softmax
from imbal_spark.classifiers.model import ClassificationModel
from imbal_spark.data.derived_features import derive_array
from imbal_spark.data.label_mapping import LabelMapping, get_indexer_levels
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError
from imbal_spark.ml.params import KeywordParams, ParamWithDefault, define_param
from imbal_spark.runtime import sql


class HasClassifier(KeywordParams):
    classifier: ParamWithDefault[Any] = define_param(
        default=None, doc="Any Spark ML classifier, or a Pipeline that contains one.", kw_only=False
    )

    def copy(self, extra: Any = None) -> Self:
        """Return a copy with the parameters `extra`, which may include those of `classifier`."""
        wrapper = super().copy(extra)
        return wrapper.setParams(classifier=wrapper.get_classifier().copy(extra))

    def get_classifier(self) -> Any:
        """Return the value of `classifier`."""
        if not isinstance(classifier := self.options.classifier, Estimator | Model) or hasattr(
            classifier, "fit_resample"
        ):
            raise ImbalSparkError(f"classifier must be a Spark ML estimator, not {classifier!r}.")
        return classifier


def find_nested_param(stage: Any, *names: str) -> Any:
    """Return the value of the first of `names` that `stage`, or the classifier inside it, defines."""
    if isinstance(stage, ClassificationModel) and "label_col" in names:
        return stage.decision_rule_.label_col
    for name in names:
        if hasattr(stage, "hasParam") and stage.hasParam(name) and stage.isDefined(name):
            return stage.getOrDefault(name)
    stages = stage.getStages() if hasattr(stage, "getStages") else getattr(stage, "stages", None)
    inner = (
        _find_classifier(stages) if stages else stage.options.classifier if isinstance(stage, HasClassifier) else None
    )
    return inner and find_nested_param(inner, *names)


def find_label_col(stage: Any) -> Any:
    return find_nested_param(stage, "label_col", "labelCol")


def _find_classifier(stages: Sequence[Any]) -> Any:
    """Return the last stage with a label. A later one may convert the prediction back to a label."""
    return next(filter(find_label_col, reversed(stages)), stages[-1])


@dataclass(frozen=True)
class ModelOutput:
    """The column in which a model gives its scores, and the index of each of the table's classes in it."""

    column_name: str
    is_margin: bool
    class_indices: list[int]
    compresses_margins: bool  # so that large margins give different scores

    @staticmethod
    def from_indices(
        model: Any, scored: DataFrame, class_indices: list[int], compresses_margins: bool
    ) -> "ModelOutput":
        probability_names = () if compresses_margins else ("probability_col", "probabilityCol")
        for names, is_margin in ((probability_names, False), (("rawPredictionCol",), True)):
            if (name := find_nested_param(model, *names)) in scored.columns:
                return ModelOutput(name, is_margin, class_indices, compresses_margins)
        raise ImbalSparkError(f"{type(model).__name__} gives neither probabilities nor raw predictions to calibrate.")

    @staticmethod
    def from_model(
        model: Any, scored: DataFrame, table: ProfiledTable, compresses_margins: bool = False
    ) -> "ModelOutput":
        """Match the classes of `table` with those of `model`, which may have been fitted on its indexed label."""
        labels, model_label_col = LabelMapping.from_profile(table.view, table.profile), find_label_col(model)
        classifier = _find_classifier(getattr(model, "stages", [model]))
        model_classes = classifier.classes_ if isinstance(classifier, ClassificationModel) else None
        is_other_column = model_label_col not in (None, labels.label_col)
        levels = (
            get_indexer_levels(scored.schema[model_label_col])
            if is_other_column and model_label_col in scored.columns
            else []
        )
        if model_classes:
            is_ambiguous = is_other_column and bool(get_indexer_levels(table.view.schema[str(labels.label_col)]))
        else:
            is_ambiguous = is_other_column or isinstance(labels.classes[0], str)
        if is_ambiguous and not levels:
            raise ImbalSparkError(
                f'The classifier is fitted on "{model_label_col}", and its classes cannot be matched with those of '
                f'"{labels.label_col}". Use the same label column for both.'
            )
        return ModelOutput.from_indices(
            model, scored, labels.find_output_indices(model_classes, levels), compresses_margins
        )

    def select_columns(self, scored: DataFrame) -> list[Column]:
        values = derive_array(sql.get_column(self.column_name), scored.schema[self.column_name].dataType)
        return [values[index].cast("double") for index in self.class_indices]

    def convert_to_raw_scores(self, values: Array) -> Array:
        if self.compresses_margins:
            return apply_softmax(np.arcsinh(values - values.max(axis=1, keepdims=True)))
        return apply_softmax(values / 2) if self.is_margin else values
