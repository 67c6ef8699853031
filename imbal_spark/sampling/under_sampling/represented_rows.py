"""Counts each real row that a cleaning sampler removes, with its own label, at its nearest remaining real row.

A cleaning sampler removes rows where their class is unlikely, which no weight per class can undo. A model that is
calibrated with these counts sees the original class fractions in each region.
"""

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.data.class_counts import ClassCounts, get_group_class_index
from imbal_spark.data.resampling_state import UNREPRESENTABLE, build_factor_sql, build_removed_rows_sql, encode_labels
from imbal_spark.neighbors.search import NeighborSearch, RowSet
from imbal_spark.runtime.packed_rows import PackedRows
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.sql import build_lookup_sql

REPRESENTED_ROWS_COLUMN = "imbal_represented_rows"

# An entry says one thing about the row with its key. `entry_type` is the class index of removed rows that the row
# represents, or one of the constants below.
_ENTRY_SCHEMA = "imbal_entry_key long, imbal_entry_tag long, imbal_entry_type long, imbal_entry_weight double"
_ENTRY_WIDTH = 4
_OWN_WEIGHT, _REMOVED = -2, -3
# If one row represents more removed rows than both limits, the error of its score alone can invalidate a calibration.
_MAX_CLUSTER_ROWS, _MAX_CLUSTER_FRACTION = 50, 0.5  # the fraction is of the smallest class


def replace_removed_rows(search: NeighborSearch, removed: RowSet, removed_counts: ClassCounts) -> DataFrame:
    """Return `search.rows` without `removed`, and with REPRESENTED_ROWS_COLUMN in the format of the state column."""
    with track_phase(search.table.spark, "find the nearest remaining rows"):
        nearest = search.find_nearest_remaining(removed, removed_counts)
        weights = _compute_weights_on_driver(search, nearest) or _compute_weights_in_spark(search, nearest)
    removals = removed.select_columns().packed.map_chunks(
        lambda rows: np.where([1, 1, 0, 0], rows, _REMOVED), _ENTRY_WIDTH
    )
    entries = weights.union_rows(removals)

    grouped = entries.to_frame(_ENTRY_SCHEMA).groupBy("imbal_entry_key", "imbal_entry_type")
    sums = grouped.agg(
        F.expr("max(imbal_entry_tag) as imbal_entry_tag"), F.expr("sum(imbal_entry_weight) as imbal_sum")
    )
    label = build_lookup_sql(encode_labels(search.table.classes), "item.imbal_entry_type")
    items = "array_sort(collect_list(if(imbal_entry_type >= 0, struct(imbal_entry_type, imbal_sum), null)))"
    changes = sums.groupBy("imbal_entry_key").agg(
        F.expr(f"max(if(imbal_entry_type = {_REMOVED}, imbal_entry_tag, null)) as imbal_removed_tag"),
        F.expr(f"nullif(sum(if(imbal_entry_type = {_OWN_WEIGHT}, imbal_sum, null)), 0) as imbal_own_weight"),
        F.expr(f"{items} as imbal_items"),
    )
    counts, original_sizes = search.counts.real_by_class, search.table.profile.original_sizes.real_by_class
    limits = max(_MAX_CLUSTER_ROWS, _MAX_CLUSTER_FRACTION * counts.min()) * original_sizes / np.maximum(counts, 1)
    marker = f"if(item.imbal_sum > {build_lookup_sql(limits, 'item.imbal_entry_type')}, '+{UNREPRESENTABLE}', '')"
    texts = (
        f"transform(imbal_items, item -> concat({label}, ':', round(item.imbal_sum / imbal_own_weight, 6), {marker}))"
    )
    changes = changes.selectExpr(
        "imbal_entry_key", "imbal_removed_tag", f"nullif(array_join({texts}, '+'), '') as {REPRESENTED_ROWS_COLUMN}"
    )
    rows = search.rows.join(entries.add_join_hint(changes), F.expr("imbal_key = imbal_entry_key"), "left")
    return rows.where("not (imbal_tag <=> imbal_removed_tag)")


def _compute_weights_on_driver(search: NeighborSearch, nearest: RowSet) -> PackedRows | None:
    """Return the entries without a Spark job, which is possible if all rows have weight 1 and are on the driver."""
    view, columns = search.table.view, nearest.local_columns
    if view.state_col or view.sampling_weight_cols or columns is None:
        return None
    if (own_counts := search.look_up_duplicate_counts(own_keys := np.unique(columns["nearest_key"]))) is None:
        return None
    keys = np.append(columns["nearest_key"], own_keys)
    types = np.append(
        get_group_class_index(columns["stratum"]) % search.counts.class_count, [_OWN_WEIGHT] * len(own_keys)
    )
    weights = np.append(columns["duplicate_count"], own_counts).astype(np.float64).view(np.int64)
    return PackedRows(search.table.spark, _ENTRY_WIDTH, np.column_stack([keys, keys, types.astype(np.int64), weights]))


def _compute_weights_in_spark(search: NeighborSearch, nearest: RowSet) -> PackedRows:
    """Return the entries from one pass. A removed row passes on the rows that an earlier sampler counted at it."""
    view, labels = search.table.view, encode_labels(search.table.classes)
    endpoints = "explode(array(imbal_key, imbal_nearest_key)) as imbal_key"
    links = nearest.packed.add_join_hint(nearest.to_frame().selectExpr(endpoints, "imbal_nearest_key").distinct())
    factors = (build_factor_sql(view.state_sql, field) for field in ("weight", "cleaning_factor"))
    rows = search.rows.join(links, "imbal_key").withColumn(
        "imbal_weight", F.expr(f"{view.sampling_weight_sql} * {' / '.join(factors)}")
    )
    own_item = (
        f"array(named_struct('class', if(imbal_key = imbal_nearest_key, {_OWN_WEIGHT}, imbal_class), 'count', 1D))"
    )
    inherited_items = build_removed_rows_sql(view.state_sql or "''", labels)
    items = rows.selectExpr(
        "imbal_nearest_key",
        "imbal_weight",
        f"inline(if(imbal_key = imbal_nearest_key, {own_item}, concat({own_item}, {inherited_items})))",
    )
    sums = items.groupBy("imbal_nearest_key", "class").agg(F.expr("sum(imbal_weight * count) as imbal_sum"))
    entries = PackedRows.from_frame(sums.selectExpr("imbal_nearest_key", "0L", "class", "imbal_sum"))
    return entries.materialize_rows(search.store, min(2 * nearest.max_row_count, search.counts.total) * len(labels))
