"""Encodes pandas columns as a feature matrix. The driver and the executors run the same code."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.derivation import Derivation, convert_to_strings
from imbal_spark.inference.inputs import InputColumn, convert_to_seconds, select_input

MAX_LEVELS = 250  # the most levels of a categorical feature that a base learner distinguishes


@dataclass(frozen=True)
class Encoder:
    """The matrix has the numeric columns, the elements of each array, the derived features, and the category codes.

    A null, and a level that is not in `levels`, become NaN.
    """

    numeric_columns: list[str]
    array_lengths: dict[str, int]
    levels: dict[str, list[str]]  # by categorical column, in descending order of frequency
    string_columns: list[str] = field(default_factory=list)  # categorical columns in which "1.1" and "1.10" differ
    derivation: Derivation = field(default_factory=Derivation)
    inputs: dict[str, InputColumn] = field(default_factory=dict)  # empty in a format-1 model
    time_zone: str = "UTC"  # of the session in training

    @property
    def feature_names(self) -> list[str]:
        """The input columns."""
        return [*self.numeric_columns, *self.array_lengths, *self.derivation.input_names, *self.levels]

    @property
    def source_names(self) -> list[str]:
        """The input column of each matrix column."""
        elements = (name for name, length in self.array_lengths.items() for _ in range(length))
        return [*self.numeric_columns, *elements, *self.derivation.source_names, *self.levels]

    @property
    def level_counts(self) -> list[int]:
        return [len(levels) for levels in self.levels.values()]

    @property
    def has_time_zone(self) -> bool:
        """Whether the conversion of an input may depend on a time zone."""
        return bool(self.derivation.time_features) or any(one.type_name == "timestamp" for one in self.inputs.values())

    def get_input(self, name: str) -> InputColumn:
        return self.inputs.get(name) or InputColumn([name])

    def takes_seconds(self, name: str) -> bool:
        """Return whether the input `name` is a time that must be converted to seconds since the epoch."""
        return name in self.derivation.time_columns or self.get_input(name).type_name == "timestamp"

    def select_inputs(self, frame: pd.DataFrame, time_zone: str | None = None) -> list[pd.Series]:
        """Return the argument of `encode_columns`. `time_zone` is that of naive times; None is the training zone."""
        columns = []
        for name in self.feature_names:
            column = select_input(frame, name, (stored := self.get_input(name)).path)
            if self.takes_seconds(name):
                column = convert_to_seconds(column, name, stored.type_name, time_zone or self.time_zone)
            columns.append(column)
        return columns

    def encode_columns(self, columns: Sequence[pd.Series]) -> Array:
        """Return the float64 feature matrix of `columns`, which are in the order of `feature_names`."""
        x, by_name = (
            np.empty((len(columns[0]), len(self.source_names)), order="F"),
            dict(zip(self.feature_names, columns)),
        )
        derived_start = len(self.numeric_columns) + sum(self.array_lengths.values())
        derived_end = x.shape[1] - len(self.levels)
        self.derivation.derive_features(by_name, x[:, derived_start:derived_end])
        for offset, names in ((0, [*self.numeric_columns, *self.array_lengths]), (derived_end, list(self.levels))):
            for name in names:
                width = self.array_lengths.get(name, 1)
                try:
                    x[:, offset : offset + width] = self._encode_column(name, by_name[name]).reshape(len(x), width)
                except (ValueError, TypeError, pa.ArrowException) as error:
                    raise ImbalSparkError(
                        f'Column "{name}" is incompatible with its type in training. {error}'
                    ) from error
                offset += width
        reject_infinite_values(np.isinf(x).sum(axis=0), self.source_names)
        return x

    def _encode_column(self, name: str, column: pd.Series) -> Array:
        if name in self.levels:
            was_string = name in self.string_columns and len(column) > 0
            is_string = was_string and isinstance(column.iloc[column.notna().argmax()], str | bytes)
            text = format_levels(column, name)
            text = pc.utf8_lower(text) if self.get_input(name).ignores_case else text
            return _find_level_codes(text, pa.array(self.levels[name], pa.string()), not is_string)
        if name in self.array_lengths:
            return convert_arrays_to_matrix(column, self.array_lengths[name], name)
        if column.dtype.kind in "mM":
            raise TypeError("It contains timestamps or durations instead of numbers.")
        return column.to_numpy(np.float64, na_value=np.nan)


def format_levels(column: pd.Series, name: str) -> pa.Array:
    """Return `column` as strings in Spark's format, for integers, floats, booleans and pandas categoricals alike."""
    text = convert_to_strings(values := pa.array(column, from_pandas=True), name)
    return pc.replace_substring_regex(text, r"\.0+$|(\.\d*?)0+$", r"\1") if pa.types.is_timestamp(values.type) else text


