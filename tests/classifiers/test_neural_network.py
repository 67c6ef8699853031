import numpy as np
import pytest
from sklearn.metrics import log_loss

from imbal_spark.classifiers.base_learners.early_stopping import ValidationRows
from imbal_spark.classifiers.base_learners.lightgbm_trees import fit_boosted_trees
from imbal_spark.classifiers.base_learners.neural_network import fit_neural_network
from imbal_spark.inference.design_matrix import DesignMatrixTransformer


def make_rows(seed, class_count=2, row_count=20_000):
    """Return `x`, `y` and the true probabilities, which depend on a product of two features."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, 3))
    odds = np.exp(np.column_stack([0 * x[:, 0], 2 * x[:, 0] * x[:, 1] - 1, x[:, 2] - 1])[:, :class_count])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return x, (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1), probabilities


def fit_network(x, y, class_count, margin_offsets=None):
    transformer = DesignMatrixTransformer.from_matrix(x, np.ones(len(y)), [], 128)
    return fit_neural_network(transformer, x, y, np.ones(len(y)), class_count, None, 0, margin_offsets)


def fit_trees(x, y, class_count, margin_offsets=None, validation=None):
    params = {"num_iterations": 400 if validation else 60}
    return fit_boosted_trees(x, y, np.ones(len(y)), class_count, 0, None, params, margin_offsets, validation)


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_network_has_nearly_the_bayes_loss(class_count):
    network, (x, y, probabilities) = fit_network(*make_rows(0, class_count)[:2], class_count), make_rows(1, class_count)
    assert log_loss(y, network.predict_proba(x)) < 1.015 * log_loss(y, probabilities)
    assert network.predict_proba(x[7:8]) == pytest.approx(network.predict_proba(x)[7:8], abs=1e-13)


@pytest.mark.parametrize("fit_learner", [fit_network, fit_trees])
@pytest.mark.parametrize("class_count", [2, 3])
def test_margin_offsets_remove_the_bias_of_nonuniform_sampling(fit_learner, class_count):
    x, y, probabilities = make_rows(0, class_count)
    rates = np.ones_like(probabilities)
    rates[x[:, 2] > 0, 0] = 0.2
    is_sampled = np.random.default_rng(5).random(len(y)) < rates[np.arange(len(y)), y]
    learner = fit_learner(x[is_sampled], y[is_sampled], class_count, np.log(rates[is_sampled]))
    errors = (learner.predict_proba(x) - probabilities)[:, 0]
    assert [errors[x[:, 2] > 0].mean(), errors[x[:, 2] < 0].mean()] == pytest.approx([0, 0], abs=0.025)


def test_boosting_stops_when_it_overfits_and_sooner_if_a_rival_is_better():
    (x, y, _), (validation_x, validation_y, true_probabilities) = make_rows(0), make_rows(1)
    tree_counts = [
        len(fit_trees(x, y, 2, None, ValidationRows(validation_x, validation_y, np.ones(len(y)), rival)).leaf_values)
        for rival in (None, true_probabilities)
    ]
    assert tree_counts[1] < tree_counts[0] < 150
