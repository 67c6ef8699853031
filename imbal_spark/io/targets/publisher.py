"""Choosing the destination for a target, checking a result against it, and publishing the result."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from imbal_spark.data.column_types import get_column_type
from imbal_spark.errors import ImbalSparkError, TargetBusyError, check_choice
from imbal_spark.io import isolation
from imbal_spark.io.catalog import find_table, require_namespace
from imbal_spark.io.locations import (
    TABLE_FORMATS,
    TEXT_FORMATS,
    DatasetLocation,
    exclude_options,
    get_option,
    get_suffix_format,
)
from imbal_spark.io.ownership import (
    detect_table_format,
    is_generated_name,
    is_hidden,
    reject_enclosing_table,
    reject_overlap,
    verify_owned_files,
)
from imbal_spark.io.reconciliation import RowCounts
from imbal_spark.io.schema_alignment import align_to_schema, get_types_by_name, list_added_fields
from imbal_spark.io.slices import Slice
from imbal_spark.io.table_versions import VersionedTable, require_package
from imbal_spark.io.targets.base import Destination
from imbal_spark.io.targets.catalog_directory import CatalogDirectoryDestination
from imbal_spark.io.targets.directory import DirectoryDestination
from imbal_spark.io.targets.file_sizing import repartition_for_write
from imbal_spark.io.targets.new_table import NewTable, require_replaceable
from imbal_spark.io.targets.transactional import TransactionalDestination
from imbal_spark.runtime import sql
from imbal_spark.runtime.file_system import FileSystem, get_file_system, resolve_path
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.spark_errors import convert_to_input_error
from imbal_spark.runtime.termination import ignore_termination, raise_if_terminated


@dataclass(frozen=True, kw_only=True)
class Target(DatasetLocation):
    mode: str = "error"
    partition_by: list[str] = field(default_factory=list)
    merge_schema: bool = False
    columns: list[str] | None = None  # of the score job

    @property
    def merges_schema(self) -> bool:
        return self.merge_schema or (get_option(self.spark_options, "mergeSchema") or "").lower() == "true"

    def validate_config(self, section: str = "output") -> None:
        super().validate_config(section)
        check_choice("mode", self.mode, ("error", "overwrite"))
        isolation.reject_unsafe_options(section, self.spark_options.items())


class Publisher:
    """Holds a target until `exit_stack` closes, after rolling back what a crashed run left.

    Without an `exit_stack`, as in a dry run, it makes the same checks and cannot publish. `input_paths` are the
    locations that the target must not overlap. `escapes_formulas` is for CSV that people will open in a spreadsheet.
    """

    def __init__(
        self,
        spark: SparkSession,
        target: Target,
        table_slice: Slice,
        input_paths: list[str],
        exit_stack: ExitStack | None,
        escapes_formulas: bool = False,
    ) -> None:
        self.spark, self.target, self.table_slice = spark, target, table_slice
        self._input_paths, self._exit_stack, self._escapes_formulas = input_paths, exit_stack, escapes_formulas
        self._is_validated = False
        with convert_to_input_error(f"Cannot write {target}. Check its name, its format and the permissions."):
            self._destination = self._open_destination()

    @property
    def format(self) -> str | None:
        return self._destination.format

    @property
    def location(self) -> str | None:
        """The target's directory. That of a new catalog table is known after `validate_result`."""
        return self._destination.location

    def get_schema(self, result_schema: T.StructType | None = None) -> T.StructType | None:
        """Return the schema that the result must have, or None if the target is new or is replaced entirely.

        Text files that record no schema have one only with `result_schema`, whose types are preferred.
        """
        return None if isinstance(self._destination, NewTable) else self._destination.get_schema(result_schema)

    def get_column_types(self) -> dict[str, T.DataType]:
        """Return the types of `get_schema` by lower-case name."""
        return get_types_by_name(self.get_schema() or T.StructType())

    def validate_result(self, df: DataFrame) -> None:
        """Refuse all that can be known from `df`, which may be a placeholder with the result's columns."""
        for name in self.target.partition_by:
            get_column_type(df.schema, name, "column in output.partition_by:")
        destination, partition_columns = self._destination, self._get_requested_partitions(df.schema)
        if isinstance(destination, NewTable):
            align_to_schema(df, destination.try_create(df, partition_columns), "the target")
        else:
            df, partition_columns = self._align_result(destination, df)
            if self._added_fields and destination.format == "csv":
                raise ImbalSparkError(
                    f'The CSV files of {self.target} cannot gain the column "{self._added_fields[0].name}", because '
                    "readers match their columns by position. Write to a new target."
                )
            if self.target.mode != "overwrite" and destination.has_slice_rows():
                raise ImbalSparkError(
                    f"{self.target} already has rows for {self.table_slice}. Give --mode overwrite to replace them."
                )
            destination.validate_write(df, partition_columns)
        if "timestamp" in df.schema.simpleString():
            isolation.reject_unsafe_settings(self.spark, "timestamp", f"{destination.format} timestamp")
        for name in partition_columns if destination.format != "iceberg" else ():
            if df.schema[name].dataType == T.StringType() and not df.where(sql.get_column(name) == "").isEmpty():
                raise ImbalSparkError(
                    f'The partition column "{name}" has empty strings, which a partition stores as null. Replace '
                    "them, or set output.partition_by to other columns."
                )
        self._is_validated = True

    def disable_dictionaries(self, columns: list[str]) -> None:
        """Write `columns` to Parquet files without a dictionary, which costs time where the values do not repeat."""
        if isinstance(destination := self._destination, DirectoryDestination) and destination.format == "parquet":
            destination.plain_columns = columns

    def publish_result(self, df: DataFrame, counts: RowCounts) -> None:
        """Replace the slice by `df`, and fill in `counts`. The target changes only if they reconcile."""
        with track_phase(self.spark, "publish"):
            counts.require_rows(self.target)
            if not self._is_validated:
                self.validate_result(df)
            destination = self._destination
            if isinstance(destination, NewTable):
                destination = self._create_table(destination, df)
            df, partition_columns = self._align_result(destination, df)
            self._published_schema = df.schema
            with (
                repartition_for_write(df, counts.expected, partition_columns) as arranged,
                destination.stage_rows(arranged, partition_columns) as (staged, commit),
            ):
                counts.verify_staged(df if staged is arranged else staged, self.table_slice)
                raise_if_terminated()
                if self._added_fields:
                    destination.add_columns(self._added_fields)
                commit(counts)
            ignore_termination()

    def read_published(self) -> DataFrame:
        assert isinstance(self._destination, Destination)
        rows = self._destination.read_slice(self._published_schema)
        assert rows
        return rows

    def read_other_rows(self, result_schema: T.StructType) -> DataFrame | None:
        """Return the target's rows that the run does not replace, or None if there are none."""
        if isinstance(self._destination, NewTable) or not self.table_slice.columns:
            return None
        schema = self._destination.get_schema(result_schema)
        return self._destination.read_other_rows(schema) if schema else None

    def _align_result(self, destination: Destination, df: DataFrame) -> tuple[DataFrame, list[str]]:
        requested = self._get_requested_partitions(df.schema)
        if schema := destination.get_schema(df.schema):
            df = align_to_schema(df, schema, "the target", merges_schema=self.target.merges_schema)
        self._added_fields = list_added_fields(df.schema, schema) if schema else []
        return df, destination.get_partition_columns(df.schema, requested)

    def _get_requested_partitions(self, schema: T.StructType) -> list[str]:
        """A new target is partitioned by the slice's columns, so that later runs replace only their own files."""
        types = get_types_by_name(schema)
        plain = [name for name in self.table_slice.columns if "timestamp" not in types[name.lower()].typeName()]
        return self.target.partition_by or plain

    def _create_table(self, table: NewTable, df: DataFrame) -> Destination:
        creation_error = ImbalSparkError(f"{self.target} was dropped during the run.")
        try:
            table.create_empty(df, self._get_requested_partitions(df.schema))
        except ImbalSparkError as error:  # which does not matter if another run has created it
            creation_error = error
        destination = self._destination = self._open_destination()
        if isinstance(destination, NewTable):
            raise creation_error
        if destination.has_slice_rows():
            raise TargetBusyError(f"Another run created {self.target} and wrote this slice first.")
        return destination

    def _open_destination(self) -> Destination | NewTable:
        if self.target.format in TABLE_FORMATS:
            require_package(self.spark, self.target.format)
        destination = (
            self._open_table(self.target.table) if self.target.table else self._open_path(str(self.target.path))
        )
        if self.target.format not in (None, destination.format):
            raise ImbalSparkError(
                f"{self.target} is {destination.format}, not {self.target.format}. Remove output.format, or write "
                "elsewhere."
            )
        if isinstance(destination, Destination):
            destination.acquire_target(self._exit_stack)
        return destination

    def _open_table(self, name: str) -> Destination | NewTable:
        spark, target = self.spark, self.target
        if not (table := find_table(spark, name)):
            if target.format in TEXT_FORMATS:
                raise ImbalSparkError("A new table can be Parquet, ORC, Delta or Iceberg. Change output.format.")
            if target.format != "iceberg":  # Iceberg's catalogs may create a namespace on demand
                require_namespace(spark, name)
            if location := get_option(target.spark_options, "path"):
                path, file_system = self._validate_path(location)
                for entry in (entry for entry in file_system.list_tree(path) if not entry.is_directory):
                    raise ImbalSparkError(f"The new table's location holds {entry.path}. Change output.options.path.")
            return NewTable(spark, self.table_slice, target.format, target.spark_options, name, None)
        require_replaceable(table, target)
        options = exclude_options(target.spark_options, "path")  # which only says where to create the table
        common = spark, self.table_slice, table.format, options, target.mode == "overwrite"
        if table.format in TABLE_FORMATS:
            if table.location:
                reject_overlap(table.location, "output", self._input_paths)
            return TransactionalDestination(*common, VersionedTable(spark, table.format, table.name, table.location))
        return CatalogDirectoryDestination(*common, self._validate_path(str(table.location))[0], False, table)

    def _open_path(self, user_path: str) -> Destination | NewTable:
        spark, target = self.spark, self.target
        path, file_system = self._validate_path(user_path)
        file_format = _detect_format(file_system, path) or target.format or get_suffix_format(path) or "parquet"
        if file_format in ("iceberg", "hudi"):
            raise ImbalSparkError(
                f"{file_format.capitalize()} tables are written through a catalog. Use --output-table."
            )
        common = spark, self.table_slice, file_format, target.spark_options, target.mode == "overwrite"
        if file_format != "delta":
            return DirectoryDestination(*common, path, self._escapes_formulas)
        require_package(spark, "delta")
        if any(entry.name.endswith(".json") for entry in file_system.list_directory(f"{path}/_delta_log")):
            return TransactionalDestination(*common, VersionedTable(spark, "delta", None, path))
        # VACUUM would delete whatever else is in the directory of a Delta table.
        verify_owned_files(file_system, path, (e for e in file_system.list_tree(path) if not e.is_directory), "parquet")
        return NewTable(spark, self.table_slice, "delta", target.spark_options, None, path)

    def _validate_path(self, user_path: str) -> tuple[str, FileSystem]:
        path = resolve_path(self.spark, user_path)
        reject_overlap(path, "output", self._input_paths)
        file_system = get_file_system(self.spark, path)
        reject_enclosing_table(file_system, path, "output", allow_root=True)
        return path, file_system


def _detect_format(file_system: FileSystem, path: str) -> str | None:
    """Return the format of the data at `path`, if its metadata or the name of its first part file shows it."""
    if table_format := detect_table_format(file_system, path):
        return table_format
    entries = [e for e in file_system.list_directory(path) if not is_hidden(e.name)]
    formats = (
        _detect_format(file_system, entry.path) if entry.is_directory else get_suffix_format(entry.name)
        for entry in entries
        if ("=" in entry.name if entry.is_directory else is_generated_name(entry.name) or "=" in path)
    )
    return next((one for one in formats if one not in (None, *TABLE_FORMATS, "hudi")), None)
