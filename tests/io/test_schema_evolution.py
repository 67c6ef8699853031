"""A target gains columns on request, and the dates of a window are checked in every type of date column."""

import datetime as dt

import pytest
from helpers import expect_error
from pyspark.sql import functions as F
from storage_fixtures import ROW_COUNT_PER_DAY, SWAPPED, TRANSACTIONAL, TargetFixture, make_days, make_slice

from imbal_spark import MissingInputError


@pytest.mark.parametrize("kind", [*SWAPPED, *TRANSACTIONAL, "json path"])
def test_merge_schema_adds_a_column_and_keeps_the_other_slices(spark, tmp_path, kind):
    target = TargetFixture(spark, tmp_path, kind)
    target.publish_rows(make_days(spark, "old", 1), make_slice(1))
    wider = make_days(spark, "new", 2).withColumn("risk", F.lit(7))
    with expect_error('lacks "risk"', "--merge-schema"):
        target.publish_rows(wider, make_slice(2))
    target.publish_rows(wider, make_slice(2), merge_schema=True)
    target.publish_rows(make_days(spark, "narrow", 3), make_slice(3), options={"mergeSchema": True})
    rows = target.read_rows()
    if kind == "parquet path":
        rows = spark.read.option("mergeSchema", "true").parquet(target.location["path"])
    counts = {(note, risk): count for note, risk, count in rows.groupBy("note", "risk").count().collect()}
    assert counts == dict.fromkeys([("old", None), ("new", 7), ("narrow", None)], ROW_COUNT_PER_DAY)


def test_rows_that_share_files_with_the_slice_get_null_for_a_new_column(spark, tmp_path):
    target = TargetFixture(spark, tmp_path, "parquet path")
    target.publish_rows(make_days(spark, "old", 1, 2))
    target.publish_rows(make_days(spark, "new", 2).withColumn("risk", F.lit(7)), make_slice(2), merge_schema=True)
    assert target.count_notes() == {"1 old": ROW_COUNT_PER_DAY, "2 new": ROW_COUNT_PER_DAY}
    assert set(target.read_rows().select("note", "risk").collect()) == {("old", None), ("new", 7)}


def test_csv_files_cannot_gain_a_column(spark, tmp_path):
    (target := TargetFixture(spark, tmp_path, "csv path")).publish_rows(make_days(spark, "old", 1), make_slice(1))
    with expect_error("CSV", '"risk"'):
        target.publish_rows(make_days(spark, "new", 2).withColumn("risk", F.lit(7)), make_slice(2), merge_schema=True)


@pytest.mark.parametrize(
    "expression",
    [
        "day",
        "string(day)",
        "int(date_format(day, 'yyyyMMdd'))",
        "timestamp(day) - interval 9 hours",
        "cast(day as timestamp_ntz)",
    ],
)
def test_a_missing_date_is_late_unless_it_precedes_all_rows(spark, expression):
    df = make_days(spark, "", 2, 3, 5).selectExpr(f"{expression} as day")
    window = make_slice(3, days=3, time_zone="Asia/Tokyo")
    assert window.require_rows(window.filter_rows(df), "source") == [dt.date(2024, 1, 1)]
    with pytest.raises(MissingInputError, match=r"no rows for 2024-01-04, 2024-01-06\."):
        make_slice(6, days=6, time_zone="Asia/Tokyo").require_rows(df, "source")
