"""A directory of files. Rows are staged beside it and swapped in, partition by partition."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, TargetBusyError
from imbal_spark.io.directory_swap import DirectorySwap
from imbal_spark.io.file_dataset import FileDataset
from imbal_spark.io.listing import Partition
from imbal_spark.io.locations import TEXT_FORMATS, merge_options
from imbal_spark.io.lock import TargetLock
from imbal_spark.io.ownership import is_bookkeeping, is_hidden, verify_owned_files
from imbal_spark.io.reconciliation import RowCounts, require_equal_counts
from imbal_spark.io.recorded_schema import SCHEMA_FILE
from imbal_spark.io.schema_alignment import align_to_schema, get_types_by_name
from imbal_spark.io.targets.base import Commit, Destination
from imbal_spark.io.targets.file_writer import FileWriter
from imbal_spark.io.targets.stored_files import StoredFiles
from imbal_spark.io.targets.trial_write import create_trial_directory
from imbal_spark.runtime.file_system import FileEntry, get_file_system
from imbal_spark.runtime.paths import escape_glob
from imbal_spark.runtime.permissions import PermissionSnapshot, make_private_directory
from imbal_spark.runtime.spark_errors import log_and_suppress_errors
from imbal_spark.runtime.termination import raise_if_terminated

_WHOLE_TARGET = [""]


@dataclass
class DirectoryDestination(Destination):
    """`_stored` is None if the run replaces the whole directory, and so defines its schema and its layout."""

    path: str
    escapes_formulas: bool
    is_in_catalog: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._file_system = get_file_system(self.spark, self.path)
        self._lock = TargetLock(self._file_system, self.path)
        self._swap = DirectorySwap(self._file_system, self.path, self._register_partitions)
        self._stored: StoredFiles | None = None
        self._data_fields: list[T.StructField] | None = None
        self.plain_columns: list[str] = []  # written without a Parquet dictionary
        self.options = merge_options({"timeZone": self.table_slice.time_zone}, self.options)

    @property
    def location(self) -> str:
        return self.path

    def acquire_target(self, exit_stack: ExitStack | None) -> None:
        if exit_stack:
            exit_stack.enter_context(self._lock)
            self._swap.rollback_and_clean()
        else:
            self._lock.raise_if_held()
            self._swap.reject_uncommitted_swap()
        self._stored = self._open_stored_files(T.StructType())
        if self._stored and self._file_system.supports_rename:
            return  # its partitions are checked once the result has given their columns a type
        self._validate_replaced_paths([] if self._stored else _WHOLE_TARGET)
        if all(is_bookkeeping(file.name) for file in self._list_files(_WHOLE_TARGET)):
            return
        if not self._stored and not self.overwrite:
            raise ImbalSparkError(f"{self.path} exists. Give --mode overwrite to replace it, or choose another path.")
        if not self._file_system.supports_rename:
            raise ImbalSparkError(
                f"{self.path} is on an object store, where a directory cannot be swapped safely. Write to a new "
                'path, or to a Delta table (output.format = "delta").'
            )

    def get_schema(self, result_schema: T.StructType | None = None) -> T.StructType | None:
        if self._stored and result_schema:  # its types are preferred where the files record none
            self._stored = self._open_stored_files(result_schema)
        if not self._stored:
            return None
        dataset = self._stored.dataset
        if not result_schema and self.format in TEXT_FORMATS and not dataset.recorded:
            return None
        self._data_fields = self._data_fields or self._stored.infer_data_fields()
        fields = self._data_fields or [f for f in result_schema or () if f.name not in dataset.partition_schema.names]
        schema = T.StructType([*fields, *(dataset.partition_schema if result_schema or dataset.recorded else ())])
        if self.format in TEXT_FORMATS and not dataset.recorded:
            self._stored.declared_schema = schema
        return schema

    def get_partition_columns(self, schema: T.StructType, requested: list[str]) -> list[str]:
        if self._stored:
            return self._stored.dataset.partition_schema.names
        if not requested:
            with suppress(ImbalSparkError):  # an inconsistent layout is not kept
                return [
                    name
                    for name in self._open_dataset(self.path, schema).partition_schema.names
                    if name in schema.names
                ]
        return requested

    def has_slice_rows(self) -> bool:
        return bool(self._stored and (rows := self._stored.read_slice()) and not rows.isEmpty())

    def read_slice(self, schema: T.StructType) -> DataFrame | None:
        return StoredFiles(self._open_dataset(self.path, schema), self.table_slice, schema).read_slice()

    def read_other_rows(self, schema: T.StructType) -> DataFrame | None:
        if not self._stored:
            return None
        if self.format in TEXT_FORMATS:
            return self._stored.read_complement(self._stored.dataset.partitions)
        # A damaged file of another slice does not block this one.
        reader = self.spark.read.schema(schema).options(**self.options, ignoreCorruptFiles=True)
        return reader.load(escape_glob(self.path), self.format).where(self.table_slice.build_complement(schema))

    def validate_write(self, df: DataFrame, partition_columns: list[str]) -> None:
        writer = self._create_writer(df.schema, partition_columns)
        with create_trial_directory(self.spark, self.path) as trial_path:
            if target := self._file_system.get_entry(self.path) if self._file_system.supports_rename else None:
                make_private_directory(self._file_system, trial_path)
            writer.try_write(df, trial_path)
            if target:
                PermissionSnapshot(self._file_system, self.path, [target]).apply_to_tree(trial_path)
        if stored := self._stored:
            self._validate_replaced_paths([partition.relative_path for partition in stored.slice_partitions])
            if stored.shares_files and (rows := stored.read_complement(stored.slice_partitions)):
                # These rows may be rewritten with the result.
                self._align_retained_rows(rows, df.schema)

    def add_columns(self, fields: list[T.StructField]) -> None:
        """Each file has its own schema."""

    def _align_retained_rows(self, rows: DataFrame, schema: T.StructType) -> DataFrame:
        """They may predate a column. They may not have one that `schema` lacks, because it would be lost."""
        schema = T.StructType([T.StructField(field.name, field.dataType) for field in schema])  # all are nullable
        return align_to_schema(align_to_schema(rows, schema, self.path, merges_schema=True), schema, self.path)

    @contextmanager
    def stage_rows(self, df: DataFrame, partition_columns: list[str]) -> Iterator[tuple[DataFrame, Commit]]:
        writer = self._create_writer(df.schema, partition_columns)
        if not self._file_system.supports_rename:
            yield df, partial(self._write_directly, writer, df)
            return
        try:
            self._swap.create_staging_directory()
            self._write_files(writer, df, self._swap.staging_directory)
            yield self._read_staged_rows(df.schema) or df.limit(0), partial(self._swap_staged_files, writer)
        except BaseException:
            self._lock.renew_lease()  # if another run has taken over, the work directory is that run's
            self._swap.rollback_and_clean()
            raise
        with log_and_suppress_errors("The replaced files could not be deleted"):
            self._swap.rollback_and_clean()

    def _swap_staged_files(self, writer: FileWriter, counts: RowCounts) -> None:
        schema, staging_directory = writer.record.schema, self._swap.staging_directory
        if stored := self._open_stored_files(schema):  # listed again, because other programs may have added files
            stored.declared_schema = self._stored.declared_schema if self._stored else None
        relative_paths, partitions = _WHOLE_TARGET, stored.slice_partitions if stored else []
        if stored and writer.record.partition_columns:
            staged_paths = [one.relative_path for one in self._open_dataset(staging_directory, schema).partitions]
            partitions = stored.select_replaced_partitions(staged_paths)
            relative_paths = sorted({*staged_paths, *(partition.relative_path for partition in partitions)})
            if self._needs_record(writer) and stored.dataset.recorded != writer.record:
                relative_paths.append(f"/{SCHEMA_FILE}")
        replaced_files = self._list_files(relative_paths)
        self._verify_ownership(replaced_files)
        if stored and stored.shares_files and (retained := stored.read_complement(partitions)):
            expected_count = counts.expected + retained.count()
            self._write_files(writer, self._align_retained_rows(retained, schema), staging_directory)
            actual_count = rows.count() if (rows := self._read_staged_rows(schema)) else 0
            require_equal_counts("staged together with those outside the slice", actual_count, expected_count)
        self._copy_permissions(relative_paths, stored.dataset.partitions[-1:] if stored else [])
        staged_files = [
            file for path in relative_paths for file in self._swap.list_files(staging_directory + path, path)
        ]

        def verify_swap(moved_files: list[FileEntry]) -> None:
            published_files = self._list_files(relative_paths)
            for file in sorted(set(moved_files) ^ set(replaced_files) | set(published_files) ^ set(staged_files)):
                raise TargetBusyError(f"{file.path} changed during the run, so it was not replaced. Run the job again.")
            # A directory now holds exactly the files that were counted. A catalog decides for itself which it reads.
            counts.verify_published(self._count_published_rows(schema) if self.is_in_catalog else counts.staged or 0)
            raise_if_terminated()

        self._lock.renew_lease()
        self._swap.swap_paths(relative_paths, verify_swap)

    def _write_directly(self, writer: FileWriter, df: DataFrame, counts: RowCounts) -> None:
        """For an object store, where `acquire_target` has verified that the target holds no data."""
        existing_files = set(self._list_files(_WHOLE_TARGET))
        try:
            self._write_files(writer, df, self.path)
            self._register_partitions(
                [one.relative_path for one in self._open_dataset(self.path, df.schema).partitions]
            )
            counts.verify_published(self._count_published_rows(df.schema))
        except BaseException:
            written_files = set(self._list_files(_WHOLE_TARGET)) - existing_files
            self._verify_ownership(written_files)
            for file in written_files:
                self._file_system.delete_path(file.path)
            raise

    def _write_files(self, writer: FileWriter, df: DataFrame, directory: str) -> None:
        writer.append_rows(df, directory)
        for file in self._file_system.list_directory(directory):
            if not (file.is_directory or file.size or is_hidden(file.name)):  # from a task with no rows
                self._file_system.delete_path(file.path)
        if self._needs_record(writer):
            writer.record.write_to(self._file_system, directory)

    def _read_staged_rows(self, schema: T.StructType) -> DataFrame | None:
        dataset = self._open_dataset(self._swap.staging_directory, schema)
        return dataset.read_partitions(dataset.partitions, schema)

    def _count_published_rows(self, schema: T.StructType) -> int:
        return rows.count() if (rows := self.read_slice(schema)) else 0

    def _copy_permissions(self, relative_paths: list[str], sample_partitions: list[Partition]) -> None:
        """Model the staged entries on the replaced ones, and a new partition on `sample_partitions`."""
        paths = [*relative_paths, *(partition.relative_path for partition in sample_partitions)]
        parents = {"/".join(path.split("/")[:depth]) for path in paths for depth in range(1, path.count("/") + 1)}
        entries = [
            *self._list_entries(paths),
            *filter(None, (self._file_system.get_entry(self.path + p) for p in parents)),
        ]
        PermissionSnapshot(self._file_system, self.path, entries).apply_to_tree(self._swap.staging_directory)

    def _create_writer(self, schema: T.StructType, partition_columns: list[str]) -> FileWriter:
        writer = FileWriter.from_schema(schema, partition_columns, self.format, self.options, self.escapes_formulas)
        writer = writer.disable_dictionaries(self.plain_columns)
        recorded = self._stored and self._stored.dataset.recorded
        return writer.apply_recorded_schema(recorded, self.path) if recorded else writer

    def _open_dataset(self, path: str, schema: T.StructType) -> FileDataset:
        options = self.options
        if self.format in TEXT_FORMATS:
            dialect = FileWriter.from_schema(T.StructType(), [], self.format, options, False).record.options
            options = dialect | {"timeZone": self.table_slice.time_zone}
        return FileDataset(self.spark, path, self.format, options, expected_types=get_types_by_name(schema))

    def _list_entries(self, relative_paths: list[str]) -> list[FileEntry]:
        return [entry for path in relative_paths for entry in self._file_system.list_tree(self.path + path)]

    def _list_files(self, relative_paths: list[str]) -> list[FileEntry]:
        return [entry for entry in self._list_entries(relative_paths) if not entry.is_directory]

    def _open_stored_files(self, schema: T.StructType) -> StoredFiles | None:
        if not self.table_slice.columns or not (dataset := self._open_dataset(self.path, schema)).first_file:
            return None
        return StoredFiles(dataset, self.table_slice)

    def _validate_replaced_paths(self, relative_paths: list[str]) -> None:
        entries = self._list_entries(relative_paths)
        self._verify_ownership(entry for entry in entries if not entry.is_directory)
        for entry in filter(None, [self._file_system.get_entry(self.path), *entries]):
            if entry.is_directory and not self._file_system.is_writable(entry.path):
                raise ImbalSparkError(f"{entry.path} is read-only for this user. Grant write access, and run again.")

    def _verify_ownership(self, files: Iterable[FileEntry]) -> None:
        verify_owned_files(self._file_system, self.path, files, self.format, is_in_catalog=self.is_in_catalog)

    def _needs_record(self, writer: FileWriter) -> bool:
        return not self.is_in_catalog and (self.format in TEXT_FORMATS or bool(writer.record.partition_columns))

    def _register_partitions(self, relative_paths: list[str]) -> None:
        """A plain directory has no catalog to update."""
