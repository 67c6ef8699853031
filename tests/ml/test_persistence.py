import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from pyspark.ml import PipelineModel
from sklearn.naive_bayes import GaussianNB

import imbal_spark
from imbal_spark import BalancedBaggingClassifier, BalancedBaggingModel, ClassWeighterModel, load_model
from imbal_spark.ml import persistence
from imbal_spark.runtime.frames import create_frame_from_arrow
from imbal_spark.runtime.session_capabilities import get_spark_context

pytestmark = pytest.mark.contract
FRAME = make_blobs((270, 30)).assign(city=lambda frame: (frame.id % 3).astype(str))
STORED_DIRECTORY = Path(__file__).parent / "stored"
SCORING_SCRIPT = """
import os, sys, numpy, pandas, imbal_spark
from pyspark.sql import SparkSession
builder = SparkSession.builder
if "SPARK_REMOTE" not in os.environ:
    builder = builder.master("local[1]").config("spark.ui.enabled", "false")
builder.getOrCreate()
numpy.save("out.npy", imbal_spark.load_model(sys.argv[1]).predict_proba(pandas.read_parquet("rows")))
"""


@pytest.fixture(scope="module")
def model(spark):
    return BalancedBaggingClassifier(n_estimators=2).fit(spark.createDataFrame(FRAME))


@pytest.mark.slow
def test_an_overwritten_model_gives_the_same_scores_in_a_new_process(model, tmp_path):
    for _ in range(2):
        model.write().overwrite().save(str(tmp_path / "model"))
    FRAME.to_parquet(tmp_path / "rows")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    subprocess.run([sys.executable, "-c", SCORING_SCRIPT, tmp_path / "model"], cwd=tmp_path, check=True, env=env)
    assert (np.load(tmp_path / "out.npy") == model.predict_proba(FRAME)).all()


@pytest.mark.smoke
def test_a_model_is_saved_and_loaded_inside_a_pipeline_model(spark, model, tmp_path):
    if spark.version < "4" and not get_spark_context(spark):
        pytest.skip("Spark 3.5 cannot save a pipeline over Connect")
    PipelineModel([model]).save(str(tmp_path / "pipeline"))
    scored = PipelineModel.load(str(tmp_path / "pipeline")).transform(spark.createDataFrame(FRAME)).sort("id").collect()
    assert [row.score for row in scored] == pytest.approx(model.predict_proba(FRAME)[:, 1])


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["bagging", "forest", "linear", "rated"])
def test_a_stored_model_of_format_1_gives_its_recorded_scores(spark, name):
    """This holds for all supported library versions. The tolerance allows for a CPU's rounding of exp."""
    expected = pd.read_csv(STORED_DIRECTORY / "expected.csv", dtype={"city": str}, float_precision="round_trip")
    scores = load_model(str(STORED_DIRECTORY / name)).predict_proba(expected)[:, 1]
    assert scores == pytest.approx(expected[name], abs=1e-14)


@pytest.mark.smoke
def test_a_failed_overwrite_keeps_the_previous_model(model, tmp_path, monkeypatch):
    def create_failing_frame(*args):
        return create_frame_from_arrow(*args).where("raise_error('disk full') is null")

    model.save(path := str(tmp_path / "model"))
    monkeypatch.setattr(persistence, "create_frame_from_arrow", create_failing_frame)
    with pytest.raises(Exception, match="disk full"):
        model.copy({model.score_col: "new"}).write().overwrite().save(path)
    assert BalancedBaggingModel.load(path).options.score_col == "score"


def test_overwrite_rejects_a_directory_with_other_files(model, tmp_path):
    (tmp_path / "notes.txt").write_text("a user's file")
    with expect_error("notes.txt", "not part of a saved model"):
        model.write().overwrite().save(str(tmp_path))


def test_save_requires_overwrite_for_an_existing_model_and_load_checks_its_class(model, tmp_path):
    model.save(path := str(tmp_path / "model[1]"))
    with expect_error("already", "overwrite"):
        model.save(path)
    with expect_error("BalancedBaggingModel, not a ClassWeighterModel"):
        ClassWeighterModel.load(path)


def test_a_newer_format_is_rejected(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(persistence, "FORMAT_VERSION", 99)
        model.save(path := str(tmp_path / "model"))
    with expect_error("format 99", "Upgrade"):
        load_model(path)


def test_a_users_base_learners_are_loaded_only_if_trusted(spark, tmp_path):
    model = BalancedBaggingClassifier(estimator=GaussianNB(), n_estimators=2).fit(spark.createDataFrame(FRAME))
    model.save(path := str(tmp_path / "model"))
    with expect_error("GaussianNB", "trusted=True"):
        load_model(path)
    assert (load_model(path, trusted=True).predict_proba(FRAME) == model.predict_proba(FRAME)).all()
    with imbal_spark.trusted():
        assert BalancedBaggingModel.read().load(path).threshold_ == model.threshold_
