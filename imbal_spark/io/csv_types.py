"""Classify every CSV cell, choose each column's type from the counts, and convert the cells."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.io.csv_times import MONTHS, TIME_FORMATS, compile_time_pattern, load_zone, parse_time

_MONTH = f"({'|'.join(MONTHS)})[a-z]*"
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|"
_DATE += rf"\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})"
_ORDERS = {"dmy": r"(1[3-9]|[23]\d)[-/.]\d\d?[-/.]\d{4}", "mdy": r"\d\d?[-/.](1[3-9]|[23]\d)[-/.]\d{4}"}
_SHAPE_TABLE = bytes.maketrans(b"23456789", b"11111111")  # no kind distinguishes these digits
_POINT = r"[+-]?(((\d+|[1-9]\d?\d?(,\d{3})+)(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)"
_COMMA = r"[+-]?(((\d+|[1-9]\d?\d?(\.\d{3})+)(,\d+)?|,\d+)(e[+-]?\d+)?|inf|infinity)"
_NUMBER = f"{_POINT}|{_COMMA}"
_KINDS = {  # a cell has the first kind that it matches, or else "text"
    "integer": r"[+-]?(0|[1-9]\d{0,17})|[+-]\d{1,18}",
    "point or thousands": r"[+-]?[1-9]\d?\d?\.\d{3}",
    "comma or thousands": r"[+-]?[1-9]\d?\d?,\d{3}",
    "code": r"[+-]?\d+",
    "padded": r"0\d\d?\.\d+",
    "power": r"[+-]?(\d+e[+-]?\d+|inf|infinity)",
    "grouped point": r"[+-]?[1-9]\d?\d?(,\d{3})+(\.\d*)?",
    "grouped comma": r"[+-]?[1-9]\d?\d?(\.\d{3})+(,\d+)?",
    "point": _POINT,
    "missing": r"|na|n/a|n\.a\.|#n/a|<na>|nan|\(?null\)?|none|nil|missing|\\n|0000-00-00|#div/0!|#value!|[?.]|-+|"
    + "\N{EN DASH}",
    "comma": _COMMA,
    "boolean": "true|false",
    "date": _DATE,
    "timestamp": _DATE + r"[T ]\d\d?:[\d:.]+( ?[ap]m)?",
    "zoned": _DATE + r"[T ]\d\d?:[\d:.]+ ?(z|utc|[+-][\d:]+)",
    "multiline": r"(?s).*\n.*",
    "formatted": r"[-+(\x{2212}]?\p{Sc}? ?-?\d{1,3}([,.'\p{Zs}]?\d{3})*([.,]\d+)? ?[%\p{Sc}]?\)?",  # $5, 12%, 1 000
}
_MARKS = {"point": ".", "padded": ".", "grouped point": ".", "comma": ",", "grouped comma": ","}
_UNSURE_MARKS = {"point or thousands": ".", "comma or thousands": ","}
_NUMBERS, _TIMES = {"integer", "power", *_MARKS, *_UNSURE_MARKS}, {"date", "timestamp", "zoned"}
# Inference takes the first type that accepts every kind in the column.
_TYPES = {"long": T.LongType(), "double": T.DoubleType(), "boolean": T.BooleanType(), "date": T.DateType()}
_TYPES |= {"timestamp": T.TimestampType(), "string": T.StringType()}
_ACCEPTED: dict[Any, set[str]] = dict(zip(_TYPES.values(), [{"integer"}, _NUMBERS, {"boolean"}, {"date"}, _TIMES]))
_ACCEPTED[T.TimestampNTZType()] = _TIMES - {"zoned"}
_ARROW_ALIASES = {"byte": "int8", "short": "int16", "integer": "int32", "long": "int64"}


class CsvColumn(NamedTuple):
    name: str
    data_type: T.DataType | None  # None drops the column
    reading: str  # the decimal mark, the date order ("dmy" or "mdy"), or "exact" for values that a job wrote


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or a spelling of null."""
    return any(re.fullmatch(_KINDS[kind], cell, re.IGNORECASE) for kind in ("point", "comma", "missing", *_TIMES))


