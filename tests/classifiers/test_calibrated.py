import pytest
from helpers import make_blobs
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import StringIndexer, VectorAssembler

from imbal_spark import CalibratedClassifier, FocalLogisticRegression, evaluate

pytestmark = [pytest.mark.classic, pytest.mark.slow]


def test_each_class_is_matched_with_its_index_in_the_inner_models_output(spark):
    frame = make_blobs((900, 100), gap=2)
    df = spark.createDataFrame(frame.assign(label=frame.label + 1, name=frame.label.map({0: "ok", 1: "bad"})))
    df = VectorAssembler(inputCols=["x0", "x1", "x2"], outputCol="features").transform(df)
    indexer = StringIndexer(inputCol="name", outputCol="i")
    pipeline = Pipeline(stages=[indexer, LogisticRegression(labelCol="i", maxIter=3)])
    for label_col, classifier in (("label", LogisticRegression(maxIter=3).fit(df)), ("name", pipeline)):
        assert CalibratedClassifier(classifier, label_col=label_col).fit(df).metrics_.roc_auc > 0.9


def test_a_fitted_model_is_calibrated_on_rows_that_lack_a_class(spark):
    df = spark.createDataFrame(make_blobs((300, 300, 100), gap=4))
    two_class_df = df.where("label > 0")
    model = CalibratedClassifier(FocalLogisticRegression().fit(df)).fit(two_class_df)
    assert evaluate(model.transform(two_class_df)).mcc > 0.9
