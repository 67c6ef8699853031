"""A model that is trained on a sampler's output has a mean score near the real prior, or its fit is refused."""

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from pyspark.sql import functions as F

import imbal_spark as im

PRIOR, TOLERANCE = 0.2, 0.15
TRAINING_ROWS, UNTOUCHED_ROWS = make_blobs((2400, 600)), make_blobs((8000, 2000), seed=1)
FEATURES = ["x0", "x1", "x2"]
CLASSIFIERS = {
    "linear": im.FocalLogisticRegression(),
    "bagging": im.BalancedBaggingClassifier(n_estimators=4),
    "boosted": im.BoostedClassifier(),
    "calibrated": im.CalibratedClassifier(im.BoostedClassifier(calibrate=False)),
}


@pytest.fixture(scope="module")
def df(spark, tmp_path_factory):
    TRAINING_ROWS.to_parquet(path := tmp_path_factory.mktemp("calibration") / "rows.parquet")
    return spark.read.parquet(str(path))


def copy_through_csv(df, directory):
    df.write.csv(path := str(directory / "csv"), header=True)
    return df.sparkSession.read.csv(path, header=True, inferSchema=True)


def assert_scores_match_prior(spark, model, rows=UNTOUCHED_ROWS):
    if hasattr(model, "predict_proba"):
        mean_score = model.predict_proba(rows)[:, model.classes_.index(model.pos_label_)].mean()
    else:
        mean_score = model.transform(spark.createDataFrame(rows)).agg(F.avg("score")).first()[0]
    assert mean_score == pytest.approx(PRIOR, rel=TOLERANCE)


