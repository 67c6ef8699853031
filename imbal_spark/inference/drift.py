"""Measures drift from partial sums, which can be added over any number of batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.distributions import MAX_BIN_COUNT, ColumnDistribution, count_by_bin, summarize_inputs
from imbal_spark.inference.drift_report import DriftLimits, DriftReport
from imbal_spark.inference.encoder import MAX_LEVELS
from imbal_spark.inference.scorer import Scorer

_SCORE_EDGES = np.array([1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9])
_LOG_RATIO_EDGES = np.linspace(-6, 6, 121)  # log10 of a value's size over the median size in training
_MIN_OCCUPIED_RATIO_BINS = 3  # a column that is constant within a slice, such as its month, has no scale
_RANGE_MARGIN = 3  # in widths of the training range, so that a counter or a trend may continue
_MIN_ZERO_FILL_FRACTION = 0.99
_MIN_RENAMED_FRACTION = 0.05  # of a level that has vanished, and of the unknown levels that have replaced it
_PSI_FLOOR = 1e-4
_COLUMN_WIDTHS = (4, MAX_BIN_COUNT, len(_LOG_RATIO_EDGES) - 1)
_TABLE_COLUMNS = [
    *("column", "psi", "null_fraction", "unseen_fraction", "training_missing_fraction"),
    *("mean", "training_mean", "scale_ratio"),
]


@dataclass(frozen=True)
class DriftAggregator:
    """Without a `scorer` that has a summary, only the score is measured."""

    rule: DecisionRule
    scorer: Scorer | None

    @property
    def _distributions(self) -> dict[str, ColumnDistribution]:
        return self.scorer.summary.distributions if self.scorer and self.scorer.summary else {}

    def compute_partial_sums(self, columns: Sequence[pd.Series], raw_scores: Array, costs: Array) -> Array:
        """Return one vector: the alert count, the score sum, the score histogram, and the sums of each column."""
        scores, is_alert = self._find_alerts(raw_scores, costs)
        sums = np.zeros((len(self._distributions), sum(_COLUMN_WIDTHS)))
        if self.scorer and self._distributions:
            for x in self.scorer.iter_matrices(columns):
                values = summarize_inputs(self.scorer.encoder, x)
                sums += [_sum_column(values[name], expected) for name, expected in self._distributions.items()]
            sums[:, 0] = [column.isna().sum() for column in columns]
        return np.concatenate([[is_alert.sum(), scores.sum()], count_by_bin(scores, _SCORE_EDGES)[:-1], sums.ravel()])

    def build_report(self, sums: Array | int, limits: DriftLimits) -> DriftReport:
        """`sums` is the total of `compute_partial_sums`, which is 0 for no rows."""
        if not isinstance(sums, np.ndarray):
            raise ImbalSparkError("Drift cannot be computed on a table with no rows.")
        (alert_count, score_sum), score_counts, column_sums = np.split(sums, [2, len(_SCORE_EDGES) + 3])
        row_count, rows, histograms, changes = int(score_counts.sum()), [], {}, []
        for name in limits.ignore_cols if self._distributions else ():
            check_choice("feature column in ignore_cols:", name, self._distributions)
        for (name, expected), values in zip(self._distributions.items(), column_sums.reshape(-1, sum(_COLUMN_WIDTHS))):
            assert self.scorer
            levels, derivation = self.scorer.encoder.levels.get(name), self.scorer.encoder.derivation
            is_quantity = levels is None and name not in derivation.text_features
            drift = _ColumnDrift(name, expected, levels, is_quantity, values, row_count)
            rows.append(drift.build_row())
            histograms[name] = drift.build_histogram()
            changes += [] if name in limits.ignore_cols else list(drift.iter_gross_changes(limits))[:1]

        training_fractions, class_means, prior, training_alert_rate = self._summarize_holdout()
        alert_rate, mean_score = alert_count / row_count, score_sum / row_count
        estimates = divide_or_default(
            np.array([mean_score * prior, mean_score - class_means[0]]),
            np.array([class_means @ [1 - prior, prior], class_means[1] - class_means[0]]),
            np.nan,
        )
        estimated_prior, label_shift_prior = estimates.clip(0, 1).tolist()
        # One pseudo-count keeps a slice that is too small to expect an alert within the limit.
        alert_ratio = (alert_count + 1) / (training_alert_rate * row_count + 1)
        if _exceeds_limit(max(alert_ratio, 1 / alert_ratio), limits.max_alert_ratio):
            changes.append(
                f"The alert rate is {alert_rate:.2%}, and was {training_alert_rate:.2%} in training "
                f"(max_alert_ratio={limits.max_alert_ratio:g})."
            )
        score_bins = [f"to {edge:g}" for edge in (*_SCORE_EDGES, 1)]
        return DriftReport(
            row_count=row_count,
            alert_count=int(alert_count),
            training_alert_rate=training_alert_rate,
            mean_score=float(mean_score),
            estimated_prior=estimated_prior,
            label_shift_prior=label_shift_prior,
            training_prior=prior,
            score_psi=_compute_psi(score_counts / row_count, training_fractions),
            scores=_build_histogram("score", score_bins, score_counts / row_count, training_fractions),
            columns=pd.DataFrame(rows, columns=_TABLE_COLUMNS).sort_values("psi", ascending=False, ignore_index=True),
            histograms=histograms,
            gross_changes=changes if row_count >= limits.min_rows else [],
        )

    def _find_alerts(self, raw_scores: Array, costs: Array) -> tuple[Array, Array]:
        """Return each row's probability of an alert class, and whether one is predicted."""
        probabilities, indices = self.rule.compute_probabilities(raw_scores), self.rule.alert_class_indices
        predicted_indices = self.rule.predict_class_indices(raw_scores, probabilities, costs)
        return probabilities[:, indices].sum(axis=1), np.isin(predicted_indices, indices)

    def _summarize_holdout(self) -> tuple[Array, Array, float, float]:
        """Return its fraction by score bin, its (negative, positive) mean scores, its prior and its alert rate."""
        if not (holdout := self.rule.holdout):
            return np.full(len(_SCORE_EDGES) + 1, np.nan), np.full(2, np.nan), np.nan, np.nan
        scores, is_alert = self._find_alerts(holdout.raw_scores, holdout.costs)
        is_positive, fractions = (
            np.isin(holdout.y, self.rule.alert_class_indices),
            holdout.weights / holdout.weights.sum(),
        )
        histogram = np.bincount(np.searchsorted(_SCORE_EDGES, scores), fractions, len(_SCORE_EDGES) + 1)
        priors, score_sums = (np.bincount(is_positive, values, 2) for values in (fractions, fractions * scores))
        alert_rate = float(fractions @ is_alert) if self.rule.metrics else np.nan  # the costs of the rows are unknown
        return histogram, divide_or_default(score_sums, priors, np.nan), float(priors[1]), alert_rate


