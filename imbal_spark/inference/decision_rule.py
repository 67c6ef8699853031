"""The last step of every classifier: from raw scores to probabilities and predicted classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.calibrator import Calibrator
from imbal_spark.inference.class_gains import fit_balanced_scales, fit_macro_f1_gains
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.threshold import ThresholdCriterion
from imbal_spark.metrics.curves import Curve
from imbal_spark.metrics.scores import Metrics, MetricsAggregator

_TABLE_STEPS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class DecisionRule:
    """Raw scores and probabilities are [row, class], in the order of `classes`."""

    classes: list[Any]
    label_type: str  # the Spark SQL type of the prediction column
    class_order_by_rarity: list[int]  # class indices, the rarest first
    positive_index: int
    calibrator: Calibrator | None = None
    threshold: float | None = None  # with two classes; None predicts the most probable one
    uses_raw_scores: bool = False  # without a threshold, predict the highest raw score instead: a majority vote
    metrics: Metrics | None = None
    notes: list[str] = field(default_factory=list)
    label_col: str | None = None
    # With several classes, the prediction maximizes probability * scale - offset, or minimizes the expected cost.
    class_scales: Array | None = None
    class_offsets: Array | None = None
    cost_matrix: Array | None = None  # [true class, predicted class]
    # With two classes, the false positive cost and the false negative cost may differ by row.
    cost_cols: list[str | None] = field(default_factory=list)
    default_costs: Array | None = None  # for a cost that has no column, and for a null
    # What another threshold needs. They are None before format 3, and if no rows were held out.
    criterion: ThresholdCriterion | None = None
    holdout: HoldoutPredictions | None = None

    @property
    def alert_class_indices(self) -> list[int]:
        """The positive class, or with more than two classes all but the most common."""
        return [self.positive_index] if len(self.classes) == 2 else self.class_order_by_rarity[:-1]

    def drop_holdout(self) -> "DecisionRule":
        """Return a copy for the executors, which only predict."""
        return replace(self, holdout=None)

    def compute_probabilities(self, raw_scores: Array) -> Array:
        return self.calibrator.calibrate_scores(raw_scores) if self.calibrator else raw_scores

    def predict_class_indices(self, raw_scores: Array, probabilities: Array, costs: Array) -> Array:
        """Return the index of each row's predicted class. Without a threshold, ties resolve to the rarer class.

        `costs` has the values of `cost_cols`, as [row, cost], with NaN for a null or a constant.
        """
        positive_index, order = self.positive_index, self.class_order_by_rarity
        scores, gains = probabilities[:, positive_index], raw_scores if self.uses_raw_scores else probabilities
        if self.threshold is not None:
            return np.where(scores >= self.threshold, positive_index, 1 - positive_index)
        if self.default_costs is not None:
            false_positive_costs, false_negative_costs = np.where(np.isnan(costs), self.default_costs, costs).T
            is_positive = scores * false_negative_costs > (1 - scores) * false_positive_costs
            return np.where(is_positive, positive_index, 1 - positive_index)
        if self.cost_matrix is not None:
            gains = -probabilities @ self.cost_matrix
        elif self.class_scales is not None:
            gains = probabilities * self.class_scales - self.class_offsets
        return np.array(order)[gains[:, order].argmax(axis=1)]

    def fit_calibrator(
        self, holdout: HoldoutPredictions, log_prior_ratio: Array, smoothing: float = 1e-15
    ) -> "DecisionRule":
        """Return a copy with a calibrator. See `Calibrator.fit` for the parameters."""
        calibrator = Calibrator.fit(holdout.raw_scores, holdout.y, holdout.weights, smoothing, log_prior_ratio)
        return replace(self, calibrator=calibrator)

    def tune_threshold(self, holdout: HoldoutPredictions, criterion: ThresholdCriterion) -> "DecisionRule":
        """Return a copy that predicts as `criterion` specifies, with its metrics on `holdout`."""
        notes = list(self.notes)
        rule = replace(self, threshold=None, class_scales=None, class_offsets=None, cost_matrix=None, notes=notes)
        rule = replace(rule, cost_cols=[], default_costs=None, criterion=criterion)
        rule = replace(rule, **self._fit_decision_fields(holdout, criterion, notes))
        if not len(holdout.y):
            return replace(rule, metrics=None, holdout=None)
        metrics = MetricsAggregator(self.classes, self.positive_index).compute_metrics(rule.build_metric_rows(holdout))
        return replace(rule, metrics=metrics, holdout=holdout.compress_rows())

    def change_criterion(self, criterion: ThresholdCriterion, medians: Mapping[str, float]) -> "DecisionRule":
        """Return a copy that is tuned on the stored holdout. `medians` replace the cost columns that this lacks."""
        criterion.validate_classes(self.classes)
        if not self.calibrator and (criterion.cost_cols or criterion.cost_matrix is not None):
            raise ImbalSparkError("Expected costs need true probabilities. Call refit_calibration(rows) first.")
        if criterion.threshold is not None and not self.holdout:
            return replace(self, threshold=criterion.threshold, criterion=criterion, metrics=None, notes=[])
        holdout, has_costs = self._get_holdout(), True
        costs = np.full(holdout.costs.shape, np.nan)
        for index, name in enumerate(criterion.cost_cols):
            if name and name in self.cost_cols:
                costs[:, index] = holdout.costs[:, self.cost_cols.index(name)]
            elif name in medians:
                costs[:, index], has_costs = medians[str(name)], False
            elif name:
                raise ImbalSparkError(
                    f'The cost column "{name}" was not a numeric feature in training. Fit again with '
                    f"costs={criterion.costs!r}."
                )
        rule = replace(self, notes=[]).tune_threshold(replace(holdout, costs=costs), criterion)
        return rule if has_costs else replace(rule, metrics=None)

    def build_threshold_table(self) -> pd.DataFrame:
        if len(self.classes) != 2:
            raise ImbalSparkError(f"A threshold needs two classes, and the label has {len(self.classes)}.")
        holdout = self._get_holdout()
        scores = self.compute_probabilities(holdout.raw_scores)[:, self.positive_index]
        curve = Curve.from_scores(scores, holdout.y == self.positive_index, holdout.weights)
        alert_weights, false_positives = curve.true_positives + curve.false_positives, curve.false_positives
        alert_rates = alert_weights / alert_weights[-1]
        table = pd.DataFrame(
            {
                "threshold": (curve.scores + np.append(curve.scores[1:], 0)) / 2,
                "precision": curve.precision,
                "recall": curve.recall,
                "alert_rate": alert_rates,
                "false_positive_rate": divide_or_default(false_positives, false_positives[-1]),
            }
        )
        steps = (curve.recall, _TABLE_STEPS), (alert_rates, _TABLE_STEPS), (alert_rates, alert_rates[0] ** _TABLE_STEPS)
        indices = np.concatenate([np.searchsorted(values, targets) for values, targets in steps])
        if self.threshold is not None and (own_index := (curve.scores >= self.threshold).sum() - 1) >= 0:
            table.loc[own_index, "threshold"], indices = self.threshold, np.append(indices, own_index)
        return table.iloc[np.unique(np.minimum(indices, len(table) - 1))].reset_index(drop=True)

    def _get_holdout(self) -> HoldoutPredictions:
        if not self.holdout:
            raise ImbalSparkError(
                "This model stores no holdout scores, because it held out no rows or has an earlier format. Call "
                "refit_calibration(rows) with labeled rows that are new to it, or fit again."
            )
        return self.holdout

    def _fit_decision_fields(
        self, holdout: HoldoutPredictions, criterion: ThresholdCriterion, notes: list[str]
    ) -> dict[str, Any]:
        probabilities, y, weights = self.compute_probabilities(holdout.raw_scores), holdout.y, holdout.weights
        if self.uses_raw_scores and not criterion.specified_params:
            return {}
        if criterion.cost_matrix is not None:
            return {"cost_matrix": criterion.resolve_cost_matrix(self.classes)}
        if criterion.cost_cols:
            default_costs = [
                _compute_mean_cost(cost, values, weights) if isinstance(cost, str) else cost
                for cost, values in zip(criterion.costs or (), holdout.costs.T)
            ]
            return {"cost_cols": criterion.cost_cols, "default_costs": np.array(default_costs, float)}
        if len(self.classes) == 2:
            scores = probabilities[:, self.positive_index]
            return {"threshold": criterion.select_threshold(scores, y == self.positive_index, weights, notes)}
        if criterion.decision_rule == "most_probable":
            return {}
        if not len(y):
            notes.append("There are no holdout rows to tune decision_rule on, so the most probable class is predicted.")
            return {}
        if criterion.decision_rule == "balanced":
            scales, offsets = fit_balanced_scales(probabilities, y, weights), np.zeros(len(self.classes))
        else:
            scales, offsets = fit_macro_f1_gains(probabilities, y, weights)
        return {"class_scales": scales, "class_offsets": offsets}

    def build_metric_rows(self, holdout: HoldoutPredictions) -> Array:
        """Return the matrix that `MetricsAggregator` takes."""
        probabilities = self.compute_probabilities(holdout.raw_scores)
        predicted_classes = self.predict_class_indices(holdout.raw_scores, probabilities, holdout.costs)
        return np.column_stack([holdout.y, predicted_classes, holdout.weights, probabilities])


def _compute_mean_cost(name: str, values: Array, weights: Array) -> float:
    if not (is_valid := np.isfinite(values)).any():
        raise ImbalSparkError(f'The cost column "{name}" has no finite value in the {len(values):,} holdout rows.')
    return float(np.average(values[is_valid], weights=weights[is_valid]))
