"""The two levels of k-means centroids that define the buckets of an index.

A point belongs to its nearest parent centroid, and within that to its nearest child, which is its bucket. Finding it
takes a number of comparisons that is proportional to the square root of the number of buckets.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from imbal_spark.arrays import Array, find_run_starts, iter_runs, iter_slices
from imbal_spark.neighbors.operands import BLOCK_ELEMENTS, build_left_operand, build_right_operand, get_rounding_error

MAX_SINGLE_LEVEL_BUCKETS = 512  # one level gives tighter bounds, which is worth more up to this size


@dataclass(frozen=True)
class VoronoiCells:
    """The regions in which each of `centroids` is the nearest. Points are given as left operands."""

    centroids: Array

    @cached_property
    def _operand(self) -> Array:
        return build_right_operand(self.centroids)

    @cached_property
    def _doubled_separations(self) -> Array:
        squared_norms = np.einsum("ij,ij->i", self.centroids, self.centroids)
        squares = (squared_norms[:, None] + squared_norms) * (1 + 1e-12) - 2 * self.centroids @ self.centroids.T
        return np.asarray(2 * np.sqrt(np.maximum(squares, 1e-60)), np.float32)

    def find_cells(self, left: Array) -> Array:
        cells = np.zeros(len(left), np.int64)
        for block in iter_slices(len(left), BLOCK_ELEMENTS // len(self.centroids)) if len(self.centroids) > 1 else ():
            cells[block] = (left[block] @ self._operand).argmin(axis=1)
        return cells

    def compute_bounds(self, left: Array, radii: Array) -> Array:
        """Return, as [point, cell], a lower bound of the distance to the cell's points that are within `radii`.

        If a is the centroid of q, no point of the cell of b is nearer than (|q-b|² - |q-a|²) / (2|a-b|), the distance
        from q to the hyperplane between a and b.
        """
        # Cells are assigned in float32, so a point near q can be on the wrong side of the hyperplane. The numerator is
        # reduced by a tolerance that covers this error.
        error, operand = 8 * get_rounding_error(self.centroids.shape[1]), self._operand.copy()
        operand[-1] *= 1 - error
        bounds = left @ operand
        own_cells = bounds.argmin(axis=1)
        own_squares = bounds[np.arange(len(left)), own_cells]
        magnitudes = np.sqrt(left[:, -2]) + np.sqrt(np.maximum(own_squares, 0)) + np.where(radii < 1e17, radii, 0)
        bounds -= (own_squares + 3 * error * magnitudes**2).astype(np.float32)[:, None]
        with np.errstate(over="ignore"):
            bounds /= self._doubled_separations.take(own_cells, axis=0)
        return np.maximum(bounds, 0, out=bounds)


@dataclass(frozen=True)
class CentroidTree:
    """Buckets are numbered in the order of their parents. Those with adjacent indices tend to be close."""

    parents: VoronoiCells
    children: list[VoronoiCells]

    @staticmethod
    def from_centroids(centroids: Array) -> "CentroidTree":
        """Return a tree with a single parent."""
        return CentroidTree(VoronoiCells(centroids[:1]), [VoronoiCells(centroids)])

    @cached_property
    def centroids(self) -> Array:
        """[bucket, dimension]"""
        return np.concatenate([cells.centroids for cells in self.children])

    @cached_property
    def bucket_parents(self) -> Array:
        return np.repeat(np.arange(len(self.children)), [len(cells.centroids) for cells in self.children])

    @cached_property
    def _first_buckets(self) -> Array:
        return find_run_starts(self.bucket_parents)

    def find_buckets(self, embedding: Array) -> Array:
        left, buckets = build_left_operand(embedding), np.empty(len(embedding), np.int64)
        if len(self.children) == 1:
            return self.children[0].find_cells(left)
        for parent, rows in _group_indices(self.parents.find_cells(left)):
            buckets[rows] = self._first_buckets[parent] + self.children[parent].find_cells(left.take(rows, axis=0))
        return buckets

    def find_probes(
        self, embedding: Array, radii: Array, probe_radii: Array, buckets: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the point indices, the buckets and the distance bounds of the pairs to search, among `buckets`.

        The greater of the bounds of a bucket and of its parent must be within `radii`, which loses no neighbor. Their
        sum, which ranks buckets better but is no bound, must be within `probe_radii`.
        """
        left, is_present = build_left_operand(embedding), np.bincount(buckets, minlength=len(self.centroids)) > 0
        radii, probe_radii = (np.minimum(r * 1.000001, 1e17).astype(np.float32) for r in (radii, probe_radii))
        min_radii = np.minimum(radii, probe_radii)
        parent_bounds = self.parents.compute_bounds(left, min_radii)
        is_probed = parent_bounds <= min_radii[:, None]
        for parent in np.intersect1d(self.bucket_parents[buckets], np.flatnonzero(is_probed.any(axis=0))):
            cells, all_rows = self.children[parent], np.flatnonzero(is_probed[:, parent])
            for block in iter_slices(len(all_rows), BLOCK_ELEMENTS // (2 * len(cells.centroids))):
                rows = all_rows[block]
                bounds = cells.compute_bounds(left.take(rows, axis=0), min_radii[rows])
                limits = np.minimum(radii[rows], probe_radii[rows] - parent_bounds[rows, parent])
                indices, children = np.divmod(np.flatnonzero(bounds <= limits[:, None]), len(cells.centroids))
                is_kept = is_present[self._first_buckets[parent] + children]
                indices, children = indices[is_kept], children[is_kept]
                pair_bounds = np.maximum(bounds[indices, children], parent_bounds[rows[indices], parent])
                yield rows[indices], self._first_buckets[parent] + children, pair_bounds

    def compute_probe_radii(self, embedding: Array, buckets: Array) -> Array:
        """Return the lowest probe radius at which `embedding[i]` probes `buckets[i]`, for each i."""
        left, parents, no_radii = build_left_operand(embedding), self.bucket_parents[buckets], np.zeros(len(buckets))
        sums = self.parents.compute_bounds(left, no_radii)[np.arange(len(left)), parents]
        for parent, rows in _group_indices(parents):
            bounds = self.children[parent].compute_bounds(left[rows], no_radii[rows])
            sums[rows] += bounds[np.arange(len(rows)), buckets[rows] - self._first_buckets[parent]]
        return np.asarray(sums)


def fit_centroid_tree(embedding: Array, max_count: int, seed: int, min_size: int = 1) -> CentroidTree:
    """Return a tree with up to about `max_count` buckets, without those that have under `min_size` of the vectors."""
    if max_count <= MAX_SINGLE_LEVEL_BUCKETS:
        return CentroidTree.from_centroids(_fit_centroids(embedding, max_count, seed, min_size))
    parents = _fit_centroids(embedding, int(2 * np.sqrt(max_count)), seed, 2 * min_size)
    rows_by_parent = dict(_group_indices(VoronoiCells(parents).find_cells(build_left_operand(embedding))))
    children = [
        VoronoiCells(_fit_centroids(embedding[rows], max(1, len(rows) * max_count // len(embedding)), seed, min_size))
        for rows in rows_by_parent.values()
    ]
    return CentroidTree(VoronoiCells(parents[list(rows_by_parent)]), children)


def _fit_centroids(embedding: Array, max_count: int, seed: int, min_size: int) -> Array:
    """Return the centroids from four iterations of Lloyd's algorithm, in the leaf order of a Ward clustering."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    rng, left = np.random.default_rng(seed), build_left_operand(embedding)
    centroids = embedding[rng.choice(len(embedding), min(max_count, len(embedding)), replace=False)]
    for _ in range(4):
        assignments = VoronoiCells(centroids).find_cells(left)
        order = np.argsort(assignments, kind="stable")
        sizes = np.diff(starts := find_run_starts(assignments[order]), append=len(embedding))
        centroids = np.add.reduceat(embedding.take(order, axis=0), starts) / sizes[:, None]
    centroids = centroids[sizes >= min(min_size, sizes.max())]
    # Without jitter, points on a grid can be equidistant from two centroids, and rounding would decide their bucket.
    centroids = centroids * rng.uniform(0.9999, 1.0001, centroids.shape)
    return centroids[leaves_list(linkage(centroids, "ward"))] if len(centroids) > 2 else centroids


def _group_indices(values: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct value, which must be below 65,536, and its indices."""
    order = np.argsort(values.astype(np.uint16), kind="stable")  # a radix sort, for 16-bit keys
    return ((value, order[run]) for value, run in iter_runs(values[order]))
