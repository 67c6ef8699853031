"""The mean calibrated score equals the positive fraction before resampling and class weighting."""

import numpy as np
import pytest
from helpers import make_blobs
from pyspark.ml import Pipeline

from imbal_spark import (
    BoostedClassifier,
    CalibratedClassifier,
    ClassWeighter,
    FocalLogisticRegression,
    RandomOverSampler,
    RandomUnderSampler,
    ResampledClassifier,
)

pytestmark = [pytest.mark.classic, pytest.mark.slow]


def compute_mean_score(model, df):
    return model.transform(df).groupBy().avg("score").first()[0]


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(make_blobs((1800, 200), gap=1.5))


@pytest.fixture(scope="module")
def resampled_df(df):
    return RandomOverSampler().fit_resample(RandomUnderSampler(sampling_strategy=0.5).fit_resample(df))


def test_resampling_inside_or_before_the_fit_keeps_the_prior(spark):
    df, test_frame = spark.createDataFrame(make_blobs((3800, 200))), make_blobs((3800, 200), seed=1)
    resampled_model = ResampledClassifier(RandomUnderSampler(), FocalLogisticRegression()).fit(df)
    calibrated_model = CalibratedClassifier(BoostedClassifier()).fit(RandomOverSampler().fit_resample(df))
    assert resampled_model.predict_proba(test_frame)[:, 1].mean() == pytest.approx(0.05, rel=0.2)
    assert compute_mean_score(calibrated_model, spark.createDataFrame(test_frame)) == pytest.approx(0.05, rel=0.2)


def test_class_weights_keep_the_prior(df):
    model = Pipeline(stages=[ClassWeighter(), FocalLogisticRegression(weight_col="class_weight")]).fit(df)
    assert compute_mean_score(model, df) == pytest.approx(0.1, rel=0.15)


def test_undersampling_keeps_the_prior(df):
    model = FocalLogisticRegression().fit(RandomUnderSampler().fit_resample(df))
    assert compute_mean_score(model, df) == pytest.approx(0.1, rel=0.15)


def test_casting_the_label_after_resampling_keeps_the_prior(df, resampled_df):
    model = FocalLogisticRegression().fit(resampled_df.withColumn("label", resampled_df.label * 1.0))
    assert compute_mean_score(model, df) == pytest.approx(0.1, rel=0.15)


def test_user_weights_that_compensate_for_undersampling_keep_the_prior(df, resampled_df):
    model = FocalLogisticRegression(weight_col="w").fit(resampled_df.selectExpr("*", "4.5 - 3.5 * label as w"))
    assert compute_mean_score(model, df) == pytest.approx(0.1, rel=0.15)


def test_the_weights_of_one_undersampler_do_not_compensate_for_a_second_one(df):
    sampled_once = RandomUnderSampler(sampling_strategy={0: 900}, weight_col="sample_weight").fit_resample(df)
    sampled_twice = RandomUnderSampler(sampling_strategy={0: 450}).fit_resample(sampled_once)
    assert compute_mean_score(FocalLogisticRegression().fit(sampled_twice), df) == pytest.approx(0.1, rel=0.15)


def test_unrelated_user_weights_do_not_compensate_for_undersampling(df):
    undersampled = RandomUnderSampler().fit_resample(df.selectExpr("*", "5 - 4 * label as amount"))
    scored = FocalLogisticRegression(weight_col="amount").fit(undersampled).transform(df).toPandas()
    assert np.average(scored.score, weights=5 - 4 * scored.label) == pytest.approx(200 / 9200, rel=0.25)
