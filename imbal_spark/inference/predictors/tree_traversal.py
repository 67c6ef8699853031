"""Finds the leaves that rows reach in a forest of deep decision trees, with NumPy only."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError

_LEVELS_PER_COMPACTION = 6  # dropping the finished paths costs about as much as descending one level
_HAS_FAST_TAKE = np.lib.NumpyVersion(np.__version__) >= "1.26.0"


def _take_values(values: Array, indices: Array) -> Array:
    """Return `values[indices]`. `take` is a third faster than indexing in NumPy 2, but three times slower in 1.23."""
    # NodeTable.from_trees has validated every index, and mode="wrap" is faster than the default bounds check.
    return values.take(indices, mode="wrap") if _HAS_FAST_TAKE else values[indices]


def round_down_to_float32(thresholds: Array) -> Array:
    """Round down, so that `value <= threshold` keeps its result for every float32 value within +-2e38."""
    rounded = np.clip(thresholds, -2e38, 2e38).astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)


@dataclass(frozen=True)
class NodeTable:
    """All trees of a forest in breadth-first order: tree `i` has its root at index `i`, and siblings are adjacent.

    A leaf is its own left child and has an infinite threshold, so a path that has reached one stays there.
    """

    tree_count: int
    left_child: Array
    feature: Array
    threshold: Array  # float32
    leaf_index: Array  # among the forest's leaves, in their stored order; -1 for a split node

    @staticmethod
    def from_trees(
        node_counts: Array, children: Array, feature: Array, threshold: Array, feature_count: int
    ) -> "NodeTable":
        """Build the table from an `ExtraTreesPredictor`'s arrays. Raise `ImbalSparkError` unless they form trees."""
        roots = np.cumsum(node_counts) - node_counts
        is_leaf = children[:, 0] == -1
        global_children = children + np.repeat(roots, node_counts)[:, None]
        splits = np.flatnonzero(~is_leaf)
        split_children, tree_ends = global_children[splits], np.repeat(roots + node_counts, node_counts)[splits]
        if (
            ((split_children <= splits[:, None]) | (split_children >= tree_ends[:, None])).any()
            or np.bincount(split_children.ravel()).max(initial=0) > 1
            or ((feature[splits] < 0) | (feature[splits] >= feature_count)).any()
        ):
            raise ImbalSparkError(
                "A tree of this model is damaged: a child index or a feature index is invalid. Save the model again."
            )

        levels = [roots]
        while len(parents := levels[-1][~is_leaf[levels[-1]]]):
            levels.append(global_children[parents].ravel())
        order = np.concatenate(levels)
        is_split = ~is_leaf[order]
        left_child = len(roots) + 2 * (np.cumsum(is_split) - 1)
        return NodeTable(
            tree_count=len(roots),
            left_child=np.where(is_split, left_child, np.arange(len(order))).astype(np.intp),
            feature=np.where(is_split, feature[order], 0).astype(np.intp),
            threshold=np.where(is_split, round_down_to_float32(threshold[order]), np.float32(np.inf)),
            leaf_index=np.where(is_split, -1, np.cumsum(is_leaf)[order] - 1),
        )

    def find_leaves(self, x: Array) -> Array:
        """Return `leaf_index` as [tree, row], for a float32 matrix without NaN.

        Each path, a pair of a tree and a row, descends one level per step, and all paths take a step together.
        """
        row_count, feature_count = x.shape
        cells = x.ravel()
        nodes = np.repeat(np.arange(self.tree_count), row_count)
        row_offsets = np.tile(np.arange(row_count) * feature_count, self.tree_count)
        paths, leaves = np.arange(len(nodes)), np.empty(len(nodes), np.intp)
        while len(paths):
            for _ in range(_LEVELS_PER_COMPACTION):
                cell_indices = _take_values(self.feature, nodes)
                cell_indices += row_offsets
                goes_right = _take_values(cells, cell_indices) > _take_values(self.threshold, nodes)
                nodes = _take_values(self.left_child, nodes)
                nodes += goes_right
            leaves[paths] = reached = _take_values(self.leaf_index, nodes)
            unfinished = np.flatnonzero(reached < 0)
            paths, nodes, row_offsets = (_take_values(values, unfinished) for values in (paths, nodes, row_offsets))
        return leaves.reshape(self.tree_count, row_count)

    def find_row_leaves(self, row: Array) -> Array:
        """Return `find_leaves` for one row, by tree, in fewer NumPy calls."""
        left_child, feature, threshold = self.left_child, self.feature, self.threshold
        leaves = np.empty(self.tree_count, np.intp)
        nodes = trees = np.arange(self.tree_count)
        while len(nodes):
            for _ in range(_LEVELS_PER_COMPACTION):
                nodes = left_child[nodes] + (row[feature[nodes]] > threshold[nodes])
            leaves[trees] = reached = self.leaf_index[nodes]
            trees, nodes = trees[reached < 0], nodes[reached < 0]
        return leaves
