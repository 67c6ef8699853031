"""Every kind of target, through daily runs, reruns, failures and concurrent runs."""

import datetime as dt
import itertools
import os
from collections import Counter

import pytest
from helpers import expect_error
from pyspark.sql import functions as F
from storage_fixtures import (
    SWAPPED,
    TRANSACTIONAL,
    TargetFixture,
    make_days,
    make_slice,
    make_table_name,
    needs_jars,
    open_publisher,
    publish_rows,
    read_source,
)

from imbal_spark import TargetBusyError, run_job
from imbal_spark.io import lock
from imbal_spark.io.reconciliation import RowCountError, RowCounts
from imbal_spark.io.slices import Slice
from imbal_spark.io.source import Source
from imbal_spark.io.targets.transactional import TransactionalDestination
from imbal_spark.runtime import file_system
from imbal_spark.runtime.intermediate_store import IntermediateStore

DELTA_PATH, DELTA_TABLE, ICEBERG_TABLE = TRANSACTIONAL


class Killed(BaseException):
    pass


@pytest.mark.parametrize("kind", [*SWAPPED, DELTA_TABLE, ICEBERG_TABLE])
@pytest.mark.slow
def test_daily_runs_a_rerun_and_a_backfill_replace_only_their_slices(spark, tmp_path, kind):
    columns = "id long, x double, label int, day date"
    source = TargetFixture(spark, tmp_path, kind, columns)
    target = TargetFixture(spark, tmp_path, kind, f"is_synthetic boolean, {columns}")

    def make_source_rows(day_number, minority_count):
        expressions = f"id + {100 * day_number} as id", "sin(id) as x", f"int(id < {minority_count}) as label"
        return spark.range(40, numPartitions=1).selectExpr(*expressions, f"date'2024-01-0{day_number}' as day")

    def run_daily_job(day_number):
        config = {"input": source.location, "output": {**target.location, "mode": "overwrite"}, "steps": ["smote"]}
        config["slice"] = {"date_col": "day", "run_date": f"2024-01-0{day_number}"}
        config["report"] = {"dir": str(tmp_path / "reports"), "html": False}
        return run_job("rebalance", config, spark).to_dict()

    all_days = make_source_rows(1, 10).union(make_source_rows(2, 10)).union(make_source_rows(3, 10))
    source.publish_rows(all_days, partition_by=["day"])
    for day_number in (1, 2, 3):
        report = run_daily_job(day_number)
    assert {"version", "files"} & set(report["source"])
    assert report["row_counts"] == {"read": 40, "removed": 0, "synthetic": 20, "staged": 60, "published": 60}
    before = sorted(target.read_rows().collect())
    run_daily_job(3)
    assert sorted(target.read_rows().collect()) == before
    source.publish_rows(make_source_rows(1, 5), make_slice(1))
    run_daily_job(1)
    rows = target.read_rows().collect()
    assert Counter((row.day.day, row.label) for row in rows) == {
        (day, label): 35 if day == 1 else 30 for day in (1, 2, 3) for label in (0, 1)
    }
    assert sorted(row for row in rows if row.day.day > 1) == [row for row in before if row.day.day > 1]
    assert len({row.id for row in rows}) == len(rows)
    if name := target.location.get("table"):
        assert spark.sql(f"show tblproperties {name} ('team')").first().value == "risk"


