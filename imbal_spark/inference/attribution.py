"""Divides a row's log odds of a class among the input columns, at a small multiple of the cost of scoring.

Trees use path attributions (Saabas): each split is credited with the change in the tree's expected output. Linear
models and networks use DeepLIFT's rescale rule (Shrikumar et al., 2017) from a reference row, which is exact for a
linear model. For any other estimator, each column is replaced in turn by its reference value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from imbal_spark.arrays import Array, iter_slices
from imbal_spark.inference.predictors.boosted_trees import BoostedTreesPredictor
from imbal_spark.inference.predictors.calibrated import CalibratedPredictor
from imbal_spark.inference.predictors.extra_trees import ExtraTreesPredictor
from imbal_spark.inference.predictors.linear import LinearPredictor
from imbal_spark.inference.predictors.neural_network import BLOCK_ROWS, NeuralNetworkPredictor, compute_activations
from imbal_spark.inference.predictors.target_encoding import TargetEncodedPredictor
from imbal_spark.inference.predictors.voting import PROBABILITY_SMOOTHING, VotingPredictor
from imbal_spark.inference.scorer import Predictor

# From the feature matrix and each row's class index to the contributions, as [row, input column].
Attributor = Callable[[Array, Array], Array]
_MAX_DENSE_TABLE_CELLS = 4_000_000


@dataclass(frozen=True)
class InputLayout:
    reference_row: Array  # [1, feature]
    sources: Array  # the index of each feature's input column
    column_count: int


def create_attributor(predictor: Predictor, layout: InputLayout) -> Attributor:
    match predictor:
        case CalibratedPredictor():
            attribute, class_indices = create_attributor(predictor.predictor, layout), predictor.class_indices
            return lambda x, classes: attribute(x, np.take(class_indices, classes))
        case VotingPredictor():
            weights = predictor.learner_weights / len(predictor.bags)
            terms = [
                (w, create_attributor(learner, layout)) for bag in predictor.bags for w, learner in zip(weights, bag)
            ]
            return lambda x, classes: np.asarray(sum(weight * attribute(x, classes) for weight, attribute in terms))
        case TargetEncodedPredictor():
            encoder = predictor.target_encoder
            sources = np.append(layout.sources[encoder.source_indices], layout.sources)
            layout = replace(layout, reference_row=encoder.transform_matrix(layout.reference_row), sources=sources)
            attribute = create_attributor(predictor.predictor, layout)
            return lambda x, classes: attribute(encoder.transform_matrix(x), classes)
        case BoostedTreesPredictor():
            return _create_boosting_attributor(predictor, layout)
        case ExtraTreesPredictor():
            return _create_forest_attributor(predictor, layout)
        case LinearPredictor() | NeuralNetworkPredictor():
            return _create_network_attributor(predictor, layout)
    return _create_occlusion_attributor(predictor, layout)


def _build_margin_weights(classes: Array, margin_count: int) -> Array:
    """Return [row, margin] weights that give the margin of each row's class, minus the mean margin of the others."""
    if margin_count == 1:
        return 2.0 * classes[:, None] - 1
    return (margin_count * (classes[:, None] == np.arange(margin_count)) - 1) / (margin_count - 1)


def _compute_log_odds(probabilities: Array, smoothing: float = PROBABILITY_SMOOTHING) -> Array:
    return np.log((probabilities + smoothing) / (1 - probabilities + smoothing))


class _TreePaths:
    """The nodes of any number of trees, with the change in the expected output that the step into each one causes."""

    def __init__(self, children: Array, columns: Array, leaves: Array, leaf_weights: Array, leaf_values: Array) -> None:
        """`children` is [node, (left, right)], with -1 in a leaf. `columns` has the input column of each split."""
        splits = np.flatnonzero(children[:, 0] >= 0)
        self.parents = np.full(len(children), -1)
        self.parents[children[splits]] = splits[:, None]
        self.columns = columns[self.parents]
        leaf_sums = np.column_stack([leaf_weights, leaf_weights[:, None] * leaf_values])
        sums = np.zeros((len(children), leaf_sums.shape[1]))
        sums[leaves] = leaf_sums
        for paths, nodes in self.iter_steps(leaves):
            for total, values in zip(sums.T, leaf_sums.T):
                total += np.bincount(self.parents[nodes], values[paths], len(total))
        self.means = sums[:, 1:] / np.maximum(sums[:, :1], 1e-300)
        self.changes = self.means - self.means[self.parents]

    def iter_steps(self, nodes: Array) -> Iterator[tuple[Array, Array]]:
        """Ascend from `nodes`. Yield the indices of the paths that have not reached a root, and their nodes."""
        paths = np.arange(len(nodes))
        while len(unfinished := np.flatnonzero((parents := self.parents.take(nodes)) >= 0)):
            if len(unfinished) < len(nodes):
                paths, nodes, parents = paths.take(unfinished), nodes.take(unfinished), parents.take(unfinished)
            yield paths, nodes
            nodes = parents


