"""The rows that TomekLinks removes."""

import numpy as np
import pandas as pd
import pytest
from helpers import collect_class_counts, collect_ids, collect_multiset, find_tomek_links, make_blobs

from imbal_spark import EditedNearestNeighbours, TomekLinks
from imbal_spark.neighbors import tuning

pytestmark = pytest.mark.contract


def collect_retained_ids(spark, x, labels, partition_count=1, **params):
    df = spark.createDataFrame(list(zip(range(len(x)), map(float, x), labels)), "id int, x double, label int")
    return collect_ids(TomekLinks(**params).fit_resample(df.repartitionByRange(partition_count, "id")))


def test_identical_rows_with_different_labels_are_a_link(spark):
    assert collect_retained_ids(spark, [0, 0, 10, 11], [0, 1, 0, 0]) == [1, 2, 3]


def test_links_cross_partitions(spark):
    assert collect_retained_ids(spark, [0, 0.1, 5, 6, 7], [1, 0, 0, 0, 0], partition_count=5) == [0, 2, 3, 4]


@pytest.mark.parametrize("x", [[0, 0, 0, 9], [0.1, 0.2, 0.3, 9], [1e9 + 1, 1e9 + 2, 1e9 + 3, 0]], ids=str)
def test_a_distance_tie_is_not_a_link(spark, x):
    assert collect_retained_ids(spark, x, [0, 1, 0, 0]) == [0, 1, 2, 3]


def test_a_class_keeps_its_last_row(spark):
    assert collect_retained_ids(spark, [0, 0.1, 5, 6], [1, 0, 0, 0], sampling_strategy="all") == [0, 2, 3]
    sampler = EditedNearestNeighbours(sampling_strategy="all")
    df = spark.range(40).selectExpr("sqrt(id) as x", "int(id % 10 = 0) as label")
    assert collect_class_counts(sampler.fit_resample(df))[1] == 1
    assert "one was retained" in str(sampler.report_)
    assert sampler.report_.real_minority_removed == 3


def test_rows_with_the_same_value_in_different_columns_are_distinguished(spark):
    rows = [
        (None, 1.0, 0, {"k": 1}),
        (1.0, None, 0, {"k": 2}),
        (None, 1.01, 1, None),
        (7.0, 7.0, 0, {}),
        (8.0, 8.0, 0, {}),
    ]
    df = spark.createDataFrame(rows, "a double, b double, label int, m map<string, int>")
    retained_rows = collect_multiset(TomekLinks().fit_resample(df).drop("imbal_state"))
    assert [row.m for row in df.collect() if repr(row) not in retained_rows] == [{"k": 1}]


def test_a_row_with_only_null_features_is_in_no_link(spark):
    df = spark.createDataFrame([(None, 0), (None, 1), (1.0, 0), (2.0, 0)], "x double, label int")
    assert TomekLinks().fit_resample(df).count() == 4


def test_the_minority_class_is_determined_over_all_groups(spark):
    mostly_positive_group = [(1, 0.0, 1), (1, 0.1, 0), (1, 5.0, 1), (1, 6.0, 1), (1, 90.0, 0)]
    negative_group = [(2, 0.01 + i, 0) for i in range(9)]
    df = spark.createDataFrame(mostly_positive_group + negative_group, "day int, x double, label int")
    result = TomekLinks(group_cols=["day"]).fit_resample(df).drop("imbal_state").collect()
    assert sorted(map(tuple, result)) == sorted(set(mostly_positive_group + negative_group) - {(1, 0.1, 0)})


@pytest.mark.parametrize(("strategy", "scale"), [("driver", "standard"), ("streaming", None), ("shuffle", "standard")])
@pytest.mark.smoke
def test_equals_brute_force_on_a_mixed_table_with_ties(spark, force_execution_strategy, monkeypatch, strategy, scale):
    rng = np.random.default_rng(3)
    frame = make_blobs((2900, 70, 30)).round(1)
    frame["x1"] = frame["x1"].mask(rng.random(len(frame)) < 0.1) + 1e7
    frame["city"] = pd.Series(rng.zipf(1.6, len(frame)).astype(str)).mask(rng.random(len(frame)) < 0.1, None)
    linked = find_tomek_links(frame, ["x0", "x1", "x2"], ["city"], bool(scale))
    force_execution_strategy(strategy)
    monkeypatch.setattr(tuning, "ROW_READ_COST", 1)
    sampler = TomekLinks(sampling_strategy="all", recall=1.0, scale=scale)
    assert collect_ids(sampler.fit_resample(spark.createDataFrame(frame))) == frame.id[~linked].tolist()
    assert linked.sum() > 10


def test_an_approximate_search_reports_no_false_link(spark, monkeypatch):
    frame = make_blobs((4000, 3000), width=10)
    monkeypatch.setattr(tuning, "ROW_READ_COST", 1)
    sampler = TomekLinks(sampling_strategy="all", recall=0.6)
    removed = set(frame.id) - set(collect_ids(sampler.fit_resample(spark.createDataFrame(frame))))
    linked = set(frame.id[find_tomek_links(frame, [f"x{j}" for j in range(10)])])
    assert 0.6 <= sampler.report_.recall < 1
    assert removed < linked
    assert len(removed) > 0.6 * len(linked)
