"""Scores one row with all bags at once, because for one row the cost is the number of NumPy calls.

The learners of one type are stacked: they take a matrix with a copy of the row for each bag.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from imbal_spark.arrays import Array, apply_softmax, clip_to_float32
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.predictors.boosted_trees import BoostedTreesPredictor
from imbal_spark.inference.predictors.calibrated import CalibratedPredictor
from imbal_spark.inference.predictors.extra_trees import ExtraTreesPredictor
from imbal_spark.inference.predictors.linear import LinearPredictor
from imbal_spark.inference.predictors.neural_network import NeuralNetworkPredictor, compute_activations
from imbal_spark.inference.predictors.target_encoding import TargetEncodedPredictor, TargetEncoder, fill_null_codes
from imbal_spark.inference.predictors.tree_traversal import NodeTable
from imbal_spark.inference.predictors.voting import VotingPredictor
from imbal_spark.inference.scorer import Predictor
from imbal_spark.losses.focal import add_reference_margin

PredictRows = Callable[[Array], Array]
_ABOVE_ANY_THRESHOLD = np.float32(3e38)


def create_row_predictor(predictor: Predictor) -> PredictRows:
    """Return the equivalent of `predictor.predict_proba` for a matrix of one row."""
    if isinstance(predictor, CalibratedPredictor):
        predict_row = create_row_predictor(predictor.predictor)
        return lambda x: predictor.convert_scores(predict_row(x))
    if not isinstance(predictor, VotingPredictor):
        return _stack_learners([predictor])
    bags, encode_targets = predictor.bags, None
    if isinstance(bags[0][0], TargetEncodedPredictor):  # the learners of a bag share one encoder
        encoded_bags = cast(list[list[TargetEncodedPredictor]], bags)
        encode_targets = _stack_target_encoders([bag[0].target_encoder for bag in encoded_bags])
        bags = [[learner.predictor for learner in bag] for bag in encoded_bags]
    stacks = [_stack_learners(learners) for learners in zip(*bags)]

    def predict_vote(x: Array) -> Array:
        x = x.repeat(len(bags), axis=0)
        x = encode_targets(x) if encode_targets else x
        votes = predictor.compute_bag_vote(np.stack([predict_bags(x) for predict_bags in stacks], axis=2))
        return predictor.finalize_scores(votes.sum(axis=0, keepdims=True) / len(x))

    return predict_vote


def _stack_learners(learners: Sequence[Any]) -> PredictRows:
    """Return a function from [learner, feature] to [learner, class]. `learners` have one type."""
    match learners[0]:
        case BoostedTreesPredictor():
            return _stack_boosted_trees(learners)
        case ExtraTreesPredictor():
            return _stack_forests(learners)
        case LinearPredictor() | NeuralNetworkPredictor():
            return _stack_networks(learners)
    return lambda x: np.concatenate([learner.predict_proba(row[None]) for learner, row in zip(learners, x)])


def _stack_target_encoders(encoders: list[TargetEncoder]) -> Callable[[Array], Array]:
    tables = [np.stack(tables, axis=1) for tables in zip(*(encoder.encoding_tables for encoder in encoders))]
    columns = list(zip(encoders[0].column_indices, tables))
    return lambda x: encoders[0].stack_columns(
        [table[fill_null_codes(x[0, j], len(table) - 1)] for j, table in columns], x
    )


def _stack_transformers(transformers: list[DesignMatrixTransformer]) -> tuple[DesignMatrixTransformer, list[Array]]:
    """Return one transformer with the null indicators of all, and the indices of each one's columns in its output."""
    numeric_count, one_hot_widths = len(transformers[0].mean), transformers[0].one_hot_widths
    nullable = np.unique(np.concatenate([one.nullable_indices for one in transformers]))
    one_hot = numeric_count + len(nullable) + np.arange(sum(one_hot_widths))
    indices = [
        np.concatenate([np.arange(numeric_count), numeric_count + nullable.searchsorted(one.nullable_indices), one_hot])
        for one in transformers
    ]
    stacked = DesignMatrixTransformer(
        np.stack([one.mean for one in transformers]),
        np.stack([one.standard_deviation for one in transformers]),
        nullable,
        one_hot_widths,
        np.stack([np.full(numeric_count, np.inf) if one.z_limits is None else one.z_limits for one in transformers]),
    )
    return stacked, indices


