import numpy as np
import pandas as pd
import pytest
from helpers import collect_multiset, expect_error, make_blobs

from imbal_spark import SMOTE, stratified_folds, stratified_split
from imbal_spark.data import folds as fold_assignment
from imbal_spark.data import ranking

pytestmark = pytest.mark.contract


@pytest.mark.smoke
def test_each_fold_has_one_of_five_positive_rows_for_any_partitioning(spark, monkeypatch):
    df = spark.range(1003).selectExpr("id", "if(id < 1000, int(id < 5), null) as label")
    folds = stratified_folds(df)
    frame, expected = folds.toPandas(), collect_multiset(folds)
    assert sorted(frame.id) == list(range(1003))
    assert pd.crosstab(frame.fold, frame.label).to_numpy().tolist() == [[199, 1]] * 5
    monkeypatch.setattr(ranking, "MAX_WINDOW_ROWS", 100)
    assert collect_multiset(stratified_folds(df.repartition(7))) == expected


@pytest.mark.parametrize("max_greedy_pairs", [0, 10_000], ids=["ranked", "greedy"])
def test_a_group_is_in_one_fold_and_positive_groups_are_divided_evenly(spark, monkeypatch, max_greedy_pairs):
    monkeypatch.setattr(fold_assignment, "_MAX_GREEDY_PAIRS", max_greedy_pairs)
    df = spark.range(1000).selectExpr("id", "nullif(id div 10, 50) as user", "int(id < 80 and id % 10 < 2) as label")
    folds = stratified_folds(df, n_splits=4, group_cols=["user"]).toPandas()
    assert (folds.groupby("user", dropna=False).fold.nunique() == 1).all()
    assert folds.groupby("fold").label.agg(["sum", "size"]).to_numpy().tolist() == [[4, 250]] * 4
    train, test = (rows.toPandas() for rows in stratified_split(df, group_cols=["user"]))
    assert not set(train.user.fillna(-1)) & set(test.user.fillna(-1))
    assert (len(train), len(test), test.label.sum()) == (750, 250, 4)


def test_a_table_with_synthetic_rows_is_rejected(spark):
    df = SMOTE().fit_resample(spark.createDataFrame(make_blobs((80, 20))))
    for split_rows in (stratified_folds, stratified_split):
        with expect_error("60 synthetic rows", "ResampledClassifier"):
            split_rows(df)


def test_fewer_groups_than_folds_are_rejected(spark):
    with expect_error("5 folds", "group_cols=['shop']", "the table has 2"):
        stratified_folds(spark.range(100).selectExpr("id % 2 as shop", "int(id < 40) as label"), group_cols=["shop"])


@pytest.mark.parametrize(("shop_sql", "expected_fraction"), [("if(id < 900, id % 2, id)", 0.1), ("id % 2", 0.5)])
def test_a_group_above_test_size_is_in_the_test_set_only_if_all_groups_are(spark, shop_sql, expected_fraction):
    df = spark.range(1000).selectExpr(f"{shop_sql} as shop", "int(id % 5 = 0) as label")
    assert stratified_split(df, test_size=0.1, group_cols=["shop"])[1].count() == 1000 * expected_fraction


def test_a_few_groups_of_very_different_sizes_are_split_in_proportion(spark):
    df = spark.range(6000).selectExpr("id", "int(40 * pow(id / 6000, 2)) as shop", "int(sin(id) > 0.9) as label")
    test_sets = [stratified_split(df, group_cols=["shop"], random_state=seed)[1].toPandas() for seed in (0, 1)]
    assert set(test_sets[0].shop) != set(test_sets[1].shop)
    assert [len(test_set) for test_set in test_sets] == pytest.approx([1500] * 2, rel=0.06)
    folds = stratified_folds(df, group_cols=["shop"]).toPandas()
    assert (folds.groupby("shop").fold.nunique() == 1).all()
    fractions = pd.crosstab(folds.fold, folds.label, normalize="columns").to_numpy()
    assert fractions == pytest.approx(np.full((5, 2), 0.2), abs=0.02)
