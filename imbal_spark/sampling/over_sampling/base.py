"""What oversamplers share: the number of synthetic rows per base row, and the columns that identify those rows."""

from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.column_types import PARENT_ID_COLS, SYNTHETIC_COL
from imbal_spark.data.ranking import HAS_QUOTA_SQL, add_cumulative_weight, allocate_quota
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError, check_flag
from imbal_spark.runtime.session_capabilities import get_parallelism, union_by_position
from imbal_spark.sampling.base import Sampler, define_param
from imbal_spark.sampling.context import ResampleContext, ResampleResult
from imbal_spark.sampling.over_sampling.keys import generate_synthetic_keys
from imbal_spark.sampling.strategy import StrategyResolver

_ROWS_PER_RANGE = 1000  # a base row's quota is split into ranges, so that a few base rows still use every core
_CELLS_PER_TASK = 10_000_000  # about what Spark assigns to a task that reads Parquet
# zip_with excludes the last projection from whole-stage code generation, where a few dozen interpolated columns make
# one method too long for the JIT compiler.
_TRUE_WITHOUT_CODEGEN = "coalesce(zip_with(array(imbal_synthetic_index), array(true), (a, b) -> b)[0], true)"


@dataclass(frozen=True)
class SyntheticRows:
    """Each row has the columns of its base row, and `imbal_synthetic_index`, its index within that row's stratum."""

    rows: DataFrame
    counts: ClassCounts  # by the stratum of the base row
    changed_columns: dict[str, str]  # SQL for the values that differ from the base row's
    neighbor_id: str = "null"


@dataclass(kw_only=True, eq=False)
class OverSampler(Sampler):
    """The base class of samplers that add synthetic rows."""

    provenance: bool = define_param(
        False, "Whether to add `base_id` and `neighbor_id`, the `id_col` values of each synthetic row's parents."
    )

    sampling_type = "over"

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_flag("provenance", self.provenance)
        if self.provenance and not self.id_col:
            raise ImbalSparkError("provenance=True records the ids of each synthetic row's parents. Set id_col too.")
        if self.provenance and schema is not None and SYNTHETIC_COL not in schema.names:
            for name in set(PARENT_ID_COLS) & set(schema.names):
                raise ImbalSparkError(f'provenance=True writes "{name}", which the table already has. Rename it.')

    def estimate_counts(self, resolver: StrategyResolver, counts: ClassCounts) -> ClassCounts:
        return counts + ClassCounts.from_parts(synthetic=resolver.count_rows_to_add(self.sampling_strategy, counts))

    def add_output_columns(self, df: DataFrame) -> DataFrame:
        return df.withColumns({name: F.expr(value) for name, value in self._get_real_row_values(df.schema).items()})

    def _get_real_row_values(self, schema: T.StructType) -> dict[str, str]:
        """Return SQL for the added columns that `schema` lacks, as they are in a real row."""
        id_type = schema[self.id_col].dataType.simpleString() if self.id_col else None
        values = {SYNTHETIC_COL: "false", **dict.fromkeys(PARENT_ID_COLS * self.provenance, f"cast(null as {id_type})")}
        return {name: value for name, value in values.items() if name not in schema.names}

    def _resample_table(self, context: ResampleContext) -> ResampleResult:
        table = context.table
        view = context.table.view
        added_columns = self._get_real_row_values(context.table.view.schema)
        df, counts = view.restore_column_names(view.internal_df, added_columns), table.counts
        quotas = ClassCounts.from_parts(real=context.resolver.count_rows_to_add(self.sampling_strategy, counts))
        if quotas.total:
            keys = generate_synthetic_keys(table, quotas, self.random_state, context.chain.read_retained_rows)
            synthetic = self._generate_rows(context, quotas)
            values = (
                view.sql_names
                | added_columns
                | synthetic.changed_columns
                | keys
                | {SYNTHETIC_COL: _TRUE_WITHOUT_CODEGEN}
            )
            if self.provenance and self.id_col:
                neighbor_id = f"cast({synthetic.neighbor_id} as {view.get_type(self.id_col).simpleString()})"
                values |= dict(zip(PARENT_ID_COLS, (view.sql_names[self.id_col], neighbor_id)))
            df = union_by_position(df, synthetic.rows.selectExpr(*values.values()))
            counts += ClassCounts.from_parts(synthetic=synthetic.counts.real)
        return ResampleResult(df, counts, lambda: table.rows.limit(0))

    def _generate_rows(self, context: ResampleContext, quotas: ClassCounts) -> SyntheticRows:
        """`quotas` has the number of rows to generate from the real rows of each stratum."""
        raise NotImplementedError


def allocate_base_quotas(
    table: ProfiledTable, base_rows: DataFrame, quotas: ClassCounts, seed: int, weight_sums: Array | None = None
) -> DataFrame:
    """Give each base row a range of synthetic indices: of equal length, or in proportion to `imbal_weight`.

    `weight_sums` is the sum of that column in each stratum.
    """
    weight, weight_sums = ("1L", table.counts.values) if weight_sums is None else ("imbal_weight", weight_sums)
    sizes = table.counts.keep_strata(quotas.nonempty_strata).values
    ranked = add_cumulative_weight(table.view.add_random_key(base_rows, seed), sizes, weight=weight)
    return allocate_quota(ranked, quotas.values, weight_sums, weight).where(HAS_QUOTA_SQL)


def explode_base_rows(table: ProfiledTable, base_rows: DataFrame, row_count: int) -> DataFrame:
    """Return one row for each synthetic index in the quota of each base row, distributed evenly."""
    starts = f"sequence(imbal_quota_start, imbal_quota_end - 1, {_ROWS_PER_RANGE}L)"
    ranges = base_rows.selectExpr("*", f"explode({starts}) as imbal_start")
    cell_count = row_count * (len(table.view.sql_names) + sum(table.roles.sequences.values()))
    if cell_count > _CELLS_PER_TASK / 10:
        parallelism = get_parallelism(table.spark)
        partition_count = parallelism * int(np.ceil(cell_count / _CELLS_PER_TASK / parallelism))
        ranges = ranges.repartition(partition_count, "imbal_stratum", "imbal_start")
    indices = f"sequence(imbal_start, least(imbal_start + {_ROWS_PER_RANGE}, imbal_quota_end) - 1)"
    return ranges.withColumn("imbal_synthetic_index", F.expr(f"explode({indices})"))