def _stack_networks(learners: Sequence[LinearPredictor | NeuralNetworkPredictor]) -> PredictRows:
    transformer, column_indices = _stack_transformers([learner.transformer for learner in learners])
    biases = [np.stack(layer)[:, None] for layer in zip(*(learner.layer_biases for learner in learners))]
    weights = [np.zeros((len(learners), len(transformer.source_indices), biases[0].shape[2]))]
    for first_weights, indices, learner in zip(weights[0], column_indices, learners):
        first_weights[indices] = learner.layer_weights[0]
    weights += [np.stack(layer) for layer in zip(*(learner.layer_weights[1:] for learner in learners))]
    build_inputs = replace(learners[0], transformer=transformer).build_inputs

    def predict_bags(x: Array) -> Array:
        return apply_softmax(
            add_reference_margin(compute_activations(build_inputs(x)[:, None], weights, biases)[-1][:, 0])
        )

    return predict_bags


def _stack_forests(forests: Sequence[ExtraTreesPredictor]) -> PredictRows:
    transformer, column_indices = _stack_transformers([forest.transformer for forest in forests])
    width, tree_counts = len(transformer.source_indices), np.array([len(forest.node_counts) for forest in forests])
    node_counts, children, thresholds, probabilities = (
        np.concatenate([getattr(forest, name) for forest in forests])
        for name in ("node_counts", "children", "thresholds", "class_probabilities")
    )
    cells = [
        index * width + indices[np.maximum(forest.split_features, 0)]
        for index, (forest, indices) in enumerate(zip(forests, column_indices))
    ]
    table = NodeTable.from_trees(node_counts, children, np.concatenate(cells), thresholds, width * len(forests))
    first_trees = np.cumsum(tree_counts) - tree_counts

    def predict_bags(x: Array) -> Array:
        leaves = table.find_row_leaves(clip_to_float32(transformer.transform_matrix(x)).ravel())
        return np.add.reduceat(probabilities[leaves], first_trees, dtype=float) / tree_counts[:, None]

    return predict_bags


def _stack_boosted_trees(boosters: Sequence[BoostedTreesPredictor]) -> PredictRows:
    """The trees read each feature twice, with nulls on either side, and then the result of each categorical split."""
    offsets = np.stack([booster.feature_offsets for booster in boosters])
    initial_margins = np.stack([booster.initial_margins for booster in boosters])
    feature_count, margin_count = offsets.shape[1], initial_margins.shape[1]
    parts: list[tuple[Array, ...]] = []
    for index, booster in enumerate(boosters):
        children, tree_count = booster.list_children(), len(booster.leaf_values)
        # The root of a tree without splits is a padding node, which has the value of leaf 0.
        values = np.hstack([booster.leaf_values[:, :1].repeat(len(booster.thresholds), axis=1), booster.leaf_values])
        set_indices = booster.list_node_values(booster.category_set_indices + 1).ravel() - 1
        parts.append(
            (
                np.full(tree_count, children.shape[1]),
                children.reshape(-1, 2),
                booster.list_node_values(booster.split_features).ravel() + 2 * feature_count * index,
                booster.list_node_values(booster.thresholds).ravel(),
                set_indices >= 0,
                booster.category_sets.reshape(-1, MAX_LEVELS + 1)[set_indices[set_indices >= 0]],
                values[children[:, :, 0] < 0],
                index * margin_count + np.arange(tree_count) % margin_count,
            )
        )
    node_counts, children, cells, thresholds, is_categorical, sets, values, margins = map(np.concatenate, zip(*parts))
    splits, cell_count, goes_right = np.flatnonzero(is_categorical), 2 * offsets.size, {}
    split_features = cells[splits] % feature_count
    for feature in np.unique(split_features):
        goes_right[feature] = np.ascontiguousarray(~sets[is_selected := split_features == feature].T)
        cells[splits[is_selected]] = np.arange(cell_count, cell_count := cell_count + is_selected.sum())
    thresholds[splits] = 0.5
    table = NodeTable.from_trees(node_counts, children, cells, thresholds, cell_count)

    def predict_bags(x: Array) -> Array:
        centered, codes = clip_to_float32(x - offsets), np.fmin(x[0], MAX_LEVELS)
        numeric = np.hstack([np.fmin(centered, _ABOVE_ANY_THRESHOLD), centered]).ravel()
        row = np.concatenate([numeric, *(results[int(codes[j])] for j, results in goes_right.items())])
        sums = np.bincount(margins, values[table.find_row_leaves(row)]).reshape(initial_margins.shape)
        return apply_softmax(add_reference_margin(sums + initial_margins))

    return predict_bags
