"""Read CSV files on executors. Spark delivers each file's bytes to one task, which parses them with `CsvFile`."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io import csv_options, csv_types, isolation
from imbal_spark.io.csv_parser import CsvFile
from imbal_spark.runtime import sql
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import get_parallelism

_CHUNK_BYTES = 4096  # Spark 3 limits an Arrow batch by its row count only, so long lines are split
_MAX_PROFILE_ROWS = 300_000  # files with one header stay far below it
_PROFILE_SCHEMA = """position long, kind string, length int, cell_count long, example string, name string,
    reading string, column_count long, sep string, path string"""


def read_csv(
    spark: SparkSession,
    paths: list[str],
    options: dict[str, str],
    *,
    column_types: dict[str, str],
    expected_types: dict[str, T.DataType],
    recorded_schema: T.StructType | None,
    partition_schema: T.StructType,
) -> DataFrame:
    """Read the glob-escaped files `paths`, and append the columns of `partition_schema`.

    A column's type comes from `column_types`, else from `expected_types` (by lower-case name) if no value changes,
    else from a pass over all cells. `recorded_schema`, for files that a job wrote, replaces all three.
    """
    options = csv_options.normalize_read_options(options)
    columns = [csv_types.CsvColumn(field.name, field.dataType, "exact") for field in recorded_schema or ()]
    chunks, recorded_names = _read_chunks(spark, paths, options, partition_schema), [column.name for column in columns]

    def open_files(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[CsvFile, list[pa.Scalar]]]:
        for (path, *partition_values), parts in groupby(_split_by_file(batches), lambda part: part[0]):
            yield CsvFile(unquote(path.as_py()), (data for _, data in parts), options, recorded_names), partition_values

    def profile_files(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for file, _ in open_files(batches):
            yield from profile_file(file, expected_types)

    def convert_files(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for file, partition_values in open_files(batches):
            for arrays in convert_file(file, columns):
                arrays += [pa.repeat(value, len(arrays[0])) for value in partition_values]
                yield pa.record_batch(arrays, names=schema.names)

    if not columns:
        keys = ["position", "kind", "length", "reading", "name", "column_count", "sep"]
        groups = chunks.mapInArrow(profile_files, _PROFILE_SCHEMA).groupBy(keys)
        profile = groups.agg(F.sum("cell_count").alias("cell_count"), F.min(F.struct("example", "path")).alias("first"))
        with track_phase(spark, "infer CSV types"):
            rows = profile.select("*", "first.*").limit(_MAX_PROFILE_ROWS).collect()
        columns = csv_types.choose_columns(rows, column_types, expected_types, options)
    elif not all(path.endswith(".csv") for path in paths):
        chunks.count()  # Spark 3 does not name a truncated compressed file, so fail while the caller can find it
    fields = [T.StructField(column.name, column.data_type) for column in columns if column.data_type]
    schema = T.StructType([*fields, *(T.StructField(field.name, field.dataType) for field in partition_schema)])
    return chunks.mapInArrow(convert_files, schema)


def profile_file(file: CsvFile, expected_types: dict[str, T.DataType]) -> Iterator[pa.RecordBatch]:
    """Yield rows of `_PROFILE_SCHEMA` for each block."""
    width, sep, types = len(file.names), file.dialect.sep, [expected_types.get(name.lower()) for name in file.names]
    null_row = [pa.nulls(1, pa.string())] * width  # makes a file without rows report its header
    for block in chain([null_row], file.read_columns()):
        groups = csv_types.profile_cells(block, sep, file.options)
        readings = list(map(csv_types.find_reading, block, types))
        for values in (file.names, readings, [width] * width, [sep] * width, [file.path] * width):
            groups.append(pa.array(values).take(groups[0]))
        yield from pa.table(groups, names=_PROFILE_SCHEMA.split()[::2]).to_batches()


def convert_file(file: CsvFile, columns: list[csv_types.CsvColumn]) -> Iterator[list[pa.Array]]:
    """Yield the typed columns of each block."""
    if file.names != (names := [column.name for column in columns]):
        raise ImbalSparkError(f"{file.path} has the header {file.names[:20]}, not {names[:20]}. Fix or remove it.")
    for block in file.read_columns():
        arrays = []
        try:
            for cells, column in zip(block, columns):
                arrays += [csv_types.convert_cells(cells, column, file.options)] if column.data_type else []
        except ValueError as error:
            raise ImbalSparkError(
                f'Column "{column.name}" of {file.path}: {error}. The cell does not fit its type. Fix it, or change '
                "input.types or input.options.decimal, .dateFormat or .timestampFormat."
            ) from None
        yield arrays


def _read_chunks(spark: SparkSession, paths: list[str], options: dict[str, str], partitions: T.StructType) -> DataFrame:
    """Return the columns `data`, `path` and the partition values, with each file's bytes in one task, in order."""
    reader_options = {key: value for key, value in options.items() if "." in key or key in csv_options.SCAN_OPTIONS}
    reader = spark.read.options(**reader_options, **isolation.READ_OPTIONS, lineSep="\n")
    lines = reader.load(paths, "text", T.StructType([T.StructField("imbal_line", T.StringType()), *partitions]))
    chunks = lines.select(
        F.expr("concat(binary(imbal_line), x'0A')").alias("line"),
        F.col("_metadata.file_path").alias("path"),
        *(sql.get_column(name).alias(f"partition_{index}") for index, name in enumerate(partitions.names)),
        F.col("_metadata.file_block_start").alias("block_start"),
        F.monotonically_increasing_id().alias("line_index"),
    ).selectExpr("*", f"explode(sequence(1, length(line), {_CHUNK_BYTES})) AS start")
    chunks = chunks.selectExpr(f"substring(line, start, {_CHUNK_BYTES}) AS data", *chunks.columns[1:])
    order = ["block_start", "line_index", "start"]
    task_count = min(len(paths), 4 * get_parallelism(spark))
    return chunks.repartition(task_count, "path").sortWithinPartitions("path", *order).drop(*order)


def _split_by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[list[Any], bytes]]:
    """Yield the path and partition values, and the joined bytes, of each run of rows from one file."""
    for batch in batches:
        ends = pc.run_end_encode(batch["path"]).run_ends.to_pylist()
        runs = pc.binary_join(pa.ListArray.from_arrays([0, *ends], batch["data"].cast(pa.binary())), b"")
        for end, data in zip(ends, runs):
            yield [column[end - 1] for column in batch.columns[1:]], data.as_py()
