"""Reasons, drift, recalibration and serving of models that were fitted on a raw Spark table."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import expect_error, make_blobs
from pyspark.sql import functions as F

from imbal_spark import (
    BalancedBaggingClassifier,
    BoostedClassifier,
    CalibratedClassifier,
    FocalLogisticRegression,
    load_model,
)

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/transactions.py"))
SERVING_SCRIPT = """
import json, os, sys
os.environ.update(PATH="", JAVA_HOME="/nonexistent")
if sys.argv[1] == "without_pyspark":
    sys.modules["pyspark"] = None
from imbal_spark import load_model
model, records = load_model(sys.argv[2]), json.load(sys.stdin)
print(json.dumps([type(model).__name__, [model.predict_proba(record)[0, 1] for record in records]]))
"""


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("transactions") / "part-0.parquet"
    pq.write_table(EXAMPLE["simulate_transactions"](3000, fraud_rate=0.08).drop(["is_disputed"]), path)
    return path


@pytest.fixture(scope="module")
def transactions(spark, source_path):
    return spark.read.parquet(str(source_path))


@pytest.fixture(scope="module")
def model(transactions):
    return BalancedBaggingClassifier(label_col="is_fraud", n_estimators=3, min_recall=0.7).fit(transactions)


@pytest.mark.contract
@pytest.mark.smoke
def test_spark_and_pandas_give_the_same_reasons_and_drift(model, transactions, source_path):
    frame = pq.read_table(source_path).to_pandas()
    explained = model.explain_predictions(transactions)
    assert explained.schema["reasons"].dataType.simpleString() == (
        "array<struct<column:string,value:string,contribution:double>>"
    )
    assert model.explain_predictions(model.transform(transactions)).columns == explained.columns
    rows, expected = explained.sort("transaction_id").collect(), model.explain_predictions(frame)
    assert [row.score for row in rows] == pytest.approx(expected.score.tolist())
    actual_reasons = [reason.asDict() for row in rows for reason in row.reasons]
    assert actual_reasons == [pytest.approx(reason, abs=1e-4) for reasons in expected.reasons for reason in reasons]
    values = {reason.column: (reason.value, row) for row in rows for reason in row.reasons if reason.value}
    for name in ("signup_date", "merchant_id", "memo"):
        assert values[name][0] == str(values[name][1][name])
    assert values["terminal.entry_mode"][0] == values["terminal.entry_mode"][1].terminal.entry_mode

    drift, pandas_drift = model.compute_drift(transactions.repartition(3)), model.compute_drift(frame)
    assert (drift.alert_count, drift.gross_changes) == (expected.prediction.sum(), [])
    assert drift.columns.psi.max() < 0.05
    assert drift.to_dict()["columns"] == [pytest.approx(row) for row in pandas_drift.to_dict()["columns"]]


def test_a_tuned_model_is_saved_with_its_holdout_and_its_parameters(model, transactions, tmp_path):
    (tuned := model.tune_threshold(alert_rate=0.02)).save(str(tmp_path))
    loaded = load_model(str(tmp_path))
    assert (type(loaded), loaded.uid, loaded.threshold_) == (type(model), tuned.uid, tuned.threshold_)
    assert loaded.tune_threshold(min_recall=0.7).threshold_ == model.threshold_ < tuned.threshold_
    expected = BalancedBaggingClassifier(label_col="is_fraud", n_estimators=3, alert_rate=0.02)
    assert loaded.get_training_params() == vars(expected.options)
    scored = loaded.transform(transactions).select("score", "prediction").toPandas()
    np.testing.assert_array_equal(scored.prediction, scored.score >= tuned.threshold_)


@pytest.mark.parametrize(
    "estimator", [FocalLogisticRegression(alert_rate=0.1), BoostedClassifier()], ids=["tuned", "without a holdout"]
)
def test_refit_calibration_adopts_the_prior_of_new_rows_and_keeps_the_ranking(spark, estimator):
    model, frame = estimator.fit(spark.createDataFrame(make_blobs((500, 250)))), make_blobs((3000, 150), seed=1)
    before = model.predict_proba(frame)[:, 1]
    refitted = model.refit_calibration(spark.createDataFrame(frame))
    after = refitted.predict_proba(frame)[:, 1]
    assert after.mean() == pytest.approx(frame.label.mean(), rel=0.02)
    assert (np.diff(after[np.argsort(before)]) > -1e-12).all()
    np.testing.assert_array_equal(model.predict_proba(frame)[:, 1], before)
    if estimator.options.alert_rate:
        assert refitted.predict(frame).mean() == pytest.approx(0.1, abs=0.001)
    else:
        with expect_error("no holdout", "refit_calibration"):
            model.get_threshold_table()
        assert refitted.threshold_ in refitted.get_threshold_table().threshold.tolist()


@pytest.mark.parametrize(
    ("environment", "is_wrapped"), [("without_pyspark", False), ("without_pyspark", True), ("without_java", False)]
)
def test_a_saved_model_scores_json_records_without_spark(
    model, transactions, source_path, tmp_path, environment, is_wrapped
):
    model = CalibratedClassifier(model).fit(transactions) if is_wrapped else model
    model.save(str(tmp_path))
    records = json.dumps(pq.read_table(source_path)[:40].to_pylist(), default=str)
    records = json.dumps([record | {"amount": float(record["amount"])} for record in json.loads(records)])
    command = [sys.executable, "-c", SERVING_SCRIPT, environment, tmp_path]
    result = subprocess.run(command, input=records, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    class_name, scores = json.loads(result.stdout)
    assert class_name == ("LocalModel" if environment == "without_pyspark" else type(model).__name__)
    assert scores == pytest.approx([row.score for row in model.transform(transactions.limit(40)).collect()])


@pytest.mark.classic
def test_a_stream_gets_the_scores_and_the_reasons_of_a_batch(spark, model, transactions, source_path, tmp_path):
    stream = spark.readStream.schema(transactions.schema).parquet(str(source_path.parent))
    columns = "transaction_id", "score", "prediction", F.col("reasons.column")
    writer = model.explain_predictions(stream).select(*columns).writeStream.trigger(availableNow=True)
    query = writer.start(str(tmp_path / "scores"), "parquet", checkpointLocation=str(tmp_path / "checkpoint"))
    assert query.awaitTermination(120)
    expected = model.explain_predictions(transactions).select(*columns)
    assert sorted(spark.read.parquet(str(tmp_path / "scores")).collect()) == sorted(expected.collect())
    assert model.transform(stream).isStreaming
