"""The command line, called in this process so that it uses the running session."""

import json
import os
import re
import runpy
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml
from helpers import make_blobs

from imbal_spark import ImbalSparkError, load_model
from imbal_spark.app.spark_session import require_java
from imbal_spark.io.lock import TargetLock
from imbal_spark.runtime.file_system import LocalFileSystem

ROOT = Path(__file__).parents[2]


@pytest.fixture
def copy_example_config(tmp_path):
    """Return a function that copies a config from conf/, with temporary paths and an eighth of its input rows."""
    pd.read_parquet(ROOT / "examples/nyc_flights_july.parquet")[::8].to_parquet(tmp_path / "flights.parquet")

    def copy_config(name):
        text = (ROOT / "conf" / name).read_text().replace('"out/', f'"{tmp_path}/out/')
        (tmp_path / name).write_text(text.replace("examples/nyc_flights_july", f"{tmp_path}/flights"))
        return f"--config ~/{name}"

    return copy_config


@pytest.fixture
def payments(spark):
    spark.sql("drop table if exists payments")
    columns = (
        "id as txn_id",
        "sin(id) + int(id % 25 = 0) as amount",
        "int(id % 25 = 0) as fraud",
        "if(id < 900, 'EU', 'US') as region",
    )
    spark.range(1200).selectExpr(*columns, "date_add(date'2024-01-29', int(id % 3)) as day").write.saveAsTable(
        "payments"
    )


def read_report(directory):
    return json.loads(max(Path(directory).glob("*.json"), key=os.path.getmtime).read_text())


@pytest.mark.contract
def test_rebalance_then_train_then_score_keeps_the_real_prior(run_cli, tmp_path):
    run_cli(
        "rebalance --input ~/in.parquet --output ~/balanced --steps tomek,random_under,smote",
        "--set=random_under.sampling_strategy=0.2",
    )
    balanced, report = pd.read_parquet(tmp_path / "balanced"), read_report(tmp_path / "balanced/_reports")
    assert list(balanced.columns) == ["id", "x0", "x1", "x2", "label", "imbal_state", "sample_weight", "is_synthetic"]
    assert balanced.label.value_counts().tolist() == [250, 250]
    assert (report["report_version"], report["status"], report["recall"]) == (1, "succeeded", 1)
    assert (report["counts_before"], report["priors_after"]) == ({"0": 950, "1": 50}, {"0": 0.5, "1": 0.5})
    run_cli("train --input ~/balanced --model ~/model --set model.n_estimators=4")
    run_cli("score --input ~/in.parquet --model ~/model --output ~/scored.csv")
    scored = pd.concat(map(pd.read_csv, (tmp_path / "scored.csv").glob("*.csv")))
    assert len(scored) == 1000
    assert scored.score.mean() == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [pytest.param("tomek,smote", 0.02, marks=pytest.mark.contract), ("smote,tomek", 0.02), ("enn", 0.08)],
)
@pytest.mark.slow
def test_calibration_accounts_for_the_rows_that_cleaning_samplers_removed(run_cli, tmp_path, steps, tolerance):
    """Without a correction, the mean score on these outputs is too high by 10% (Tomek links) to 50% (ENN)."""
    (frame := make_blobs((3000, 1000))).to_parquet(tmp_path / "in.parquet")
    run_cli(f"rebalance --input ~/in.parquet --output ~/balanced --steps {steps} --set report.html=false")
    run_cli("train --input ~/balanced --model ~/model --set model.estimator=linear")
    assert load_model(str(tmp_path / "model")).predict_proba(frame)[:, 1].mean() == pytest.approx(0.25, rel=tolerance)


def test_writer_options_reach_the_files(run_cli, tmp_path):
    run_cli("rebalance --input ~/in.parquet --output ~/out --steps random_under --set output.options.compression=gzip")
    assert len(pd.concat(map(pd.read_parquet, (tmp_path / "out").glob("*.gz.parquet")))) == 100


