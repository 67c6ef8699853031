"""`read_csv` on Spark: file access, partition columns, session settings and the round trip."""

import bz2
import datetime as dt
import gzip
from decimal import Decimal

import pytest
from helpers import expect_error
from pyspark.sql import types as T
from storage_fixtures import publish_rows, read_source

from imbal_spark.io.csv_options import build_csv_write_options, select_csv_dialect_options
from imbal_spark.io.csv_reader import read_csv
from imbal_spark.runtime.progress import track_phase

STRINGS = [
    "\ufeffx",
    "",
    None,
    "NA",
    "1.10",
    "007",
    " a ",
    '"',
    ' "a',
    "\\",
    '\\"',
    "a\rb",
    "a\r\n\nb\n",
    "#x",
    "s",
    "\0\x11",
]
STRINGS += ["a,b;c\td e|f", "g|"]
VALUES = {
    "s string": STRINGS,
    "i8 tinyint": [-128, 127],
    "i16 smallint": [-32768],
    "i32 int": [2**31 - 1],
    "`i.64` bigint": [-(2**63), 2**63 - 1],
    "f float": [0.1, 3.4028235e38, 1e-45, float("nan"), -0.0],
    "d double": [float("nan"), float("inf"), float("-inf"), -0.0, 5e-324, 0.1 + 0.2],
    "m decimal(38,18)": [Decimal("1E-18"), Decimal(0), Decimal("-" + "9" * 20 + "." + "9" * 18)],
    "b boolean": [True, False],
    "day date": [dt.date(1, 1, 1), dt.date(1582, 10, 10), dt.date(9999, 12, 31)],
    "t timestamp": [dt.datetime(2024, 10, 27, 0, 30, 0, 1, dt.UTC), dt.datetime(1800, 1, 1, tzinfo=dt.UTC)],
    "n timestamp_ntz": [dt.datetime(2024, 3, 31, 2, 30, 0, 999999)],
}


def read(spark, paths, options=None, **arguments):
    defaults = {"column_types": {}, "expected_types": {}, "recorded_schema": None, "partition_schema": T.StructType()}
    return read_csv(spark, sorted(map(str, paths)), {"timeZone": "UTC", **(options or {})}, **defaults | arguments)


def assert_round_trip(spark, frame, directory, user_options):
    options = build_csv_write_options(user_options)
    frame.write.options(**options).csv(str(directory))
    dialect = {**select_csv_dialect_options(options), "timeZone": "Asia/Tokyo"}
    result = read(spark, directory.glob("part-*"), dialect, recorded_schema=frame.schema)
    assert result.dtypes == frame.dtypes
    assert sorted(map(repr, result.collect())) == sorted(map(repr, frame.collect()))


@pytest.mark.parametrize(
    "user_options",
    [
        pytest.param({}, marks=pytest.mark.contract),
        {"delimiter": "\\t", "HEADER": "false", "compression": "gzip", "maxRecordsPerFile": "1"},
        {"sep": " ", "dateFormat": "dd/MM/yyyy"},
        {"sep": "|~", "quote": "'", "escape": "\\", "nullValue": "\\N", "encoding": "UTF-16", "lineSep": "\r\n"},
        {
            "timestampFormat": "dd MMM yyyy hh:mm:ss.SSSSSS a",
            "timeZone": "+05:30",
            "quoteAll": "true",
            "nullValue": "?",
        },
    ],
)
def test_written_values_are_read_back(spark, tmp_path, user_options):
    rows = [[(values[i:] or [None])[0] for values in VALUES.values()] for i in range(len(STRINGS) + 1)]
    assert_round_trip(spark, spark.createDataFrame(rows, ", ".join(VALUES)), tmp_path / "out", user_options)


def test_rows_equal_to_the_header_and_files_without_rows_are_read_back(spark, tmp_path):
    frame = spark.createDataFrame([("a", " b"), (None, None)], "a string, ` b` string")
    assert_round_trip(spark, frame, tmp_path / "rows", {})
    assert_round_trip(spark, frame.select("a").dropna(), tmp_path / "one_column", {})
    assert_round_trip(spark, frame.limit(0), tmp_path / "header_only", {})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sep", "||"),
        ("quote", ""),
        ("escapeQuotes", "false"),
        ("emptyValue", ""),
        ("lineSep", ";"),
        ("dateFormat", "yyyy-MM"),
        ("timestampFormat", "yyyy-QQ"),
        ("ignoreLeadingWhiteSpace", "true"),
    ],
)
def test_lossy_write_option_is_refused(key, value):
    with expect_error("output.options", key):
        build_csv_write_options({key: value})


