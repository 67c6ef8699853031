"""Scores one row of Python values without building pandas columns, which would take longer than the model.

It converts only the usual values itself. For any other, `Encoder` gives the result or the error.
"""

import datetime as dt
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa

from imbal_spark.arrays import Array
from imbal_spark.inference.inputs import parse_time_zone
from imbal_spark.inference.predictors.single_row import create_row_predictor
from imbal_spark.inference.scorer import Scorer

_NUMBER_TYPES = (float, int, Decimal, np.floating, np.integer, np.bool_)
_INTEGER = re.compile(r"0|-?[1-9]\d*")


class RecordScorer:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, encoder = scorer, scorer.encoder
        self._predict_row = create_row_predictor(scorer.predictor)
        self._paths = {name: encoder.get_input(name).path for name in encoder.feature_names}
        self._time_names = set(filter(encoder.takes_seconds, encoder.feature_names))
        self._codes = {name: dict(zip(levels, range(len(levels)))) for name, levels in encoder.levels.items()}
        self._integer_categories = {n for n, levels in encoder.levels.items() if all(map(_INTEGER.fullmatch, levels))}
        self._derived_width = len(encoder.derivation.source_names)

    def compute_raw_scores(self, record: Mapping[str, Any], time_zone: str | None) -> Array | None:
        """Return [1, class], or None if `record` has a value that this class does not convert."""
        try:
            x = self._encode_record(record, time_zone or self.scorer.encoder.time_zone)
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        return None if np.isinf(x).any() else self._predict_row(x)

    def _encode_record(self, record: Mapping[str, Any], time_zone: str) -> Array:
        encoder, derivation = self.scorer.encoder, self.scorer.encoder.derivation
        values = {name: _select_value(record, name, path) for name, path in self._paths.items()}
        for name in self._time_names:
            values[name] = _convert_to_seconds(values[name], encoder.get_input(name).type_name, time_zone)
        inputs: dict[str, Any] = {name: [_convert_to_float(values[name])] for name in derivation.time_columns}
        inputs |= {name: pa.array([values[name]], pa.string()) for name in derivation.text_features}
        derivation.derive_features(inputs, derived := np.empty((1, self._derived_width)))
        parts: list[Any] = [
            [_convert_to_float(values[name]) for name in encoder.numeric_columns],
            *(np.array(values[name], float).reshape(length) for name, length in encoder.array_lengths.items()),
            derived[0],
            [self._find_code(name, values[name]) for name in encoder.levels],
        ]
        return np.concatenate(parts)[None]

    def _find_code(self, name: str, value: Any) -> float:
        encoder, codes = self.scorer.encoder, self._codes[name]
        if value is None:
            return math.nan
        if isinstance(value, bool | np.bool_):
            return codes[str(value).lower()]
        if isinstance(value, str) and not encoder.get_input(name).ignores_case:
            return codes.get(value, math.nan) if name in encoder.string_columns else codes[value]
        if not (isinstance(value, _NUMBER_TYPES) and value == int(value) and abs(value) < 2**53):  # type: ignore[operator]
            raise TypeError(value)
        return codes.get(str(int(value)), math.nan) if name in self._integer_categories else codes[str(int(value))]


def _select_value(record: Any, name: str, path: list[str]) -> Any:
    """Return the input `name`, with None for every kind of null."""
    for key in [name] if name in record else path:
        record = record[key]
        if record is None or record is pd.NA or record is pd.NaT or (isinstance(record, float) and math.isnan(record)):
            return None
    return record


def _convert_to_float(value: Any) -> float:
    if value is not None and not isinstance(value, _NUMBER_TYPES):
        raise TypeError(value)
    return math.nan if value is None else float(value)


def _convert_to_seconds(value: Any, type_name: str, time_zone: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) or type(value) is dt.date:
        value = dt.datetime.fromisoformat(str(value))
    if not isinstance(value, dt.datetime) or (value.tzinfo and type_name != "timestamp"):
        raise TypeError(value)
    if type_name != "timestamp":
        value = dt.datetime.combine(value.date(), dt.time() if type_name == "date" else value.time(), dt.UTC)
    elif not value.tzinfo:
        zone = ZoneInfo(zone) if isinstance(zone := parse_time_zone(time_zone), str) else zone
        value = dt.datetime.combine(value.date(), value.time(), zone)
        if value.utcoffset() != value.replace(fold=1).utcoffset():  # it is ambiguous, or does not exist
            raise ValueError(value)
    return value.timestamp()
