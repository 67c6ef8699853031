"""Scores a binary or multinomial logistic regression."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, apply_softmax
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.losses.focal import add_reference_margin


@dataclass(frozen=True)
class LinearPredictor:
    transformer: DesignMatrixTransformer
    coefficients: Array  # [design matrix column and then the intercept, class]; a single column for two classes
    applies_arcsinh: bool = False  # to the design matrix, which limits the influence of outliers and heavy tails

    @property
    def layer_weights(self) -> list[Array]:
        """As in a network without hidden layers."""
        return [self.coefficients[:-1]]

    @property
    def layer_biases(self) -> list[Array]:
        return [self.coefficients[-1]]

    def build_inputs(self, x: Array) -> Array:
        design_matrix = self.transformer.transform_matrix(x)
        return np.arcsinh(design_matrix) if self.applies_arcsinh else design_matrix

    def predict_proba(self, x: Array) -> Array:
        margins = self.build_inputs(x) @ self.coefficients[:-1] + self.coefficients[-1]
        return apply_softmax(add_reference_margin(margins))

    def compute_importances(self) -> Array:
        return self.transformer.sum_by_source(np.abs(self.coefficients[:-1]).sum(axis=1))
