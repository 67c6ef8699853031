import pandas as pd
import pytest

from imbal_spark import Comparison
from imbal_spark.model_selection.candidates import Candidate
from imbal_spark.model_selection.comparison import METRIC_NAMES


def create_comparison(bagging_scores, tuned_f1=0.5, roc_auc=0.9, threshold_params=None, metric="average_precision"):
    """`bagging_scores` is the average precision in each of three folds. The untuned F1 is 0.5."""
    scores = {"none": [0.5, 0.6, 0.7], "threshold": [0.5, 0.6, 0.7], "bagging": bagging_scores}
    candidates = [Candidate.from_strategy("linear", None, strategy, None, "label") for strategy in scores]
    records = [
        {
            **dict.fromkeys([*METRIC_NAMES, "seconds"], 0.9),
            "candidate": candidate.name,
            "learner": "linear",
            "strategy": candidate.strategy,
            "fold": fold,
            "average_precision": scores[candidate.strategy][fold],
            "brier": scores[candidate.strategy][fold],
            "roc_auc": roc_auc,
            "f1": 0.5 if candidate.strategy == "none" else tuned_f1,
        }
        for candidate in candidates
        for fold in range(3)
    ]
    return Comparison(candidates, pd.DataFrame(records), {}, 0.01, {}, threshold_params or {}, metric=metric)


@pytest.mark.parametrize(
    ("bagging_scores", "tuned_f1", "expected"),
    [
        ([0.505, 0.605, 0.705], 0.5, "none"),
        ([0.7, 0.4, 0.73], 0.5, "bagging"),
        ([0.505, 0.605, 0.705], 0.6, "threshold"),
        ([0.55, 0.66, 0.75], 0.6, "bagging"),
    ],
    ids=["small difference", "high variance", "higher f1", "significant difference"],
)
def test_the_simplest_candidate_that_is_shown_to_be_nearly_as_good_is_recommended(bagging_scores, tuned_f1, expected):
    assert create_comparison(bagging_scores, tuned_f1).recommended.strategy == expected


def test_no_strategy_is_recommended_if_roc_auc_is_that_of_random_scores():
    comparison = create_comparison([0.55, 0.66, 0.75], roc_auc=0.52)
    assert comparison.recommended.strategy == "none"
    assert comparison.verdict.startswith("Do nothing")


def test_a_threshold_criterion_excludes_the_untuned_candidate():
    comparison = create_comparison([0.5, 0.6, 0.7], threshold_params={"min_recall": 0.9})
    assert comparison.recommended.strategy == "threshold"
    assert comparison.estimator.options.min_recall == 0.9


@pytest.mark.parametrize(("bagging_scores", "expected"), [([0.4, 0.5, 0.6], "bagging"), ([0.6, 0.7, 0.8], "none")])
def test_a_loss_as_the_metric_ranks_the_lowest_first(bagging_scores, expected):
    comparison = create_comparison(bagging_scores, metric="brier")
    assert comparison.recommended.strategy == expected
    assert "Its brier" in comparison.verdict


def test_a_threshold_criterion_is_kept_even_if_the_untuned_candidate_is_the_best():
    comparison = create_comparison([0.5, 0.6, 0.7], 0.2, threshold_params={"min_recall": 0.9}, metric="f1")
    assert comparison.estimator.options.min_recall == 0.9
