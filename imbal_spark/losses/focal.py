"""Focal loss, -alpha (1 - p)^gamma log p (Lin et al., 2017), computed from margins so that it is always finite.

For any number of classes, the loss is a function of the true class's logit: its margin minus the log-sum-exp of the
other margins.
"""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, apply_softmax


@dataclass(frozen=True)
class FocalLossTerms:
    """The loss of each row, and its derivatives with respect to the true class's logit."""

    loss: Array
    first_derivative: Array
    second_derivative: Array
    focal_weight: Array  # alpha (1 - p)^gamma
    p: Array  # the probability of the true class
    logit_gradient: Array  # [row, class]: 1 for the true class, and minus the softmax over the other classes

    @staticmethod
    def from_margins(margins: Array, y: Array, alpha: Array | float, gamma: Array | float) -> "FocalLossTerms":
        """`margins` is [row, class] and `y` has class indices. `alpha` and `gamma` are scalars or one value per row."""
        is_true_class = y[:, None] == np.arange(margins.shape[1])
        if margins.shape[1] == 2:
            logit_gradient = 2.0 * is_true_class - 1
            true_class_logit = (margins[:, 1] - margins[:, 0]) * logit_gradient[:, 1]
        else:
            other_class_margins = np.where(is_true_class, -np.inf, margins)
            true_class_logit = margins[is_true_class] - np.logaddexp.reduce(other_class_margins, axis=1)
            logit_gradient = is_true_class - apply_softmax(other_class_margins)
        softplus_remainder = np.log1p(np.exp(-np.abs(true_class_logit)))
        negative_log_p = np.maximum(-true_class_logit, 0) + softplus_remainder
        negative_log_q = np.maximum(true_class_logit, 0) + softplus_remainder  # q = 1 - p
        p, q, focal_weight = np.exp(-negative_log_p), np.exp(-negative_log_q), alpha * np.exp(-gamma * negative_log_q)
        first = -focal_weight * (gamma * p * negative_log_p + q)
        second = focal_weight * p * (gamma * negative_log_p * (gamma * p - q) + q * (2 * gamma + 1))
        return FocalLossTerms(focal_weight * negative_log_p, first, second, focal_weight, p, logit_gradient)

    @property
    def gradient(self) -> Array:
        """The derivative of the loss with respect to each margin, as [row, class]."""
        return self.first_derivative[:, None] * self.logit_gradient

    def compute_hessian_diagonal(self, positive: bool = False) -> Array:
        """Return the second derivative of the loss with respect to each margin, as [row, class].

        The exact value is negative for a row with a low `p`. `positive` selects the nonnegative approximation that
        boosting requires. They are equal at gamma=0.
        """
        first, second = self.first_derivative, self.second_derivative
        second = np.maximum(second, -first * self.p) if positive else second
        other_class_softmax = np.maximum(-self.logit_gradient, 0)
        return second[:, None] * self.logit_gradient**2 - first[:, None] * other_class_softmax * (
            1 - other_class_softmax
        )

    def compute_hessian_entry(self, i: int, j: int) -> Array:
        """Return each row's second derivative with respect to the margins of classes `i` and `j`."""
        gradient_i, gradient_j = self.logit_gradient[:, i], self.logit_gradient[:, j]
        softmax_term = self.first_derivative * np.maximum(-gradient_i, 0) * ((i == j) - np.maximum(-gradient_j, 0))
        return self.second_derivative * gradient_i * gradient_j - softmax_term


def add_reference_margin(margins: Array) -> Array:
    """Return `margins` as [row, class]. A single binary margin gets a column of zeros for class 0."""
    margins = margins.reshape(len(margins), -1)
    return np.hstack([np.zeros_like(margins), margins]) if margins.shape[1] == 1 else margins


def convert_to_margins(probabilities: Array) -> Array:
    return np.log(np.maximum(probabilities, 1e-15))
