"""Every data file under a source is read, or named in a refusal."""

import datetime as dt
import json
import time
from collections import Counter

import pandas as pd
import pytest
from helpers import expect_error
from storage_fixtures import TargetFixture, make_days, make_slice, needs_jars, publish_rows, read_source

from imbal_spark.io.slices import Slice
from imbal_spark.io.source import Source


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns or {"n": [1, 2]}).to_parquet(path)


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        pytest.param("late.parquet", None, "outside those partitions", marks=pytest.mark.contract),
        ("day=2024-01-01/more/late.parquet", None, "not a partition"),
        ("day=2024-01-01/_late.parquet", None, "Spark skips"),
        ("day=2024-01-01/at 12:30.parquet", None, "colon"),
        ("day=2024-01-02/empty.parquet", b"", "0 bytes"),
        pytest.param("day=2024-01-02/cut.parquet", b"PAR1" + bytes(50), "truncated", marks=pytest.mark.contract),
        ("day=2024-01-02/late.csv", b"n\n1\n", "is csv"),
    ],
)
def test_a_file_that_spark_would_skip_or_fail_on_is_named(spark, tmp_path, path, content, cause):
    write_parquet(tmp_path / "day=2024-01-01/a.parquet")
    write_parquet(tmp_path / path)
    if content is not None:
        (tmp_path / path).write_bytes(content)
    with expect_error(path) as refusal:
        read_source(spark, path=tmp_path)
    assert cause in str(refusal.value)


@pytest.mark.contract
def test_globs_filters_and_documents(spark, tmp_path):
    for path in ("a/day=1/x.parquet", "a/day=2/y.parquet", "b/day=1/z.parquet", "a/_archive/old.parquet"):
        write_parquet(tmp_path / path)
    for name in ("README.md", "_manifest.json"):
        (tmp_path / "a" / name).write_text("About this table")

    def count_days(path, **options):
        return Counter(row.asDict().get("day") for row in read_source(spark, path=tmp_path / path, options=options)[1])

    assert count_days("a") == {1: 2, 2: 2}
    assert count_days("{a,b}") == {1: 4, 2: 2}
    assert count_days("*/day=1/*.parquet") == {None: 4}
    assert count_days("a/day=2", basePath=str(tmp_path / "a")) == {2: 2}
    assert count_days("", recursiveFileLookup=True, pathGlobFilter="[xz].parquet") == {None: 4}
    write_parquet(tmp_path / "b/day=1/_late.parquet")
    with expect_error("_late.parquet"):
        count_days("*/day=1/*.parquet")


@pytest.mark.classic
def test_many_files_are_read_once_each(spark, tmp_path):
    for index in range(40):
        write_parquet(tmp_path / f"day={index % 2}/{index}.parquet", n=[index])
    assert sorted(row.n for row in read_source(spark, path=tmp_path)[1]) == list(range(40))


@pytest.mark.classic
@pytest.mark.parametrize("kind", ["parquet path", "parquet table", pytest.param("delta path", marks=needs_jars)])
def test_a_session_that_ignores_corrupt_files_does_not_skip_them(spark, tmp_path, set_session_conf, kind):
    source = TargetFixture(spark, tmp_path, kind)
    source.publish_rows(make_days(spark, "old", 1, 2), partition_by=["day"])
    path = source.read_rows().inputFiles()[0].removeprefix("file:").replace("%20", " ")
    with open(path, "r+b") as file:
        file.truncate(100)
    set_session_conf("spark.sql.files.ignoreCorruptFiles", "true")
    with pytest.raises(Exception, match=f"{path.rpartition('/')[2]}|ignoreCorruptFiles=true"):
        read_source(spark, **source.location)


def test_files_in_a_tables_directory_that_its_catalog_lacks_are_named(spark, tmp_path):
    make_days(spark, "old", 1).write.saveAsTable("unregistered", path=str(tmp_path), partitionBy="day")
    make_days(spark, "late", 2).write.parquet(str(tmp_path), "append", "day")
    assert len(read_source(spark, make_slice(1), table="unregistered")[1]) == 4
    with expect_error("day=2024-01-02", "MSCK REPAIR"):
        read_source(spark, table="unregistered")


def test_a_partition_has_the_catalogs_value_and_its_own_location_is_part_of_the_source(spark, tmp_path):
    make_days(spark, "old", 1).write.saveAsTable("relocated", path=str(tmp_path / "t"), partitionBy="region")
    make_days(spark, "old", 2).drop("region").write.parquet(external := str(tmp_path / "external"))
    spark.sql("alter table relocated partition (region = 'r0') rename to partition (region = 'r2')")
    assert Counter(row.region for row in read_source(spark, table="relocated")[1]) == {"r1": 2, "r2": 2}
    spark.sql(f"alter table relocated add partition (region = 'r3') location '{external}'")
    with expect_error("is, contains or lies inside"):
        publish_rows(spark.range(1), path=external, input_paths=Source(table="relocated").find_locations(spark))


