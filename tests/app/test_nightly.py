"""Retraining and scoring every night: what must fail before it replaces anything, and what must not."""

import datetime as dt
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import collect_multiset
from sklearn.metrics import average_precision_score
from storage_fixtures import read_tree

from imbal_spark import MissingInputError, load_model, run_job

pytestmark = pytest.mark.slow
TRAIN = "train --input ~/source --label fraud --model ~/model --mode overwrite --set model.kind=linear --exclude day"
SCORE = "score --input ~/source --model ~/model --output ~/scores --date-col day --mode overwrite"
REBALANCE = "rebalance --input ~/source --label fraud --date-col day --mode overwrite"
ROWS_PER_DAY = 400


def make_day(day_number):
    rng = np.random.default_rng(day_number)
    frame = pd.DataFrame(
        {
            "id": day_number * 1000 + np.arange(ROWS_PER_DAY),
            "amount": rng.lognormal(3, 1, ROWS_PER_DAY).round(2),
            "risk": rng.normal(size=ROWS_PER_DAY),
            "channel": rng.choice(["shop", "web", "atm"], ROWS_PER_DAY),
        }
    )
    margin = np.log(frame.amount) + 1.5 * frame.risk + (frame.channel == "web") - 7
    return frame.assign(fraud=(rng.logistic(size=ROWS_PER_DAY) < margin).astype(int))


def write_days(directory, day_numbers, transform=lambda frame: frame):
    for day_number in day_numbers:
        (partition := directory / "source" / f"day=2024-01-{day_number:02}").mkdir(parents=True, exist_ok=True)
        transform(make_day(day_number)).to_parquet(partition / "part-0.parquet", index=False)


def parse_report(output):
    return json.JSONDecoder().raw_decode(output)[0]


@pytest.fixture(scope="module")
def first_week(spark, tmp_path_factory):
    write_days(directory := tmp_path_factory.mktemp("week"), range(1, 8))
    config = {"input": {"path": f"{directory}/source"}, "columns": {"label": "fraud", "exclude": ["day"]}}
    run_job("train", config | {"model": {"path": f"{directory}/model", "kind": "linear"}, "report": {"html": False}})
    return directory


