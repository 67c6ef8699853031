"""`nearest_neighbors` and NeighborSearch, compared with brute force."""

import numpy as np
import pytest
from helpers import compute_distances, find_mutual_nearest_indices, make_blobs
from sklearn.neighbors import NearestNeighbors

from imbal_spark import nearest_neighbors
from imbal_spark.data.column_roles import ColumnParams
from imbal_spark.data.table import profile_table
from imbal_spark.neighbors import tuning
from imbal_spark.neighbors.search import NeighborSearch, PointSources, SearchParams
from imbal_spark.runtime.frame_cache import FrameCache
from imbal_spark.runtime.intermediate_store import IntermediateStore

pytestmark = pytest.mark.contract


def collect_matrix(result, column, k):
    return result.toPandas().sort_values(["id", "rank"])[column].to_numpy().reshape(-1, k)


@pytest.mark.parametrize("strategy", ["driver", "shuffle"])
@pytest.mark.smoke
def test_exact_search_equals_scikit_learn_far_from_the_origin(spark, force_execution_strategy, monkeypatch, strategy):
    frame = make_blobs((3000,), width=4).drop(columns="label")
    frame["x0"] += 1e9 * (frame.id % 2)
    force_execution_strategy(strategy)
    monkeypatch.setattr(tuning, "ROW_READ_COST", 1)
    result = nearest_neighbors(spark.createDataFrame(frame), k=4, scale=None, recall=1.0)
    expected = NearestNeighbors(n_neighbors=4, algorithm="kd_tree").fit(frame.drop(columns="id")).kneighbors()[1]
    assert (collect_matrix(result, "neighbor_id", 4) == expected).all()
    assert (result.report_.route, result.report_.exact) == (strategy, True)


@pytest.mark.slow
def test_the_requested_recall_is_reached_with_either_execution_strategy(spark, force_execution_strategy, monkeypatch):
    frame = make_blobs((6000,), width=12).drop(columns="label")
    true_ids = np.argsort(compute_distances(frame, frame.columns[1:]), axis=1)[:, :5]
    monkeypatch.setattr(tuning, "ROW_READ_COST", 1)
    result = nearest_neighbors(spark.createDataFrame(frame), recall=0.9)
    neighbor_ids = collect_matrix(result, "neighbor_id", 5)
    actual_recall = (neighbor_ids[:, :, None] == true_ids[:, None, :]).any(axis=1).mean()
    assert 0.9 <= actual_recall < 1
    assert result.report_.recall == pytest.approx(actual_recall, abs=0.02)
    force_execution_strategy("shuffle")
    assert (
        collect_matrix(nearest_neighbors(spark.createDataFrame(frame), recall=0.9), "neighbor_id", 5) == neighbor_ids
    ).all()


@pytest.mark.parametrize("x", ["if(id = 0, 1e6, 1 + 1e-9 * sin(id))", "1D"], ids=["outlier", "identical"])
def test_every_row_gets_k_neighbors_among_many_duplicates(spark, x):
    pairs = nearest_neighbors(spark.range(20_001).selectExpr("id", f"{x} as x"), k=3).toPandas()
    assert (pairs.groupby("id").neighbor_id.nunique() == 3).sum() == 20_001
    assert (pairs.id != pairs.neighbor_id).all()


def test_a_category_mismatch_has_the_distance_of_the_median_standard_deviation(spark):
    rows = [("p", -2.0, "a"), ("q", -2.0, "b"), ("r", 2.0, "a"), ("s", 2.0, "b")]
    df = spark.createDataFrame(rows, "name string, x double, c string")
    pairs = nearest_neighbors(df, id_col="name", k=1, scale=None).collect()
    assert sorted(map(tuple, pairs)) == [(a, b, 1, 2.0) for a, b in ("pq", "qp", "rs", "sr")]


def test_groups_are_searched_separately_and_a_small_group_returns_fewer_than_k(spark):
    df = spark.range(12).selectExpr("id", "double(id) as x", "if(id < 2, null, id % 2) as g")
    pairs = nearest_neighbors(df, group_cols=["g"], k=2).toPandas().groupby("id").neighbor_id.agg(set)
    assert (pairs[0], pairs[1], pairs[2], pairs[7]) == ({1}, {0}, {4, 6}, {5, 9})


def test_ids_may_repeat(spark):
    df = spark.createDataFrame([(7, 0.0), (7, 0.0), (8, 3.0), (7, 4.0)], "id int, x double")
    pairs = nearest_neighbors(df, k=1, scale=None).collect()
    assert sorted(map(tuple, pairs)) == [(7, 7, 1, 0.0), (7, 7, 1, 0.0), (7, 8, 1, 1.0), (8, 7, 1, 1.0)]


@pytest.mark.parametrize("strategy", ["driver", "shuffle"])
def test_mutual_nearest_pairs_of_any_classes_equal_brute_force(spark, force_execution_strategy, monkeypatch, strategy):
    frame = make_blobs((1000, 150, 50), width=2).round(1 if strategy == "driver" else 2)  # rounding creates ties
    neighbor_indices = find_mutual_nearest_indices(frame, ["x0", "x1"])
    expected_pairs = [(index, neighbor) for index, neighbor in enumerate(neighbor_indices.tolist()) if neighbor >= 0]
    assert {frame.label[first] == frame.label[second] for first, second in expected_pairs} == {True, False}
    force_execution_strategy(strategy)
    monkeypatch.setattr(tuning, "ROW_READ_COST", 1)
    table = profile_table(spark.createDataFrame(frame), ColumnParams(label_col="label", id_col="id"))
    cache = FrameCache()
    with IntermediateStore() as store:
        search = NeighborSearch.from_table(table, SearchParams("standard", 1.0, 0), store, PointSources(cache, cache))
        endpoints = search.find_mutual_nearest(different_class=False).to_frame().collect()
        id_by_key = dict(search.rows.selectExpr("imbal_key", table.view.sql_names["id"]).collect())
    cache.release()
    assert sorted((id_by_key[row.imbal_key], id_by_key[row.imbal_cause_key]) for row in endpoints) == expected_pairs
    assert search.reports[0].route == strategy
