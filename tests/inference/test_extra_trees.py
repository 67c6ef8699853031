import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers import expect_error
from sklearn.ensemble import ExtraTreesClassifier

from imbal_spark.classifiers.base_learners.sklearn_learners import fit_extra_trees
from imbal_spark.inference.design_matrix import DesignMatrixTransformer

pytestmark = [pytest.mark.contract, pytest.mark.smoke]
IDENTITY_TRANSFORMER = DesignMatrixTransformer(np.zeros(3), np.ones(3), np.empty(0, int), [])


def fit_forest(class_count=2, **params):
    """Return an ExtraTreesPredictor, and scikit-learn's forest with the same trees."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 3)).astype(np.float32)
    y = np.where(x[:, 0] + rng.standard_normal(2000) > 1, rng.integers(1, class_count, 2000), 0)
    params = {"n_estimators": 20, "random_state": 0, **params}
    forest = fit_extra_trees(IDENTITY_TRANSFORMER, x, y, np.ones(2000), class_count, params)
    return forest, ExtraTreesClassifier(**params).fit(x, y, np.ones(2000))


@pytest.mark.parametrize(
    ("class_count", "params"),
    [(2, {}), (4, {"min_samples_leaf": 3}), (2, {"max_leaf_nodes": 50}), (2, {"min_samples_leaf": 2000})],
    ids=["deep", "multiclass", "best_first", "single_leaf"],
)
def test_probabilities_equal_scikit_learns(class_count, params):
    forest, reference = fit_forest(class_count, **params)
    x = np.random.default_rng(1).standard_normal((7001, 3))
    x[:2] = [[1e30] * 3, [-1e30] * 3]
    np.testing.assert_allclose(
        forest.predict_proba(x), reference.predict_proba(x), rtol=0, atol=1e-7
    )  # leaves are float32
    assert forest.predict_proba(x[:0]).shape == (0, class_count)
    assert (forest.predict_proba(np.asfortranarray(x)) == pickle.loads(pickle.dumps(forest)).predict_proba(x)).all()


def test_float32_values_adjacent_to_a_threshold_take_the_same_branch_as_in_scikit_learn():
    forest, reference = fit_forest(max_depth=1)
    nearest = forest.thresholds.astype(np.float32)
    values = np.concatenate([nearest, *(np.nextafter(nearest, np.float32(limit)) for limit in (-np.inf, np.inf))])
    x = np.repeat(values[:, None], 3, axis=1)
    np.testing.assert_allclose(forest.predict_proba(x), reference.predict_proba(x), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("field", "value"),
    [("children", [0, 2]), ("children", [1, 3]), ("children", [1, 1]), ("split_features", 3), ("split_features", -1)],
    ids=["cycle", "child_in_next_tree", "shared_child", "feature_too_high", "feature_negative"],
)
def test_an_invalid_index_is_rejected(field, value):
    forest, _ = fit_forest(max_depth=1)
    damaged = getattr(forest, field).copy()
    damaged[0] = value
    with expect_error("damaged"):
        replace(forest, **{field: damaged}).predict_proba(np.zeros((1, 3)))
