"""Inputs whose rows, or floating-point rounding, can differ between two executions of their plan."""

import random
import threading
from unittest.mock import Mock

import pytest
from helpers import collect_class_counts, collect_ids, expect_error, make_blobs
from pyspark.sql import functions as F

import imbal_spark as im
from imbal_spark.runtime import determinism
from imbal_spark.runtime.determinism import UNINSPECTABLE_PLAN, find_nondeterminism
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.session_capabilities import get_spark_context

pytestmark = pytest.mark.contract


def make_deterministic_frame(spark, row_count=600):
    return spark.range(0, row_count, 1, 2).selectExpr(
        "id", "sin(id) as x", "cos(7 * id) as y", "int(id % 6 = 0) as label"
    )


def make_aggregated_frame(spark):
    events = spark.range(0, 8000, 1, 4).selectExpr("id % 400 as id", "100 * sin(id) as amount").repartition(3)
    aggregates = events.groupBy("id").agg(F.avg("amount").alias("x"), F.stddev("amount").alias("y"))
    return aggregates.selectExpr("*", "int(id % 10 = 0) as label")


def make_wide_frame_with_timestamp(spark):
    """The current_timestamp() call follows the 25 expressions that `explain` prints."""
    padding = (f"id + {j} as padding{j}_id" for j in range(30))
    return make_deterministic_frame(spark).selectExpr(
        "*", *padding, "sin(id * (unix_micros(current_timestamp()) % 1000 + 1)) as age"
    )


def make_random_udf_frame(spark):
    generate_random = F.udf(lambda: random.SystemRandom().random(), "double").asNondeterministic()
    return make_deterministic_frame(spark).withColumn("x", generate_random())


def is_copied(df):
    with IntermediateStore() as store:
        return store.materialize_if_nondeterministic(df) is not df


NONDETERMINISTIC_INPUTS = {
    "aggregated": make_aggregated_frame,
    "clock": make_wide_frame_with_timestamp,
    "udf": make_random_udf_frame,
    "sampled": lambda spark: make_deterministic_frame(spark).repartition(4).sample(0.5, 1),
    "limited": lambda spark: make_deterministic_frame(spark).repartition(4).limit(300),
}


@pytest.fixture(scope="module")
def undersampled_frame(spark):
    return im.RandomUnderSampler(weight_col="sample_weight").fit_resample(make_deterministic_frame(spark))


@pytest.mark.parametrize("make_frame", NONDETERMINISTIC_INPUTS.values(), ids=NONDETERMINISTIC_INPUTS)
@pytest.mark.smoke
def test_nondeterministic_inputs_are_detected(spark, make_frame):
    assert find_nondeterminism(make_frame(spark)) not in (None, UNINSPECTABLE_PLAN)


@pytest.mark.parametrize("make_frame", NONDETERMINISTIC_INPUTS.values(), ids=NONDETERMINISTIC_INPUTS)
@pytest.mark.slow
def test_results_have_the_reported_class_counts(spark, make_frame):
    for sampler in (im.SMOTE(), im.TomekLinks(), im.RandomUnderSampler()):
        result = sampler.fit_resample(make_frame(spark))
        assert collect_class_counts(result) == sampler.report_.after != sampler.report_.before
        sampler.release()


@pytest.mark.parametrize("expression", ["current_timestamp()", "uuid()"])
@pytest.mark.smoke
def test_a_nondeterministic_column_causes_no_leakage_in_a_split_or_a_calibration(spark, expression):
    df = spark.createDataFrame(make_blobs((800, 200), gap=0)).selectExpr("*", f"{expression} as load")
    train, test = im.stratified_split(df)
    assert sorted(collect_ids(train) + collect_ids(test)) == list(range(1000))
    assert im.CalibratedClassifier(im.BoostedClassifier()).fit(df).metrics_.roc_auc < 0.62


@pytest.mark.smoke
def test_deterministic_inputs_are_not_copied(spark):
    df = make_deterministic_frame(spark)
    package_results = [im.stratified_split(df)[0], im.SMOTE(categorical_cols=["y"]).fit_resample(df)]
    joined = df.join(df.groupBy("label").agg(F.count("x"), F.max("y")), "label").repartition(3).dropna()
    user_frames = [joined, df.sort("x"), df.withColumnRenamed("y", "current_time")]
    if get_spark_context(spark) or spark.version >= "4":  # the plan does not show whether Connect 3.5 sent a seed
        user_frames += df.randomSplit([3.0, 1.0], 0)
    assert {find_nondeterminism(frame.drop("x")) for frame in package_results + user_frames} == {None}


@pytest.mark.smoke
def test_smote_has_the_reported_counts_with_a_nondeterministic_udf(spark):
    df = make_random_udf_frame(spark).withColumn("label", F.expr("int(x < 0.2)"))
    assert "nondeterministic expression" in find_nondeterminism(df)
    sampler = im.SMOTE()
    assert collect_class_counts(sampler.fit_resample(df)) == sampler.report_.after != sampler.report_.before
    sampler.release()


@pytest.mark.smoke
def test_an_input_with_a_deterministic_udf_is_not_copied(spark):
    double_value = F.udf(lambda value: 2 * value, "double")
    assert not is_copied(make_deterministic_frame(spark).withColumn("x", double_value("x")))


