"""The types and the dialect that CSV files, JSON files and directory names do not carry, stored beside the data."""

import json
from dataclasses import dataclass

from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime.file_system import FileSystem
from imbal_spark.runtime.paths import list_ancestors, split_path

SCHEMA_FILE, SCHEMA_VERSION = "_imbal_schema", 1


@dataclass(frozen=True)
class RecordedSchema:
    format: str
    schema: T.StructType  # with the partition columns
    partition_columns: list[str]
    options: dict[str, str]  # for the reader
    escapes_formulas: bool

    def write_to(self, file_system: FileSystem, directory: str) -> None:
        columns = T.StructType([T.StructField(field.name, field.dataType) for field in self.schema])
        record = {"version": SCHEMA_VERSION, "format": self.format, "schema": columns.jsonValue()}
        record |= {"partition_columns": self.partition_columns, "options": self.options}
        record["escapes_formulas"] = self.escapes_formulas
        file_system.write_bytes(f"{directory}/{SCHEMA_FILE}", json.dumps(record).encode())


def find_recorded_schema(file_system: FileSystem, path: str) -> RecordedSchema | None:
    """Return the record of the output that `path` is, or of which it is a partition or a part file."""
    for directory in list_ancestors(path):
        if file_system.has_path(record_path := f"{directory}/{SCHEMA_FILE}"):
            return _parse_record(file_system.read_bytes(record_path), record_path)
        if "=" not in (name := split_path(directory)[1]) and not name.startswith("part-"):
            break
    return None


def _parse_record(content: bytes, path: str) -> RecordedSchema:
    try:
        record = json.loads(content)
        if record["version"] <= SCHEMA_VERSION:
            schema, escapes_formulas = T.StructType.fromJson(record["schema"]), record["escapes_formulas"]
            return RecordedSchema(
                record["format"], schema, record["partition_columns"], record["options"], escapes_formulas
            )
    except (ValueError, KeyError, TypeError):
        raise ImbalSparkError(f"{path} is damaged. Delete it, and the column types are inferred.") from None
    raise ImbalSparkError(f"{path} has version {record['version']}, which is newer than this release. Upgrade it.")