@pytest.mark.parametrize("kind", [*SWAPPED, "orc path", "json path", "csv path", DELTA_PATH, ICEBERG_TABLE])
@pytest.mark.slow
def test_a_failing_task_or_a_wrong_count_leaves_the_old_rows_and_a_rerun_succeeds(spark, tmp_path, kind):
    target = TargetFixture(spark, tmp_path, kind)
    target.publish_rows(make_days(spark, "old", 1, 2), partition_by=["day"])
    failing = make_days(spark, "new", 2).withColumn("note", F.expr("if(n = 3, raise_error('last task'), note)"))
    for table_slice in (make_slice(2), None):
        with pytest.raises(Exception, match="last task"):
            target.publish_rows(failing, table_slice)
    rerun = make_days(spark, "new", 2).select("day", "region", "note", F.expr("int(n) as N"))
    with target.open_publisher(make_slice(2)) as publisher:
        with pytest.raises(RowCountError, match=r"Expected 5 rows staged \(6 read - 2 removed \+ 1 synthetic\)"):
            publisher.publish_result(rerun, RowCounts(read=6, removed=2, synthetic=1))
        assert target.count_notes() == {"1 old": 4, "2 old": 4}
        publisher.publish_result(rerun, RowCounts(4))
        assert sorted(publisher.read_published().select(rerun.columns).collect()) == sorted(rerun.collect())
    assert target.count_notes() == {"1 old": 4, "2 new": 4}


@pytest.mark.parametrize("kind", ["parquet path", "parquet table", DELTA_PATH, ICEBERG_TABLE])
def test_a_wrong_published_count_restores_the_old_rows(spark, tmp_path, monkeypatch, kind):
    target, verify = TargetFixture(spark, tmp_path, kind), RowCounts.verify_published
    target.publish_rows(make_days(spark, "old", 1, 2), partition_by=["day"])
    monkeypatch.setattr(RowCounts, "verify_published", lambda counts, row_count: verify(counts, row_count - 1))
    with pytest.raises(RowCountError, match="Expected 4 rows published, but counted 3"):
        target.publish_rows(make_days(spark, "new", 2), make_slice(2))
    assert target.count_notes() == {"1 old": 4, "2 old": 4}


@pytest.mark.parametrize("kind", [DELTA_PATH, ICEBERG_TABLE])
def test_a_run_that_is_killed_around_its_commit_leaves_a_whole_version(spark, tmp_path, monkeypatch, kind):
    target = TargetFixture(spark, tmp_path, kind)
    target.publish_rows(rows := make_days(spark, "old", 1, 2), partition_by=["day"])
    writer_type = type(rows.writeTo("t"))
    overwrite = writer_type.overwrite
    for is_committed, note in ((False, "old"), (True, "new")):

        def inject_failure(*args, is_committed=is_committed):
            if is_committed:
                overwrite(*args)
            raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(writer_type, "overwrite", inject_failure)
            target.publish_rows(make_days(spark, "new", 2), make_slice(2))
        assert target.count_notes() == {"1 old": 4, f"2 {note}": 4}

    def raise_after_commit(*args):
        overwrite(*args)
        raise RuntimeError("The checkpoint was canceled.")

    monkeypatch.setattr(writer_type, "overwrite", raise_after_commit)
    target.publish_rows(make_days(spark, "rerun", 2), make_slice(2))
    assert target.count_notes() == {"1 old": 4, "2 rerun": 4}


@pytest.mark.parametrize(
    ("kind", "by"),
    [
        pytest.param("parquet path", "", marks=pytest.mark.contract),
        ("parquet table", "day"),
        ("parquet table", ""),
        pytest.param("hive table", "day", marks=needs_jars),
    ],
)
@pytest.mark.slow
def test_a_crash_at_any_step_of_publishing_is_repaired(spark, tmp_path, monkeypatch, kind, by):
    """test_directory_swap.py does the same without Spark, for more layouts."""
    target = TargetFixture(spark, tmp_path, kind, by=by)
    old, new = {"1 old": 4, "2 old": 4, "3 old": 4}, {"1 old": 4, "3 new": 4, "4 new": 4}
    target.publish_rows(make_days(spark, "old", 1, 2, 3), partition_by=by.split())
    for failure_step in itertools.count():
        steps = itertools.count()

        def inject_failure(method, steps=steps, failure_step=failure_step):
            def call_method(self, path, *args):  # from the failing step on nothing happens, as after SIGKILL
                if "_imbal_lock" not in path and "_imbal_trial" not in path and next(steps) >= failure_step:
                    raise Killed
                return method(self, path, *args)

            return call_method

        with target.open_publisher(make_slice(4, days=3)) as publisher, monkeypatch.context() as patch:
            for name in ("write_bytes", "rename_path", "delete_path"):
                method = getattr(file_system.LocalFileSystem, name)
                patch.setattr(file_system.LocalFileSystem, name, inject_failure(method))
            with pytest.raises(Killed):
                publisher.publish_result(make_days(spark, "new", 3, 4), RowCounts(8))
        with target.open_publisher():
            notes = target.count_notes()
        assert notes in (old, new)
        if notes == new:
            break
    assert failure_step >= 5
    assert not [name for name in os.listdir(tmp_path) if name.startswith("_imbal")]


