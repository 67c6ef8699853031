"""Pins the Spark job count and the source scan count of the main operations, which determine their run time."""

import uuid

import pytest
from helpers import make_blobs

import imbal_spark as im
from imbal_spark.app import cli
from imbal_spark.classifiers import logistic
from imbal_spark.data import ranking

pytestmark = pytest.mark.classic
ROW_COUNT = 10_000


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    make_blobs((ROW_COUNT - 100, 100), width=32).to_parquet(path := tmp_path_factory.mktemp("costs") / "t.parquet")
    return str(path)


@pytest.fixture(scope="module")
def source(spark, source_path):
    return spark.read.parquet(source_path)


def count_jobs_and_scans(spark, operation):
    """Call `operation`, and execute its result if that is a DataFrame."""
    context, job_group = spark.sparkContext, uuid.uuid4().hex
    context.setLocalProperty("spark.jobGroup.id", job_group)
    if hasattr(result := operation(), "sparkSession"):
        result.write.format("noop").mode("overwrite").save()
    context.setLocalProperty("spark.jobGroup.id", None)
    context._jsc.sc().listenerBus().waitUntilEmpty()
    tracker, store = context.statusTracker(), context._jsc.sc().statusStore()
    jobs = tracker.getJobIdsForGroup(job_group)
    stages = {stage for job in jobs for stage in tracker.getJobInfo(job).stageIds}
    return len(jobs), round(sum(store.lastStageAttempt(stage).inputRecords() for stage in stages) / ROW_COUNT)


@pytest.mark.parametrize(
    ("operation", "execution_strategy", "job_count", "scan_count"),
    [
        (im.TomekLinks().fit_resample, "driver", 5, 3),
        (im.TomekLinks().fit_resample, "streaming", 9, 3),
        (im.SMOTE().fit_resample, "streaming", 7, 4),
        (im.SamplerChain([im.TomekLinks(), im.SMOTE()]).fit_resample, "streaming", 15, 5),
        (im.SMOTE().fit_resample, "driver", 7, 6),
        (im.RandomUnderSampler().fit_resample, "driver", 3, 3),
        (im.RandomOverSampler().fit_resample, "driver", 4, 4),
        (im.EditedNearestNeighbours().fit_resample, "driver", 5, 3),
        (im.nearest_neighbors, "driver", 4, 2),
        (im.BalancedBaggingClassifier(estimator="linear", n_estimators=2).fit, "driver", 5, 2),
        (im.FocalLogisticRegression().fit, "driver", 5, 4),
    ],
    ids=[
        "tomek",
        "tomek streaming",
        "sampled smote",
        "chain",
        "smote",
        "under",
        "over",
        "enn",
        "neighbors",
        "bagging",
        "logistic",
    ],
)
def test_job_and_scan_counts_are_unchanged(
    spark, source, monkeypatch, operation, execution_strategy, job_count, scan_count
):
    monkeypatch.setattr(logistic, "_SAMPLE_ROWS", 6000)
    if execution_strategy == "streaming":
        monkeypatch.setattr("imbal_spark.runtime.packed_rows.DRIVER_BYTES", 2**20)
    assert count_jobs_and_scans(spark, lambda: operation(source)) == (job_count, scan_count)


def test_a_large_class_is_undersampled_by_a_filter(spark, source, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_WINDOW_ROWS", 1000)
    assert count_jobs_and_scans(spark, lambda: im.RandomUnderSampler().fit_resample(source)) == (5, 3)


@pytest.mark.slow
def test_the_rebalance_job_reads_only_the_synthetic_rows_for_its_report(spark, source_path, monkeypatch, tmp_path):
    monkeypatch.setattr("imbal_spark.runtime.packed_rows.DRIVER_BYTES", 2**20)
    monkeypatch.setattr("imbal_spark.io.targets.file_sizing._CELLS_PER_FILE", 50_000)
    args = ["rebalance", "--input", source_path, "--steps", "tomek,smote", "--output", str(tmp_path / "out")]
    # The source is read five times. The output has twice its rows: all are counted, and half are synthetic.
    assert count_jobs_and_scans(spark, lambda: cli.main(args))[1] == 5 + 2 + 1
