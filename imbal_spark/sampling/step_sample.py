"""The rows from which the reports of a step are drawn. Its search has collected the real ones already."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.neighbors.search import PointSample

RemovalFlagger = Callable[[PointSample], Array]  # returns whether the step removed each row of the sample
_REAL_ROWS, _SYNTHETIC_ROWS, _MAX_CELLS = 10_000, 3000, 3_000_000
_DISTINCT_TEST_ROWS = 2000


@dataclass(frozen=True)
class GrownClassRows:
    """Samples of the features of one class. See `FeatureSpace.to_frame`."""

    real: pd.DataFrame
    synthetic: pd.DataFrame
    has_all_real_rows: bool  # at least once


@dataclass(frozen=True)
class StepSample:
    real_rows: PointSample  # of the step's input
    count_changes: ClassCounts
    flag_removed_rows: RemovalFlagger | None

    @property
    def has_added_rows(self) -> bool:
        return bool(self.count_changes.by_class.max() > 0)

    def list_continuous_columns(self) -> list[str]:
        """Return the numeric and sequence columns in which nearly all sampled values are distinct."""
        sample, roles = self.real_rows, self.real_rows.space.table.roles
        rows = sample.select_rows(np.ones(len(sample.keys), bool), _DISTINCT_TEST_ROWS)
        # A few thousand values that are all but distinct have more levels than a Parquet dictionary is useful for.
        has_distinct_values = (rows.nunique() >= 0.995 * rows.count()) & (rows.count() >= _DISTINCT_TEST_ROWS / 2)
        columns = {name: name for name in roles.numeric} | {name: f"{name}[0]" for name in roles.sequences}
        return [name for name, column in columns.items() if has_distinct_values[column]]

    def sample_grown_class(self, result: DataFrame) -> GrownClassRows | None:
        """Return the rows of the rarest class that grew, if any. This reads the synthetic rows of `result`."""
        sample, added_counts = self.real_rows, self.count_changes.by_class
        if not self.has_added_rows:
            return None
        counts = sample.space.table.counts
        index = int(np.where(added_counts > 0, counts.by_class, np.inf).argmin())
        scale = min(1, _MAX_CELLS / sample.space.reader.width / (_REAL_ROWS + _SYNTHETIC_ROWS))
        is_in_class, max_real_count = sample.class_indices == index, int(scale * _REAL_ROWS)
        has_all_real_rows = bool(sample.is_class_complete[index] and is_in_class.sum() <= max_real_count)
        rate = scale * _SYNTHETIC_ROWS / (added_counts[index] + counts.synthetic[:, index].sum())
        synthetic = sample.space.sample_synthetic_rows(result, index, float(rate), int(4 * scale * _SYNTHETIC_ROWS))
        return GrownClassRows(sample.select_rows(is_in_class, max_real_count), synthetic, has_all_real_rows)


def find_last_grown_sample(samples: list[StepSample]) -> StepSample | None:
    """Return the sample of the last step that added rows."""
    return next((sample for sample in reversed(samples) if sample.has_added_rows), None)