@pytest.mark.parametrize("kind", [*SWAPPED, "csv path", DELTA_PATH])
def test_a_slice_may_cut_through_partitions_and_its_values_stay_values(spark, tmp_path, kind):
    target, odd_value = TargetFixture(spark, tmp_path, kind, by="region"), "o'; drop table x -- /=%"
    region = F.when(F.col("n") == 0, odd_value).when(F.col("n") == 1, "r1")
    target.publish_rows(rows := make_days(spark, "old", 1, 2).withColumn("region", region), partition_by=["region"])
    new_rows = rows.where(F.col("region") == odd_value).where("day(day) = 2").withColumn("note", F.lit("new"))
    target.publish_rows(new_rows, make_slice(2, where={"region": odd_value}))
    assert target.count_notes() == {"1 old": 4, "2 old": 3, "2 new": 1}
    assert Counter(row.region for row in target.read_rows().collect()) == {odd_value: 2, "r1": 2, None: 4}


@pytest.mark.parametrize("kind", [*SWAPPED, DELTA_TABLE, ICEBERG_TABLE])
def test_what_would_damage_the_target_is_refused(spark, tmp_path, kind):
    target, new = TargetFixture(spark, tmp_path, kind), make_days(spark, "new", 1)
    target.publish_rows(make_days(spark, "old", 1), make_slice(1))
    for df, settings, cause in [
        (new, {"mode": "error"}, "--mode overwrite"),
        (new.limit(0), {}, "no rows"),
        (make_days(spark, "new", 1, 2), {}, "4 rows of the result lie outside"),
        (new.withColumn("extra", F.lit(1)), {}, 'lacks "extra"'),
        (new.withColumn("n", F.lit(0.5)), {}, '"n" is bigint there and double'),
    ]:
        with expect_error(cause):
            target.publish_rows(df, make_slice(1), **settings)
    target.publish_rows(make_days(spark, "new", 2), make_slice(2), mode="error")
    assert target.count_notes() == {"1 old": 4, "2 new": 4}


@pytest.mark.parametrize("kind", [*SWAPPED, "csv path", DELTA_PATH, ICEBERG_TABLE])
def test_a_source_is_one_snapshot(spark, tmp_path, kind):
    source = TargetFixture(spark, tmp_path, kind)
    source.publish_rows(make_days(spark, "old", 1), partition_by=["day"])
    with IntermediateStore() as store:
        snapshot = Source(**source.location).read_snapshot(spark, Slice(), store)
        if name := source.location.get("table"):
            spark.sql(f"insert into {name} partition (day = '2024-01-01') values (9, 'late', 'r1')")
        else:
            writer = make_days(spark, "late", 1, 2).write.option("header", "true")
            writer.save(source.location["path"], source.format, "append", "day")
        assert "1 late" in source.count_notes()
        assert [row.note for row in snapshot.df.collect()] == ["old"] * 4


@pytest.mark.parametrize(
    "table_format", [None, *(pytest.param(name, marks=needs_jars) for name in ("delta", "iceberg"))]
)
def test_a_new_table_is_partitioned_by_the_slice(spark, table_format):
    name = make_table_name(table_format)
    for day_number in (1, 2):
        publish_rows(make_days(spark, "new", day_number), make_slice(day_number), table=name, format=table_format)
    files = [row[0] for row in spark.table(name).select(F.input_file_name()).collect()]
    assert Counter(path.split("/")[-2] for path in files) == {"day=2024-01-01": 4, "day=2024-01-02": 4}
    assert not [row.tableName for row in spark.sql("show tables").collect() if "trial" in row.tableName]


