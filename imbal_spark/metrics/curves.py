"""Precision, recall and the areas under their curves, from weighted scores."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, divide_or_default, find_run_starts


@dataclass(frozen=True)
class Curve:
    """The total weight of the positive rows and of the negative rows at each distinct score, in descending order.

    For a segment of a longer curve, `weights_above` is the (positive, negative) weight at all higher scores.
    """

    scores: Array
    positive_weights: Array
    negative_weights: Array
    weights_above: tuple[float, float] = (0.0, 0.0)

    @staticmethod
    def from_scores(
        scores: Array, is_positive: Array, weights: Array, weights_above: tuple[float, float] = (0.0, 0.0)
    ) -> "Curve":
        order = np.argsort(-scores)
        starts = find_run_starts(scores[order])
        positive, negative = (np.add.reduceat((weights * mask)[order], starts) for mask in (is_positive, ~is_positive))
        return Curve(scores[order][starts], positive, negative, weights_above)

    @property
    def true_positives(self) -> Array:
        return self.weights_above[0] + np.cumsum(self.positive_weights)

    @property
    def false_positives(self) -> Array:
        return self.weights_above[1] + np.cumsum(self.negative_weights)

    @property
    def precision(self) -> Array:
        return divide_or_default(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> Array:
        return divide_or_default(self.true_positives, self.true_positives[-1])

    def compute_areas(self) -> Array:
        """Return [average precision, ROC AUC], not yet divided by the class totals, so that segments can be summed."""
        roc_heights = self.true_positives - self.positive_weights / 2
        return np.array([self.positive_weights @ self.precision, self.negative_weights @ roc_heights])