def _create_boosting_attributor(predictor: BoostedTreesPredictor, layout: InputLayout) -> Attributor:
    """The attributions of a path depend only on its leaf, so a row's are a sum over a table of leaves."""
    assert predictor.leaf_counts is not None
    (tree_count, leaf_count), margin_count = predictor.leaf_values.shape, len(predictor.initial_margins)
    children, features = predictor.list_children(), predictor.list_node_values(predictor.split_features)
    roots = np.arange(tree_count)[:, None] * (2 * leaf_count - 1)
    leaves = (roots + leaf_count - 1 + np.arange(leaf_count)).ravel()
    trees = _TreePaths(
        np.where(children >= 0, children + roots[:, :, None], -1).reshape(-1, 2),
        layout.sources[features.ravel() % len(layout.sources)],
        leaves,
        predictor.leaf_counts.ravel(),
        predictor.leaf_values.reshape(-1, 1),
    )
    paths, nodes = np.concatenate([np.empty((2, 0), int), *trees.iter_steps(leaves)], axis=1)
    entries = trees.changes[nodes, 0].astype(np.float32), (paths, trees.columns[nodes])
    table: Any = sparse.csr_matrix(entries, (len(leaves), layout.column_count))
    table = table.toarray() if len(leaves) * layout.column_count <= _MAX_DENSE_TABLE_CELLS else table
    leaf_offsets = np.arange(tree_count, dtype=np.int32) * leaf_count

    def attribute_rows(x: Array, classes: Array) -> Array:
        contributions = np.empty((len(x), layout.column_count))
        margin_weights = _build_margin_weights(classes, margin_count).astype(np.float32)
        for block, row_leaves in predictor.iter_leaves(x):
            weights = np.tile(margin_weights[block], tree_count // margin_count)
            indices = np.add(row_leaves.T, leaf_offsets, order="C").ravel()
            row_starts = np.arange(len(weights) + 1, dtype=np.int32) * tree_count
            sums = sparse.csr_matrix((weights.ravel(), indices, row_starts), (len(weights), len(leaves))) @ table
            contributions[block] = sums.toarray() if sparse.issparse(sums) else sums
        return contributions

    return attribute_rows


def _create_forest_attributor(predictor: ExtraTreesPredictor, layout: InputLayout) -> Attributor:
    """A forest has too many leaves for a table. Its attributions are probabilities, which are scaled to log odds."""
    assert predictor.leaf_weights is not None
    roots, is_leaf = np.cumsum(predictor.node_counts) - predictor.node_counts, predictor.children[:, 0] < 0
    children = np.where(is_leaf[:, None], -1, predictor.children + np.repeat(roots, predictor.node_counts)[:, None])
    columns = layout.sources[predictor.transformer.source_indices][np.maximum(predictor.split_features, 0)]
    leaves, class_count = np.flatnonzero(is_leaf), predictor.class_probabilities.shape[1]
    trees = _TreePaths(children, columns, leaves, predictor.leaf_weights, predictor.class_probabilities)
    root_probabilities, changes = trees.means[roots].mean(axis=0), trees.changes.ravel() / len(roots)

    def attribute_rows(x: Array, classes: Array) -> Array:
        contributions = np.zeros((len(x), layout.column_count))
        for block, row_leaves in predictor.iter_leaves(x):
            sums, path_classes = contributions[block].reshape(-1), np.tile(classes[block], len(roots))
            row_offsets = np.tile(np.arange(row_leaves.shape[1]) * layout.column_count, len(roots))
            for paths, nodes in trees.iter_steps(leaves.take(row_leaves.ravel())):
                cells = row_offsets.take(paths) + trees.columns.take(nodes)
                sums += np.bincount(cells, changes.take(nodes * class_count + path_classes.take(paths)), len(sums))
        start = root_probabilities[classes]
        change = contributions.sum(axis=1)
        change[np.abs(change) < 1e-6] = 1e-6
        return contributions * ((_compute_log_odds(start + change) - _compute_log_odds(start)) / change)[:, None]

    return attribute_rows


def _create_network_attributor(predictor: LinearPredictor | NeuralNetworkPredictor, layout: InputLayout) -> Attributor:
    weights, biases = predictor.layer_weights, predictor.layer_biases
    references = compute_activations(predictor.build_inputs(layout.reference_row), weights, biases)
    reference_sums = [inputs @ matrix + bias for inputs, matrix, bias in zip(references, weights, biases)]
    sources = layout.sources[predictor.transformer.source_indices]
    entries = np.ones(len(sources)), (sources, np.arange(len(sources)))
    sum_by_column = sparse.csr_matrix(entries, (layout.column_count, len(sources)))
    matrices = [matrix.astype(np.float32) for matrix in weights]

    def compute_multipliers(differences: Array, multipliers: Array) -> Array:
        """Return the slope of the output between the reference row and each row, by input."""
        slopes = []
        for matrix, sums, outputs in zip(matrices[:-1], reference_sums, references[1:]):
            sum_differences = differences @ matrix
            differences = np.maximum(sum_differences + (sums - outputs).astype(np.float32), -outputs.astype(np.float32))
            slopes.append(differences / np.where(sum_differences == 0, np.float32(1), sum_differences))
        for matrix in reversed(matrices):
            multipliers = multipliers @ matrix.T
            multipliers *= slopes.pop() if slopes else 1
        return multipliers

    def attribute_rows(x: Array, classes: Array) -> Array:
        differences = (predictor.build_inputs(x) - references[0]).astype(np.float32, order="C")
        margin_weights = _build_margin_weights(classes, len(biases[-1])).astype(np.float32)
        for block in iter_slices(len(x), BLOCK_ROWS):
            differences[block] *= compute_multipliers(differences[block], margin_weights[block])
        return (sum_by_column @ differences.T).T

    return attribute_rows


def _create_occlusion_attributor(predictor: Predictor, layout: InputLayout) -> Attributor:
    def attribute_rows(x: Array, classes: Array) -> Array:
        def predict_log_odds(rows: Array) -> Array:
            return _compute_log_odds(predictor.predict_proba(rows)[np.arange(len(x)), classes], 1e-12)

        occluded = (np.where(layout.sources == index, layout.reference_row, x) for index in range(layout.column_count))
        return predict_log_odds(x)[:, None] - np.column_stack(list(map(predict_log_odds, occluded)))

    return attribute_rows
