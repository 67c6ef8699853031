"""The behavior that all samplers have in common."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pytest
from chispa.schema_comparer import assert_schema_equality
from helpers import collect_class_counts, collect_multiset, expect_error
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T

from imbal_spark.sampling.registry import STEPS

pytestmark = pytest.mark.contract
# The smoke tests of Tomek links and of the combined samplers are in other modules, where they cost less.
SMOKE_STEPS = {"smote", "random_over", "random_under", "enn"}
FAST_STEPS = {"smote", "random_under"}
# Each task costs a Python call, so only one sampler of each family also runs on partitions of a few rows or none.
MANY_PARTITION_STEPS = {*SMOKE_STEPS, "tomek", "nearmiss"}
STEP_PARAMS = {
    "repeated_enn": {"max_iter": 2},
    "allknn": {"n_neighbors": 2},
    "smoten": {"exclude_cols": ["a.b", "with space", "price"]},  # it refuses continuous columns
}
SCHEMA = T.StructType(
    [
        T.StructField("id", T.LongType(), False),
        T.StructField("a.b", T.DoubleType(), True, {"comment": "kept"}),
        T.StructField("with space", T.FloatType(), False),
        T.StructField("tick`ed", T.IntegerType()),
        T.StructField("price", T.DecimalType(9, 2)),
        T.StructField("city", T.StringType()),
        T.StructField("flag", T.BooleanType()),
        T.StructField("embedding", T.ArrayType(T.FloatType())),
        T.StructField("vector", VectorUDT()),
        T.StructField("day", T.DateType()),
        T.StructField("tags", T.MapType(T.StringType(), T.LongType())),
        T.StructField("key", T.StructType([T.StructField("inner", T.StringType())])),
        T.StructField("region", T.StringType()),
        T.StructField("label", T.StringType()),
    ]
)


def iter_mixed_type_rows():
    rng = np.random.default_rng(1)
    for i, label in enumerate(["ok"] * 150 + ["odd"] * 50 + ["bad"] * 24 + [None] * 3):
        x = (rng.standard_normal(6) + 0.8 * (label == "bad")).tolist()
        vector = Vectors.dense(x[4], 0.0) if i % 2 else Vectors.sparse(2, {1: x[4]})
        yield (
            2**60 + i,
            [x[0], None, float("nan")][(i % 17 == 0) + (i % 34 == 0)],
            x[1],
            None if i % 13 == 0 else int(10 * x[2]),
            Decimal(int(1000 * x[3])) / 100,
            [None, "Oslo", "Lima", "O'Hare"][i % 4],
            bool(i % 3),
            None if i == 210 else [x[5], 1.0],
            None if i == 211 else vector,
            dt.date(2024, 1, 1 + i % 28),
            {"n": i},
            None if i % 5 else ("s",),
            [None, "north"][i % 2],
            label,
        )


@pytest.fixture(scope="module")
def mixed_type_frames(spark, tmp_path_factory):
    """The same rows by partition count: in 1, 7, 10 and 64 partitions, and in different orders."""
    rows = list(iter_mixed_type_rows())
    single_partition = spark.createDataFrame(rows, SCHEMA).coalesce(1)
    path = str(tmp_path_factory.mktemp("mixed_type_frames") / "t")
    single_partition.write.parquet(path)
    stored = spark.read.parquet(path)
    return {
        1: single_partition,
        7: stored.sort("`a.b`").repartition(7, "price"),
        **{count: stored.repartition(count, "id") for count in (10, 64)},
    }


def list_marks(step):
    return [pytest.mark.smoke] * (step in SMOKE_STEPS) + [pytest.mark.slow] * (step not in FAST_STEPS)


@pytest.mark.parametrize("step", [pytest.param(step, marks=list_marks(step)) for step in STEPS])
def test_preserves_rows_and_types_with_any_partitioning_and_execution_strategy(
    step, mixed_type_frames, force_execution_strategy
):
    params = STEP_PARAMS.get(step, {})
    sampler, source = STEPS[step](group_cols=["region"], **params), mixed_type_frames[1]
    sampling_types = {single_step.sampling_type for single_step in sampler.list_steps()}
    adds_rows, removes_rows = "over" in sampling_types, sampling_types != {"over"}
    result = sampler.fit_resample(source)
    rows, report = result.collect(), sampler.report_

    added_columns = ["is_synthetic"] * adds_rows + ["imbal_state"] * removes_rows
    assert result.columns == source.columns + added_columns
    assert_schema_equality(result.drop(*added_columns).schema, SCHEMA)
    assert result.schema["a.b"].metadata == {"comment": "kept"}
    input_rows = {repr(tuple(row)) for row in source.collect()}
    real_rows = [repr(tuple(row)[: len(SCHEMA)]) for row in rows if not (adds_rows and row.is_synthetic)]
    assert set(real_rows) <= input_rows
    assert len(real_rows) == len(input_rows) or report.removed
    assert len({row.id for row in rows}) == len(rows)
    assert collect_class_counts(result) == {**report.after, None: 3}
    assert report.before == {"bad": 24, "odd": 50, "ok": 150}
    assert report.null_labels == 3
    assert report.added or report.removed
    assert len(rows) == len(input_rows) + report.added - report.removed
    if all(single_step.has_exact_counts for single_step in sampler.list_steps()):
        assert set(report.after.values()) == {150 if adds_rows else 24}

    expected_rows = sorted(map(repr, rows))
    runs = [(64 if step in MANY_PARTITION_STEPS else 10, "streaming" if adds_rows or step == "tomek" else "driver")]
    # Each step of a combined sampler has a test of its own with the shuffle strategy.
    runs += [(7, "shuffle")] * (len(sampler.list_steps()) == 1)
    for partition_count, execution_strategy in runs:
        force_execution_strategy(execution_strategy, chunk_bytes=2**20)
        assert sorted(map(repr, sampler.fit_resample(mixed_type_frames[partition_count]).collect())) == expected_rows
    sampler.release()


@pytest.mark.parametrize("sampler_class", STEPS.values(), ids=STEPS)
def test_rejects_a_misspelled_column_and_a_single_class(sampler_class, spark):
    df = spark.range(30).selectExpr("sin(id) as amount", "0 as label")
    with expect_error('"amont"', 'Did you mean "amount"'):
        sampler_class(feature_cols=["amont"]).fit_resample(df)
    with expect_error("one class only"):
        sampler_class().fit_resample(df)


@pytest.mark.parametrize("step", ["smote", "random_under"])
def test_random_state_changes_the_result(step, spark):
    df = spark.range(200).selectExpr("sin(id) as x", "int(id < 20) as label")
    default_result, reseeded_result = STEPS[step]().fit_resample(df), STEPS[step](random_state=1).fit_resample(df)
    assert collect_multiset(default_result) != collect_multiset(reseeded_result)
