"""Models that are fitted without Spark, on a table with numbers, nulls, and a small and a large category."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from imbal_spark import LocalModel
from imbal_spark.classifiers.bagging.bag_plan import BagSamplingPlan
from imbal_spark.classifiers.bagging.learner_config import BaseLearnerConfig
from imbal_spark.classifiers.training_data import TrainingBatch
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.distributions import TrainingSummary
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.predictors.voting import VotingPredictor
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.threshold import ThresholdCriterion

LEARNERS = ["lightgbm", "extra_trees", "neural_network", "linear", "sklearn"]
NUMERIC_COLUMNS = ["amount", "risk", "noise", "sparse", "month"]
LEVELS = {"channel": ["shop", "web", "atm"], "merchant": [str(code) for code in range(300)]}


def make_payments(row_count=3000, seed=0, class_count=2):
    """Class 1 depends on `amount`, `risk` and `channel`, and class 2 on a low `risk`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "amount": rng.lognormal(3, 1, row_count),
            "risk": rng.normal(size=row_count),
            "noise": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "sparse": np.where(rng.random(row_count) < 0.001, np.nan, rng.poisson(0.3, row_count)),
            "month": rng.integers(1, 10, row_count),
            "channel": rng.choice(LEVELS["channel"], row_count, p=[0.55, 0.35, 0.1]),
            "merchant": rng.integers(300, size=row_count),
        }
    )
    margin = np.log(frame.amount) + 2 * frame.risk + 3 * (frame.channel == "atm") - 7.5
    label = (rng.logistic(size=row_count) < margin).astype(int)
    return frame.assign(label=np.where((frame.risk < -1.5) & (class_count > 2), 2, label))


@cache
def fit_local_model(*learners, class_count=2, is_hard=False):
    """Return three bags of `learners`, which are calibrated and tuned on other rows."""
    encoder = Encoder(NUMERIC_COLUMNS, {}, LEVELS, ["channel"])
    frame, classes = make_payments(class_count=class_count), list(range(class_count))
    x, y = encoder.encode_columns(encoder.select_inputs(frame)), frame.label.to_numpy()
    zeros, counts = np.zeros(len(y), np.int64), np.bincount(y)
    rows = TrainingBatch(zeros, 2 * y, zeros, zeros, zeros, x[:, :2], np.ones(len(y)), x)
    plan = BagSamplingPlan.from_class_counts(counts, 3, None, 10_000, x.shape[1], True)
    estimators = [LogisticRegression() if name == "sklearn" else name for name in learners]
    configs = [BaseLearnerConfig(estimator, {}, None, plan, encoder.level_counts) for estimator in estimators]
    bags = [[config.fit_base_learners(rows[bag::3], bag)[0] for config in configs] for bag in range(3)]
    order = np.argsort(counts).tolist()
    predictor = VotingPredictor(bags, np.full(len(learners), 1 / len(learners)), is_hard, order)
    scorer = Scorer(encoder, predictor, None, TrainingSummary.from_sample(encoder, x, y, counts))
    test = make_payments(6000, 1, class_count)
    raw_scores = scorer.compute_raw_scores(encoder.select_inputs(test))
    holdout = HoldoutPredictions(raw_scores, test.label.to_numpy(), np.ones(len(test)), np.full((len(test), 2), np.nan))
    rule = DecisionRule(classes, "int", order, 1).fit_calibrator(holdout, np.zeros(class_count), 1e-9)
    return LocalModel("LocalModel_0", {"head": rule.tune_threshold(holdout, ThresholdCriterion()), "scorer": scorer})
