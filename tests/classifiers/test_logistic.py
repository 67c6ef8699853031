import numpy as np
import pytest
from helpers import expect_error, make_blobs, split_features_and_label
from sklearn.linear_model import LogisticRegression

from imbal_spark import FocalLogisticRegression
from imbal_spark.classifiers import logistic
from imbal_spark.losses import linear_objective

pytestmark = pytest.mark.contract


@pytest.mark.parametrize(
    ("class_sizes", "max_newton_parameters"), [((2800, 200), 400), ((2000, 700, 300), 400), ((2800, 200), 0)]
)
def test_gamma_zero_equals_scikit_learns_weighted_regression(spark, monkeypatch, class_sizes, max_newton_parameters):
    monkeypatch.setattr(logistic, "_SAMPLE_ROWS", 600)
    monkeypatch.setattr(linear_objective, "MAX_NEWTON_PARAMETERS", max_newton_parameters)
    frame = make_blobs(class_sizes).assign(x0=lambda frame: 100 + 30 * frame.x0, w=lambda frame: 1.0 + frame.id % 3)
    x, y = split_features_and_label(frame)
    alpha = {len(class_sizes) - 1: 4.0}
    params = {"gamma": 0, "alpha": alpha, "C": 0.1, "scale": None, "calibrate": False, "weight_col": "w"}
    model = FocalLogisticRegression(**params).fit(spark.createDataFrame(frame))
    reference = LogisticRegression(C=0.1, class_weight=alpha, solver="newton-cg", tol=1e-10).fit(
        x, y, frame.w / frame.w.mean()
    )
    assert model.predict_proba(frame) == pytest.approx(reference.predict_proba(x), abs=2e-3)
    assert model.coefficients_.to_numpy()[:-1] == pytest.approx(reference.coef_.T, abs=5e-3)
    assert 1 <= model.n_iter_ <= (4 if max_newton_parameters else 20)


@pytest.mark.smoke
def test_focal_scores_are_calibrated_and_row_weights_are_applied_once(spark):
    frame = make_blobs((1900, 100))
    frame = frame.assign(w=np.where(frame.label == 1, 10.0, 1.0), city=(frame.id % 3).astype(str))
    df = spark.createDataFrame(frame)

    def compute_probabilities(**params):
        return FocalLogisticRegression(exclude_cols=["w"], **params).fit(df).predict_proba(frame)

    assert compute_probabilities()[:, 1].mean() == pytest.approx(0.05, rel=0.05)
    unweighted = compute_probabilities(calibrate=False, alpha=None)
    row_weighted = compute_probabilities(calibrate=False, alpha=None, weight_col="w", C=frame.w.mean())
    class_weighted = compute_probabilities(calibrate=False, alpha={1: 10})
    assert row_weighted == pytest.approx(class_weighted, abs=2e-3)
    assert row_weighted[:, 1].mean() > 1.3 * unweighted[:, 1].mean()


def test_an_unknown_parameter_is_rejected_with_the_closest_name():
    with expect_error('"gama"', "gamma"):
        FocalLogisticRegression(gama=1)


def test_negative_weights_and_infinite_features_are_rejected(spark):
    df = spark.createDataFrame(make_blobs((50, 10)))
    with expect_error("not negative"):
        FocalLogisticRegression(weight_col="x0").fit(df)
    with expect_error('"x1" has 60 infinite'):
        FocalLogisticRegression().fit(df.selectExpr("x0", "double('inf') as x1", "label"))
