"""Another threshold for a fitted model, from the holdout that it stores."""

import numpy as np
import pytest
from helpers import expect_error
from local_models import fit_local_model, make_payments
from scipy.special import expit
from sklearn.metrics import precision_score, recall_score

from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.threshold import ThresholdCriterion

HOLDOUT_ROWS = make_payments(6000, 1)


def test_the_threshold_table_agrees_with_scikit_learn_and_has_the_models_threshold():
    model, y = fit_local_model("linear"), HOLDOUT_ROWS.label
    table, scores = model.get_threshold_table(), model.predict_proba(HOLDOUT_ROWS)[:, 1]
    assert table.threshold.is_monotonic_decreasing
    assert model.threshold_ in table.threshold.tolist()
    for row in table[::20].itertuples():
        is_alert = scores >= row.threshold
        expected = precision_score(y, is_alert), recall_score(y, is_alert), is_alert.mean(), is_alert[y == 0].mean()
        assert (row.precision, row.recall, row.alert_rate, row.false_positive_rate) == pytest.approx(expected)


def test_tuning_returns_a_new_model_with_the_same_scores():
    model = fit_local_model("linear")
    threshold, tuned = model.threshold_, model.tune_threshold(alert_rate=0.01)
    assert tuned.predict(HOLDOUT_ROWS).sum() == 60
    assert tuned.metrics_.precision == pytest.approx(precision_score(HOLDOUT_ROWS.label, tuned.predict(HOLDOUT_ROWS)))
    np.testing.assert_array_equal(tuned.predict_proba(HOLDOUT_ROWS), model.predict_proba(HOLDOUT_ROWS))
    assert (model.threshold_, tuned.tune_threshold().threshold_) == (threshold, threshold)
    assert tuned.uid != model.uid


def test_tuning_to_a_cost_column_and_back():
    model = fit_local_model("linear")
    tuned, scores = model.tune_threshold(costs=(5, "amount")), model.predict_proba(HOLDOUT_ROWS)[:, 1]
    np.testing.assert_array_equal(tuned.predict(HOLDOUT_ROWS), scores * HOLDOUT_ROWS.amount > (1 - scores) * 5)
    np.testing.assert_array_equal(tuned.tune_threshold().predict(HOLDOUT_ROWS), model.predict(HOLDOUT_ROWS))
    with expect_error('"fee"', "Fit again"):
        model.tune_threshold(costs=("fee", 1))


def test_several_classes_take_a_decision_rule_and_no_threshold():
    model, frame = fit_local_model("linear", class_count=3), make_payments(500, 2, 3)
    predictions = model.tune_threshold(decision_rule="most_probable").predict(frame)
    np.testing.assert_array_equal(predictions, model.predict_proba(frame).argmax(axis=1))
    with expect_error("alert_rate needs two classes"):
        model.tune_threshold(alert_rate=0.1)
    with expect_error("two classes"):
        model.get_threshold_table()


@pytest.mark.parametrize(
    "params", [{}, {"alert_rate": 0.002}, {"alert_rate": 0.2}, {"min_precision": 0.5}, {"min_recall": 0.9}]
)
def test_a_compressed_holdout_selects_nearly_the_same_alerts(params):
    rng = np.random.default_rng(0)
    scores = expit(rng.normal(-7, 2.5, 300_000))
    y = (rng.random(len(scores)) < scores).astype(int)
    holdout = HoldoutPredictions(np.column_stack([1 - scores, scores]), y, np.ones(len(y)), np.zeros((len(y), 2)))
    compressed = holdout.compress_rows()
    assert len(compressed.y) < 20_100
    np.testing.assert_array_equal(np.bincount(compressed.y, compressed.weights), np.bincount(y))
    exact, approximate = (
        ThresholdCriterion(**params).select_threshold(rows.raw_scores[:, 1], rows.y == 1, rows.weights, [])
        for rows in (holdout, compressed)
    )
    assert (scores >= approximate).sum() == pytest.approx((scores >= exact).sum(), rel=0.01)
