"""Public tables that cannot be distributed with the project. IMBAL_SPARK_DATA names their directory."""

import os
from pathlib import Path

import pandas as pd
import pytest
from helpers import collect_ids, find_tomek_links

from imbal_spark import SMOTE, BalancedBaggingClassifier, TomekLinks, evaluate, run_job, split_by_time

pytestmark = pytest.mark.real_data
DATA_DIRECTORY = Path(os.environ.get("IMBAL_SPARK_DATA", "data"))
parametrize_tables = pytest.mark.parametrize(
    "path", sorted(DATA_DIRECTORY.glob("*.parquet")), ids=lambda path: path.stem
)


@parametrize_tables
def test_tomek_then_smote_balances_the_classes_with_default_params(spark, path):
    smote = SMOTE()
    result = smote.fit_resample(TomekLinks().fit_resample(spark.read.parquet(str(path))))
    counts = dict(result.groupBy("label").count().collect())
    assert counts == smote.report_.after
    assert len(set(counts.values())) == 1


@parametrize_tables
def test_exact_tomek_links_equal_brute_force(spark, path, tmp_path, monkeypatch):
    frame = pd.read_parquet(path)
    frame = frame.sample(min(len(frame), 4000), random_state=0).reset_index(drop=True)
    frame.assign(id=frame.index).to_parquet(tmp_path / "t")
    monkeypatch.setattr("imbal_spark.neighbors.tuning.ROW_READ_COST", 1)  # a sample then uses the bucket index
    # The oracle scales by the plain standard deviation. neighbors/test_distance.py covers the scale with outliers.
    monkeypatch.setattr("imbal_spark.neighbors.distance._MAX_INFLATION", 1e100)
    sampler = TomekLinks(sampling_strategy="all", recall=1.0)
    retained_ids = collect_ids(sampler.fit_resample(spark.read.parquet(str(tmp_path / "t"))))
    roles = sampler.report_.roles
    is_linked = pd.Series(find_tomek_links(frame, roles.numeric, roles.categorical))
    is_class_fully_linked = is_linked.groupby(frame.label).transform("all")
    assert set(retained_ids) - set(frame.index[is_class_fully_linked]) == set(frame.index[~is_linked])


@pytest.mark.parametrize(
    ("name", "label", "row_count", "numeric_count"),
    [
        ("bank-additional.csv", "y", 4119, 10),
        ("Telco-Customer-Churn.csv", "Churn", 7043, 4),
        ("cs-training-first10000.csv", "SeriousDlqin2yrs", 10_000, 10),
        ("mammography.csv", "last", 11_183, 6),
    ],
)
def test_raw_files_need_only_the_label(spark, tmp_path, name, label, row_count, numeric_count):
    config = {"input": {"path": str(DATA_DIRECTORY / "raw" / name)}, "output": {"path": str(tmp_path / "out")}}
    report = run_job("rebalance", {**config, "columns": {"label": label}, "steps": ["tomek", "smote"]}, spark).to_dict()
    assert sum(report["counts_before"].values()) == row_count
    assert len(report["steps"][0]["roles"]["numeric"]) == numeric_count


def test_one_timestamp_reaches_90_percent_of_the_average_precision_of_prepared_time_columns(spark):
    # The arrival time is dropped, because it would give the time of day to a model that ignores the timestamp.
    flights = spark.read.parquet(str(DATA_DIRECTORY / "nyc_flights.parquet")).drop("sched_arr_minute")
    departure = "make_timestamp(2013, month, day, sched_dep_minute div 60, sched_dep_minute % 60, 0) as departure"
    train, test = split_by_time(flights.selectExpr("*", departure), time_col="departure")

    def compute_average_precision(*dropped_cols):
        model = BalancedBaggingClassifier().fit(train.drop(*dropped_cols))
        return evaluate(model.transform(test.drop(*dropped_cols))).average_precision

    raw = compute_average_precision("month", "day", "weekday", "sched_dep_minute")
    prepared = compute_average_precision("departure")
    print(f"average precision: {raw=:.4f}, {prepared=:.4f}")
    assert raw >= 0.9 * prepared
