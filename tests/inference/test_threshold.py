import numpy as np
import pytest
from helpers import expect_error
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score, fbeta_score

from imbal_spark.inference.threshold import ThresholdCriterion


@settings(max_examples=15)
@given(st.integers(0, 999))
def test_selected_thresholds_match_a_brute_force_search(seed):
    rng = np.random.default_rng(seed)
    scores, weights = rng.integers(1, 8, 60) / 8, rng.integers(1, 4, 60).astype(float)
    is_positive = np.append(rng.random(58) < scores[:58], [True, False])
    candidates = [scores >= threshold for threshold in np.arange(1, 9) / 8]

    def predict_positives(**params):
        return scores >= ThresholdCriterion(**params).select_threshold(scores, is_positive, weights, [])

    def compute_f2(predictions):
        return fbeta_score(is_positive, predictions, beta=2, sample_weight=weights, zero_division=0)

    def compute_cost(predictions):
        return weights @ (predictions & ~is_positive) + 3 * weights @ (~predictions & is_positive)

    def compute_balanced_accuracy(predictions):
        return balanced_accuracy_score(is_positive, predictions, sample_weight=weights)

    def compute_macro_f1(predictions):
        return f1_score(is_positive, predictions, average="macro", sample_weight=weights)

    for name, compute_metric in (("balanced", compute_balanced_accuracy), ("macro_f1", compute_macro_f1)):
        expected = max(map(compute_metric, candidates[:-1]))
        assert compute_metric(predict_positives(decision_rule=name)) == pytest.approx(expected)
    negative_weights = weights * ~is_positive
    false_positives = np.array(candidates) @ negative_weights
    allowed_weight = false_positives[false_positives <= 0.2 * negative_weights.sum()].max()
    assert negative_weights @ predict_positives(max_false_positive_rate=0.2) == allowed_weight
    alert_weights = np.array(candidates) @ weights
    assert compute_f2(predict_positives(beta=2)) == pytest.approx(max(map(compute_f2, candidates)))
    assert compute_cost(predict_positives(costs=(1, 3))) == min(map(compute_cost, candidates))
    assert weights @ predict_positives(alert_rate=0.3) == alert_weights[alert_weights <= 0.3 * weights.sum()].max()


def test_an_unreachable_min_precision_predicts_no_positives_and_adds_a_note():
    notes, criterion = [], ThresholdCriterion(min_precision=0.9)
    assert criterion.select_threshold(np.linspace(0, 1, 100), np.arange(100) % 5 == 0, np.ones(100), notes) > 1
    assert "min_precision=0.9" in notes[0]


@pytest.mark.parametrize("params", [{"min_precision": 0.5, "min_recall": 0.5}, {"beta": 2, "alert_rate": 0.1}])
def test_two_criteria_are_rejected(params):
    with expect_error(" and ".join(params)):
        ThresholdCriterion(**params)


def test_beta_is_specified_only_if_it_is_not_1():
    assert ThresholdCriterion(beta=2).specified_params == ["beta"]
    assert ThresholdCriterion(beta=1, min_recall=1).specified_params == ["min_recall"]
