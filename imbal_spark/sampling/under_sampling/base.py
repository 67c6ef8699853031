"""What samplers that remove rows share: the weights and the state that they add to the remaining rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.data.column_roles import has_key_name
from imbal_spark.data.column_types import ROLE_METADATA, STATE_COL, find_column, reject_case_variant
from imbal_spark.data.resampling_state import UNREPRESENTABLE, build_state_sql, encode_labels
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError, check_flag
from imbal_spark.neighbors.search import PointTable
from imbal_spark.runtime.session_capabilities import union_by_position
from imbal_spark.runtime.sql import build_lookup_sql, get_column
from imbal_spark.sampling.base import Sampler, define_param
from imbal_spark.sampling.context import ResampleContext, ResampleResult
from imbal_spark.sampling.step_sample import RemovalFlagger
from imbal_spark.sampling.strategy import StrategyResolver

WEIGHT_COL_DOC = "A column for weights that restore the size of each class. An existing column is multiplied."
RECORD_STATE_DOC = (
    f"Whether to add the column `{STATE_COL}`. A model needs it to calibrate its scores to the rows before resampling."
)


@dataclass(frozen=True)
class RowSelection:
    """The rows of `table.rows` that a sampler keeps."""

    rows: DataFrame
    counts: ClassCounts
    select_removed_rows: Callable[[], DataFrame]
    represented_rows_sql: str = "null"  # the REMOVED_ROWS of each row's state
    flag_removed_rows: RemovalFlagger | None = None
    find_remaining_points: Callable[[], PointTable] | None = None


@dataclass(kw_only=True, eq=False)
class RowRemovingSampler(Sampler):
    """The base class of undersamplers and cleaning samplers."""

    weight_col: str | None = define_param(None, WEIGHT_COL_DOC)
    record_state: bool = define_param(True, RECORD_STATE_DOC)

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_flag("record_state", self.record_state)
        if schema is not None and self.weight_col:
            reject_case_variant(schema, self.weight_col)
            other_params = ("label_col", "id_col", "group_cols", "feature_cols", "categorical_cols")
            if self.weight_col in self._build_column_params(schema).list_columns(*other_params):
                raise ImbalSparkError(f'Column "{self.weight_col}" has another role. Choose another weight_col.')

    def add_output_columns(self, df: DataFrame) -> DataFrame:
        if name := self.weight_col:
            weight = F.coalesce(get_column(name).cast("double"), F.lit(1.0)) if name in df.columns else F.lit(1.0)
            df = df.withColumn(name, weight).withMetadata(name, {ROLE_METADATA: "weight"})
        lacks_state = self.record_state and not find_column(df.schema, STATE_COL)
        return df.withColumn(STATE_COL, F.lit(None).cast("string")) if lacks_state else df

    def _resample_table(self, context: ResampleContext) -> ResampleResult:
        table, view, selection = context.table, context.table.view, self._select_rows(context)
        factors, columns = table.counts.values / np.maximum(selection.counts.values, 1), {}
        if self.weight_col:
            previous = f" * coalesce({view.sql_names[self.weight_col]}, 1)" if self.weight_col in view.sql_names else ""
            columns[self.weight_col] = f"coalesce({build_lookup_sql(factors)}, 1D){previous}"
        if self.record_state:
            columns[view.state_col or STATE_COL] = self._build_state_sql(table, factors, selection.represented_rows_sql)
        df = view.restore_column_names(selection.rows, columns, {str(self.weight_col): "weight"})
        return ResampleResult(
            df,
            selection.counts,
            selection.select_removed_rows,
            selection.flag_removed_rows,
            selection.find_remaining_points,
            bool(self.weight_col),
        )

    def _build_state_sql(self, table: ProfiledTable, factors: Array, represented_rows_sql: str) -> str:
        """`factors` is (rows before) / (rows after) for each stratum."""
        weight_cols = dict.fromkeys(
            [*table.profile.state.weight_cols, *table.view.sampling_weight_cols, self.weight_col]
        )
        summary = replace(
            table.profile.state,
            weight_cols=tuple(filter(None, weight_cols)),
            key_cols=tuple(name for name in table.roles.keys if not has_key_name(name)),
        )
        view, labels = table.view, table.counts.repeat_by_class(encode_labels(table.classes))
        applies = {
            "weight": not self.weight_col,
            "written_factor": self.weight_col,
            "cleaning_factor": self.sampling_type == "clean",
        }
        fields = {name: factors if is_applied else np.ones_like(factors) for name, is_applied in applies.items()}
        previous_weights = view.sampling_weight_sql if view.sampling_weight_cols else None
        return build_state_sql(view.state_sql, previous_weights, fields, labels, summary, represented_rows_sql)

    def _select_rows(self, context: ResampleContext) -> RowSelection:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class UnderSampler(RowRemovingSampler):
    """The base class of samplers that keep a given number of rows of each class."""

    sampling_type = "under"
    is_random: ClassVar[bool]  # whether the kept rows are a uniform sample of their class

    def estimate_counts(self, resolver: StrategyResolver, counts: ClassCounts) -> ClassCounts:
        return resolver.count_rows_to_keep(self.sampling_strategy, counts)

    def _select_rows(self, context: ResampleContext) -> RowSelection:
        table = context.table
        targets = self.estimate_counts(context.resolver, table.counts)
        if not (reduced_strata := targets.values < table.counts.values).any():
            return RowSelection(table.rows, targets, lambda: table.rows.limit(0))
        selection = self._select_from_strata(context, reduced_strata, targets.keep_strata(reduced_strata))
        return replace(
            selection,
            counts=selection.counts + targets.keep_strata(~reduced_strata),
            represented_rows_sql="null" if self.is_random else f"'{UNREPRESENTABLE}'",
        )

    def _select_from_strata(self, context: ResampleContext, strata: StratumMask, targets: ClassCounts) -> RowSelection:
        """Select at most `targets` rows from `strata`, which the result counts, and all other rows."""
        raise NotImplementedError


def add_unchanged_rows(table: ProfiledTable, strata: StratumMask, selected: DataFrame) -> DataFrame:
    """Return the rows `selected` from `strata`, and all rows outside `strata`."""
    unchanged_rows = table.rows.where(f"isnull(imbal_stratum) or not {build_lookup_sql(strata)}")
    return union_by_position(unchanged_rows, table.drop_working_columns(selected))
