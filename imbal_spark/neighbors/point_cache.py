"""The points of a table in Spark's cache. A pass over them costs a fraction of one over the table's columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from pyspark.sql import DataFrame

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import StratumMask
from imbal_spark.neighbors.points import (
    HEADER_WIDTH,
    IDENTITY_WIDTH,
    PRIMARY_HASH,
    STRATUM,
    fill_point_chunks,
)
from imbal_spark.runtime.packed_rows import Batches, PackedRows, unpack_rows


def compact_points(points: Array) -> Array:
    """Return unmerged `points` without the header fields that are equal in all of them."""
    return np.hstack([points[:, :IDENTITY_WIDTH], points[:, HEADER_WIDTH:]])


def _expand_points(points: Array, compact: Array) -> None:
    points[:, :IDENTITY_WIDTH], points[:, HEADER_WIDTH:] = compact[:, :IDENTITY_WIDTH], compact[:, IDENTITY_WIDTH:]


@dataclass(frozen=True)
class PointCache:
    blobs: DataFrame  # of `compact_points`
    width: int  # of a point
    excluded_keys: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def exclude_keys(self, keys: Array) -> "PointCache":
        return replace(self, excluded_keys=np.union1d(self.excluded_keys, keys))

    def select_points(self, strata: StratumMask, keys: Array | None = None) -> PackedRows:
        """Return the points of `strata`, or only those of them with `keys`."""
        width, excluded_keys, keys = self.width, self.excluded_keys, None if keys is None else np.unique(keys)

        def filter_points(points: Array) -> Array:
            is_selected = strata.ravel()[points[:, STRATUM]] & ~_match_keys(excluded_keys, points[:, PRIMARY_HASH])
            is_selected &= keys is None or _match_keys(keys, points[:, PRIMARY_HASH])
            return points if is_selected.all() else points[is_selected]

        def read_chunks(batches: Batches) -> Iterator[Array]:
            arrays = unpack_rows(batches, width - HEADER_WIDTH + IDENTITY_WIDTH)
            return fill_point_chunks((filter_points(points) for _, points in arrays), width, _expand_points)

        return PackedRows(self.blobs.sparkSession, width, None, self.blobs, read_chunks)


def _match_keys(sorted_keys: Array, keys: Array) -> Array:
    """Return `np.isin(keys, sorted_keys)`, without sorting."""
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return np.asarray(sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys)
