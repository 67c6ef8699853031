from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from helpers import expect_error
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score

from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.threshold import ThresholdCriterion

PRIOR = np.array([0.8, 0.17, 0.02, 0.01])


def make_holdout(seed, prior=PRIOR, row_count=30_000):
    """Return Gaussian classes with their exact posterior probabilities."""
    rng = np.random.default_rng(seed)
    y = rng.choice(len(prior), row_count, p=prior)
    likelihoods = prior * np.exp(1.2 * (rng.standard_normal((row_count, len(prior))) + 1.2 * np.eye(len(prior))[y]))
    costs = np.column_stack([np.full(row_count, np.nan), rng.lognormal(3, 1.5, row_count)])
    return HoldoutPredictions(likelihoods / likelihoods.sum(axis=1, keepdims=True), y, np.ones(row_count), costs)


def predict_classes(holdout, test, **params):
    classes = list(range(holdout.raw_scores.shape[1]))
    rule = DecisionRule(classes, "int", classes[::-1], 1).tune_threshold(holdout, ThresholdCriterion(**params))
    return rule.predict_class_indices(test.raw_scores, test.raw_scores, test.costs)


def test_the_default_rule_has_the_macro_f1_of_a_grid_search():
    holdout, test = make_holdout(0), make_holdout(1)

    def compute_macro_f1(predictions):
        return f1_score(test.y, predictions, average="macro")

    grid = product([1], [1, 1.7, 3], [3, 6, 12], [3, 6, 12])
    best_f1 = max(compute_macro_f1((test.raw_scores * scales).argmax(axis=1)) for scales in grid)
    assert compute_macro_f1(predict_classes(holdout, test)) > best_f1 - 0.01
    assert compute_macro_f1(predict_classes(holdout, test, decision_rule="most_probable")) < best_f1 - 0.05


@pytest.mark.parametrize("distortion", [1, [1, 3, 20, 50]], ids=["calibrated", "another prior"])
def test_the_balanced_rule_has_the_bayes_optimal_balanced_accuracy(distortion):
    holdout, test = make_holdout(0), make_holdout(1)
    expected = balanced_accuracy_score(test.y, (test.raw_scores / PRIOR).argmax(axis=1))
    holdout, test = (replace(rows, raw_scores=rows.raw_scores * distortion) for rows in (holdout, test))
    predictions = predict_classes(holdout, test, decision_rule="balanced")
    assert balanced_accuracy_score(test.y, predictions) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("decision_rule", ["macro_f1", "balanced"])
def test_a_class_without_holdout_rows_is_predicted_where_it_is_certain(decision_rule):
    holdout = make_holdout(0, row_count=3000)
    holdout = HoldoutPredictions(*(values[holdout.y < 3] for values in vars(holdout).values()))
    test = replace(holdout, raw_scores=np.eye(4))
    assert predict_classes(holdout, test, decision_rule=decision_rule).tolist() == [0, 1, 2, 3]


@given(st.integers(0, 999))
def test_a_cost_matrix_selects_the_class_with_the_lowest_expected_cost(seed):
    holdout, matrix = make_holdout(seed, row_count=50), np.random.default_rng(seed).random((4, 4))
    expected = [min(range(4), key=lambda k, p=p: p @ matrix[:, k]) for p in holdout.raw_scores]
    assert predict_classes(holdout, holdout, cost_matrix=matrix.tolist()).tolist() == expected


def test_an_error_that_a_cost_dict_omits_costs_1():
    matrix = ThresholdCriterion(cost_matrix={"b": {"a": 9}}).resolve_cost_matrix(["a", "b", "c"])
    assert matrix.tolist() == [[0, 1, 1], [9, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"cost_matrix": [[0, 1], [1, 0]]}, "a row for each true class"),
        ({"cost_matrix": [[0, 1, 1], [1, 0], [1]]}, "a row for each true class"),
        ({"cost_matrix": {"d": {"a": 1}}}, 'class in cost_matrix: "d"'),
        ({"cost_matrix": {"a": {"b": "high"}}}, "must be a number"),
        ({"decision_rule": "balance"}, 'Did you mean "balanced"'),
        ({"max_false_positive_rate": 0.1}, "needs two classes"),
    ],
)
def test_an_invalid_rule_for_three_classes_is_rejected(params, message):
    with expect_error(message):
        ThresholdCriterion(**params).validate_classes(["a", "b", "c"])


def test_row_costs_beat_every_single_threshold():
    holdout, test = (make_holdout(seed, np.array([0.95, 0.05])) for seed in (0, 1))

    def compute_cost(predictions):
        return 5 * (predictions > test.y).sum() + test.costs[predictions < test.y, 1].sum()

    lowest_cost = min(compute_cost(test.raw_scores[:, 1] > threshold) for threshold in np.linspace(0, 1, 101))
    assert compute_cost(predict_classes(holdout, test, costs=(5, "amount"))) < 0.85 * lowest_cost
