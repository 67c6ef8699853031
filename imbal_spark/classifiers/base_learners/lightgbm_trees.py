"""Fits LightGBM under log loss or focal loss, and converts its trees to arrays."""

from typing import Any

import numpy as np

from imbal_spark.arrays import Array, clip_to_float32
from imbal_spark.classifiers.base_learners.early_stopping import ValidationRows
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.predictors.boosted_trees import BoostedTreesPredictor
from imbal_spark.inference.predictors.tree_traversal import round_down_to_float32
from imbal_spark.losses.class_weights import cap_extreme_weights
from imbal_spark.losses.focal import FocalLossTerms, add_reference_margin
from imbal_spark.losses.linear_objective import LinearObjective
from imbal_spark.runtime.tasks import get_task_cpus

# Boosting stops after this many iterations that together reduce the validation loss by less than this fraction.
_STOPPING_ITERATIONS, _MIN_IMPROVEMENT = 15, 0.001


def fit_boosted_trees(
    x: Array,
    y: Array,
    weights: Array,
    class_count: int,
    categorical_count: int,
    gamma: Array | None,
    params: dict[str, Any],
    margin_offsets: Array | None = None,
    validation: ValidationRows | None = None,
) -> BoostedTreesPredictor:
    """The last `categorical_count` columns of `x` are categorical. `gamma`, by class, selects focal loss.

    `margin_offsets`, as [row, class], are added in training only. With log loss, `validation` can stop boosting.
    """
    import lightgbm

    weights = cap_extreme_weights(weights)  # LightGBM estimates the size of a leaf from its share of the weight
    offsets = np.zeros((len(y), class_count)) if margin_offsets is None else margin_offsets
    class_weights = np.bincount(y, weights / np.exp(offsets[np.arange(len(y)), y]), class_count)
    initial_margins = _compute_initial_margins(np.maximum(class_weights, 1e-12), gamma)
    sample, columns, numeric_count = np.sort(x[:255], axis=0), np.arange(x.shape[1]), x.shape[1] - categorical_count
    medians = np.nan_to_num(sample[(~np.isnan(sample)).sum(axis=0) // 2, columns])
    feature_offsets = medians * (columns < numeric_count)

    def compute_focal_derivatives(margins: Array, _: Any) -> tuple[Array, Array]:
        # LightGBM does not apply row weights to a custom objective, so they are applied here and not in the Dataset.
        assert gamma is not None
        terms = FocalLossTerms.from_margins(add_reference_margin(margins), y, weights, gamma[y])
        gradient, hessian = terms.gradient, terms.compute_hessian_diagonal(positive=True) + 1e-12
        return (gradient[:, 1], hessian[:, 1]) if class_count == 2 else (gradient, hessian)

    def evaluate_validation(predictions: Array, _: Any) -> tuple[str, float, bool]:
        assert validation is not None
        probabilities = predictions if predictions.ndim == 2 else np.column_stack([1 - predictions, predictions])
        return "log_of_loss", validation.compute_stopping_metric(probabilities), False

    training_params = {
        "objective": compute_focal_derivatives if gamma is not None else "binary" if class_count == 2 else "multiclass",
        "num_class": len(initial_margins),
        "num_threads": get_task_cpus(),
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
        "metric": "none",
        **params,
    }
    if categorical_count:  # with fewer bins than levels, LightGBM would treat the rarer levels as null
        max_bins = [training_params.get("max_bin", 255)] * numeric_count + [MAX_LEVELS + 2] * categorical_count
        training_params["max_bin_by_feature"] = max_bins
    dataset = lightgbm.Dataset(
        clip_to_float32(x - feature_offsets),
        y,
        weight=weights if gamma is None and np.ptp(weights) else None,
        init_score=(initial_margins + (offsets[:, 1:] - offsets[:, :1] if class_count == 2 else offsets)).squeeze(),
        categorical_feature=list(range(numeric_count, x.shape[1])),
    )
    stopping_options: dict[str, Any] = {}
    if validation:
        initial_scores = np.tile(initial_margins, (len(validation.y), 1)).squeeze()
        features = clip_to_float32(validation.x - feature_offsets)
        stopping_options = {
            "valid_sets": [dataset.create_valid(features, validation.y, init_score=initial_scores)],
            "feval": evaluate_validation,
            "callbacks": [lightgbm.early_stopping(_STOPPING_ITERATIONS, verbose=False, min_delta=_MIN_IMPROVEMENT)],
        }
    booster = lightgbm.train(training_params, dataset, keep_training_booster=True, **stopping_options)
    booster.best_iteration = 0  # keep all trees: the average of several bags overfits later than one bag
    tree_arrays = _parse_trees(booster.model_to_string(), x.shape[1])
    predictor = BoostedTreesPredictor(
        feature_offsets, initial_margins, feature_importances=booster.feature_importance("gain"), **tree_arrays
    )
    reference_margins = booster.predict(clip_to_float32(x[:64] - feature_offsets), raw_score=True, num_threads=1)
    if not np.allclose(predictor.compute_margins(x[:64]).ravel(), np.ravel(reference_margins)):
        raise ImbalSparkError(
            f"Only sums of trees with constant leaves are supported. Check estimator_params: {params}."
        )
    return predictor


def _compute_initial_margins(class_weights: Array, gamma: Array | None) -> Array:
    """Return the constant margins that minimize the loss, for the total weight of each class."""
    class_count = len(class_weights)
    log_prior = np.log(
        class_weights[1:] / class_weights[0] if class_count == 2 else class_weights / class_weights.max()
    )
    if gamma is None:
        return log_prior
    # The optimum of focal loss is nearer to even odds, and boosting steps that start from the prior overshoot it.
    objective, initial = LinearObjective(np.ones(class_count), gamma, np.zeros(1)), log_prior[None] / (1 + gamma.mean())
    return objective.fit_coefficients(np.empty((class_count, 0)), np.arange(class_count), class_weights, initial)[0]


def _parse_trees(model_text: str, feature_count: int) -> dict[str, Array]:
    """Return the node arrays and the leaf arrays of `BoostedTreesPredictor`, from LightGBM's text format.

    A tree that is smaller than the largest is padded with nodes whose children are leaf 0.
    """
    sections = model_text.partition("end of trees")[0].split("\nTree=")[1:]
    trees = [dict(line.split("=") for line in section.strip().splitlines()[1:]) for section in sections]
    node_count = max(2, *(int(tree["num_leaves"]) for tree in trees)) - 1
    split_features = np.zeros((node_count, len(trees)), np.int32)
    set_indices, thresholds = np.full_like(split_features, -1), np.zeros(split_features.shape, np.float32)
    children = np.full((node_count, 2, len(trees)), node_count, np.int32)
    leaf_values = np.zeros((len(trees), node_count + 1))
    leaf_counts = np.zeros(leaf_values.shape, np.int32)
    category_sets: list[Array] = []
    for index, tree in enumerate(trees):
        keys = "split_feature", "threshold", "decision_type", "left_child", "right_child", "leaf_value"
        feature, threshold, flags, left, right, leaf_value = (np.array(tree[key].split(), float) for key in keys)
        split_count, flags, child_pairs = len(threshold), flags.astype(int), np.column_stack([left, right])
        # Bit 0 marks a categorical split, bit 1 sends nulls left, and without bit 3 a null is treated as zero.
        nulls_go_left = np.where(flags & 8, flags & 2, threshold >= 0).astype(bool) & (flags & 1 == 0)
        split_features[:split_count, index] = feature + feature_count * nulls_go_left
        thresholds[:split_count, index] = round_down_to_float32(threshold)
        children[:split_count, :, index] = np.where(child_pairs < 0, node_count - 1 - child_pairs, child_pairs)
        leaf_values[index, : split_count + 1] = leaf_value
        leaf_counts[index, : split_count + 1] = list(map(int, tree.get("leaf_count", "").split())) or 1
        bitsets, bounds = (
            np.array(tree.get(key, "").split(), np.uint32) for key in ("cat_threshold", "cat_boundaries")
        )
        for node in np.flatnonzero(flags & 1):
            set_indices[node, index], bitset_index = len(category_sets), int(threshold[node])
            bitset = bitsets[bounds[bitset_index] : bounds[bitset_index + 1]].view(np.uint8)
            category_sets.append(np.unpackbits(bitset, count=MAX_LEVELS + 1, bitorder="little"))
    return {
        "split_features": split_features,
        "thresholds": thresholds,
        "category_set_indices": set_indices,
        "category_sets": np.array(category_sets, bool),
        "children": children,
        "leaf_values": leaf_values,
        "leaf_counts": leaf_counts,
    }
