"""A Hive or Spark table of Parquet or ORC files. It is never dropped, so it keeps its properties and grants."""

from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.catalog import CatalogTable, add_table_columns
from imbal_spark.io.catalog_files import open_table_files
from imbal_spark.io.listing import parse_partition_name
from imbal_spark.io.locations import merge_options
from imbal_spark.io.targets.directory import DirectoryDestination
from imbal_spark.io.targets.stored_files import StoredFiles
from imbal_spark.runtime import sql


@dataclass
class CatalogDirectoryDestination(DirectoryDestination):
    table: CatalogTable
    is_in_catalog = True

    def __post_init__(self) -> None:
        # The catalog spells timestamps in partition names in the session's time zone.
        self.options = merge_options(self.options, {"timeZone": str(self.spark.conf.get("spark.sql.session.timeZone"))})
        super().__post_init__()

    def get_schema(self, result_schema: T.StructType | None = None) -> T.StructType:
        return self.spark.table(self.table.name).schema

    def get_partition_columns(self, schema: T.StructType, requested: list[str]) -> list[str]:
        return self.table.partition_columns

    def add_columns(self, fields: list[T.StructField]) -> None:
        add_table_columns(self.spark, self.table.name, fields)

    def read_slice(self, schema: T.StructType) -> DataFrame:
        return self.table_slice.filter_rows(self.spark.table(self.table.name))

    def _open_stored_files(self, schema: T.StructType) -> StoredFiles:
        if not (dataset := open_table_files(self.spark, self.table, self.table_slice, self.options)):
            raise ImbalSparkError(
                f"A partition of {self.table.name} lies outside {self.path}, and cannot be swapped. Use a Delta table."
            )
        return StoredFiles(dataset, self.table_slice, self.get_schema())

    def _register_partitions(self, relative_paths: list[str]) -> None:
        for path in filter(None, relative_paths):
            values = map(parse_partition_name, path[1:].split("/"))
            spec = ", ".join(
                f"{sql.quote_identifier(name)} = {_build_partition_literal(value)}" for name, value in values
            )
            action = "add if not exists" if self._file_system.has_path(self.path + path) else "drop if exists"
            self.spark.sql(f"alter table {self.table.name} {action} partition ({spec})")
        self.spark.catalog.refreshTable(self.table.name)


def _build_partition_literal(value: str | None) -> str:
    """A partition value cannot be a bound parameter, so every character is written as its code."""
    if value is None:
        return "null"
    return "'" + "".join(f"\\u{code}" for code in value.encode("utf-16-be").hex(" ", 2).split()) + "'"
