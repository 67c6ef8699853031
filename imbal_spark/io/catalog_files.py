"""The files of a Parquet or ORC catalog table, reconciled with the catalog's list of partitions."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.catalog import CatalogTable, find_table
from imbal_spark.io.file_dataset import FileDataset, list_input_files
from imbal_spark.io.listing import parse_partition_name
from imbal_spark.io.locations import TABLE_FORMATS
from imbal_spark.io.schema_alignment import get_types_by_name
from imbal_spark.io.slices import Slice
from imbal_spark.runtime.file_system import resolve_path
from imbal_spark.runtime.paths import find_relative_path, normalize_location


def find_source_files(df: DataFrame) -> set[str]:
    """Return the normalized locations of the files that hold the rows of `df`. This scans them."""
    return {normalize_location(unquote(row[0])) for row in df.select(F.input_file_name()).distinct().collect()}


def find_table_locations(spark: SparkSession, table: CatalogTable) -> list[str]:
    """Return the table's directory, its files elsewhere, and for a view those of the tables behind it."""
    locations = [table.location] if table.location else []
    if table.format in TABLE_FORMATS or (table.location and not table.partition_columns):
        return locations
    if table.format == "view":  # Spark lists no files for a data source such as Iceberg
        plan = spark.sql(f"explain extended select * from {table.name}").collect()[0][0]
        base_tables = (find_table(spark, name) for name in set(re.findall(r"RelationV2\[[^]]*\] ([\w`]+\.\S+)", plan)))
        locations += [base.location for base in base_tables if base and base.location]
    files = map(unquote, spark.table(table.name).inputFiles())
    return locations + [
        file for file in files if not table.location or find_relative_path(table.location, file) is None
    ]


def open_table_files(
    spark: SparkSession, table: CatalogTable, table_slice: Slice, options: dict[str, str]
) -> FileDataset | None:
    """Return the table's directory as a dataset, or None if a partition of the slice is not where its values say."""
    spark.catalog.refreshTable(table.name)
    df, location = spark.table(table.name), resolve_path(spark, str(table.location))
    catalog_files = list_input_files(table_slice.filter_rows(df))
    is_listed = normalize_location(location) not in catalog_files  # Spark lists no files for Hive's own reader
    if not is_listed:
        catalog_files = find_source_files(table_slice.filter_rows(df))
    partition_values = set()
    if table.partition_columns:
        partition_values = {
            _parse_values(row[0].split("/")) for row in spark.sql(f"show partitions {table.name}").collect()
        }
    for names in {find_relative_path(location, path) for path in catalog_files}:
        if not names or (table.partition_columns and _parse_values(names[:-1]) not in partition_values):
            return None
    # The catalog spells timestamps in partition names in the session's time zone.
    options = options | {"timeZone": str(spark.conf.get("spark.sql.session.timeZone"))}
    dataset = FileDataset(spark, location, table.format, options, expected_types=get_types_by_name(df.schema))
    partitions = dataset.select_partitions(table_slice)
    files = {normalize_location(file.path): file for one in partitions for file in dataset.lister.list_files(one)}
    for key in sorted(files.keys() - catalog_files) if is_listed else ():
        raise ImbalSparkError(
            f"{files[key].path} is in the directory of table {table.name}, but in none of its partitions. Register it "
            f"with MSCK REPAIR TABLE {table.name}, or move it."
        )
    return (
        dataset if catalog_files <= files.keys() | set(map(normalize_location, dataset.lister.ignored_paths)) else None
    )


def _parse_values(names: Iterable[str]) -> tuple[tuple[str, str | None], ...]:
    return tuple((column.lower(), value) for column, value in map(parse_partition_name, names))
