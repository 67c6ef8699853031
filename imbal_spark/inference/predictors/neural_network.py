"""Scores a multilayer perceptron that is stored as arrays."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, apply_softmax, iter_slices
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.losses.focal import add_reference_margin

BLOCK_ROWS = 512  # so that the activations fit the CPU cache


def compute_activations(inputs: Array, layer_weights: list[Array], layer_biases: list[Array]) -> list[Array]:
    """Return `inputs`, the ReLU output of each hidden layer, and the margins."""
    activations = [inputs]
    for weights, biases in zip(layer_weights, layer_biases):
        outputs = activations[-1] @ weights
        outputs += biases
        is_hidden = len(activations) < len(layer_weights)
        activations.append(np.maximum(outputs, 0, out=outputs) if is_hidden else outputs)
    return activations


@dataclass(frozen=True)
class NeuralNetworkPredictor:
    """The input is the arcsinh of the design matrix. Two classes have a single margin.

    The arrays are float64, because in float32 a row's score would depend on the size of its batch.
    """

    transformer: DesignMatrixTransformer
    layer_weights: list[Array]  # by layer: [input, output]
    layer_biases: list[Array]

    def build_inputs(self, x: Array) -> Array:
        return np.arcsinh(self.transformer.transform_matrix(x))

    def predict_proba(self, x: Array) -> Array:
        inputs, margins = self.build_inputs(x), np.empty((len(x), len(self.layer_biases[-1])))
        for block in iter_slices(len(x), BLOCK_ROWS):
            margins[block] = compute_activations(inputs[block], self.layer_weights, self.layer_biases)[-1]
        return apply_softmax(add_reference_margin(margins))

    def compute_importances(self) -> Array:
        return self.transformer.sum_by_source(np.square(self.layer_weights[0]).sum(axis=1))
