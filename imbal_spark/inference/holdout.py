"""The holdout predictions on which a model is calibrated, tuned and evaluated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from imbal_spark.arrays import Array, allocate_max_min_fair, divide_or_default, find_run_starts, rank_in_run

_MAX_STORED_ROWS, _MAX_STORED_SCORES = 20_000, 500_000
_REWEIGHTING_ITERATIONS = 4
# These limits keep one outlier from receiving the weight of all removed rows.
_MIN_PROBABILITY, _MAX_EXPONENT = 0.3, 20


@dataclass(frozen=True)
class HoldoutPredictions:
    """Real rows, with the raw scores of models that were not trained on them."""

    raw_scores: Array  # [row, class]
    y: Array  # class indices
    weights: Array  # with which the rows represent the whole table
    costs: Array  # [row, (false positive, false negative)]; NaN unless they are in columns

    def compress_rows(self) -> "HoldoutPredictions":
        """Return a holdout that is small enough to store. It merges rows of one class that have adjacent scores.

        The rows that are hardest to classify decide a threshold, so the merged runs grow geometrically from those.
        """
        max_rows = min(_MAX_STORED_ROWS, _MAX_STORED_SCORES // self.raw_scores.shape[1])
        if len(self.y) <= max_rows:
            return self
        counts = np.maximum(np.bincount(self.y), 1)
        quotas = scales = np.ceil(allocate_max_min_fair(counts, max_rows))
        for _ in range(20):
            scales = quotas / np.log1p(counts / scales)
        order = np.lexsort((self.raw_scores[np.arange(len(self.y)), self.y], self.y))
        y, ranks = self.y[order], rank_in_run(self.y[order])
        run_indices = np.where((counts > quotas)[y], scales[y] * np.log1p(ranks / scales[y]), ranks).astype(np.int64)
        starts = find_run_starts(y.astype(np.int64) * len(y) + run_indices)
        kept = order[starts + np.diff(starts, append=len(y)) // 2]
        weights = np.add.reduceat(self.weights[order], starts)
        return HoldoutPredictions(self.raw_scores[kept], self.y[kept], weights, self.costs[kept])

    def iter_warnings(self, classes: list[Any]) -> Iterator[str]:
        """Yield a warning for each class with no rows, or with a low effective sample size."""
        row_counts, sums, squares = (np.bincount(self.y, self.weights**power, len(classes)) for power in range(3))
        for label, row_count, effective_size in zip(classes, row_counts, divide_or_default(sums**2, squares)):
            if not row_count and len(self.y):
                yield f"Class {label!r} has no holdout rows, so it has no metrics and may rarely be predicted."
            elif effective_size < min(10, row_count / 4):
                yield (
                    f"The weights of class {label!r} are so uneven that its {row_count:,.0f} holdout rows have an "
                    f"effective sample size of {effective_size:.1f}, which makes calibration and metrics unreliable. "
                    "Consider capping the weights."
                )

    def estimate_mean_score_error(self, scores: Array) -> float:
        """Return the standard error of the weighted mean of `scores`, relative to that mean, for fixed class totals."""
        class_means = divide_or_default(np.bincount(self.y, self.weights * scores), np.bincount(self.y, self.weights))
        standard_error = float(np.linalg.norm(self.weights * (scores - class_means[self.y])))
        return standard_error / max(float(self.weights @ scores), 1e-300)

    def reweight_for_cleaning(
        self, retained_fractions: Array, predict_proba: Callable[["HoldoutPredictions"], Array]
    ) -> "HoldoutPredictions":
        """Apply inverse-propensity weights for the rows that a cleaning sampler removed.

        A row's retention probability is modeled as P(true class) ** exponent, where the exponent is about 0.5 for Tomek
        links and k for ENN. Each class's exponent is solved so that the implied retention rate equals
        `retained_fractions[class]`. The total weight of each class is unchanged. `predict_proba` recalibrates on the
        reweighted rows in each iteration.
        """
        reweighted = replace(self, weights=self.weights.copy())
        cleaned_classes = np.intersect1d(np.flatnonzero(retained_fractions < 1), self.y)
        for _ in range(_REWEIGHTING_ITERATIONS if len(cleaned_classes) else 0):
            probabilities = predict_proba(reweighted)
            for k in cleaned_classes:
                reweighted.weights[self.y == k] = _compute_inverse_propensity_weights(
                    self.weights[self.y == k], probabilities[self.y == k, k], retained_fractions[k]
                )
        return reweighted


def _compute_inverse_propensity_weights(weights: Array, true_class_p: Array, retained_fraction: float) -> Array:
    """Return `weights` / `true_class_p` ** exponent, with the same total, for the exponent of `retained_fraction`."""
    from scipy.optimize import brentq

    def compute_residual(exponent: float) -> float:
        return float(np.average(true_class_p**-exponent, weights=weights) * retained_fraction - 1)

    true_class_p = np.maximum(true_class_p, _MIN_PROBABILITY)
    exponent = brentq(compute_residual, 0, _MAX_EXPONENT) if compute_residual(_MAX_EXPONENT) > 0 else _MAX_EXPONENT
    adjusted_weights = weights * true_class_p**-exponent
    return adjusted_weights * weights.sum() / adjusted_weights.sum()
