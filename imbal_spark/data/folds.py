"""Assigns rows to folds so that each entity, and each set of duplicate rows, is in one fold."""

from collections.abc import Callable

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, hash_to_uniform
from imbal_spark.data.ranking import add_cumulative_weight, allocate_quota
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime import sql
from imbal_spark.runtime.frames import create_long_frame
from imbal_spark.runtime.progress import track_phase

_MAX_GREEDY_PAIRS = 10_000  # up to this many (group, class) pairs are assigned on the driver
_MAX_LISTED_SETS = 50_000
# Features with few values give large sets of equal rows by chance, which also occur in the rows to be scored. A set
# counts as duplicates if it has at most this many rows, or has one class and at most this fraction of that class.
_MAX_MIXED_DUPLICATES, _MAX_DUPLICATE_FRACTION = 4, 0.05
# Takes units that are ranked within their strata, and the size of each stratum, and adds `imbal_fold_index`.
RankedAssigner = Callable[[DataFrame, Array], DataFrame]
RowPersister = Callable[[DataFrame], DataFrame]


def add_group_key(table: ProfiledTable, rows: DataFrame, seed: int) -> DataFrame | None:
    """Add an `imbal_random_key` that the rows of an entity, or else duplicate rows, share. None if there are none."""
    view = table.view
    if table.entity_note:  # inferred
        return table.add_random_key(rows, seed).withColumn("imbal_random_key", F.expr(table.build_entity_key_sql(seed)))
    if table.entity_cols:  # null is a group like any other
        return rows.withColumn(
            "imbal_random_key", F.expr(sql.build_hash_sql(seed, *view.build_hash_arguments(table.entity_cols)))
        )
    if not table.value_columns:
        return None
    value_hash = sql.build_hash_sql(seed, *view.build_hash_arguments(table.value_columns))
    rows = sql.add_columns_with_optimizer_barrier(rows, imbal_values=value_hash)
    max_size = sql.build_lookup_sql(_MAX_DUPLICATE_FRACTION * table.counts.by_class, "imbal_min_class")
    aggregates = {
        "imbal_size": "count(imbal_class)",
        "imbal_min_class": "min(imbal_class)",
        "imbal_max_class": "max(imbal_class)",
    }
    is_duplicate = (
        f"imbal_size > 1 and (imbal_size <= {_MAX_MIXED_DUPLICATES} "
        f"or imbal_min_class = imbal_max_class and imbal_size <= {max_size})"
    )
    sets = rows.groupBy("imbal_values").agg(*(F.expr(value).alias(name) for name, value in aggregates.items()))
    with track_phase(table.spark, "find duplicate rows"):
        # The sets that count as duplicates come first.
        repeated = sets.where("imbal_size > 1").selectExpr("imbal_values", f"{is_duplicate} as imbal_is_duplicate")
        collected = repeated.sort(F.desc("imbal_is_duplicate")).limit(_MAX_LISTED_SETS).collect()
    if not (collected and collected[0][1]):
        return None
    if len(collected) < _MAX_LISTED_SETS and collected[-1][1]:  # every other row has rank 1, which needs no shuffle
        hashes = create_long_frame(table.spark, imbal_set=np.array([row[0] for row in collected]))
        rows = rows.join(hashes.hint("broadcast"), F.expr("imbal_values = imbal_set"), "left")
        return rows.withColumn("imbal_random_key", F.expr("coalesce(imbal_set, xxhash64(imbal_values, 1))"))
    rows = table.add_random_key(rows, seed).selectExpr(
        "*",
        *(f"{value} over (partition by imbal_values) as {name}" for name, value in aggregates.items()),
        "row_number() over (partition by imbal_values order by imbal_random_key) as imbal_rank",
    )
    return rows.withColumn(
        "imbal_random_key", F.expr(f"if({is_duplicate}, imbal_values, xxhash64(imbal_values, imbal_rank))")
    )


def create_test_assigner(test_size: float) -> RankedAssigner:
    """Return a function that puts `test_size` of each stratum's units in fold 1, and the others in fold 0."""

    def assign_ranked_units(units: DataFrame, sizes: Array) -> DataFrame:
        test_counts = np.clip(np.rint(sizes * test_size), sizes > 1, np.maximum(sizes - 1, 0)).astype(np.int64)
        units = allocate_quota(units, test_counts, sizes)
        return units.selectExpr("*", "imbal_quota_end - imbal_quota_start as imbal_fold_index")

    return assign_ranked_units


