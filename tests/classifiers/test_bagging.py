import numpy as np
import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from sklearn.linear_model import LinearRegression
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from imbal_spark import SMOTE, BalancedBaggingClassifier, RandomUnderSampler, load_model
from imbal_spark.classifiers import training_data
from imbal_spark.data import ranking

FAST_PARAMS = {
    "n_estimators": 4,
    "estimator": "lightgbm",
    "estimator_params": {"num_iterations": 25, "num_leaves": 6, "learning_rate": 0.2},
}


def make_mixed_type_frame(class_sizes, seed=0):
    frame = make_blobs(class_sizes, seed=seed, gap=1.5)
    return frame.assign(
        x2=frame.x2.mask(frame.id % 7 == 0),
        city=pd.Series(np.array(["Oslo", "Lima", None])[frame.id % 3]),
        flag=frame.id % 2 == 0,
        code=frame.id % 5,
        pair=frame[["x0", "x1"]].to_numpy().tolist(),
        label=np.array(["ok", "fraud", "odd"])[frame.label],
    )


def make_payment_frame(seed):
    """Return two categories of 1,500 levels, of which only `shop` determines the label."""
    random = np.random.default_rng(seed)
    shop, noise = random.integers(0, 1500, (2, 9000))
    label = random.random(9000) < np.where(shop % 20 == 0, 0.7, 0.01)
    return pd.DataFrame({"shop": shop.astype(str), "noise": noise.astype(str), "label": label})


@pytest.fixture(scope="module")
def uneven_weight_df(spark):
    return spark.createDataFrame(make_blobs((300, 60, 3))).selectExpr("*", "if(id % 60 = 0, 1e6, 1) as w")


@pytest.fixture(scope="module")
def uneven_weight_model(uneven_weight_df):
    return BalancedBaggingClassifier(**FAST_PARAMS, weight_col="w").fit(uneven_weight_df)


@pytest.mark.contract
@pytest.mark.smoke
@pytest.mark.parametrize("class_sizes", [(900, 60), (700, 60, 200)])
def test_scores_of_mixed_types_are_equal_on_executors_and_driver_for_any_partitioning(spark, class_sizes):
    df = spark.createDataFrame(make_mixed_type_frame(class_sizes))
    test_frame = make_mixed_type_frame(class_sizes, seed=1).replace({"city": {"Lima": "unseen"}})
    estimator = BalancedBaggingClassifier(n_estimators=4, categorical_cols=["code"])
    model = estimator.fit(df)
    scored = model.transform(spark.createDataFrame(test_frame.drop(columns="label"))).sort("id").collect()
    probabilities = model.predict_proba(test_frame)
    assert model.classes_ == sorted(set(test_frame.label))
    assert np.array([row.probability.toArray() for row in scored]) == pytest.approx(probabilities, abs=1e-12)
    assert [row.prediction for row in scored] == model.predict(test_frame).tolist()
    assert roc_auc_score(test_frame.label == "fraud", probabilities[:, 0]) > 0.85
    assert probabilities[:, 0].mean() == pytest.approx(60 / 960, rel=0.25)
    assert len(class_sizes) > 2 or [row.score for row in scored] == pytest.approx(probabilities[:, 0])
    assert next(iter(model.feature_importances_)) in ("pair", "x0", "x1", "x2")[: len(class_sizes) + 1]
    assert set(model.feature_importances_) == {"x0", "x1", "x2", "city", "flag", "code", "pair"}
    assert estimator.fit(df.repartition(7, "x1")).predict_proba(test_frame) == pytest.approx(probabilities, abs=1e-9)


def test_every_bag_has_every_class(spark):
    rows = spark.range(-300, 1000, numPartitions=16).where("id >= 0")
    df = rows.selectExpr("sin(id) as x", "int(id >= 995) as label")
    for seed in range(2):
        model = BalancedBaggingClassifier(**{**FAST_PARAMS, "n_estimators": 2}, random_state=seed).fit(df)
        assert np.min(model.bag_counts_) > 0


