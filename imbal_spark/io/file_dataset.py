"""Reading the Parquet, ORC, JSON or CSV files under a path as one DataFrame over a fixed list of files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io import isolation
from imbal_spark.io.csv_reader import read_csv
from imbal_spark.io.formulas import escape_formula_text, remove_formula_escapes
from imbal_spark.io.json_reader import read_json
from imbal_spark.io.listing import FileLister, Partition, create_hidden_file_error, expand_glob, parse_partition_name
from imbal_spark.io.locations import TEXT_FORMATS, exclude_options, get_option, get_suffix_format, merge_options
from imbal_spark.io.ownership import is_hidden
from imbal_spark.io.partition_types import infer_partition_schema, prune_partitions
from imbal_spark.io.reconciliation import RowCountError
from imbal_spark.io.recorded_schema import find_recorded_schema
from imbal_spark.io.schema_alignment import get_types_by_name, select_schema, union_frames
from imbal_spark.io.slices import Slice
from imbal_spark.runtime import sql
from imbal_spark.runtime.file_system import FileEntry, get_file_system, resolve_path
from imbal_spark.runtime.paths import escape_glob, find_relative_path, normalize_location, parse_uri, split_path
from imbal_spark.runtime.session_capabilities import get_spark_context
from imbal_spark.runtime.spark_errors import DAMAGED_FILE_PATTERN, summarize_error

_LISTING_OPTIONS = ("basePath", "pathGlobFilter", "modifiedAfter", "modifiedBefore", "recursiveFileLookup")
_PARALLEL_LISTING_THRESHOLD = 32  # above this many paths, Spark runs one task for each
_EMPTY_CHECKSUM_BYTES = 8


class FileDataset:
    """`user_types` is `input.types`. `expected_types`, by lower-case name, replaces inference if it is lossless."""

    def __init__(
        self,
        spark: SparkSession,
        path: str,
        file_format: str | None,
        options: dict[str, str],
        user_types: dict[str, str] | None = None,
        expected_types: dict[str, T.DataType] | None = None,
    ) -> None:
        self.spark, self.path, self.file_system = spark, path, get_file_system(spark, path)
        self.lister = FileLister(self.file_system, options)
        self.roots = expand_glob(self.file_system, path)
        self.partitions = [partition for root in self.roots for partition in self._list_partitions(root, options)]
        self.recorded = find_recorded_schema(self.file_system, self.roots[0]) if self.roots else None
        if any(find_recorded_schema(self.file_system, root) != self.recorded for root in self.roots[1:]):
            self.recorded = None
        self.first_file = self.lister.find_first_file(self.partitions)
        suffix_format = self.first_file and get_suffix_format(self.first_file.name)
        self._is_format_inferred, self.format = not file_format, file_format or suffix_format or "parquet"
        if self.recorded and self.recorded.format != self.format:
            self.recorded = None
        if self.recorded:  # its time zone, if any, is that of the timestamps in the directory names
            recorded_options = self.recorded.options
            options = merge_options(recorded_options, exclude_options(options, *recorded_options.keys() & {"timeZone"}))
        self._options = merge_options(exclude_options(options, *_LISTING_OPTIONS), isolation.READ_OPTIONS)
        self.expected_types = expected_types or {}

        if len(layouts := {tuple(partition.values): partition for partition in self.partitions}) > 1:
            first, second, *_ = layouts.values()
            raise ImbalSparkError(f"{first.path} and {second.path} have different partition columns. Read one of them.")
        known_types = self.expected_types | (get_types_by_name(self.recorded.schema) if self.recorded else {})
        self.partition_schema = infer_partition_schema(self.partitions, user_types or {}, known_types)
        self._user_types = {k: v for k, v in (user_types or {}).items() if k not in self.partition_schema.names}
        if self.format != "csv":
            reject_column_types(self._user_types)

    def select_partitions(self, table_slice: Slice) -> list[Partition]:
        time_zone = get_option(self._options, "timeZone") or table_slice.time_zone
        return prune_partitions(self.partitions, self.partition_schema, table_slice, time_zone)

    def list_files(self, partitions: list[Partition]) -> list[FileEntry]:
        """Return the data files of `partitions`, and refuse any that cannot be read."""
        files = [file for partition in partitions for file in self.lister.list_files(partition)]
        for path in sorted(self.lister.ignored_paths):
            directory, name = split_path(path)
            is_data = is_hidden(name) and get_suffix_format(name) == self.format
            if is_data and any(f"{partition.path}/".startswith(f"{directory}/") for partition in partitions):
                raise create_hidden_file_error(path)
        skipped = {file.path for file in files if self._is_empty_spark_output(file)}
        if self.lister.has_commit_log:
            reader = self.spark.read.options(**self.lister.options)
            committed = {key for root in self.roots for key in list_input_files(reader.text(escape_glob(root)))}
            skipped |= {file.path for file in files if normalize_location(file.path) not in committed}
        self.lister.ignored_paths |= skipped
        files = [file for file in files if file.path not in skipped]
        for file in files:
            self._validate_file(file)
        return files

    def read_partitions(self, partitions: list[Partition], schema: T.StructType | None = None) -> DataFrame | None:
        """Return the rows of `partitions`, or None if they have no files. A `schema` replaces inference and merging."""
        partitions_by_root: dict[str | None, list[Partition]] = {}
        for partition in partitions:
            partitions_by_root.setdefault(partition.root if partition.values else None, []).append(partition)
        frames: dict[str, DataFrame] = {}
        for root, group in partitions_by_root.items():
            if files := self.list_files(group):
                options = self._options | ({"basePath": root} if root else {"recursiveFileLookup": "true"})
                frames |= self._read_files(files, options, schema)
        return union_frames(frames) if frames else None

    def cast_empty_columns(self, df: DataFrame, partitions: list[Partition]) -> DataFrame:
        """Give a CSV or JSON column with no value in `df`, the rows of `partitions`, its type in all partitions."""
        known_names = {*self.expected_types, *map(str.lower, (*self._user_types, *self.partition_schema.names))}
        names = [name for name in df.columns if name.lower() not in known_names]
        if self.format not in TEXT_FORMATS or self.recorded or not names or len(partitions) == len(self.partitions):
            return df
        value_counts = df.select(*(F.count(sql.get_column(name)) for name in names)).collect()[0]
        if not (empty_names := {name for name, count in zip(names, value_counts) if not count}):
            return df
        with suppress(ImbalSparkError):  # a damaged file outside the slice does not block it
            all_fields = {field.name: field for field in (self.read_partitions(self.partitions) or df).schema}
            fields = [all_fields[field.name] if field.name in empty_names else field for field in df.schema]
            return select_schema(df.drop(*empty_names), T.StructType(fields))
        return df

    def add_missing_columns(self, df: DataFrame, partitions: list[Partition]) -> DataFrame:
        """Add, as nulls, the columns that only partitions other than `partitions` have."""
        if self.format == "csv" or (self.format == "json" and self.recorded) or len(partitions) == len(self.partitions):
            return df
        fields = {field.name.lower(): field for field in df.schema}
        for schema in self._read_all_schemas():
            fields |= {field.name.lower(): field for field in schema if field.name.lower() not in fields}
        ordered = sorted(fields.values(), key=lambda field: field.name in self.partition_schema.names)
        return df if len(fields) == len(df.columns) else select_schema(df, T.StructType(ordered))

    def _read_all_schemas(self) -> list[T.StructType]:
        """If a damaged file or a type conflict anywhere prevents a merge, use only the first and the last partition."""
        options = merge_options({"mergeSchema": "true", "mode": "FAILFAST"}, self.lister.options)
        with suppress(Exception):
            return [self.spark.read.options(**options).load(list(map(escape_glob, self.roots)), self.format).schema]
        schemas = []
        for partition in (self.partitions[0], self.partitions[-1]):
            with suppress(ImbalSparkError):
                schemas += [df.schema] if (df := self.read_partitions([partition])) else []
        return schemas

    def _list_partitions(self, root: str, options: dict[str, str]) -> list[Partition]:
        partitions = self.lister.list_partitions(root)
        if not (base_path := get_option(options, "basePath")):
            return partitions
        if (names := find_relative_path(base_path := resolve_path(self.spark, base_path), root)) is None:
            raise ImbalSparkError(f"{root} is not below input.options.basePath={base_path}.")
        values = dict(parse_partition_name(name) for name in names if "=" in name)
        return [replace(partition, root=base_path, values=values | partition.values) for partition in partitions]

    def _is_empty_spark_output(self, file: FileEntry) -> bool:
        """Spark's first task writes a file even if it has no rows. A checksum, if any, tells that from truncation."""
        if file.size or self.format != "json" or self.recorded or not file.name.startswith("part-00000-"):
            return False
        checksum = self.file_system.get_entry(f"{split_path(file.path)[0]}/.{file.name}.crc")
        return not checksum or checksum.size == _EMPTY_CHECKSUM_BYTES

    def _validate_file(self, file: FileEntry) -> None:
        if not file.size:
            raise ImbalSparkError(f"{file.path} is empty (0 bytes), so its rows may be lost. Rewrite or delete it.")
        if ":" in file.name and parse_uri(file.path)[0] in ("", "file", "hdfs"):
            raise ImbalSparkError(f"Hadoop cannot open {file.path}, because its name has a colon. Rename the file.")
        if self._is_format_inferred and (suffix_format := get_suffix_format(file.name)) not in (None, self.format):
            raise ImbalSparkError(
                f"{file.path} is {suffix_format}, but {self.first_file and self.first_file.path} is {self.format}. "
                "Move one of them, or select files with input.options.pathGlobFilter."
            )

    def _read_files(
        self, files: list[FileEntry], options: dict[str, str], schema: T.StructType | None
    ) -> dict[str, DataFrame]:
        """Return DataFrames that together hold the rows of `files`, each under a description of its files."""
        description = files[0].path if len(files) == 1 else f"the files from {files[0].path} to {files[-1].path}"
        read = self._read_text_files if self.format in TEXT_FORMATS else self._read_columnar_files
        try:
            return {description: read(files, options, schema)}
        except (ImbalSparkError, RowCountError):
            raise
        except Exception as error:
            if len(files) == 1:
                raise _create_unreadable_file_error(files[0].path, self.format, error) from error
        # Spark merges only equal types and does not say which file it failed on, so bisect.
        middle = len(files) // 2
        return self._read_files(files[:middle], options, schema) | self._read_files(files[middle:], options, schema)

    def _read_text_files(
        self, files: list[FileEntry], options: dict[str, str], schema: T.StructType | None
    ) -> DataFrame:
        recorded, partition_columns = self.recorded, self.partition_schema.names
        read = (
            partial(read_json, is_verified=bool(schema))
            if self.format == "json"
            else partial(read_csv, column_types=self._user_types)
        )
        schema = schema or (recorded.schema if recorded and not self._user_types else None)
        is_escaped = bool(recorded and recorded.escapes_formulas)
        if schema:
            omitted = recorded.partition_columns if recorded else partition_columns
            fields = [field for field in schema if field.name not in omitted]
            schema = T.StructType(
                [T.StructField(escape_formula_text(f.name) if is_escaped else f.name, f.dataType) for f in fields]
            )
        paths = [escape_glob(file.path) for file in files]
        df = read(
            self.spark,
            paths,
            exclude_options(options, "recursiveFileLookup", *isolation.READ_OPTIONS)
            if self.format == "csv"
            else options,
            expected_types=self.expected_types,
            recorded_schema=schema,
            partition_schema=self.partition_schema,
        )
        return remove_formula_escapes(df, partition_columns) if is_escaped else df

    def _read_columnar_files(
        self, files: list[FileEntry], options: dict[str, str], schema: T.StructType | None
    ) -> DataFrame:
        reader = self.spark.read.format(self.format).options(**merge_options({"mergeSchema": "true"}, options))
        paths = [escape_glob(file.path) for file in files]
        expected_files = {normalize_location(file.path) for file in files}
        # A classic session lists a directory once, and far faster than many files. Connect lists it for each action.
        if len(files) > _PARALLEL_LISTING_THRESHOLD and get_spark_context(self.spark):
            directories = sorted({escape_glob(split_path(file.path)[0]) for file in files})
            if list_input_files(self.spark.read.options(**options).text(directories)) == expected_files:
                paths = directories
        df = (reader.schema(schema) if schema else reader).load(paths)
        partition_types = get_types_by_name(self.partition_schema)
        if not schema and not partition_types.items() <= get_types_by_name(df.schema).items():
            fields = [field for field in df.schema if field.name.lower() not in partition_types]
            df = reader.schema(T.StructType([*fields, *self.partition_schema])).load(paths)
        for path in sorted(list_input_files(df) ^ expected_files):
            raise RowCountError(f"Spark and the job disagree on whether {path} is part of {self.path}. Run it again.")
        return df


