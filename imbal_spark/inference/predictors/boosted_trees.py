"""Scores gradient-boosted trees that are stored as arrays. It needs NumPy only, not LightGBM."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, apply_softmax, clip_to_float32, iter_runs, iter_slices
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.losses.focal import add_reference_margin

_SPLITS_PER_BLOCK = 1 << 24  # split nodes times rows that are evaluated together


@dataclass(frozen=True)
class BoostedTreesPredictor:
    """Node arrays are [node, tree]. A child has a higher index than its parent, and leaves follow all split nodes."""

    feature_offsets: Array  # subtracted from the numeric features, so that float32 resolves their differences
    initial_margins: Array  # by class; a single margin for two classes
    split_features: Array  # the feature index, plus the feature count if nulls go left
    thresholds: Array
    category_set_indices: Array  # for a categorical split, its row of `category_sets`; otherwise -1
    category_sets: Array  # [categorical split, code]: whether the code goes left; the last code is null
    children: Array  # [node, (left, right), tree]
    leaf_values: Array  # [tree, leaf]
    feature_importances: Array
    leaf_counts: Array | None = None  # of training rows, as [tree, leaf]; None before format 3

    def predict_proba(self, x: Array) -> Array:
        return apply_softmax(add_reference_margin(self.compute_margins(x) + self.initial_margins))

    def compute_margins(self, x: Array) -> Array:
        """Return the sum of the leaf values as [row, class], without `initial_margins`."""
        margins = np.zeros((len(self.initial_margins), len(x)))
        leaf_offsets = np.arange(len(margins))[:, None] * self.leaf_values.shape[1]
        for block, leaves in self.iter_leaves(x):
            for iteration_trees in iter_slices(len(leaves), len(margins)):
                margins[:, block] += self.leaf_values[iteration_trees].take(leaves[iteration_trees] + leaf_offsets)
        return margins.T

    def list_node_values(self, values: Array) -> Array:
        """Convert `values` from [split node, tree] to [tree, node], with 0 for each leaf."""
        return np.pad(values.T, ((0, 0), (0, len(values) + 1)))

    def list_children(self) -> Array:
        """Return [tree, node, (left, right)], with -1 for a leaf and for a padding node."""
        children = np.where(self.children[:, :1] == self.children[:, 1:], -1, self.children).transpose(2, 0, 1)
        return np.pad(children, ((0, 0), (0, len(self.children) + 1), (0, 0)), constant_values=-1)

    def iter_leaves(self, x: Array) -> Iterator[tuple[slice, Array]]:
        """Yield blocks of rows, with the leaves that they reach as [tree, row].

        Every split is evaluated for every row, and the rows that reach each node are propagated as a bitset. That takes
        more operations than a traversal for each row, but it is branch-free and runs in SIMD.
        """
        node_count, tree_count = self.split_features.shape
        flat_children = self.children * tree_count + np.arange(tree_count)
        node_order = np.argsort(self.split_features, axis=None)
        for block in iter_slices(len(x), max(256, _SPLITS_PER_BLOCK // self.split_features.size)):
            columns = np.ascontiguousarray(clip_to_float32(x[block] - self.feature_offsets).T)
            goes_left = self._evaluate_splits(columns, node_order)
            bitsets = np.zeros((2 * node_count + 1, *goes_left.shape[1:]), np.uint8)
            bitsets[0], flat_bitsets = 255, bitsets.reshape(-1, bitsets.shape[2])
            for node in range(node_count):  # padding nodes overwrite leaf 0, whose bitset is never read
                flat_bitsets[flat_children[node, 0]] = left_rows = bitsets[node] & goes_left[node]
                flat_bitsets[flat_children[node, 1]] = bitsets[node] ^ left_rows
            # Each bit of a row's leaf index is the union of the bitsets of the leaves whose index has that bit.
            leaves = np.zeros((tree_count, block.stop - block.start), np.min_scalar_type(node_count))
            for bit in reversed(range(node_count.bit_length())):
                union = np.bitwise_or.reduce(bitsets[node_count + np.flatnonzero(np.arange(node_count + 1) >> bit & 1)])
                leaves += leaves + np.unpackbits(union, axis=1, count=leaves.shape[1])
            yield block, leaves

    def _evaluate_splits(self, columns: Array, node_order: Array) -> Array:
        """Return the rows that go left, as [node, tree, bitset]. `node_order` sorts the nodes by split feature."""
        thresholds = self.thresholds.ravel()[node_order, None]
        set_indices = self.category_set_indices.ravel()[node_order]
        bitsets = np.empty((len(node_order), (columns.shape[1] + 7) // 8), np.uint8)
        for feature, run in iter_runs(self.split_features.ravel()[node_order]):
            values = columns[feature % len(columns)]
            if set_indices[run].max() >= 0:
                goes_left = self.category_sets[set_indices[run]].take(np.fmin(values, MAX_LEVELS).astype(int), axis=1)
            else:
                goes_left = values <= thresholds[run] if feature < len(columns) else ~(values > thresholds[run])
            bitsets[node_order[run]] = np.packbits(goes_left, axis=1)
        return bitsets.reshape(*self.split_features.shape, -1)

    def compute_importances(self) -> Array:
        return self.feature_importances
