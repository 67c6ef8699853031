"""Selects the columns that contribute the most to each row's score, with their values as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError, check_integer
from imbal_spark.inference.attribution import Attributor, InputLayout, create_attributor
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.encoder import Encoder, format_levels
from imbal_spark.inference.scorer import Scorer

REASONS_COL = "reasons"
_MAX_REASON_COUNT = 100


@dataclass(frozen=True)
class Reasons:
    """Each field is [row, reason], by descending contribution."""

    column_indices: Array  # into `Encoder.feature_names`
    values: Array  # strings, or None for a null and for an array
    contributions: Array

    def to_lists(self, names: list[str]) -> list[list[dict[str, object]]]:
        fields = np.take(np.array(names, object), self.column_indices), self.values, self.contributions
        structs = pa.StructArray.from_arrays([f.ravel() for f in fields], ["column", "value", "contribution"])
        return pa.FixedSizeListArray.from_arrays(structs, self.values.shape[1]).to_pylist()


@dataclass(frozen=True)
class Explainer:
    """With two classes it explains the positive one, and with more the predicted one."""

    scorer: Scorer
    rule: DecisionRule
    top_k: int

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 1, _MAX_REASON_COUNT)
        if not self.scorer.summary:
            raise ImbalSparkError(
                "This model was saved in an earlier format, which lacks the statistics for reasons. Refit it."
            )

    @property
    def reason_count(self) -> int:
        return min(self.top_k, len(self.scorer.encoder.feature_names))

    @cached_property
    def _attribute_rows(self) -> Attributor:
        assert self.scorer.summary
        encoder, reference_row = self.scorer.encoder, self.scorer.summary.reference_row
        sources = pd.Index(encoder.feature_names).get_indexer(encoder.source_names)
        return create_attributor(
            self.scorer.predictor, InputLayout(reference_row[None], sources, len(encoder.feature_names))
        )

    def compute_reasons(self, columns: Sequence[pd.Series], predicted_indices: Array) -> Reasons:
        """`columns` are nonempty, and in the order of `Encoder.feature_names`."""
        is_binary, blocks, start = len(self.rule.classes) == 2, [], 0
        classes = np.full(len(predicted_indices), self.rule.positive_index) if is_binary else predicted_indices
        for x in self.scorer.iter_matrices(columns):
            blocks.append(self._select_largest(self._attribute_rows(x, classes[start : (start := start + len(x))])))
        indices, contributions = map(np.concatenate, zip(*blocks))
        values, encoder = np.full(indices.shape, None, object), self.scorer.encoder
        for index in np.unique(indices):
            if (name := encoder.feature_names[index]) not in encoder.array_lengths:
                cells = np.nonzero(indices == index)
                values[cells] = _format_values(encoder, name, columns[index].iloc[cells[0]]).to_numpy(False)
        return Reasons(indices, values, contributions)

    def _select_largest(self, contributions: Array) -> tuple[Array, Array]:
        """Return the column indices and the values of the largest `contributions`, which this overwrites."""
        contributions, rows = np.ascontiguousarray(contributions, float), np.arange(len(contributions))
        indices = np.empty((len(rows), self.reason_count), np.int32)
        values = np.empty(indices.shape)
        for rank in range(self.reason_count):
            indices[:, rank] = largest = contributions.argmax(axis=1)
            values[:, rank], contributions[rows, largest] = contributions[rows, largest], -np.inf
        return indices, values


def _format_values(encoder: Encoder, name: str, column: pd.Series) -> pa.Array:
    """Format an input by its type in training, because Spark sends numbers as doubles and times as seconds."""
    type_name = encoder.get_input(name).type_name
    if encoder.takes_seconds(name):
        seconds = pa.array(np.floor(column.to_numpy(float, na_value=np.nan)), from_pandas=True).cast(pa.int64())
        times = seconds.cast(pa.timestamp("s"))
        text = (times.cast(pa.date32()) if type_name == "date" else times).cast(pa.string())
        return pc.binary_join_element_wise(text, "Z", "") if type_name == "timestamp" else text
    if name not in encoder.numeric_columns:
        return format_levels(column, name)
    numbers = pa.array(x := column.to_numpy(float, na_value=np.nan), from_pandas=True)
    is_integral = type_name in ("long", "integer") and not (np.abs(np.nan_to_num(x)) >= 2**53).any()
    if is_integral and not np.nan_to_num(x % 1).any():  # a large double would be formatted with an exponent
        numbers = numbers.cast(pa.int64())
    return numbers.cast({"boolean": pa.bool_(), "float": pa.float32()}.get(type_name, numbers.type)).cast(pa.string())
