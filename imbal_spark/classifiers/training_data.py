"""The input of a learner: the levels of its categories, and labeled rows in memory."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array, divide_or_default, view_as_float64
from imbal_spark.data.class_counts import get_group_class_index, is_real_stratum
from imbal_spark.data.column_types import ignores_case, is_floating_type
from imbal_spark.data.derived_features import derive_level, select_seconds
from imbal_spark.data.input_schema import describe_input, select_encoder_inputs
from imbal_spark.data.leak_detection import FeatureStatistics, summarize_features
from imbal_spark.data.table import ProfiledTable
from imbal_spark.data.view import TableView
from imbal_spark.inference.distributions import TrainingSummary
from imbal_spark.inference.encoder import MAX_LEVELS, Encoder, format_levels
from imbal_spark.runtime import sql
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import get_time_zone

_MAX_RARE_LEVELS = 100_000  # over all categories
HEADER_WIDTH = 8  # the fields of a TrainingBatch before `x`
_INTEGER_WIDTH = 5


@dataclass(frozen=True)
class TrainingBatch:
    """Labeled rows in memory. `x` has their features, or in a holdout their raw scores."""

    random_keys: Array  # they also identify the rows
    strata: Array
    state_hashes: Array  # of each row's resampling state
    entity_keys: Array  # 0 if the table has no entity
    late_flags: Array  # 1 for the latest rows, if they are the holdout
    costs: Array  # [row, (false positive, false negative)]; NaN unless they are in columns
    weights: Array
    x: Array

    @staticmethod
    def from_fields(fields: Array) -> "TrainingBatch":
        """Unpack rows in the order of their random keys, so that nothing depends on the order of arrival."""
        fields = fields.take(np.argsort(fields[:, 0]), axis=0)
        keys, strata, state_hashes, entity_keys, late_flags = fields.T[:_INTEGER_WIDTH]
        costs, weights, x = np.split(view_as_float64(fields)[:, _INTEGER_WIDTH:], [2, 3], axis=1)
        return TrainingBatch(keys, strata, state_hashes, entity_keys, late_flags, costs, weights[:, 0], x)

    @staticmethod
    def concatenate_batches(batches: list["TrainingBatch"]) -> "TrainingBatch":
        return TrainingBatch(*map(np.concatenate, zip(*(vars(batch).values() for batch in batches))))

    @property
    def y(self) -> Array:
        return get_group_class_index(self.strata)

    @property
    def is_real(self) -> Array:
        return is_real_stratum(self.strata)

    def divide_weights(self, divisors: Array) -> "TrainingBatch":
        """Divide each row's weight by the element of the [row, class] `divisors` for its class."""
        return replace(self, weights=self.weights / divisors[np.arange(len(self.y)), self.y])

    def scale_class_weights(self, class_weights: Array) -> "TrainingBatch":
        """Scale the weights of each class so that they sum to `class_weights`."""
        factors = divide_or_default(class_weights, np.bincount(self.y, self.weights, len(class_weights)))
        return replace(self, weights=self.weights * factors[self.y])

    def __getitem__(self, selection: Array | slice) -> "TrainingBatch":
        return TrainingBatch(*(values[selection] for values in vars(self).values()))


def build_header_sql(table: ProfiledTable) -> dict[str, str]:
    """Return SQL for the fields of a TrainingBatch before `x`."""
    entity_key, late_flag = (
        table.build_entity_key_sql(0) if table.entity_cols else "0L",
        "imbal_late" if table.has_time_holdout else "0L",
    )
    values = (
        "imbal_random_key",
        "imbal_stratum",
        build_state_hash_sql(table),
        entity_key,
        late_flag,
        *(
            f"coalesce(double({table.view.get_sql(name)}), {sql.NAN})" if name else sql.NAN
            for name in table.cost_cols or (None, None)
        ),
        table.training_weight_sql,
    )
    return {f"imbal_header{index}": value for index, value in enumerate(values)}


def build_state_hash_sql(table: ProfiledTable) -> str:
    return sql.build_hash_sql(table.view.state_sql) if table.view.state_sql else "0L"