@pytest.mark.parametrize(
    ("file_format", "time_zone"),
    [("csv", "UTC"), *(pytest.param("iceberg", zone, marks=needs_jars) for zone in ("UTC", "Europe/Berlin"))],
)
def test_overlapping_timestamp_windows_work_in_consecutive_daily_runs(spark, tmp_path, file_format, time_zone):
    location = {"path": tmp_path / "out"} if file_format == "csv" else {"table": make_table_name("iceberg")}
    for day_number in (2, 3):
        times = f"to_utc_timestamp(timestamp'2024-01-0{day_number - 1} 00:30:00', '{time_zone}') + id * interval 1 hour"
        rows = spark.range(48, numPartitions=1).selectExpr(f"{day_number} as run_day", f"{times} as day")
        publish_rows(rows, make_slice(day_number, days=2, time_zone=time_zone), **location, format=file_format)
    assert Counter(row.run_day for row in read_source(spark, **location)[1]) == {2: 24, 3: 48}


@needs_jars
def test_a_slice_that_cuts_through_iceberg_files_is_refused_before_any_work(spark, tmp_path):
    target = TargetFixture(spark, tmp_path, "iceberg table", by="")
    target.publish_rows(make_days(spark, "old", 1, 2))
    with target.open_publisher(make_slice(2)) as publisher, expect_error("mix rows inside and outside"):
        publisher.validate_result(make_days(spark, "new", 2))


@needs_jars
def test_column_names_and_types_that_a_table_format_converts_are_written(spark, tmp_path):
    rows = spark.range(2).selectExpr("id as `Order Amount`", "array(smallint(id)) as codes")
    for location in (
        {"path": tmp_path / "out", "format": "delta"},
        {"table": make_table_name(), "format": "delta"},
        {"table": make_table_name("iceberg"), "format": "iceberg"},
    ):
        publish_rows(rows, **location)
        schema, stored = read_source(spark, **location)
        assert (schema.names, sorted(map(tuple, stored))) == (["Order Amount", "codes"], [(0, [0]), (1, [1])])


@pytest.mark.parametrize(
    "table_format", [None, *(pytest.param(name, marks=needs_jars) for name in ("delta", "iceberg"))]
)
def test_a_type_that_a_new_table_cannot_hold_is_refused_and_leaves_no_table(spark, table_format):
    name, rows = make_table_name(table_format), spark.range(2).selectExpr("id", "make_interval(1, 2, 3) as span")
    with open_publisher(spark, table=name, format=table_format) as publisher, expect_error("Cannot create table"):
        publisher.validate_result(rows)
    assert not spark.catalog.tableExists(name)


@pytest.mark.parametrize("kind", [pytest.param("parquet path", marks=pytest.mark.classic), DELTA_PATH, ICEBERG_TABLE])
def test_a_dynamic_overwrite_session_does_not_keep_old_partitions(spark, tmp_path, set_session_conf, kind):
    target = TargetFixture(spark, tmp_path, kind)
    target.publish_rows(make_days(spark, "old", 1, 2), partition_by=["day"])
    set_session_conf("spark.sql.sources.partitionOverwriteMode", "dynamic")
    target.publish_rows(make_days(spark, "new", 2))
    assert target.count_notes() == {"2 new": 4}


@needs_jars
def test_an_append_only_table_and_truncated_timestamps_are_refused_before_any_work(spark, tmp_path, set_session_conf):
    location, rows = {"path": tmp_path / "out", "format": "delta"}, spark.sql("select 1 as n, now() as at")
    rows.write.option("delta.appendOnly", True).save(str(location["path"]), "delta")
    with open_publisher(spark, **location) as publisher, expect_error("delta.appendOnly"):
        publisher.validate_result(rows)
    set_session_conf("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MILLIS")
    with open_publisher(spark, path=tmp_path / "new", format="delta") as publisher, expect_error("TIMESTAMP_MILLIS"):
        publisher.validate_result(rows)


