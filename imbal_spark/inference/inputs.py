"""The input schema that a model stores, and the selection of those inputs from a pandas frame."""

import datetime as dt
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from imbal_spark.errors import ImbalSparkError, create_unknown_name_error

FEATURE_CATEGORY = "feature column of the model:"


@dataclass(frozen=True)
class InputColumn:
    """A column, or a field of a struct column, as it was in training."""

    path: list[str]  # the column, and then the field at each depth
    type_name: str = ""  # Spark's; a format-1 model has none
    ignores_case: bool = False  # because of its collation
    index_levels: list[str] = field(default_factory=list)  # the value of each index, from Spark ML's metadata
    slot_names: list[str] = field(default_factory=list)  # of a vector, from Spark ML's metadata
    slot_levels: dict[int, list[str]] = field(default_factory=dict)  # `index_levels`, by slot


def resolve_name(name: str, candidates: Iterable[object]) -> str:
    """Return `name` if it is among `candidates`, and otherwise the only one that differs from it in case alone."""
    names = [candidate for candidate in candidates if isinstance(candidate, str)]
    matches = [name] if name in names else [candidate for candidate in names if candidate.lower() == name.lower()]
    if len(matches) != 1:
        raise create_unknown_name_error(FEATURE_CATEGORY, name, names)
    return matches[0]


def select_input(frame: pd.DataFrame, name: str, path: list[str]) -> pd.Series:
    """Return the input `name`. A struct is a column of dicts or Spark rows, or is flattened to dotted names."""
    if name in frame.columns:
        return frame[name]
    column = frame[resolve_name(path[0], frame.columns)]
    if len(path) == 1:
        return column
    if hasattr(next(iter(column.dropna()), None), "asDict"):
        column = column.map(lambda row: row.asDict(recursive=True), na_action="ignore")
    values = pa.array(column, from_pandas=True)
    for field_name in path[1:]:
        if pa.types.is_null(values.type):
            break
        if not pa.types.is_struct(values.type):
            raise ImbalSparkError(f'Column "{path[0]}" must contain dicts, because the model reads "{name}".')
        names = [struct_field.name for struct_field in values.type]
        values = values.flatten()[names.index(resolve_name(field_name, names))]
    return values.to_pandas()


def parse_time_zone(zone_id: str) -> dt.timezone | str:
    """Spark takes offsets in more forms than pandas does, such as "GMT+8"."""
    if match := re.fullmatch(r"(?:GMT|UTC?)?([+-])(\d\d?):?(\d\d)?", "+0" if zone_id == "Z" else zone_id):
        return dt.timezone(int(f"{match[1]}1") * dt.timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))
    return zone_id


def convert_to_seconds(column: pd.Series, name: str, type_name: str, time_zone: str) -> pd.Series:
    """Return the times in `column` as seconds since the epoch, after the cast to `type_name` that Spark would make.

    `time_zone` is that of times which have none, as those from `toPandas`.
    """
    try:
        if pd.api.types.is_numeric_dtype(column) and column.notna().any():
            raise TypeError("It contains numbers.")
        values = pa.array(column, from_pandas=True)
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type) or values.null_count == len(values):
            values = pa.array(pd.to_datetime(column))
        # Arrow converts years that nanoseconds cannot represent, such as the 9999 of an open-ended period.
        source_zone = getattr(values.type, "tz", None)
        times = values.cast(pa.timestamp("us", source_zone), safe=False).to_numpy(False)
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise ImbalSparkError(f'Column "{name}" must contain times, as in training. {error}') from error
    if (type_name == "timestamp") != bool(source_zone):
        zone = parse_time_zone(time_zone)
        index = pd.DatetimeIndex(np.clip(times, np.datetime64("1700-01-01", "us"), np.datetime64("2200-01-01", "us")))
        if source_zone:
            shifted = index.tz_localize("UTC").tz_convert(zone).tz_localize(None)
        else:
            shifted = index.tz_localize(zone, ambiguous=False, nonexistent="shift_forward").tz_convert(None)
        times = times + (shifted - index).to_numpy().astype("timedelta64[us]")
    times = times.astype("datetime64[D]") if type_name == "date" else times
    return pd.Series((times - np.datetime64(0, "us")) / np.timedelta64(1, "s"))