def test_a_class_too_small_to_hold_out_is_in_every_bag(spark):
    frame = make_blobs((300, 2), gap=5)
    model = BalancedBaggingClassifier(n_estimators=4).fit(spark.createDataFrame(frame))
    assert [counts[1] for counts in model.bag_counts_] == [2] * 4
    assert roc_auc_score(frame.label, model.predict_proba(frame)[:, 1]) == 1


@pytest.mark.parametrize("row_count", [30_000, 80_000])
def test_max_bag_rows_limits_a_bag_and_duplicate_rows_are_sampled_in_proportion(spark, row_count):
    df = spark.range(row_count).selectExpr("if(id % 10 < 7, 0, sin(id)) as x", "int(id % 100 = 99) as label")
    model = BalancedBaggingClassifier(**FAST_PARAMS, max_bag_rows=2000).fit(df)
    assert all(1500 < sum(counts) < 2200 for counts in model.bag_counts_)


def test_hard_voting_predicts_the_majority_of_bags_and_resolves_a_tie_to_the_rarer_class(spark):
    params = {"estimator": DecisionTreeClassifier(), "n_estimators": 4, "voting": "hard", "sampling_strategy": 1.0}
    model = BalancedBaggingClassifier(**params).fit(spark.createDataFrame(make_blobs((600, 100))))
    scored = model.transform(spark.createDataFrame(make_blobs((600, 100), seed=1))).collect()
    expected = {(0, 0), (0.25, 0), (0.5, 1), (0.75, 1), (1, 1)}
    assert {(row.rawPrediction[1], row.prediction) for row in scored} == expected
    assert all(0.6 < negative_count / positive_count < 1.6 for negative_count, positive_count in model.bag_counts_)


@pytest.mark.parametrize(
    "params",
    [
        {"estimator": KNeighborsClassifier(25), "weight_col": "w"},
        {"estimator": LinearSVC(dual=False), "bootstrap": True},
        {"estimator": "extra_trees"},
        {**FAST_PARAMS, "loss": "focal", "weight_col": "w"},
    ],
    ids=["knn", "bootstrap", "extra_trees", "focal"],
)
def test_other_base_learners_give_accurate_calibrated_scores(spark, params):
    training_frame, test_frame = (
        make_mixed_type_frame((900, 100), seed).assign(w=lambda frame: 1.0 + frame.id % 2) for seed in (0, 1)
    )
    model = BalancedBaggingClassifier(**{"n_estimators": 4, **params}).fit(spark.createDataFrame(training_frame))
    scores = model.predict_proba(test_frame)[:, 0]
    assert roc_auc_score(test_frame.label == "fraud", scores) > 0.85
    assert scores.mean() == pytest.approx(0.1, rel=0.25)


def test_row_weights_of_the_positive_class_are_applied_once(spark):
    frame = make_blobs((1900, 100), gap=0).assign(w=lambda frame: np.where(frame.label == 1, 10.0, 1.0))
    model = BalancedBaggingClassifier(**FAST_PARAMS, loss="focal", weight_col="w").fit(spark.createDataFrame(frame))
    assert model.predict_proba(frame)[:, 1].mean() == pytest.approx(1000 / 2900, rel=0.1)


@pytest.mark.slow
def test_a_fit_on_resampled_rows_has_the_original_prior(spark):
    df = spark.createDataFrame(make_blobs((9700, 300)))
    undersampled = RandomUnderSampler(sampling_strategy=0.2, weight_col="w").fit_resample(df)
    model = BalancedBaggingClassifier(**FAST_PARAMS).fit(SMOTE(sampling_strategy={1: 3000}).fit_resample(undersampled))
    assert model.pos_label_ == 1
    assert model.predict_proba(make_blobs((9700, 300), seed=1))[:, 1].mean() == pytest.approx(0.03, rel=0.15)


