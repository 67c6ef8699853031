"""The decisions that are made from sampled values."""

import numpy as np
import pandas as pd
import pytest

from imbal_spark.data import value_patterns as patterns
from imbal_spark.data.leak_detection import LEAK_THRESHOLD, summarize_features
from imbal_spark.data.value_sample import ValueSample
from imbal_spark.sampling.over_sampling.value_kinds import ValueKind, classify_values

ROW_COUNT = 4000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("sampling_rate", [1, 0.1])
def test_rows_per_value_do_not_depend_on_the_sampling_rate(rng, sampling_rate):
    values = pd.Series(rng.permutation(np.repeat(np.arange(5000), 8))[: int(40_000 * sampling_rate)])
    sample = ValueSample({"id": values}, np.empty((len(values), 0)), np.zeros(len(values), bool), 40_000)
    assert patterns.estimate_rows_per_value(sample, "id") == pytest.approx(8, rel=0.1)


def test_only_irregular_repeating_integers_are_codes(rng):
    assert patterns.is_sparse_code(pd.Series(rng.choice(rng.integers(4000, 8000, 25), ROW_COUNT)))
    for quantity in (
        rng.integers(1950, 2020, ROW_COUNT),
        500 * rng.integers(60, 180, ROW_COUNT),
        rng.integers(10**5, 10**6, ROW_COUNT),
    ):
        assert not patterns.is_sparse_code(pd.Series(quantity))


def test_identifiers_and_repeating_names_are_not_text():
    assert patterns.is_free_text(pd.Series([f"late delivery of order {i}" for i in range(100)]))
    for values in (
        [f"ORD-{i:06d}" for i in range(100)],
        ["New York", "San Jose"] * 50,
        [f"2024-01-01 10:{i}" for i in range(100)],
    ):
        assert not patterns.is_free_text(pd.Series(values))


@pytest.mark.parametrize(
    ("make_values", "kind"),
    [
        (lambda rng: rng.normal(size=ROW_COUNT), ValueKind.CONTINUOUS),
        (lambda rng: rng.poisson(3, ROW_COUNT), ValueKind.WHOLE),
        (lambda rng: rng.integers(10**6, size=ROW_COUNT), ValueKind.WHOLE),
        (lambda rng: rng.random(ROW_COUNT) < 0.1, ValueKind.DISCRETE),
        (lambda rng: rng.choice([1, 2, 3, 5, 6], ROW_COUNT), ValueKind.DISCRETE),
        (lambda rng: rng.choice([0.05, 0.1, 0.25], ROW_COUNT), ValueKind.DISCRETE),
    ],
)
def test_value_kinds(rng, make_values, kind):
    assert classify_values(np.append(make_values(rng), np.nan)) == kind


def test_a_leak_is_found_in_values_in_nulls_and_in_levels_and_not_in_a_strong_feature(rng):
    y, noise = rng.permutation(np.arange(ROW_COUNT) < 400).astype(int), rng.normal(size=ROW_COUNT)
    columns = {
        "strong": noise + 2 * y,
        "refund": y * rng.lognormal(size=ROW_COUNT),
        "closed_at": np.where(y, noise, np.nan),
        "unique_level": np.arange(ROW_COUNT),
        "status": np.where(y, 7, rng.integers(5, size=ROW_COUNT)),
    }
    scores = summarize_features(
        np.column_stack(list(columns.values())), y, np.array([39_600, 400]), list(columns), 2
    ).leak_scores
    assert [name for name in scores if scores[name] >= LEAK_THRESHOLD] == ["refund", "closed_at", "status"]


def test_a_skewed_size_is_distinguished_from_serial_identifiers_with_a_placeholder():
    rng = np.random.default_rng(0)
    assert patterns.is_skewed_count(pd.Series(np.minimum(rng.lognormal(3.7, 1.2, 5000), 550).astype(int)))
    assert not patterns.is_skewed_count(pd.Series(rng.integers(1, 900, 5000) + 9_000_000 * (np.arange(5000) < 900)))
    assert not patterns.is_skewed_count(pd.Series(rng.integers(1, 900, 5000) * (rng.random(5000) < 0.3)))
