"""The rows that SMOTE and its variants generate."""

import datetime as dt
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from helpers import collect_class_counts, compute_distances, expect_error, make_blobs, split_features_and_label
from pyspark.sql import functions as F

from imbal_spark import ADASYN, SMOTE, SMOTENC, BorderlineSMOTE, RandomOverSampler, RandomUnderSampler, TomekLinks

pytestmark = pytest.mark.contract


def collect_synthetic_rows(df, sampler_class=SMOTE, **params):
    return sampler_class(**params).fit_resample(df).where("is_synthetic").collect()


@pytest.mark.smoke
def test_synthetic_rows_lie_between_a_base_row_and_a_nearest_neighbor_of_its_class(spark):
    frame = make_blobs((200, 20))
    result = SMOTE(id_col="id", provenance=True).fit_resample(spark.createDataFrame(frame))
    synthetic = result.where("is_synthetic").toPandas()
    x, y = split_features_and_label(frame)
    base, neighbor = synthetic.base_id.astype(int), synthetic.neighbor_id.astype(int)
    step = (split_features_and_label(synthetic)[0] - x[base]) / (x[neighbor] - x[base])
    assert np.allclose(step, step[:, :1])
    assert 0 <= step.min() < 0.1 and 0.9 < step.max() < 1
    nearest = np.argsort(compute_distances(frame, ["x0", "x1", "x2"]) + np.where(y == 1, 0, np.inf), axis=1)[:, :5]
    assert set(np.nonzero(nearest[base] == neighbor.to_numpy()[:, None])[1]) == {0, 1, 2, 3, 4}
    assert (nearest[base] == neighbor.to_numpy()[:, None]).any(axis=1).all()


def test_a_small_class_uses_fewer_than_k_neighbors(spark):
    sampler = SMOTE()
    assert collect_class_counts(sampler.fit_resample(spark.createDataFrame(make_blobs((100, 3))))) == {0: 100, 1: 100}
    assert "2 neighbors" in str(sampler.report_)
    rows = sampler.fit_resample(spark.createDataFrame(make_blobs((100, 1)))).where("label = 1").collect()
    assert len(rows) == 100
    assert len({(row.x0, row.x1, row.x2) for row in rows}) == 1
    assert "copied" in str(sampler.report_)


@pytest.mark.parametrize("sampler_class", [SMOTE, RandomOverSampler])
def test_base_rows_are_used_evenly(spark, sampler_class):
    df = spark.createDataFrame(make_blobs((100, 10)))
    use_counts = Counter(
        row.base_id
        for row in collect_synthetic_rows(df, sampler_class, sampling_strategy={1: 45}, id_col="id", provenance=True)
    )
    assert sorted(use_counts.values()) == [3] * 5 + [4] * 5


def test_duplicate_base_rows_give_exact_counts(spark):
    df = spark.range(130).selectExpr("if(id < 30, double(id % 2), id) as x", "int(id < 30) as label")
    assert len(collect_synthetic_rows(df)) == 70


@pytest.mark.smoke
def test_keys_are_not_features_and_synthetic_keys_are_unique(spark):
    df = spark.range(120).selectExpr(
        "int(id) as id",
        "id + 5000 as row_number",
        "md5(string(id)) as token",
        "id % 4 as store_id",
        "sin(id) as x",
        "int(id % 6 = 0) as label",
        "date_add(date'2024-01-01', int(id % 9)) as event_date",
    )
    sampler = SMOTE()
    synthetic = sampler.fit_resample(df).where("is_synthetic").collect()
    assert sampler.report_.roles.features == ["x", "event_date", "store_id"]
    for key in ("id", "row_number", "token"):
        assert len({row[key] for row in synthetic}) == 80
    assert all(row.id < 0 and row.row_number < 0 and row.token.startswith("synthetic-") for row in synthetic)
    assert {row.store_id for row in synthetic} == {0, 2}
    assert {row.event_date for row in synthetic} == {dt.date(2024, 1, day) for day in (1, 4, 7)}
    next_batch_rows = collect_synthetic_rows(df.withColumn("id", F.col("id") + 120))
    assert not {row.id for row in next_batch_rows} & {row.id for row in synthetic}


