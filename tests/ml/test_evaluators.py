import numpy as np
import pandas as pd
import pytest
from helpers import expect_error, make_blobs
from imblearn.metrics import geometric_mean_score
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

from imbal_spark import FocalLossEvaluator, evaluate

pytestmark = pytest.mark.contract


@pytest.mark.smoke
@pytest.mark.parametrize("execution_strategy", ["driver", "shuffle"])
@pytest.mark.parametrize("class_count", [2, 4])
def test_metrics_equal_scikit_learns(spark, force_execution_strategy, execution_strategy, class_count):
    random = np.random.default_rng(0)
    y, weights = np.minimum(random.geometric(0.7, 2000) - 1, class_count - 1), random.random(2000)
    probabilities = softmax((random.standard_normal((2000, class_count)) + np.eye(class_count)[y]).round(1), axis=1)
    y_pred, labels = probabilities.argmax(axis=1), np.array(list("abcd"))
    frame = pd.DataFrame({"label": labels[y], "probability": probabilities.tolist(), "prediction": labels[y_pred]})
    frame = frame.assign(w=weights, is_synthetic=False)
    ignored_rows = [frame[:50].assign(is_synthetic=True), frame[:50].assign(label=None)]
    force_execution_strategy(execution_strategy)
    metrics = evaluate(spark.createDataFrame(pd.concat([frame, *ignored_rows])), weight_col="w")
    targets, scores = (y, probabilities[:, 1]) if class_count == 2 else (np.eye(class_count)[y], probabilities)
    average = "binary" if class_count == 2 else "macro"
    expected = {
        "average_precision": sklearn_metrics.average_precision_score(targets, scores, sample_weight=weights),
        "roc_auc": sklearn_metrics.roc_auc_score(targets, scores, sample_weight=weights),
        "brier": np.average(np.square(targets - scores).reshape(2000, -1).sum(axis=1), weights=weights),
        "log_loss": sklearn_metrics.log_loss(y, probabilities, sample_weight=weights),
        "g_mean": geometric_mean_score(y, y_pred, sample_weight=weights),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y, y_pred, sample_weight=weights),
        "mcc": sklearn_metrics.matthews_corrcoef(y, y_pred, sample_weight=weights),
        "precision": sklearn_metrics.precision_score(y, y_pred, sample_weight=weights, average=average),
        "f1": sklearn_metrics.f1_score(y, y_pred, sample_weight=weights, average=average),
    }
    expected_recalls = sklearn_metrics.recall_score(y, y_pred, sample_weight=weights, average=None)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert [row["recall"] for row in metrics.per_class] == pytest.approx(expected_recalls)


def test_margins_in_probability_col_are_rejected(spark):
    with expect_error('"x0"', "between 0 and 1"):
        evaluate(spark.createDataFrame(make_blobs((20, 5))), probability_col="x0")


def test_a_scalar_score_requires_pos_label_if_class_0_has_under_40_percent_of_the_rows(spark):
    df = spark.range(100).selectExpr("int(id >= 39) as label", "id / 100 as score")
    with expect_error("ambiguous which class", "pos_label"):
        evaluate(df, probability_col="score")
    assert evaluate(df, probability_col="score", pos_label=1).roc_auc == 1


def test_a_scalar_score_refers_to_class_1_if_class_0_has_40_percent_of_the_rows(spark):
    df = spark.range(100).selectExpr("int(id >= 40) as label", "id / 100 as score")
    metrics = evaluate(df, probability_col="score")
    assert (metrics.roc_auc, metrics.precision) == (1, 1)


def test_focal_loss_evaluator_returns_the_mean_loss(spark):
    df = spark.createDataFrame([(0.8, 1), (0.8, 0), (0.0, 0)], "score double, label int")
    evaluator = FocalLossEvaluator(probability_col="score")
    assert evaluator.evaluate(df) == pytest.approx(-(0.04 * np.log(0.8) + 0.64 * np.log(0.2)) / 3)
    assert not evaluator.isLargerBetter()


@pytest.mark.parametrize("execution_strategy", ["driver", "shuffle"])
def test_metrics_by_group_and_at_the_top_k_equal_those_of_pandas(spark, force_execution_strategy, execution_strategy):
    frame = make_blobs((1400, 100)).assign(score=lambda rows: 1 / (1 + np.exp(-rows.x1)))
    frame = frame.assign(shop=np.array(["b", None, "a"])[frame.id % 3])[["label", "score", "shop"]]
    force_execution_strategy(execution_strategy)
    metrics = evaluate(spark.createDataFrame(frame), group_cols=["shop"], top_k=20)
    groups = [frame[frame.shop.isna()], frame[frame.shop == "a"], frame[frame.shop == "b"]]
    hits = [rows.nlargest(20, "score").label.sum() for rows in groups]
    assert [group["shop"] for group in metrics.groups] == [None, "a", "b"]
    for actual, rows, hit_count in zip(metrics.by_group.itertuples(), groups, hits):
        assert (actual.rows, actual.positives) == (len(rows), rows.label.sum())
        assert actual.average_precision == pytest.approx(
            sklearn_metrics.average_precision_score(rows.label, rows.score)
        )
        assert actual.roc_auc == pytest.approx(sklearn_metrics.roc_auc_score(rows.label, rows.score))
        assert (actual.precision_at_k, actual.recall_at_k) == pytest.approx(
            (hit_count / 20, hit_count / actual.positives)
        )
    assert (metrics.precision_at_k, metrics.recall_at_k) == pytest.approx((sum(hits) / 60, sum(hits) / 100))
    assert metrics.roc_auc == pytest.approx(sklearn_metrics.roc_auc_score(frame.label, frame.score))


def test_rows_that_tie_at_the_top_k_share_its_last_ranks(spark):
    rows = [(1, 0.9), (1, 0.5), *[(0, 0.5)] * 3, *[(0, 0.1)] * 5]
    metrics = evaluate(spark.createDataFrame(rows, "label int, score double"), top_k=3)
    assert (metrics.precision_at_k, metrics.recall_at_k) == pytest.approx((1.5 / 3, 1.5 / 2))