def test_charts_that_fail_do_not_fail_the_run(run_cli, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("imbal_spark.reporting.charts.plot_class_counts", lambda *_: 1 / 0)
    assert (
        "could not be drawn"
        in run_cli("rebalance --input ~/in.parquet --output ~/out --steps random_over") + caplog.text
    )
    assert len(pd.read_parquet(tmp_path / "out")) == 1900


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps smot", 'Did you mean "smote"'),
        ("--steps smote --label lable", 'Did you mean "label"'),
        ("--steps smote --set smote.k_neighbours=3", 'Did you mean "k_neighbors"'),
        ("--steps smote --set output.mod=overwrite", 'Did you mean "output.mode"'),
        ("--steps smote --set output.options.compression=snapy", "output.options"),
        ("--steps smote --lable y", 'Did you mean "--label"'),
        ("--steps smote --set seed=abc", "seed must be an integer"),
        ("--steps smote --set tomek.recall=1", "not among the steps"),
        ("--steps smote --label x0", "1,000 distinct values"),
        ("--steps smote --input ~/nothing", "nothing at"),
        ("--steps smote --where id=-1", "no rows"),
        ("--steps smote --where id=1)or(1=1", "type bigint"),
        ("--steps smote --date-col id --run-date soon", "not a date"),
        ("--steps smote --config ~/none.toml", "no config file"),
        ("--steps smote --model ~/model", "rebalance does not use the setting model.path"),
        ("--steps smote --set input.options.mode=DROPMALFORMED", "input.options.mode"),
        ("--steps smote --conf spark.master=local", "spark-submit"),
        ("--steps smote --time-zone Mars/Olympus", "Unknown time zone"),
        ("--steps smote --report-dir ~/out", "report directory"),
        ("--steps smote --report-dir ~/out/reports", "report directory"),
        ("--steps smote --input-format delta", "--packages io.delta:delta-spark"),
        ("", "--steps"),
    ],
)
def test_invalid_arguments_exit_with_status_2_and_write_nothing(run_cli, tmp_path, flags, message):
    for dry_run in ("", "--dry-run"):
        assert message in run_cli(f"rebalance --input ~/in.parquet --output ~/out {flags} {dry_run}", expected_status=2)
    assert os.listdir(tmp_path) == ["in.parquet"]


def test_dry_runs_existing_output_and_a_busy_target(run_cli, spark, tmp_path):
    command = "rebalance --input ~/in.parquet --output ~/out --steps tomek,smote --set report.html=false"
    output = run_cli(command, "--dry-run")
    assert re.search(r"1 +50 +5.00% +950 +50.00%", output) and "tomek" in output
    assert os.listdir(tmp_path) == ["in.parquet"]
    run_cli(command)
    assert "--mode overwrite" in run_cli(command, expected_status=2)
    with TargetLock(LocalFileSystem(), str(tmp_path / "out")):
        assert "Another run" in run_cli(command, "--mode=overwrite", expected_status=3)
        assert "Another run" in run_cli(command, "--mode=overwrite", "--dry-run", expected_status=3)


def test_reports_mask_secrets_and_escape_markup(run_cli, tmp_path):
    markup = "<script>$x^$</script>"
    make_blobs((90, 10)).rename(columns={"x0": markup}).replace({"label": {0: "ok", 1: markup}}).to_parquet(
        tmp_path / "in.parquet"
    )
    secrets = (
        "--set input.options.fs.s3a.secret.key=hunter2 --set input.options.url=https://me:hunter2@host/?sig=hunter2"
    )
    run_cli(f"rebalance --input ~/in.parquet --output ~/out --steps smote {secrets}")
    page, text = (next((tmp_path / "out/_reports").glob(f"*.{suffix}")).read_text() for suffix in ("html", "json"))
    assert "hunter2" not in page + text
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count('src="data:image/png') == page.count("src=") == 3


@pytest.mark.slow
def test_the_example_configs_rebalance_train_and_score(run_cli, copy_example_config, tmp_path):
    for job in ("rebalance", "train", "score"):
        run_cli(f"{job} {copy_example_config(f'{job}.toml')}")
    counts = pd.read_parquet(tmp_path / "out/balanced").label.value_counts()
    assert counts[1] == counts[0] // 2
    assert pd.read_parquet(tmp_path / "out/scored").groupby("label").score.mean().diff()[1] > 0.1


@pytest.mark.slow
def test_compare_writes_a_config_that_trains(run_cli, copy_example_config, tmp_path):
    run_cli(f"compare {copy_example_config('compare.toml')}")
    assert len(read_report(tmp_path / "out/comparison")["comparison"]["ranking"]) == 4
    run_cli("train --config ~/out/comparison/recommended.toml")
    assert load_model(str(tmp_path / "out/comparison/model")).classes_ == [0, 1]


