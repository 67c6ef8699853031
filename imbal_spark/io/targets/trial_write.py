"""Writing no rows to a temporary location. Spark checks names, types, options and permissions only when it writes."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime.file_system import FileSystem, get_file_system
from imbal_spark.runtime.paths import list_ancestors, split_path
from imbal_spark.runtime.spark_errors import convert_to_input_error

TRIAL_PREFIX = "_imbal_trial_"


@contextmanager
def create_trial_directory(spark: SparkSession, target: str) -> Iterator[str]:
    """Yield a new path for Spark to write, as near to `target` as exists. Refuse if the client cannot see the write."""
    file_system, parent = get_file_system(spark, target), split_path(target)[0]
    if file_system.supports_rename:
        parent = next(filter(file_system.has_path, list_ancestors(parent)), parent)
    path = f"{parent}/{TRIAL_PREFIX}{uuid.uuid4().hex}"
    try:
        with convert_to_input_error(f"Cannot write {target}. Check output.options, the columns and the permissions."):
            yield path
            if not file_system.list_directory(path):
                raise ImbalSparkError(
                    f"Spark wrote {path}, but this client cannot see it, so it could not verify the output. Use a "
                    "path that the client and the cluster share, or a Delta or Iceberg catalog table."
                )
    finally:
        if file_system.has_path(path):
            file_system.delete_path(path)


def validate_directory_writable(file_system: FileSystem, path: str) -> None:
    """Refuse a `path` that this user could neither create nor write to, as far as the file system tells."""
    if file_system.supports_rename:
        existing = next(filter(file_system.has_path, list_ancestors(path)), None)
        if existing and not (file_system.is_directory(existing) and file_system.is_writable(existing)):
            raise ImbalSparkError(f"Cannot write {path}, because {existing} is not a writable directory.")
