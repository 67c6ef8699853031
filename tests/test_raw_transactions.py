"""Bagging on the raw table of examples/transactions.py, trained on its early days and tested on the later ones."""

import runpy
from datetime import date
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from imbal_spark import BalancedBaggingClassifier, evaluate

pytestmark = pytest.mark.slow
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/transactions.py"))
simulate_transactions, prepare_features = EXAMPLE["simulate_transactions"], EXAMPLE["prepare_features"]
IS_TEST_ROW = pc.field("event_date") >= date(2024, 4, 30)  # the last 40 of the 100 days


def anonymize_columns(transactions):
    """Drop the leak, and rename every column but the label, so that only types and values determine the roles."""
    table = transactions.drop(["is_disputed"])
    return table.rename_columns([n if n == "is_fraud" else f"c{index}" for index, n in enumerate(table.column_names)])


@pytest.fixture
def fit_and_evaluate(spark, tmp_path):
    """Return a function that returns the model's holdout metrics and its metrics on the later days."""

    def fit_and_evaluate(transactions, select_features):
        def create_frame(name, condition):
            path = str(tmp_path / f"{select_features.__name__}_{name}.parquet")
            pq.write_table(select_features(transactions.filter(condition)), path)
            return spark.read.parquet(path)

        train, test = create_frame("train", ~IS_TEST_ROW), create_frame("test", IS_TEST_ROW)
        model = BalancedBaggingClassifier(label_col="is_fraud", n_estimators=4).fit(train)
        return model.metrics_, evaluate(model.transform(test), label_col="is_fraud")

    return fit_and_evaluate


def test_raw_columns_reach_90_percent_of_the_average_precision_of_prepared_features(fit_and_evaluate):
    transactions = simulate_transactions(30_000, fraud_rate=0.05, seed=1)  # about 600 positives in the test rows
    _, raw = fit_and_evaluate(transactions, anonymize_columns)
    _, prepared = fit_and_evaluate(transactions, prepare_features)
    print(f"average precision: raw={raw.average_precision:.4f}, prepared={prepared.average_precision:.4f}")
    assert prepared.average_precision > 0.4  # random scores get 0.05
    assert raw.average_precision >= 0.9 * prepared.average_precision


def test_the_holdout_average_precision_holds_on_later_days_when_fraud_occurs_in_bursts(fit_and_evaluate):
    transactions = simulate_transactions(50_000, fraud_rate=0.1, burst_size=4, seed=2)  # about 500 later bursts
    holdout, later = fit_and_evaluate(transactions, anonymize_columns)
    print(f"average precision: holdout={holdout.average_precision:.4f}, later={later.average_precision:.4f}")
    assert later.average_precision > 0.4  # random scores get 0.1
    assert holdout.average_precision == pytest.approx(later.average_precision, abs=0.1)
