"""One aggregation that counts the rows of each class, and summarizes the columns whose role depends on their values."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.resampling_state import StateSummary, build_factor_sql, build_signature_sql
from imbal_spark.data.view import TableView
from imbal_spark.errors import ImbalSparkError

MAX_CLASSES = 1000
MAX_GROUP_CLASSES = 200_000  # the number of groups times the number of classes
_MANY_CLASSES, _MIN_MEDIAN_CLASS_SIZE = 100, 10
_RESULT_COLUMNS = (
    *("label", "group", "is_synthetic", "row_count", "weight", "population_weight", "restored_size", "original_size"),
    *("last_row", "last_partition", "signatures"),
)


class SingleClassError(ImbalSparkError):
    class_counts: dict[Any, int]


@dataclass(frozen=True)
class ColumnSummary:
    non_null_count: int
    minimum: Any
    maximum: Any


@dataclass(frozen=True)
class TableProfile:
    classes: list[Any]  # sorted
    group_hashes: list[int]  # sorted
    counts: ClassCounts
    weights: ClassCounts  # the sums of `TableView.weight_sql`
    population_weights: ClassCounts  # the same, before any sampler removed rows
    restored_sizes: ClassCounts  # the row counts times the factors that samplers wrote to weight columns
    original_sizes: ClassCounts  # the row counts before any sampler removed rows
    state: StateSummary
    null_label_count: int
    partition_count: int
    largest_partition_size: int
    _rows: Sequence[Sequence[Any]] = field(repr=False)
    _summary_indices: dict[str | None, int] = field(repr=False)

    @property
    def row_count(self) -> int:
        return self.counts.total + self.null_label_count

    @property
    def summarized_columns(self) -> Collection[str | None]:
        return self._summary_indices.keys()

    @property
    def weight_scale(self) -> float:
        """The mean of the user's row weights. Samplers' weights count rows, so they are not part of it."""
        return float(self.weights.values.sum() / self.restored_sizes.values.sum())

    def summarize_column(self, name: str | None, is_synthetic: bool | None = None, label: Any = None) -> ColumnSummary:
        """Summarize the statistic of column `name`, or the row weights for None. The other arguments select rows."""
        index = self._summary_indices[name]
        rows = [row for row in self._rows if row[index] and is_synthetic in (None, row[2]) and label in (None, row[0])]
        minimum = min((row[index + 1] for row in rows), default=None)
        maximum = max((row[index + 2] for row in rows), default=None)
        return ColumnSummary(sum(row[index] for row in rows), minimum, maximum)

    def reduce_counts(self, counts: ClassCounts, is_reweighted: bool) -> "TableProfile":
        """Return a profile of a subset with `counts`. Its summaries are bounds, and its weights are unchanged.

        `is_reweighted` says that a weight column restores the size of each class.
        """
        indices = [{value: index for index, value in enumerate(values)} for values in (self.group_hashes, self.classes)]
        rows = list(map(list, self._rows))
        for row in (row for row in rows if row[0] is not None):
            row_count = int(counts.values[indices[0][row[1]], indices[1][row[0]], int(row[2])])
            for index in self._summary_indices.values():
                row[index] = min(row[index], row_count)
        fractions = 1 if is_reweighted else counts.values / np.maximum(self.counts.values, 1)
        return replace(
            self, counts=counts, restored_sizes=ClassCounts(self.restored_sizes.values * fractions), _rows=rows
        )

    def format_counts(self, counts: ClassCounts) -> dict[Any, int]:
        """Return `counts` by label."""
        return dict(zip(self.classes, counts.by_class.tolist()))

    def require_classes(self, label_col: str | None) -> None:
        if len(self.classes) < 2:
            error = SingleClassError(
                f'The label "{label_col}" has one class only ({self.classes[0]!r}, {self.counts.total:,} rows). '
                "Two or more are needed: check label_col and any filter."
            )
            error.class_counts = self.format_counts(self.counts)
            raise error
        if len(self.classes) >= _MANY_CLASSES and not isinstance(self.classes[0], str):
            is_consecutive = self.classes[-1] - self.classes[0] < len(self.classes)
            median_size = np.median(self.counts.by_class)
            if median_size < _MIN_MEDIAN_CLASS_SIZE or not (is_consecutive or isinstance(self.classes[0], int)):
                raise ImbalSparkError(
                    f'The label "{label_col}" looks like a quantity: it has {len(self.classes):,} distinct numbers, '
                    f"with a median of {median_size:,.0f} rows each. Set label_col to the class column, bin this one, "
                    "or cast it to string if its values are classes."
                )

    def require_weights(self, view: TableView, *, in_every_class: bool = True) -> None:
        summary, class_weights = self.summarize_column(None), self.weights.by_class
        null_count = self.row_count - summary.non_null_count
        if null_count or summary.minimum < 0 or not np.isfinite(class_weights).all():
            raise ImbalSparkError(
                f'Row weights in "{view.params.weight_col or view.sampling_weight_cols[0]}" must be finite and not '
                f"negative, but {null_count:,} are null and the rest range from {summary.minimum} to "
                f"{summary.maximum}. Fill or filter them."
            )
        if not class_weights.any() or (in_every_class and not class_weights.all()):
            raise ImbalSparkError(
                f"Every row of class {self.classes[class_weights.argmin()]!r} has weight 0. Drop those rows, or give "
                "them a positive weight."
            )


def compute_profile(view: TableView, rows: DataFrame, statistics: dict[str, str]) -> TableProfile:
    """Profile `rows`, which has the columns of `view.internal_df`. `statistics` has SQL to summarize, by column."""
    keys = {"imbal_label": view.label_sql, "imbal_group": view.group_sql, "imbal_synthetic": view.synthetic_sql}
    summarized: dict[str | None, str] = dict([(None, view.weight_sql), *statistics.items()])
    summaries = [(function, value) for value in summarized.values() for function in ("count", "min", "max")]
    # The first aggregation also groups by the state, so that each distinct value is parsed once.
    rows = rows.selectExpr(
        "*",
        *(f"{value} as {name}" for name, value in keys.items()),
        "spark_partition_id() as imbal_partition",
        f"monotonically_increasing_id() % {2**33}L as imbal_row_index",  # within the partition
    )
    partial_aggregates = [
        "count(1) as row_count",
        f"sum({view.weight_sql}) as weight",
        f"sum({view.sampling_weight_sql}) as sampling_weight",
        "max(imbal_row_index) as last_row",
        "max(imbal_partition) as last_partition",
        *(f"{function}({value}) as summary{index}" for index, (function, value) in enumerate(summaries)),
    ]
    state = view.state_sql and "imbal_state"
    state_keys = [F.expr(f"{view.state_sql} as {state}")] if state else []
    partial = rows.groupBy(*map(F.col, keys), *state_keys).agg(*map(F.expr, partial_aggregates))
    state_weight, written_factor = build_factor_sql(state), build_factor_sql(state, "written_factor", "null")
    restored_size = f"coalesce(row_count * {written_factor}, sampling_weight)"
    weights = ["weight", f"weight * {state_weight}", restored_size, f"{restored_size} * {state_weight}"]
    aggregates = [
        *(("sum", value) for value in ("row_count", *weights)),
        ("max", "last_row"),
        ("max", "last_partition"),
        ("collect_set", build_signature_sql(state) if state else "array()"),
    ]
    summary_indices = {name: len(_RESULT_COLUMNS) + 3 * index for index, name in enumerate(summarized)}
    aggregates += [(function.replace("count", "sum"), f"summary{i}") for i, (function, _) in enumerate(summaries)]
    if state:
        aggregated = partial.groupBy(*keys).agg(*(F.expr(f"{function}({value})") for function, value in aggregates))
    else:
        aggregated = partial.selectExpr(*keys, *(value for _, value in aggregates))
    aggregated = aggregated.toDF(*_RESULT_COLUMNS, *(f"summary{index}" for index in range(len(summaries))))
    results = aggregated.limit(2 * (MAX_GROUP_CLASSES if view.params.group_cols else MAX_CLASSES) + 3).collect()

    labeled = [row for row in results if row[0] is not None]
    classes, group_hashes = sorted({row[0] for row in labeled}), sorted({row[1] for row in labeled})
    _check_limits(rows, view.params.label_col, len(results), classes, len(group_hashes))
    sums = np.zeros((1 + len(weights), len(group_hashes), len(classes), 2))
    group_indices, class_indices = ({value: i for i, value in enumerate(values)} for values in (group_hashes, classes))
    for row in labeled:
        sums[:, group_indices[row[1]], class_indices[row[0]], int(row[2])] = [v or 0 for v in row[3 : 3 + len(sums)]]
    return TableProfile(
        classes,
        group_hashes,
        counts=ClassCounts(sums[0].astype(np.int64)),
        weights=ClassCounts(sums[1]),
        population_weights=ClassCounts(sums[2]),
        restored_sizes=ClassCounts(sums[3]),
        original_sizes=ClassCounts(sums[4]),
        state=StateSummary.from_signatures(signature for row in labeled for signature in row.signatures),
        null_label_count=sum(row[3] for row in results if row[0] is None),
        partition_count=max(row.last_partition for row in results) + 1,
        largest_partition_size=max(row.last_row for row in results) + 1,
        _rows=results,
        _summary_indices=summary_indices,
    )


def _check_limits(
    rows: DataFrame, label_col: str | None, result_count: int, classes: list[Any], group_count: int
) -> None:
    if not result_count:
        raise ImbalSparkError("The table has no rows. Check the source and any filter on it.")
    fractions = [label for label in classes if not isinstance(label, str) and (not math.isfinite(label) or label % 1)]
    if fractions or len(classes) > MAX_CLASSES:
        distinct_count = f"{len(classes):,}"
        if result_count > 2 * MAX_CLASSES:  # the result was truncated
            distinct_count = f"about {rows.agg(F.approx_count_distinct('imbal_label', 0.02)).collect()[0][0]:,}"
        reason = f"fractions such as {fractions[0]}" if fractions else f"the limit is {MAX_CLASSES:,} classes"
        raise ImbalSparkError(
            f'The label "{label_col}" has {distinct_count} distinct values ({reason}). Set label_col to the class '
            "column, or bin this one first."
        )
    if not classes:
        raise ImbalSparkError(f'The label "{label_col}" is null in every row. Set label_col to the class column.')
    if result_count > 2 * MAX_GROUP_CLASSES or group_count * len(classes) > MAX_GROUP_CLASSES:
        raise ImbalSparkError(
            f"group_cols give at least {group_count:,} groups of {len(classes):,} classes, and the limit for their "
            f"product is {MAX_GROUP_CLASSES:,}. Use coarser group_cols."
        )
