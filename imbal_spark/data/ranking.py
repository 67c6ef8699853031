"""Ranks the rows of each stratum without a global sort, and divides a total among them exactly."""

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, find_run_starts
from imbal_spark.data.column_types import SYNTHETIC_COL
from imbal_spark.data.table import ProfiledTable
from imbal_spark.runtime.frames import create_long_frame
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import union_by_position
from imbal_spark.runtime.sql import build_lookup_sql

MAX_WINDOW_ROWS = 200_000  # a stratum up to this size is ranked by a single task
HAS_QUOTA_SQL = "imbal_quota_end > imbal_quota_start"
# In a large table, a set of duplicate rows within both limits shares one random key.
_MAX_IGNORED_DUPLICATES, _MAX_IGNORED_FRACTION = 16, 0.00005
_MIN_KEY = -(2**63)
_LIMIT_DEVIATIONS, _MAX_LIMIT_CANDIDATES = 6, 200_000


def add_cumulative_weight(
    rows: DataFrame,
    sizes: Array,
    *,
    sort_key: str = "imbal_random_key",
    weight: str = "1L",
    bin_shift: int | None = None,
    tie_breaker: str = "",
    limits: Array | None = None,
) -> DataFrame:
    """Add `imbal_cumulative_weight`: the sum of `weight` over the rows of the stratum that have a lower `sort_key`.

    `sizes` has the row count of each stratum. A large stratum is split into bins by `sort_key >> bin_shift`, which are
    summed first; the default shift assumes uniform keys. Bins that start at or above `limits[stratum]` may be dropped.
    """
    sizes, offset, partition = sizes.ravel(), "0", "imbal_stratum"
    if (is_large := sizes > MAX_WINDOW_ROWS).any():
        bit_counts = np.ceil(np.log2(np.maximum(sizes, MAX_WINDOW_ROWS) * 16 / MAX_WINDOW_ROWS)).astype(int)
        shift = bin_shift or f"int({build_lookup_sql(64 - bit_counts)})"
        rows = rows.selectExpr(
            "*", f"if({build_lookup_sql(is_large)}, shiftright({sort_key}, {shift}), 0) as imbal_bin"
        )
        bin_sums = (
            rows.where("isnotnull(imbal_stratum)").groupBy("imbal_stratum", "imbal_bin").agg(F.expr(f"sum({weight})"))
        )
        strata, bins, sums = np.array(sorted(bin_sums.collect()), np.int64).reshape(-1, 3).T
        offsets = _sum_preceding_in_stratum(strata, sums)
        bin_offsets = create_long_frame(rows.sparkSession, imbal_stratum=strata, imbal_bin=bins, imbal_offset=offsets)
        rows = rows.join(bin_offsets.hint("broadcast"), ["imbal_stratum", "imbal_bin"], "left")
        rows = rows if limits is None else rows.where(f"imbal_offset < {build_lookup_sql(limits)}")
        offset, partition = "imbal_offset", "imbal_stratum, imbal_bin"
    window = f"partition by {partition} order by {sort_key}{tie_breaker and ', ' + tie_breaker}"
    running_sum = (
        f"row_number() over ({window})" if weight == "1L" else f"sum({weight}) over ({window} rows unbounded preceding)"
    )
    return rows.selectExpr("*", f"{offset} + {running_sum} - {weight} as imbal_cumulative_weight")


def _sum_preceding_in_stratum(strata: Array, values: Array) -> Array:
    """Return, for each of `values`, the sum of the earlier ones of its stratum. `strata` must be sorted."""
    sums, starts = np.cumsum(values) - values, find_run_starts(strata)
    return np.asarray(sums - np.repeat(sums[starts], np.diff(starts, append=len(sums))))


