"""JSON Lines files and JSON documents. Spark parses both, but must be told which each file is."""

import re
from urllib.parse import unquote

from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.locations import exclude_options, get_option, merge_options
from imbal_spark.io.schema_alignment import can_widen, union_frames
from imbal_spark.runtime import sql
from imbal_spark.runtime.paths import escape_glob, normalize_location

_DIALECT_OPTIONS = ("dateformat", "timestampformat", "timestampntzformat", "linesep", "encoding")
_TIME_FORMAT = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"  # Spark's default stops at milliseconds


def build_json_write_options(user_options: dict[str, str]) -> dict[str, str]:
    return merge_options({"timestampFormat": f"{_TIME_FORMAT}XXX", "timestampNTZFormat": _TIME_FORMAT}, user_options)


def select_json_dialect_options(write_options: dict[str, str]) -> dict[str, str]:
    dialect = {name: value for name, value in write_options.items() if name.lower() in _DIALECT_OPTIONS}
    has_offsets = get_option(dialect, "timestampFormat") == f"{_TIME_FORMAT}XXX"
    return dialect if has_offsets else dialect | {"timeZone": get_option(write_options, "timeZone") or "UTC"}


def read_json(
    spark: SparkSession,
    paths: list[str],
    options: dict[str, str],
    *,
    expected_types: dict[str, T.DataType],
    recorded_schema: T.StructType | None,
    partition_schema: T.StructType,
    is_verified: bool,
) -> DataFrame:
    """Read the files at `paths`, which are escaped. The other parameters are as in `read_csv`.

    `is_verified` says that the files are JSON Lines with exactly `recorded_schema`, which saves two passes.
    """
    options = merge_options({"mode": "FAILFAST"}, exclude_options(options, "multiLine"))
    if is_verified and recorded_schema:
        return spark.read.options(**options).schema(T.StructType([*recorded_schema, *partition_schema])).json(paths)
    documents, frames = _find_documents(spark, paths, options), {}
    for is_document in sorted({path in documents for path in paths}):
        group_paths = [path for path in paths if (path in documents) == is_document]
        reader = spark.read.options(**options, multiLine=is_document)
        inferred = reader.json(group_paths)
        fields = [field for field in inferred.schema if field.name not in partition_schema.names]
        if recorded_schema:  # a file that was added later may have more columns
            fields = [*recorded_schema, *(field for field in fields if field.name not in recorded_schema.names)]
        else:
            fields = _apply_expected_types(inferred, fields, expected_types)
        frames[group_paths[0]] = reader.schema(T.StructType([*fields, *partition_schema])).json(group_paths)
    return union_frames(frames)


def _find_documents(spark: SparkSession, paths: list[str], options: dict[str, str]) -> set[str]:
    """Return the paths that are one value over several lines, and refuse a file that is not JSON Lines either.

    Spark reads only the first value of a line, or with `multiLine` of a file, and silently drops the rest.
    """
    text, encoding = F.col("value"), get_option(options, "encoding") or "UTF-8"
    if re.fullmatch(r"(?i)utf-(16|32).*", encoding):  # in the other encodings, JSON's syntax is ASCII
        text = F.decode(text.cast("binary"), encoding)
    text = F.regexp_replace(F.regexp_replace(text, "^\ufeff", ""), "NaN|Infinity", "0")
    value_count = F.json_array_length(F.concat(F.lit("["), text, F.lit("]")))
    is_invalid = value_count.isNull() | (value_count > 1)
    text_options = exclude_options(options, "basePath", "recursiveFileLookup")

    def count_invalid_lines(selected_paths: list[str], is_whole: bool) -> list[Row]:
        lines = spark.read.options(**text_options, recursiveFileLookup=True).text(selected_paths, is_whole)
        counts = F.count_if(is_invalid).alias("invalid"), F.count_if(~is_invalid & text.rlike(r"\S")).alias("valid")
        return lines.groupBy("_metadata.file_path").agg(*counts).where("invalid > 0").collect()

    multiline_files = count_invalid_lines(paths, False)
    invalid_files = [row for row in multiline_files if row.valid >= row.invalid]  # JSON Lines, too large to read whole
    documents = [escape_glob(unquote(row.file_path)) for row in multiline_files]
    for row in invalid_files or (count_invalid_lines(documents, True) if documents else []):
        raise ImbalSparkError(
            f"{unquote(row.file_path)} is neither one JSON document nor one JSON value on each line. Rewrite it."
        )
    locations = set(map(normalize_location, documents))
    return {path for path in paths if normalize_location(path) in locations}


def _apply_expected_types(
    df: DataFrame, fields: list[T.StructField], expected_types: dict[str, T.DataType]
) -> list[T.StructField]:
    """JSON does not distinguish 1 from 1.0, and Spark infers a column of nulls as text."""
    changed = [field for field in fields if expected_types.get(field.name.lower(), field.dataType) != field.dataType]
    if not changed:
        return fields
    counts = df.select(*(F.count(sql.get_column(field.name)) for field in changed)).collect()[0]
    converted = {
        field.name
        for field, count in zip(changed, counts)
        if not count or can_widen(field.dataType, expected_types[field.name.lower()])
    }
    integers = [
        field.name
        for field in changed
        if (field.dataType, expected_types[field.name.lower()]) == (T.LongType(), T.DoubleType())
    ]
    if integers:
        is_exact = df.select(*(F.every(sql.get_column(name).between(-(2**53), 2**53)) for name in integers)).collect()[
            0
        ]
        converted |= {name for name, exact in zip(integers, is_exact) if exact}
    return [T.StructField(f.name, expected_types[f.name.lower()]) if f.name in converted else f for f in fields]
