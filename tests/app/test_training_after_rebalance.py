"""The train job gives true probabilities on the output of the rebalance job, in every kind of target."""

import uuid
from functools import partial

import pytest
from helpers import expect_error, make_blobs
from sklearn.metrics import average_precision_score, roc_auc_score

from imbal_spark import load_model, run_job

pytestmark = pytest.mark.slow
PRIOR = 0.05
TRAINING_ROWS, UNTOUCHED_ROWS = make_blobs((5700, 300), gap=1.3), make_blobs((19_000, 1000), gap=1.3, seed=1)
COLUMNS = "id bigint, x0 double, x1 double, x2 double, label bigint, sample_weight double"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    TRAINING_ROWS.to_parquet(path := tmp_path_factory.mktemp("source") / "rows.parquet")
    return {"path": str(path)}


def run_rebalance(spark, source, target, steps, directory, **settings):
    config = {"input": source, "output": {**target, "mode": "overwrite"}, "steps": steps, **settings}
    return run_job("rebalance", {**config, "report": {"dir": str(directory / "reports"), "html": False}}, spark)


def train_model(spark, source, directory):
    model = {"path": str(directory / "model"), "kind": "linear"}
    run_job(
        "train", {"input": source, "model": model, "output": {"mode": "overwrite"}, "report": {"html": False}}, spark
    )
    return load_model(model["path"])


def assert_true_probabilities(model):
    scores = model.predict_proba(UNTOUCHED_ROWS)[:, 1]
    assert (model.pos_label_, sorted(model.feature_importances_)) == (1, ["x0", "x1", "x2"])
    assert scores.mean() == pytest.approx(PRIOR, rel=0.15)
    assert roc_auc_score(UNTOUCHED_ROWS.label, scores) > 0.85
    return average_precision_score(UNTOUCHED_ROWS.label, scores)


def create_table_name(catalog):
    return f"{catalog}.default.t{uuid.uuid4().hex}"


def test_csv_keeps_the_positive_class_and_the_prior(spark, source, tmp_path):
    run_rebalance(spark, source, {"path": str(tmp_path / "out"), "format": "csv"}, ["random_under", "tomek"], tmp_path)
    assert_true_probabilities(train_model(spark, {"path": str(tmp_path / "out")}, tmp_path))


@pytest.mark.warehouse
def test_iceberg_keeps_the_prior_and_an_honest_average_precision(spark, source, tmp_path):
    table = create_table_name("ice")
    run_rebalance(spark, source, {"table": table, "format": "iceberg"}, ["smote_enn"], tmp_path)
    model = train_model(spark, {"table": table}, tmp_path)
    assert model.metrics_.average_precision == pytest.approx(assert_true_probabilities(model), abs=0.1)


@pytest.mark.warehouse
def test_a_delta_table_has_the_state_of_its_last_write(spark, source, tmp_path):
    target = {"path": str(tmp_path / "out"), "format": "delta"}
    for steps in (["enn"], ["random_under"]):
        run_rebalance(spark, source, target, steps, tmp_path)
    assert_true_probabilities(train_model(spark, target, tmp_path))


@pytest.mark.warehouse
def test_a_created_table_needs_the_state_column_for_cleaning_steps(spark, source, tmp_path):
    table, other_table = create_table_name("spark_catalog"), create_table_name("spark_catalog")
    spark.sql(f"create table {table} ({COLUMNS}, imbal_state string) using delta")
    run_rebalance(spark, source, {"table": table}, ["random_under", "tomek"], tmp_path)
    assert_true_probabilities(train_model(spark, {"table": table}, tmp_path))

    spark.sql(f"create table {other_table} ({COLUMNS}) using delta")
    run_steps = partial(run_rebalance, spark, source, {"table": other_table}, directory=tmp_path, dry_run=True)
    for steps in (["enn"], ["random_under", "tomek"]):
        with expect_error('no column "imbal_state"', f"after {steps[-1]}", "record_state=false"):
            run_steps(steps)
    assert run_steps(["random_under"]).status == "dry run"
    assert run_steps(["enn"], step={"enn": {"record_state": False}}).status == "dry run"


def test_a_users_own_sample_weight_is_not_overwritten(spark, tmp_path):
    TRAINING_ROWS.assign(sample_weight=5.0).to_parquet(path := tmp_path / "rows.parquet")
    run_rebalance(spark, {"path": str(path)}, {"path": str(tmp_path / "out")}, ["random_under"], tmp_path)
    assert {row.sample_weight for row in spark.read.parquet(str(tmp_path / "out")).collect()} == {5.0}


def test_a_replaced_model_keeps_its_positive_class(spark, tmp_path):
    for sizes in ((47, 53), (53, 47)):
        rows = make_blobs(sizes)
        rows.assign(label=rows.label.map({0: "churned", 1: "stayed"})).to_parquet(path := tmp_path / "rows.parquet")
        assert train_model(spark, {"path": str(path)}, tmp_path).pos_label_ == "churned"