def find_key_limits(rows: DataFrame, sizes: Array, targets: Array) -> Array | None:
    """Return, by stratum, the `imbal_random_key` up to which there are exactly `targets` of the `sizes` rows.

    Keys are uniform, so one pass collects those around each expected limit and counts those below. A stratum whose
    size is 0 has no limit. Return None if ranking the rows costs less, or if no key is such a limit.
    """
    sizes, targets = sizes.ravel(), targets.ravel()
    margins = _LIMIT_DEVIATIONS * (np.sqrt(np.minimum(targets, sizes - targets)) + 1) * (sizes > 0)
    if sizes.max() <= MAX_WINDOW_ROWS or 2 * margins.sum() > _MAX_LIMIT_CANDIDATES or not targets[sizes > 0].all():
        return None
    fractions = ((targets + sign * margins) / np.maximum(sizes, 1) for sign in (-1, 1))
    lows, highs = (build_lookup_sql((np.clip(values, 0, 1) - 0.5) * 2.0**64) for values in fractions)
    rows = rows.where(f"{build_lookup_sql(sizes > 0)} and imbal_random_key <= {highs}")
    counted = rows.groupBy("imbal_stratum", F.expr(f"if(imbal_random_key < {lows}, {_MIN_KEY}L, imbal_random_key)"))
    max_count = 2 * _MAX_LIMIT_CANDIDATES
    if len(collected := counted.count().limit(max_count).collect()) in (0, max_count):
        return None
    strata, keys, counts = np.array(sorted(collected), np.int64).T
    ranks = _sum_preceding_in_stratum(strata, counts) + counts
    is_limit, limits = (ranks == targets[strata]) & (keys != _MIN_KEY), np.full(len(sizes), ~_MIN_KEY)
    limits[strata[is_limit]] = keys[is_limit]
    return limits if is_limit.sum() == (sizes > 0).sum() else None


def allocate_quota(rows: DataFrame, totals: Array, weight_sums: Array, weight: str = "1L") -> DataFrame:
    """Divide `totals[stratum]` among the rows of each stratum in proportion to `weight`, whose sums are `weight_sums`.

    Adds the half-open integer range [`imbal_quota_start`, `imbal_quota_end`) to the result of `add_cumulative_weight`.
    The range lengths sum to the total, and each differs from its proportional value by less than 1.
    """
    can_overflow = int(totals.max()) * int(weight_sums.max()) >= 2**63
    total = f"cast({build_lookup_sql(totals)} as {'decimal(19, 0)' if can_overflow else 'long'})"
    scaling = f"* {total} div {build_lookup_sql(np.maximum(weight_sums, 1))}"
    start, end = f"imbal_cumulative_weight {scaling}", f"(imbal_cumulative_weight + {weight}) {scaling}"
    return rows.selectExpr("*", f"{start} as imbal_quota_start", f"{end} as imbal_quota_end")


def add_deduplicated_random_key(table: ProfiledTable, rows: DataFrame, seed: int) -> DataFrame:
    """Add an `imbal_random_key` that differs between duplicate rows, which would otherwise be sampled all or none."""
    view = table.view
    # Passthrough columns are not hashed, so that they are not read and change no model.
    ignored_cols = set(table.roles.carried) - {SYNTHETIC_COL, view.params.weight_col, *view.sampling_weight_cols}
    rows = table.add_random_key(rows, seed, ignored_cols)
    if table.has_serial_key:
        return rows
    duplicate_index = "row_number() over (partition by imbal_random_key order by imbal_random_key)"
    distinct_key = F.expr(f"xxhash64(imbal_random_key, {duplicate_index})")
    if table.counts.total <= MAX_WINDOW_ROWS / 4:
        return table.coalesce_if_small(rows).withColumn("imbal_random_key", distinct_key)
    with track_phase(table.spark, "find duplicate rows"):
        counts = rows.groupBy("imbal_random_key", "imbal_stratum").count()
        counts = counts.withColumn("fraction", F.expr(f"count / {build_lookup_sql(table.counts.values)}"))
        counts = counts.where(f"count > {_MAX_IGNORED_DUPLICATES} or count > 1 and fraction > {_MAX_IGNORED_FRACTION}D")
        keys = [row[0] for row in counts.sort(F.desc("fraction"), "imbal_random_key").limit(100_000).collect()]
    if not keys:
        return rows
    duplicate_keys = create_long_frame(table.spark, imbal_random_key=np.array(keys)).hint("broadcast")
    duplicates = rows.join(duplicate_keys, "imbal_random_key", "left_semi").withColumn("imbal_random_key", distinct_key)
    return union_by_position(rows.join(duplicate_keys, "imbal_random_key", "left_anti"), duplicates)
