import pytest
from helpers import expect_error, make_blobs
from sklearn.metrics import recall_score

from imbal_spark import BoostedClassifier

FAST_PARAMS = {"estimator_params": {"num_iterations": 25, "num_leaves": 6, "learning_rate": 0.2}}
TEST_FRAME = make_blobs((9500, 500), seed=1)


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(make_blobs((3800, 200)))


@pytest.fixture(scope="module")
def uncalibrated_model(df):
    return BoostedClassifier(**FAST_PARAMS, alpha="balanced").fit(df)


@pytest.fixture(scope="module")
def calibrated_model(df):
    return BoostedClassifier(**FAST_PARAMS, alpha="balanced", calibrate=True).fit(df)


def test_by_default_the_model_is_neither_calibrated_nor_tuned(uncalibrated_model):
    assert (uncalibrated_model.threshold_, uncalibrated_model.metrics_) == (None, None)
    assert uncalibrated_model.predict_proba(TEST_FRAME)[:, 1].mean() > 0.2


def test_calibrate_restores_the_prior_that_class_weights_shift(calibrated_model):
    assert calibrated_model.predict_proba(TEST_FRAME)[:, 1].mean() == pytest.approx(0.05, rel=0.2)


def test_beta_above_1_selects_a_lower_threshold_with_a_higher_recall(df, calibrated_model):
    model = BoostedClassifier(**FAST_PARAMS, alpha="balanced", beta=2).fit(df)
    assert model.threshold_ < calibrated_model.threshold_
    f2_recall, f1_recall = (recall_score(TEST_FRAME.label, m.predict(TEST_FRAME)) for m in (model, calibrated_model))
    assert f2_recall > f1_recall


def test_a_lightgbm_error_is_raised_as_imbal_spark_error(df):
    with expect_error("learning_rate", "estimator_params"):
        BoostedClassifier(estimator_params={"eta": -1}).fit(df)


def test_transform_rejects_a_pandas_frame(uncalibrated_model):
    with expect_error("a Spark DataFrame"):
        uncalibrated_model.transform(TEST_FRAME)