def test_a_new_table_is_created_at_the_path_option(spark, tmp_path):
    publish_rows(make_days(spark, "new", 1), table=(name := make_table_name()), options={"path": str(tmp_path / "t")})
    assert spark.table(name).count() == spark.read.parquet(str(tmp_path / "t")).count() == 4


@needs_jars
def test_a_session_that_redirects_iceberg_writes_is_refused(spark, tmp_path, set_session_conf):
    target = TargetFixture(spark, tmp_path, "iceberg table")
    set_session_conf("spark.wap.branch", "audit")
    with expect_error("spark.wap.branch=audit"):
        target.publish_rows(make_days(spark, "new", 1))


@pytest.mark.parametrize("mode", ["error", "overwrite"])
@pytest.mark.parametrize("kind", [DELTA_TABLE, ICEBERG_TABLE])
def test_of_two_runs_on_one_slice_exactly_one_commits(spark, tmp_path, monkeypatch, kind, mode):
    target, rows = TargetFixture(spark, tmp_path, kind), make_days(spark, "late", 2)
    if mode == "overwrite":  # as if the other run committed just after this one had looked for commits
        target.publish_rows(make_days(spark, "old", 2), make_slice(2))
        monkeypatch.setattr(TransactionalDestination, "_is_slice_changed", lambda _: False)
    with (
        target.open_publisher(make_slice(2), mode=mode) as same_slice,
        target.open_publisher(make_slice(3), mode=mode) as other_slice,
    ):
        same_slice.validate_result(rows)
        target.publish_rows(make_days(spark, "first", 2), make_slice(2), mode=mode)
        with pytest.raises(TargetBusyError):
            same_slice.publish_result(rows, RowCounts(4))
        other_slice.publish_result(make_days(spark, "other", 3), RowCounts(4))
    assert target.count_notes() == {"2 first": 4, "3 other": 4}


@pytest.mark.parametrize("table_format", [None, pytest.param("iceberg", marks=needs_jars)])
def test_of_two_runs_that_create_one_table_exactly_one_publishes(spark, table_format):
    location = {"table": make_table_name(table_format), "format": table_format}
    with open_publisher(spark, make_slice(1), **location) as late_run:
        late_run.validate_result(rows := make_days(spark, "late", 1))
        publish_rows(make_days(spark, "first", 1), make_slice(1), **location)
        with pytest.raises(TargetBusyError):
            late_run.publish_result(rows, RowCounts(4))
    assert [row.note for row in spark.table(location["table"]).collect()] == ["first"] * 4


def test_two_runs_cannot_interleave_but_a_stalled_runs_lock_expires(spark, tmp_path, monkeypatch):
    target = TargetFixture(spark, tmp_path, "parquet path")
    with target.open_publisher() as stalled:
        with pytest.raises(TargetBusyError):
            target.publish_rows(make_days(spark, "second", 1))
        with monkeypatch.context() as patch:
            patch.setattr(lock, "EXPIRY_SECONDS", 0)
            patch.setattr(lock.TargetLock, "_renew_periodically", lambda _: None)
            target.publish_rows(make_days(spark, "second", 1))
        with pytest.raises(TargetBusyError, match="taken over"):
            stalled.publish_result(make_days(spark, "first", 1), RowCounts(4))
    assert target.count_notes() == {"1 second": 4}