def list_input_files(df: DataFrame) -> set[str]:
    """Return the normalized locations of the files that a scan reads."""
    return {normalize_location(unquote(path)) for path in df.inputFiles()}


def reject_column_types(user_types: dict[str, str]) -> None:
    for name in user_types:
        raise ImbalSparkError(f'input.types is for CSV columns and partition directories, and "{name}" is neither.')


def _create_unreadable_file_error(path: str, file_format: str, error: Exception) -> ImbalSparkError:
    if "NANOS" in str(error):
        return ImbalSparkError(
            f"{path} has timestamps in nanoseconds, which Spark cannot read. Write them in microseconds; in pandas: "
            'to_parquet(path, coerce_timestamps="us", allow_truncated_timestamps=True).'
        )
    if re.search(DAMAGED_FILE_PATTERN, str(error)):
        return ImbalSparkError(f"{path} is truncated, damaged or not {file_format}. Rewrite it, or move it elsewhere.")
    return ImbalSparkError(f"Cannot read {path} as {file_format}: {summarize_error(error)}")


@contextmanager
def convert_damaged_file_errors() -> Iterator[None]:
    """Replace Spark's stack trace for a file that fails during a scan by one message that names the file."""
    try:
        yield
    except ImbalSparkError:
        raise
    except Exception as error:
        file = re.search(r"(?:reading|footer for) file:? (\S+?)\.?(?:\s|$)", str(error))
        if file and re.search(f"{DAMAGED_FILE_PATTERN}|NANOS", str(error)):
            raise _create_unreadable_file_error(unquote(file[1]), "in the table's format", error) from error
        raise
