"""Distinguishes keys from features. The profile decides most columns, and only the rest need a distinct count."""

import re
from functools import cached_property
from itertools import compress

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.data.column_roles import has_key_name
from imbal_spark.data.column_types import get_feature_type
from imbal_spark.data.profile import TableProfile
from imbal_spark.data.view import TableView
from imbal_spark.runtime import sql
from imbal_spark.runtime.progress import track_phase

_MIN_ROW_COUNT = 50  # with fewer rows, the values of any column can be distinct
_MIN_DISTINCT_FRACTION = 0.95
_LONG_SEQUENCE_LENGTH = 100_000
_PRECHECK_ROW_COUNT = 20_000
# The maximum of (range of values) / (row count) for a serial key: as generated, in a slice, after undersampling.
_MAX_SPAN, _MAX_SPLIT_SPAN, _MAX_UNDERSAMPLED_SPAN = 1.25, 50, 200


def build_key_statistic_sql(view: TableView, name: str) -> str | None:
    """Return the expression whose summary KeyDetector needs for column `name`, or None if it cannot be a key."""
    data_type, column = view.get_type(name), view.get_sql(name)
    if isinstance(data_type, T.StringType):
        return f"if(isnull({column}), null, {sql.build_uniform_sql(column)})"
    is_key_type = isinstance(data_type, T.IntegralType) or (
        get_feature_type(data_type) in ("number", "category") and has_key_name(name)
    )
    return column if is_key_type or name in (view.params.id_col, *view.params.list_role_columns("key")) else None


class KeyDetector:
    """Examines the real rows of `rows`, and caches its distinct counts. `unique_columns` are known to be unique."""

    def __init__(self, view: TableView, profile: TableProfile, rows: DataFrame, unique_columns: frozenset[str]) -> None:
        self._view, self._profile, self._rows = view, profile, rows
        self._row_count = profile.counts.real.sum()
        self._known_unique_columns = unique_columns
        self._distinct_counts: dict[str, int] = {}

    def select_known_unique(self, names: list[str]) -> frozenset[str]:
        """Return those of `names` that are known to be unique without another job."""
        known = [name for name in names if name in self._distinct_counts or self._is_evidently_unique(name)]
        return frozenset(compress(known, self.are_unique(known)))

    def is_stored_index(self, name: str) -> bool:
        """Return whether `name` is the index that pandas wrote. A CSV file without a header has `_c0` and `_c1`."""
        if re.fullmatch(r"__index_level_\d+__|Unnamed: 0(\.\d+)?", name):
            return isinstance(self._view.get_type(name), T.IntegralType)
        is_unnamed = name in ("", "_c0") and "_c1" not in self._view.sql_names
        is_candidate = (is_unnamed or name in ("index", "level_0")) and isinstance(
            self._view.get_type(name), T.IntegralType
        )
        return is_candidate and (is_unnamed or (self._row_count >= _MIN_ROW_COUNT and self.are_unique([name])[0]))

    def has_key_values(self, name: str) -> bool:
        """Return whether `name` has nearly distinct strings, or serial numbers."""
        data_type = self._view.get_type(name)
        if not isinstance(data_type, T.StringType | T.IntegralType):
            return False
        real = self._profile.summarize_column(name, is_synthetic=False)
        count = real.non_null_count
        if count < max(_MIN_ROW_COUNT, self._row_count / 2):
            return False
        if isinstance(data_type, T.StringType):
            # The minimum of n distinct uniform hashes is almost certainly below 30 / n.
            is_candidate = real.minimum < 30 / count
        else:
            synthetic = self._profile.summarize_column(name, is_synthetic=True)
            if synthetic.non_null_count and synthetic.maximum < min(0, real.minimum):  # a sampler generated keys in it
                return True
            span = real.maximum - real.minimum + 1
            is_candidate = _MIN_DISTINCT_FRACTION * count <= span <= _MAX_SPAN * count
            # In a span below count² / 24, random values would not all be distinct.
            is_undersampled = self._view.sampling_weight_cols or self._profile.state.is_present
            max_span = _MAX_UNDERSAMPLED_SPAN if is_undersampled else _MAX_SPLIT_SPAN
            if not is_candidate and count <= span <= min(max_span * count, count**2 / 24):
                return not self._has_early_duplicates(name) and self.are_unique([name])[0]
        return is_candidate and (
            self.are_unique([name])[0] or self._distinct_counts[name] >= _MIN_DISTINCT_FRACTION * count
        )

    def are_unique(self, names: list[str]) -> list[bool]:
        """Return, for each column, whether its non-null real values are all distinct."""
        summaries = {name: self._profile.summarize_column(name, is_synthetic=False) for name in names}
        self._distinct_counts |= {
            name: summaries[name].non_null_count for name in filter(self._is_evidently_unique, names)
        }
        if uncounted := [name for name in names if name not in self._distinct_counts]:
            real_rows = self._rows.where(f"not {self._view.synthetic_sql}")
            with track_phase(real_rows.sparkSession, "check keys"):
                counts = real_rows.selectExpr(*(f"count(distinct {self._view.get_sql(name)})" for name in uncounted))
                self._distinct_counts.update(zip(uncounted, counts.collect()[0]))
        return [self._distinct_counts[name] == summaries[name].non_null_count > 0 for name in names]

    def has_serial_key(self, keys: list[str]) -> bool:
        """Return whether one of `keys` spans about as many integers as there are rows, which rules out duplicates."""
        integer_keys = (name for name in keys if isinstance(self._view.get_type(name), T.IntegralType))
        return any(
            summary.non_null_count >= self._row_count > 0
            and summary.non_null_count <= summary.maximum - summary.minimum + 1 <= 20 * summary.non_null_count
            for summary in (self._profile.summarize_column(name, is_synthetic=False) for name in integer_keys)
        )

    def _has_early_duplicates(self, name: str) -> bool:
        """In a large table, the first rows show that most integer features are not unique, without a shuffle."""
        return self._row_count > _LONG_SEQUENCE_LENGTH and name in self._columns_with_early_duplicates

    @cached_property
    def _columns_with_early_duplicates(self) -> set[str]:
        view = self._view
        names = [name for name in view.fields if isinstance(view.get_type(name), T.IntegralType)]
        tests = (f"size(collect_set({column})) < count({column})" for column in map(view.get_sql, names))
        head = self._rows.where(f"not {view.synthetic_sql}").limit(_PRECHECK_ROW_COUNT)
        return set(compress(names, head.selectExpr(*tests).collect()[0]))

    def _is_evidently_unique(self, name: str) -> bool:
        """A long range with exactly one row per value is no coincidence, and a distinct count needs a shuffle."""
        summary = self._profile.summarize_column(name, is_synthetic=False)
        span = summary.maximum - summary.minimum + 1 if isinstance(summary.minimum, int) else 0
        return name in self._known_unique_columns or span == summary.non_null_count > _LONG_SEQUENCE_LENGTH
