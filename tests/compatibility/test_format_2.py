"""Stored format-2 models give the scores that they gave when they were saved.

`python test_format_2.py` wrote the directory `format_2`, and adds only missing models. Never rewrite one.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import SparkSession

from imbal_spark import BalancedBaggingClassifier, FocalLogisticRegression, load_model

DIRECTORY = Path(__file__).parent / "format_2"


def create_table(spark):
    """Return a table with every kind of derived feature. Its rare words are hashed."""
    word = "translate(string(id % 150), '0123456789', 'abcdefghij')"
    return spark.range(300, numPartitions=1).selectExpr(
        "id",
        "timestamp_seconds(1710000000 + 40007 * id) as ts",
        "date_add('2020-01-01', int(id * id % 900)) as opened",
        "named_struct('os', string(id % 3), 'age', if(id = 1, 99999, id % 31)) as device",
        f"concat(if(id % 10 < 2, 'Gift card ', 'rent '), {word}) as memo",
        "int(id % 5 = 0 and id % 4 > 0) as label",
    )


def create_multiclass_table(spark):
    label = "int(id % 7 = 0) + int(id % 21 = 0)"
    return spark.range(900, numPartitions=1).selectExpr(
        "id", f"id * id % 101 / 50D + {label} as x", f"{label} as label"
    )


def collect_scores(model, df):
    return [row.score for row in model.transform(df.where("id < 20")).sort("id").collect()]


def test_a_stored_model_gives_the_stored_scores(spark):
    model, expected = load_model(str(DIRECTORY / "model")), json.loads((DIRECTORY / "scores.json").read_text())
    assert model.column_roles_["memo"].features == ["3 tokens", "32 hash buckets"]
    assert collect_scores(model, create_table(spark)) == pytest.approx(expected, abs=1e-12)


def collect_network_outputs(model, spark):
    rows = model.transform(create_multiclass_table(spark).where("id < 30")).sort("id").collect()
    return [[*row.probability, row.prediction] for row in rows]


def test_a_stored_network_gives_the_stored_probabilities_and_predictions(spark):
    model, expected = load_model(str(DIRECTORY / "network")), json.loads((DIRECTORY / "network.json").read_text())
    np.testing.assert_allclose(collect_network_outputs(model, spark), expected, rtol=0, atol=1e-12)


def write_linear_fixture(spark):
    (model := FocalLogisticRegression(calibrate=False, C=0.05).fit(create_table(spark))).save(str(DIRECTORY / "model"))
    (DIRECTORY / "scores.json").write_text(json.dumps(collect_scores(model, create_table(spark))) + "\n")


def write_network_fixture(spark):
    model = BalancedBaggingClassifier(estimator="neural_network", n_estimators=2).fit(create_multiclass_table(spark))
    model.save(str(DIRECTORY / "network"))
    (DIRECTORY / "network.json").write_text(json.dumps(collect_network_outputs(model, spark)) + "\n")


if __name__ == "__main__":
    builder = SparkSession.builder.master("local[1]").config("spark.driver.bindAddress", "127.0.0.1")
    for name, write_fixture in (("model", write_linear_fixture), ("network", write_network_fixture)):
        if not (DIRECTORY / name).exists():
            write_fixture(builder.config("spark.ui.enabled", "false").getOrCreate())
    for checksum_file in list(DIRECTORY.rglob("*.crc")):
        checksum_file.unlink()
