"""The class sizes of a table before it was resampled or class-weighted, and whether they can be recovered."""

import json
from dataclasses import dataclass

import numpy as np
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.column_types import CLASS_WEIGHT_METADATA, STATE_COL, SYNTHETIC_COL, find_column
from imbal_spark.data.resampling_state import build_is_needed_sql
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError, format_label
from imbal_spark.runtime.session_capabilities import has_matching_row

# Format 1 of the resampling state: column metadata with two fractions by class. Samplers now write STATE_COL instead.
FORMAT_1_METADATA = "imbal_spark_removed"
_ALTERNATIVES = (
    "Alternatively, fit ResampledClassifier(sampler, classifier) on the original table (in a job: train --steps, with "
    "model.kind linear or boosted), or set calibrate=False to accept scores that are not true probabilities."
)


class UnrepresentativeRowsError(ImbalSparkError):
    """The remaining rows cannot represent the rows that a sampler removed."""


@dataclass(frozen=True)
class Population:
    """Every field has one value for each class."""

    weights: Array  # the total weight of the real rows before resampling and class weighting
    weight_factors: Array  # the weight in the table divided by `weights`
    cleaned_retention: Array  # from format-1 metadata: the fraction of rows that cleaning samplers kept

    @staticmethod
    def from_table(table: ProfiledTable) -> "Population":
        view, profile = table.view, table.profile
        recorded = (
            view.schema[view.params.weight_col].metadata.get(CLASS_WEIGHT_METADATA, {})
            if view.params.weight_col
            else {}
        )
        class_weights = np.array([recorded.get(format_label(label)) or 1 for label in table.classes])
        weights, original_weights, counts = (
            np.maximum(sums.real_by_class, 1e-300)
            for sums in (profile.weights, profile.population_weights, profile.counts)
        )
        cleaned_retention, retention = _read_format_1_fractions(table)
        retention = retention * (weights / original_weights)
        # The user's own weights may compensate for the removed rows already.
        imbalance = np.ptp(np.log(weights / counts / class_weights * retention))
        is_compensated = not view.sampling_weight_cols and imbalance < min(0.1, np.ptp(np.log(retention)) / 2)
        factors = class_weights * (1 if is_compensated else retention)
        return Population(profile.weights.real_by_class / factors, factors, cleaned_retention)


def list_format_1_fields(schema: T.StructType) -> list[T.StructField]:
    return [field for field in schema if FORMAT_1_METADATA in field.metadata]


def _read_format_1_fractions(table: ProfiledTable) -> Array:
    """Return, by class, the fraction of rows that cleaners kept, and the fraction of weight that all samplers kept."""
    records = [json.loads(field.metadata[FORMAT_1_METADATA]) for field in list_format_1_fields(table.view.schema)]
    expected = 1, table.view.params.label_col
    matches = [
        r["shares"] for r in records if (r["version"], r["label"]) == expected and not table.profile.state.is_present
    ]
    latest: dict[str, list[float]] = min(
        matches, key=lambda fractions: np.prod(list(fractions.values())), default={}
    )  # it has the most removed
    return np.array([latest.get(format_label(label), [1.0, 1.0]) for label in table.classes]).T


def is_resampled(table: ProfiledTable) -> bool:
    return bool(
        table.counts.synthetic.any() or table.profile.state.is_present or list_format_1_fields(table.view.schema)
    )


def require_recoverable_population(table: ProfiledTable) -> None:
    """Refuse a resampled table on which a model cannot be calibrated to the original rows."""
    view, state = table.view, table.profile.state
    if not state.is_representative:
        raise UnrepresentativeRowsError(
            "NearMiss, or a cleaning sampler that removed a large cluster, left rows that do not represent the "
            "original table, so a model cannot be calibrated on them. Fit it with calibrate=False, and calibrate it "
            f"on untouched rows: CalibratedClassifier(model).fit(rows). {_ALTERNATIVES}"
        )
    dropped = [name for name in state.weight_cols if not find_column(view.schema, name)]
    conditions = {SYNTHETIC_COL: SYNTHETIC_COL, STATE_COL: build_is_needed_sql(STATE_COL, view.sampling_weight_cols)}
    dropped += [
        n
        for n, condition in conditions.items()
        if not find_column(view.schema, n) and has_matching_row(view.df, condition)
    ]
    if dropped:
        raise ImbalSparkError(
            f'This table was resampled, and its column "{dropped[0]}" was then dropped or renamed, so a model '
            "cannot be calibrated to the original rows. Keep that column in your select: it is never used as a "
            f"feature. {_ALTERNATIVES}"
        )