@pytest.mark.slow
def test_the_nightly_config_writes_an_audit_row_for_each_run(run_cli, copy_example_config, spark, payments):
    run_cli(f"rebalance {copy_example_config('nightly.toml')} --run-date 2024-01-31")
    run_cli(f"rebalance {copy_example_config('nightly.toml')} --run-date 2025-01-31", expected_status=4)
    row_counts = Counter((row.day.day, row.region, row.fraud) for row in spark.table("payments_balanced").collect())
    assert row_counts == {(day, "EU", fraud): 60 if fraud else 120 for day in (30, 31) for fraud in (0, 1)}
    audit = spark.table("rebalance_audit").sort("started").collect()
    assert [(row.status, json.loads(row.report).get("rows_written")) for row in audit] == [
        ("succeeded", 360),
        ("failed", None),
    ]
    spark.sql("drop table payments_balanced")


@pytest.mark.contract
@pytest.mark.slow
def test_the_databricks_notebook_and_bundle_tasks_run(run_cli, spark, payments, tmp_path, force_execution_strategy):
    widget_values = {
        "source_table": "payments",
        "label": "fraud",
        "scored_table": "walkthrough_scored",
        "volume": str(tmp_path),
    }
    widgets, pages, settings = (
        SimpleNamespace(text=lambda *_: None, get=widget_values.get),
        [],
        spark.sql("set").collect(),
    )
    notebook_globals = {
        "spark": spark,
        "dbutils": SimpleNamespace(widgets=widgets),
        "display": lambda df: df.collect(),
        "displayHTML": pages.append,
    }
    force_execution_strategy("shuffle")
    variables = runpy.run_path(str(ROOT / "examples/databricks/walkthrough.py"), notebook_globals)
    assert variables["metrics"].roc_auc > 0.7
    assert spark.table("walkthrough_scored").count() == 1200

    force_execution_strategy("streaming")
    bundle = yaml.safe_load((ROOT / "examples/databricks/databricks.yml").read_text())
    for task in bundle["resources"]["jobs"]["nightly"]["tasks"]:
        command = (
            " ".join(task["python_wheel_task"]["parameters"])
            .replace("${var.schema}.", "default.")
            .replace("${var.volume}", "~")
        )
        run_cli(re.sub("{{.*}}", "2024-01-30", command))
    assert spark.table("payments_scored").count() == 400
    assert os.listdir(tmp_path / "scratch") == []
    assert spark.sql("set").collect() == settings
    spark.sql("drop table payments_balanced")


def test_missing_java_raises_a_one_line_error(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(ImbalSparkError, match=r"^Spark needs Java 17[^\n]*$"):
        require_java()


def test_scoring_a_csv_accepts_an_empty_feature_and_keeps_microseconds(run_cli, tmp_path):
    run_cli("train --input ~/in.parquet --model ~/model --set model.kind=linear --set report.html=false")
    (tmp_path / "new.csv").write_text(
        "x0,x1,x2,at\n0.5,2.5,,2024-01-01T10:00:00.123456\n1.5,0.5,,2024-01-02T10:00:00\n"
    )
    run_cli("score --input ~/new.csv --model ~/model --output ~/scored.csv --set model.prediction_col=none")
    scored = pd.concat(map(pd.read_csv, (tmp_path / "scored.csv").glob("*.csv")))
    assert list(scored.columns) == ["x0", "x1", "x2", "at", "score"]
    assert scored.score.tolist() == pytest.approx(load_model(str(tmp_path / "model")).predict_proba(scored)[:, 1])
    assert scored["at"].tolist() == ["2024-01-01T10:00:00.123456Z", "2024-01-02T10:00:00.000000Z"]


def test_a_column_that_only_some_files_have_is_not_dropped(run_cli, tmp_path):
    (tmp_path / "lake").mkdir()
    make_blobs((90, 10)).to_parquet(tmp_path / "lake/a.parquet")
    make_blobs((0, 20), seed=1).assign(is_synthetic=True).to_parquet(tmp_path / "lake/b.parquet")
    run_cli("rebalance --input ~/lake --output ~/out --steps random_over --set report.html=false")
    assert pd.read_parquet(tmp_path / "out").is_synthetic.sum() == 80
