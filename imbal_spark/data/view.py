"""SQL over a user's DataFrame. Nothing here runs a Spark job."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.column_roles import ColumnParams
from imbal_spark.data.column_types import (
    ROLE_METADATA,
    STATE_COL,
    SYNTHETIC_COL,
    NestedField,
    find_column,
    is_floating_type,
    list_nested_fields,
)
from imbal_spark.runtime import sql

# The names of working columns, the empty name, and names in which SQL would expand ${...} or *.
_UNSAFE_NAME = re.compile(r"(?is)imbal_.*|.*\$\{.*|.*\*.*|")


@dataclass(frozen=True)
class TableView:
    """`internal_df` is `df` with its unsafe column names replaced, and `sql_names` maps the former to the latter.

    Renaming all columns would be simpler, but Spark's optimizer doubles its work for each renamed column that one
    earlier expression mentions, and `dropna()` mentions them all.
    """

    df: DataFrame
    schema: T.StructType
    params: ColumnParams
    sampling_weight_cols: tuple[str, ...]  # the columns in which samplers wrote weights that restore the class sizes

    @cached_property
    def sql_names(self) -> dict[str, str]:
        names = enumerate(self.schema.names)
        return {
            name: sql.quote_identifier(f"imbal_c{i}" if _UNSAFE_NAME.fullmatch(name) else name) for i, name in names
        }

    @cached_property
    def internal_df(self) -> DataFrame:
        return self.df.select(
            *(
                sql.get_column(name).alias(sql_name.strip("`")) if _UNSAFE_NAME.fullmatch(name) else sql_name
                for name, sql_name in self.sql_names.items()
            )
        )

    @cached_property
    def state_col(self) -> str | None:
        return find_column(self.schema, STATE_COL)

    @property
    def label_sql(self) -> str:
        """NaN counts as a null label."""
        if not self.params.label_col:
            return "0"
        label = self.sql_names[self.params.label_col]
        return f"if(isnan({label}), null, {label})" if is_floating_type(self.get_type(self.params.label_col)) else label

    @property
    def synthetic_sql(self) -> str:
        return f"coalesce({self.sql_names[SYNTHETIC_COL]}, false)" if SYNTHETIC_COL in self.sql_names else "false"

    @property
    def group_sql(self) -> str:
        group_cols = self.params.list_columns("group_cols")
        return sql.build_hash_sql(*self.build_hash_arguments(group_cols)) if group_cols else "0L"

    @property
    def state_sql(self) -> str | None:
        return self.state_col and f"string({self.sql_names[self.state_col]})"

    @property
    def sampling_weight_sql(self) -> str:
        """A null counts as 1: it belongs to a row that was added to a sampler's result."""
        return " * ".join(f"coalesce(double({self.sql_names[name]}), 1D)" for name in self.sampling_weight_cols) or "1D"

    @property
    def weight_sql(self) -> str:
        """The weight of a row in training and evaluation: `weight_col` times the samplers' weights."""
        names = [name for name in self.params.list_columns("weight_col") if name not in self.sampling_weight_cols]
        return " * ".join([*(f"double({self.sql_names[name]})" for name in names), self.sampling_weight_sql])

    @cached_property
    def fields(self) -> dict[str, NestedField]:
        """The columns and the fields of structs. The next three methods take the name of either."""
        return list_nested_fields(self.schema)

    def get_type(self, name: str) -> T.DataType:
        return self.fields[name].field.dataType

    def get_sql(self, name: str) -> str:
        column, *field_names = self.fields[name].path
        return ".".join([self.sql_names[column], *map(sql.quote_identifier, field_names)])

    def get_column(self, name: str) -> Column:
        return F.expr(self.get_sql(name))

    def expand_structs(self, names: Iterable[str]) -> set[str]:
        """Return `names` with the fields of those that are structs."""
        expanded = set(names)
        for name, nested in self.fields.items():
            if nested.parent in expanded:
                expanded.add(name)
        return expanded

    def build_row_struct(self) -> Column:
        return F.struct(*(self.get_column(name).alias(name) for name in self.sql_names))

    def build_hash_arguments(self, names: Iterable[str]) -> list[str]:
        return sql.build_hash_arguments((self.get_sql(name), self.get_type(name)) for name in names)

    def add_random_key(
        self, rows: DataFrame, seed: int, ignored_cols: Collection[str] = (), extra_sql: Iterable[str] = ()
    ) -> DataFrame:
        """Add `imbal_random_key`, a hash of `seed`, of the row's values outside `ignored_cols`, and of `extra_sql`."""
        names = (name for name in self.sql_names if name not in ignored_cols and name != self.state_col)
        key = sql.build_hash_sql(seed, *self.build_hash_arguments(names), *extra_sql)
        return sql.add_columns_with_optimizer_barrier(rows, imbal_random_key=key)

    def restore_column_names(
        self, rows: DataFrame, added: dict[str, str] | None = None, roles: dict[str, str] | None = None
    ) -> DataFrame:
        """Select the user's columns under their own names.

        `added` has the SQL of columns to add or replace, and `roles` the ROLE_METADATA of some of those.
        """
        columns: dict[str, Column | str] = {
            name: F.expr(sql_name).alias(name) if _UNSAFE_NAME.fullmatch(name) else sql_name
            for name, sql_name in self.sql_names.items()
        }
        for name, value in (added or {}).items():
            metadata = {"metadata": {ROLE_METADATA: roles[name]}} if roles and name in roles else {}
            columns[name] = F.expr(value).alias(name, **metadata)
        return rows.select(*columns.values())
