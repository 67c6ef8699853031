"""Orders rows by a time column of any sortable type, in the same way in every session time zone."""

import numpy as np
from pyspark.sql import Column
from pyspark.sql import functions as F

from imbal_spark.data.column_types import get_feature_type
from imbal_spark.data.derived_features import select_seconds
from imbal_spark.data.table import ProfiledTable
from imbal_spark.runtime import sql
from imbal_spark.runtime.progress import track_phase

_SAMPLE_ROWS = 50_000
Time = float | bytes


def select_time(table: ProfiledTable) -> Column:
    """Return `time_col` as a double, which is in seconds for a date or a timestamp, or as bytes."""
    view, name = table.view, str(table.view.params.time_col)
    if (feature_type := get_feature_type(view.get_type(name))) == "time":
        return select_seconds(view, name)
    return F.expr(
        f"nanvl(double({view.get_sql(name)}), null)"
        if feature_type == "number"
        else f"binary(string({view.get_sql(name)}))"
    )


def select_is_from(table: ProfiledTable, start: Time) -> Column:
    """Return a column that is true from the time `start` on, false before it, and null where the time is."""
    return select_time(table) >= F.lit(start if isinstance(start, float) else bytearray(start))


def find_start_times(table: ProfiledTable, fractions: list[float], class_index: int | None = None) -> list[Time]:
    """Return the distinct times before which about `fractions` of the rows lie. Each has some row before it.

    `class_index` counts the rows of one class only.
    """
    rows, row_count = table.labeled_rows, table.counts.total
    if class_index is not None:
        rows, row_count = rows.where(f"imbal_class = {class_index}"), int(table.counts.by_class[class_index])
    if row_count > _SAMPLE_ROWS:
        is_sampled = f"{sql.build_uniform_sql('imbal_random_key')} < {_SAMPLE_ROWS / row_count}D"
        rows = table.add_random_key(rows, 0).where(is_sampled)
    with track_phase(table.spark, "order by time"):
        counts = rows.select(select_time(table).alias("imbal_time")).dropna().groupBy("imbal_time").count()
        pairs = sorted(counts.limit(4 * _SAMPLE_ROWS).collect())
    earlier_counts = np.cumsum([count for _, count in pairs])
    if len(pairs) < 2:
        return []
    indices = {1 + int(np.abs(earlier_counts[:-1] - fraction * earlier_counts[-1]).argmin()) for fraction in fractions}
    return [time if isinstance(time := pairs[index][0], float) else bytes(time) for index in sorted(indices)]