@pytest.fixture(autouse=True)
def _copy_first_week(first_week, tmp_path, monkeypatch):
    shutil.copytree(first_week, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_an_unreachable_criterion_keeps_the_stored_model(run_cli, tmp_path):
    files = read_tree(tmp_path / "model")
    output = run_cli(f"{TRAIN} --set model.min_precision=0.999", expected_status=2)
    assert "cannot meet min_precision=0.999" in output
    assert read_tree(tmp_path / "model") == files


def test_a_new_feature_is_refused_until_it_is_allowed_and_a_leak_is_named(run_cli, tmp_path):
    write_days(tmp_path, range(1, 8), lambda frame: frame.assign(chargeback=frame.fraud == 1))
    files = read_tree(tmp_path / "model")
    assert 'adds "chargeback"' in run_cli(TRAIN, expected_status=2)
    assert read_tree(tmp_path / "model") == files
    assert '"chargeback" is a probable leak' in run_cli(f"{TRAIN} --allow-feature-change")
    assert "chargeback" in load_model(str(tmp_path / "model")).feature_importances_


@pytest.mark.parametrize(
    ("transform", "fragment"),
    [
        (lambda frame: frame.assign(fraud=frame.fraud.mask(frame.index < 9, -1)), "the classes [-1, 0, 1]"),
        (lambda frame: frame.assign(risk=frame.risk.round().astype(str)), '"risk" is of type string'),
    ],
    ids=["stray label", "another type"],
)
def test_other_classes_or_types_count_as_a_change_of_features(run_cli, tmp_path, transform, fragment):
    write_days(tmp_path, range(1, 8), transform)
    assert fragment in run_cli(f"{TRAIN} --dry-run", expected_status=2)


def test_a_worse_model_is_refused_and_earlier_versions_can_score(run_cli, tmp_path):
    write_days(tmp_path, range(8, 15))
    files, first_uid = read_tree(tmp_path / "model"), load_model(str(tmp_path / "model")).uid
    worse = "--set model.kind=boosted --set model.estimator_params={num_iterations=1,num_leaves=2}"
    assert "significantly worse" in run_cli(f"{TRAIN} {worse}", expected_status=2)
    assert read_tree(tmp_path / "model") == files

    report = parse_report(run_cli(f"{TRAIN} --json"))
    assert (report["model"]["version"], report["stored_model_comparison"]["is_worse"]) == (2, False)
    run_cli(f"{SCORE} --run-date 2024-01-08 --model-id-col model --model-version 1")
    run_cli(f"{SCORE} --run-date 2024-01-09 --model-id-col model")
    uids = pd.read_parquet(tmp_path / "scores").groupby("day", observed=True).model.unique().map(list)
    assert uids.tolist() == [[first_uid], [report["model"]["uid"]]]
    assert "Its versions are [1, 2]" in run_cli(f"{SCORE} --run-date 2024-01-09 --model-version 3", expected_status=2)


@pytest.mark.parametrize(
    ("column", "transform"),
    [
        ("amount", lambda frame: frame.assign(amount=frame.amount * 100)),
        ("channel", lambda frame: frame.replace({"web": "online"})),
    ],
    ids=["cents", "recoded"],
)
def test_a_gross_change_fails_before_publishing_and_is_in_the_report(run_cli, tmp_path, column, transform):
    write_days(tmp_path, [8], transform)
    command = f"{SCORE} --run-date 2024-01-08 --json --report-dir ~/reports"
    report = parse_report(run_cli(command, expected_status=2))
    assert (report["status"], report["drift"]["columns"][0]["column"]) == ("failed", column)
    assert f'"{column}"' in report["error"]
    assert "Score distribution" in next((tmp_path / "reports").glob("*.html")).read_text()
    assert not (tmp_path / "scores").exists()
    drift = parse_report(run_cli(f"{command} --allow-drift"))["drift"]
    assert drift["gross_changes"]
    assert drift["alert_count"] == pd.read_parquet(tmp_path / "scores").prediction.sum()


def test_the_alert_count_is_exact_if_drift_is_measured_on_a_sample(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("imbal_spark.app.score._DRIFT_SAMPLE_ROWS", 500)
    report = parse_report(run_cli("score --input ~/source --model ~/model --output ~/scores.csv --reasons 2 --json"))
    scores = pd.concat(map(pd.read_csv, (tmp_path / "scores.csv").glob("*.csv")))
    assert report["drift_sample_rows"] < 600
    assert (report["drift"]["row_count"], report["drift"]["alert_count"]) == (len(scores), scores.prediction.sum())
    assert [list(reason) for reason in json.loads(scores.reasons.iloc[0])] == [["column", "value", "contribution"]] * 2


def test_dates_that_have_not_arrived_are_named_with_a_retryable_status(run_cli, tmp_path):
    output = run_cli(f"{SCORE} --run-date 2024-01-10 --days 7", expected_status=4)
    assert "no rows for 2024-01-08, 2024-01-09, 2024-01-10." in output
    run_cli(f"{SCORE} --run-date 2024-01-08", expected_status=4)
    run_cli("score --input ~/source/day=2024-01-08 --model ~/model --output ~/scores", expected_status=4)
    run_cli("score --input ~/sorce --model ~/model --output ~/scores", expected_status=2)
    assert not (tmp_path / "scores").exists()
    assert "No rows for 2024-01-08." in run_cli(f"{SCORE} --run-date 2024-01-08 --days 2 --allow-missing-days")


def test_a_backfill_gives_each_day_its_nightly_result_and_skips_a_missing_day(spark, run_cli, tmp_path):
    shutil.rmtree(tmp_path / "source" / "day=2024-01-02")
    command = f"{REBALANCE} --steps random_under --set report.html=false"
    backfill = f"{command} --output ~/backfill --start-date 2024-01-01 --end-date 2024-01-03 --json"
    report = parse_report(run_cli(backfill, expected_status=4))
    assert [run["status"] for run in report["runs"]] == ["succeeded", "failed", "succeeded"]
    assert report["missing_dates"] == ["2024-01-02"]
    for date in ("2024-01-01", "2024-01-03"):
        run_cli(f"{command} --output ~/nightly --run-date {date}")
    backfilled, nightly = (spark.read.parquet(str(tmp_path / name)) for name in ("backfill", "nightly"))
    assert collect_multiset(backfilled) == collect_multiset(nightly)


def test_a_new_source_column_is_added_on_request_or_left_out(spark, run_cli, tmp_path):
    run_cli(f"{SCORE} --run-date 2024-01-07")
    write_days(tmp_path, [8], lambda frame: frame.assign(note="new"))
    assert "--merge-schema" in run_cli(f"{SCORE} --run-date 2024-01-08", expected_status=2)
    run_cli(f"{SCORE} --run-date 2024-01-06 --output-columns id,amount,risk,channel,fraud")
    run_cli(f"{SCORE} --run-date 2024-01-08 --merge-schema")
    scores = spark.read.option("mergeSchema", "true").parquet(str(tmp_path / "scores"))
    counts = {(row.day.day, row.note): row["count"] for row in scores.groupBy("day", "note").count().collect()}
    assert counts == dict.fromkeys([(6, None), (7, None), (8, "new")], ROWS_PER_DAY)
    run_cli(f"{SCORE} --run-date 2024-01-08 --output ~/narrow --output-columns score,id")
    assert list(pd.read_parquet(tmp_path / "narrow")) == ["score", "id", "day"]


def test_a_slice_without_a_positive_row_passes_through(spark, run_cli, tmp_path):
    write_days(tmp_path, [8], lambda frame: frame.assign(fraud=0))
    command = f"{REBALANCE} --steps random_under,smote --set random_under.sampling_strategy=0.5 --output ~/balanced"
    assert "pass through" in run_cli(f"{command} --run-date 2024-01-08")
    run_cli(f"{command} --run-date 2024-01-07")
    rows = spark.read.parquet(str(tmp_path / "balanced")).where("day = '2024-01-08'").toPandas().sort_values("id")
    assert rows.amount.tolist() == make_day(8).amount.tolist()
    assert (set(rows.sample_weight), set(rows.is_synthetic)) == ({1}, {False})
    report = parse_report(run_cli(f"{TRAIN} --input ~/balanced --model ~/second --json"))
    assert report["priors"]["1"] == pytest.approx(make_day(7).fraud.sum() / (2 * ROWS_PER_DAY))


def test_the_evaluate_job_joins_late_labels(run_cli, tmp_path):
    write_days(tmp_path, [8, 9])
    run_cli(f"{SCORE} --run-date 2024-01-09 --days 2 --output-columns id")
    command = "evaluate --input ~/scores --labels ~/labels.csv --id id --label fraud --groups day --top-k 10 --json"
    make_day(1)[["id", "fraud"]].to_csv(tmp_path / "labels.csv", index=False)
    run_cli(command, expected_status=4)
    (labels := pd.concat([make_day(8), make_day(9)[:300]])[["id", "fraud"]]).to_csv(
        tmp_path / "labels.csv", index=False
    )
    report, rows = parse_report(run_cli(command)), pd.read_parquet(tmp_path / "scores").merge(labels)
    assert (report["rows"], report["labeled_rows"]) == (800, 700)
    assert report["metrics"]["average_precision"] == pytest.approx(average_precision_score(rows.fraud, rows.score))
    expected = [(str(day), one.nlargest(10, "score").fraud.mean()) for day, one in rows.groupby("day", observed=True)]
    assert [(group["day"], group["precision_at_k"]) for group in report["metrics"]["groups"]] == expected
    pd.concat([labels, labels[:1].assign(fraud=lambda one: 1 - one.fraud)]).to_csv(tmp_path / "labels.csv", index=False)
    assert "different labels for id=8000" in run_cli(command, expected_status=2)


def test_the_evaluate_job_takes_a_list_of_positive_rows_and_scores_without_metadata(run_cli, tmp_path):
    run_cli(f"{SCORE} --run-date 2024-01-07 --output-columns id --output-format csv")
    make_day(7).query("fraud == 1")[["id", "fraud"]].to_parquet(tmp_path / "disputes.parquet", index=False)
    command = "evaluate --input ~/scores --labels ~/disputes.parquet --id id --label fraud --json"
    assert "--default-label" in run_cli(command, expected_status=2)
    scores = load_model(str(tmp_path / "model")).predict_proba(make_day(7))[:, 1]
    metrics = parse_report(run_cli(f"{command} --default-label 0"))["metrics"]
    assert metrics["average_precision"] == pytest.approx(average_precision_score(make_day(7).fraud, scores))


def test_run_job_raises_the_missing_input_error(tmp_path):
    config = {"input": {"path": f"{tmp_path}/source"}, "slice": {"date_col": "day", "run_date": dt.date(2024, 2, 1)}}
    with pytest.raises(MissingInputError, match="2024-02-01"):
        run_job("train", config | {"columns": {"label": "fraud"}, "model": {"path": f"{tmp_path}/second"}})