def fit_encoder(table: ProfiledTable, *, keeps_rare_levels: bool = False) -> Encoder:
    """Return an encoder with the most frequent levels of each category. Counting them costs a pass.

    `keeps_rare_levels` adds the levels beyond MAX_LEVELS that occur twice, up to _MAX_RARE_LEVELS.
    """
    table.require_features()
    table.profile.require_weights(view := table.view)
    names, ranked_levels = table.roles.categorical, []
    if names:
        columns = [_select_level(view, name).cast("string") for name in names]
        cells = table.coalesce_if_small(table.labeled_rows).select(F.posexplode(F.array(*columns)))
        rank = "row_number() over (partition by pos order by count desc, col) as rank"
        counts = cells.dropna().groupBy("pos", "col").count().selectExpr("pos", rank, "col", "count")
        counts = counts.where(
            f"rank <= {MAX_LEVELS} or count > 1 and rank <= {_MAX_RARE_LEVELS // 2 * keeps_rare_levels}"
        )
        with track_phase(table.spark, "count levels"):
            limit = _MAX_RARE_LEVELS + MAX_LEVELS * len(names)
            ranked_levels = sorted(counts.drop("count").sort("rank", "pos").limit(limit).collect())
    levels, frame = {}, pd.DataFrame(ranked_levels, columns=["column_index", "rank", "level"], dtype=object)
    for index, name in enumerate(names):
        values = frame.level[frame.column_index == index]
        is_number = is_floating_type(view.get_type(name)) or view.get_type(name) == T.TimestampType()
        levels[name] = format_levels(values.astype(float) if is_number else values, name).drop_null().to_pylist()
    strings = sorted(name for name in names if isinstance(view.get_type(name), T.StringType))
    inputs = {name: describe_input(view.fields[name]) for name in table.roles.features}
    return Encoder(
        table.roles.numeric,
        table.roles.sequences,
        levels,
        strings,
        table.derivation,
        inputs,
        get_time_zone(table.spark),
    )


def _select_level(view: TableView, name: str) -> Column:
    """A timestamp is a number of seconds, because its text depends on the session's time zone."""
    if (data_type := view.get_type(name)) == T.TimestampType():
        return select_seconds(view, name)
    column = F.lower(view.get_column(name)) if ignores_case(data_type) else view.get_column(name)
    return derive_level(column, data_type)


def summarize_batch(rows: TrainingBatch, encoder: Encoder, class_sizes: Array) -> FeatureStatistics:
    """Summarize the real rows of a sample of a table whose classes have `class_sizes`."""
    rows = rows if rows.is_real.all() else rows[rows.is_real]
    statistics = summarize_features(rows.x, rows.y, class_sizes, encoder.source_names, len(encoder.levels))
    return replace(statistics, summary=TrainingSummary.from_sample(encoder, rows.x, rows.y, class_sizes))


def select_training_columns(table: ProfiledTable, encoder: Encoder, rows: DataFrame, *extra_columns: str) -> DataFrame:
    """Select the header and the features of `rows`, which must have `imbal_random_key`. Filter before this."""
    header = (F.expr(value).alias(name) for name, value in build_header_sql(table).items())
    return rows.select(*header, *select_encoder_inputs(encoder, table.view), *extra_columns)


def select_feature_series(encoder: Encoder, batch: pa.RecordBatch) -> list[pd.Series]:
    """Return the input of `encoder` from a batch of `select_training_columns`."""
    return [column.to_pandas() for column in batch.columns[HEADER_WIDTH:][: len(encoder.feature_names)]]


def pack_training_batch(encoder: Encoder, batch: pa.RecordBatch) -> Array:
    """Convert a batch of `select_training_columns` to the fields that `TrainingBatch.from_fields` takes."""
    x = encoder.encode_columns(select_feature_series(encoder, batch))
    return np.column_stack(
        [values.view(np.int64) for values in (*(c.to_numpy() for c in batch.columns[:HEADER_WIDTH]), x)]
    )
