"""The accuracy of imbal_spark's classifiers and of their peers, on the same folds."""

from pathlib import Path

import numpy as np
from quality_peers import PEERS, predict_with_peer
from quality_tasks import split_folds
from sklearn.metrics import average_precision_score, balanced_accuracy_score, brier_score_loss, f1_score

import imbal_spark

ESTIMATORS = {
    "BalancedBaggingClassifier": imbal_spark.BalancedBaggingClassifier(min_precision=0.7),
    "boosted, log loss": imbal_spark.BoostedClassifier(),
    "boosted, focal loss": imbal_spark.BoostedClassifier(loss="focal"),
    "linear, log loss": imbal_spark.FocalLogisticRegression(gamma=0, alpha=None),
    "linear, focal loss": imbal_spark.FocalLogisticRegression(gamma=2, alpha=None),
}
MULTICLASS_ESTIMATORS = {
    "BalancedBaggingClassifier": imbal_spark.BalancedBaggingClassifier(),
    'decision_rule="balanced"': imbal_spark.BalancedBaggingClassifier(decision_rule="balanced"),
}
MULTICLASS_MODELS = [*MULTICLASS_ESTIMATORS, "BalancedRandomForestClassifier"]


def _fit_on_spark(spark, estimator, train, work_directory):
    train.to_parquet(path := str(Path(work_directory, "fold.parquet")), index=False, row_group_size=100_000)
    return estimator.fit(spark.read.parquet(path))


def measure_ranking(spark, path, work_directory, model_name):
    """Return the mean average precision and Brier score, and for our own models the alerts over all folds."""
    fold_metrics, alerted_labels = [], []
    for train, test in split_folds(path):
        if model_name in PEERS:
            scores = predict_with_peer(model_name, train, test)[:, 1]
        else:
            model = _fit_on_spark(spark, ESTIMATORS[model_name], train, work_directory)
            scores = model.predict_proba(test)[:, 1]
            alerted_labels.append(test.label[scores >= (model.threshold_ or 0.5)])
        fold_metrics.append((average_precision_score(test.label, scores), brier_score_loss(test.label, scores)))
    metrics = dict(zip(("ap", "brier"), np.mean(fold_metrics, axis=0)))
    if alerted_labels:
        labels = np.concatenate(alerted_labels)
        metrics |= {"alerts": len(labels), "precision": labels.mean() if len(labels) else None}
    return metrics


def measure_predictions(spark, path, work_directory, model_name):
    """Return the mean macro F1 and balanced accuracy, with all classes of the table."""
    fold_metrics = []
    for train, test in split_folds(path, is_binary=False):
        if model_name in PEERS:
            predictions = predict_with_peer(model_name, train, test, "predict")
        else:
            predictions = _fit_on_spark(spark, MULTICLASS_ESTIMATORS[model_name], train, work_directory).predict(test)
        macro_f1 = f1_score(test.label, predictions, average="macro")
        fold_metrics.append((macro_f1, balanced_accuracy_score(test.label, predictions)))
    return dict(zip(("macro_f1", "balanced_accuracy"), np.mean(fold_metrics, axis=0)))