def _sum_column(values: Array, expected: ColumnDistribution) -> Array:
    """Return the fields of `_COLUMN_WIDTHS`: four scalars, the bin counts, and the counts by size."""
    valid, margin = values[~np.isnan(values)], _RANGE_MARGIN * (expected.high - expected.low) or np.inf
    outside_count = ((valid < expected.low - margin) | (valid > expected.high + margin)).sum()
    log_ratios = np.log10(np.abs(valid[valid != 0])) - np.log10(expected.magnitude or 1)
    bin_counts = count_by_bin(values, expected.edges)
    return np.concatenate(
        [
            [0, valid.sum(), (valid == 0).sum(), outside_count],  # the encoded values do not show the null count
            np.pad(bin_counts, (0, MAX_BIN_COUNT - len(bin_counts))),
            count_by_bin(log_ratios, _LOG_RATIO_EDGES[1:-1])[:-1],
        ]
    )


class _ColumnDrift:
    def __init__(
        self,
        name: str,
        expected: ColumnDistribution,
        levels: list[str] | None,
        is_quantity: bool,
        sums: Array,
        row_count: int,
    ) -> None:
        self.name, self.expected, self.levels, self.is_quantity = name, expected, levels, is_quantity
        scalars, bin_counts, self.size_counts = np.split(sums, np.cumsum(_COLUMN_WIDTHS[:-1]))
        self.fractions = bin_counts[: len(expected.fractions)] / row_count
        self.null_fraction = self.fractions[-1] if is_quantity else scalars[0] / row_count
        self.unseen_fraction = max(0.0, self.fractions[-1] - self.null_fraction)
        valid_count = bin_counts[: len(expected.fractions) - 1].sum()
        self.mean, self.zero_fraction, self.outside_fraction = divide_or_default(scalars[1:], valid_count, np.nan)
        self.psi = _compute_psi(self.fractions, expected.fractions)
        self.scale_ratio = np.nan
        if is_quantity and expected.magnitude and (self.size_counts > 0).sum() >= _MIN_OCCUPIED_RATIO_BINS:
            cumulative_fractions = np.append(0, np.cumsum(self.size_counts)) / self.size_counts.sum()
            self.scale_ratio = 10 ** np.interp(0.5, cumulative_fractions, _LOG_RATIO_EDGES)

    def build_row(self) -> list[Any]:
        fractions = self.null_fraction, self.unseen_fraction, self.expected.fractions[-1]
        means = (self.mean, self.expected.mean) if self.is_quantity else (np.nan, np.nan)
        return [self.name, self.psi, *fractions, *means, self.scale_ratio]

    def build_histogram(self) -> pd.DataFrame:
        edges = self.expected.edges
        if self.levels is None:
            is_exclusive = np.append(np.nextafter(edges[:-1], np.inf) == edges[1:], False)
            labels = [f"< {edges[i + 1]:.4g}" if flag else f"to {edges[i]:.4g}" for i, flag in enumerate(is_exclusive)]
            labels.append("higher")
        else:
            labels = [*self.levels[: len(edges)], "other"]
        histogram = _build_histogram("value", [*labels, "missing"], self.fractions, self.expected.fractions)
        return histogram[self.fractions + self.expected.fractions > 0]

    def iter_gross_changes(self, limits: DriftLimits) -> Iterator[str]:
        expected, subject = self.expected, f'"{self.name}"'
        training_missing = expected.fractions[-1]
        if _exceeds_limit(self.null_fraction - training_missing, limits.max_null_increase):
            yield (
                f"{subject} is null in {self.null_fraction:.0%} of the rows, against {training_missing:.0%} in "
                f"training (max_null_increase={limits.max_null_increase:g})."
            )
        unseen_increase = min(self.unseen_fraction, self.fractions[-1] - training_missing)
        if _exceeds_limit(unseen_increase / (1 + (len(self.levels or ()) >= MAX_LEVELS)), limits.max_unseen_increase):
            yield (
                f"{subject} has a value that the model does not know in {self.unseen_fraction:.0%} of the rows, so it "
                f"may have been recoded (max_unseen_increase={limits.max_unseen_increase:g})."
            )
        for level, before, after in zip((self.levels or [])[: len(expected.edges)], expected.fractions, self.fractions):
            is_replaced = not after and min(before, unseen_increase) >= max(_MIN_RENAMED_FRACTION, before / 2)
            if is_replaced and limits.max_unseen_increase is not None:
                yield (
                    f"{subject} no longer has {level!r} ({before:.0%} in training), and has unknown values in "
                    f"{self.unseen_fraction:.0%} of the rows, so it may have been recoded."
                )
        if _exceeds_limit(max(self.scale_ratio, 1 / self.scale_ratio), limits.max_scale_ratio):
            yield (
                f"{subject} is about {float(f'{self.scale_ratio:.2g}'):g} times its size in training, so its unit may "
                f"have changed (max_scale_ratio={limits.max_scale_ratio:g})."
            )
        is_calendar_value = not expected.is_continuous and (self.size_counts > 0).sum() <= 1  # such as a new month
        if (
            self.is_quantity
            and not is_calendar_value
            and _exceeds_limit(self.outside_fraction, limits.max_out_of_range_fraction)
        ):
            yield (
                f"{subject} is far outside its training range of {expected.low:.4g} to {expected.high:.4g} in "
                f"{self.outside_fraction:.0%} of the rows (max_out_of_range_fraction="
                f"{limits.max_out_of_range_fraction:g})."
            )
        is_zero_filled = self.is_quantity and expected.is_continuous and self.zero_fraction >= _MIN_ZERO_FILL_FRACTION
        if is_zero_filled and _exceeds_limit(self.zero_fraction - expected.zero_fraction, limits.max_null_increase):
            yield (
                f"{subject} is 0 in {self.zero_fraction:.0%} of the rows, against {expected.zero_fraction:.0%} in "
                f"training (max_null_increase={limits.max_null_increase:g})."
            )
        if _exceeds_limit(self.psi, limits.max_psi):
            yield f"{subject} has a PSI of {self.psi:.2f} (max_psi={limits.max_psi:g})."


def _exceeds_limit(value: float, limit: float | None) -> bool:
    return limit is not None and value > limit


def _build_histogram(name: str, labels: list[str], fractions: Array, training_fractions: Array) -> pd.DataFrame:
    return pd.DataFrame({name: labels, "fraction": fractions, "training_fraction": training_fractions})


def _compute_psi(fractions: Array, training_fractions: Array) -> float:
    actual, expected = np.maximum(fractions, _PSI_FLOOR), np.maximum(training_fractions, _PSI_FLOOR)
    return float((actual - expected) @ np.log(actual / expected))
