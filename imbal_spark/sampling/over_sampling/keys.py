"""Generates keys for synthetic rows that no present or future real row can have."""

import hashlib
from itertools import compress

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime import sql
from imbal_spark.sampling.context import RetainedRowReader

# The number of consecutive negative integers that each type represents exactly.
_CAPACITIES = {"byte": 2**7, "short": 2**15, "integer": 2**31, "long": 2**63, "float": 2**24, "double": 2**53}
_COLLISION_FREE_CAPACITY = 2**53  # with this capacity, ranges that start at a hash practically never overlap
_MAX_RANGES = 2**16
# The hash of this text determines the synthetic keys, so any edit changes the keys that a rerun writes.
# Its values are the seed, the row counts, the group hashes, and the key column's non-null count, minimum and maximum.
_FINGERPRINT_FORMAT = "({!r}, {!r}, {!r}, Extent(count={!r}, low={!r}, high={!r}))"


def generate_synthetic_keys(
    table: ProfiledTable, quotas: ClassCounts, seed: int, read_retained_rows: RetainedRowReader
) -> dict[str, str]:
    """Return SQL for `id_col`, and for each inferred key that is unique, in a synthetic row."""
    id_cols = table.view.params.list_columns("id_col")
    columns = (name for name in table.roles.keys if name in table.view.sql_names and name not in id_cols)
    inferred = [name for name in columns if table.view.get_type(name) != T.BooleanType()]
    names = [*compress(inferred, table.key_detector.are_unique(inferred)), *id_cols]
    index = f"({sql.build_lookup_sql(np.cumsum(quotas.values) - quotas.values.ravel())} + imbal_synthetic_index)"
    return {name: _build_key_sql(table, name, index, quotas.total, seed, read_retained_rows) for name in names}


def _build_key_sql(
    table: ProfiledTable, name: str, index: str, key_count: int, seed: int, read_retained_rows: RetainedRowReader
) -> str:
    """`index` is SQL for a number in [0, `key_count`). The `coalesce` calls preserve the column's nullability."""
    data_type = table.view.get_type(name)
    column = table.view.sql_names[name]
    summary = table.profile.summarize_column(name)
    # The range depends on the table, so that the daily slices of one target get different keys.
    counts, group_hashes = table.counts.values.tolist(), table.profile.group_hashes
    text = _FINGERPRINT_FORMAT.format(
        seed, counts, group_hashes, summary.non_null_count, summary.minimum, summary.maximum
    )
    fingerprint = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
    if isinstance(data_type, T.StringType):
        return f"coalesce(concat('synthetic-{fingerprint:014x}-', {index}), {column}, '')"
    capacity = _CAPACITIES.get(data_type.typeName(), 0)
    if isinstance(data_type, T.DecimalType):
        capacity = min(10 ** (data_type.precision - data_type.scale) - 1, 2**63)
    max_key = int(max(min(0, summary.minimum or 0), -capacity)) - 1 if capacity else 0
    unused_count = capacity + max_key + 1 - key_count
    first_key = max_key - fingerprint % (min(unused_count // 2, 2**52) + 1) if unused_count >= 0 else None
    if first_key is not None and capacity < _COLLISION_FREE_CAPACITY and (retained := read_retained_rows()):
        used_ranges = _list_used_ranges(retained, name, max(key_count, capacity // _MAX_RANGES))
        first_key = find_free_range(used_ranges, key_count, first_key, -capacity, max_key)
    if first_key is None:
        raise ImbalSparkError(
            f'The key "{name}" ({data_type.simpleString()}) has no free range of {key_count:,} negative values. '
            "Cast it to bigint or string."
        )
    return f"coalesce(cast({first_key}L - {index} as {data_type.simpleString()}), {column})"


def _list_used_ranges(rows: DataFrame, name: str, bucket_width: int) -> list[tuple[int, int]]:
    """Return closed ranges that cover the negative values of column `name`."""
    key = sql.get_column(name).cast("long")
    buckets = rows.where(sql.get_column(name).between(-bucket_width * (_MAX_RANGES + 1), -1))
    return [
        (row[1], row[2]) for row in buckets.groupBy(F.floor(key / bucket_width)).agg(F.min(key), F.max(key)).collect()
    ]


def find_free_range(used_ranges: list[tuple[int, int]], size: int, preferred: int, low: int, high: int) -> int | None:
    """Return the greatest of `size` consecutive unused keys in [low, high]: the first below `preferred`, if any."""
    for start in (preferred, high):
        for used_low, used_high in sorted(used_ranges, reverse=True):
            if used_low <= start and used_high > start - size:
                start = used_low - 1
        if start - size + 1 >= low:
            return start
    return None
