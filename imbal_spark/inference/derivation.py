"""Derives numeric features from times and from text. The learners and the neighbor search run this same code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError

SECONDS_PER_DAY = 86_400
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0


@dataclass(frozen=True)
class TimeFeature:
    """`kind` is "hour" or "weekday" of `column`, or "days" from `column` to `end_column`."""

    kind: str
    column: str
    end_column: str | None = None
    source: str | None = None  # the column to which a difference is attributed

    @property
    def name(self) -> str:
        return f"days({self.column}, {self.end_column})" if self.end_column else f"{self.kind}({self.column})"

    def compute_values(self, columns: Mapping[str, Any]) -> Array:
        """`columns` has each time as seconds since the epoch."""
        seconds = np.asarray(columns[self.column], float)
        if self.end_column:
            return (np.asarray(columns[self.end_column], float) - seconds) / SECONDS_PER_DAY
        if self.kind == "hour":
            return np.floor(seconds / 3600) % 24
        return (np.floor(seconds / SECONDS_PER_DAY) + _EPOCH_WEEKDAY) % 7


@dataclass(frozen=True)
class TextFeatures:
    """An indicator for each token in `vocabulary`, and `bucket_count` indicators into which other words are hashed."""

    vocabulary: list[str]
    bucket_count: int

    @property
    def width(self) -> int:
        return len(self.vocabulary) + self.bucket_count

    def compute_values(self, text: pa.Array) -> Array:
        if len(text) == 1 and (value := text[0].as_py() or "").isascii():  # without Arrow's fixed cost per call
            row_tokens = set(re.findall("[a-z0-9]+", value.lower()))
            words = np.array([token for token in row_tokens.difference(self.vocabulary) if token.isalpha()], object)
            row = np.array([[token in row_tokens for token in self.vocabulary] + [False] * self.bucket_count], bool)
            row[0, self._hash_words(words) if self.bucket_count and len(words) else []] = True
            return row
        row_indices, tokens = split_tokens(text)
        distinct = tokens.dictionary
        indices = pc.index_in(distinct, pa.array(self.vocabulary, pa.string())).fill_null(-1).to_numpy().copy()
        if self.bucket_count:
            is_hashed = (indices < 0) & pc.utf8_is_alpha(distinct).to_numpy(False)
            indices[is_hashed] = self._hash_words(distinct.filter(is_hashed).to_numpy(False))
        indicators = np.zeros((len(text), self.width + 1), bool)  # the last column receives the ignored tokens
        indicators[row_indices, indices[tokens.indices.to_numpy()]] = True
        return indicators[:, :-1]

    def _hash_words(self, words: Array) -> Array:
        return len(self.vocabulary) + pd.util.hash_array(words, categorize=False) % self.bucket_count


def split_tokens(text: pa.Array) -> tuple[Array, pa.DictionaryArray]:
    """Return the row index and the lower-case value of each run of letters and digits in `text`."""
    lists = pc.ascii_split_whitespace(pc.replace_substring_regex(pc.utf8_lower(text), r"[^\pL\pM\pN ]+", " "))
    is_token = pc.not_equal(tokens := lists.flatten(), "")
    return lists.value_parent_indices().filter(is_token).to_numpy(), tokens.filter(is_token).dictionary_encode()


def convert_to_strings(column: Any, name: str) -> pa.Array:
    """Return a pandas or Arrow column of strings, or of their UTF-8 bytes, as an Arrow string array."""
    values = column if isinstance(column, pa.Array | pa.ChunkedArray) else pa.array(column, from_pandas=True)
    try:
        strings = values.cast(pa.string())
        return strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings
    except pa.ArrowInvalid as error:
        raise ImbalSparkError(
            f'Column "{name}" has a value that is not valid UTF-8. Decode it with its own character set, or add the '
            "column to exclude_cols."
        ) from error


@dataclass(frozen=True)
class Derivation:
    """The derived features of a table: those of its times, and then those of each text column."""

    time_features: list[TimeFeature] = field(default_factory=list)
    text_features: dict[str, TextFeatures] = field(default_factory=dict)

    @property
    def time_columns(self) -> list[str]:
        return list(dict.fromkeys(name for f in self.time_features for name in (f.column, f.end_column) if name))

    @property
    def input_names(self) -> list[str]:
        return [*self.time_columns, *self.text_features]

    @property
    def source_names(self) -> list[str]:
        """The column to which each feature is attributed."""
        texts = (name for name, features in self.text_features.items() for _ in range(features.width))
        return [*(feature.source or feature.column for feature in self.time_features), *texts]

    @property
    def feature_names(self) -> list[str]:
        names = [feature.name for feature in self.time_features]
        for name, features in self.text_features.items():
            names += [f"{name} has {token!r}" for token in features.vocabulary]
            names += [f"{name} has a word of bucket {index}" for index in range(features.bucket_count)]
        return names

    def derive_features(self, columns: Mapping[str, Any], output: Array) -> None:
        """Fill `output`, which is [row, feature]. `columns` has each of `input_names`, with times in seconds."""
        for index, feature in enumerate(self.time_features):
            output[:, index] = feature.compute_values(columns)
        offset = len(self.time_features)
        for name, features in self.text_features.items():
            output[:, offset : offset + features.width] = features.compute_values(
                convert_to_strings(columns[name], name)
            )
            offset += features.width