def test_buckets_missing_schemas_missing_packages_and_object_stores_are_refused(spark, tmp_path, monkeypatch):
    rows = make_days(spark, "old", 1)
    spark.sql(f"create table {(bucketed := make_table_name())} (n long) using parquet clustered by (n) into 2 buckets")
    monkeypatch.setattr(file_system, "_OBJECT_STORE_MOUNTS", (str(tmp_path),))
    publish_rows(rows, make_slice(1), path=tmp_path / "store")
    assert len(read_source(spark, path=tmp_path / "store")[1]) == 4
    for cause, location in [
        ("Delta", {"table": bucketed}),
        ("Cannot write", {"table": "no_such_schema.t"}),
        ("no delta support", {"path": tmp_path / "new", "format": "delta"}),
        ("object store", {"path": tmp_path / "store"}),
        ("location holds", {"table": make_table_name(), "options": {"path": str(tmp_path / "store")}}),
    ]:
        with expect_error(cause):
            publish_rows(rows, **location)


def test_staged_files_that_the_client_cannot_see_are_never_swapped_in(spark, tmp_path, monkeypatch):
    target, rows = TargetFixture(spark, tmp_path, "parquet path"), make_days(spark, "new", 1)
    target.publish_rows(make_days(spark, "old", 1))
    save = type(rows.write).save

    def save_elsewhere(writer, path, *args):
        save(writer, f"{tmp_path}/cluster_disk/{path.removeprefix('file:')}", *args)

    with target.open_publisher() as publisher:
        publisher.validate_result(rows)
        monkeypatch.setattr(type(rows.write), "save", save_elsewhere)
        with pytest.raises(RowCountError, match="counted 0"):
            publisher.publish_result(rows, RowCounts(4))
        with expect_error("this client cannot see it"):
            publisher.validate_result(rows)
    assert target.count_notes() == {"1 old": 4}


@pytest.mark.parametrize("kind", ["parquet path", "parquet table", "csv path"])
def test_a_truncated_file_blocks_no_other_slice_and_an_overwrite_repairs_it(spark, tmp_path, kind):
    target = TargetFixture(spark, tmp_path, kind)
    target.publish_rows(make_days(spark, "old", 1, 2), partition_by=["day"])
    directory = Source(**target.location).find_locations(spark)[0].removeprefix("file:")
    name = next(name for name in os.listdir(f"{directory}/day=2024-01-01") if name.startswith("part-"))
    os.truncate(f"{directory}/day=2024-01-01/{name}", 0 if kind == "csv path" else 100)
    target.publish_rows(make_days(spark, "new", 3), make_slice(3), mode="error")
    config = {"input": target.location, "output": {"path": str(tmp_path / "copy")}, "columns": {"label": "region"}}
    with expect_error(name):
        run_job("rebalance", config | {"steps": ["random_over"]}, spark)
    target.publish_rows(make_days(spark, "new", 1), make_slice(1))
    assert target.count_notes() == {"1 new": 4, "2 old": 4, "3 new": 4}


def test_another_days_wider_type_does_not_block_a_slice(spark, tmp_path):
    narrow = make_days(spark, "old", 1).withColumn("n", F.col("n").cast("int"))
    narrow.write.parquet(path := str(tmp_path / "out"), partitionBy="day")
    make_days(spark, "old", 2).write.parquet(path, "append", "day")
    publish_rows(narrow.withColumn("day", F.lit(dt.date(2024, 1, 3))), make_slice(3), path=path)
    assert Counter(row.day.day for row in read_source(spark, path=path)[1]) == {1: 4, 2: 4, 3: 4}


@pytest.mark.classic
def test_publishing_through_hadoops_client(spark, tmp_path, set_session_conf):
    """viewfs is a Hadoop file system with atomic renames that needs no server."""
    set_session_conf(f"fs.viewfs.mounttable.{tmp_path.name.replace('_', '')}.link./data", f"file://{tmp_path}")
    location = f"viewfs://{tmp_path.name.replace('_', '')}/data/out"
    publish_rows(make_days(spark, "old", 1, 2), path=location, partition_by=["day"])
    (tmp_path / "out/day=2024-01-02").chmod(0o710)
    publish_rows(make_days(spark, "new", 2), make_slice(2), path=location)
    assert Counter(row.note for row in read_source(spark, path=location)[1]) == {"old": 4, "new": 4}
    assert (tmp_path / "out/day=2024-01-02").stat().st_mode & 0o777 == 0o710
