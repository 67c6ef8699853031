"""Balanced bagging."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from imbal_spark.arrays import Array, find_run_starts
from imbal_spark.classifiers.bagging.bag_plan import BagSamplingPlan
from imbal_spark.classifiers.bagging.bags import Bag, reject_large_model, train_bags, validate_executors
from imbal_spark.classifiers.bagging.hard_examples import PILOT_SAMPLE_ROWS, HardExampleSampler
from imbal_spark.classifiers.bagging.learner_config import ESTIMATOR_NAMES, BaseLearnerConfig
from imbal_spark.classifiers.bagging.vote_weights import fit_learner_weights
from imbal_spark.classifiers.base import create_uncalibrated_rule
from imbal_spark.classifiers.base_learners.target_encoding import count_encoded_columns
from imbal_spark.classifiers.boosted import BaseBoostingClassifier
from imbal_spark.classifiers.holdout import count_late_rows
from imbal_spark.classifiers.model import FEATURE_MODEL_ATTRIBUTES, FeatureModel
from imbal_spark.classifiers.training_data import TrainingBatch, summarize_batch
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.leak_detection import FeatureStatistics
from imbal_spark.errors import ImbalSparkError, check_choice, check_flag, check_integer, check_number
from imbal_spark.inference.predictors.voting import VotingPredictor
from imbal_spark.inference.scorer import Scorer
from imbal_spark.metrics.scores import Metrics
from imbal_spark.ml.params import ParamWithDefault, define_param
from imbal_spark.runtime.progress import track_phase

_SMOOTH_ESTIMATORS = ("auto", "lightgbm", "neural_network", "linear")  # they minimize a differentiable loss


class BalancedBaggingClassifier(BaseBoostingClassifier):
    """Bags that have most rows of each rare class and different samples of the common ones, and a calibrated vote.

    It needs no resampling. Synthetic rows are excluded, because they would leak the out-of-bag rows into training.

    >>> df = spark.range(1000).selectExpr("sin(id) + 3 * int(id < 50) as x", "if(id < 50, 'fraud', 'ok') as label")
    >>> model = BalancedBaggingClassifier().fit(df)
    >>> model.transform(df).groupBy("prediction").count().sort("prediction").collect()
    [Row(prediction='fraud', count=50), Row(prediction='ok', count=950)]
    >>> model.predict(pd.DataFrame({"x": [0.0, 3.0]})).tolist()
    ['ok', 'fraud']
    """

    estimator: ParamWithDefault[Any] = define_param(
        default="auto",
        doc='The base learner: "lightgbm", "neural_network", "extra_trees", "linear" or a scikit-learn classifier. '
        '"auto" combines those of the four that suit the size of a bag, with weights that are fitted out of bag.',
    )
    n_estimators: ParamWithDefault[int | None] = define_param(
        default=None, doc="The number of bags. None is 10, or 6 or 4 if they are large."
    )
    sampling_strategy: ParamWithDefault[str | float] = define_param(
        default="auto",
        doc='The ratio of the rarest class to each other class in a bag. "auto" is 0.1, with at least 20,000 rows of a '
        "common class, and prefers the rows that a pilot model finds hard. A number samples each class uniformly.",
    )
    bootstrap: ParamWithDefault[bool] = define_param(
        default=False, doc="Whether to use plain bagging: sample with replacement, and do not balance the classes."
    )
    voting: ParamWithDefault[str] = define_param(
        default="soft",
        doc='"soft" averages probabilities. "hard" counts one vote per bag, and the rarer class wins a tie.',
    )

    def validate_params(self) -> None:
        super().validate_params()
        options = self.options
        check_flag("bootstrap", options.bootstrap)
        check_choice("voting", options.voting, ("soft", "hard"))
        check_integer("n_estimators", 2 if options.n_estimators is None else options.n_estimators, 1, 1000)
        if options.sampling_strategy != "auto":
            check_number('sampling_strategy, if not "auto",', options.sampling_strategy, 0, 1, excludes_minimum=True)
            if options.bootstrap:
                raise ImbalSparkError("bootstrap=True does not balance the classes. Remove it, or sampling_strategy.")
        if isinstance(options.estimator, str):
            check_choice("estimator", options.estimator, ESTIMATOR_NAMES)
            for name, value in (options.estimator_params or {}).items() if options.estimator == "linear" else ():
                check_choice("parameter of the linear base learner:", name, ["C"])
                check_number(name, value, excludes_minimum=True)
            if options.estimator == "neural_network" and options.estimator_params:
                raise ImbalSparkError('estimator="neural_network" has no parameters. Remove estimator_params.')
        elif not _is_sklearn_classifier(options.estimator):
            raise ImbalSparkError(
                f"estimator must be one of {ESTIMATOR_NAMES} or a scikit-learn classifier, not {options.estimator!r}."
            )
        if options.loss == "focal" and options.estimator not in _SMOOTH_ESTIMATORS:
            raise ImbalSparkError('loss="focal" needs estimator="lightgbm", "neural_network", "linear" or "auto".')
        if options.monotone_constraints and options.estimator not in ("auto", "lightgbm"):
            raise ImbalSparkError('monotone_constraints needs estimator="lightgbm" or "auto".')

    def _fit_model(self, training_set: TrainingSet) -> "BalancedBaggingModel":
        table, encoder = training_set.table, training_set.get_encoder(keeps_rare_levels=True)
        options, counts = self.options, table.counts.real_by_class
        if not counts.all():
            raise ImbalSparkError(f"Class {table.classes[counts.argmin()]!r} has only synthetic rows. Add real ones.")
        ratio = 0 if options.bootstrap else None if options.sampling_strategy == "auto" else options.sampling_strategy
        width = len(encoder.source_names) + count_encoded_columns(encoder.level_counts, len(counts))
        max_rows = self._get_max_rows(width, len(counts))
        is_smooth = options.estimator in _SMOOTH_ESTIMATORS and options.voting == "soft"
        plan = BagSamplingPlan.from_class_counts(counts, options.n_estimators, ratio, max_rows, width, is_smooth)
        gamma, constraints = self._resolve_gamma(table.classes), self._resolve_constraints(table, encoder)
        config = BaseLearnerConfig(
            options.estimator, options.estimator_params or {}, gamma, plan, encoder.level_counts, constraints
        )
        if "lightgbm" in config.learner_types:
            self._validate_lightgbm_params(table, encoder)
            reject_large_model(config.estimate_boosting_bytes(), plan.bag_count)
        with track_phase(table.spark, "train bags"):
            validate_executors(table.spark, config)
        sampler, statistics = None, None
        if ratio is None and config.supports_hard_examples:
            sample = training_set.sample_rows(encoder, min(PILOT_SAMPLE_ROWS, max_rows))
            statistics = summarize_batch(sample, encoder, table.profile.original_sizes.real_by_class)
            with track_phase(table.spark, "fit the pilot model"):
                sampler = HardExampleSampler.from_sample(sample[sample.is_real], counts, config, options.random_state)
        train_with_config = partial(train_bags, training_set, encoder, bootstrap=options.bootstrap, sampler=sampler)
        holdout_bags, holdout_weights = [], table.profile.weights.real_by_class
        if table.has_time_holdout and plan.oob_bags_per_row:
            with track_phase(table.spark, "train bags on the early rows"):
                late_counts, holdout_weights = count_late_rows(table)
                early_config = replace(config, plan=plan.restrict_to_early_rows(counts, late_counts))
                holdout_bags = train_with_config(early_config, holds_out_late_rows=True)
            # The calibration is that of these bags, so the final ones must have the same capacity.
            config = config.copy_iteration_count([bag.base_learners for bag in holdout_bags])
        with track_phase(table.spark, "train bags"):
            bags = train_with_config(config)

        is_hard, notes = options.voting == "hard", []
        if is_hard and (criteria := set(self.get_threshold_criterion().specified_params) - {"threshold"}):
            is_hard = False
            notes.append(f'{criteria.pop()} requires probabilities, so the vote is soft instead of voting="hard".')
        if synthetic_count := table.counts.synthetic.sum():
            notes.append(f"{synthetic_count:,} synthetic rows were excluded: the bags balance the classes.")
        class_order = create_uncalibrated_rule(table, None).class_order_by_rarity
        predictor, holdout, importances = fit_voting_predictor(
            config, bags, holdout_bags or bags, holdout_weights, is_hard, class_order
        )
        if training_set.is_trial:
            return self._initialize_model(BalancedBaggingModel(), scorer=Scorer(encoder, predictor))
        smoothing = 0.02 if is_hard else 1e-9
        rule = self._fit_decision_rule(
            table, holdout, bags[0].class_counts, smoothing, uses_raw_scores=is_hard, notes=notes
        )
        statistics = statistics or bags[0].statistics or FeatureStatistics({}, {})
        bag_counts = [bag.class_counts.tolist() for bag in bags]
        return self._initialize_model(
            BalancedBaggingModel(),
            decision_rule_=rule,
            scorer=Scorer(encoder, predictor, importances, statistics.summary),
            bag_counts_=bag_counts,
            _column_roles=table.describe_columns(statistics),
        )


def _is_sklearn_classifier(estimator: Any) -> bool:
    from sklearn.base import RegressorMixin

    has_methods = all(hasattr(estimator, method) for method in ("get_params", "fit", "predict"))
    return has_methods and not isinstance(estimator, type | RegressorMixin)


def fit_voting_predictor(
    config: BaseLearnerConfig,
    bags: list[Bag],
    holdout_bags: list[Bag],
    class_weights: Array,
    is_hard: bool,
    class_order_by_rarity: list[int],
) -> tuple[VotingPredictor, TrainingBatch, Array]:
    """Return the vote of `bags`, and from `holdout_bags` the scored out-of-bag rows and the permutation importances.

    The weights of the rows sum to `class_weights`.
    """
    votes = TrainingBatch.concatenate_batches([bag.oob_rows for bag in holdout_bags])
    votes = votes[np.argsort(votes.random_keys, kind="stable")]
    starts, probabilities = find_run_starts(votes.random_keys), votes.x.astype(float)

    def average_by_row(values: Array) -> Array:
        return (np.add.reduceat(values, starts).T / np.diff(starts, append=len(values))).T if len(starts) else values

    rows, weights = votes[starts], np.add.reduceat(votes.weights, starts) if len(starts) else votes.weights
    rows = replace(rows, weights=weights).scale_class_weights(class_weights)
    learner_weights = fit_learner_weights(
        config.learner_types, average_by_row(probabilities), rows.y, rows.weights, config.plan.is_large
    )
    used = np.flatnonzero(learner_weights)
    base_learners = [[bag.base_learners[index] for index in used] for bag in bags]
    predictor = VotingPredictor(base_learners, learner_weights[used], is_hard, class_order_by_rarity)
    scores = predictor.finalize_scores(average_by_row(predictor.compute_bag_vote(probabilities[:, :, used])))
    importances = learner_weights @ np.mean([bag.loss_increases for bag in holdout_bags], axis=0)
    return predictor, replace(rows, x=scores), importances


class BalancedBaggingModel(FeatureModel):
    """A fitted `BalancedBaggingClassifier`. `bag_counts_` has the number of rows of each class in each bag."""

    _stored_attributes: ClassVar[dict[str, str]] = FEATURE_MODEL_ATTRIBUTES | {"bag_counts_": "bag_counts_"}

    def __post_init__(self) -> None:
        self.bag_counts_: list[list[int]]

    @property
    def oob_metrics_(self) -> Metrics | None:
        """The out-of-bag metrics, which are also `metrics_`."""
        return self.metrics_

    def _describe_predictor(self) -> str:
        return f"{len(self.bag_counts_)} bags on {super()._describe_predictor()}"
