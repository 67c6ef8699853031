"""Scores extremely randomized trees that are stored as arrays. It needs NumPy only, not scikit-learn."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from imbal_spark.arrays import Array, clip_to_float32, iter_slices
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.predictors.tree_traversal import NodeTable

_PATHS_PER_BLOCK = 1 << 16  # trees times rows that are traversed together; their arrays fit the CPU cache


@dataclass(frozen=True)
class ExtraTreesPredictor:
    """Node arrays contain the nodes of all trees, one tree after another."""

    transformer: DesignMatrixTransformer
    node_counts: Array  # by tree
    children: Array  # [node, (left, right)], as indices within the tree; -1 in a leaf
    split_features: Array  # design matrix columns
    thresholds: Array
    class_probabilities: Array  # [leaf, class]
    feature_importances: Array
    leaf_weights: Array | None = None  # of the training rows; None before format 3

    @cached_property
    def _node_table(self) -> NodeTable:
        feature_count = len(self.transformer.source_indices)
        return NodeTable.from_trees(
            self.node_counts, self.children, self.split_features, self.thresholds, feature_count
        )

    def predict_proba(self, x: Array) -> Array:
        sums = np.zeros((len(x), self.class_probabilities.shape[1]))
        for block, leaves in self.iter_leaves(x):
            for tree_leaves in leaves:
                sums[block] += self.class_probabilities.take(tree_leaves, axis=0)
        return sums / len(self.node_counts)

    def iter_leaves(self, x: Array) -> Iterator[tuple[slice, Array]]:
        """Yield blocks of rows, with the leaves that they reach as [tree, row]."""
        design_matrix = clip_to_float32(self.transformer.transform_matrix(x))
        for block in iter_slices(len(x), _PATHS_PER_BLOCK // len(self.node_counts)):
            yield block, self._node_table.find_leaves(design_matrix[block])

    def compute_importances(self) -> Array:
        return self.feature_importances

    def __reduce__(self) -> Any:
        """Pickle the fields without the cached `_node_table`."""
        return ExtraTreesPredictor, tuple(getattr(self, field.name) for field in fields(self))
