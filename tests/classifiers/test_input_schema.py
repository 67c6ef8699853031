"""A model derives the same features wherever it scores, and remaps or refuses inputs that differ from training."""

import numpy as np
import pytest
from helpers import expect_error, make_blobs
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import StringIndexer, VectorAssembler
from sklearn.metrics import roc_auc_score

from imbal_spark import CalibratedClassifier, FocalLogisticRegression, load_model


def collect_scores(model, df):
    return [row.score for row in model.transform(df).sort("id").select("score").collect()]


@pytest.fixture(scope="module")
def raw_table(spark):
    return spark.range(600, numPartitions=1).selectExpr(
        "id",
        "if(id % 50 = 0, null, timestamp_seconds(1710000000 + 40007 * id)) as ts",
        "timestamp_ntz'2024-03-30 00:00:00' + make_dt_interval(0, 0, 7 * int(id)) as local_time",
        "date_add('2020-01-01', pmod(hash(id), 900)) as opened",
        "timestamp_seconds(1700000000 + 3600 * (id % 5)) as batch",
        "if(id % 7 = 0, null, named_struct('os', string(id % 3), 'age', id % 11)) as device",
        "concat(if(id % 10 < 2, 'gift card ', 'rent '), id) as memo",
        "int(id % 5 = 0 and id % 4 > 0) as label",
    )


@pytest.fixture(scope="module")
def model(raw_table):
    return FocalLogisticRegression(categorical_cols=["batch"]).fit(raw_table)


@pytest.mark.contract
@pytest.mark.smoke
def test_scores_are_equal_in_spark_and_pandas_in_any_time_zone_and_letter_case(spark, raw_table, model, tmp_path):
    assert set(model.feature_importances_) == {"ts", "local_time", "opened", "batch", "device.os", "device.age", "memo"}
    expected = collect_scores(model, raw_table)
    model.save(str(tmp_path / "model"))
    loaded = load_model(str(tmp_path / "model"))
    assert loaded.column_roles_ == model.column_roles_
    spark.sql("set time zone 'Europe/Berlin'")
    try:
        upper_case = raw_table.toDF(*map(str.upper, raw_table.columns))
        assert collect_scores(loaded, upper_case) == pytest.approx(expected, abs=1e-12)
        frame = upper_case.sort("id").toPandas()
        is_unambiguous = ~(frame.TS.astype(str).str.startswith("2024-10-27 02"))
        np.testing.assert_allclose(loaded.predict_proba(frame)[is_unambiguous, 1], np.array(expected)[is_unambiguous])
    finally:
        spark.sql("set time zone 'UTC'")


@pytest.mark.parametrize(
    ("name", "value", "fragments"),
    [
        ("ts", "date(ts)", ['"ts" is of type date', "timestamp"]),
        ("memo", "id", ['"memo" is of type bigint', "string"]),
        ("device", "named_struct('os', '1')", ["device.age"]),
    ],
)
def test_a_changed_input_is_refused(raw_table, model, name, value, fragments):
    with expect_error(*fragments):
        model.transform(raw_table.selectExpr(*(f"{value} as {name}" if c == name else c for c in raw_table.columns)))


def test_an_outlier_does_not_change_a_linear_model(spark):
    frame = make_blobs((1800, 200), gap=3, width=1)
    faulty = frame.assign(x0=frame.x0.where(frame.index > 0, 999_999_999))
    scores = FocalLogisticRegression().fit(spark.createDataFrame(faulty)).predict_proba(frame)[:, 1]
    assert roc_auc_score(frame.label, scores) == pytest.approx(roc_auc_score(frame.label, -frame.x0), abs=0.001)


def test_invalid_utf_8_is_refused_with_the_column_name(spark):
    df = spark.range(40).selectExpr("if(id = 3, string(X'C328'), 'a') as city", "int(id < 10) as label")
    with expect_error('"city"', "UTF-8"):
        FocalLogisticRegression().fit(df)


def test_a_case_insensitive_collation_gives_one_level(spark):
    if spark.version < "4":
        pytest.skip("Collations need Spark 4")
    city = "collate(concat(if(id % 3 = 0, 'C', 'c'), id % 2), 'UTF8_LCASE') as city"
    model = FocalLogisticRegression().fit(df := spark.range(60).selectExpr("id", city, "int(id % 4 = 0) as label"))
    assert list(model.coefficients_.index) == ["city=c0", "city=c1", "(intercept)"]
    assert len(set(collect_scores(model, df))) == 2


@pytest.mark.classic
@pytest.mark.slow
def test_other_indices_and_slot_orders_are_remapped_or_refused(spark):
    df = spark.createDataFrame(make_blobs((300, 60))).selectExpr("*", "string(label + id % 3) as city")

    def prepare_input(order, slots):
        indexed = StringIndexer(inputCol="city", outputCol="index", stringOrderType=order).fit(df).transform(df)
        return VectorAssembler(inputCols=slots, outputCol="features").transform(indexed)

    training = prepare_input("alphabetAsc", ["x0", "x1", "index"])
    reordered = prepare_input("alphabetDesc", ["index", "x1", "x0"])
    model = FocalLogisticRegression(feature_cols=["index", "features"]).fit(training)
    assert collect_scores(model, reordered) == collect_scores(model, training)
    with expect_error('"features"', 'no slot "x1"'):
        model.transform(prepare_input("alphabetAsc", ["x0", "x2", "index"]))
    with expect_error('"features"', "other slots"):
        CalibratedClassifier(LogisticRegression(maxIter=2)).fit(training).transform(reordered)
