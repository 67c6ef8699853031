"""Combines the base learners of all bags by soft or hard voting."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, apply_softmax
from imbal_spark.inference.scorer import Predictor

PROBABILITY_SMOOTHING = 3e-3  # added before the logarithm, so that one learner's probability of 0 excludes no class


def predict_base_learners(base_learners: Sequence[Predictor], x: Array) -> Array:
    """Return the probabilities of one bag's `base_learners`, as [row, class, learner]."""
    return np.stack([learner.predict_proba(x) for learner in base_learners], axis=2)


@dataclass(frozen=True)
class VotingPredictor:
    """Soft voting averages each learner type's probabilities over the bags, and then pools the types log-linearly.

    Hard voting pools the learners within each bag, and returns the fraction of bags that predict each class.
    """

    bags: list[list[Predictor]]  # [bag][learner type]
    learner_weights: Array  # by learner type
    is_hard: bool
    class_order_by_rarity: list[int]  # a tie within a bag resolves to the rarer class

    def predict_proba(self, x: Array) -> Array:
        votes = (self.compute_bag_vote(predict_base_learners(base_learners, x)) for base_learners in self.bags)
        return self.finalize_scores(sum(votes) / len(self.bags))  # type: ignore[arg-type]

    def compute_bag_vote(self, probabilities: Array) -> Array:
        """Return one bag's [row, class, learner] `probabilities`, or its one-hot prediction if `is_hard`."""
        if not self.is_hard:
            return probabilities
        order = self.class_order_by_rarity
        predicted_classes = np.array(order)[self._pool_learners(probabilities)[:, order].argmax(axis=1)]
        return (predicted_classes[:, None] == np.arange(probabilities.shape[1])).astype(float)

    def finalize_scores(self, mean_vote: Array) -> Array:
        """Return the [row, class] scores for the mean of `compute_bag_vote` over bags."""
        return mean_vote if self.is_hard else self._pool_learners(mean_vote)

    def _pool_learners(self, probabilities: Array) -> Array:
        if len(self.learner_weights) == 1:
            return probabilities[:, :, 0]
        return apply_softmax(np.log(probabilities + PROBABILITY_SMOOTHING) @ self.learner_weights)

    def compute_importances(self) -> Array:
        by_type = np.array([[learner.compute_importances() for learner in bag] for bag in self.bags]).sum(axis=0)
        return self.learner_weights @ (by_type / np.maximum(by_type.sum(axis=1, keepdims=True), 1e-300))
