"""The models that the train job fits, and the strategies that `compare` applies to them."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyspark.ml import Estimator, Pipeline

from imbal_spark.classifiers.bagging.classifier import BalancedBaggingClassifier
from imbal_spark.classifiers.base import FeatureClassifier
from imbal_spark.classifiers.boosted import BoostedClassifier
from imbal_spark.classifiers.calibrated import UNCALIBRATED_PARAMS, CalibratedClassifier, calibrate_externally
from imbal_spark.classifiers.logistic import FocalLogisticRegression
from imbal_spark.classifiers.resampled import ResampledClassifier
from imbal_spark.data.column_types import CLASS_WEIGHT_COL
from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.ml.class_weighter import ClassWeighter
from imbal_spark.sampling.base import Sampler

MODELS: dict[str, type[FeatureClassifier]] = {
    "bagging": BalancedBaggingClassifier,
    "linear": FocalLogisticRegression,
    "boosted": BoostedClassifier,
}
MODEL_STRATEGIES = ("none", "threshold", "class_weight", "focal", "bagging")  # those that use no sampler
_BASELINE_PARAMS: dict[str, dict[str, Any]] = {"linear": {"gamma": 0.0, "alpha": None}, "boosted": {}}


def build_estimator(kind: str, params: dict[str, Any], samplers: list[Sampler]) -> Any:
    """Return the estimator of a config's [model] table. It is calibrated on rows that `samplers` do not see."""
    check_choice("model.kind", kind, MODELS)
    if kind == "bagging" and any(step.sampling_type == "over" for sampler in samplers for step in sampler.list_steps()):
        raise ImbalSparkError(
            "Bagging balances its own bags and ignores synthetic rows. "
            'Remove that step, or set model.kind to "boosted" or "linear".'
        )
    needs_wrapper = (samplers or kind == "boosted") and params.get("calibrate") is not False
    wrapper_params = {name: params[name] for name in ["holdout"] if needs_wrapper and name in params}
    (
        classifier := MODELS[kind](**{n: value for n, value in params.items() if n not in wrapper_params})
    ).validate_params()
    if not needs_wrapper:
        return _add_samplers(samplers, classifier)
    (wrapper := calibrate_externally(classifier, partial(_add_samplers, samplers), **wrapper_params)).validate_params()
    return wrapper


def _add_samplers(samplers: list[Sampler], classifier: Any) -> Any:
    return ResampledClassifier(sampler=samplers, classifier=classifier) if samplers else classifier


@dataclass(frozen=True)
class Candidate:
    """One strategy applied to one learner."""

    learner: str
    strategy: str
    sampler: Sampler | None
    model: dict[str, Any] = field(default_factory=dict)  # for a built-in learner, the [model] table of a config
    user_estimator: Estimator[Any] | None = None

    @property
    def name(self) -> str:
        return f"{self.learner} + {self.strategy}"

    @staticmethod
    def from_strategy(
        learner: str, user_estimator: Any, strategy: str, sampler: Sampler | None, label_col: str
    ) -> "Candidate | None":
        """Return None if `strategy` cannot be applied to `user_estimator`."""
        if user_estimator is None:
            strategy_params: dict[str, dict[str, Any]] = {
                "none": {"calibrate": False},
                "class_weight": {"alpha": "balanced"},
                "focal": {"gamma": 2.0} if learner == "linear" else {"loss": "focal"},
            }
            model = {"kind": learner, **_BASELINE_PARAMS[learner], **strategy_params.get(strategy, {})}
            if strategy == "bagging":
                model = {"kind": "bagging", "estimator": "linear" if learner == "linear" else "auto"}
            return Candidate(learner, strategy, sampler, model)
        if strategy == "class_weight" and (
            name := next(filter(user_estimator.hasParam, ("weightCol", "weight_col")), None)
        ):
            weighted_estimator = user_estimator.copy({user_estimator.getParam(name): CLASS_WEIGHT_COL})
            user_estimator = Pipeline(stages=[ClassWeighter(label_col=label_col), weighted_estimator])
        elif strategy in ("class_weight", "focal", "bagging"):
            return None
        return Candidate(learner, strategy, sampler, user_estimator=user_estimator)

    def build_base_estimator(self, common_params: dict[str, Any]) -> Any:
        """Return the learner alone, because `compare` resamples and calibrates for all candidates alike."""
        params = {**self.model, **common_params, **UNCALIBRATED_PARAMS}
        return self.user_estimator or MODELS[params.pop("kind")](**params)

    def build_estimator(self, common_params: dict[str, Any], threshold_params: dict[str, Any]) -> Any:
        """Return the learner with its strategy, ready to fit."""
        samplers = [self.sampler] if self.sampler else []
        threshold_params = {} if self.strategy == "none" else threshold_params
        if not self.user_estimator:
            params = {**self.model, **common_params, **threshold_params}
            return build_estimator(params.pop("kind"), params, samplers)
        estimator = _add_samplers(samplers, self.user_estimator)
        if self.strategy == "none":
            return estimator
        columns: dict[str, Any] = {name: common_params.get(name) for name in ("label_col", "group_cols", "time_col")}
        return CalibratedClassifier(estimator, **columns, **threshold_params)