def _trim_cells(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim(cells.fill_null(""), " \t\N{NO-BREAK SPACE}")


def _match_cells(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"(?i)^(?:{pattern})$")


def profile_cells(columns: list[pa.Array], sep: str, options: dict[str, str]) -> list[pa.Array]:
    """Group the cells by column position, kind and length. Return these keys, the counts and an example of each."""
    cells, positions = pa.concat_arrays(columns), np.arange(len(columns)).repeat(len(columns[0]))
    patterns = dict(_KINDS)
    for kind in (kind for kind in _TIMES if f"{kind}Format" in options):
        patterns[kind] += "|" + compile_time_pattern(options[f"{kind}Format"]).pattern
    kinds, text = [*patterns, "text", "merged rows"], _trim_cells(cells)
    _, offsets, data = text.buffers()
    shape_data = pa.py_buffer(data.to_pybytes().translate(_SHAPE_TABLE))
    shapes = pa.StringArray.from_buffers(len(text), offsets, shape_data).dictionary_encode()
    matches = [np.asarray(_match_cells(shapes.dictionary, pattern)) for pattern in patterns.values()]
    codes = np.select(matches, range(len(patterns)), default=kinds.index("text"))[np.asarray(shapes.indices)]
    if options.get("multiLine") != "true":  # two stray quotes make one valid cell, with a row's separators per line
        indexes = np.flatnonzero(codes == kinds.index("multiline"))
        sep_counts, break_counts = (np.asarray(pc.count_substring(cells.take(indexes), mark)) for mark in (sep, "\n"))
        codes[indexes[sep_counts == break_counts * (len(columns) - 1)]] = kinds.index("merged rows")
    keys = {"position": positions, "code": codes, "length": np.minimum(pc.utf8_length(text), 20)}
    groups = pa.table({**keys, "text": text}).group_by(list(keys)).aggregate([("text", "count"), ("text", "min")])
    examples, group_kinds = pc.utf8_slice_codeunits(groups["text_min"], 0, 80), pa.array(kinds).take(groups["code"])
    return [groups["position"], group_kinds, groups["length"], groups["text_count"], examples]


def find_reading(cells: pa.Array, expected: T.DataType | None) -> str:
    """Return the order that a day above 12 shows, or "lossy" if the type `expected` would change a number, or ""."""
    for order, pattern in _ORDERS.items():
        if pc.any(_match_cells(cells, rf"\s*{pattern}.*")).as_py():
            return order
    if isinstance(expected, T.DoubleType):
        return "lossy" if pc.any(_match_cells(cells, r"\s*[+-]?\d{16,}\s*")).as_py() else ""
    if not isinstance(expected, T.NumericType):
        return ""
    text = pc.replace_substring((text := _trim_cells(cells)).filter(_match_cells(text, _NUMBER)), ",", ".")
    with suppress(ValueError):
        if _cast_text(text, expected).cast("string").cast("double").equals(text.cast("double")):
            return ""
    return "lossy"


def convert_cells(cells: pa.Array, column: CsvColumn, options: dict[str, str]) -> pa.Array:
    """Return `cells` in the column's type. Raises ValueError for a number or a date that does not fit it."""
    if isinstance(column.data_type, T.StringType | None):
        return cells
    if not isinstance(column.data_type, T.NumericType | T.BooleanType):
        return _convert_times(_trim_cells(cells), column, options)
    if column.reading == "exact":
        return _cast_text(cells, column.data_type)
    text = _trim_cells(cells)
    if column.data_type == T.BooleanType():
        return pc.if_else(_match_cells(text, _KINDS["boolean"]), text, None).cast("bool")
    pattern, grouping_mark = (_COMMA, ".") if column.reading == "," else (_POINT, ",")
    others = text.filter(pc.invert(is_number := _match_cells(text, pattern)))
    for cell in others.filter(_match_cells(others, _NUMBER)):
        raise ValueError(f"'{cell}' does not have the decimal mark {column.reading!r}")
    text = pc.replace_substring(pc.if_else(is_number, text, None), grouping_mark, "")
    return _cast_text(pc.replace_substring(text, ",", "."), column.data_type)


def _convert_times(text: pa.Array, column: CsvColumn, options: dict[str, str]) -> pa.Array:
    distinct = pc.if_else(_match_cells(text, _KINDS["missing"]), None, text).dictionary_encode()
    patterns = [options[key] for key in TIME_FORMATS if key in options]
    times = [parse_time(cell, patterns, column.reading) for cell in distinct.dictionary.to_pylist()]
    arrow_type = pa.date32() if column.data_type == T.DateType() else pa.timestamp("us")
    if column.data_type == T.TimestampType():
        zone, arrow_type = load_zone(options.get("writerTimeZone", options["timeZone"])), pa.timestamp("us", "UTC")
        times = [datetime.combine(time, time.time(), time.tzinfo or zone) for time in times]
    return pa.array(times, arrow_type).take(distinct.indices)


def _cast_text(text: pa.Array, data_type: T.DataType) -> pa.Array:
    if isinstance(data_type, T.DecimalType):
        return text.cast(pa.decimal128(data_type.precision, data_type.scale))
    if isinstance(data_type, T.IntegralType):
        text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
    return text.cast(_ARROW_ALIASES.get(data_type.typeName(), data_type.typeName()))


def choose_columns(
    profile: list[Any], declared: dict[str, str], expected: dict[str, T.DataType], options: dict[str, str]
) -> list[CsvColumn]:
    """Verify that all files have one header, and choose each column's type from the rows of the profile."""
    columns: dict[str, list[Any]] = {}
    for _, group in groupby(sorted(profile, key=lambda row: (row.position, row.path)), lambda row: row.position):
        first, *_ = rows = list(group)
        if other := next((r for r in rows if (r.name, r.column_count) != (first.name, first.column_count)), None):
            raise ImbalSparkError(
                f'The headers differ: {first.path} has "{first.name}" and {first.column_count} columns, where '
                f'{other.path} has "{other.name}" and {other.column_count}. Give all files the same header.'
            )
        if columns.setdefault(first.name.lower(), rows) is not rows:
            raise ImbalSparkError(f'{first.path} has two columns named "{first.name}". Rename one.')
    if not columns:
        raise ImbalSparkError("The CSV input is empty. Check the source.")
    columns = {rows[0].name: rows for rows in columns.values()}
    for name, type_name in declared.items():
        check_choice("column in input.types:", name, columns)
        check_choice(f"input.types.{name}", type_name, _TYPES)
    types = {name: _choose_type(rows, declared.get(name), expected.get(name.lower())) for name, rows in columns.items()}
    numeric = [row for name, rows in columns.items() if isinstance(types[name], T.NumericType) for row in rows]
    kinds = {row.kind for row in numeric} & set(_MARKS)
    return [
        CsvColumn(name, types[name], _choose_reading(rows, types[name], kinds, options))
        for name, rows in columns.items()
    ]


def _choose_type(rows: list[Any], declared: str | None, expected: T.DataType | None) -> T.DataType | None:
    """Return the declared type, else the expected type if it loses nothing, else the inferred type."""
    is_unnamed_last = rows[0].name == f"_c{rows[0].column_count - 1}"
    rows = [row for row in rows if row.kind != "missing"]
    counts = Counter({kind: sum(row.cell_count for row in rows if row.kind == kind) for kind in {r.kind for r in rows}})
    kinds, target = set(counts), _TYPES[declared] if declared else expected
    accepted = _NUMBERS | {"code"} if isinstance(target, T.NumericType) else _ACCEPTED.get(target, set())
    if 0 < counts["merged rows"] < counts.total() / 2 and not counts["multiline"]:
        advice = "Remove the stray quotes around it, or set input.options.multiLine=true if it is one cell."
        raise _build_cell_error(rows, {"merged rows"}, f"which looks like several rows. {advice}")
    if declared in ("long", "double", "boolean") and kinds and not kinds & accepted:
        raise _build_cell_error(rows, kinds, f"and no cell that reads as {declared}. Change input.types.")
    is_lossless = accepted and kinds <= accepted and all(row.reading != "lossy" for row in rows)
    if declared or is_lossless or target == T.StringType():
        return target
    if not kinds:
        return None if is_unnamed_last else T.DoubleType()  # None: each line ends in a separator
    # Leading zeros mark codes, unless they pad amounts to one width or are rare among numbers of other lengths.
    is_code = counts["code"] > counts.total() / 20 or (counts["code"] and len({row.length for row in rows}) == 1)
    if is_code or len({row.length for row in rows if row.kind == "padded"}) > 1:
        return T.StringType()
    inferred = next((data_type for data_type in _TYPES.values() if kinds <= _ACCEPTED.get(data_type, kinds)), None)
    if inferred == T.StringType() and sum(counts[kind] for kind in (*_NUMBERS, "formatted")) >= 0.6 * counts.total():
        advice = "Fix it, or set the column's input.types to string, or to double to read such cells as null."
        raise _build_cell_error(rows, kinds - _NUMBERS, f"but looks numeric. {advice}")
    return inferred


def _choose_reading(
    rows: list[Any], data_type: T.DataType | None, file_kinds: set[str], options: dict[str, str]
) -> str:
    """Return a column's decimal mark or date order. `file_kinds` are the kinds of number in all columns."""
    if isinstance(data_type, T.NumericType):
        unsure = {_UNSURE_MARKS[row.kind] for row in rows if row.kind in _UNSURE_MARKS}
        likely = {_MARKS[kind] for kind in file_kinds} or {"," if rows[0].sep == ";" and "." in unsure else "."}
        if not file_kinds & {"grouped point", "grouped comma"}:
            likely |= unsure  # without a thousands separator elsewhere, 52.520 beside 2,5 is ambiguous
        marks = {_MARKS[row.kind] for row in rows if row.kind in _MARKS} or (likely if unsure else set())
        if len(marks) > 1 and "decimal" not in options:
            advice = 'Set input.options.decimal to "." or ",".'
            raise _build_cell_error(rows, {*_MARKS, *_UNSURE_MARKS}, f"whose decimal mark is ambiguous. {advice}")
        return options.get("decimal") or min(marks, default=".")
    return min({row.reading for row in rows} & _ORDERS.keys(), default="")


def _build_cell_error(rows: list[Any], kinds: set[str], reason: str) -> ImbalSparkError:
    row = min((row for row in rows if row.kind in kinds), key=lambda row: (row.cell_count, row.example))
    return ImbalSparkError(f'Column "{row.name}" of {row.path} has {row.example!r}, {reason}')
