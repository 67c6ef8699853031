import numpy as np
import pytest

from imbal_spark.classifiers.bagging.bag_plan import BagSamplingPlan
from imbal_spark.classifiers.bagging.learner_config import BaseLearnerConfig


def create_plan(class_counts, bag_count=None, sampling_ratio=None, max_rows=200_000):
    return BagSamplingPlan.from_class_counts(np.array(class_counts), bag_count, sampling_ratio, max_rows, 32)


def test_a_bag_has_at_most_max_rows_at_any_table_size():
    plan = create_plan([10**10, 10**8, 3])
    assert plan.rows_per_bag.sum() <= 200_000
    assert plan.rows_per_bag[2] == 3


def test_a_class_of_under_five_rows_is_never_out_of_bag():
    plan = create_plan([300, 5, 4])
    assert plan.has_oob_rows.tolist() == [True, True, False]
    assert plan.sampling_rates[2] == 1


def test_a_single_bag_has_no_oob_rows():
    assert not create_plan([900, 100], bag_count=1).has_oob_rows.any()


@pytest.mark.parametrize(("sampling_ratio", "expected_ratio"), [(1.0, 1.0), (0.25, 0.25), (0, 0.01), (None, 0.08)])
def test_the_sampling_ratio_determines_the_class_ratio_of_a_bag(sampling_ratio, expected_ratio):
    """0 keeps the table's ratio. None samples ten times the minority class, of which a fifth is out of bag."""
    majority_rows, minority_rows = create_plan([500_000, 5000], 10, sampling_ratio).rows_per_bag
    assert minority_rows / majority_rows == pytest.approx(expected_ratio)


def test_the_default_bag_count_is_lower_for_large_bags():
    assert (create_plan([900, 100]).bag_count, create_plan([900_000, 100_000]).bag_count) == (10, 4)


@pytest.mark.parametrize(
    ("params", "gamma", "expected"),
    [
        ({"boosting_type": "gbdt"}, None, True),
        ({"boosting_type": "dart"}, None, False),
        ({"n_estimators": 50}, None, False),
        ({"is_unbalance": True}, None, False),
        ({}, np.full(2, 2.0), False),
    ],
)
def test_boosting_stops_early_only_if_it_minimizes_plain_log_loss(params, gamma, expected):
    assert BaseLearnerConfig("auto", params, gamma, create_plan([500_000, 5000]), []).has_early_stopping == expected