@pytest.mark.classic
def test_an_input_with_a_truncated_plan_is_copied(spark):
    df, setting = make_aggregated_frame(spark), "spark.sql.maxPlanStringLength"
    for _ in range(5):  # the aggregate is then beyond the first 200 characters
        df = df.selectExpr("id", "x + 1 as x", "y", "label")
    original_value = spark.conf.get(setting)
    spark.conf.set(setting, "200")
    try:
        assert find_nondeterminism(df) == UNINSPECTABLE_PLAN
        assert is_copied(df)
    finally:
        spark.conf.set(setting, original_value)
    assert "an aggregate" in find_nondeterminism(df)


@pytest.mark.parametrize("column_name", ["turn", "key", "stratum"])
def test_an_aggregate_of_a_user_column_is_not_mistaken_for_an_internal_one(spark, column_name):
    df = make_deterministic_frame(spark).withColumnRenamed("x", column_name)
    assert "an aggregate" in find_nondeterminism(df.groupBy("label").agg(F.avg(column_name)))


@pytest.mark.parametrize("subset", [["label"], ["label", "imbal_state"], ["label", "sample_weight"]], ids="+".join)
def test_drop_duplicates_on_a_sampler_result_is_detected(undersampled_frame, subset):
    assert find_nondeterminism(undersampled_frame) is None
    assert "a deduplication" in find_nondeterminism(undersampled_frame.dropDuplicates(subset))


@pytest.mark.classic
def test_a_jdbc_source_is_copied_so_that_later_writes_do_not_change_the_result(spark, tmp_path):
    url, df = f"jdbc:derby:{tmp_path}/database;create=true", make_deterministic_frame(spark, 120).coalesce(1)
    df.write.jdbc(url, "events")
    source = spark.read.jdbc(url, "events")
    assert "JDBC" in find_nondeterminism(source)
    sampler = im.SMOTE()
    result = sampler.fit_resample(source)
    df.write.jdbc(url, "events", mode="append")
    assert source.count() == 240
    assert collect_class_counts(result) == sampler.report_.after == {0: 100, 1: 100}
    sampler.release()


@pytest.mark.parametrize(
    "sampler",
    [
        im.TomekLinks(),
        im.EditedNearestNeighbours(),
        im.SamplerChain([im.RandomUnderSampler(sampling_strategy=0.5), im.TomekLinks(), im.SMOTE()]),
    ],
    ids=["tomek", "enn", "chain"],
)
@pytest.mark.smoke
def test_the_result_of_a_sampler_that_removes_rows_is_not_copied(spark, sampler):
    result = sampler.fit_resample(spark.createDataFrame(make_blobs((200, 40))))
    assert all(report.removed or report.added for report in getattr(sampler, "step_reports_", [sampler.report_]))
    assert find_nondeterminism(result) is None
    assert not is_copied(result)
    sampler.release()


@pytest.mark.smoke
def test_a_session_that_cannot_cache_requires_scratch_dir(spark, monkeypatch, tmp_path):
    df = make_aggregated_frame(spark).withColumn("note", F.lit(None))
    monkeypatch.delenv("SPARKML_TEMP_DFS_PATH", raising=False)
    for name in ("persist", "localCheckpoint"):
        monkeypatch.setattr(type(df), name, Mock(side_effect=RuntimeError("[NOT_SUPPORTED_WITH_SERVERLESS]")))
    with expect_error("an aggregate", "scratch_dir"):
        im.SMOTE().fit_resample(df)
    monkeypatch.setattr(type(df), "persist", lambda self: self)  # as on Connect 3.5, for a plan with no seed
    with expect_error("without a seed cannot be cached", "scratch_dir"):
        im.stratified_split(make_deterministic_frame(spark).repartition(2).sample(0.5))
    sampler = im.SMOTETomek(scratch_dir=str(tmp_path))
    assert collect_class_counts(sampler.fit_resample(df)) == sampler.report_.after
    sampler.release()
    assert not list(tmp_path.iterdir())


@pytest.mark.smoke
def test_a_plan_that_cannot_be_inspected_is_treated_as_nondeterministic(spark):
    public_api = Mock(
        spec=["sparkSession", "select", "explain"], sparkSession=spark, explain=make_deterministic_frame(spark).explain
    )
    public_api.select.return_value = public_api
    assert find_nondeterminism(public_api) == UNINSPECTABLE_PLAN


def test_capturing_a_plan_leaves_the_output_of_other_threads_on_stdout(capsys):
    def print_plan(mode):
        other_thread = threading.Thread(target=print, args=["progress"])
        other_thread.start()
        other_thread.join()
        print("plan")

    assert determinism._capture_explanation(Mock(explain=print_plan)) == "plan\n"
    assert capsys.readouterr().out == "progress\n"


@pytest.mark.classic
def test_an_rdd_is_copied_once(spark):
    rdd = spark.sparkContext.range(300, numSlices=2).map(lambda index: (random.random(), int(index % 6 == 0)))
    sampler = im.SMOTE()
    result = sampler.fit_resample(spark.createDataFrame(rdd, "x double, label int"))
    assert collect_class_counts(result) == sampler.report_.after == {0: 250, 1: 250}
    assert find_nondeterminism(result) is None
