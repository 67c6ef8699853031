"""A synthetic row has values, and combinations of values, that could occur in a real row."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import OneHotEncoder, StringIndexer, VectorAssembler

from imbal_spark import SMOTE
from imbal_spark.sampling.fidelity import COMBINATION, compare_columns

pytestmark = pytest.mark.contract


@pytest.fixture(scope="module")
def resampled(spark):
    """The report, the real minority rows and the synthetic rows."""
    df = spark.range(1200, numPartitions=1).selectExpr(
        "sin(id) as x",
        "pmod(hash(id), 100) < 13 as flag",
        "concat('m', pmod(hash(id, 1), 12)) as merchant",
        "concat('t', pmod(hash(id, 1), 12) % 4) as trade",
        *(f"double(pmod(hash(id, 2), 3) = {level}) as dummy{level}" for level in range(3)),
        "37 * pmod(hash(id, 3), 25) as code",
        "double(pmod(hash(id, 4), 9)) as count",
        "array(pmod(hash(id, 5), 5000), pmod(hash(id, 6), 5000)) as tokens",
        "timestamp_seconds(1700000000 + 977 * id) as ts",
        "date(timestamp_seconds(1700000000 + 977 * id)) as day",
        "concat('note number ', id) as memo",
        "named_struct('os', string(id % 3), 'age', cos(id)) as device",
        "int(id % 6 = 0) as label",
    )
    result = (sampler := SMOTE()).fit_resample(df)
    assert result.drop("is_synthetic").schema == df.schema
    rows = pd.DataFrame([row.asDict() for row in result.where("label = 1").collect()])
    rows["tokens"] = rows.tokens.map(tuple)
    return sampler.report_, rows[~rows.is_synthetic], rows[rows.is_synthetic]


@pytest.mark.smoke
def test_discrete_values_occur_in_real_combinations_and_at_their_real_rates(resampled):
    _, real, synthetic = resampled
    names = ["flag", "merchant", "trade", "dummy0", "dummy1", "dummy2", "code", "tokens", "ts", "day", "memo"]
    assert set(synthetic[names].itertuples(index=False)) == set(real[names].itertuples(index=False))
    assert synthetic.flag.mean() == pytest.approx(real.flag.mean())


def test_counts_stay_whole_and_continuous_values_are_new(resampled):
    _, real, synthetic = resampled
    assert (synthetic["count"] % 1 == 0).all()
    assert not set(synthetic.x) & set(real.x)
    assert not {device.age for device in synthetic.device} & {device.age for device in real.device}


@pytest.mark.smoke
def test_the_report_measures_the_fidelity_of_each_column(resampled):
    report, _, _ = resampled
    fidelity = report.fidelity.set_index("column")
    assert {"x", "flag", "code", "tokens[1]", "memo", "hour(ts)", "device.age", COMBINATION} <= set(fidelity.index)
    assert (fidelity.valid_fraction == 1).all()
    assert fidelity.distribution_difference["flag"] == pytest.approx(0)


def test_fidelity_detects_invalid_values_impossible_pairs_and_shifted_rates():
    real = pd.DataFrame({"a": [0, 1] * 50, "b": [0, 1] * 50, "count": np.arange(100.0)})
    synthetic = pd.DataFrame({"a": [0, 0, 0, 0.5], "b": [0, 0, 1, 0], "count": [1, 2, 3.5, 4]})
    table = compare_columns(real, synthetic, set(), True).set_index("column")
    assert table.valid_fraction.to_dict() == {"a": 0.75, "b": 1, "count": 0.75, COMBINATION: 0.5}
    assert table.distribution_difference[["b", "count"]].tolist() == pytest.approx([0.25, 0.95])


@pytest.mark.classic
def test_indices_and_one_hot_slots_stay_valid(spark):
    df = spark.range(300).selectExpr("sin(id) as x", "string(pmod(hash(id), 7)) as city", "int(id % 6 = 0) as label")
    df = StringIndexer(inputCol="city", outputCol="index").fit(df).transform(df)
    df = OneHotEncoder(inputCol="index", outputCol="hot", dropLast=False).fit(df).transform(df)
    df = VectorAssembler(inputCols=["x", "index", "hot"], outputCol="features").transform(df).drop("x", "hot", "city")
    rows = SMOTE().fit_resample(df).where("is_synthetic").collect()
    vectors, indices = np.array([row.features.toArray() for row in rows]), [int(row["index"]) for row in rows]
    np.testing.assert_array_equal(vectors[:, 1:], np.column_stack([indices, np.eye(7)[indices]]))
    assert len(set(vectors[:, 0])) == len(rows) == 200
