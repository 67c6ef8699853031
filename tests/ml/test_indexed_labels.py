"""Evaluation and calibration of models that were fitted on a StringIndexer's output for the label."""

import numpy as np
import pytest
from helpers import expect_error, make_blobs
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import IndexToString, StringIndexer, VectorAssembler
from pyspark.sql import functions as F
from sklearn.metrics import matthews_corrcoef, roc_auc_score

from imbal_spark import CalibratedClassifier, FocalLogisticRegression, evaluate

pytestmark = [pytest.mark.classic, pytest.mark.slow]


def create_assembler():
    return VectorAssembler(inputCols=["x0", "x1", "x2"], outputCol="features")


def test_evaluation_and_calibration_use_the_indexers_class_order(spark):
    """The indexer puts "ok" first, and sorting puts "fraud" first. `status` has the same levels, but is no label."""
    frame = make_blobs((450, 50), gap=2).replace({"label": {0: "ok", 1: "fraud"}})
    df = spark.createDataFrame(frame.assign(status=np.where(frame.id % 3, "fraud", "ok")))
    indexer = StringIndexer(inputCols=["status", "label"], outputCols=["status_index", "y"])
    decoder = IndexToString(inputCol="prediction", outputCol="predicted_label", labels=["ok", "fraud"])
    pipeline = Pipeline(stages=[create_assembler(), indexer, LogisticRegression(labelCol="y"), decoder])
    scored = pipeline.fit(df).transform(df)
    rows = scored.toPandas()
    expected = roc_auc_score(rows.y, [p[1] for p in rows.probability]), matthews_corrcoef(rows.y, rows.prediction)
    for metrics in (evaluate(scored), evaluate(scored, prediction_col="predicted_label")):
        assert (metrics.roc_auc, metrics.mcc) == pytest.approx(expected)
    with expect_error("their order is unknown", "StringIndexer"):
        evaluate(scored.drop("y"))
    assert CalibratedClassifier(pipeline, label_col="label").fit(df).metrics_.roc_auc > 0.9


@pytest.mark.parametrize("condition", ["true", "label < 6"], ids=["all classes", "a missing class"])
def test_an_indexer_may_have_more_levels_than_the_rows_have_classes(spark, condition):
    df = spark.createDataFrame(make_blobs((60, 120, 240), gap=2)).withColumn("label", F.expr("label + 4"))
    indexer = StringIndexer(inputCol="label", outputCol="y", handleInvalid="keep")
    model = Pipeline(stages=[create_assembler(), indexer, LogisticRegression(labelCol="y")]).fit(df)
    scored = model.transform(df).where(condition)
    frame, metrics = scored.toPandas(), evaluate(scored)
    areas = [roc_auc_score(frame.y == k, [p[int(k)] for p in frame.probability]) for k in set(frame.y)]
    expected = np.mean(areas), matthews_corrcoef(frame.y, frame.prediction)
    assert (metrics.roc_auc, metrics.mcc) == pytest.approx(expected)


@pytest.mark.parametrize("labels", [{0: 1, 1: 0}, {0: "ok", 1: "fraud"}], ids=["swapped numbers", "strings"])
def test_a_label_is_distinguished_from_its_index(spark, labels):
    frame = make_blobs((450, 50), gap=2)
    df = create_assembler().transform(spark.createDataFrame(frame.assign(label=frame.label.map(labels))))
    indexer, classifier = StringIndexer(inputCol="label", outputCol="y"), LogisticRegression(labelCol="y", maxIter=5)
    indexed_df = indexer.fit(df).transform(df)
    models = {name: FocalLogisticRegression(label_col=name).fit(indexed_df.drop("features")) for name in ("label", "y")}
    assert [set(model.feature_importances_) for model in models.values()] == [{"x0", "x1", "x2"}] * 2
    pipeline_model = Pipeline(stages=[indexer, classifier]).fit(df)
    for estimator, rows in (
        (CalibratedClassifier(classifier), indexed_df),
        (CalibratedClassifier(models["y"]), indexed_df),
        (CalibratedClassifier(models["y"], label_col="label"), indexed_df),
        (CalibratedClassifier(pipeline_model, label_col="label"), df),
    ):
        assert roc_auc_score(frame.label, estimator.fit(rows).transform(rows).sort("id").toPandas().score) > 0.9
    assert min(evaluate(model.transform(indexed_df)).mcc for model in models.values()) > 0.5
    with expect_error('Pass label_col="label"'):
        evaluate(models["label"].transform(indexed_df), label_col="y")
    with expect_error("the same label column"):
        CalibratedClassifier(models["label"], label_col="y").fit(indexed_df)
    if labels[0] == "ok":
        assert evaluate(pipeline_model.transform(df)).mcc > 0.5
    else:
        with expect_error('Pass label_col="y"'):
            evaluate(pipeline_model.transform(df))


def test_an_index_column_that_equals_the_label_is_accepted_as_label_col(spark):
    df = spark.createDataFrame(make_blobs((180, 20), gap=2))
    stages = [StringIndexer(inputCol="label", outputCol="y"), FocalLogisticRegression()]
    scored = Pipeline(stages=stages).fit(df).transform(df)
    assert evaluate(scored, label_col="y").mcc == evaluate(scored).mcc > 0.5