@pytest.mark.parametrize(
    ("suffix", "contents", "type_name"),
    [("csv", ["n,a.b\n1,", "n,a.b\n2,text"], "string"), ("json", ['{"n": 1, "a.b": null}', '{"a.b": 7}'], "bigint")],
)
def test_a_column_that_is_empty_in_a_slice_has_its_type_in_the_whole_source(
    spark, tmp_path, suffix, contents, type_name
):
    for number, content in enumerate(contents, 1):
        (directory := tmp_path / f"day=2024-01-0{number}").mkdir()
        (directory / f"a.{suffix}").write_text(content)
    schema, rows = read_source(spark, make_slice(1), path=tmp_path)
    assert (schema["a.b"].dataType.simpleString(), [(row.n, row["a.b"]) for row in rows]) == (type_name, [(1, None)])


def test_a_slice_has_the_columns_of_all_partitions(spark, tmp_path):
    for number, columns in enumerate([{}, {"extra": [0.5]}, {}], 1):
        write_parquet(tmp_path / f"day=2024-01-0{number}/a.parquet", n=[number], **columns)
    assert [tuple(row)[:2] for row in read_source(spark, make_slice(3), path=tmp_path)[1]] == [(3, None)]


@needs_jars
def test_a_view_overlaps_with_the_iceberg_table_behind_it_and_a_branch_is_a_target(spark, tmp_path):
    (table := TargetFixture(spark, tmp_path, "iceberg table")).publish_rows(make_days(spark, "old", 1))
    spark.table(name := table.location["table"]).where("n < 2").createOrReplaceTempView("iceberg_view")
    with expect_error("is, contains or lies inside"):
        table.publish_rows(make_days(spark, "new", 1), input_paths=Source(table="iceberg_view").find_locations(spark))
    spark.sql(f"alter table {name} create branch audit")
    publish_rows(make_days(spark, "new", 1), table=f"{name}.branch_audit")
    assert (table.count_notes(), spark.table(f"{name}.branch_audit").first().note) == ({"1 old": 4}, "new")


def test_another_days_type_blocks_nothing_and_a_real_conflict_names_the_column(spark, tmp_path):
    write_parquet(tmp_path / "day=2024-01-01/a.parquet", n=pd.array([1], "int32"), extra=[0.5])
    write_parquet(tmp_path / "day=2024-01-02/a.parquet", n=[2**40])
    write_parquet(tmp_path / "day=2024-01-03/a.parquet", n=["text"])
    assert [(row.n, row.extra) for row in read_source(spark, make_slice(2), path=tmp_path)[1]] == [(2**40, None)]
    assert sorted(row.n for row in read_source(spark, make_slice(2, days=2), path=tmp_path)[1]) == [1, 2**40]
    with expect_error('Column "n" is bigint', "string in", "day=2024-01-03"):
        read_source(spark, path=tmp_path)


@pytest.mark.contract
def test_nanosecond_timestamps_are_refused_with_the_option_that_converts_them(spark, tmp_path):
    write_parquet(path := tmp_path / "t.parquet", at=pd.to_datetime(["2024-01-01"]).astype("datetime64[ns]"))
    with expect_error("t.parquet", "nanoseconds", "coerce_timestamps"):
        read_source(spark, path=path)


@pytest.mark.parametrize("options", [{}, {"multiLine": True, "encoding": "UTF-8"}])
def test_json_documents_and_json_lines_are_read_whole(spark, tmp_path, options):
    records = [{"n": index, "text": "}{", "x": float("nan")} for index in range(6)]
    (tmp_path / "a b.json").write_text(json.dumps(records[:2], indent=2))
    (tmp_path / "b.json").write_text(json.dumps(records[2:4]))
    (tmp_path / "c[1].json").write_text("\n".join(map(json.dumps, records[4:])))
    assert sorted(row.n for row in read_source(spark, path=tmp_path, options=options)[1]) == list(range(6))
    lines = [json.dumps(record) for record in records]
    for content in (
        "\n".join(json.dumps(record, indent=2) for record in records),
        "\n".join([",".join(lines[:2]), *lines[2:]]),
        "\n".join([json.dumps(records, indent=2), lines[0]]),
    ):
        (tmp_path / "d.json").write_text(content)
        with expect_error("d.json", "each"):
            read_source(spark, path=tmp_path, options=options)


def test_text_dates_select_their_days_in_either_form_and_other_forms_are_refused(spark, tmp_path):
    days = ["20240301", "2024-03-01", "20241230", "20241231", "2024-12-31 23:00", "20250101", "2025-01-02", None]
    write_parquet(tmp_path / "t.parquet", day=days)
    rows = read_source(spark, Slice(date_col="day", run_date="2025-01-01", days=2), path=tmp_path)[1]
    assert [row.day for row in rows] == days[3:6]
    write_parquet(tmp_path / "t.parquet", day=["2024-12-31", "31/12/2024"])
    with expect_error("31/12/2024", "yyyy-mm-dd or yyyymmdd"):
        read_source(spark, Slice(date_col="day", run_date="2024-12-31"), path=tmp_path)


