"""Float32 matrices whose product is a lower bound of the squared distances between two sets of vectors."""

import numpy as np

from imbal_spark.arrays import Array

BLOCK_ELEMENTS = 1 << 18  # the size of a float32 matrix that stays in the CPU cache


def get_rounding_error(dimension_count: int) -> float:
    """Return a bound on the error of a float32 squared distance, relative to the squared norms of its two vectors."""
    return (dimension_count + 8) * 1.2e-7


def build_left_operand(embedding: Array) -> Array:
    """Return the float32 row [x, |x|², 1] for each vector x of `embedding`, with |x|² reduced by the rounding error.

    `build_left_operand(a) @ build_right_operand(b)`, of shape [len(a), len(b)], is then a lower bound of each squared
    distance |x|² - 2x·y + |y|².
    """
    operand = np.empty((len(embedding), embedding.shape[1] + 2), np.float32)
    operand[:, :-2] = embedding
    squared_norms = np.einsum("ij,ij->i", operand[:, :-2], operand[:, :-2])
    operand[:, -2], operand[:, -1] = squared_norms * (1 - get_rounding_error(embedding.shape[1])), 1
    return operand


def build_right_operand(embedding: Array) -> Array:
    """Return the float32 column [-2y, 1, |y|²] for each vector y of `embedding`. See `build_left_operand`."""
    operand = build_left_operand(embedding)
    operand[:, :-2] *= -2
    operand[:, -2:] = operand[:, :-3:-1].copy()
    return np.ascontiguousarray(operand.T)
