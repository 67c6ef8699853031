"""A CSV file is read with its values, or refused with the cause. These tests need no Spark session."""

import csv
import datetime as dt
import io
from decimal import Decimal
from types import SimpleNamespace

import pytest
from helpers import expect_error
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io import csv_parser
from imbal_spark.io.csv_options import normalize_read_options
from imbal_spark.io.csv_parser import MAX_COLUMNS, MAX_ROW_CHARACTERS, CsvFile
from imbal_spark.io.csv_reader import convert_file, profile_file
from imbal_spark.io.csv_types import choose_columns

CLEAN = """amount,n,zip,country,day,label
1.5,1,00123,NA,2024-01-01,yes
,2,04500,"Côte d'Ivoire, West",2024-01-02,no
-20.25,,99999,DE,2024-01-03,no
"""
ROWS = [
    (1.5, 1, "00123", "NA", dt.date(2024, 1, 1), "yes"),
    (None, 2, "04500", "Côte d'Ivoire, West", dt.date(2024, 1, 2), "no"),
    (-20.25, None, "99999", "DE", dt.date(2024, 1, 3), "no"),
]


def read_files(*contents, types=None, expected=None, **options):
    """Run both passes of `read_csv` on the contents of t0.csv, t1.csv, ... Return the names, rows and types."""
    options, profile, rows = normalize_read_options({"timeZone": "UTC", **options}), [], []
    files = [content.encode() if isinstance(content, str) else content for content in contents]
    files = {f"t{index}.csv": [data.removesuffix(b"\n") + b"\n"] for index, data in enumerate(files)}
    for path, chunks in files.items():
        for batch in profile_file(CsvFile(path, chunks, options, []), expected or {}):
            profile += [SimpleNamespace(**row) for row in batch.to_pylist()]
    columns = choose_columns(profile, types or {}, expected or {}, options)
    for path, chunks in files.items():
        for arrays in convert_file(CsvFile(path, chunks, options, []), columns):
            rows += zip(*(array.to_pylist() for array in arrays))
    columns = [column for column in columns if column.data_type]
    return SimpleNamespace(names=[c.name for c in columns], rows=rows, types=[c.data_type for c in columns])