@pytest.mark.parametrize("key", ["fs.s3a.secret.key", "keyMaterial"])
def test_unknown_options_are_passed_to_the_writer_but_not_recorded(key):
    options = build_csv_write_options({key: "hidden"})
    assert options[key] == "hidden"
    assert "hidden" not in select_csv_dialect_options(options).values()


@pytest.mark.contract
def test_compressed_partitioned_files(spark, tmp_path):
    long_text = "é" * 70_000
    contents = {
        "value=1/a.b=007/t [1].csv.gz": gzip.compress("n,text\n1,é".encode("UTF-16")),
        "value=2/a.b=x/t.csv.bz2": bz2.compress(f'Title\r\nn,text\r\n2,"{long_text}\r\n"\r\n'.encode("UTF-16")),
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    result = read(
        spark,
        [tmp_path / name.replace("[", "\\[").replace("]", "\\]") for name in contents],
        {"basePath": str(tmp_path), "encoding": "UTF-16"},
        expected_types={"n": T.DoubleType()},
        partition_schema=T.StructType().add("value", "integer").add("a.b", "string"),
    )
    assert result.dtypes == [("n", "double"), ("text", "string"), ("value", "int"), ("a.b", "string")]
    assert sorted(map(tuple, result.collect())) == [(1.0, "é", 1, "007"), (2.0, long_text + "\r\n", 2, "x")]


@pytest.mark.contract
def test_executor_errors_name_the_file(spark, tmp_path):
    (path := tmp_path / "my file.csv").write_text('a,b\n1,x\n2,"y\n3,z\n')
    with expect_error("my file.csv", "line 3", "unclosed", "input.options"):
        read(spark, [path])
    with expect_error("my file.csv", "header"), track_phase(spark, "read"):
        dialect = select_csv_dialect_options(build_csv_write_options({}))
        read(spark, [path], dialect, recorded_schema=T.StructType().add("b", "long").add("a", "string")).collect()


def test_damaged_files_are_refused_by_name(spark, tmp_path):
    publish_rows(spark.range(3).selectExpr("id", "'x' AS note"), path=(output_directory := tmp_path / "out.csv"))
    (output_directory / "added.csv").write_text('id,note\n7,"open\n8,y\n')
    with expect_error("added.csv", "line 2", "unclosed"), track_phase(spark, "read"):
        read_source(spark, path=output_directory)
    (input_directory := tmp_path / "in").mkdir()
    content = gzip.compress(("a,b\n" + "".join(f"{n},{n * n}\n" for n in range(500))).encode())
    (input_directory / "complete.csv.gz").write_bytes(content)
    (input_directory / "truncated.csv.gz").write_bytes(content[:-200])
    with expect_error("truncated.csv.gz", "is truncated"):
        read_source(spark, path=input_directory)
    (output_directory / "added.csv").unlink()
    (output_directory / "added.csv.gz").write_bytes(content[:-200])
    with expect_error("added.csv.gz", "is truncated"):
        read_source(spark, path=output_directory)


def test_300_numeric_columns(spark, tmp_path):
    rows = [[f"x{index}" for index in range(300)], [f"{index}.5" for index in range(300)]]
    (path := tmp_path / "t.csv").write_text("\n".join(map(",".join, rows)))
    assert list(read(spark, [path]).first()) == [index + 0.5 for index in range(300)]


@pytest.mark.classic
def test_session_settings_do_not_change_the_result(spark, tmp_path):
    session = spark.newSession()
    for key, value in {
        "session.timeZone": "Asia/Tokyo",
        "ansi.enabled": "true",
        "files.ignoreCorruptFiles": "true",
        "files.ignoreMissingFiles": "true",
        "files.maxPartitionBytes": "4001",
        "execution.arrow.maxRecordsPerBatch": "7",
        "execution.arrow.useLargeVarTypes": "true",
    }.items():
        session.conf.set(f"spark.sql.{key}", value)
    content = "n,text,t\n" + "".join(f'{n},"a\nb{n}",1970-01-01 00:00:01\n' for n in range(500))
    (path := tmp_path / "t.csv").write_text(content)
    result = read(session, [path]).selectExpr("n", "text", "unix_seconds(t)")
    assert list(map(tuple, result.collect())) == [(n, f"a\nb{n}", 1) for n in range(500)]

    (truncated := tmp_path / "t.csv.gz").write_bytes(gzip.compress(content.encode())[:-200])
    with pytest.raises(Exception, match="Unexpected end of input stream"):
        read(session, [truncated])
    result = read(session, [path])
    path.unlink()
    with pytest.raises(Exception, match=r"t\.csv"):
        result.collect()
