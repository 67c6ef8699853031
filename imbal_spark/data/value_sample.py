"""A bounded sample of a few columns, from which roles and derived features are decided."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.column_types import get_feature_type, is_floating_type
from imbal_spark.data.derived_features import select_seconds
from imbal_spark.data.profile import TableProfile
from imbal_spark.data.view import TableView
from imbal_spark.runtime import sql
from imbal_spark.runtime.progress import track_phase

_COMMON_ROWS, _RARE_ROWS = 16_000, 4000
_MAX_CHARACTERS = 32_000_000  # over all strings in the sample
_MAX_STRING_LENGTH = 500
_MEASUREMENT_COUNT = 8


@dataclass(frozen=True)
class ValueSample:
    """Real rows in the order of their hashes. Times are seconds since the epoch, and nulls are None."""

    values: dict[str, pd.Series]
    measurements: Array  # [row, column] of some floating-point columns
    is_rare: Array  # whether each row is of the rarest class, which is sampled at a higher rate
    common_size: float  # the number of rows of the other classes, before any sampler removed some


def collect_value_sample(view: TableView, profile: TableProfile, names: list[str]) -> ValueSample:
    """Sample the columns `names` by a hash of their values and of the measurements."""
    is_measurement = {
        name: is_floating_type(t := view.get_type(name)) or isinstance(t, T.DecimalType) for name in view.fields
    }
    excluded = {view.params.label_col, view.params.weight_col, *view.sampling_weight_cols}
    measurements = [name for name in view.fields if is_measurement[name] and name not in excluded][:_MEASUREMENT_COUNT]
    string_count = sum(isinstance(view.get_type(name), T.StringType) for name in names)
    length = int(np.clip(_MAX_CHARACTERS // _COMMON_ROWS // max(1, string_count), 64, _MAX_STRING_LENGTH))
    columns = [_select_value(view, name, length) for name in names]
    columns += [view.get_column(name).cast("double") for name in measurements]
    # Integer keys distinguish rows that are equal in the sampled columns.
    integers = [name for name in view.sql_names if isinstance(view.get_type(name), T.IntegralType)][:_MEASUREMENT_COUNT]
    aliases = [f"imbal_value{index}" for index in range(len(columns))]
    draw = sql.build_uniform_sql(*aliases, *view.build_hash_arguments(integers))

    counts, sizes = profile.counts.real_by_class, profile.original_sizes.real_by_class
    rare_index = int(sizes.argmin())
    rare_count, rare_size = (counts[rare_index], sizes[rare_index]) if len(counts) > 1 else (0, 0)
    label = F.expr(view.label_sql)
    is_rare = label == F.lit(profile.classes[rare_index]) if rare_count else F.lit(False)
    rate = F.when(is_rare, _RARE_ROWS / max(1, int(rare_count))).otherwise(
        _COMMON_ROWS / max(1, int(counts.sum() - rare_count))
    )
    rows = view.internal_df.where(label.isNotNull() & ~F.expr(view.synthetic_sql))
    rows = sql.add_columns_with_optimizer_barrier(rows.withColumns(dict(zip(aliases, columns))), imbal_draw=draw)
    rows = rows.select("imbal_draw", is_rare.alias("imbal_is_rare"), *aliases, rate.alias("imbal_rate"))
    with track_phase(view.df.sparkSession, "sample values"):
        frame = _collect_first_rows(rows.where("imbal_draw < imbal_rate"))
        if frame[0].nunique() < min(counts.sum(), _COMMON_ROWS) / 4 and counts.sum() > _COMMON_ROWS:
            # Equal rows are sampled all or none, so if there are few distinct ones, each is counted instead.
            frame = _collect_first_rows(rows.groupBy(*rows.columns).count())
            repeat_counts = np.ceil(
                frame.pop(len(columns) + 3).to_numpy(float) * np.minimum(frame.iloc[:, -1].to_numpy(float), 1)
            ).astype(int)
            frame = frame.loc[frame.index.repeat(repeat_counts)].reset_index(drop=True)
    values = {name: frame[2 + index] for index, name in enumerate(names)}
    for name in names:
        if isinstance(view.get_type(name), T.StringType):
            values[name] = values[name].map(lambda text: text.decode(errors="replace"), na_action="ignore")
    matrix = frame.iloc[:, 2 + len(names) : -1].to_numpy(float)
    return ValueSample(values, matrix, frame[1].to_numpy(bool), float(sizes.sum() - rare_size))


def _collect_first_rows(rows: DataFrame) -> pd.DataFrame:
    collected = rows.sort("imbal_draw", "imbal_is_rare").limit(2 * (_COMMON_ROWS + _RARE_ROWS)).collect()
    return pd.DataFrame(list(map(tuple, collected)), columns=range(len(rows.columns)), dtype=object)


def _select_value(view: TableView, name: str, max_length: int) -> Column:
    column, data_type = view.get_column(name), view.get_type(name)
    if get_feature_type(data_type) == "time":
        return select_seconds(view, name)
    # Bytes, because Arrow refuses a string that is not valid UTF-8.
    return column.substr(1, max_length).cast("binary") if isinstance(data_type, T.StringType) else column
