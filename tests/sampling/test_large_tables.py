"""The shortcuts for tables that do not fit on the driver give the results of the plain methods."""

import gc
import time

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import collect_ids, collect_multiset, make_blobs
from sklearn.neighbors import NearestNeighbors

import imbal_spark as im
from imbal_spark.app import cli
from imbal_spark.data import ranking, table

FRAME = make_blobs((900, 60))


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    FRAME.assign(level=FRAME.id % 3 * 0.5).to_parquet(path := tmp_path_factory.mktemp("large") / "t.parquet")
    return str(path)


@pytest.fixture(scope="module")
def df(spark, source_path):
    return spark.read.parquet(source_path)


def count_cached_frames(spark):
    return spark.sparkContext._jsc.getPersistentRDDs().size()


@pytest.mark.contract
@pytest.mark.parametrize(
    "second_step",
    [
        pytest.param(im.SMOTE(sampling_strategy=0.3), marks=pytest.mark.smoke),
        pytest.param(im.EditedNearestNeighbours(), marks=pytest.mark.slow),
    ],
    ids=["smote", "enn"],
)
def test_steps_that_share_their_points_give_the_rows_of_separate_calls(df, force_execution_strategy, second_step):
    expected = collect_multiset(second_step.fit_resample(im.TomekLinks().fit_resample(df)))
    force_execution_strategy("streaming")
    chain = im.SamplerChain([im.TomekLinks(), second_step])
    assert collect_multiset(chain.fit_resample(df)) == expected
    assert chain.step_reports_[0].removed > 0
    chain.release()


def test_smote_scales_by_a_sample_in_which_each_class_has_its_true_share(spark, monkeypatch, force_execution_strategy):
    rng = np.random.default_rng(0)
    frame = make_blobs((6000, 100), width=2)
    frame[["x0", "x1"]] = rng.normal(size=(len(frame), 2)) * np.where(frame.label.to_numpy()[:, None], 1, [20, 1])
    force_execution_strategy("streaming")
    monkeypatch.setattr("imbal_spark.neighbors.point_sample.SAMPLE_BYTES", 40_000)
    sampler, df = (
        im.SMOTE(k_neighbors=1, sampling_strategy={1: 200}, id_col="id", provenance=True),
        spark.createDataFrame(frame),
    )
    neighbor_ids = dict(sampler.fit_resample(df).where("is_synthetic").select("base_id", "neighbor_id").collect())
    minority = frame[frame.label == 1]
    scaled = minority[["x0", "x1"]] / frame[["x0", "x1"]].std()
    expected_ids = minority.id.to_numpy()[NearestNeighbors(n_neighbors=1).fit(scaled).kneighbors()[1][:, 0]]
    assert np.mean(minority.id.map(neighbor_ids) == expected_ids) >= 0.95
    sampler.release()


@pytest.mark.classic
def test_a_skewed_table_is_cached_evenly_until_its_result_is_dropped(spark, df, monkeypatch, force_execution_strategy):
    expected_ids = collect_ids(im.TomekLinks().fit_resample(df))
    force_execution_strategy("streaming")
    monkeypatch.setattr(table, "MIN_REBALANCED_CELLS", 1000)
    initial_count = count_cached_frames(spark)
    result = im.TomekLinks().fit_resample(df)
    assert collect_ids(result) == expected_ids
    assert (df.rdd.getNumPartitions(), result.selectExpr("spark_partition_id()").distinct().count()) == (1, 4)
    assert count_cached_frames(spark) <= initial_count + 1  # the points are released already
    del result
    gc.collect()
    deadline = time.monotonic() + 30
    while count_cached_frames(spark) > initial_count and time.monotonic() < deadline:
        time.sleep(0.1)
    assert count_cached_frames(spark) <= initial_count


@pytest.mark.parametrize("deviations", [6, 0], ids=["filter", "missed limit"])
def test_undersampling_by_a_filter_keeps_the_rows_of_the_ranking(df, monkeypatch, deviations):
    sampler = im.RandomUnderSampler(sampling_strategy=0.4)
    expected_ids = collect_ids(sampler.fit_resample(df))
    monkeypatch.setattr(ranking, "MAX_WINDOW_ROWS", 100)
    monkeypatch.setattr(ranking, "_LIMIT_DEVIATIONS", deviations)
    assert collect_ids(sampler.fit_resample(df)) == expected_ids
    assert sorted(expected_ids + collect_ids(sampler.removed_rows_)) == FRAME.id.tolist()


@pytest.mark.slow
def test_the_job_writes_dictionaries_only_for_repeating_values_and_draws_its_samples(spark, tmp_path, caplog):
    frame = make_blobs((2400, 100)).rename(columns={"x0": "X0"})
    frame.assign(level=frame.id % 3 * 0.5, shop=frame.id.mod(4).map("s{}".format)).to_parquet(tmp_path / "in.parquet")
    args = ["--input", str(tmp_path / "in.parquet"), "--output", str(tmp_path / "out")]
    assert not cli.main(
        ["rebalance", *args, "--steps", "tomek,random_over,smote", "--set", "random_over.sampling_strategy=0.9"]
    )
    row_group = pq.read_metadata(next((tmp_path / "out").glob("*.parquet"))).row_group(0)
    has_dictionary = {c["path_in_schema"]: c["has_dictionary_page"] for c in row_group.to_dict()["columns"]}
    assert (has_dictionary["X0"], has_dictionary["level"], has_dictionary["shop"]) == (False, True, True)
    html = next((tmp_path / "out/_reports").rglob("*.html")).read_text()
    assert html.count("<img") == 3, caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("weight_col", [None, "w"])
def test_an_oversampler_ranks_the_classes_as_a_cleaning_step_left_them(spark, force_execution_strategy, weight_col):
    df = spark.createDataFrame(make_blobs((330, 300), gap=0.5))
    steps = [im.EditedNearestNeighbours(weight_col=weight_col), im.SMOTE()]
    steps[1].fit_resample(steps[0].fit_resample(df))
    assert steps[0].report_.after[0] < 300
    force_execution_strategy("streaming")
    (chain := im.SamplerChain(steps)).fit_resample(df)
    assert chain.report_.after == steps[1].report_.after
    chain.release()
