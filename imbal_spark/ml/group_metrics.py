"""Computes the exact metrics of each group of a scored table: on the driver if it fits, or else in three stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column

from imbal_spark.arrays import Array, iter_runs, view_as_float64
from imbal_spark.metrics.curves import Curve
from imbal_spark.metrics.scores import GROUP_KEYS, Metrics, MetricsAggregator
from imbal_spark.ml.scored_rows import ScoredRows
from imbal_spark.runtime.packed_rows import (
    BLOB_SCHEMA,
    Batches,
    PackedRows,
    can_collect,
    collect_fields,
    group_by_shuffle_key,
    pack_rows,
)
from imbal_spark.runtime.session_capabilities import get_parallelism

GroupSplitter = Callable[[Array], Iterator[tuple[int, Array]]]


@dataclass(frozen=True)
class GroupMetrics:
    metrics: Metrics
    total_weight: float
    positive_weight: float

    def to_row(self) -> dict[str, Any]:
        metrics = {name: value for name in GROUP_KEYS[2:] if (value := self.metrics[name]) is not None}
        return {"rows": round(self.total_weight), "positives": round(self.positive_weight), **metrics}


def compute_group_metrics(scored: ScoredRows, group_hash: Column, hashes: Array) -> list[GroupMetrics]:
    """Return the metrics of the rows with each of the `hashes`, which are all the values of `group_hash`."""
    aggregator, order = replace(scored.aggregator, group_count=len(hashes)), np.argsort(hashes)
    rows, sorted_hashes = scored.pack_rows(*[group_hash] * (len(hashes) > 1)), hashes[order]

    def split_groups(chunk: Array) -> Iterator[tuple[int, Array]]:
        if len(order) == 1:
            return iter([(0, view_as_float64(chunk))])
        indices = order[np.searchsorted(sorted_hashes, chunk[:, -1])]
        row_order = np.argsort(indices, kind="stable")
        return ((index, view_as_float64(chunk)[row_order[run], :-1]) for index, run in iter_runs(indices[row_order]))

    def sum_groups(chunk: Array) -> Array:
        sums = {index: aggregator.compute_partial_sums(group) for index, group in split_groups(chunk)}
        zeros = np.zeros_like(next(iter(sums.values())))
        return np.concatenate([sums.get(index, zeros) for index in range(len(order))])

    if can_collect(scored.table.counts.total, rows.width):
        sums = sum_groups(chunk := rows.collect_rows()).reshape(len(order), -1)
        areas = np.array([aggregator.compute_areas(group) for _, group in split_groups(chunk)])
    else:
        sums = rows.sum_over_chunks(sum_groups).reshape(len(order), -1)
        areas = _compute_areas(aggregator, rows, split_groups, sums)
    class_weights = sums[:, 2 : 2 + len(aggregator.classes)]
    return [
        GroupMetrics(
            aggregator.finalize_metrics(group_sums, group_areas), weights.sum(), weights[aggregator.positive_index]
        )
        for group_sums, group_areas, weights in zip(sums, areas, class_weights)
    ]


def _compute_areas(aggregator: MetricsAggregator, rows: PackedRows, split_groups: GroupSplitter, sums: Array) -> Array:
    """Return [group, ranked class, area]. Each score bin is sorted separately, given the weight in the bins above."""
    histograms = np.concatenate([aggregator.get_histograms(group_sums)[:, :2] for group_sums in sums])  # by curve
    weights_above, curves_per_group = np.cumsum(histograms, axis=2) - histograms, len(aggregator.ranked_classes)
    # The order within a bin that has no positive row does not matter.
    areas = np.zeros((len(histograms), 2))
    areas[:, 1] = (weights_above[:, 0] * histograms[:, 1] * (histograms[:, 0] == 0)).sum(axis=1)

    def emit_curve_points(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
        for group_index, group in (pair for chunk in chunks for pair in split_groups(chunk)):
            for index, k in enumerate(aggregator.ranked_classes, group_index * curves_per_group):
                curve = Curve.from_scores(group[:, 3 + k], group[:, 0] == k, group[:, 2])
                has_positives = histograms[index, 0, bins := aggregator.assign_bins(curve.scores)] > 0
                points = np.column_stack([curve.scores, curve.positive_weights, curve.negative_weights])[has_positives]
                yield from pack_rows(points.view(np.int64), index * aggregator.bin_count + bins[has_positives])

    def sum_bin_areas(batches: Batches) -> Iterator[pa.RecordBatch]:
        partial_areas = np.zeros_like(areas)
        for shuffle_key, arrays in group_by_shuffle_key(batches, 3):
            index, bin_index = divmod(shuffle_key, aggregator.bin_count)
            scores, *weights = view_as_float64(np.concatenate(list(arrays))).T
            is_positive, above = np.repeat([True, False], len(scores)), tuple(weights_above[index, :, bin_index])
            partial_areas[index] += Curve.from_scores(
                np.tile(scores, 2), is_positive, np.ravel(weights), above
            ).compute_areas()
        yield from pack_rows(partial_areas.view(np.int64).reshape(1, -1))

    points = rows.map_partitions(emit_curve_points).repartition(2 * get_parallelism(rows.spark), "shuffle_key")
    bin_areas = collect_fields(points.sortWithinPartitions("shuffle_key").mapInArrow(sum_bin_areas, BLOB_SCHEMA))
    return (areas + view_as_float64(bin_areas).reshape(-1, *areas.shape).sum(axis=0)).reshape(len(sums), -1, 2)
