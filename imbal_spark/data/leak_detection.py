"""Measures how well each feature alone predicts the rarest class, from rows that are in memory already."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.inference.distributions import TrainingSummary

LEAK_THRESHOLD = 0.7  # of the average precision, rescaled so that the prior is 0
_MIN_POSITIVES, _MAX_POSITIVES, _MAX_NEGATIVES, _MAX_CELLS = 20, 2000, 20_000, 600_000
_BIN_COUNT = 8
_PSEUDO_COUNT = 0.25  # of negative rows: a sample with none in a bin does not show that the table has none


@dataclass(frozen=True)
class FeatureStatistics:
    """By column name."""

    leak_scores: dict[str, float]
    null_fractions: dict[str, float]
    summary: TrainingSummary | None = None


def summarize_features(
    x: Array, y: Array, class_sizes: Array, names: list[str], category_count: int
) -> FeatureStatistics:
    """`x` has rows in random order, sampled by class. `names` has the source of its columns, with categories last."""
    is_positive = y == np.where(class_sizes > 0, class_sizes, np.inf).argmin()
    positives = np.flatnonzero(is_positive)[:_MAX_POSITIVES]
    negatives = np.flatnonzero(~is_positive)[: int(np.clip(_MAX_CELLS // len(names), 2000, _MAX_NEGATIVES))]
    rows = np.concatenate([positives, negatives])
    class_weights = divide_or_default(class_sizes, np.bincount(y[rows], minlength=len(class_sizes)))
    weights, statistics = class_weights[y[rows]], FeatureStatistics({}, {})
    for index, name in enumerate(names if len(rows) else ()):
        values = x[rows, index]
        null_fraction = float(np.average(np.isnan(values), weights=weights))
        statistics.null_fractions[name] = min(null_fraction, statistics.null_fractions.get(name, 1))
        if min(len(positives), len(negatives)) >= _MIN_POSITIVES:
            score = _score_feature(values, len(positives), weights, index >= len(names) - category_count)
            statistics.leak_scores[name] = max(score, statistics.leak_scores.get(name, 0))
    return statistics


def _score_feature(values: Array, positive_count: int, weights: Array, is_category: bool) -> float:
    """Rank the bins of `values` on the even rows, and score that ranking on the odd rows. Positives come first."""
    edges = np.sort(values[:positive_count:2])
    edges = edges[~np.isnan(edges)]
    if not is_category and len(edges):
        edges = edges[np.linspace(0, len(edges) - 1, _BIN_COUNT).astype(int)]
    edges = np.append(np.unique(edges), np.inf)
    # Each edge is a bin of its own, between the bins of the open intervals. The last bin is for nulls.
    indices = np.searchsorted(edges, values)
    is_edge = edges[np.minimum(indices, len(edges) - 1)] == values
    bins = 2 * np.where(is_edge | np.isnan(values) | (not is_category), indices, 0) + is_edge
    row_indices, bin_count = np.arange(len(values)), 2 * len(edges) + 1
    cells = (2 * (row_indices % 2) + (row_indices < positive_count)) * bin_count + bins
    ranking, scoring = np.bincount(cells, weights, 4 * bin_count).reshape(2, 2, bin_count)
    pseudo_weight = _PSEUDO_COUNT * weights[positive_count:].mean()
    negatives, positives = scoring[:, np.argsort(-ranking[1] / (ranking[0] + pseudo_weight), kind="stable")]
    precisions = np.cumsum(positives) / (np.cumsum(positives + negatives) + pseudo_weight)
    prior = positives.sum() / scoring.sum()
    return float((precisions @ positives / positives.sum() - prior) / (1 - prior))
