"""The classifiers on inputs that each once gave a poor or a misleading model."""

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from pyspark.ml.classification import NaiveBayes
from pyspark.ml.feature import VectorAssembler
from sklearn.metrics import average_precision_score, balanced_accuracy_score, recall_score, roc_auc_score

from imbal_spark import (
    BalancedBaggingClassifier,
    BoostedClassifier,
    CalibratedClassifier,
    FocalLogisticRegression,
    load_model,
)


@pytest.fixture
def read_frame(spark, tmp_path):
    """Parquet is faster than `createDataFrame` for large frames."""

    def write_and_read(frame):
        frame.to_parquet(path := str(tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"), index=False)
        return spark.read.parquet(path)

    return write_and_read


def make_ring_frame(seed, row_count):
    """Return a rare class that lies on a sphere in six dimensions, which axis-parallel splits fit poorly."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, 6))
    probabilities = 0.8 * np.exp(-(((np.linalg.norm(x @ np.triu(np.ones((6, 6))) / 2 - 1, axis=1) - 1) / 0.3) ** 2))
    frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(6)])
    return frame.assign(id=range(row_count), label=(rng.random(row_count) < probabilities).astype(int)), probabilities


@pytest.mark.contract
def test_bags_of_hard_negatives_are_calibrated_and_independent_of_partitioning(spark, read_frame, tmp_path):
    df, (test, true_probabilities) = read_frame(make_ring_frame(0, 80_000)[0]), make_ring_frame(1, 200_000)
    estimator = BalancedBaggingClassifier(n_estimators=2, max_bag_rows=6000, min_precision=0.3)
    (model := estimator.fit(df)).save(path := str(tmp_path / "model"))
    scores = load_model(path).predict_proba(test)[:, 1]
    assert all(5000 < sum(counts) < 7000 for counts in model.bag_counts_)
    assert scores.mean() == pytest.approx(test.label.mean(), rel=0.1)
    assert average_precision_score(test.label, scores) > 0.85 * average_precision_score(test.label, true_probabilities)
    assert 0.3 < test.label[model.predict(test) == 1].mean() < 0.4
    assert estimator.fit(df.repartition(5, "x1")).predict_proba(test[:999])[:, 1] == pytest.approx(scores[:999])
    on_executors = model.transform(spark.createDataFrame(test[:999])).sort("id").select("score").toPandas()
    assert on_executors.score.tolist() == pytest.approx(scores[:999], abs=1e-12)


@pytest.mark.parametrize(
    "estimator", [BalancedBaggingClassifier(n_estimators=3), BoostedClassifier(), FocalLogisticRegression()], ids=repr
)
def test_a_column_of_random_codes_has_no_importance(read_frame, estimator):
    frame = make_blobs((3600, 400), gap=1.5).assign(code=np.random.default_rng(1).integers(700, size=4000).astype(str))
    importances = estimator.fit(read_frame(frame)).feature_importances_
    assert importances["code"] < 0.04
    assert min(importances["x0"], importances["x1"]) > 0.3


@pytest.mark.parametrize(
    ("estimator", "pos_label"), [(BalancedBaggingClassifier(n_estimators=3), 0), (BoostedClassifier(), 1)], ids=repr
)
def test_monotone_constraints_hold_for_the_final_score(read_frame, estimator, pos_label):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.integers(300, size=3000).astype(str), "risk": rng.normal(size=3000)})
    frame = frame.assign(age=rng.normal(size=3000))
    is_positive = frame.risk + np.sin(4 * frame.risk) - frame.age + rng.normal(size=3000) > 2
    frame["label"] = np.where(is_positive, pos_label, 1 - pos_label)
    model = estimator.setParams(monotone_constraints={"risk": 1, "age": -1}).fit(read_frame(frame))
    for name, sign in (("risk", 1), ("age", -1)):
        frames = (frame[:50].assign(**{name: value}) for value in np.linspace(-3, 3, 25))
        scores = np.array([model.predict_proba(rows)[:, pos_label] for rows in frames])
        assert (sign * np.diff(scores, axis=0)).min() >= -1e-12
        assert sign * (scores[-1] - scores[0]).mean() > 0.2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotone_constraints": {"x9": 1}}, 'column in monotone_constraints: "x9"'),
        ({"monotone_constraints": {"city": 1}}, 'the role of "city" is categorical'),
        ({"monotone_constraints": [1, 0, 0]}, "by column name"),
        ({"monotone_constraints": {"x0": 1}, "estimator": "extra_trees"}, 'needs estimator="lightgbm"'),
        ({"costs": (1, "city")}, '"city" must be numeric'),
        ({"costs": (1, "x0"), "calibrate": False}, "need true probabilities"),
    ],
)
def test_a_column_parameter_that_cannot_be_applied_is_rejected(read_frame, params, message):
    with expect_error(message):
        BalancedBaggingClassifier(**params).fit(read_frame(make_blobs((90, 10)).assign(city=["a", "b"] * 50)))


def test_an_unsupported_lightgbm_parameter_is_rejected_by_both_classifiers(read_frame):
    df = read_frame(make_blobs((90, 10)))
    for estimator_class in (BalancedBaggingClassifier, BoostedClassifier):
        with expect_error("sigmoid=2"):
            estimator_class(estimator_params={"sigmoid": 2}).fit(df)


def test_the_default_rule_predicts_two_rare_classes_of_five(read_frame):
    sizes = (5000, 2500, 1500, 150, 100)
    frame, test = make_blobs(sizes, 5, gap=1.5), make_blobs(np.multiply(sizes, 4), 5, seed=1, gap=1.5)
    estimator = BalancedBaggingClassifier(n_estimators=4, estimator="linear")
    assert recall_score(test.label, estimator.fit(read_frame(frame)).predict(test), average=None).min() > 0.15
    model = estimator.setParams(decision_rule="balanced").fit(read_frame(frame))
    bayes_accuracy = balanced_accuracy_score(test.label, test.filter(like="x").to_numpy().argmax(axis=1))
    assert balanced_accuracy_score(test.label, model.predict(test)) > bayes_accuracy - 0.02


@pytest.mark.parametrize("class_sizes", [(3000, 150), (3000, 300, 100)])
def test_the_documented_equivalent_of_a_balanced_forest_has_its_balanced_accuracy(read_frame, class_sizes):
    from imblearn.ensemble import BalancedRandomForestClassifier

    frame, test = make_blobs(class_sizes, gap=1.5), make_blobs(np.multiply(class_sizes, 8), seed=1, gap=1.5)
    params = {"estimator": "extra_trees", "sampling_strategy": 1.0, "decision_rule": "balanced"}
    predictions = BalancedBaggingClassifier(**params).fit(read_frame(frame)).predict(test)
    forest = BalancedRandomForestClassifier(sampling_strategy="all", replacement=True, bootstrap=False, random_state=0)
    expected = forest.fit(frame.filter(like="x"), frame.label).predict(test.filter(like="x"))
    assert balanced_accuracy_score(test.label, predictions) > balanced_accuracy_score(test.label, expected) - 0.02


@pytest.mark.contract
def test_row_costs_give_equal_predictions_on_executors_and_driver_after_a_reload(spark, read_frame, tmp_path):
    frame = make_blobs((1800, 200)).assign(amount=np.resize([1.0, 500.0, np.nan], 2000))
    estimator = FocalLogisticRegression(costs=(5, "amount"), exclude_cols=["amount"])
    estimator.fit(df := read_frame(frame)).save(path := str(tmp_path / "model"))
    scored = (model := load_model(path)).transform(df).sort("id").select("score", "prediction").toPandas()
    assert scored.prediction.tolist() == model.predict(frame).tolist()
    expected = scored.score * frame.amount > (1 - scored.score) * 5
    assert (scored.prediction == expected)[frame.amount.notna()].all()
    assert scored.prediction[frame.amount.isna()].mean() > 0.5  # a null has the mean cost
    assert model.metrics_.recall == pytest.approx(recall_score(frame.label, scored.prediction), abs=0.03)


@pytest.mark.slow
def test_a_rare_level_among_80_is_learned_in_a_large_bag(read_frame):
    rng = np.random.default_rng(0)
    levels = np.append(rng.integers(1, 80, 99_897), [0] * 103)
    frame = pd.DataFrame({"id": range(100_000), "level": levels.astype(str), "x": rng.normal(size=100_000)})
    frame["label"] = rng.random(100_000) < np.where(levels == 0, 0.9, 0.1 + 0.05 * np.sign(frame.x))
    assert BalancedBaggingClassifier().fit(read_frame(frame)).predict_proba(frame[-103:])[:, 1].mean() > 0.6


@pytest.mark.parametrize(
    "estimator",
    [BalancedBaggingClassifier(n_estimators=2), BoostedClassifier(alpha="effective"), FocalLogisticRegression()],
    ids=repr,
)
def test_the_scale_of_the_weights_changes_no_model(read_frame, estimator):
    frame = make_blobs((1800, 200), gap=2)
    scores = [
        estimator.setParams(weight_col="w").fit(read_frame(frame.assign(w=weight))).predict_proba(frame)[:, 1]
        for weight in (1.0, 1 / 2000)
    ]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


@pytest.mark.parametrize(
    ("estimator", "heavy_label"),
    [(BoostedClassifier(), 0), (BoostedClassifier(), 1), (BalancedBaggingClassifier(n_estimators=3), 1)],
    ids=repr,
)
def test_one_extreme_weight_leaves_separable_classes_separated(read_frame, estimator, heavy_label):
    frame = make_blobs((900, 100), gap=6)
    frame["w"] = np.where(frame.index == (frame.label == heavy_label).idxmax(), 1e6, 1)
    model = estimator.setParams(weight_col="w").fit(read_frame(frame))
    assert roc_auc_score(frame.label, model.predict_proba(frame)[:, 1]) > 0.99


@pytest.mark.classic
def test_calibration_keeps_the_ranking_of_probabilities_that_round_to_0_or_1(read_frame):
    frame = make_blobs((1800, 200)).assign(x0=lambda f: 1e4 * (f.x0 + 10), x1=lambda f: 1e4 * (f.x1 + 10))
    df = VectorAssembler(inputCols=["x0", "x1"], outputCol="features").transform(read_frame(frame))
    model = CalibratedClassifier(NaiveBayes()).fit(df)
    scored, inner = (stage.transform(df).sort("id").toPandas() for stage in (model, model.model))
    margins = [vector[1] - vector[0] for vector in inner.rawPrediction]
    assert np.mean([min(vector) < 1e-15 for vector in inner.probability]) > 0.8
    assert roc_auc_score(frame.label, scored.score) == pytest.approx(roc_auc_score(frame.label, margins), abs=1e-6)
    assert model.predict_proba(scored[["features"]])[:, 1] == pytest.approx(scored.score.to_numpy())


@pytest.mark.slow
def test_1000_classes_are_fitted_by_default_and_refused_before_boosting(read_frame):
    rng = np.random.default_rng(0)
    labels = np.arange(12_000) % 1000
    x = rng.normal(size=(1000, 8))[labels] + rng.normal(0, 0.05, (12_000, 8))
    frame = pd.DataFrame(x, columns=list("abcdefgh")).assign(label=labels.astype(str))
    with expect_error("limit is 100 MB"):
        BalancedBaggingClassifier(estimator="lightgbm").fit(df := read_frame(frame))
    assert (BalancedBaggingClassifier(n_estimators=2).fit(df).predict(frame[:1000]) == frame.label[:1000]).mean() > 0.9


@pytest.mark.slow
def test_bags_that_stop_early_on_late_rows_have_honest_metrics(read_frame):
    frame, test = make_blobs((9000, 3000)), make_blobs((9000, 3000), seed=1)
    estimator = BalancedBaggingClassifier(n_estimators=6, estimator="lightgbm", time_col="id")
    model = estimator.fit(read_frame(frame))
    assert model.metrics_.roc_auc == pytest.approx(roc_auc_score(test.label, model.predict_proba(test)[:, 1]), abs=0.03)
    assert len({len(trees.leaf_values) for [trees] in model.scorer.predictor.bags}) == 1
