"""The result of `compare`, and the rule that selects its recommendation."""

from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import Any

import pandas as pd

from imbal_spark.inference.role_table import ColumnRoleTable
from imbal_spark.model_selection.candidates import Candidate
from imbal_spark.reporting import charts
from imbal_spark.reporting.tables import format_html_table, format_text_table

METRIC_NAMES = [
    "average_precision",
    "roc_auc",
    "brier",
    "precision",
    "recall",
    "f1",
    "balanced_accuracy",
    "g_mean",
    "mcc",
    "log_loss",
]
_LOSS_NAMES = ("brier", "log_loss")
_MAX_DEFICIT, _MAX_RELATIVE_DEFICIT = 0.02, 0.05  # a candidate within both limits of the best is nearly as good


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as a table, and shows charts in a notebook.

    Attributes:
        candidates: The learners with their strategies, from the simplest to the most complex.
        folds: The metrics and the seconds of each candidate in each fold.
        curves: The precision-recall and calibration curves of each candidate, over all folds.
        null_auc_standard_error: The standard error of the ROC AUC of random scores.
        common_params: The column parameters and the seed of all candidates.
        threshold_params: The parameters that select the threshold.
        column_roles: The role of each column, with its features and its reason.
        metric: The metric that ranks the candidates.
    """

    candidates: list[Candidate]
    folds: pd.DataFrame
    curves: dict[str, dict[str, list[float]]]
    null_auc_standard_error: float
    common_params: dict[str, Any]
    threshold_params: dict[str, Any]
    column_roles: ColumnRoleTable = field(default_factory=ColumnRoleTable)
    metric: str = "average_precision"

    @cached_property
    def table(self) -> pd.DataFrame:
        """The means and standard deviations over the folds, the best in `metric` first."""
        grouped, names = self.folds.groupby("candidate", sort=False), [*METRIC_NAMES, "seconds"]
        table = grouped[["learner", "strategy"]].first().join(grouped[names].mean())
        table = table.join(grouped[names].std().add_suffix("_std"))
        return table.sort_values(self.metric, ascending=self.metric in _LOSS_NAMES, kind="stable")

    @property
    def has_signal(self) -> bool:
        """Whether any candidate ranks the rows significantly better than random scores."""
        return bool(self.table.roc_auc.max() > 0.5 + 3.5 * self.null_auc_standard_error)

    @cached_property
    def recommended(self) -> Candidate:
        """The simplest candidate that the folds show to be nearly as good as the best.

        A threshold changes no ranking or probability, so "none" must also be nearly as good as "threshold" in F1.
        """
        names = self._eligible_names
        candidates = [candidate for candidate in self.candidates if candidate.name in names]
        if not self.has_signal:
            return self.candidates[0]
        is_nearly_best = self._is_nearly_as_good(self.metric, names[0])

        def needs_tuning(candidate: Candidate) -> bool:
            tuned_name = f"{candidate.learner} + threshold"
            is_tunable = candidate.strategy == "none" and is_nearly_best.get(tuned_name, False)
            return bool(is_tunable and not self._is_nearly_as_good("f1", tuned_name)[candidate.name])

        return next((c for c in candidates if is_nearly_best[c.name] and not needs_tuning(c)), candidates[0])

    @property
    def _eligible_names(self) -> list[str]:
        """The candidates from the best. "none" applies no threshold parameter, so it is omitted if one is set."""
        tuned_names = list(self.table.index[self.table.strategy != "none"])
        has_criterion = self.threshold_params.keys() - {"pos_label", "holdout"}
        return tuned_names if has_criterion and tuned_names else list(self.table.index)

    @property
    def verdict(self) -> str:
        """The recommendation and its reason, as text."""
        candidate, best_name, scores = self.recommended, self._eligible_names[0], self.table[self.metric]
        if not self.has_signal:
            return "Do nothing: no candidate ranks these rows better than chance, so no strategy can help."
        advice = (
            f"Do nothing: use the {candidate.learner} learner as it is"
            if candidate.strategy == "none"
            else f"Use {candidate.name}"
        )
        rank = (
            "the best"
            if best_name == candidate.name
            else f"nearly as good as the best, {best_name} at {scores[best_name]:.3f}"
        )
        return f"{advice}. Its {self.metric.replace('_', ' ')}, {scores[candidate.name]:.3f}, is {rank}."

    @property
    def estimator(self) -> Any:
        """The recommended candidate, ready to fit."""
        return self.recommended.build_estimator(self.common_params, self.threshold_params)

    def to_dict(self) -> dict[str, Any]:
        """Return the recommendation, `table` and `folds` as JSON values."""
        tables = {"ranking": self.table.reset_index().to_dict("records"), "folds": self.folds.to_dict("records")}
        return {"verdict": self.verdict, "recommended": self.recommended.name, **tables}

    def _is_nearly_as_good(self, metric: str, reference_name: str) -> pd.Series:
        """Return, by candidate, whether its mean deficit is small even if it is one standard error larger."""
        scores = self.folds.pivot(index="fold", columns="candidate", values=metric)
        deficits = scores.rsub(scores[reference_name], axis=0) * (-1 if metric in _LOSS_NAMES else 1)
        limit = min(_MAX_DEFICIT, _MAX_RELATIVE_DEFICIT * abs(scores[reference_name].mean()))
        return deficits.mean() + deficits.sem().fillna(0) <= limit

    def _format_summary(self) -> tuple[str, pd.DataFrame]:
        table, columns = self.table, {}
        for name in dict.fromkeys([self.metric, *METRIC_NAMES[:5]]):
            pairs, digits = zip(table[name], table[f"{name}_std"]), 4 if name in _LOSS_NAMES else 3
            columns[name] = [f"{mean:.{digits}f} ± {deviation:.3f}" for mean, deviation in pairs]
        frame = pd.DataFrame({"candidate": table.index, **columns, "seconds": [f"{s:.1f}" for s in table.seconds]})
        return f"Mean ± standard deviation over {self.folds.fold.nunique()} folds", frame

    def __repr__(self) -> str:
        return format_text_table(*self._format_summary(), [self.verdict])

    def _repr_html_(self) -> str:
        table, name = self.table, self.recommended.name
        plotted_names = dict.fromkeys(
            [name, table.index[0], *(c.name for c in self.candidates if c.strategy == "none")]
        )
        title = f"{self.metric.replace('_', ' ').capitalize()}, with the recommendation in orange"
        return (
            f"<p><b>{escape(self.verdict)}</b></p>{format_html_table(*self._format_summary(), [])}"
            + charts.plot_bars(title, table[self.metric], table[f"{self.metric}_std"], name)
            + charts.plot_curves({name: self.curves[name] for name in plotted_names})
        )
