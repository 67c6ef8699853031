"""Permutation importances: the increase in log loss on holdout rows when one input column is shuffled.

Unlike split gains and coefficients, they are about 0 for a column that a learner only overfits.
"""

from collections.abc import Callable

import numpy as np

from imbal_spark.arrays import Array, allocate_max_min_fair, divide_or_default, iter_slices, rank_in_run
from imbal_spark.classifiers.base_learners.early_stopping import compute_log_losses
from imbal_spark.classifiers.holdout import assign_folds
from imbal_spark.classifiers.training_data import TrainingBatch
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.scorer import Predictor

_MAX_PREDICTIONS, _MIN_ROWS, _MAX_ROWS = 120_000, 200, 8000  # over all bags
_BLOCK_CELLS, _BLOCK_ROWS = 2_000_000, 8192
_MAX_TRAINING_ROWS = 15_000


def compute_loss_increases(
    predictors: list[Predictor], encoder: Encoder, rows: TrainingBatch, bag_count: int = 1
) -> Array:
    """Return [predictor, input column] from a sample of the weighted `rows`, on which no predictor was trained."""
    names, sources = encoder.feature_names, np.array(encoder.source_names)
    if not rows.weights.any():
        return np.zeros((len(predictors), len(names)))
    sample = _sample_classes_evenly(rows, np.clip(_MAX_PREDICTIONS // len(names), _MIN_ROWS, _MAX_ROWS) / bag_count)
    # The replacement values must have the distribution of the table, and not that of the balanced sample.
    replacement_indices = np.random.default_rng(0).choice(
        len(rows.y), len(sample.y), p=rows.weights / rows.weights.sum()
    )
    shuffled, rows = rows.x[replacement_indices], sample
    masks, losses = np.array([sources == name for name in (None, *names)]), []
    for block in iter_slices(len(masks), min(_BLOCK_CELLS // rows.x.size, _BLOCK_ROWS // len(rows.y))):
        x = np.where(masks[block, None], shuffled, rows.x).reshape(-1, len(sources))
        y = np.resize(rows.y, len(x))
        row_losses = np.array([compute_log_losses(predictor.predict_proba(x), y) for predictor in predictors])
        losses.append(row_losses.reshape(len(predictors), -1, len(rows.y)) @ rows.weights)
    total_losses = np.hstack(losses)
    return divide_or_default(total_losses[:, 1:] - total_losses[:, :1], rows.weights.sum())


def estimate_importances(
    sample: TrainingBatch, encoder: Encoder, fit_predictor: Callable[[TrainingBatch], Predictor]
) -> Array | None:
    """Return the importances of a model without out-of-bag rows, from a small fit to two of three folds of `sample`."""
    rows = _sample_classes_evenly(sample[sample.is_real], _MAX_TRAINING_ROWS)
    is_held_out = assign_folds(rows) == 0
    if len(np.unique(rows.y[~is_held_out])) < 2:
        return None
    return compute_loss_increases([fit_predictor(rows[~is_held_out])], encoder, rows[is_held_out])[0]


def _sample_classes_evenly(rows: TrainingBatch, row_count: float) -> TrainingBatch:
    """Return about `row_count` of the randomly ordered `rows`, sorted by class and weighted to the same totals."""
    counts = np.bincount(rows.y)
    quotas, order = np.ceil(allocate_max_min_fair(counts, row_count)), np.argsort(rows.y, kind="stable")
    sample = rows[order[rank_in_run(rows.y[order]) < quotas[rows.y[order]]]]
    return sample.scale_class_weights(np.bincount(rows.y, rows.weights))
