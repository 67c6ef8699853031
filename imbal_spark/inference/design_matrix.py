"""Converts an `Encoder`'s feature matrix for learners that accept neither NaN nor categorical codes."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.outliers import OUTLIER_GAP, compute_robust_moments, is_constant


@dataclass(frozen=True)
class DesignMatrixTransformer:
    """The design matrix has the standardized numeric columns (0 for a null), null indicators, and one-hot columns."""

    mean: Array
    standard_deviation: Array
    nullable_indices: Array  # the numeric columns that have a null indicator
    one_hot_widths: list[int]  # for each categorical column, how many of its most frequent levels are encoded
    z_limits: Array | None = None  # to which standardized values are clipped; None in a format-1 model

    @staticmethod
    def from_matrix(
        x: Array, weights: Array, level_counts: list[int], max_one_hot_columns: int
    ) -> "DesignMatrixTransformer":
        """Fit to the feature matrix `x`, whose last `len(level_counts)` columns are categorical."""
        numeric = x[:, : x.shape[1] - len(level_counts)]
        mean, deviation, extent = compute_robust_moments(numeric, weights)
        is_varying = ~is_constant(mean, deviation)
        limits = (n for n in range(2, MAX_LEVELS + 1) if np.minimum(level_counts, n).sum() <= max_one_hot_columns)
        max_width, nullable_indices = max(limits, default=2), np.flatnonzero(np.isnan(numeric).any(axis=0))
        scale, widths = np.where(is_varying, deviation, 1.0), [min(count, max_width) for count in level_counts]
        z_limits = np.where(is_varying, OUTLIER_GAP * extent / scale, np.inf)
        return DesignMatrixTransformer(mean, scale, nullable_indices, widths, z_limits)

    @property
    def source_indices(self) -> Array:
        """The feature matrix column of each design matrix column."""
        numeric_count = self.mean.shape[-1]
        one_hot_sources = numeric_count + np.repeat(np.arange(len(self.one_hot_widths)), self.one_hot_widths)
        return np.concatenate([np.arange(numeric_count), self.nullable_indices, one_hot_sources]).astype(int)

    def transform_matrix(self, x: Array) -> Array:
        numeric_count, nullable = self.mean.shape[-1], self.nullable_indices
        z = x[:, :numeric_count] - self.mean
        z /= self.standard_deviation
        z[np.isnan(z)] = 0
        if self.z_limits is not None:
            np.clip(z, -self.z_limits, self.z_limits, out=z)
        one_hot = [x[:, numeric_count + j, None] == np.arange(width) for j, width in enumerate(self.one_hot_widths)]
        return np.hstack([z, np.isnan(x[:, nullable]), *one_hot]) if one_hot or len(nullable) else z

    def sum_by_source(self, values: Array) -> Array:
        """Sum `values`, one for each design matrix column, by feature matrix column."""
        return np.bincount(self.source_indices, values, len(self.mean) + len(self.one_hot_widths))
