"""The distance between two points, and a Euclidean embedding whose distances are lower bounds of it."""

from collections.abc import Sequence

import numpy as np

from imbal_spark.arrays import Array, view_as_float64
from imbal_spark.data.moments import Moments
from imbal_spark.inference.outliers import compute_robust_moments, is_constant
from imbal_spark.neighbors.points import HEADER_WIDTH

NULL_CODE = 0  # the code of a null in a categorical feature
_ONE_HOT_DIMENSIONS = 256  # the embedding dimensions that are divided among the categorical features
_SAMPLE_CELLS = 700_000
_MAX_INFLATION = 1.25  # of a standard deviation over that of the sampled inliers
_MAX_COORDINATE = 1e15  # so that squared coordinates fit in float32


class DistanceMetric:
    """A distance over numeric and categorical features with nulls. Its square is a sum of one term for each feature:

    - for two numbers, the square of their scaled difference;
    - for a number and a null, the square of the feature's scaled standard deviation;
    - for two different categories, the square of the median of those standard deviations.

    `moments` describes the numeric features, which are scaled to unit variance if `standardize` is true. The numbers
    in `normalized_blocks` are never scaled, and each block counts as one feature. The points in `sample`, which
    represent `sample_weights` rows each, determine the embedding, and the deviation of a feature that has outliers.
    """

    def __init__(
        self,
        moments: Moments,
        sample: Array,
        standardize: bool,
        sample_weights: Array | None = None,
        normalized_blocks: Sequence[slice] = (),
    ) -> None:
        self.numeric_count = len(moments.mean)
        deviations = self._estimate_deviations(moments, sample, sample_weights)
        nonzero_deviations = np.where(deviations > 0, deviations, 1.0)
        self.scale_factors = (deviations > 0) / nonzero_deviations if standardize else np.ones(self.numeric_count)
        self.null_distances = np.ones(self.numeric_count) if standardize else nonzero_deviations
        is_scaled = np.ones(self.numeric_count, bool)
        for block in normalized_blocks:
            self.scale_factors[block], is_scaled[block] = 1, False
            self.null_distances[block] = (block.stop - block.start) ** -0.5
        uses_unit_distance = standardize or not is_scaled.any()
        self.category_distance = 1.0 if uses_unit_distance else float(np.median(deviations[is_scaled])) or 1.0
        self.nullable_indices = np.flatnonzero(moments.null_counts)

        values = np.sort(self.get_numeric_values(sample[:1001]), axis=0)  # NaN sorts last
        self._medians = np.nan_to_num(values[(~np.isnan(values)).sum(axis=0) // 2, np.arange(self.numeric_count)])
        codes = sample[:, HEADER_WIDTH + self.numeric_count :]
        max_width = int(np.clip(_ONE_HOT_DIMENSIONS // max(1, codes.shape[1]), 2, 32))
        self._encodings = [_build_one_hot_encoding(column, max_width) for column in codes.T]
        self.dimension_count = self.numeric_count + len(self.nullable_indices) + sum(w for _, _, w in self._encodings)

    def _estimate_deviations(self, moments: Moments, sample: Array, weights: Array | None) -> Array:
        """Return each standard deviation: 0 for a constant, and that of the inliers if outliers have inflated it."""
        values = self.get_numeric_values(sample[: max(2000, _SAMPLE_CELLS // max(1, self.numeric_count))])
        mean, robust, _ = compute_robust_moments(
            values, np.ones(len(values)) if weights is None else weights[: len(values)]
        )
        deviations = np.where(is_constant(moments.mean, moments.standard_deviation), 0, moments.standard_deviation)
        return np.where((deviations > _MAX_INFLATION * robust) & ~is_constant(mean, robust), robust, deviations)

    def get_numeric_values(self, points: Array) -> Array:
        """Return a float64 view of the numeric features, which are on the last axis of `points`."""
        return view_as_float64(points)[..., HEADER_WIDTH : HEADER_WIDTH + self.numeric_count]

    def is_empty(self, points: Array) -> Array:
        """Return whether all features of each point are null. The result has the shape `points.shape[:-1]`."""
        has_no_category = (points[..., HEADER_WIDTH + self.numeric_count :] == NULL_CODE).all(axis=-1)
        return np.isnan(self.get_numeric_values(points)).all(axis=-1) & has_no_category

    def compute_squared_distances(self, left: Array, right: Array) -> Array:
        """Return the float64 squared distance between `left[i]` and `right[i]` for each i.

        Values are subtracted before they are scaled, so that equal differences give exactly equal distances.
        """
        x, y = self.get_numeric_values(left), self.get_numeric_values(right)
        differences = x - y
        differences *= self.scale_factors
        if len(self.nullable_indices):
            differences = np.where(
                np.isnan(differences), (np.isnan(x) != np.isnan(y)) * self.null_distances, differences
            )
        squared_distances = np.einsum("ij,ij->i", differences, differences)
        if self._encodings:
            codes = slice(HEADER_WIDTH + self.numeric_count, None)
            squared_distances += np.count_nonzero(left[:, codes] != right[:, codes], axis=1) * self.category_distance**2
        return squared_distances

    def embed_points(self, points: Array) -> Array:
        """Return coordinates of shape [point, dimension_count] whose Euclidean distances never exceed the true ones.

        The two distances are equal if all features are numeric and have no nulls. The dimensions are the numeric
        features, one more for each nullable numeric feature, and a one-hot block for each categorical feature.
        """
        values = self.get_numeric_values(points) - self._medians
        values *= self.scale_factors
        np.clip(values, -_MAX_COORDINATE, _MAX_COORDINATE, out=values)
        if self.dimension_count == self.numeric_count:
            return values
        embedding = np.zeros((len(points), self.dimension_count))
        embedding[:, : self.numeric_count] = values
        # A nullable feature is mapped to arc length on a circle, and null to the circle's center. Every value is then
        # at the null distance from null, and the chord between two values is no longer than their difference.
        radii, offset = self.null_distances[self.nullable_indices], self.numeric_count + len(self.nullable_indices)
        angles, radii = values[:, self.nullable_indices] / radii, np.minimum(radii, _MAX_COORDINATE)
        embedding[:, self.nullable_indices] = np.nan_to_num(radii * np.sin(angles))
        embedding[:, self.numeric_count : offset] = np.nan_to_num(radii * np.cos(angles))
        rows, hot_value = np.arange(len(points)), min(self.category_distance, _MAX_COORDINATE) / np.sqrt(2)
        for codes, (levels, columns, width) in zip(points[:, HEADER_WIDTH + self.numeric_count :].T, self._encodings):
            matches = np.minimum(np.searchsorted(levels, codes), len(levels) - 1)
            embedding[rows, offset + np.where(levels[matches] == codes, columns[matches], codes % width)] = hot_value
            offset += width
        return embedding


def _build_one_hot_encoding(codes: Array, max_width: int) -> tuple[Array, Array, int]:
    """Return the `max_width` most frequent `codes` in sorted order, the one-hot column of each, and their number.

    Other codes are hashed into the same columns, so memory does not grow with the feature's cardinality. A collision
    only lowers an embedded distance.
    """
    levels, counts = np.unique(codes, return_counts=True)
    frequent_levels = levels[np.argsort(-counts, kind="stable")[:max_width]]
    return np.sort(frequent_levels), np.argsort(frequent_levels), len(frequent_levels)
