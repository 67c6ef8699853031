"""A model in a real local MLflow store."""

import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import expect_error
from pyspark.sql import functions as F

import imbal_spark
from imbal_spark import BalancedBaggingClassifier

pytestmark = pytest.mark.warehouse
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/transactions.py"))


def test_a_logged_model_scores_through_pyfunc_and_spark_udf(spark, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    table = EXAMPLE["simulate_transactions"](2000, fraud_rate=0.08).drop(["is_disputed"])
    pq.write_table(table, tmp_path / "in.parquet")
    df = spark.read.parquet(str(tmp_path / "in.parquet")).withColumn("count", F.expr("nullif(transaction_id % 9, 0)"))
    model = BalancedBaggingClassifier(label_col="is_fraud", n_estimators=2).fit(df)
    expected = model.transform(df).sort("transaction_id").select("score", "prediction").toPandas()

    info = imbal_spark.mlflow.log_model(model, name="fraud", registered_model_name="fraud")
    assert mlflow.active_run() is None
    data = mlflow.get_run(info.run_id).data
    assert (data.params["n_estimators"], data.metrics["threshold"]) == ("2", model.threshold_)
    assert data.metrics["average_precision"] == model.metrics_.average_precision
    assert {"amount", "terminal", "count"} <= set(info.signature.inputs.input_names())
    assert info.signature.outputs.input_names() == ["score", "prediction"]

    pyfunc, frame = mlflow.pyfunc.load_model("models:/fraud/1"), table.to_pandas()
    frame["count"] = (frame.transaction_id % 9).where(lambda values: values > 0)
    assert pyfunc.predict(frame).to_numpy() == pytest.approx(expected.to_numpy())
    assert pyfunc.predict(frame[5:6]).to_numpy() == pytest.approx(expected[5:6].to_numpy())
    with expect_error('"amount"'):
        pyfunc.predict(frame.drop(columns="amount"))

    udf = mlflow.pyfunc.spark_udf(spark, info.model_uri)
    scored = df.withColumn("result", udf(F.struct(*df.columns))).sort("transaction_id").select("result.*")
    assert scored.toPandas().to_numpy() == pytest.approx(expected.to_numpy())
