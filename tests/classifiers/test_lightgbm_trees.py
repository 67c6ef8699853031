import lightgbm
import numpy as np
import pytest
from helpers import expect_error

from imbal_spark.classifiers.base_learners.lightgbm_trees import fit_boosted_trees

pytestmark = [pytest.mark.contract, pytest.mark.smoke]


def make_rows(seed, row_count, class_count):
    """Return `x`, with nulls, a large offset and a categorical last column, and `y`."""
    rng = np.random.default_rng(seed)
    numeric = rng.standard_normal((row_count, 3)).round(2) + np.array([0, 0, 1e9])
    x = np.column_stack([numeric, rng.integers(70, size=row_count)])
    y = (x[:, 0] > 0) + (x[:, 3] % 3 == 0) * 1 + (x[:, 2] > 1e9 + 1)
    is_null = rng.random(x.shape) < ([0, 0.2, 0.2, 0.1] if seed == 0 else 0.2)
    return np.where(is_null, np.nan, x), y % class_count


@pytest.mark.parametrize(("class_count", "leaf_count", "min_leaf_rows"), [(2, 31, 5), (3, 300, 1), (2, 31, 9999)])
def test_margins_equal_lightgbms(monkeypatch, class_count, leaf_count, min_leaf_rows):
    boosters, train = [], lightgbm.train
    monkeypatch.setattr(
        lightgbm, "train", lambda *args, **kwargs: boosters.append(train(*args, **kwargs)) or boosters[-1]
    )
    params = {
        "num_iterations": 15,
        "num_leaves": leaf_count,
        "min_data_in_leaf": min_leaf_rows,
        "min_data_per_group": 5,
    }
    predictor = fit_boosted_trees(*make_rows(0, 4000, class_count), np.ones(4000), class_count, 1, None, params)
    test_x, _ = make_rows(1, 7001, class_count)
    expected = boosters[0].predict((test_x - predictor.feature_offsets).astype(np.float32), raw_score=True)
    assert predictor.compute_margins(test_x).ravel() == pytest.approx(expected.ravel(), abs=1e-12)


def test_linear_trees_are_rejected():
    with expect_error("constant leaves"):
        fit_boosted_trees(*make_rows(0, 500, 2), np.ones(500), 2, 1, None, {"linear_tree": True, "num_iterations": 5})


@pytest.mark.parametrize("class_count", [2, 3])
def test_focal_boosting_learns_a_weak_and_rare_signal(class_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20_000, 2))
    y = (rng.random(20_000) < 0.02 + 0.03 * (x[:, 0] > 0)) * rng.integers(1, class_count, 20_000)
    params = {"num_iterations": 10, "num_leaves": 2, "max_delta_step": 4}
    predictor = fit_boosted_trees(x, y, np.ones(20_000), class_count, 0, np.full(class_count, 2.0), params)
    minority_probability = 1 - predictor.predict_proba(x)[:, 0]
    assert minority_probability[x[:, 0] > 0].mean() > 1.1 * minority_probability[x[:, 0] < 0].mean()
