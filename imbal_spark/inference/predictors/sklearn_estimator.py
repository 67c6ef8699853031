"""Scores a user's fitted scikit-learn classifier."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from imbal_spark.arrays import Array, apply_softmax
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.losses.focal import add_reference_margin


@dataclass(frozen=True)
class SklearnPredictor:
    """`estimator` receives the design matrix, which has no NaN, and its labels are class indices."""

    transformer: DesignMatrixTransformer
    estimator: Any
    class_count: int

    def predict_proba(self, x: Array) -> Array:
        estimator, design_matrix = self.estimator, self.transformer.transform_matrix(x)
        probabilities = np.zeros((len(x), self.class_count))
        if hasattr(estimator, "predict_proba"):
            probabilities[:, estimator.classes_] = estimator.predict_proba(design_matrix)
        elif hasattr(estimator, "decision_function"):
            margins = add_reference_margin(estimator.decision_function(design_matrix))
            probabilities[:, estimator.classes_] = apply_softmax(margins)
        else:
            probabilities[np.arange(len(x)), estimator.predict(design_matrix)] = 1
        return probabilities

    def compute_importances(self) -> Array:
        """Use the estimator's `feature_importances_` or `coef_`. Return zeros if neither matches the design matrix."""
        values: Any = getattr(self.estimator, "feature_importances_", getattr(self.estimator, "coef_", None))
        width = len(self.transformer.source_indices)
        is_usable = values is not None and np.shape(values)[-1] == width
        importances = np.abs(values).reshape(-1, width).sum(axis=0) if is_usable else np.zeros(width)
        return self.transformer.sum_by_source(importances)
