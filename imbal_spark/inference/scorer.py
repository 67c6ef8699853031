"""Computes raw scores from pandas columns, with an encoder and a predictor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array, iter_slices
from imbal_spark.inference.distributions import TrainingSummary
from imbal_spark.inference.encoder import Encoder

_MAX_BLOCK_ROWS, _MAX_BLOCK_CELLS = 8192, 4_000_000


class Predictor(Protocol):
    def predict_proba(self, x: Array) -> Array:
        """Return the uncalibrated probabilities, as [row, class], for an `Encoder`'s feature matrix `x`."""

    def compute_importances(self) -> Array:
        """Return an unnormalized importance for each column of the feature matrix."""


@dataclass(frozen=True)
class Scorer:
    encoder: Encoder
    predictor: Predictor
    importances: Array | None = None  # by input column, from permutations; None if there was no holdout
    summary: TrainingSummary | None = None  # None before format 3

    def compute_importances(self) -> dict[str, float]:
        """Return each input column's fraction of `importances`, or else of the predictor's own, largest first."""
        if self.importances is None or not (self.importances > 0).any():
            values = pd.Series(self.predictor.compute_importances()).groupby(self.encoder.source_names).sum()
        else:
            values = pd.Series(self.importances, self.encoder.feature_names).clip(lower=0)
        return (values / (values.sum() or 1)).sort_values(ascending=False, kind="stable").to_dict()

    def compute_raw_scores(self, columns: Sequence[pd.Series]) -> Array:
        """Return [row, class] for nonempty `columns`, which are in the order of `encoder.feature_names`."""
        return np.concatenate([self.predictor.predict_proba(x) for x in self.iter_matrices(columns)])

    def iter_matrices(self, columns: Sequence[pd.Series]) -> Iterator[Array]:
        """Yield the feature matrix of `columns` in blocks of rows."""
        blocks = iter_slices(len(columns[0]), min(_MAX_BLOCK_ROWS, _MAX_BLOCK_CELLS // len(self.encoder.source_names)))
        return (self.encoder.encode_columns([column.iloc[block] for column in columns]) for block in blocks)
