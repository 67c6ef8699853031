"""The drift of a table from a model's training rows, and the limits beyond which it is a gross change."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from imbal_spark.errors import check_integer, check_number
from imbal_spark.reporting import charts
from imbal_spark.reporting.tables import format_html_table, format_text_table

_PRINTED_COLUMN_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class DriftLimits:
    """The changes that are gross: those of a fault upstream, and not of a season or a small slice. None is no limit.

    Attributes:
        min_rows: With fewer rows, no change is gross.
        max_scale_ratio: The factor by which the median size of a number's nonzero values may grow or shrink.
        max_out_of_range_fraction: The fraction of a number's values that may be far outside its training range.
        max_null_increase: The increase in a column's fraction of nulls. It also limits that of zeros, if a continuous
            column has become 0 in nearly all rows.
        max_unseen_increase: The increase in a category's fraction of levels that the model does not know. It is
            doubled for a category with 250 levels or more.
        max_psi: The population stability index of a column.
        max_alert_ratio: The factor by which the alert rate may grow or shrink.
        ignore_cols: The columns whose changes are never gross.
    """

    min_rows: int = 50
    max_scale_ratio: float | None = 20.0
    max_out_of_range_fraction: float | None = 0.5
    max_null_increase: float | None = 0.5
    max_unseen_increase: float | None = 0.25
    max_psi: float | None = None
    max_alert_ratio: float | None = None
    ignore_cols: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.ignore_cols, str):
            object.__setattr__(self, "ignore_cols", [name.strip() for name in self.ignore_cols.split(",")])
        check_integer("min_rows", self.min_rows)
        for name in (field.name for field in fields(self) if field.name.startswith("max_")):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, 1 if name.endswith("ratio") else 0)


@dataclass(frozen=True, repr=False, eq=False)
class DriftReport:
    """The result of `compute_drift`. It prints as text, and displays with charts in a notebook.

    An alert is a prediction of the positive class, or with more classes of any but the most common. The score is the
    probability of that. The training figures of the score are those of the holdout, and are NaN if there was none.

    Attributes:
        row_count: The number of rows.
        alert_count: The number of alerts.
        training_alert_rate: The fraction of alerts in training.
        mean_score: The mean score.
        estimated_prior: The fraction of positive rows if a row's features mean what they did in training.
        label_shift_prior: That fraction if instead each class has its features of training. It is much noisier.
        training_prior: The fraction of positive rows in training.
        score_psi: The population stability index of the score.
        scores: The score distribution: the `score` range of each bin, its `fraction` and its `training_fraction`.
        columns: For each input column, by descending `psi`: its `null_fraction` and `unseen_fraction`, their sum in
            training (`training_missing_fraction`), its `mean` and `training_mean`, and its `scale_ratio`.
        histograms: For each input column, a table like `scores`.
        gross_changes: A message for each change beyond the limits.
    """

    row_count: int
    alert_count: int
    training_alert_rate: float
    mean_score: float
    estimated_prior: float
    label_shift_prior: float
    training_prior: float
    score_psi: float
    scores: pd.DataFrame
    columns: pd.DataFrame
    histograms: dict[str, pd.DataFrame]
    gross_changes: list[str]

    @property
    def alert_rate(self) -> float:
        """The fraction of the rows that are alerts."""
        return self.alert_count / self.row_count

    def to_dict(self) -> dict[str, Any]:
        """Return `alert_rate` and the fields other than `histograms`, as JSON values."""
        values = {name: value for name, value in vars(self).items() if name != "histograms"}
        tables = {name: json.loads(values[name].to_json(orient="records")) for name in ("scores", "columns")}
        return {"alert_rate": self.alert_rate, **values, **tables}

    def _list_notes(self) -> list[str]:
        alerts = f"{self.alert_count:,} alerts in {self.row_count:,} rows ({self.alert_rate:.2%}"
        alerts += f"; {self.training_alert_rate:.2%} in training" * pd.notna(self.training_alert_rate)
        priors = (
            f"Estimated prior {self.estimated_prior:.2%}, or {self.label_shift_prior:.2%} if only the class sizes "
            f"changed ({self.training_prior:.2%} in training)."
        )
        return [
            f"{alerts}). Mean score {self.mean_score:.4f}.",
            *[f"{priors} Score PSI {self.score_psi:.3f}."] * pd.notna(self.training_prior),
            *["No column is checked: the model wraps one of Spark ML, or predates format 3 and needs a refit."]
            * self.columns.empty,
            *self.gross_changes,
        ]

    def _build_table(self) -> pd.DataFrame:
        return self.columns.rename(columns=lambda name: name.removesuffix("_fraction").replace("_", " "))

    def __repr__(self) -> str:
        notes = [f"These have the highest PSI of {len(self.columns):,} columns."]
        notes = notes * (len(self.columns) > _PRINTED_COLUMN_COUNT) + self._list_notes()
        return format_text_table("Drift from training", self._build_table()[:_PRINTED_COLUMN_COUNT], notes)

    def _repr_html_(self) -> str:
        histograms = {name: self.histograms[name] for name in self.columns["column"][: charts.MAX_DISTRIBUTIONS]}
        return (
            format_html_table("Drift from training", self._build_table(), self._list_notes())
            + charts.plot_drift("Score distribution", {"score": self.scores}, is_logarithmic=True)
            + charts.plot_drift("The columns with the highest PSI", histograms)
        )
