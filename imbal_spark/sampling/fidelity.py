"""Compares the synthetic rows of a class with its real rows, column by column."""

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from imbal_spark.sampling.over_sampling.value_kinds import ValueKind, classify_values
from imbal_spark.sampling.step_sample import GrownClassRows, StepSample

COMBINATION = "(discrete columns together)"


def create_empty_fidelity() -> pd.DataFrame:
    return pd.DataFrame(columns=["column", "valid_fraction", "distribution_difference"])


def measure_fidelity(sample: StepSample, result: DataFrame) -> pd.DataFrame:
    """Return `SamplerReport.fidelity` for the `result` of a step."""
    return compare_rows(sample, sample.sample_grown_class(result))


def compare_rows(sample: StepSample, rows: GrownClassRows | None) -> pd.DataFrame:
    if rows is None:
        return create_empty_fidelity()
    return compare_columns(rows.real, rows.synthetic, sample.real_rows.space.copied_columns, rows.has_all_real_rows)


def compare_columns(
    real: pd.DataFrame, synthetic: pd.DataFrame, copied: set[str], has_all_real_rows: bool
) -> pd.DataFrame:
    """`copied` names the columns that are discrete whatever their values."""
    records, discrete = [], []
    for name in real.columns if len(real) and len(synthetic) else ():
        kind = ValueKind.DISCRETE if name in copied else classify_values(real[name].to_numpy(float))
        if kind == ValueKind.DISCRETE:
            discrete.append(name)
            records.append((name, *_compare_levels(real[[name]], synthetic[[name]], has_all_real_rows)))
            continue
        real_values, values = (np.sort(frame[name].dropna().to_numpy(float)) for frame in (real, synthetic))
        if len(real_values) and len(values):
            is_valid = values == np.rint(values) if kind == ValueKind.WHOLE else np.isfinite(values)
            points = np.concatenate([real_values, values])
            real_cdf, cdf = (np.searchsorted(x, points, "right") / len(x) for x in (real_values, values))
            records.append((name, is_valid.mean(), np.abs(real_cdf - cdf).max()))
    if len(discrete) > 1:
        records.append((COMBINATION, *_compare_levels(real[discrete], synthetic[discrete], has_all_real_rows)))
    return pd.DataFrame(records, columns=create_empty_fidelity().columns)


def _compare_levels(real: pd.DataFrame, synthetic: pd.DataFrame, has_all_real_rows: bool) -> tuple[float, float]:
    """A sample of the real rows that has a level only once lacks others, so it cannot show which levels are valid."""
    real_levels, levels = (pd.util.hash_pandas_object(frame, index=False) for frame in (real, synthetic))
    differences = real_levels.value_counts(normalize=True).sub(levels.value_counts(normalize=True), fill_value=0)
    is_measurable = has_all_real_rows or real_levels.value_counts().min() > 1
    return levels.isin(real_levels).mean() if is_measurable else np.nan, differences.abs().max()