@pytest.mark.parametrize(
    ("sampler", "classifier"),
    [
        pytest.param(im.EditedNearestNeighbours(), "linear", marks=[pytest.mark.contract, pytest.mark.smoke]),
        (im.RandomUnderSampler(), "boosted"),
        pytest.param(im.SMOTEENN(), "bagging", marks=pytest.mark.slow),
        pytest.param(im.SMOTE(), "boosted", marks=pytest.mark.slow),
        pytest.param(im.SamplerChain([im.RandomUnderSampler(), im.TomekLinks()]), "calibrated", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_scores_match_the_prior_after_a_select_and_csv(spark, df, tmp_path, sampler, classifier):
    result = sampler.fit_resample(df)
    stored = copy_through_csv(result.select(*reversed(result.columns)), tmp_path)
    assert_scores_match_prior(spark, CLASSIFIERS[classifier].fit(stored))


@pytest.mark.slow
def test_a_fit_warns_if_few_rows_represent_a_class(df, caplog):
    CLASSIFIERS["linear"].fit(im.RandomUnderSampler().fit_resample(df))
    assert "standard error" not in caplog.text
    CLASSIFIERS["linear"].fit(im.RandomUnderSampler(sampling_strategy={0: 20}).fit_resample(df))
    assert "the mean score has a standard error of" in caplog.text


def test_a_weight_column_is_no_feature_after_csv(spark, df, tmp_path):
    model = CLASSIFIERS["linear"].fit(
        copy_through_csv(im.RandomUnderSampler(weight_col="w").fit_resample(df), tmp_path)
    )
    assert sorted(model.feature_importances_) == FEATURES
    assert_scores_match_prior(spark, model)


@pytest.mark.slow
def test_the_state_applies_to_a_recoded_label(spark, df):
    result = im.EditedNearestNeighbours().fit_resample(df).withColumn("label", F.expr("if(label = 1, 'fraud', 'ok')"))
    assert_scores_match_prior(spark, CLASSIFIERS["linear"].fit(result))


@pytest.mark.parametrize(
    ("sampler", "dropped_column"),
    [
        pytest.param(im.RandomUnderSampler(), "imbal_state", marks=[pytest.mark.contract, pytest.mark.smoke]),
        (im.RandomOverSampler(), "is_synthetic"),
        (im.RandomUnderSampler(weight_col="w"), "w"),
        pytest.param(im.TomekLinks(), "imbal_state", marks=pytest.mark.slow),
    ],
    ids=["state", "synthetic", "weights", "cleaned"],
)
def test_a_fit_without_a_column_of_the_sampler_is_refused(df, sampler, dropped_column):
    with expect_error(f'"{dropped_column}" was then dropped', "Keep that column", "calibrate=False"):
        CLASSIFIERS["linear"].fit(sampler.fit_resample(df).drop(dropped_column))


@pytest.mark.slow
def test_a_column_that_carries_no_information_may_be_dropped(spark, df):
    weighted = im.RandomUnderSampler(weight_col="w").fit_resample(df).select(*FEATURES, "label", "w")
    real = im.RandomOverSampler().fit_resample(df).where("not is_synthetic").drop("is_synthetic")
    for rows in (weighted, real):
        assert_scores_match_prior(spark, CLASSIFIERS["linear"].fit(rows))


@pytest.mark.slow
def test_near_miss_is_refused_unless_the_model_is_calibrated_on_other_rows(spark, df, tmp_path):
    stored = copy_through_csv(im.NearMiss().fit_resample(df), tmp_path)
    with expect_error("NearMiss", "untouched rows", "ResampledClassifier"):
        CLASSIFIERS["bagging"].fit(stored)
    assert im.FocalLogisticRegression(calibrate=False).fit(stored).classes_ == [0, 1]
    model = im.ResampledClassifier(im.NearMiss(), im.FocalLogisticRegression(score_col="risk")).fit(df)
    assert isinstance(model, im.FocalLogisticRegressionModel)
    assert model.transform(df).columns == [*df.columns, "rawPrediction", "probability", "prediction", "risk"]
    assert_scores_match_prior(spark, model)


@pytest.mark.slow
def test_a_cleaned_cluster_of_duplicates_is_refused_unless_the_model_is_calibrated_on_other_rows(spark):
    def add_cluster(rows):
        """Give a third of the negative rows, and 1% of the positive ones, the same features."""
        is_in_cluster = rows.id % np.where(rows.label, 100, 3) == 0
        return rows.assign(**{name: rows[name].mask(is_in_cluster, -3.0) for name in FEATURES})

    df, sampler = spark.createDataFrame(add_cluster(TRAINING_ROWS)), im.NeighbourhoodCleaningRule()
    with expect_error("removed a large cluster", "untouched rows"):
        CLASSIFIERS["bagging"].fit(sampler.fit_resample(df))
    model = im.ResampledClassifier(sampler, CLASSIFIERS["bagging"]).fit(df)
    assert_scores_match_prior(spark, model, add_cluster(UNTOUCHED_ROWS))


@pytest.mark.parametrize("weights", [(5.5, 50.5), (1.0, 4.0)], ids=["masses", "balanced"])
def test_a_users_sample_weight_by_class_is_neither_applied_nor_a_feature(spark, weights):
    model = CLASSIFIERS["linear"].fit(
        spark.createDataFrame(TRAINING_ROWS.assign(sample_weight=np.take(weights, TRAINING_ROWS.label)))
    )
    assert sorted(model.feature_importances_) == FEATURES
    assert_scores_match_prior(spark, model)


@pytest.fixture(scope="module")
def regional_rows():
    """Two regions with the priors 0.25 and 0.02."""
    regions = {"a": make_blobs((1500, 500)), "b": make_blobs((4900, 100), seed=2)}
    return pd.concat([rows.assign(region=name) for name, rows in regions.items()]).drop(columns="id")


@pytest.mark.slow
def test_a_filter_on_a_cleaned_table_gives_the_prior_of_the_filtered_rows(spark, regional_rows):
    rows = regional_rows.assign(x2=regional_rows.x2 + 20 * (regional_rows.region == "b"))
    cleaned = im.EditedNearestNeighbours(scale=None).fit_resample(spark.createDataFrame(rows))
    model = CLASSIFIERS["linear"].fit(cleaned.where("region = 'a'"))
    assert model.predict_proba(rows[rows.region == "a"])[:, 1].mean() == pytest.approx(0.25, rel=TOLERANCE)


@pytest.mark.slow
def test_groups_that_were_sampled_at_different_rates_keep_their_priors(spark, regional_rows):
    sampler = im.RandomUnderSampler(group_cols=["region"], sampling_strategy=0.34)
    model = CLASSIFIERS["linear"].fit(sampler.fit_resample(spark.createDataFrame(regional_rows)))
    scores = regional_rows.assign(score=model.predict_proba(regional_rows)[:, 1]).groupby("region").score.mean()
    assert scores.to_dict() == pytest.approx({"a": 0.25, "b": 0.02}, rel=TOLERANCE)


@pytest.mark.slow
def test_a_users_weights_do_not_decide_the_positive_class_after_a_sampler_multiplied_them(df):
    result = im.RandomUnderSampler(weight_col="w").fit_resample(df.withColumn("w", F.expr("1D + 19 * label")))
    assert im.FocalLogisticRegression(weight_col="w").fit(result).pos_label_ == 1


@pytest.mark.slow
def test_a_sample_weight_that_the_state_does_not_list_is_not_applied(spark, df):
    result = im.RandomUnderSampler().fit_resample(df.withColumn("sample_weight", F.expr("1D + 2 * label")))
    assert_scores_match_prior(spark, CLASSIFIERS["linear"].fit(result))


def test_a_wrapper_takes_the_settings_that_it_lacks_from_its_classifier():
    inner = im.ResampledClassifier(im.SMOTE(), im.FocalLogisticRegression(pos_label=0, min_recall=0.9))
    inherited, overridden = (im.CalibratedClassifier(inner, **params).options for params in ({}, {"beta": 2}))
    assert (inherited.pos_label, inherited.min_recall, overridden.min_recall) == (0, 0.9, None)


def test_a_sample_weight_of_release_0_1_is_recognized_by_its_values(spark):
    rows = TRAINING_ROWS[(TRAINING_ROWS.label == 1) | (TRAINING_ROWS.id % 5 == 0)]
    model = CLASSIFIERS["linear"].fit(spark.createDataFrame(rows.assign(sample_weight=np.where(rows.label, 1.0, 5.0))))
    assert (model.pos_label_, sorted(model.feature_importances_)) == (1, FEATURES)
    assert_scores_match_prior(spark, model)


def test_columns_that_only_have_our_names_are_features(spark):
    def add_columns(rows):
        masses = np.where(np.random.default_rng(0).random(len(rows)) < 0.1 + 0.6 * rows.label, 50.0, 5.0)
        return rows.rename(columns={"x0": "fold", "x1": "score", "x2": "class_weight"}).assign(sample_weight=masses)

    model = CLASSIFIERS["linear"].fit(df := spark.createDataFrame(add_columns(TRAINING_ROWS)))
    assert sorted(model.feature_importances_) == ["class_weight", "fold", "sample_weight", "score"]
    assert model.transform(df).columns[-1] == "model_score"
    assert_scores_match_prior(spark, model, add_columns(UNTOUCHED_ROWS))


def test_class_weights_are_no_feature_after_csv(df, tmp_path):
    stored = copy_through_csv(im.ClassWeighter().fit(df).transform(df), tmp_path)
    assert sorted(CLASSIFIERS["linear"].fit(stored).feature_importances_) == FEATURES


@pytest.mark.parametrize(
    ("label", "percentage", "expected"), [("int({})", 53, 1), ("{}", 53, True), ("int({})", 70, 0)]
)
def test_the_positive_class_of_a_nearly_balanced_binary_label_is_1(spark, label, percentage, expected):
    df = spark.range(100).selectExpr("sin(id) as x", f"{label.format(f'id < {percentage}')} as label")
    assert CLASSIFIERS["linear"].fit(df).pos_label_ == expected
