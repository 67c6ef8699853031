"""Reading a source so that every pass over it sees the same rows, even if someone appends to it meanwhile."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, MissingInputError
from imbal_spark.io import isolation
from imbal_spark.io.catalog import CatalogTable, find_table
from imbal_spark.io.catalog_files import find_table_locations, open_table_files
from imbal_spark.io.file_dataset import FileDataset, reject_column_types
from imbal_spark.io.listing import expand_glob, reject_uncommitted_swaps
from imbal_spark.io.locations import TABLE_FORMATS, TEXT_FORMATS, DatasetLocation, merge_options
from imbal_spark.io.ownership import detect_table_format, reject_table_format_directory
from imbal_spark.io.slices import Slice
from imbal_spark.io.table_versions import VersionedTable, is_incremental_read, require_package
from imbal_spark.runtime import sql
from imbal_spark.runtime.file_system import get_file_system, resolve_path
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.paths import split_path
from imbal_spark.runtime.session_capabilities import get_spark_context
from imbal_spark.runtime.spark_errors import convert_to_input_error

_MAX_REPORTED_PATHS = 100
# The path of one day or one partition may appear later. Any other path that does not exist is a mistake.
_PARTITION_PATH = re.compile(r"(=|\d{4}[-_/]?\d\d[-_/]?\d\d)[^/]*(/[^/]*[.*][^/]*)?/?$")


@dataclass(frozen=True)
class Snapshot:
    df: DataFrame
    details: dict[str, Any]  # the version or the files that were read; the keys are report keys


@dataclass(frozen=True, kw_only=True)
class Source(DatasetLocation):
    types: dict[str, str] = field(default_factory=dict)  # of CSV and partition columns, instead of inference

    def validate_config(self, section: str = "input") -> None:
        super().validate_config(section)
        isolation.reject_unsafe_options(section, self.spark_options.items())

    def find_locations(self, spark: SparkSession) -> list[str]:
        """Return the paths that the source is read from, without reading it."""
        with convert_to_input_error(f"Cannot read {self}. Check its name and format."):
            if self.path:
                path = resolve_path(spark, self.path)
                if not (paths := expand_glob(get_file_system(spark, path), path)):
                    error_class = MissingInputError if _PARTITION_PATH.search(self.path) else ImbalSparkError
                    raise error_class(f"There is nothing at {self.path}. Check the path.")
                return paths
            return find_table_locations(spark, self._find_table(spark))

    def read_snapshot(
        self,
        spark: SparkSession,
        table_slice: Slice,
        store: IntermediateStore,
        expected_types: dict[str, T.DataType] | None = None,
    ) -> Snapshot:
        """`expected_types`, by lower-case name, are preferred for columns whose type has to be inferred from text."""
        reader = _SnapshotReader(self, spark, table_slice, store)
        with convert_to_input_error(f"Cannot read {self}. Check its name and format."):
            if self.table:
                reject_column_types(self.types)
                return reader.read_table(self._find_table(spark))
            return reader.read_path(self.find_locations(spark), expected_types or {})

    def _find_table(self, spark: SparkSession) -> CatalogTable:
        if not (table := find_table(spark, str(self.table))):
            raise ImbalSparkError(f"There is no table {self.table}. Check the name, and the session's catalog.")
        return table


@dataclass(frozen=True)
class _SnapshotReader:
    source: Source
    spark: SparkSession
    table_slice: Slice
    store: IntermediateStore

    def read_table(self, table: CatalogTable) -> Snapshot:
        spark, options = self.spark, self.source.spark_options
        details = {"table": self.source.table, "format": table.format}
        if table.format in TABLE_FORMATS:
            return self._read_version(VersionedTable(spark, table.format, table.name), details)
        if table.location and (table.has_plain_files or table.format in TEXT_FORMATS):
            self._validate_roots([resolve_path(spark, table.location)])
            if dataset := open_table_files(spark, table, self.table_slice, options):
                if table.has_plain_files:
                    return self._read_dataset(dataset, details, spark.table(table.name).schema)
                dataset.list_files(dataset.select_partitions(self.table_slice))
        # A view, or a layout that only the catalog can read.
        isolation.reject_unsafe_settings(spark, "catalog scan", "iceberg")
        if table.format != "view":
            spark.catalog.refreshTable(table.name)
        return self._copy_rows(spark.read.options(**options).table(table.name), details)

    def read_path(self, roots: list[str], expected_types: dict[str, T.DataType]) -> Snapshot:
        source, spark = self.source, self.spark
        path = resolve_path(spark, str(source.path))
        file_system = get_file_system(spark, path)
        file_format = source.format or detect_table_format(file_system, path)
        if file_format in TABLE_FORMATS:
            reject_table_format_directory(file_system, path, "input", allow_root=True)
            reject_column_types(source.types)
            require_package(spark, file_format)
            table = VersionedTable(spark, file_format, None, path)
            return self._read_version(table, {"path": source.path, "format": file_format})
        self._validate_roots(roots)
        options = merge_options({"timeZone": self.table_slice.time_zone}, source.spark_options)
        dataset = FileDataset(spark, path, source.format, options, source.types, expected_types)
        if not dataset.first_file:
            raise MissingInputError(f"{source.path} holds no data files. Check the path.")
        return self._read_dataset(dataset, {"path": source.path, "format": dataset.format})

    def _validate_roots(self, roots: list[str]) -> None:
        file_system = get_file_system(self.spark, roots[0])
        for root in {split_path(root)[0]: root for root in roots}.values():  # the lister checks each root itself
            reject_table_format_directory(file_system, root, "input")
            reject_uncommitted_swaps(file_system, root)

    def _read_dataset(
        self, dataset: FileDataset, details: dict[str, Any], schema: T.StructType | None = None
    ) -> Snapshot:
        partitions = dataset.select_partitions(self.table_slice)
        paths = [file.path for file in dataset.list_files(partitions)]
        for root in dataset.roots[:1]:  # a swap may have begun during the listing
            reject_uncommitted_swaps(dataset.file_system, root)
        if (df := dataset.read_partitions(partitions, schema)) is None:
            raise self.table_slice.create_missing_error(self.source)
        if schema:
            df = df.select(*map(sql.get_column, schema.names))
        else:
            stored_names = set(map(str.lower, df.columns))
            df = dataset.add_missing_columns(dataset.cast_empty_columns(df, partitions), partitions)
            # JSON omits nulls, so a column that its files lack may only be empty.
            if dataset.format != "json" and (names := [n for n in df.columns if n.lower() not in stored_names]):
                details["absent_columns"] = names
        df = self._filter_rows(df)
        if dataset.format in TEXT_FORMATS and (get_spark_context(self.spark) or self.store.scratch_dir):
            df = self.store.persist_frame(df)  # text is slow to parse, and there are several passes
        details |= {"files": len(paths), "files_sha256": hashlib.sha256("\n".join(paths).encode()).hexdigest()}
        if ignored_paths := sorted(dataset.lister.ignored_paths):
            details["ignored_paths"] = ignored_paths[:_MAX_REPORTED_PATHS]
        return Snapshot(df, details)

    def _read_version(self, table: VersionedTable, details: dict[str, Any]) -> Snapshot:
        options = self.source.spark_options
        isolation.reject_unsafe_settings(self.spark, table.format)
        if is_incremental_read(options):
            return self._copy_rows(table.read_version(None, options), details)
        if not (version := table.find_requested_version(options, self.table_slice.time_zone)):
            version = table.get_current_version()
            if version and table.is_altered_since(version):
                return self._copy_rows(table.read_version(None, options), details | {"version": version})
        return Snapshot(self._filter_rows(table.read_version(version, options)), details | {"version": version})

    def _copy_rows(self, df: DataFrame, details: dict[str, Any]) -> Snapshot:
        copy = self.store.persist_frame(self._filter_rows(df))
        return Snapshot(copy, details | {"copied_rows": copy.count()})

    def _filter_rows(self, df: DataFrame) -> DataFrame:
        self.table_slice.validate_date_text(df)
        self.table_slice.warn_of_time_zone(df)
        return self.table_slice.filter_rows(df)
