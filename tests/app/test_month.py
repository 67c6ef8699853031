"""A month in production on Delta, through the command line."""

import datetime as dt
import json
import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F
from storage_fixtures import make_table_name

simulate_transactions = runpy.run_path(str(Path(__file__).parents[2] / "examples/transactions.py"))[
    "simulate_transactions"
]
APRIL = [dt.date(2024, 4, day) for day in range(1, 31)]
LATE_DAY, NEW_COLUMN_DAY, CENTS_DAY = APRIL[5], APRIL[12], APRIL[20]


@pytest.mark.warehouse
def test_a_month_of_weekly_training_and_daily_scoring(spark, run_cli, tmp_path):
    pq.write_table(simulate_transactions(40_000, fraud_rate=0.05), tmp_path / "all.parquet")
    transactions = spark.read.parquet(str(tmp_path / "all.parquet"))
    source, scores, uids = make_table_name(), make_table_name(), []
    common = f"--input-table {source} --model ~/model --date-col event_date --report-dir ~/reports --json"
    common += " --set report.html=false"

    def run_job(command, expected_status=0):
        return json.JSONDecoder().raw_decode(run_cli(command, expected_status=expected_status))[0]

    def deliver_rows(first_day, last_day, amount_factor=1):
        rows = transactions.where(F.col("event_date").between(first_day, last_day))
        rows = rows.withColumn("amount", (F.col("amount") * amount_factor).cast("decimal(10, 2)"))
        writer = (rows if last_day >= NEW_COLUMN_DAY else rows.drop("is_disputed")).coalesce(1).write
        options = {"replaceWhere": f"event_date between '{first_day}' and '{last_day}'", "mergeSchema": "true"}
        writer.options(**options).saveAsTable(source, "delta", "overwrite" if uids else "append")

    def train_model(day, flags="", expected_status=0):
        command = f"train {common} --run-date {day} --days 28 --label is_fraud --set model.kind=linear --mode overwrite"
        report = run_job(f"{command} {flags}", expected_status)
        uids.extend([] if expected_status else [report["model"]["uid"]])
        return report

    def score_days(flags, expected_status=0):
        target = f"--output-table {scores} --output-format delta --mode overwrite --model-id-col model --reasons 2"
        return run_job(f"score {common} {target} {flags}", expected_status)

    def score_window(first_day, last_day, flags=""):
        """Uneventful days share one run, because each run on Delta takes many seconds."""
        report = score_days(f"--run-date {last_day} --days {(last_day - first_day).days + 1} {flags}")
        assert report["drift"]["gross_changes"] == []

    # Week 1: a day is late, and is backfilled with the next one.
    deliver_rows(dt.date(2024, 3, 1), APRIL[4])
    train_model(dt.date(2024, 3, 31))
    score_window(APRIL[0], APRIL[4])
    assert str(LATE_DAY) in score_days(f"--run-date {LATE_DAY}", 4)["error"]
    deliver_rows(LATE_DAY, APRIL[11])
    backfill = score_days(f"--start-date {LATE_DAY} --end-date {APRIL[6]}")
    assert [run["status"] for run in backfill["runs"]] == ["succeeded"] * 2

    # Week 2: the source gains a column that leaks the label.
    assert not train_model(APRIL[6])["stored_model_comparison"]["is_worse"]
    score_window(APRIL[7], APRIL[11])
    deliver_rows(NEW_COLUMN_DAY, APRIL[19])
    assert "is_disputed" in score_days(f"--run-date {NEW_COLUMN_DAY}", 2)["error"]
    score_days(f"--run-date {NEW_COLUMN_DAY} --merge-schema")
    score_days(f"--run-date {APRIL[13]}")

    # Week 3: the retraining is refused, so the model stays. Amounts arrive in cents for one night.
    assert 'adds "is_disputed"' in train_model(APRIL[13], expected_status=2)["error"]
    score_window(APRIL[14], APRIL[19])
    deliver_rows(CENTS_DAY, CENTS_DAY, 100)
    assert '"amount" is about' in score_days(f"--run-date {CENTS_DAY}", 2)["error"]
    assert spark.table(scores).where(F.col("event_date") == CENTS_DAY).isEmpty()
    deliver_rows(CENTS_DAY, APRIL[-1])
    score_days(f"--run-date {CENTS_DAY}")

    # Week 4: someone adopts the leak. Its day is scored again with the previous version.
    assert train_model(APRIL[20], "--allow-feature-change --allow-worse-model")["model"]["version"] == 3
    assert score_days(f"--run-date {APRIL[21]}")["model"]["uid"] == uids[2]
    score_window(APRIL[21], APRIL[-1], "--model-version 2")

    result, expected = spark.table(scores), transactions.where(F.col("event_date").between(APRIL[0], APRIL[-1]))
    assert sorted(result.select("transaction_id").collect()) == sorted(expected.select("transaction_id").collect())
    models = dict(result.select("event_date", "model").distinct().collect())
    assert models == {day: uids[min(index // 7, 1)] for index, day in enumerate(APRIL)}
    assert result.where(F.col("is_disputed").isNull()).select("event_date").distinct().count() == 12
    metrics = run_job(f"evaluate --input-table {scores} --label is_fraud --groups event_date --report-dir ~/r --json")
    assert len(metrics["metrics"]["groups"]) == len(APRIL)
    assert metrics["metrics"]["roc_auc"] > 0.8