def test_min_precision_and_min_recall_are_met_on_test_rows(spark):
    df = spark.createDataFrame(make_blobs((19_000, 1000), gap=1.5))
    test_frame = make_blobs((95_000, 5000), seed=1, gap=1.5)

    def predict_labels(**criterion):
        return BalancedBaggingClassifier(**FAST_PARAMS, **criterion).fit(df).predict(test_frame)

    assert 0.78 < precision_score(test_frame.label, predict_labels(min_precision=0.8)) < 0.9
    assert recall_score(test_frame.label, predict_labels(min_recall=0.9)) == pytest.approx(0.9, abs=0.03)


def test_alert_rate_overrides_hard_voting_and_is_met_on_test_rows(spark):
    df = spark.createDataFrame(make_blobs((18_000, 2000)))
    model = BalancedBaggingClassifier(**FAST_PARAMS, voting="hard", alert_rate=0.05).fit(df)
    assert model.predict(make_blobs((45_000, 5000), seed=1)).mean() == pytest.approx(0.05, rel=0.15)
    assert "alert_rate requires probabilities, so the vote is soft" in model.decision_rule_.notes[0]


@pytest.mark.classic
def test_spark_ml_evaluators_accept_the_output(spark):
    df = spark.createDataFrame(make_blobs((100, 900), gap=3))
    scored = BalancedBaggingClassifier(**FAST_PARAMS).fit(df).transform(df)
    assert BinaryClassificationEvaluator().evaluate(scored) > 0.95
    assert MulticlassClassificationEvaluator().evaluate(scored) > 0.95


def test_fit_rejects_a_model_above_the_size_limit(spark):
    df = spark.range(1000).selectExpr("transform(sequence(1, 500), i -> sin(id * i)) as x", "id % 2 as label")
    with expect_error("limit is 100 MB", "Prune"):
        BalancedBaggingClassifier(estimator=KNeighborsClassifier(), n_estimators=30).fit(df)


def test_a_base_learner_that_executors_cannot_import_fails_before_training(spark, monkeypatch, tmp_path):
    source = "from sklearn.dummy import DummyClassifier\nclass UserClassifier(DummyClassifier): pass"
    (tmp_path / "driver_only.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from driver_only import UserClassifier

    with expect_error("executors cannot load", "driver_only"):
        BalancedBaggingClassifier(estimator=UserClassifier()).fit(spark.createDataFrame(make_blobs((50, 10))))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"estimator": LinearRegression()}, "a scikit-learn classifier"),
        ({"estimator": "linear", "estimator_params": {"c": 2}}, 'Did you mean "C"'),
        ({"estimator": "linear", "estimator_params": {"C": -1}}, "above 0"),
        ({"calibrate": "no"}, "true or false"),
    ],
)
def test_fit_rejects_an_invalid_parameter_before_it_reads_the_dataset(params, message):
    with expect_error(message):
        BalancedBaggingClassifier(**params).fit(None)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"estimator": LinearSVC(), "estimator_params": {"C": -1}}, "'C' parameter"),
        ({"estimator": "extra_trees", "estimator_params": {"max_dept": 2}}, "max_dept"),
        ({"estimator_params": {"num_leafs": 2}}, 'Did you mean "num_lea'),
    ],
)
def test_a_base_learner_error_on_an_executor_is_raised_as_imbal_spark_error(spark, params, message):
    with expect_error(message):
        BalancedBaggingClassifier(n_estimators=2, **params).fit(spark.createDataFrame(make_blobs((90, 10))))


@pytest.mark.contract
@pytest.mark.smoke
def test_a_lightgbm_alias_overrides_the_default_parameter(spark):
    frame, aliases = make_blobs((900, 100)), {"num_trees": 1, "max_leaf": 2}
    estimator = BalancedBaggingClassifier(n_estimators=1, estimator="lightgbm", estimator_params=aliases)
    assert len(np.unique(estimator.fit(spark.createDataFrame(frame)).predict_proba(frame)[:, 1])) == 2