@pytest.mark.classic
def test_a_timestamp_slice_follows_its_own_time_zone_and_not_the_sessions(spark, tmp_path, set_session_conf):
    hours = spark.range(72).selectExpr("id", "timestamp'2024-01-01 00:00:00Z' + id * interval 1 hour as day")
    hours.write.parquet(path := str(tmp_path / "t"))
    set_session_conf("spark.sql.session.timeZone", "Asia/Tokyo")
    for time_zone, first_hour in (("UTC", 24), ("Europe/Berlin", 23)):
        rows = read_source(spark, make_slice(2, time_zone=time_zone), path=path)[1]
        assert sorted(row.id for row in rows) == list(range(first_hour, first_hour + 24))


@pytest.mark.parametrize("file_format", ["csv", pytest.param("parquet", marks=pytest.mark.contract)])
def test_partition_values_are_not_changed_by_being_taken_for_numbers(spark, tmp_path, file_format):
    rows = [(1, 2, "09", "001", "7d"), (2, 3, "10", "1", "1d"), (3, 4, None, "02", "1d")]
    df = spark.createDataFrame(rows, "n long, m long, month string, zip string, span string")
    df.write.partitionBy("month", "zip", "span").save(path := str(tmp_path / "t"), file_format, header=True)

    def read_values(where, **types):
        return sorted(row[2:] for row in read_source(spark, Slice(where=where), path=path, types=types)[1])

    assert read_values({"month": [9, 10]}) == [(9, "001", "7d"), (10, "1", "1d")]
    assert read_values({"zip": 1}, zip="int", month="string") == [("09", 1, "7d"), ("10", 1, "1d")]
    with expect_error('the directory is "02"'):
        read_values({"zip": [1, 2]})
    with expect_error("input.types", '"zap"'):
        read_values({}, zap="long")


@needs_jars
def test_a_delta_directory_is_accessed_only_through_the_table(spark, tmp_path):
    for note in ("old", "new"):
        publish_rows(make_days(spark, note, 1, 2), path=tmp_path / "t", format="delta", partition_by=["day"])
    for location in (
        {"path": tmp_path / "t/day=2024-01-02"},
        {"path": tmp_path / "t/day=*"},
        {"path": tmp_path / "t", "format": "parquet"},
    ):
        with expect_error("Delta table", "--where"):
            read_source(spark, **location)
    with expect_error("Delta table", "--date-col"):
        publish_rows(make_days(spark, "lost", 2), path=tmp_path / "t/day=2024-01-02")
    assert [row.note for row in read_source(spark, path=tmp_path / "t")[1]] == ["new"] * 8


@needs_jars
@pytest.mark.parametrize("kind", ["delta path", "iceberg table"])
def test_time_travel_options_select_the_version(spark, tmp_path, kind):
    source = TargetFixture(spark, tmp_path, kind, by="")
    source.publish_rows(make_days(spark, "old", 1))
    time.sleep(0.01)
    between = dt.datetime.now(dt.UTC)
    if name := source.location.get("table"):
        spark.sql(f"alter table {name} create tag first")
        spark.sql(f"alter table {name} create branch audit")
        snapshot_id = spark.table(f"{name}.snapshots").first().snapshot_id
        requests = [{"snapshot-id": snapshot_id}, {"versionAsOf": "first"}, {"tag": "first"}, {"branch": "audit"}]
        requests.append({"as-of-timestamp": int(between.timestamp() * 1000)})
    else:
        requests = [{"versionAsOf": spark.sql(f"describe history delta.`{source.location['path']}`").first().version}]
    source.publish_rows(make_days(spark, "new", 1))
    for options in [*requests, {"timestampAsOf": f"{between:%Y-%m-%d %H:%M:%S.%f}"}]:
        assert [row.note for row in read_source(spark, **source.location, options=options)[1]] == ["old"] * 4


@needs_jars
def test_an_iceberg_source_has_its_present_columns(spark, tmp_path):
    source = TargetFixture(spark, tmp_path, "iceberg table", "n long, note string, day date, region string")
    source.publish_rows(make_days(spark, "old", 1))
    name = source.location["table"]
    spark.sql(f"alter table {name} drop column region")
    spark.sql(f"alter table {name} add column region string")
    assert [row.region for row in read_source(spark, table=name)[1]] == [None] * 4
    spark.sql(f"alter table {name} rename column note to memo")
    spark.sql(f"alter table {name} drop column n")
    schema, rows = read_source(spark, table=name)
    assert (schema.names, [row.memo for row in rows]) == (["memo", "day", "region"], ["old"] * 4)
