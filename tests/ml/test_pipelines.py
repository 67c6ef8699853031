"""Estimators and samplers inside Spark ML's Pipeline and CrossValidator."""

from dataclasses import dataclass
from importlib import import_module

import numpy as np
import pytest
from helpers import collect_class_counts, expect_error, make_blobs
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import DecisionTreeClassifier, LinearSVC, LogisticRegression
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

from imbal_spark import (
    SMOTE,
    BalancedBaggingClassifier,
    CalibratedClassifier,
    ClassWeighter,
    FocalLogisticRegression,
    FocalLossEvaluator,
    ImbalanceEvaluator,
    RandomOverSampler,
    RandomUnderSampler,
    ResampledClassifier,
    SamplerChain,
    compare,
    load_model,
    stratified_folds,
)

pytestmark = pytest.mark.classic


@dataclass(kw_only=True, eq=False)
class UserSampler(RandomUnderSampler):
    """Keeps `majority_multiple` majority rows for each minority row."""

    majority_multiple: int = 1

    def fit_resample(self, df, y=None):
        self.sampling_strategy = 1 / self.majority_multiple
        return super().fit_resample(df, y)


def create_assembler():
    return VectorAssembler(inputCols=["x0", "x1", "x2"], outputCol="features")


def create_validator(estimator, param_maps, evaluator, fold_count=2):
    return CrossValidator(
        estimator=estimator, estimatorParamMaps=param_maps, evaluator=evaluator, numFolds=fold_count, foldCol="fold"
    )


def collect_scores(model, df):
    return [row.score for row in model.transform(df).sort("id").collect()]


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(make_blobs((540, 60), gap=2))


@pytest.mark.slow
def test_smote_inside_cross_validation_does_not_leak_into_the_validation_folds(spark):
    df, tree = spark.createDataFrame(make_blobs((5400, 600), gap=0)), DecisionTreeClassifier(maxDepth=8)
    pipeline = Pipeline(stages=[create_assembler(), ResampledClassifier(SMOTE(), tree)])
    validator = create_validator(pipeline, [{tree.maxDepth: 7}], ImbalanceEvaluator(metric="roc_auc"), fold_count=3)
    model = validator.fit(stratified_folds(df, n_splits=3))
    # With 600 positive rows, the ROC AUC of random scores has a standard deviation of about 0.015. SMOTE before the
    # split gives 0.62 or more.
    assert model.avgMetrics[0] == pytest.approx(0.5, abs=0.05)
    assert model.bestModel.stages[-1].depth == 7
    assert model.transform(df.drop("label")).count() == 6000


@pytest.mark.slow
def test_a_param_grid_sets_the_parameters_of_estimators_and_samplers(df):
    folds, classifier = stratified_folds(df, n_splits=2), FocalLogisticRegression(calibrate=False, alpha=None)
    estimator = ResampledClassifier(RandomUnderSampler(), classifier)
    grid = ParamGridBuilder().addGrid(classifier.C, [1e-6, 1.0])
    grid = grid.addGrid(estimator.sampler_params, [{"sampling_strategy": 0.5}])
    model = create_validator(estimator, grid.build(), FocalLossEvaluator()).fit(folds)
    assert model.avgMetrics[1] < model.avgMetrics[0]
    assert model.bestModel.sampler_reports_[0].after == {0: 120, 1: 60}
    bagging = BalancedBaggingClassifier(estimator="linear")
    assert len(bagging.fit(folds, {bagging.n_estimators: 3}).bag_counts_) == 3


