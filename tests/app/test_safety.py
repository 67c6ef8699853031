"""What the jobs guarantee beyond publishing: preflight, reports, keys, types, secrets and SIGTERM."""

import datetime as dt
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from hypothesis import given
from hypothesis import strategies as st
from storage_fixtures import make_table_name, needs_jars, read_source, read_tree

from imbal_spark import load_model, run_job
from imbal_spark.app.jobs import load_job_config
from imbal_spark.io.targets.file_writer import FileWriter
from imbal_spark.runtime.file_system import LocalFileSystem
from imbal_spark.runtime.termination import replace_sigterm_handler
from imbal_spark.sampling.over_sampling.keys import find_free_range


@pytest.fixture
def config(tmp_path, monkeypatch):
    """A rebalance config, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    make_blobs((90, 10)).to_parquet(tmp_path / "in.parquet")
    output = {"path": str(tmp_path / "out"), "mode": "overwrite"}
    return {
        "input": {"path": str(tmp_path / "in.parquet")},
        "output": output,
        "steps": ["random_over"],
        "report": {"html": False},
    }


def read_report(directory):
    return json.loads(max(Path(directory).glob("*.json"), key=os.path.getmtime).read_text())


@pytest.mark.parametrize(
    ("job", "settings", "name"),
    [
        ("score", {"columns": {"label": "y"}, "model": {"path": "m"}}, "columns.label"),
        ("score", {"steps": ["smote"], "model": {"path": "m"}}, "steps"),
        ("rebalance", {"steps": ["smote"], "compare": {"n_splits": 2}}, "compare.n_splits"),
        ("train", {"output": {"path": "m", "format": "csv"}}, "output.format"),
        ("compare", {"output": {"table": "t"}}, "output.table"),
    ],
)
def test_a_job_refuses_a_setting_that_it_does_not_use(job, settings, name):
    with expect_error(f"{job} does not use the setting {name}"):
        load_job_config(job, {"input": {"path": "in"}, "output": {"path": "out"}, **settings})


def test_reports_and_models_are_never_written_into_a_table(spark, config, tmp_path):
    run_job("rebalance", config, spark)
    table, before = config["output"]["path"], read_tree(tmp_path)
    other_output, warehouse = {"path": str(tmp_path / "other")}, spark.conf.get("spark.sql.warehouse.dir")
    for job, settings, cause in [
        ("rebalance", {"report": {"dir": table}}, "report directory"),
        ("rebalance", {"report": {"dir": table}, "output": other_output}, "holds a table"),
        ("rebalance", {"output": {"path": f"{table}/inner"}}, "inside the table"),
        ("rebalance", {"input": {"path": table}}, "is, contains or lies inside"),
        ("rebalance", {"output": {"table": "new"}, "report": {"dir": f"{warehouse}/new"}}, "report directory"),
        ("rebalance", {"scratch_dir": f"{table}/scratch"}, "scratch directory"),
        ("rebalance", {"report": {"dir": f"{tmp_path}/in.parquet/_reports"}}, "not a writable directory"),
        ("train", {"steps": [], "output": other_output, "columns": {"exclude": "x0,x1,x2"}}, "no usable feature"),
        ("compare", {}, "holds a table"),
        ("train", {"steps": []}, "not part of a saved model"),
    ]:
        for dry_run in (False, True):
            with expect_error(cause):
                run_job(job, config | settings | {"dry_run": dry_run}, spark)
    assert read_tree(tmp_path) == before


def test_a_users_file_blocks_a_run_with_or_without_overwrite(spark, config, tmp_path):
    LocalFileSystem().write_bytes(f"{tmp_path}/out/_reports/notes.docx", b"PK")
    for mode in ("error", "overwrite"):
        with expect_error("_reports/notes.docx"):
            run_job("rebalance", config | {"output": {**config["output"], "mode": mode}}, spark)
    assert read_tree(tmp_path / "out") == {"_reports/notes.docx": b"PK"}


@needs_jars
def test_a_delta_output_contains_only_the_tables_files(spark, config, tmp_path, monkeypatch):
    monkeypatch.setattr("imbal_spark.app.context.DEFAULT_REPORT_DIRECTORY", str(tmp_path / "imbal_reports"))
    config["output"]["format"] = "delta"
    run_job("rebalance", config, spark)
    assert read_report(tmp_path / "imbal_reports")["rows_written"] == 180
    assert not (tmp_path / "out/_reports").exists()


@pytest.mark.contract
def test_an_overwrite_keeps_permissions_and_never_stages_more_readable_data(spark, config, tmp_path, monkeypatch):
    run_job("rebalance", config, spark)
    for path in (output := tmp_path / "out", *output.glob("part-*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    append_rows, staging_modes = FileWriter.append_rows, []

    def record_mode(writer, df, path):
        append_rows(writer, df, path)
        staging_modes.append(os.stat(path.removeprefix("file:")).st_mode & 0o777)

    monkeypatch.setattr(FileWriter, "append_rows", record_mode)
    run_job("rebalance", config, spark)
    assert (staging_modes, output.stat().st_mode & 0o777) == ([0o700], 0o700)
    assert {path.stat().st_mode & 0o777 for path in output.glob("part-*")} == {0o600}


def test_an_audit_table_with_an_extra_column_gets_its_row_and_the_report_is_written(spark, config, tmp_path):
    columns = "team string, report string, run_id string, job string, status string, started string"
    spark.sql(f"create table {(name := make_table_name())} ({columns}) using parquet")
    config["report"]["audit_table"] = name
    run_job("rebalance", config, spark)
    report, row = read_report(tmp_path / "out/_reports"), spark.table(name).first()
    assert (row.team, row.status, json.loads(row.report)) == (None, "succeeded", report)
    spark.range(1).toDF("run_id").write.saveAsTable(other_name := make_table_name())
    with expect_error("is not an audit table"):
        run_job("rebalance", config | {"report": {"audit_table": other_name}}, spark)


def test_secrets_reach_neither_a_report_nor_an_exception(spark, config, tmp_path):
    secret = "hunter" + "2"
    config["report"] |= {"dir": str(tmp_path / "reports"), "html": True}
    for section, settings in [
        ("input", {"path": f"{tmp_path}/none?token={secret}"}),
        ("input", {**config["input"], "options": {"datetimeRebaseMode": secret, "keyMaterial": secret}}),
        ("output", {**config["output"], "options": {"parquet.compression": secret}}),
    ]:
        with pytest.raises((ValueError, RuntimeError)) as failure:
            run_job("rebalance", config | {section: settings}, spark)
        assert secret not in "".join(traceback.format_exception(failure.value))
    reports = read_tree(tmp_path / "reports")
    assert len(reports) == 6
    assert not [name for name, content in reports.items() if secret.encode() in content]


@given(st.lists(st.tuples(st.integers(-99, -1), st.integers(0, 20))), st.integers(1, 30), st.integers(-50, -1))
def test_a_free_range_of_keys_is_found_if_there_is_one(starts_and_lengths, size, preferred):
    used_ranges = [(start - length, start) for start, length in starts_and_lengths]
    used_keys = {key for low, high in used_ranges for key in range(low, high + 1)}
    free_starts = [top for top in range(-100 + size - 1, 0) if used_keys.isdisjoint(range(top - size + 1, top + 1))]
    expected = max((top for top in free_starts if top <= preferred), default=max(free_starts, default=None))
    assert find_free_range(used_ranges, size, preferred, -100, -1) == expected


@pytest.mark.slow
def test_narrow_synthetic_keys_never_repeat_in_a_target(spark, config, tmp_path):
    """The negative smallint values suffice for four of these days, and the preferred key ranges all overlap."""
    days = [dt.date(2024, 1, number) for number in range(1, 4)]
    frame = make_blobs((18_000, 30)).assign(id=lambda frame: frame.id.astype(np.int16))
    frame.assign(day=[days[index % 3] for index in frame.groupby("label").cumcount()]).to_parquet(
        tmp_path / "in.parquet"
    )

    def run_daily_job(day):
        run_job("rebalance", config | {"slice": {"date_col": "day", "run_date": day}}, spark)
        return sorted(pd.read_parquet(tmp_path / "out", columns=["id"]).id)

    keys = [run_daily_job(day) for day in days][-1]
    assert len(keys) == len(set(keys)) == 36_000
    assert run_daily_job(days[1]) == keys


@pytest.mark.parametrize("file_format", ["csv", "json"])
@pytest.mark.slow
def test_text_is_read_as_the_targets_or_the_models_type(spark, config, tmp_path, file_format):
    model = {"path": str(tmp_path / "model"), "kind": "linear", "calibrate": False}
    make_blobs((90, 10)).rename(columns={"x0": "fee"})[["fee", "label"]].to_parquet(tmp_path / "in.parquet")
    run_job("train", {"input": config["input"], "model": model, "report": config["report"]}, spark)
    for job, fees in (("rebalance", (0.5, 2, None)), ("score", (2, 0.5, None))):
        for number, fee in enumerate(fees, 1):
            frame = pd.DataFrame({"fee": pd.Series([fee] * 3, dtype=object), "label": [0, 0, 1], "batch": number})
            path = tmp_path / f"batch.{file_format}"
            if file_format == "csv":
                frame.to_csv(path, index=False)
            else:
                frame.to_json(path, orient="records", lines=True)
            settings = {"steps": ["random_over"]} if job == "rebalance" else {"model": {"path": model["path"]}}
            settings |= {"input": {"path": str(path)}, "output": {"path": str(tmp_path / job)}}
            run_job(job, settings | {"slice": {"where": {"batch": number}}, "report": config["report"]}, spark)
        assert {row.batch: row.fee for row in read_source(spark, path=tmp_path / job)[1]} == dict(enumerate(fees, 1))


def test_score_escapes_formulas_in_csv_and_rebalance_does_not(spark, config, tmp_path):
    make_blobs((90, 10)).assign(memo='=HYPERLINK("x")').to_parquet(tmp_path / "in.parquet")
    common = {"input": config["input"], "report": config["report"]}
    run_job("train", common | {"model": {"path": str(tmp_path / "model"), "kind": "linear", "calibrate": False}}, spark)
    run_job(
        "score",
        common | {"model": {"path": str(tmp_path / "model")}, "output": {"path": str(tmp_path / "score.csv")}},
        spark,
    )
    run_job("rebalance", config | {"output": {"path": str(tmp_path / "rebalance.csv")}}, spark)
    memos = [set(pd.read_csv(next((tmp_path / f"{job}.csv").glob("*.csv"))).memo) for job in ("score", "rebalance")]
    assert memos == [{'\'=HYPERLINK("x")'}, {'=HYPERLINK("x")'}]


@pytest.mark.parametrize("size", [0, pytest.param(100, marks=pytest.mark.contract)])
@pytest.mark.slow
def test_a_truncated_model_is_named_and_an_overwrite_repairs_it(spark, config, tmp_path, size):
    model = {"path": str(path := tmp_path / "model"), "kind": "linear", "calibrate": False}
    settings = {"input": config["input"], "model": model, "output": {"mode": "overwrite"}, "report": config["report"]}
    run_job("train", settings, spark)
    os.truncate(state_file := next(path.glob("state/0/part-*")), size)
    with expect_error("damaged", state_file.name):
        load_model(str(path))
    (path / "state/0").chmod(0o700)
    run_job("train", settings, spark)
    assert (load_model(str(path)).classes_, (path / "state/0").stat().st_mode & 0o777) == ([0, 1], 0o700)
    for name in ("metadata/notes.docx", "metadata/_notes.txt"):
        (path / name).write_bytes(b"PK")
        with expect_error(name):
            run_job("train", settings, spark)


def test_sigterm_during_the_swap_rolls_back_and_leaves_a_report_and_an_audit_row(spark, config, tmp_path, monkeypatch):
    config["report"] |= {"dir": str(tmp_path / "reports"), "audit_table": (audit_table := make_table_name())}
    run_job("rebalance", config, spark)
    before, rename_path = read_tree(tmp_path / "out"), LocalFileSystem.rename_path

    def rename_and_signal(file_system, source, destination):
        rename_path(file_system, source, destination)
        if "/old/" in destination:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(LocalFileSystem, "rename_path", rename_and_signal)
    with pytest.raises(SystemExit) as failure:
        run_job("rebalance", config, spark)
    assert (failure.value.code, read_tree(tmp_path / "out")) == (143, before)
    assert "SIGTERM" in read_report(tmp_path / "reports")["error"]
    assert sorted(row.status for row in spark.table(audit_table).collect()) == ["failed", "succeeded"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_after_the_commit_lets_the_job_finish_and_is_then_delivered(spark, config, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "imbal_spark.app.context.JobContext.set_report_parent", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    config["report"]["dir"], statuses = str(tmp_path / "reports"), []
    with replace_sigterm_handler(lambda *_: statuses.append(read_report(tmp_path / "reports")["status"])):
        run_job("rebalance", config, spark)
    assert (statuses, len(pd.read_parquet(tmp_path / "out"))) == (["succeeded"], 180)


@pytest.mark.classic
@pytest.mark.slow
def test_sigterm_to_the_command_lines_process_group_during_the_write(config, tmp_path):
    """The job also starts its own session here, with --conf and a Hive catalog."""
    LocalFileSystem().write_bytes(f"{tmp_path}/out/part-0.parquet", (tmp_path / "in.parquet").read_bytes())
    before = read_tree(tmp_path / "out")
    command = [
        sys.executable,
        "-m",
        "imbal_spark",
        "rebalance",
        "--input=in.parquet",
        "--output=out",
        "--mode=overwrite",
    ]
    command += ["--steps=random_over", "--set=random_over.sampling_strategy={1=200000000}", "--audit-table=audit"]
    command += [f"--conf=spark.sql.warehouse.dir={tmp_path}/tables"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_")}
    with subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.PIPE, text=True) as job:
        deadline = time.monotonic() + 300
        while job.poll() is None and time.monotonic() < deadline and not any(tmp_path.glob("_imbal_work_out/new/*/0")):
            time.sleep(0.05)
        time.sleep(1)
        os.killpg(job.pid, signal.SIGTERM)
        errors = job.communicate(timeout=300)[1]
    assert (job.returncode, read_tree(tmp_path / "out")) == (143, before), errors
    assert "SIGTERM" in read_report(tmp_path / "imbal_reports")["error"]
    assert pd.read_parquet(tmp_path / "tables/audit").status.tolist() == ["failed"]
    assert (tmp_path / "metastore_db").is_dir()
    assert not list(tmp_path.glob("_imbal*"))
