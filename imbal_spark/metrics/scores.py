"""Classification metrics, computed from partial sums that can be added over any number of batches."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.metrics.curves import Curve
from imbal_spark.reporting.charts import plot_curves
from imbal_spark.reporting.tables import format_html_table, format_text_table

LARGER_IS_BETTER = {
    "average_precision": True,
    "roc_auc": True,
    "brier": False,
    "log_loss": False,
    "g_mean": True,
    "balanced_accuracy": True,
    "mcc": True,
    "precision": True,
    "recall": True,
    "f1": True,
}
_TOP_K_NAMES = ("precision_at_k", "recall_at_k")
GROUP_KEYS = ("rows", "positives", *LARGER_IS_BETTER, *_TOP_K_NAMES)
_MAX_PRINTED_GROUPS = 60
_EPSILON = np.finfo(float).eps


@dataclass(frozen=True)
class Metrics:
    """With two classes, the metrics are those of the positive class. With more, they are macro averages.

    Attributes:
        average_precision: The area under the precision-recall curve. Random scores give the prior.
        roc_auc: The area under the ROC curve. Random scores give 0.5.
        brier: The mean squared error of the probabilities.
        log_loss: The mean negative logarithm of the true class's probability.
        g_mean: The geometric mean of the recalls of all classes.
        balanced_accuracy: The arithmetic mean of the recalls of all classes.
        mcc: The Matthews correlation coefficient of the predictions.
        precision: The fraction of positive predictions that are correct.
        recall: The fraction of positive rows that are predicted positive.
        f1: The harmonic mean of precision and recall.
        per_class: For each class, a dict of `class`, `precision`, `recall`, `f1` and `support`.
        curves: For the positive class, points of the precision-recall curve (`recall`, `precision`) and of the
            calibration curve (`predicted`, `observed`).
        top_k: The number of highest scores, in each group if there are groups, that the next two measure.
        precision_at_k: The fraction of those rows that are positive.
        recall_at_k: The fraction of the positive rows that are among those.
        groups: For each group of `group_cols`, a dict of its values, its `rows`, its `positives` and its metrics.
    """

    average_precision: float
    roc_auc: float
    brier: float
    log_loss: float
    g_mean: float
    balanced_accuracy: float
    mcc: float
    precision: float
    recall: float
    f1: float
    per_class: list[dict[str, Any]]
    curves: dict[str, list[float]] = field(repr=False)
    top_k: int | None = None
    precision_at_k: float | None = None
    recall_at_k: float | None = None
    groups: list[dict[str, Any]] | None = None

    @property
    def by_group(self) -> pd.DataFrame:
        """`groups` as a table."""
        return pd.DataFrame(self.groups)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as JSON values."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def _list_tables(self) -> list[tuple[str, pd.DataFrame, list[str]]]:
        notes = [f"{name}: {self[name]:.4f}" for name in LARGER_IS_BETTER]
        notes += [f"{name} (top_k={self.top_k}): {self[name]:.4f}" for name in _TOP_K_NAMES if self.top_k]
        tables = [("Metrics", pd.DataFrame(self.per_class), notes)]
        if self.groups:
            table = self.by_group.drop(columns=["brier", "log_loss", "g_mean", "balanced_accuracy", "mcc", "f1"])
            notes = [f"These are the first of {len(table):,} groups."] * (len(table) > _MAX_PRINTED_GROUPS)
            tables.append(("Metrics by group", table[:_MAX_PRINTED_GROUPS], notes))
        return tables

    def __repr__(self) -> str:
        return "\n\n".join(format_text_table(*table) for table in self._list_tables())

    def _repr_html_(self) -> str:
        return "".join(format_html_table(*table) for table in self._list_tables()) + plot_curves({"model": self.curves})


@dataclass(frozen=True)
class MetricsAggregator:
    """Computes `Metrics` from a matrix `rows` of: class index, predicted class index, weight, class probabilities."""

    classes: list[Any]
    positive_index: int
    group_count: int = 1  # of the groups that are aggregated separately, which share the budget of bins

    @property
    def ranked_classes(self) -> list[int]:
        """The indices of the classes that have a one-vs-rest curve."""
        return [self.positive_index] if len(self.classes) == 2 else list(range(len(self.classes)))

    @property
    def bin_count(self) -> int:
        return max(64, 8192 // len(self.ranked_classes) // self.group_count)

    def assign_bins(self, scores: Array) -> Array:
        """Return the histogram bin of each score. Bins are equally wide in log odds; bin 0 has the highest scores."""
        p = np.clip(scores, 1e-7, 1 - 1e-7)
        return ((np.log((1 - p) / p) + 16.2) / 32.4 * self.bin_count).astype(np.int64)

    def compute_partial_sums(self, rows: Array) -> Array:
        """Return one vector: Brier and log loss; actual, predicted and correct weight by class; score histograms."""
        y, predicted_class, weights, p = rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2], rows[:, 3:]
        true_class_p, class_count = p[np.arange(len(y)), y], len(self.classes)
        squared_errors = np.einsum("ij,ij->i", p, p) - 2 * true_class_p + 1
        brier = weights @ squared_errors / (2 if class_count == 2 else 1)
        log_loss = -weights @ np.log(np.clip(true_class_p, _EPSILON, 1 - _EPSILON))
        weighted_indices = (y, weights), (predicted_class, weights), (y, weights * (y == predicted_class))
        sums = [np.bincount(indices, values, class_count) for indices, values in weighted_indices]
        for k in self.ranked_classes:
            bins = self.assign_bins(p[:, k])
            sums += [np.bincount(bins, weights * values, self.bin_count) for values in (y == k, y != k, p[:, k])]
        return np.concatenate([[brier, log_loss], *sums])

    def get_histograms(self, sums: Array) -> Array:
        """Return the histograms in `sums`, as [ranked class, (positive weight, negative weight, score sum), bin]."""
        return sums[2 + 3 * len(self.classes) :].reshape(len(self.ranked_classes), 3, self.bin_count)

    def compute_areas(self, rows: Array) -> Array:
        curves = (Curve.from_scores(rows[:, 3 + k], rows[:, 0] == k, rows[:, 2]) for k in self.ranked_classes)
        return np.array([curve.compute_areas() for curve in curves])

    def compute_metrics(self, rows: Array) -> Metrics:
        return self.finalize_metrics(self.compute_partial_sums(rows), self.compute_areas(rows))

    def finalize_metrics(self, sums: Array, areas: Array) -> Metrics:
        """`sums` is the total of `compute_partial_sums`; `areas` is `Curve.compute_areas` for each ranked class."""
        actual, predicted, correct = sums[2 : 2 + 3 * len(self.classes)].reshape(3, -1)
        total, is_present, positives = actual.sum(), actual > 0, actual[self.ranked_classes]
        class_metrics = {
            "precision": divide_or_default(correct, predicted),
            "recall": divide_or_default(correct, actual),
            "f1": divide_or_default(2 * correct, actual + predicted),
        }
        averaged = self.ranked_classes if len(self.classes) == 2 else np.flatnonzero(is_present | (predicted > 0))
        mcc_denominator = np.sqrt(max(0, (total**2 - predicted @ predicted) * (total**2 - actual @ actual)))
        return Metrics(
            average_precision=_compute_mean(divide_or_default(areas[:, 0], positives, np.nan)),
            roc_auc=_compute_mean(divide_or_default(areas[:, 1], positives * (total - positives), np.nan)),
            brier=float(sums[0] / total),
            log_loss=float(sums[1] / total),
            g_mean=float(np.prod(class_metrics["recall"][is_present] ** (1 / is_present.sum()))),
            balanced_accuracy=_compute_mean(class_metrics["recall"][is_present]),
            mcc=float(divide_or_default(correct.sum() * total - predicted @ actual, mcc_denominator)),
            precision=_compute_mean(class_metrics["precision"][averaged]),
            recall=_compute_mean(class_metrics["recall"][averaged]),
            f1=_compute_mean(class_metrics["f1"][averaged]),
            per_class=[
                {
                    "class": label,
                    **{name: float(values[k]) for name, values in class_metrics.items()},
                    "support": round(actual[k]),
                }
                for k, label in enumerate(self.classes)
            ],
            curves=_compute_curve_points(*self.get_histograms(sums)[self.ranked_classes.index(self.positive_index)]),
        )


def _compute_mean(values: Array) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if len(valid_values) else float("nan")


def _compute_curve_points(positives: Array, negatives: Array, score_sums: Array) -> dict[str, list[float]]:
    """Return at most 200 points of the precision-recall curve and 10 of the calibration curve, from histograms."""
    curve = Curve(score_sums, positives, negatives)
    _, indices = np.unique(np.ceil(curve.recall * 200), return_index=True)
    indices = indices[curve.true_positives[indices] > 0]
    # Each calibration point covers a tenth of the expected positives, so that their relative errors are similar.
    deciles = np.minimum(9, divide_or_default(10 * (np.cumsum(score_sums) - score_sums), score_sums.sum())).astype(int)
    totals, observed, expected = (np.bincount(deciles, sums) for sums in (positives + negatives, positives, score_sums))
    return {
        "recall": curve.recall[indices].tolist(),
        "precision": curve.precision[indices].tolist(),
        "predicted": divide_or_default(expected, totals)[totals > 0].tolist(),
        "observed": divide_or_default(observed, totals)[totals > 0].tolist(),
    }
