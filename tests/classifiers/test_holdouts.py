"""The reported metrics hold on new entities and on later days, and duplicate rows do not inflate them."""

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error
from sklearn.metrics import average_precision_score

import imbal_spark as im

BOOSTER = {"num_iterations": 30, "learning_rate": 0.3, "min_data_in_leaf": 2}
CLASSIFIERS = {
    "bagging": lambda **params: im.BalancedBaggingClassifier(estimator="extra_trees", n_estimators=4, **params),
    "boosted": lambda **params: im.BoostedClassifier(estimator_params=BOOSTER, calibrate=True, **params),
    "calibrated": lambda **params: im.CalibratedClassifier(im.BoostedClassifier(estimator_params=BOOSTER, **params)),
}
MAX_RANDOM_PRECISION = 0.25  # the prior is 0.1, and memorized labels give about 1


def make_repeated_rows(repeat_count, noise):
    """Return 500 customers with random labels, each with `repeat_count` similar rows."""
    rng, customers = np.random.default_rng(0), np.repeat(np.arange(500), repeat_count)
    x = rng.normal(size=(500, 4))[customers] + noise * rng.normal(size=(len(customers), 4))
    frame = pd.DataFrame(x, columns=list("abcd")).assign(customer=customers, label=(customers % 10 == 0) * 1)
    return frame.assign(customer=frame.customer.map("c{:03d}".format), id=frame.index)


@pytest.mark.parametrize("name", ["bagging", "boosted", pytest.param("calibrated", marks=pytest.mark.slow)])
def test_an_evident_entity_is_held_out_together(spark, name):
    model = CLASSIFIERS[name]().fit(spark.createDataFrame(make_repeated_rows(6, 0.01)))
    assert model.metrics_.average_precision < MAX_RANDOM_PRECISION
    assert model.column_roles_["customer"].role == "entity"
    assert any('"customer"' in note and "held out" in note for note in model.decision_rule_.notes)


@pytest.mark.slow
def test_rows_of_an_entity_are_memorized_if_they_are_held_out_singly(spark):
    model = CLASSIFIERS["boosted"](group_cols=[]).fit(spark.createDataFrame(make_repeated_rows(6, 0.01)))
    assert model.metrics_.average_precision > 0.9


@pytest.mark.slow
def test_duplicate_rows_stay_on_one_side_of_every_split(spark):
    df = spark.createDataFrame(make_repeated_rows(3, 0).drop(columns="customer"))
    train, test = (rows.toPandas() for rows in im.stratified_split(df))
    assert not set(train.a) & set(test.a)
    assert (len(train) + len(test), test.label.mean()) == (1500, pytest.approx(0.1, abs=0.01))
    comparison = im.compare(df, strategies=["threshold"], learners=["boosted"], n_splits=2, min_precision=0.8)
    assert comparison.table.average_precision.max() < MAX_RANDOM_PRECISION
    for name in ("boosted", "calibrated"):
        assert CLASSIFIERS[name]().fit(df).metrics_.average_precision < MAX_RANDOM_PRECISION


def make_drifting_rows():
    """Return rows whose label depends on `x` throughout, and on a `batch` value that each day has to itself."""
    rng, day = np.random.default_rng(0), np.repeat(np.arange(200), 60)
    x, day_effect = rng.normal(size=len(day)), rng.permutation(np.tile([-4, -4, -4, 0], 50))[day]
    label = rng.random(len(day)) < 1 / (1 + np.exp(-x - day_effect))
    return pd.DataFrame(
        {"day": day, "x": x, "batch": day + 0.5, "shop": rng.integers(300, size=len(day)), "label": label * 1}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "group_cols"), [("bagging", None), ("bagging", ["shop"]), ("boosted", ["shop"]), ("calibrated", None)]
)
def test_the_reported_metrics_hold_on_later_days(spark, name, group_cols):
    frame = make_drifting_rows()
    train, test = frame[frame.day < 140], frame[frame.day >= 140]
    model = CLASSIFIERS[name](time_col="day", group_cols=group_cols).fit(spark.createDataFrame(train))
    assert model.column_roles_["day"].role == "passthrough"
    predict_proba = getattr(model, "model", model).predict_proba
    later_precision = average_precision_score(test.label, predict_proba(test)[:, 1])
    training_precision = average_precision_score(train.label, predict_proba(train)[:, 1])
    assert model.metrics_.average_precision == pytest.approx(later_precision, abs=0.1)
    assert training_precision > later_precision + 0.25


@pytest.mark.contract
def test_split_by_time_keeps_equal_times_together_and_omits_the_gap(spark):
    df = spark.range(1000).selectExpr("id", "date_add('2025-01-01', int(id div 10)) as day")
    train, test = im.split_by_time(df, time_col="day", test_size=0.2, gap_days=7)
    assert [sorted(rows.toPandas().id) for rows in (train, test)] == [list(range(730)), list(range(800, 1000))]
    assert im.split_by_time(df.selectExpr("string(day) as day"), time_col="day")[1].count() == 250
    with expect_error('"day"', "null in 10 rows"):
        im.split_by_time(df.selectExpr("nullif(day, date'2025-01-01') as day"), time_col="day")


@pytest.mark.slow
def test_rows_with_a_null_or_a_placeholder_entity_are_split_singly(spark):
    customer = "case when id < 1200 then null when id < 2400 then 0 else id div 6 end as customer_id"
    df = spark.range(3000).selectExpr(customer, "sin(id) as x", "int(id % 10 = 0) as label")
    folds = im.stratified_folds(df, n_splits=3).toPandas()
    assert folds.fold.value_counts().tolist() == pytest.approx([1000] * 3, rel=0.05)
    assert folds[folds.customer_id > 0].groupby("customer_id").fold.nunique().max() == 1


def test_one_group_and_one_time_give_a_random_holdout_with_warnings(spark):
    df = spark.range(600).selectExpr("sin(id) + int(id < 60) as x", "1 as shop", "7 as day", "int(id < 60) as label")
    model = im.FocalLogisticRegression(group_cols=["shop"], time_col="day").fit(df)
    assert model.metrics_.roc_auc > 0.75
    assert all(any(name in note for note in model.decision_rule_.notes) for name in ("group_cols", "time_col"))