def test_duplicate_rows_are_held_out_together(spark):
    """Otherwise a duplicate leaks the label of each out-of-bag row, and the threshold has almost no test recall."""
    frame, test_frame = make_blobs((1900, 100)), make_blobs((9500, 500), seed=1)
    tripled = pd.concat([frame] * 3).assign(id=range(6000))
    model = BalancedBaggingClassifier(n_estimators=4, min_recall=0.8).fit(spark.createDataFrame(tripled))
    test_auc = roc_auc_score(test_frame.label, model.predict_proba(test_frame)[:, 1])
    assert model.metrics_.roc_auc == pytest.approx(test_auc, abs=0.06)
    assert recall_score(test_frame.label, model.predict(test_frame)) == pytest.approx(0.8, abs=0.12)


def test_rare_levels_of_a_category_are_learned_without_target_leakage(spark, tmp_path):
    path, test_frame = str(tmp_path / "model"), make_payment_frame(1)
    BalancedBaggingClassifier(**FAST_PARAMS).fit(spark.createDataFrame(make_payment_frame(0))).save(path)
    model = load_model(path)
    scores = model.predict_proba(test_frame)[:, 1]
    test_auc = roc_auc_score(test_frame.label, scores)
    assert test_auc > 0.82  # five in six shops are not among the MAX_LEVELS most frequent
    assert model.metrics_.roc_auc == pytest.approx(test_auc, abs=0.04)
    assert list(model.feature_importances_) == ["shop", "noise"]
    scored = model.transform(spark.createDataFrame(test_frame)).select("score").toPandas()
    assert scored.score.tolist() == pytest.approx(scores)


def test_the_limit_on_rare_levels_is_shared_by_all_categories(spark, monkeypatch):
    monkeypatch.setattr(training_data, "_MAX_RARE_LEVELS", 1000)
    flags = (f"id % {divisor} = 0 as flag{divisor}" for divisor in range(2, 8))
    df = spark.range(1200).selectExpr("string(id % 400) as shop", *flags, "int(id % 20 = 0) as label")
    assert len(BalancedBaggingClassifier(**FAST_PARAMS).fit(df).scorer.encoder.levels["shop"]) == 400


def test_a_passthrough_column_does_not_change_the_model(uneven_weight_df, uneven_weight_model):
    df, test_frame = uneven_weight_df.selectExpr("*", "date'2024-01-01' as loaded"), make_blobs((9, 9))
    model = BalancedBaggingClassifier(**FAST_PARAMS, weight_col="w").fit(df)
    assert (model.predict_proba(test_frame) == uneven_weight_model.predict_proba(test_frame)).all()


def test_uneven_weights_and_a_class_without_holdout_rows_are_reported(uneven_weight_model):
    notes = uneven_weight_model.decision_rule_.notes
    assert "class 0 are so uneven" in notes[0]
    assert "Class 2 has no holdout rows" in notes[-1]


def test_low_cardinality_features_are_calibrated_in_a_table_that_several_tasks_rank(spark, monkeypatch):
    """If the positive rows of a level were held out together, the level's out-of-bag score would be too low."""
    monkeypatch.setattr(ranking, "MAX_WINDOW_ROWS", 100)
    random = np.random.default_rng(0)
    levels = random.integers(0, 100, 10_000)
    labels = random.random(10_000) < np.where(levels < 20, 0.1, 0.005)
    frame = pd.DataFrame({"cell": levels.astype(str), "label": labels})
    scores = BalancedBaggingClassifier(**FAST_PARAMS).fit(spark.createDataFrame(frame)).predict_proba(frame)[:, 1]
    assert scores[levels < 20].mean() == pytest.approx(0.1, rel=0.15)
    assert 0.004 < scores[levels >= 20].mean() < 0.01  # the true rate is 0.005; a constant score would be 0.024
