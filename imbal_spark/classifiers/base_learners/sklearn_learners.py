"""Fits scikit-learn base learners: extra trees, which are converted to arrays, and a user's own classifier."""

from typing import Any

import numpy as np

from imbal_spark.arrays import Array, clip_to_float32
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.predictors.extra_trees import ExtraTreesPredictor
from imbal_spark.inference.predictors.sklearn_estimator import SklearnPredictor
from imbal_spark.runtime.tasks import get_task_cpus


def fit_extra_trees(
    transformer: DesignMatrixTransformer, x: Array, y: Array, weights: Array, class_count: int, params: dict[str, Any]
) -> ExtraTreesPredictor:
    from sklearn.ensemble import ExtraTreesClassifier

    forest = ExtraTreesClassifier(**{"n_jobs": get_task_cpus(), **params})
    forest.fit(np.asfortranarray(clip_to_float32(transformer.transform_matrix(x))), y, weights)
    trees = [estimator.tree_ for estimator in forest.estimators_]
    left, right, features, thresholds, values, node_weights = (
        np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("children_left", "children_right", "feature", "threshold", "value", "weighted_n_node_samples")
    )
    probabilities = np.zeros(((left < 0).sum(), class_count), np.float32)
    probabilities[:, forest.classes_] = values[left < 0, 0] / np.maximum(values[left < 0].sum(axis=2), 1e-300)
    counts, children = np.array([tree.node_count for tree in trees]), np.column_stack([left, right]).astype(np.int32)
    features, importances = features.astype(np.int16), transformer.sum_by_source(forest.feature_importances_)
    leaf_weights = node_weights[left < 0].astype(np.float32)
    return ExtraTreesPredictor(
        transformer, counts, children, features, thresholds, probabilities, importances, leaf_weights
    )


def fit_sklearn_estimator(
    transformer: DesignMatrixTransformer,
    x: Array,
    y: Array,
    weights: Array,
    class_count: int,
    template: Any,
    params: dict[str, Any],
    seed: int,
) -> SklearnPredictor:
    """Fit a clone of `template` with `params`. If it takes no `sample_weight`, rows are resampled by `weights`."""
    from sklearn.base import clone
    from sklearn.utils.validation import has_fit_parameter

    estimator, overrides = clone(template).set_params(**params), {"random_state": seed, "n_jobs": get_task_cpus()}
    suffixes = {name: name.rpartition("__")[2] for name in estimator.get_params()}
    estimator.set_params(**{name: overrides[suffix] for name, suffix in suffixes.items() if suffix in overrides})
    if not np.ptp(weights):
        estimator.fit(transformer.transform_matrix(x), y)
    elif has_fit_parameter(estimator, "sample_weight"):
        estimator.fit(transformer.transform_matrix(x), y, sample_weight=weights)
    else:
        indices = np.random.default_rng(seed).choice(len(y), len(y), p=weights / weights.sum())
        indices = np.append(indices, np.unique(y, return_index=True)[1])  # at least one row of each class
        estimator.fit(transformer.transform_matrix(x[indices]), y[indices])
    return SklearnPredictor(transformer, estimator, class_count)
