"""Attributions against their definitions, and reasons as users receive them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error
from local_models import LEARNERS, fit_local_model, make_payments
from scipy.special import logit
from sklearn.ensemble import ExtraTreesClassifier

from imbal_spark import LocalModel
from imbal_spark.classifiers.base_learners.lightgbm_trees import fit_boosted_trees
from imbal_spark.classifiers.base_learners.sklearn_learners import fit_extra_trees
from imbal_spark.inference import attribution
from imbal_spark.inference.attribution import InputLayout, create_attributor
from imbal_spark.inference.design_matrix import DesignMatrixTransformer

X = np.random.default_rng(0).normal(size=(600, 4))
Y = (X[:, 0] + X[:, 1] * X[:, 2] > 0.8).astype(int)
LAYOUT = InputLayout(np.zeros((1, 4)), np.arange(4), 4)


@pytest.mark.parametrize("max_dense_cells", [0, 10**6])
def test_the_attributions_of_boosted_trees_sum_to_the_margin_minus_its_training_mean(monkeypatch, max_dense_cells):
    monkeypatch.setattr(attribution, "_MAX_DENSE_TABLE_CELLS", max_dense_cells)
    predictor = fit_boosted_trees(X, Y, np.ones(len(Y)), 2, 0, None, {"num_iterations": 20, "num_leaves": 12})
    margins, attribute = predictor.compute_margins(X)[:, 0], create_attributor(predictor, LAYOUT)
    np.testing.assert_allclose(attribute(X, np.ones_like(Y)).sum(axis=1), margins - margins.mean(), atol=1e-5)
    np.testing.assert_allclose(attribute(X, np.zeros_like(Y)), -attribute(X, np.ones_like(Y)))


def test_trees_without_splits_attribute_nothing():
    predictor = fit_boosted_trees(X, Y, np.ones(len(Y)), 2, 0, None, {"min_gain_to_split": 1e9})
    assert not create_attributor(predictor, LAYOUT)(X, Y).any()


def test_the_attributions_of_a_forest_are_proportional_to_the_changes_along_its_decision_paths():
    transformer = DesignMatrixTransformer(np.zeros(4), np.ones(4), np.empty(0, int), [])
    params = {"n_estimators": 3, "min_samples_leaf": 5, "random_state": 0}
    expected = np.zeros((20, 4))
    for estimator in ExtraTreesClassifier(**params).fit(X, Y).estimators_:
        tree = estimator.tree_
        probabilities = tree.value[:, 0, 1] / tree.value[:, 0].sum(axis=1)
        for row, path in zip(expected, estimator.decision_path(X[:20])):
            np.add.at(row, tree.feature[path.indices[:-1]], np.diff(probabilities[path.indices]))
    predictor = fit_extra_trees(transformer, X, Y, np.ones(len(Y)), 2, params)
    actual = create_attributor(predictor, LAYOUT)(X[:20], np.ones(20, int))
    np.testing.assert_allclose(*(v / np.abs(v).sum(axis=1, keepdims=True) for v in (actual, expected)), atol=1e-4)


@pytest.mark.parametrize("learner", ["linear", "neural_network"])
def test_the_attributions_of_a_network_sum_to_the_log_odds_minus_those_of_the_reference_row(learner):
    scorer = fit_local_model(learner).scorer
    x, predictor = (
        next(scorer.iter_matrices(scorer.encoder.select_inputs(make_payments(50)))),
        scorer.predictor.bags[0][0],
    )
    reference_row = scorer.summary.reference_row[None]
    contributions = create_attributor(predictor, InputLayout(reference_row, np.arange(7), 7))(x, np.ones(50, int))
    expected = logit(predictor.predict_proba(x)[:, 1]) - logit(predictor.predict_proba(reference_row)[:, 1])
    np.testing.assert_allclose(contributions.sum(axis=1), expected, atol=1e-4)


@pytest.mark.parametrize("learner", LEARNERS)
def test_the_first_reason_is_the_column_that_was_made_extreme(learner):
    typical = {"amount": 20.0, "risk": 0.0, "noise": None, "sparse": 0, "month": 5, "channel": "shop", "merchant": 7}
    rows = [typical | {"risk": 3.5}, typical | {"channel": "atm"}, typical | {"amount": 400.25}]
    explained = fit_local_model(learner).explain_predictions(rows, top_k=2)
    first_reasons = [(reasons[0]["column"], reasons[0]["value"]) for reasons in explained.reasons]
    assert first_reasons == [("risk", "3.5"), ("channel", "atm"), ("amount", "400.25")]
    assert all(first["contribution"] > max(0, second["contribution"]) for first, second in explained.reasons)


@pytest.mark.parametrize("learner", LEARNERS)
def test_with_three_classes_the_reasons_explain_the_predicted_class(learner):
    explained = fit_local_model(learner, class_count=3).explain_predictions(make_payments(500, 2).query("risk < -1.8"))
    columns = [reasons[0]["column"] for reasons in explained.reasons[explained.prediction == 2]]
    assert len(columns) >= 10
    assert set(columns) == {"risk"}


def test_reasons_keep_the_rows_and_the_scores_and_are_limited_to_the_number_of_columns():
    model, frame = fit_local_model("linear"), make_payments(20, 3).set_index(np.arange(20)[::-1] % 5)
    explained = model.explain_predictions(frame, top_k=50)
    pd.testing.assert_frame_equal(explained[frame.columns], frame)
    np.testing.assert_array_equal(explained.score, model.predict_proba(frame)[:, 1])
    assert {len(reasons) for reasons in explained.reasons} == {7}
    assert list(model.explain_predictions(frame[:0])) == list(explained)


def test_a_model_of_an_earlier_format_asks_for_a_refit():
    model = fit_local_model("linear")
    earlier = LocalModel("", {"head": model.decision_rule_, "scorer": replace(model.scorer, summary=None)})
    with expect_error("earlier format", "Refit"):
        earlier.explain_predictions(make_payments(5))
    with expect_error('"prediction" conflicts'):
        model.explain_predictions(make_payments(5).assign(prediction=1))
    with expect_error("top_k", "0"):
        model.explain_predictions(make_payments(5), top_k=0)
