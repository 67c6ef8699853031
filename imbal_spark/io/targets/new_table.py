"""Creating an empty catalog table or Delta directory, and trying that under a temporary name first."""

import datetime as dt
import re
import uuid
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.catalog import CatalogTable, find_table, quote_table_name, split_table_name
from imbal_spark.io.locations import TABLE_FORMATS, exclude_options, get_option, merge_options
from imbal_spark.io.slices import Slice, load_time_zone
from imbal_spark.io.targets.transactional import convert_commit_conflicts
from imbal_spark.io.targets.trial_write import create_trial_directory
from imbal_spark.runtime import sql
from imbal_spark.runtime.paths import split_path
from imbal_spark.runtime.spark_errors import convert_to_input_error

_NEEDS_COLUMN_MAPPING = re.compile(r"[ ,;{}()\n\t=]")


def require_replaceable(table: CatalogTable, target: object) -> None:
    if table.format not in TABLE_FORMATS and not table.has_plain_files:
        raise ImbalSparkError(
            f"{target} ({table.format}) cannot be replaced safely: only Delta, Iceberg, and Parquet or ORC tables "
            "without buckets can. Write to a Delta table."
        )


@dataclass
class NewTable:
    """A table by its `name`, or a Delta table by its `path`. With no `format`, the catalog chooses one."""

    spark: SparkSession
    table_slice: Slice
    format: str | None
    options: dict[str, str]
    name: str | None
    path: str | None

    def __post_init__(self) -> None:
        self.location = self.path or get_option(self.options, "path")

    def try_create(self, df: DataFrame, partition_columns: list[str]) -> T.StructType:
        """Return the schema that the table would have, or refuse if it could not be created."""
        if not self.name:
            with create_trial_directory(self.spark, str(self.path)) as trial_path:
                self._write_empty(df, partition_columns, None, trial_path, self.options)
                return self.spark.read.load(trial_path, "delta").schema
        trial_name = ".".join([*split_table_name(self.name)[:-1], f"imbal_trial_{uuid.uuid4().hex}"])
        with convert_to_input_error(
            f"Cannot create table {self.name}. Check its name, its columns and the permissions."
        ):
            try:
                self._write_empty(df, partition_columns, trial_name, None, exclude_options(self.options, "path"))
                table = find_table(self.spark, trial_name)
                assert table
                require_replaceable(table, f"table {self.name}")
                self.format = table.format
                if table.location and not self.location:
                    self.location = f"{split_path(table.location)[0]}/{split_table_name(self.name)[-1][1:-1].lower()}"
                if self.format == "iceberg":
                    self._list_iceberg_transforms(df.schema, partition_columns)
                return self.spark.table(trial_name).schema
            finally:
                if self.spark.catalog.tableExists(trial_name):
                    self.spark.sql(f"drop table {trial_name}" + " purge" * (self.format == "iceberg"))

    def create_empty(self, df: DataFrame, partition_columns: list[str]) -> None:
        """Fails if another run has created the table meanwhile."""
        name = self.name and quote_table_name(self.name)
        with convert_to_input_error(f"Cannot create {name or self.path}."), convert_commit_conflicts(name or self.path):
            self._write_empty(df, partition_columns, name, self.path, self.options)

    def _write_empty(
        self, df: DataFrame, partition_columns: list[str], name: str | None, path: str | None, options: dict[str, str]
    ) -> None:
        if name and self.format == "iceberg":
            creator = df.limit(0).writeTo(name).using("iceberg").options(**options)
            transforms = self._list_iceberg_transforms(df.schema, partition_columns)
            (creator.partitionedBy(*transforms) if transforms else creator).create()
            return
        if self.format in ("delta", None) and any(map(_NEEDS_COLUMN_MAPPING.search, _list_field_names(df.schema))):
            options = merge_options({"delta.columnMapping.mode": "name"}, options)
        writer = df.limit(0).write.options(**options)
        if name:
            writer.saveAsTable(name, self.format, "error", partition_columns)
        else:
            writer.save(path, "delta", "error", partition_columns)

    def _list_iceberg_transforms(self, schema: T.StructType, partition_columns: list[str]) -> list[Column]:
        """Iceberg replaces whole files, so windows that overlap must begin and end at partition boundaries."""
        transforms, table_slice = list(map(sql.get_column, partition_columns)), self.table_slice
        if table_slice.days == 1 or not (name := table_slice.date_col) or name in partition_columns:
            return transforms
        column, data_type = sql.get_column(name), schema[name].dataType
        if not isinstance(data_type, T.TimestampType | T.TimestampNTZType):
            return [*transforms, column]
        if data_type == T.TimestampNTZType() or table_slice.time_zone == "UTC":
            return [*transforms, F.days(column)]
        if dt.datetime.now(load_time_zone(table_slice.time_zone)).strftime("%z")[3:] != "00":
            raise ImbalSparkError(
                f"Iceberg partitions timestamps by whole hours of UTC, and days in {table_slice.time_zone} do not "
                f'start on one. Slice by a date column instead of "{name}", or use Delta.'
            )
        return [*transforms, F.hours(column)]


def _list_field_names(data_type: T.DataType) -> list[str]:
    match data_type:
        case T.StructType():
            return [name for field in data_type for name in (field.name, *_list_field_names(field.dataType))]
        case T.ArrayType():
            return _list_field_names(data_type.elementType)
        case T.MapType():
            return _list_field_names(data_type.valueType)
    return []
