"""Tunes the prediction among several classes: the class with the highest `probability * scale - offset`."""

import numpy as np

from imbal_spark.arrays import Array, divide_or_default

_ITERATION_COUNT = 30


def fit_balanced_scales(probabilities: Array, y: Array, weights: Array) -> Array:
    """Return the scales that convert `probabilities` to those of equally frequent classes.

    They maximize the expected balanced accuracy. For calibrated probabilities they are the inverse of the prior.
    """
    class_weights = np.bincount(y, weights, probabilities.shape[1])
    has_rows, balanced_weights = class_weights > 0, weights / class_weights[y]
    scales = 1 / np.maximum(weights @ probabilities, 1e-300)
    for _ in range(_ITERATION_COUNT):
        totals = scales * (divide_or_default(balanced_weights, probabilities @ scales) @ probabilities)
        scales /= np.where(has_rows, np.maximum(totals, 0.1), 1)
    return scales / scales.max()


def fit_macro_f1_gains(probabilities: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Return the scales and the offsets that maximize macro F1.

    At the optimum they are the gradient of macro F1 with respect to the confusion matrix (Narasimhan et al., 2015),
    which a damped iteration finds. Unlike a search over each class's scale, that hardly overfits a tiny class.
    """
    class_count = probabilities.shape[1]
    class_weights, row_counts = np.bincount(y, weights, class_count), np.bincount(y, minlength=class_count)
    row_weight = (class_weights[row_counts > 0] / row_counts[row_counts > 0]).min()  # smooths each F1 by one row
    true_positives, predicted_weights = class_weights / 2, class_weights
    for iteration in range(_ITERATION_COUNT):
        totals = class_weights + predicted_weights + 2 * row_weight
        scales, offsets = 2 / totals, (2 * true_positives + row_weight) / totals**2
        predictions, step = (probabilities * scales - offsets).argmax(axis=1), 2 / (iteration + 3)
        true_positives = (1 - step) * true_positives + step * np.bincount(y, weights * (predictions == y), class_count)
        predicted_weights = (1 - step) * predicted_weights + step * np.bincount(predictions, weights, class_count)
    return scales / scales.max(), offsets / scales.max()
