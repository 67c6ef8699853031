"""How `sampling_strategy` is resolved to row counts. These tests need no Spark session."""

import numpy as np
import pytest
from helpers import expect_error
from hypothesis import given
from hypothesis import strategies as st
from imblearn.utils import check_sampling_strategy

from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.sampling.strategy import StrategyResolver, validate_strategy


def resolve_counts(sampling_type, strategy, *groups):
    """Return the class sizes of each group after resampling. `groups` are the sizes before."""
    counts = ClassCounts.from_parts(real=np.array(groups))
    resolver = StrategyResolver(list(range(counts.class_count)), counts.by_class.argmin(), counts.by_class.argmax())
    if sampling_type == "over":
        return (resolver.count_rows_to_add(strategy, counts) + groups).tolist()
    return resolver.count_rows_to_keep(strategy, counts).by_group_and_class.tolist()


@pytest.mark.parametrize(
    ("sampling_type", "strategy", "before", "expected"),
    [
        ("over", 0.29, [100, 28], [100, 29]),
        ("over", 0.2, [100, 28], [100, 28]),
        ("over", 1 / 3, [300, 5], [300, 100]),
        ("over", 0.5, [200, 50, 10], [200, 100, 100]),
        ("over", [1], [200, 50, 10], [200, 200, 10]),
        ("over", {"2": 30, 1: 5}, [200, 50, 10], [200, 50, 30]),
        ("over", lambda counts: {1: 2 * counts[1]}, [200, 50], [200, 100]),
        ("under", 0.1, [200, 50, 10], [100, 50, 10]),
        ("under", 0.07, [200, 7], [100, 7]),
        ("under", {0: 999, 1: 20}, [200, 50, 10], [200, 20, 10]),
    ],
)
def test_a_strategy_resolves_to_the_expected_counts(sampling_type, strategy, before, expected):
    assert resolve_counts(sampling_type, strategy, before) == [expected]


def test_counts_are_per_group_and_the_minority_class_is_global():
    groups = [100, 10], [5, 8], [50, 0], [0, 3]
    assert resolve_counts("over", "auto", *groups) == [[100, 100], [5, 8], [50, 0], [0, 3]]
    assert resolve_counts("under", "auto", *groups) == [[10, 10], [5, 8], [50, 0], [0, 3]]


@given(
    st.lists(st.integers(1, 500), min_size=2, max_size=6, unique=True),
    st.sampled_from(["auto", "all", "not minority", "not majority", "single class"]),
    st.sampled_from(["over", "under"]),
)
def test_string_strategies_match_imblearn(sizes, strategy, sampling_type):
    strategy = {"over": "minority", "under": "majority"}[sampling_type] if strategy == "single class" else strategy
    reference = check_sampling_strategy(strategy, np.repeat(np.arange(len(sizes)), sizes), f"{sampling_type}-sampling")
    expected = [
        n + reference.get(k, 0) if sampling_type == "over" else reference.get(k, n) for k, n in enumerate(sizes)
    ]
    assert resolve_counts(sampling_type, strategy, sizes) == [expected]


def test_excessive_growth_is_rejected_with_the_row_counts():
    with expect_error("10,100 rows", "101 classes", "1,010,000"):
        resolve_counts("over", "auto", [10_000] + [1] * 100)


@pytest.mark.parametrize(
    ("strategy", "sampling_type", "message"),
    [
        ("minorty", "over", "minority"),
        (1.5, "over", "at most 1"),
        (0.5, "clean", "cleaning sampler"),
        ({1: -1}, "under", "must be an integer"),
    ],
)
def test_an_invalid_strategy_is_rejected(strategy, sampling_type, message):
    with expect_error(message):
        validate_strategy(strategy, sampling_type)


def test_a_dict_strategy_skips_a_group_without_the_reference_class():
    assert resolve_counts("over", {1: 50}, [100, 10], [0, 20]) == [[100, 50], [0, 20]]
    assert resolve_counts("under", {0: 10}, [100, 10], [100, 0]) == [[10, 10], [100, 0]]


def test_undersampling_keeps_real_and_synthetic_rows_at_the_same_rate():
    counts = ClassCounts.from_parts(real=np.array([[60, 10]]), synthetic=np.array([[40, 0]]))
    kept = StrategyResolver([0, 1], minority_index=1, majority_index=0).count_rows_to_keep("auto", counts)
    assert (kept.real.tolist(), kept.synthetic.tolist()) == ([[6, 10]], [[4, 0]])


def test_a_class_without_real_rows_is_not_oversampled():
    counts = ClassCounts.from_parts(real=np.array([[100, 10], [100, 0]]), synthetic=np.array([[0, 5], [0, 5]]))
    added = StrategyResolver([0, 1], minority_index=1, majority_index=0).count_rows_to_add("auto", counts)
    assert added.tolist() == [[0, 85], [0, 0]]
