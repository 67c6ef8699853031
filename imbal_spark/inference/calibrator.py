"""Maps raw scores, such as vote fractions or the output of a model trained on rebalanced rows, to probabilities."""

from dataclasses import dataclass, replace

import numpy as np

from imbal_spark.arrays import Array, apply_softmax

_MINORITY_ROWS_PER_SEGMENT = 60  # for each linear segment of the binary calibration map
_MIN_SLOPE = 0.02


def fit_log_linear_pool(
    features: Array, y: Array, weights: Array, prior_slopes: Array, prior_strength: float, min_slope: float
) -> tuple[Array, Array]:
    """Return the slopes and the class biases that minimize the log loss of softmax(`features` @ slopes + bias).

    `features` is [row, class, feature]. The slopes are at least `min_slope`, and have an L2 penalty toward
    `prior_slopes` with the weight of `prior_strength` rows.
    """
    from scipy.optimize import minimize

    class_count, slope_count = features.shape[1], len(prior_slopes)
    class_weights, row_counts = np.bincount(y, weights, class_count), np.bincount(y, minlength=class_count)
    # Rescale so that the lowest mean row weight of any class is 1.
    weights = weights * (row_counts / np.maximum(class_weights, 1e-300))[row_counts > 0].max()
    scale = weights.sum() - np.bincount(y, weights).max() + 1
    # Centering decorrelates the slopes from the biases, which halves the iterations.
    center = np.average(features, axis=0, weights=1 / row_counts[y])
    centered, true_class_cells = (features - center).reshape(-1, slope_count), (np.arange(len(y)), y)

    def evaluate_objective(theta: Array) -> tuple[float, Array]:
        p = apply_softmax((centered @ theta[:slope_count]).reshape(-1, class_count) + theta[slope_count:])
        loss, deviation = -weights @ np.log(p[true_class_cells] + 1e-300), theta[:slope_count] - prior_slopes
        p[true_class_cells] -= 1
        p *= weights[:, None]
        gradient = np.concatenate([p.ravel() @ centered + prior_strength * deviation, np.einsum("ij->j", p)])
        return (loss + prior_strength * deviation @ deviation / 2) / scale, gradient / scale

    initial = np.concatenate([prior_slopes, np.log(np.maximum(class_weights / class_weights.sum(), 1e-12))])
    bounds = [(min_slope, None)] * slope_count + [(None, None)] * class_count
    theta = minimize(
        evaluate_objective, initial, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 200}
    ).x
    return theta[:slope_count], theta[slope_count:] - center @ theta[:slope_count]


@dataclass(frozen=True)
class Calibrator:
    """For two classes, a strictly increasing, piecewise linear map of the log odds.

    For more classes, one slope for the log scores and a bias for each class.
    """

    smoothing: float  # added to each raw score, so that a score of 0 does not give a probability of 0
    knots: Array
    slopes: Array
    bias: Array

    @staticmethod
    def fit(raw_scores: Array, y: Array, weights: Array, smoothing: float, log_prior_ratio: Array) -> "Calibrator":
        """`raw_scores` is [row, class]. `log_prior_ratio` is log(population prior / training prior) by class.

        If `y` has fewer than two classes, the calibrator only corrects the prior.
        """
        row_counts = np.bincount(y, minlength=raw_scores.shape[1])
        initial = Calibrator(smoothing, np.empty(0), np.ones(1), log_prior_ratio)
        if (row_counts > 0).sum() < 2:
            return initial
        if len(row_counts) == 2:
            segment_count = int(np.clip(row_counts.min() // _MINORITY_ROWS_PER_SEGMENT, 1, 5))
            log_odds = initial.build_features(raw_scores[y == row_counts.argmin()])[:, 1, 0]
            initial = replace(
                initial, knots=np.unique(np.quantile(log_odds, np.arange(1, segment_count) / segment_count))
            )
        features = initial.build_features(raw_scores)
        slopes, bias = fit_log_linear_pool(features, y, weights, np.ones(len(initial.knots) + 1), 4, _MIN_SLOPE)
        # A class without holdout rows gets the bias that its sampling rate implies.
        prior_bias = slopes.mean() * log_prior_ratio
        mean_residual = np.average(bias - prior_bias, weights=row_counts)
        return Calibrator(smoothing, initial.knots, slopes, np.where(row_counts > 0, bias, mean_residual + prior_bias))

    def calibrate_scores(self, raw_scores: Array) -> Array:
        """Return the probabilities for `raw_scores`. Both are [row, class]."""
        return apply_softmax(self.build_features(raw_scores) @ self.slopes + self.bias)

    def build_features(self, raw_scores: Array) -> Array:
        """Return [row, class, segment]: the log scores, or with two classes the log odds clipped to each segment."""
        log_scores = np.log(raw_scores + self.smoothing)
        if raw_scores.shape[1] > 2:
            return log_scores[:, :, None]
        features = np.zeros((len(raw_scores), 2, len(self.knots) + 1))
        log_odds = log_scores[:, 1:] - log_scores[:, :1]
        features[:, 1] = np.clip(log_odds, np.append(-np.inf, self.knots), np.append(self.knots, np.inf))
        return features
