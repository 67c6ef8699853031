"""The loss on which boosting stops early."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, apply_softmax

_TREE_FRACTIONS = (0.15, 0.4, 0.7)
_OWN_LOSS_WEIGHT = 0.02


def compute_log_losses(probabilities: Array, y: Array) -> Array:
    return -np.log(probabilities[np.arange(len(y)), y] + 1e-6)


@dataclass(frozen=True)
class ValidationRows:
    """Rows that a base learner is not trained on, weighted to the class ratio of its training rows."""

    x: Array
    y: Array
    weights: Array
    rival_probabilities: Array | None = None  # from another base learner of the bag

    def compute_stopping_metric(self, probabilities: Array) -> float:
        """Return the logarithm of the log loss of the best pool of the trees' `probabilities` and the rival's.

        Trees that add nothing to the rival therefore stop soon. Their own loss has a small share, so that they
        continue while it falls fast enough to overtake the rival.
        """
        pools = [probabilities]
        if self.rival_probabilities is not None:
            own, rival = (np.log(values + 1e-9) for values in (probabilities, self.rival_probabilities))
            pools += [self.rival_probabilities, *(apply_softmax(rival + f * (own - rival)) for f in _TREE_FRACTIONS)]
        losses = np.maximum([self.weights @ compute_log_losses(pool, self.y) for pool in pools], 1e-300)
        return float(np.log(losses.min()) + _OWN_LOSS_WEIGHT * np.log(losses[0]))
