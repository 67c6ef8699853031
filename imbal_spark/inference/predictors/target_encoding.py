"""Target encoding of categorical features that have more than MAX_LEVELS levels."""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.scorer import Predictor


@dataclass(frozen=True)
class TargetEncoder:
    """Encodes each level as the log ratio of its observed to its expected weight in each of the rarest classes."""

    column_indices: Array  # in the feature matrix
    encoding_tables: list[Array]  # for each of those columns: [level, rare class]; the last level is null

    @property
    def source_indices(self) -> Array:
        """The feature matrix column of each encoding."""
        return np.repeat(self.column_indices, self.encoding_tables[0].shape[1])

    def transform_matrix(self, x: Array) -> Array:
        tables = zip(self.column_indices, self.encoding_tables)
        return self.stack_columns([table[fill_null_codes(x[:, j], len(table) - 1)] for j, table in tables], x)

    def stack_columns(self, encodings: list[Array], x: Array) -> Array:
        """Return the columns of `encodings` and then those of `x`, with NaN for each code of MAX_LEVELS or more."""
        stacked, codes = np.hstack([*encodings, x]), x[:, self.column_indices]
        stacked[:, self.column_indices - x.shape[1]] = np.where(codes < MAX_LEVELS, codes, np.nan)
        return stacked


def fill_null_codes(codes: Array, level_count: int) -> Array:
    """Return `codes` as integers, with `level_count` for NaN."""
    return np.fmin(codes, level_count).astype(np.int64)


@dataclass(frozen=True)
class TargetEncodedPredictor:
    """`predictor` was trained on the output of `target_encoder`, which the base learners of a bag share."""

    target_encoder: TargetEncoder
    predictor: Predictor

    def predict_proba(self, x: Array) -> Array:
        return self.predictor.predict_proba(self.target_encoder.transform_matrix(x))

    def compute_importances(self) -> Array:
        """Add the importance of each encoding to that of its categorical column."""
        importances, sources = self.predictor.compute_importances(), self.target_encoder.source_indices
        return np.bincount(np.append(sources, np.arange(len(importances) - len(sources))), importances)