def assign_groups(
    table: ProfiledTable,
    rows: DataFrame,
    fold_fractions: Array,
    assign_ranked_units: RankedAssigner,
    persist_rows: RowPersister | None = None,
) -> DataFrame:
    """Add `imbal_fold_index` to a result of `add_group_key`. It is null if the whole group has no label.

    A group belongs to the stratum of its rarest class, and is ranked by its rows of that class. That balances only
    many groups, so a few are assigned greedily on the driver instead. `persist_rows` saves several passes.
    """
    counts = table.counts.values
    unit_name = f"distinct values of group_cols={table.entity_cols!r}" if table.entity_cols else "distinct rows"
    pairs = rows.where("imbal_class is not null").groupBy("imbal_random_key", "imbal_stratum").count()
    pairs = persist_rows(pairs) if persist_rows else pairs
    if len(collected := pairs.limit(_MAX_GREEDY_PAIRS + 1).collect()) <= _MAX_GREEDY_PAIRS:
        check_unit_count(len({row[0] for row in collected}), unit_name, len(fold_fractions))
        hashes, fold_indices = _assign_groups_greedily(np.array(collected, np.int64), fold_fractions)
        folds = create_long_frame(table.spark, imbal_random_key=hashes, imbal_fold_index=fold_indices)
        return rows.join(folds.hint("broadcast"), "imbal_random_key", "left")
    class_ranks = np.argsort(np.argsort(table.profile.restored_sizes.real_by_class.astype(np.float32), kind="stable"))
    rarity = sql.build_lookup_sql(table.counts.repeat_by_class(class_ranks))
    groups = pairs.groupBy("imbal_random_key").agg(
        F.expr(f"min(struct({rarity}, imbal_stratum, count)) as imbal_rarest")
    )
    sort_key = "shiftleft(-least(imbal_rarest.count, 1000L), 52) + shiftrightunsigned(imbal_random_key, 12)"
    groups = groups.selectExpr("imbal_random_key", "imbal_rarest.imbal_stratum", f"{sort_key} as imbal_sort_key")
    sizes = np.zeros(counts.size, np.int64)
    for stratum, group_count in groups.groupBy("imbal_stratum").count().collect():
        sizes[stratum] = group_count
    ranked = add_cumulative_weight(
        groups, sizes, sort_key="imbal_sort_key", bin_shift=44, tie_breaker="imbal_random_key"
    )
    folds = assign_ranked_units(ranked, sizes).select("imbal_random_key", "imbal_fold_index")
    return rows.join(folds, "imbal_random_key", "left")


def _assign_groups_greedily(pairs: Array, fold_fractions: Array) -> tuple[Array, Array]:
    """Return each group's hash and fold. `pairs` has rows of (group hash, stratum, row count).

    In roughly descending size, a group goes to the fold where it overfills its classes least. The last groups of a
    class go to the folds that lack that class, and the last groups overall to the empty folds.
    """
    (hashes, group_indices), (_, class_indices) = (np.unique(values, return_inverse=True) for values in pairs.T[:2])
    sizes = np.zeros((len(hashes), class_indices.max() + 1))  # the fraction of each class in each group
    sizes[group_indices, class_indices] = pairs[:, 2] / np.bincount(class_indices, pairs[:, 2])[class_indices]
    has_class = np.column_stack([sizes > 0, np.ones(len(hashes), bool)])  # the last column is "any class"
    remaining_counts, lacks_class = has_class.sum(axis=0), np.ones((len(fold_fractions), has_class.shape[1]), bool)
    fold_sizes, fold_indices = np.zeros((len(fold_fractions), sizes.shape[1])), np.zeros(len(hashes), np.int64)
    for group in np.argsort(-sizes.max(axis=1) * (1 + hash_to_uniform(hashes, 0)), kind="stable"):
        urgency = (lacks_class & has_class[group] & (remaining_counts <= lacks_class.sum(axis=0))).sum(axis=1)
        excess = (fold_sizes + sizes[group] / 2) @ sizes[group] / fold_fractions
        fold_indices[group] = fold = np.lexsort([fold_sizes.sum(axis=1) / fold_fractions, excess, -urgency])[0]
        fold_sizes[fold] += sizes[group]
        lacks_class[fold] &= ~has_class[group]
        remaining_counts -= has_class[group]
    return hashes, fold_indices


def check_unit_count(unit_count: int, unit_name: str, fold_count: int) -> None:
    if unit_count < fold_count:
        raise ImbalSparkError(
            f"{fold_count} folds or sets need at least as many {unit_name}, and the table has {unit_count}. Lower "
            "n_splits, or provide more."
        )