def _normalize_numbers(text: pa.Array) -> pa.Array:
    """Return the numeric value of each level, or null, so that "1.10" matches "1.1" and "True" matches "1"."""
    for literal, digit in (("true", "1"), ("false", "0")):
        text = pc.replace_substring_regex(text, f"(?i)^{literal}$", digit)
    is_number = pc.match_substring_regex(text, r"^-?\d+(\.\d+)?([eE][+-]?\d{1,2})?$")
    x = pc.if_else(is_number, text, None).cast(pa.float64()).to_numpy(False)
    x = np.where(np.abs(x) < 2**53, x, np.nan)  # larger integers collide in float64
    return pa.array(np.where(x == np.floor(x), x, x.astype(np.float32)), from_pandas=True)


def _normalize_dates(text: pa.Array) -> pa.Array:
    """Remove a time of 00:00:00, because pandas represents a date as a timestamp at midnight."""
    return pc.replace_substring_regex(text, " 00:00:00$", "")


def _find_level_codes(text: pa.Array, levels: pa.Array, matches_by_value: bool) -> Array:
    """Return the index of each string in `levels`, or NaN.

    With `matches_by_value`, unmatched strings are compared as numbers and as dates, because a column's type may
    change between training and scoring.
    """
    codes = np.array(pc.index_in(text, levels).to_numpy(False), float)
    for normalize in (_normalize_numbers, _normalize_dates) if matches_by_value else ():
        is_unmatched = np.isnan(codes) & text.is_valid().to_numpy(False)
        if is_unmatched.any() and (level_values := normalize(levels)).null_count < len(levels):
            values = normalize(pc.filter(text, is_unmatched))
            codes[is_unmatched] = pc.index_in(values, level_values, skip_nulls=True).to_numpy(False)
    return codes


def convert_lists_to_matrix(lists: pa.Array, length: int, name: str = "features") -> Array:
    """Return the Arrow list column `name` as [row, `length`]. A null list or element becomes NaN."""
    lengths = lists.value_lengths().fill_null(length).to_numpy()
    if (lengths != length).any():
        raise ImbalSparkError(
            f'Column "{name}" has a row of {lengths[lengths != length][0]:,} values where {length:,} are expected. '
            "All rows must have the same length."
        )
    values = lists.flatten()
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    non_null_rows = values.to_numpy(zero_copy_only=False).reshape(len(lists) - lists.null_count, length)
    if not lists.null_count:
        return non_null_rows
    matrix = np.full((len(lists), length), np.nan)
    matrix[lists.is_valid().to_numpy(zero_copy_only=False)] = non_null_rows
    return matrix


def convert_arrays_to_matrix(column: pd.Series, length: int, name: str) -> Array:
    """Return a pandas column of lists, NumPy arrays or Spark ML vector objects as [row, `length`]."""
    if hasattr(next(iter(column.dropna()), None), "toArray"):
        column = column.map(lambda vector: vector.toArray(), na_action="ignore")
    return convert_lists_to_matrix(pa.array(column, pa.list_(pa.float64()), from_pandas=True), length, name)


def convert_vectors_to_matrix(vectors: pd.DataFrame, length: int) -> Array:
    """`vectors` has the fields of Spark ML vectors in a pandas UDF: type (0 for sparse), size, indices and values."""
    is_sparse = (vectors["type"] == 0).to_numpy(bool, na_value=False)
    matrix = np.zeros((len(vectors), length))
    matrix[~is_sparse] = convert_arrays_to_matrix(vectors["values"][~is_sparse], length, "probability")
    if is_sparse.any():
        indices, values = (pa.array(vectors[name][is_sparse], pa.list_(pa.float64())) for name in ("indices", "values"))
        rows = np.flatnonzero(is_sparse)[indices.value_parent_indices().to_numpy()]
        matrix[rows, indices.flatten().to_numpy().astype(int)] = values.flatten().to_numpy()
    return matrix


def reject_infinite_values(infinite_counts: Array, source_names: list[str]) -> None:
    """Raise `ImbalSparkError` if any count is nonzero. Both arguments have one element for each matrix column."""
    counts = Counter[str]()
    for index in np.flatnonzero(infinite_counts):
        counts[source_names[index]] += int(infinite_counts[index])
    if counts:
        raise ImbalSparkError(
            " ".join(f'Column "{name}" has {n:,} infinite value{"s" * (n > 1)}.' for name, n in counts.most_common(5))
            + " Filter or replace them, or omit the column from feature_cols."
        )