def read_column(*cells, **arguments):
    """Read `cells` as the column "v" of a tab-separated file."""
    table = read_files("id\tv\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells)), **arguments)
    return [row[1] for row in table.rows]


def replace_separator(sep):
    return CLEAN.replace(",", sep).replace(f"{sep} West", ", West")


def make_utc(*fields):
    return dt.datetime(*fields, tzinfo=dt.UTC)


VARIANTS = {
    "clean": CLEAN,
    "tabs": replace_separator("\t"),
    "Ctrl-A": replace_separator("\x01"),
    "decimal commas": replace_separator(";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CRLF further down": CLEAN.replace("no\n", "no\r\n"),
    "LF further down": CLEAN.replace("\n", "\r\n", 2),
    "space after separator": replace_separator(", "),
    "spaced, quoted and trailing": replace_separator(", ").replace("zip", '"zip"').replace("\n", ",\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "title": "Sales report\n\n" + CLEAN,
    "padded title": "Sales report,,,,,\n,,,,,\n" + CLEAN,
    "remark": "# exported 2024-01-01, by ops, v2\n" + CLEAN,
    "blank rows": CLEAN.replace("yes\n", 'yes\n\n,,,,,\n  \n"","","","","",""\n') + "\n\n",
    "repeated header": CLEAN.replace("yes\n", "yes\n" + CLEAN.split()[0] + "\n"),
    "missing": CLEAN.replace("\n,2", "\n#N/A,2").replace("25,,", "25, ? ,"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_is_read_like_the_clean_file(name):
    table = read_files(VARIANTS[name])
    assert repr((table.names, table.rows)) == repr((CLEAN.split()[0].split(","), ROWS))


@pytest.mark.parametrize("encoding", ["ISO-8859-1", "UTF-16", "UTF-16LE", "UTF-16BE"])
def test_encoding_option(encoding):
    assert read_files(CLEAN.encode(encoding), charset=encoding).rows == ROWS
    with expect_error("t0.csv is not UTF-8", "input.options.encoding"):
        read_files(CLEAN.encode(encoding))


def test_no_header_and_single_quotes():
    table = read_files("0.5,2,'-1'\n0.25,3,'1'\n")
    assert (table.names, table.rows) == (["_c0", "_c1", "_c2"], [(0.5, 2, -1), (0.25, 3, 1)])


READABLE = {
    "apostrophes": ("a,b\n1,'90s\n2,x\n3,kids'\n", [(1, "'90s"), (2, "x"), (3, "kids'")]),
    "decimal commas without a header": ("1,5;2,25;0\n3,5;4,75;1\n", [(1.5, 2.25, 0), (3.5, 4.75, 1)]),
    "null in the first row": ("?,1.5,0\n2,2.5,1\n3,3.5,1\n", [(None, 1.5, 0), (2, 2.5, 1), (3, 3.5, 1)]),
    "pandas header": ("0,1,2\n7,8,1\n9,5,0\n", [(7, 8, 1), (9, 5, 0)]),
    "pandas index": (",a\n0,x\n1,y\n", [(0, "x"), (1, "y")]),
    "codes": ("a,b\n01.10,0000-00-00\n02.3,2024-01-01\n", [("01.10", None), ("02.3", dt.date(2024, 1, 1))]),
    "line break": ('a,b\n1,"two\nlines ""quoted"""\n2,x\n', [(1, 'two\nlines "quoted"'), (2, "x")]),
    "line endings in a cell": ('a,b\r\n1,"x\r\n\r\ny\rz\n,\na,b\n"\n', [(1, "x\r\n\r\ny\rz\n,\na,b\n")]),
    "backslash escape": ('a,b\n1,"say \\"hi\\", ok"\n2,x\n', [(1, 'say "hi", ok'), (2, "x")]),
    "backslash in a cell": ('a,b\n1,"C:\\"\n2,"x\\\\y"\n', [(1, "C:\\"), (2, "x\\\\y")]),
    "remark as wide as the table": ("# exported 2024-01-01, by ops, v2\na,b,c\n1,2,3\n", [(1, 2, 3)]),
    "140 kB cell": (f"a,b\n1,{'x' * 140_000}\n2,y\n", [(1, "x" * 140_000), (2, "y")]),
    "1,500 line breaks": ("a,b\n" + '1,"x,\ny"\n' * 1500, [(1, "x,\ny")] * 1500),
    "first quote after line 2,000": ("a,b\n" + "1,x\n" * 2500 + '2,"y, z"\n', [(1, "x")] * 2500 + [(2, "y, z")]),
    "mark confirmed by another column": ("a;b\n1,500;2,5\n", [(1.5, 2.5)]),
    "thousands separator in another column": ("a;b\n1,500;1,234.5\n", [(1500.0, 1234.5)]),
    "escape that escapes nothing": ('a,b\n1,"C:\\temp \\"x\\" \\\\y"\n', [(1, 'C:\\temp "x" \\y')]),
    "header only": ("a,b\n", []),
}


@pytest.mark.parametrize("name", READABLE)
def test_file_is_read(name):
    content, expected_rows = READABLE[name]
    assert read_files(content).rows == expected_rows


def make_rows(**damaged):
    return "id,note\n" + "".join(f"{n},{damaged.get(f'row{n}', 'ok')}\n" for n in range(1, 101))


REFUSED = {
    "unclosed quote": (make_rows(row21='"oops'), ["t0.csv", "line 22", "unclosed", "oops"]),
    "two opening quotes": (make_rows(row21='"oops', row40='"again'), ["t0.csv", "line 22", "stray quote"]),
    "two matching stray quotes": (make_rows(row21='"oops', row40='5"'), ['"note"', "oops", "several rows"]),
    "unclosed quote in the header": ('a,"b\n1,x\n', ["t0.csv", "quote"]),
    "line number": ('Title\r\na,b,c\r\n1,2,"x\r\ny"\r\n\r\n3,4\r\n', ["line 6", "3 cells", "'3,4'"]),
    "surplus cell": ("a,b\n" + "1,x\n" * 3000 + "2,y,z\n", ["line 3,002", "2 cells", "2,y,z"]),
    "surplus empty cell": ("name,city,note\nAl,Rome,x\nSmith, Jo,Oslo,\n", ["line 3", "3 cells"]),
    "ragged row with another separator": ("a|b|c\nx||y\tz|w\n", ["line 2", "3 cells"]),
    "long row": (f"a,b\n1,x\n2,{'y' * MAX_ROW_CHARACTERS}\n", ["line 3", "2,000,000 characters"]),
    "unit": ("a,b\n1,x\n2,y\n3,x\n4 kg,y\n", ['"a"', "4 kg", "looks numeric", "input.types"]),
    "currency": ("a,b\n$1.50,x\n$2,y\n", ['"a"', "$", "looks numeric"]),
    "thousands": ("a;b\n1,500;x\n2,250;y\n", ["1,500", "input.options.decimal"]),
    "point beside comma": ("latitude;price\n52.520;2,5\n", ['"latitude"', "52.520", "ambiguous"]),
    "comma beside point": ("count;price\n1,500;2.5\n", ['"count"', "1,500", "ambiguous"]),
    "both marks in a column": ("a;b\n1.5;x\n2,5;y\n", ['"a"', "ambiguous"]),
    "invalid date": ("a,b\n1,2024-02-28\n2,2024-02-30\n", ['"b"', "t0.csv", "2024-02-30", "not a valid date"]),
    "ambiguous date": ("a,b\n1,01/02/2024\n2,15 Mar 2024\n", ['"b"', "01/02/2024", "two ways", "dateFormat"]),
    "both date orders": ("a,b\n1,13/02/2024\n2,02/14/2024\n", ['"b"', "02/14/2024", "dateFormat"]),
    "two-digit year": ("a,b\n1,28/03/24\n", ['"b"', "28/03/24", "dateFormat"]),
    "recurring first row": ("x,y\nu,v\nx,y\n", ["t0.csv", "recurs", "input.options.header"]),
    "duplicate names": ("a,A\n1,2\n", ["two columns", "Rename"]),
    "one column": ("a\n1\n", ["t0.csv", "2 to 5,000 columns"]),
    "empty": ("\n", ["t0.csv is empty"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_file_is_refused_with_its_cause(name):
    content, fragments = REFUSED[name]
    with expect_error(*fragments) as error:
        read_files(content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("cells", "expected_values"),
    [
        (["0002.37", "0150.00", "1200.50"], [2.37, 150.0, 1200.5]),
        (["02.37", "15.00"], [2.37, 15.0]),
        (["0002,37", "-002,50"], [2.37, -2.5]),
        (["1.234,5", "1.500"], [1234.5, 1500.0]),
        (["1,234.5", "1e3", "-inf"], [1234.5, 1000.0, float("-inf")]),
        (["9007199254740993", "NaN"], [9007199254740993, None]),
        (["TRUE", "false", ""], [True, False, None]),
        (["2024/01/15", "2024/2/1"], [dt.date(2024, 1, 15), dt.date(2024, 2, 1)]),
        (["28/03/2024", "01/02/2024"], [dt.date(2024, 3, 28), dt.date(2024, 2, 1)]),
        (["03/28/2024", "01/02/2024"], [dt.date(2024, 3, 28), dt.date(2024, 1, 2)]),
        (["15 Jan 2024", "March 5, 2024"], [dt.date(2024, 1, 15), dt.date(2024, 3, 5)]),
        (["28.03.2024 1:05 PM", "29.03.2024"], [make_utc(2024, 3, 28, 13, 5), make_utc(2024, 3, 29)]),
        (
            ["2024-01-01T10:00+02:00", "2024-01-01 10:00:00.5"],
            [make_utc(2024, 1, 1, 8), make_utc(2024, 1, 1, 10, 0, 0, 500000)],
        ),
    ],
)
def test_column_type_is_inferred(cells, expected_values):
    values = read_column(*cells)
    assert (values, list(map(type, values))) == (expected_values, list(map(type, expected_values)))


@pytest.mark.parametrize(
    ("cells", "expected_type", "expected_values"),
    [
        (["1", "2"], T.DoubleType(), [1.0, 2.0]),
        (["", "NA"], T.DoubleType(), [None, None]),
        (["1.0", ""], T.IntegerType(), [1, None]),
        (["1", "0.5"], T.DecimalType(5, 2), [Decimal("1.00"), Decimal("0.50")]),
        (["1.10", "7"], T.StringType(), ["1.10", "7"]),
        (["2024-01-01 10:00"], T.TimestampNTZType(), [dt.datetime(2024, 1, 1, 10)]),
        # The expected type would change these values, so the type is inferred.
        (["1", "0.5"], T.LongType(), [1.0, 0.5]),
        (["1", "300"], T.ByteType(), [1, 300]),
        (["0.125"], T.DecimalType(5, 2), [0.125]),
        (["16777217"], T.FloatType(), [16777217]),
        (["9007199254740993"], T.DoubleType(), [9007199254740993]),
        (["2024-01-01 10:00"], T.DateType(), [make_utc(2024, 1, 1, 10)]),
        (["x"], T.DoubleType(), ["x"]),
        (["1"], T.ArrayType(T.LongType()), [1]),
    ],
)
def test_expected_type_is_used_if_lossless(cells, expected_type, expected_values):
    values = read_column(*cells, expected={"v": expected_type, "absent": T.LongType()})
    assert (values, list(map(type, values))) == (expected_values, list(map(type, expected_values)))


def test_declared_types():
    assert read_column("1", "2", "4 kg", types={"v": "double"}) == [1.0, 2.0, None]
    assert read_column("007", "8", types={"v": "long"}) == [7, 8]
    with expect_error('"v"', "1.5", "does not fit"):
        read_column("1", "1.5", types={"v": "long"})
    with expect_error('"v"', "no cell that reads as double"):
        read_column("x", types={"v": "double"})
    with expect_error("input.types", '"w"'):
        read_column("1", types={"w": "long"})
    with expect_error("input.types.v", "float"):
        read_column("1", types={"v": "float"})


def test_decimal_option():
    assert read_files("a;b\n1,500;7\n2,250;8\n", decimal=",", types={"b": "string"}).rows == [(1.5, "7"), (2.25, "8")]
    with expect_error("1.5", "does not fit", "decimal"):
        read_column("2,5", "1.5", decimal=",")


def test_date_options():
    day_first = {"dateFormat": "d/M/yyyy", "types": {"v": "date"}}
    assert read_column("2024-01-31", "01/02/2024", **day_first) == [dt.date(2024, 1, 31), dt.date(2024, 2, 1)]
    with expect_error("01/13/2024", "dateFormat"):
        read_column("01/02/2024", "01/13/2024", **day_first)
    assert read_column("20240102", dateFormat="yyyyMMdd", types={"v": "date"}) == [dt.date(2024, 1, 2)]
    assert read_column("01/02/98", dateFormat="dd/MM/yy") == [dt.date(1998, 2, 1)]
    assert read_column("1.2.2024 at 10h05", timestampFormat="d.M.yyyy 'at' HH'h'mm") == [make_utc(2024, 2, 1, 10, 5)]


@pytest.mark.parametrize(("zone", "minutes"), [("Europe/Berlin", 60), ("+02:00", 120), ("GMT-08:00", -480), ("Z", 0)])
def test_time_zone_applies_to_timestamps_without_an_offset(zone, minutes):
    noon = make_utc(2024, 1, 1, 12)
    values = read_column("2024-01-01 12:00:00", "2024-01-01T12:00:00Z", timeZone=zone)
    assert values == [noon - dt.timedelta(minutes=minutes), noon]


def test_dialect_options():
    assert read_files("1,2\n3,4\n", HEADER="True").names == ["1", "2"]
    assert read_files("a,b\nx,y\n", header="false").rows == [("a", "b"), ("x", "y")]
    assert read_files('a||b\n1||x|y\n2||"z||"\n', sep="||").rows == [(1, "x|y"), (2, "z||")]
    assert read_files("a\tb\n1\tx,y\n", delimiter="\\t").rows == [(1, "x,y")]
    assert read_files('a,b\n1,"x\n2,y\n', quote="").rows == [(1, '"x'), (2, "y")]
    assert read_files('#,"\na,b\n1,x#y\n#2,z\n3,"u\n#v"\n', comment="#").rows == [(1, "x#y"), (3, "u\n#v")]
    assert read_files("a,b\n-999,-999\n1,x\n", nullValue="-999").rows == [(None, None), (1, "x")]
    assert read_files('x,y,"z\na,b\n1,2\n', skipRows="1", inferSchema="true").rows == [(1, 2)]
    assert len(read_files(make_rows(row21='"x', row22='y"'), multiLine="true").rows) == 99


@pytest.mark.parametrize(
    ("key", "value"),
    [("mode", "DROPMALFORMED"), ("header", "yes"), ("decimal", ";"), ("encoding", "nil"), ("timeZone", "Mars")],
)
def test_invalid_option_is_refused_by_name(key, value):
    with expect_error(key):
        read_files(CLEAN, **{key: value})


@pytest.mark.parametrize(
    ("pattern", "cell", "expected_time"),
    [
        ("d/M/yyyy[ H:mm[:ss]]", "1/2/2024 7:05", make_utc(2024, 2, 1, 7, 5)),
        ("yyyy-DDD KK:mm a", "2024-060 00:30 PM", make_utc(2024, 2, 29, 12, 30)),
        ("yyyyMMdd HHmmss.SSSSSSSSS", "20240102 030405.123456789", make_utc(2024, 1, 2, 3, 4, 5, 123456)),
        ("EEE, d MMMM yyyy HH:mm VV", "Mon, 1 July 2024 12:00 Europe/Berlin", make_utc(2024, 7, 1, 10)),
        ("dd.MM.yyyy HH:mmX", "31.12.9999 12:00+02", make_utc(9999, 12, 31, 10)),
    ],
)
def test_timestamp_pattern_is_applied(pattern, cell, expected_time):
    assert read_column(cell, timestampFormat=pattern) == [expected_time]


def test_column_without_values_is_double_unless_another_type_is_expected():
    table = read_files("a,b,c\n,NA,1\n,,2\n", expected={"b": T.StringType()})
    assert table.types == [T.DoubleType(), T.StringType(), T.LongType()]
    assert table.rows == [(None, "NA", 1), (None, None, 2)]


def test_concatenated_files_with_byte_order_marks():
    assert read_files(("\ufeff" + CLEAN) * 2).rows == ROWS * 2


def test_backslashes_outside_quotes_are_kept():
    assert read_files('a,b\n\\\\host,"say \\"hi\\""\n').rows == [("\\\\host", 'say "hi"')]


def test_unsupported_date_pattern_is_refused():
    with expect_error("dateFormat", "date pattern", "QQ"):
        read_files(CLEAN, dateFormat="yyyy-QQ")


def test_line_break_in_a_header_cell():
    table = read_files('id,"total\namount"\n1,2\n')
    assert (table.names, table.rows) == (["id", "total\namount"], [(1, 2)])


def test_each_file_has_its_own_titles():
    table = read_files("January\nname,city\nAl,Rome\n", "February,\nname,city\nJo,Oslo\n", "name,city\n")
    assert (table.names, table.rows) == (["name", "city"], [("Al", "Rome"), ("Jo", "Oslo")])


@pytest.mark.parametrize("other", ["b,a\n1,2\n", "a,b,c\n1,2,3\n", "1,2\n", "a,c\n"])
def test_different_headers_are_refused(other):
    with expect_error("headers differ", "t0.csv", "t1.csv"):
        read_files("a,b\n1,2\n", other)


def test_column_limit():
    def make_file(width):
        return ",".join(f"x{index}" for index in range(width)) + "\n" + ",".join(map(str, range(width)))

    assert read_files(make_file(MAX_COLUMNS)).rows == [tuple(range(MAX_COLUMNS))]
    with expect_error("5,000 columns"):
        read_files(make_file(MAX_COLUMNS + 1))


def test_rows_and_line_numbers_survive_block_boundaries(monkeypatch):
    monkeypatch.setattr(csv_parser, "BLOCK_CHARACTERS", 101)
    rows = [("x\r\n\r\n" * (n % 4) + "y", n, "z\n" * (n % 3) + "z") for n in range(40)]
    content = "a,b,c\r\n" + "".join(f'"{first}",{n},"{last}"\r\n\r\n' for first, n, last in rows)
    assert read_files(content).rows == rows
    line_number = content.count("\n") + 1
    with expect_error(f"line {line_number} has an unclosed"):
        read_files(content + 'x,1,"y\n' + "x,2,y\n" * 40)


@st.composite
def csv_files(draw):
    """Return a file's text, its separator, and whether one character was inserted or deleted below the header."""
    sep, width = draw(st.sampled_from(",;\t|\x01")), draw(st.integers(1, 3))
    cells = st.lists(st.text("ab é\"'\\#,;|\t\r\n", max_size=5), min_size=width, max_size=width)
    quoting, lines = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])), []
    for row in [
        ["id", *"xyz"[:width]],
        *([f"r{n}", *row] for n, row in enumerate(draw(st.lists(cells, min_size=1, max_size=6)))),
    ]:
        csv.writer(buffer := io.StringIO(), delimiter=sep, quoting=quoting).writerow(row)
        lines.append(buffer.getvalue().removesuffix("\r\n") + draw(st.sampled_from(["\n", "\r\n", "\r", "\n\n"])))
    body, damage = "".join(lines[1:]), draw(st.sampled_from([None, None, '"', sep, "\n", ""]))
    if damage is not None:
        index = draw(st.integers(0, len(body) - 1))
        body = body[:index] + damage + body[index + (not damage) :]
    return lines[0] + body, sep, damage is not None


@settings(max_examples=80)
@given(csv_files())
def test_every_row_is_read_with_its_values_or_the_file_is_refused(file):
    text, sep, is_damaged = file
    try:
        table = read_files(text, multiLine="true", expected=dict.fromkeys("xyz", T.StringType()))
    except ImbalSparkError:
        assert is_damaged
        return
    header, *rows = csv.reader(io.StringIO(text, newline=""), delimiter=sep, strict=True)
    assert table.names == header
    assert table.rows == [tuple(cell or None for cell in row) for row in rows if "".join(row).strip(" \t")]