@pytest.mark.slow
def test_a_param_grid_over_samplers_is_fitted_saved_and_loaded(df, tmp_path):
    chain = SamplerChain([RandomUnderSampler(sampling_strategy=0.25), RandomOverSampler()])
    estimator = ResampledClassifier(classifier=FocalLogisticRegression(calibrate=False, alpha=None, gamma=0))
    grid = ParamGridBuilder().addGrid(estimator.sampler, [None, RandomUnderSampler(sampling_strategy=0.5), chain])
    model = create_validator(estimator, grid.build(), FocalLossEvaluator(gamma=0)).fit(stratified_folds(df, n_splits=2))
    # Without calibration, the log loss increases with the positive fraction in training: 0.1, 0.33 and 0.5.
    assert model.avgMetrics[0] < model.avgMetrics[1] < model.avgMetrics[2]
    model.save(path := str(tmp_path / "model"))
    loaded = CrossValidatorModel.load(path)
    no_sampler, sampler, loaded_chain = (params[estimator.sampler] for params in loaded.getEstimatorParamMaps())
    assert no_sampler is None
    assert (type(sampler), sampler.sampling_strategy) == (RandomUnderSampler, 0.5)
    assert [(type(step), step.get_params()) for step in loaded_chain.samplers] == [
        (type(step), step.get_params()) for step in chain.samplers
    ]
    assert loaded.avgMetrics == model.avgMetrics
    assert collect_scores(loaded, df) == collect_scores(model, df)


@pytest.mark.slow
@pytest.mark.parametrize("classifier_class", [LogisticRegression, LinearSVC], ids=["probabilities", "margins"])
def test_a_spark_ml_classifier_is_calibrated_and_saved_in_a_pipeline(spark, tmp_path, classifier_class):
    df = spark.createDataFrame(make_blobs((2850, 150)))
    classifier = CalibratedClassifier(ResampledClassifier(SMOTE(), classifier_class(maxIter=5)), alert_rate=0.1)
    Pipeline(stages=[ClassWeighter(), create_assembler(), classifier]).save(str(tmp_path / "unfitted"))
    Pipeline.load(str(tmp_path / "unfitted")).fit(df).save(str(tmp_path / "fitted"))
    scored = PipelineModel.load(str(tmp_path / "fitted")).transform(df.drop("label"))
    assert np.mean(scored.select("score", "prediction").collect(), axis=0) == pytest.approx([0.05, 0.1], rel=0.25)


def test_a_sampler_as_a_pipeline_stage_is_rejected_with_a_reference_to_resampled_classifier():
    classifier = FocalLogisticRegression()
    pipeline = Pipeline(stages=[SMOTE(), classifier])
    for param_map in ({}, {classifier.C: 2.0}):  # a validator passes a map, for which the stages are copied first
        with expect_error("SMOTE cannot be a Pipeline stage", "ResampledClassifier(SMOTE(), classifier)"):
            pipeline.fit(None, param_map)


@pytest.mark.slow
def test_a_users_sampler_subclass_is_a_strategy_of_compare(df):
    comparison = compare(df, strategies=[UserSampler(majority_multiple=3)], learners=["linear"], n_splits=2)
    assert sorted(comparison.table.index) == ["linear + UserSampler", "linear + none"]
    assert comparison.candidates[1].sampler.majority_multiple == 3
    assert (comparison.table.roc_auc > 0.9).all()


@pytest.mark.slow
def test_a_users_sampler_subclass_is_saved_in_a_resampled_classifier(df, tmp_path):
    ResampledClassifier(UserSampler(majority_multiple=3), FocalLogisticRegression()).save(path := str(tmp_path / "m"))
    with expect_error("UserSampler", "trusted=True"):
        load_model(path)
    (report,) = load_model(path, trusted=True).fit(df).sampler_reports_
    assert (report.sampler, report.after) == ("UserSampler", {0: 180, 1: 60})


def test_fit_resample_and_fit_accept_a_pandas_on_spark_frame(df, monkeypatch):
    monkeypatch.setenv("PYARROW_IGNORE_TIMEZONE", "1")  # the import would set it for the rest of the process
    try:
        import_module("pyspark.pandas")
    except (ImportError, AttributeError) as error:
        pytest.skip(f"pyspark.pandas does not support the installed pandas or NumPy: {error}")
    frame = df.pandas_api()
    assert collect_class_counts(RandomUnderSampler().fit_resample(frame)) == {0: 60, 1: 60}
    assert set(FocalLogisticRegression().fit(frame).feature_importances_) == {"x0", "x1", "x2"}
