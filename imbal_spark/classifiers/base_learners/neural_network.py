"""Fits a small multilayer perceptron by AdamW.

scikit-learn's MLPClassifier takes no margin offsets, no other loss and, before version 1.7, no row weights.
"""

from itertools import pairwise

import numpy as np

from imbal_spark.arrays import Array, apply_softmax, iter_slices
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.predictors.neural_network import NeuralNetworkPredictor, compute_activations
from imbal_spark.losses.focal import FocalLossTerms, add_reference_margin

_HIDDEN_WIDTHS = (64, 64, 32)
_BATCH_ROWS, _EPOCH_COUNT, _MIN_STEPS = 256, 6, 500
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.2
_WARMUP_FRACTION = 0.1  # the learning rate rises over this fraction of the steps, and then falls linearly to 0
_TINY = 1e-20  # keeps the moments of an inactive unit from becoming subnormal numbers, which are slow


def fit_neural_network(
    transformer: DesignMatrixTransformer,
    x: Array,
    y: Array,
    weights: Array,
    class_count: int,
    gamma: Array | None,
    seed: int,
    margin_offsets: Array | None = None,
) -> NeuralNetworkPredictor:
    """`gamma`, by class, selects focal loss. `margin_offsets`, as [row, class], are added in training only."""
    inputs = np.empty((len(y), len(transformer.source_indices)), np.float32)
    for block in iter_slices(len(y), 8192):
        inputs[block] = np.arcsinh(transformer.transform_matrix(x[block]))
    output_count = 1 if class_count == 2 else class_count
    # With many classes, a narrow last layer could not separate them.
    widths = [inputs.shape[1], *(max(width, min(class_count, 128)) for width in _HIDDEN_WIDTHS), output_count]
    parameter_count = sum((input_width + 1) * width for input_width, width in pairwise(widths))
    parameters, gradient, mean, mean_square = np.zeros((4, parameter_count), np.float32)
    layer_weights, layer_biases = _split_layers(parameters, widths)
    weight_gradients, bias_gradients = _split_layers(gradient, widths)

    generator = np.random.default_rng(seed)
    for matrix in layer_weights:
        matrix[:] = generator.normal(0, len(matrix) ** -0.5, matrix.shape)
    layer_weights[-1] *= 0.1
    offsets = np.zeros((len(y), class_count)) if margin_offsets is None else margin_offsets
    log_prior = np.log(np.bincount(y, weights, class_count) + 1e-12) - offsets.mean(axis=0)
    layer_biases[-1][:] = log_prior[1] - log_prior[0] if class_count == 2 else log_prior - log_prior.mean()

    step_count, batch_weights = (
        max(_MIN_STEPS, _EPOCH_COUNT * len(y) // _BATCH_ROWS),
        weights / weights.mean() / _BATCH_ROWS,
    )
    order = np.concatenate([generator.permutation(len(y)) for _ in range(step_count * _BATCH_ROWS // len(y) + 1)])
    for step, indices in enumerate(order[: step_count * _BATCH_ROWS].reshape(step_count, -1)):
        *activations, margins = compute_activations(inputs[indices], layer_weights, layer_biases)
        margins = add_reference_margin(margins) + offsets[indices]
        errors = _compute_margin_gradient(margins, y[indices], batch_weights[indices], gamma)
        errors = errors[:, -output_count:].astype(np.float32)
        for layer in reversed(range(len(activations))):
            np.matmul(activations[layer].T, errors, out=weight_gradients[layer])
            np.einsum("ij->j", errors, out=bias_gradients[layer])
            if layer:
                errors = np.dot(errors, layer_weights[layer].T) * (activations[layer] > 0)
        mean += 0.1 * (gradient - mean) + _TINY
        mean_square += 0.01 * (np.square(gradient) - mean_square) + _TINY
        progress = (step + 0.5) / step_count
        rate = _LEARNING_RATE * min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        parameters -= rate * (mean / (np.sqrt(mean_square) + 1e-8) + _WEIGHT_DECAY * parameters)
    layer_weights, layer_biases = _split_layers(parameters.astype(float), widths)
    return NeuralNetworkPredictor(transformer, layer_weights, layer_biases)


def _compute_margin_gradient(margins: Array, y: Array, weights: Array, gamma: Array | None) -> Array:
    if gamma is not None:
        return FocalLossTerms.from_margins(margins, y, weights, gamma[y]).gradient
    errors = apply_softmax(margins)
    errors[np.arange(len(y)), y] -= 1
    return errors * weights[:, None]


def _split_layers(values: Array, widths: list[int]) -> tuple[list[Array], list[Array]]:
    """Return the weight matrices and the biases as views of one vector, which one operation updates."""
    shapes = [(input_width + 1, width) for input_width, width in pairwise(widths)]
    ends = np.cumsum([row_count * width for row_count, width in shapes])
    layers = [part.reshape(shape) for part, shape in zip(np.split(values, ends[:-1]), shapes)]
    return [layer[:-1] for layer in layers], [layer[-1] for layer in layers]
