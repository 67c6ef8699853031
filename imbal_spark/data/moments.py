"""Column statistics of a matrix that can be merged across partitions."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array, iter_slices, view_as_float64
from imbal_spark.inference.outliers import compute_moments


@dataclass(frozen=True)
class Moments:
    """One value for each column. Sums are centered on a local mean, so a large offset loses no precision."""

    finite_counts: Array
    mean: Array
    squared_deviations: Array
    null_counts: Array
    infinite_counts: Array

    @staticmethod
    def from_matrix(x: Array) -> "Moments":
        is_finite = np.isfinite(x)
        if len(x) and is_finite.all():
            offsets, zeros = x - x[0], np.zeros(x.shape[1])
            mean = np.einsum("ij->j", offsets) / len(x)
            offsets -= mean
            return Moments(zeros + len(x), mean + x[0], np.einsum("ij,ij->j", offsets, offsets), zeros, zeros)
        counts = is_finite.sum(axis=0)
        minimum = np.nan_to_num(np.fmin.reduce(np.where(is_finite, x, np.nan), axis=0, initial=np.nan))
        mean = np.where(is_finite, x - minimum, 0).sum(axis=0) / np.maximum(counts, 1)
        squares = np.square(np.where(is_finite, x - minimum - mean, 0)).sum(axis=0)
        return Moments(counts, mean + minimum, squares, np.isnan(x).sum(axis=0), np.isinf(x).sum(axis=0))

    @staticmethod
    def from_weighted_matrix(x: Array, weights: Array) -> "Moments":
        """Return the moments of a table in which row i of `x` occurs `weights[i]` times."""
        moments = Moments.from_matrix(np.empty((0, x.shape[1])))
        for block in iter_slices(len(x), (1 << 17) // max(1, x.shape[1])):
            values, block_weights = x[block], weights[block]
            is_finite = np.isfinite(values)
            with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses a variance that is not finite
                mean, deviation, _ = compute_moments(np.where(is_finite, values, np.nan), block_weights)
                counts, null_counts, infinite_counts = (
                    block_weights @ f(values) for f in (np.isfinite, np.isnan, np.isinf)
                )
                moments += Moments(counts, mean, counts * deviation**2, null_counts, infinite_counts)
        return moments

    @staticmethod
    def from_fields(fields: Array, column_count: int) -> "Moments":
        """Merge the concatenated results of `to_fields`."""
        parts = view_as_float64(fields).reshape(-1, 5, column_count) if column_count else fields
        return sum((Moments(*part) for part in parts), Moments.from_matrix(np.empty((0, column_count))))

    def to_fields(self) -> Array:
        """Return one packed row."""
        return np.concatenate(list(vars(self).values()), dtype=np.float64).view(np.int64)[None]

    def __add__(self, other: "Moments") -> "Moments":
        counts, mean_difference = self.finite_counts + other.finite_counts, other.mean - self.mean
        fraction = other.finite_counts / np.maximum(counts, 1)
        between = mean_difference * (mean_difference * self.finite_counts * fraction)
        return Moments(
            counts,
            self.mean + mean_difference * fraction,
            self.squared_deviations + other.squared_deviations + between,
            self.null_counts + other.null_counts,
            self.infinite_counts + other.infinite_counts,
        )

    @property
    def standard_deviation(self) -> Array:
        """Rounded to 24 bits, so that it does not depend on the order in which partitions were merged."""
        mantissa, exponent = np.frexp(np.sqrt(self.squared_deviations / np.maximum(self.finite_counts, 1)))
        return np.ldexp(mantissa.astype(np.float32).astype(np.float64), exponent)
