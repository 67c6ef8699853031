"""Folds and splits that depend on the rows and the seed, never on the partitioning."""

from collections.abc import Sequence

import numpy as np
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS, ColumnParams
from imbal_spark.data.column_types import find_column, get_feature_type
from imbal_spark.data.folds import (
    RankedAssigner,
    RowPersister,
    add_group_key,
    assign_groups,
    check_unit_count,
    create_test_assigner,
)
from imbal_spark.data.ranking import add_cumulative_weight
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.data.time_order import find_start_times, select_is_from, select_time
from imbal_spark.errors import ImbalSparkError, check_integer, check_number, check_seed
from imbal_spark.inference.derivation import SECONDS_PER_DAY
from imbal_spark.runtime import sql
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.spark_errors import logger
from imbal_spark.signatures import document_params

_add_param_docs = document_params(
    COLUMN_PARAM_DOCS,
    df="A Spark DataFrame without synthetic rows.",
    n_splits="The number of folds.",
    test_size="The fraction of the rows in the test set.",
    group_cols="Rows with equal values in these columns stay together. None infers an entity column. If there is "
    "none, duplicate rows stay together.",
    time_col="A date, a timestamp, a number, or a string that sorts by time.",
    gap_days="Rows from this many days before the test set are in neither set, as for labels that arrive late.",
    fold_col="The column to add.",
    random_state="The seed.",
)


@_add_param_docs
def stratified_folds(
    df: DataFrame,
    *,
    label_col: str = "label",
    n_splits: int = 5,
    group_cols: Sequence[str] | None = None,
    fold_col: str = "fold",
    random_state: int = 0,
) -> DataFrame:
    """Add `fold_col`, from 0 to `n_splits` - 1, with each class divided evenly. Use it as CrossValidator's `foldCol`.

    >>> df = spark.range(100).selectExpr("id", "int(id < 5) as label")
    >>> sorted(row.fold for row in stratified_folds(df).where("label = 1").collect())
    [0, 1, 2, 3, 4]
    """
    check_integer("n_splits", n_splits, 2, 1000)
    return add_fold_column(
        _profile_for_split(df, label_col, group_cols, random_state), n_splits, fold_col, random_state
    )


def add_fold_column(
    table: ProfiledTable, n_splits: int, fold_col: str, seed: int, persist_rows: RowPersister | None = None
) -> DataFrame:
    def assign_ranked_units(units: DataFrame, sizes: Array) -> DataFrame:
        # Each class starts at the fold after the previous class's last, which also keeps the fold sizes even.
        offset = sql.build_lookup_sql(np.cumsum(sizes) - sizes.ravel())
        return units.selectExpr("*", f"(imbal_cumulative_weight + {offset}) % {n_splits} as imbal_fold_index")

    if find_column(table.view.schema, fold_col):
        raise ImbalSparkError(f'The table has a column "{fold_col}" already. Drop it, or set fold_col.')
    rows = _assign_folds(table, seed, np.ones(n_splits), assign_ranked_units, persist_rows)
    fold = f"int(coalesce(imbal_fold_index, pmod(imbal_random_key, {n_splits})))"
    return table.view.restore_column_names(rows, {fold_col: fold}, {fold_col: "output"})


@_add_param_docs
def stratified_split(
    df: DataFrame,
    *,
    label_col: str = "label",
    test_size: float = 0.25,
    group_cols: Sequence[str] | None = None,
    random_state: int = 0,
) -> tuple[DataFrame, DataFrame]:
    """Return the training rows and the test rows, with each class divided in the same proportion.

    >>> df = spark.range(100).selectExpr("id", "int(id < 20) as label")
    >>> [part.where("label = 1").count() for part in stratified_split(df)]
    [15, 5]
    """
    check_number("test_size", test_size, 0, 1 - 1e-9, excludes_minimum=True)

    fractions = np.array([1 - test_size, test_size])
    table = _profile_for_split(df, label_col, group_cols, random_state)
    rows = _assign_folds(table, random_state, fractions, create_test_assigner(test_size))
    is_test = f"coalesce(imbal_fold_index = 1, {sql.build_uniform_sql('imbal_random_key')} < {float(test_size)}D)"
    return table.view.restore_column_names(rows.where(f"not {is_test}")), table.view.restore_column_names(
        rows.where(is_test)
    )


