"""Selects the decision threshold: the lowest score at which a row is predicted positive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.errors import ImbalSparkError, check_choice, check_number, find_class_index
from imbal_spark.metrics.curves import Curve

UNREACHABLE_THRESHOLD = 2.0  # above every probability, so that no row is predicted positive
MULTICLASS_PARAMS = ("decision_rule", "cost_matrix")
CostMatrix = Sequence[Sequence[float]] | Mapping[Any, Mapping[Any, float]]
_MIN_LOCAL_WEIGHT_SCORES = 20


@dataclass(frozen=True)
class ThresholdCriterion:
    """At most one field may differ from its default. The default maximizes F1, or with more classes macro F1."""

    threshold: float | None = None
    beta: float = 1.0
    min_precision: float | None = None
    min_recall: float | None = None
    alert_rate: float | None = None
    max_false_positive_rate: float | None = None
    costs: Sequence[float | str] | None = None
    decision_rule: str | None = None
    cost_matrix: CostMatrix | None = None

    def __post_init__(self) -> None:
        check_number("beta", self.beta, excludes_minimum=True)
        if len(self.specified_params) > 1:
            raise ImbalSparkError(f"{' and '.join(self.specified_params)} each set the threshold. Specify only one.")
        if self.costs is not None and (not isinstance(self.costs, list | tuple) or len(self.costs) != 2):
            raise ImbalSparkError(
                "costs must be a pair of positive numbers or column names, (false_positive_cost, "
                f"false_negative_cost); got costs={self.costs!r}."
            )
        for cost in self.costs or ():
            if not isinstance(cost, str):
                check_number("costs", cost, excludes_minimum=True)
        if self.decision_rule is not None:
            check_choice("decision_rule", self.decision_rule, ("macro_f1", "balanced", "most_probable"))
        for name in set(self.specified_params) - {"beta", "costs", *MULTICLASS_PARAMS}:
            check_number(name, getattr(self, name), 0, 1)

    @property
    def cost_cols(self) -> list[str | None]:
        """The column of each of the two costs, or None for a constant. It is empty if neither is a column."""
        names = [cost if isinstance(cost, str) else None for cost in self.costs or ()]
        return names if any(names) else []

    def validate_classes(self, classes: list[Any]) -> None:
        if len(classes) > 2 and (names := set(self.specified_params) - set(MULTICLASS_PARAMS)):
            raise ImbalSparkError(
                f"{names.pop()} needs two classes, and the label has {len(classes)}. Remove it, or set decision_rule "
                "or cost_matrix instead."
            )
        self.resolve_cost_matrix(classes)

    def resolve_cost_matrix(self, classes: list[Any]) -> Array | None:
        """Return `cost_matrix` as [true class, predicted class]. In a dict, an omitted error costs 1."""
        if (rows := self.cost_matrix) is None:
            return None
        matrix = (1 - np.eye(len(classes))).astype(object)
        if isinstance(rows, Mapping) and all(isinstance(row, Mapping) for row in rows.values()):
            for true_label, row in rows.items():
                for predicted_label, cost in row.items():
                    labels = true_label, predicted_label
                    matrix[tuple(find_class_index(label, classes, "cost_matrix") for label in labels)] = cost
        elif (matrix := np.array(rows, object)).shape != (len(classes), len(classes)):
            raise ImbalSparkError(
                f"cost_matrix must have a row for each true class and a column for each predicted class, in the order "
                f"{classes[:20]}, or be a dict of dicts by label; got cost_matrix={rows!r}."
            )
        for cost in matrix.ravel():
            check_number("cost_matrix", cost, -np.finfo(float).max.item())
        return matrix.astype(float)

    @property
    def specified_params(self) -> list[str]:
        """The names of the fields that are not None, without `beta` if it is 1."""
        return [name for name, value in vars(self).items() if (value != 1 if name == "beta" else value is not None)]

    def select_threshold(self, scores: Array, is_positive: Array, weights: Array, notes: list[str]) -> float:
        """Return the best threshold for these holdout rows, midway between two scores. Append warnings to `notes`."""
        if self.threshold is not None:
            return float(self.threshold)
        if self.decision_rule == "most_probable":
            return 0.5
        if not is_positive.any() or is_positive.all():
            notes.append("Too few holdout rows to select a threshold, so threshold=0.5.")
            return 0.5
        curve = Curve.from_scores(scores, is_positive, weights)
        tp, fp = curve.true_positives, curve.false_positives
        if self.min_precision is not None:
            index = self._find_min_precision_index(curve, Curve.from_scores(scores, is_positive, weights**2), notes)
        elif self.min_recall is not None:
            index = int(np.argmax(curve.recall >= self.min_recall))
        elif self.alert_rate is not None:
            index = int(np.searchsorted(tp + fp, self.alert_rate * (tp + fp)[-1], side="right")) - 1
        elif self.max_false_positive_rate is not None:
            index = int(np.searchsorted(fp, self.max_false_positive_rate * fp[-1], side="right")) - 1
        elif self.costs is not None:
            index = int(np.argmin(np.append(0, float(self.costs[0]) * fp - float(self.costs[1]) * tp))) - 1
        elif self.decision_rule == "balanced":
            index = int(np.argmax(tp / tp[-1] - fp / fp[-1]))
        elif self.decision_rule == "macro_f1":
            tn, error_weights = fp[-1] - fp, fp + tp[-1] - tp
            index = int(np.argmax(sum(divide_or_default(hits, 2 * hits + error_weights) for hits in (tp, tn))))
        else:
            index = int(np.argmax(tp / (self.beta**2 * tp[-1] + tp + fp)))
        return UNREACHABLE_THRESHOLD if index < 0 else float(np.append(curve.scores, 0)[index : index + 2].mean())

    def _find_min_precision_index(self, curve: Curve, squared_weight_curve: Curve, notes: list[str]) -> int:
        """Return the index of the lowest score whose precision exceeds `min_precision` by a standard error, or -1."""
        p, alert_weights = curve.precision, curve.true_positives + curve.false_positives
        tp_squares, fp_squares = squared_weight_curve.true_positives, squared_weight_curve.false_positives
        # The variance includes one unobserved false positive, whose weight is large if the negatives were sampled.
        # It has the weight of the negatives with similar scores, because hard negatives are sampled more often.
        negative_indices = np.flatnonzero(curve.negative_weights)
        ends = np.maximum(np.arange(len(p)), negative_indices[:_MIN_LOCAL_WEIGHT_SCORES].max())
        unobserved_weight = fp_squares[ends] / curve.false_positives[ends]
        variance = (1 - p) ** 2 * tp_squares + p**2 * (fp_squares + unobserved_weight**2)
        lower_bound = p - divide_or_default(np.sqrt(variance), alert_weights)
        indices = np.flatnonzero((lower_bound >= self.min_precision) & (curve.positive_weights > 0))
        if not len(indices):
            notes.append(
                f"No threshold meets min_precision={self.min_precision:g} (the highest lower bound on precision is "
                f"{lower_bound.max():.2f}), so no row is predicted positive."
            )
        return int(indices.max(initial=-1))
