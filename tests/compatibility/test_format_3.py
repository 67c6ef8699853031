"""A stored format-3 model gives the scores, the reasons, the threshold and the drift that it gave when it was saved.

`python test_format_3.py` wrote the directory `format_3`. Never rewrite it.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error
from pyspark.sql import SparkSession

from imbal_spark.inference.model_files import load_local_model

DIRECTORY = Path(__file__).parent / "format_3"


def create_frame():
    index = np.arange(300)
    frame = pd.DataFrame(
        {"x": index**2 % 101 / 50 + (index % 6 == 0), "y": index % 17 / 3, "kind": (index % 4).astype(str)}
    )
    return frame.assign(label=(index % 6 == 0).astype(int))


def describe_model(model):
    explained, drift = model.explain_predictions(create_frame()[:12], 1), model.compute_drift(create_frame()[:100])
    return {
        "scores": explained.score.tolist(),
        "columns": [reasons[0]["column"] for reasons in explained.reasons],
        "contributions": [reasons[0]["contribution"] for reasons in explained.reasons],
        "threshold": model.tune_threshold(alert_rate=0.1).threshold_,
        "psi": [*drift.columns.psi, drift.score_psi],
        "n_estimators": model.get_training_params()["n_estimators"],
    }


def test_a_stored_model_gives_the_stored_results():
    actual = describe_model(load_local_model(str(DIRECTORY / "model")))
    for name, expected in json.loads((DIRECTORY / "results.json").read_text()).items():
        assert actual[name] == pytest.approx(expected, abs=1e-5 if name == "contributions" else 1e-12), name


@pytest.mark.parametrize("name", ["boosted", "multiclass_bagging", "multiclass_logistic", "resampled"])
def test_a_format_1_model_scores_without_spark_and_asks_for_a_refit_to_explain(name):
    directory = DIRECTORY.with_name("format_1")
    model, frame = load_local_model(str(directory / "models" / name)), pd.read_parquet(directory / "input.parquet")[:30]
    by_row = np.concatenate([model.predict_proba(record) for record in frame.to_dict("records")])
    np.testing.assert_allclose(by_row, model.predict_proba(frame), atol=1e-12)
    assert model.compute_drift(frame).columns.empty
    with expect_error("Refit"):
        model.explain_predictions(frame)


if __name__ == "__main__":
    from imbal_spark import run_job

    builder = SparkSession.builder.master("local[1]").config("spark.driver.bindAddress", "127.0.0.1")
    builder.config("spark.ui.enabled", "false").getOrCreate().createDataFrame(create_frame()).createTempView("rows")
    run_job("train", {"input": {"table": "rows"}, "model": {"path": str(DIRECTORY / "model"), "n_estimators": 2}})
    (DIRECTORY / "results.json").write_text(
        json.dumps(describe_model(load_local_model(str(DIRECTORY / "model")))) + "\n"
    )
    for file in [*DIRECTORY.rglob("*.crc"), *DIRECTORY.rglob("_reports/*")]:
        file.unlink()
