"""Fits the weight of each learner type in the vote."""

from typing import Any

import numpy as np

from imbal_spark.arrays import Array, apply_softmax
from imbal_spark.classifiers.base_learners.early_stopping import compute_log_losses
from imbal_spark.inference.calibrator import fit_log_linear_pool
from imbal_spark.inference.predictors.voting import PROBABILITY_SMOOTHING

_MIN_LEARNER_WEIGHT = 0.03  # a learner type with a smaller fraction of the total is dropped
_MIN_LOSS_REDUCTION = 0.004  # in large bags, so is one that reduces the loss by a smaller fraction; it slows scoring
_PRIOR_WEIGHTS = {"lightgbm": 0.4, "extra_trees": 0.5, "linear": 0.1, "neural_network": 0.1}


def fit_learner_weights(
    learner_types: list[Any], oob_probabilities: Array, y: Array, weights: Array, has_large_bags: bool
) -> Array:
    """Return weights that sum to 1, from [row, class, learner] probabilities. Few rows leave them near the prior."""
    if len(learner_types) == 1:
        return np.ones(1)
    prior_weights = np.array([_PRIOR_WEIGHTS[name] for name in learner_types])
    prior_weights /= prior_weights.sum()
    if len(np.unique(y)) < 2:
        return prior_weights
    features = np.log(oob_probabilities + PROBABILITY_SMOOTHING)

    def fit_pool(is_used: Array) -> tuple[Array, float]:
        slopes, used_features = np.zeros(len(is_used)), features[:, :, is_used]
        slopes[is_used], bias = fit_log_linear_pool(used_features, y, weights, prior_weights[is_used], 5, 0)
        probabilities = apply_softmax(used_features @ slopes[is_used] + bias)
        return slopes + 1e-9 * is_used, float(weights @ compute_log_losses(probabilities, y))

    slopes, loss = fit_pool(prior_weights > 0)
    if has_large_bags:
        fewer_slopes, higher_loss = fit_pool(np.arange(len(slopes)) != slopes.argmin())
        slopes = fewer_slopes if higher_loss < (1 + _MIN_LOSS_REDUCTION) * loss else slopes
    slopes[slopes < _MIN_LEARNER_WEIGHT * slopes.sum()] = 0
    return slopes / slopes.sum()
