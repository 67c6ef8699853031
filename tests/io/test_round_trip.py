"""Whatever a job writes, a job reads back with the same types and values."""

import csv
import datetime as dt
from decimal import Decimal

import pytest
from helpers import expect_error
from hypothesis import example, given, settings
from hypothesis import strategies as st
from storage_fixtures import make_days, make_slice, publish_rows, read_source

from imbal_spark.io.formulas import escape_formula_text
from imbal_spark.io.slices import Slice

SCHEMA = """`a.b` string, text string, count smallint, amount double, price decimal(20,2), flag boolean,
    day date, at timestamp"""
TEXTS = st.sampled_from(["1.10", "1.1", "007", "NA", "", " ", "=1+1", "'=1", "-5", 'a"b', "a,b\r\nc", "\\", "é", "#"])
ROWS = st.lists(
    st.tuples(
        st.sampled_from(["01", "1", "1.10", "1.1", "a/b=c", "2024-01-01", None]),
        st.none() | TEXTS,
        st.none() | st.integers(-(2**15), 2**15 - 1),
        st.none() | st.floats(),
        st.none() | st.integers(-(10**19), 10**19).map(lambda cents: Decimal(cents).scaleb(-2)),
        st.none() | st.booleans(),
        st.none() | st.dates(dt.date(1900, 1, 1), dt.date(2200, 1, 1)),
        st.none() | st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(2200, 1, 1)),
    ),
    min_size=1,
    max_size=12,
)
DIGIT_STRINGS = [
    (key, text, 1, 1.0, None, None, None, None) for key, text in (("01", "1.10"), ("02", "1.1"), ("10", "12"))
]


def collect_values(schema, rows):
    return {field.name: field.dataType for field in schema}, sorted(repr(sorted(row.asDict().items())) for row in rows)


@pytest.mark.parametrize("file_format", [pytest.param("csv", marks=pytest.mark.contract), "json", "parquet"])
@pytest.mark.slow
def test_generated_rows_are_read_back_unchanged(spark, tmp_path_factory, file_format):
    @settings(max_examples=4)
    @given(ROWS, st.sampled_from([[], ["a.b"], ["a.b", "flag"]]), st.booleans())
    @example(DIGIT_STRINGS, ["a.b"], True)
    def check_round_trip(rows, partition_columns, escapes_formulas):
        df, path = spark.createDataFrame(rows, SCHEMA).coalesce(1), tmp_path_factory.mktemp("round_trip") / "t"
        publish_rows(
            df, path=path, format=file_format, partition_by=partition_columns, escapes_formulas=escapes_formulas
        )
        assert collect_values(*read_source(spark, path=path)) == collect_values(df.schema, df.collect())

    check_round_trip()


def test_formulas_stay_text_in_a_spreadsheet_and_are_read_back_unchanged(spark, tmp_path):
    cells = ['=HYPERLINK("x")', "+A1", "-A1", "@SUM(1)", "\t=1", " =1", "'=1", "-5", "plain"]
    df = spark.createDataFrame([(cell, -1.5) for cell in cells], "`=name` string, amount double").coalesce(1)
    publish_rows(df, path=tmp_path / "scores.csv", escapes_formulas=True)
    with next((tmp_path / "scores.csv").glob("*.csv")).open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "amount"]
    assert rows == [[cell if cell in ("-5", "plain") else f"'{cell}", "-1.5"] for cell in cells]
    assert [row[0] for row in rows] == list(map(escape_formula_text, cells))
    assert [row["=name"] for row in read_source(spark, path=tmp_path / "scores.csv")[1]] == cells


def test_a_csv_target_without_a_record_gets_one_that_fits_its_older_files(spark, tmp_path):
    old = make_days(spark, "007", 1).selectExpr("n / 2 as fee", "note", "day")
    old.write.partitionBy("day").csv(path := str(tmp_path / "out"), header=True)
    publish_rows(make_days(spark, "12", 2).selectExpr("int(n) as fee", "note", "day"), make_slice(2), path=path)
    rows = read_source(spark, path=path)[1]
    assert sorted((row.note, row.fee) for row in rows) == [("007", n / 2) for n in range(4)] + [
        ("12", n) for n in range(4)
    ]
    with expect_error("was written with", "sep"):
        publish_rows(old, make_slice(1), path=path, options={"sep": ";"})


def test_json_files_and_text_partitions_without_a_record_take_the_results_types(spark, tmp_path):
    def make_rows(store):
        return spark.sql(f"select timestamp'2024-01-01 10:00:00' as at, 1.25 as price, '{store}' as store")

    make_rows("12").write.partitionBy("store").json(path := str(tmp_path / "out"))
    publish_rows(make_rows("HQ"), Slice(where={"store": "HQ"}), path=path)
    assert sorted(read_source(spark, path=path)[1]) == make_rows("12").union(make_rows("HQ")).collect()


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_timestamp_partitions_are_read_in_the_zone_that_they_were_written_in(spark, tmp_path, file_format):
    df = spark.sql("select 1 as n, 2 as m, timestamp'2024-01-01 10:00:00Z' as hour")
    publish_rows(df, Slice(time_zone="Europe/Berlin"), path=tmp_path / "out", format=file_format, partition_by=["hour"])
    assert read_source(spark, path=tmp_path / "out")[1] == df.collect()


@pytest.mark.parametrize(
    ("expression", "target", "cause"),
    [
        ("''", {"partition_by": ["value"]}, "empty strings"),
        ("array(1)", {"partition_by": ["value"]}, "cannot be a partition column"),
        ("array(1)", {"format": "csv"}, "CSV cannot hold"),
        ("binary('a')", {"format": "csv"}, "CSV cannot hold"),
        ("map(1, 2)", {"format": "json"}, "JSON cannot hold"),
    ],
)
def test_values_that_could_not_be_read_back_are_refused(spark, tmp_path, expression, target, cause):
    with expect_error(cause):
        publish_rows(spark.range(2).selectExpr("id", f"{expression} as value"), path=tmp_path / "out", **target)
    assert not list(tmp_path.iterdir())
