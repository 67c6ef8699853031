import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import VectorAssembler

from imbal_spark import SMOTE, compare


@pytest.mark.slow
def test_on_random_labels_no_strategy_is_recommended_and_resampling_does_not_leak(spark):
    df = spark.createDataFrame(make_blobs((950, 50), gap=0))
    comparison = compare(df, strategies=["random_over", "bagging"], learners=["boosted"], n_splits=2)
    assert comparison.verdict.startswith("Do nothing")
    assert comparison.recommended.strategy == "none"
    assert comparison.table.roc_auc.to_numpy() == pytest.approx(0.5, abs=0.12)


@pytest.mark.slow
def test_a_users_learner_is_compared_on_time_based_folds(spark):
    frame = make_blobs((900, 100), gap=2)
    frame = frame.assign(when=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.id, "h"))
    df = VectorAssembler(inputCols=["x0", "x1"], outputCol="features").transform(spark.createDataFrame(frame))
    learners = {"custom": LogisticRegression(maxIter=4)}
    strategies = ["class_weight", "focal", SMOTE(sampling_strategy=0.5)]
    comparison = compare(df, learners=learners, strategies=strategies, time_col="when", n_splits=2)
    assert sorted(comparison.table.index) == ["custom + class_weight", "custom + none", "custom + smote"]
    assert (comparison.table.roc_auc > 0.9).all()
    assert comparison.estimator.fit(df).transform(df).count() == 1000


def test_a_table_with_synthetic_rows_is_rejected(spark):
    with expect_error("synthetic"):
        compare(SMOTE().fit_resample(spark.createDataFrame(make_blobs((90, 10)))))


@pytest.mark.slow
def test_the_recommended_model_for_a_metric_and_row_costs_has_the_methods_of_every_classifier(spark):
    frame = make_blobs((900, 100), gap=1.5).assign(amount=50.0)
    df, params = spark.createDataFrame(frame), {"costs": (5, "amount"), "metric": "recall", "n_splits": 2}
    comparison = compare(df, strategies=["threshold"], learners=["boosted"], **params)
    assert comparison.recommended.name == comparison.table.index[0] == "boosted + threshold"
    model = comparison.estimator.fit(df)
    scored = model.transform(df).sort("id").select("score", "prediction").toPandas()
    assert model.predict_proba(frame)[:, 1] == pytest.approx(scored.score.to_numpy())
    assert model.predict(frame).tolist() == scored.prediction.tolist()
    assert set(list(model.feature_importances_)[:2]) == {"x0", "x1"}