def test_a_key_type_with_too_few_unused_values_is_rejected(spark):
    df = spark.range(100).selectExpr("tinyint(id) as id", "sin(id) as x", "int(id < 10) as label")
    with expect_error('"id"', "490", "bigint"):
        SMOTE(sampling_strategy={1: 500}).fit_resample(df)


@pytest.mark.smoke
def test_integers_are_rounded_and_decimals_keep_their_scale(spark):
    minority_rows = [
        (0, 2**62, Decimal("-9.99"), Decimal("1e19"), 1),
        (1, 2**62 + 2, Decimal("9.99"), Decimal("-1e19"), 1),
    ]
    schema = "bit tinyint, big long, price decimal(3, 2), wide decimal(38, 18), label int"
    df = spark.createDataFrame([*minority_rows, *[(0, 0, None, None, 0)] * 3], schema)
    synthetic = collect_synthetic_rows(df, sampling_strategy={1: 602})
    assert 250 < sum(row.bit for row in synthetic) < 350
    assert {row.big - 2**62 for row in synthetic} == {0, 1, 2}
    assert len({row.price for row in synthetic}) > 400
    assert all(abs(row.wide) <= Decimal("1e19") and row.price.as_tuple().exponent == -2 for row in synthetic)


def test_a_category_of_smotenc_is_the_mode_of_the_neighbors(spark):
    rows = [(c, "x", 1) for c in "aaaabc"] + [("z", "y", 0)] * 30
    result = SMOTENC().fit_resample(spark.createDataFrame(rows, "color string, shape string, label int"))
    synthetic = result.where("is_synthetic").collect()
    assert Counter((row.color, row.shape) for row in synthetic) == {("a", "x"): 24}


def test_a_value_is_copied_from_the_base_row_if_either_endpoint_is_missing(spark):
    rows = [
        (0, 1.0, None, 5.0, "a", 1),
        (1, 2.0, 3.0, float("nan"), None, 1),
        *[(i, 0.0, 0.0, 0.0, "b", 0) for i in range(2, 12)],
    ]
    df = spark.createDataFrame(rows, "id int, x double, y double, z double, c string, label int")
    synthetic = collect_synthetic_rows(df, id_col="id", provenance=True)
    assert {repr((row.base_id, row.y, row.z, row.c)) for row in synthetic} == {
        "(0, None, 5.0, 'a')",
        "(1, 3.0, nan, None)",
    }


def test_synthetic_rows_of_few_base_rows_are_evenly_partitioned(spark):
    df = spark.createDataFrame(make_blobs((100, 5)))
    synthetic = SMOTE(sampling_strategy={1: 400_005}).fit_resample(df).where("is_synthetic")
    sizes = [row[1] for row in synthetic.groupBy(F.spark_partition_id()).count().collect()]
    assert sum(sizes) == 400_000
    assert len(sizes) > 1 and max(sizes) < 1.5 * min(sizes)


@pytest.mark.slow
def test_synthetic_rows_never_become_parents_or_change_the_roles(spark):
    df = spark.createDataFrame(make_blobs((200, 10)).rename(columns={"id": "n"}))
    first_result = SMOTE(sampling_strategy=0.5, id_col="n", provenance=True).fit_resample(
        RandomUnderSampler(sampling_strategy={0: 100}).fit_resample(df)
    )
    second_result = SMOTE(id_col="n", provenance=True).fit_resample(first_result).toPandas()
    assert second_result.label.value_counts().tolist() == [100, 100]
    assert second_result.n.is_unique
    assert second_result.base_id.min() >= 0 and second_result.neighbor_id.min() >= 0
    cleaner = TomekLinks()
    cleaner.fit_resample(RandomUnderSampler(sampling_strategy={0: 60}).fit_resample(df))
    assert cleaner.report_.roles.keys == ["n"]


def test_separated_classes_have_no_borderline_rows_and_equal_adasyn_quotas(spark):
    df = spark.createDataFrame(make_blobs((100, 20), gap=50))
    borderline, adasyn = BorderlineSMOTE(), ADASYN()
    assert collect_class_counts(borderline.fit_resample(df)) == borderline.report_.after == {0: 100, 1: 20}
    assert collect_class_counts(adasyn.fit_resample(df)) == {0: 100, 1: 100}
    assert "no row is borderline" in str(borderline.report_) and "quotas are equal" in str(adasyn.report_)
