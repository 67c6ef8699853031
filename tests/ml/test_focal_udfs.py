import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from imbal_spark import focal_gradient, focal_hessian, focal_loss, focal_weight

pytestmark = pytest.mark.contract


@pytest.mark.smoke
def test_probabilities_margins_arrays_and_vectors_give_the_same_terms(spark):
    rows = [
        (0.8, np.log(4).item(), [0.2, 0.8], Vectors.dense(0.2, 0.8) if y else Vectors.sparse(2, {0: 0.2, 1: 0.8}), y)
        for y in (1, 0, None)
    ]
    df = spark.createDataFrame(rows, ["p", "margin", "array", "vector", "y"])
    losses = [focal_loss(name, "y", alpha=0.25, from_margins=name == "margin") for name in df.columns[:4]]
    derivatives = [focal_gradient("margin", "y", gamma=0), focal_hessian("margin", "y", gamma=0)]
    positive_row, negative_row, null_row = df.select(*losses, focal_weight("p", "y"), *derivatives).collect()
    assert positive_row == pytest.approx([-0.25 * 0.04 * np.log(0.8)] * 4 + [0.04, -0.2, 0.16])
    assert negative_row == pytest.approx([-0.75 * 0.64 * np.log(0.2)] * 4 + [0.64, 0.8, 0.16])
    assert set(null_row) == {None}


def test_each_of_several_string_classes_has_its_own_alpha_and_gamma(spark):
    df = spark.createDataFrame([([0.5, 0.3, 0.2], "b"), ([0.5, 0.3, 0.2], "c")], "p array<double>, label string")
    params = {"alpha": {"c": 5}, "gamma": {"b": 1}, "classes": list("abc")}
    rows = df.select(focal_loss("p", "label", **params), focal_gradient("p", "label", **params)).collect()
    assert [row[0] for row in rows] == pytest.approx([-0.7 * np.log(0.3), -5 * 0.64 * np.log(0.2)])
    assert [(len(row[1]), round(sum(row[1]), 9)) for row in rows] == [(3, 0)] * 2


def test_a_null_vector_gives_a_null_loss(spark):
    rows = [(Vectors.dense(0.1, 0.9), 1), (None, 0), (Vectors.sparse(2, {0: 1.0}), 0)]
    losses = spark.createDataFrame(rows, ["p", "label"]).coalesce(1).select(focal_loss("p", "label", gamma=0))
    assert [row[0] for row in losses.collect()] == pytest.approx([-np.log(0.9), None, 0], abs=1e-9)