@_add_param_docs
def split_by_time(
    df: DataFrame, *, time_col: str, test_size: float = 0.25, gap_days: float = 0
) -> tuple[DataFrame, DataFrame]:
    """Return the earlier rows for training, and the latest rows for testing. Rows of equal time stay together.

    >>> df = spark.range(100).selectExpr("date_add('2025-01-01', int(id)) as day")
    >>> [part.count() for part in split_by_time(df, time_col="day", gap_days=7)]
    [68, 25]
    """
    check_number("test_size", test_size, 0, 1 - 1e-9, excludes_minimum=True)
    check_number("gap_days", gap_days)
    if not isinstance(time_col, str):
        raise ImbalSparkError(f"time_col must be the name of a column, not {time_col!r}.")
    table = _profile_real_rows(df, ColumnParams(time_col=time_col), infers_keys=False)
    if gap_days and get_feature_type(table.view.get_type(time_col)) != "time":
        raise ImbalSparkError(f'gap_days needs a date or a timestamp. Cast "{time_col}" to one.')
    if null_count := table.rows.where(select_time(table).isNull()).count():
        raise ImbalSparkError(f'time_col="{time_col}" is null in {null_count:,} rows. Fill or filter them.')
    if not (starts := find_start_times(table, [1 - test_size])):
        raise ImbalSparkError(f'time_col="{time_col}" has one value only, so no rows are later than others.')
    gap_start = starts[0] - gap_days * SECONDS_PER_DAY if isinstance(starts[0], float) else starts[0]
    training_rows = table.rows.where(~select_is_from(table, gap_start))
    if gap_days and training_rows.isEmpty():
        raise ImbalSparkError(f"gap_days={gap_days} leaves no training rows. Lower it, or lower test_size.")
    test_rows = table.rows.where(select_is_from(table, starts[0]))
    return table.view.restore_column_names(training_rows), table.view.restore_column_names(test_rows)


def _profile_real_rows(df: DataFrame, params: ColumnParams, *, infers_keys: bool) -> ProfiledTable:
    table = profile_table(df, params, infers_features=False, infers_keys=infers_keys, store=IntermediateStore())
    if synthetic_count := table.counts.synthetic.sum():
        raise ImbalSparkError(
            f"The table has {synthetic_count:,} synthetic rows, which would leak holdout rows into training. "
            "Split the real rows first and resample the training set, or use ResampledClassifier."
        )
    return table


def _profile_for_split(df: DataFrame, label_col: str, group_cols: Sequence[str] | None, seed: int) -> ProfiledTable:
    check_seed(seed)
    table = _profile_real_rows(
        df, ColumnParams(label_col=label_col, entity_cols=group_cols), infers_keys=not group_cols
    )
    if table.entity_note:
        logger.warning(table.entity_note)
    return table


def _assign_folds(
    table: ProfiledTable,
    seed: int,
    fold_fractions: Array,
    assign_ranked_units: RankedAssigner,
    persist_rows: RowPersister | None = None,
) -> DataFrame:
    """Add `imbal_random_key`, and `imbal_fold_index`, which is null if the row or its whole group has no label."""
    rows, counts = table.coalesce_if_small(table.rows), table.counts.values
    if (grouped_rows := add_group_key(table, rows, seed)) is not None:
        return assign_groups(table, grouped_rows, fold_fractions, assign_ranked_units, persist_rows)
    check_unit_count(table.counts.total, "rows", len(fold_fractions))
    return assign_ranked_units(add_cumulative_weight(table.view.add_random_key(rows, seed), counts), counts)
