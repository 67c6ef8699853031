"""Delta and Iceberg tables, which replace a slice in one commit and detect conflicts instead of locking."""

import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, TargetBusyError
from imbal_spark.io import isolation
from imbal_spark.io.catalog import add_table_columns, find_table
from imbal_spark.io.catalog_files import find_source_files
from imbal_spark.io.locations import get_option, merge_options
from imbal_spark.io.reconciliation import RowCountError, RowCounts
from imbal_spark.io.table_versions import VersionedTable
from imbal_spark.io.targets.base import Commit, Destination
from imbal_spark.runtime.paths import normalize_location
from imbal_spark.runtime.spark_errors import summarize_error
from imbal_spark.runtime.termination import ignore_termination, resume_termination

_CONFLICT = re.compile(
    r"Concurrent\w+Exception|(Protocol|Metadata)ChangedException|DELTA_CONCURRENT|CommitFailedException|"
    r"Found conflicting|TABLE_OR_VIEW_ALREADY_EXISTS|AlreadyExistsException|DELTA_PATH_EXISTS"
)
_PARTIAL_FILE = "Cannot delete file where some, but not all, rows match"


@contextmanager
def convert_commit_conflicts(target: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _CONFLICT.search(f"{type(error).__name__} {summarize_error(error)}"):
            raise _create_busy_error(target) from error
        raise


def _create_busy_error(target: object) -> TargetBusyError:
    return TargetBusyError(
        f"Another run changed the files of this slice of {target} first, so this run published nothing."
    )


@dataclass
class TransactionalDestination(Destination):
    table: VersionedTable

    @property
    def location(self) -> str | None:
        return self.table.path

    def acquire_target(self, exit_stack: ExitStack | None) -> None:
        isolation.reject_unsafe_settings(self.spark, self.format)
        self._base_version = self.table.get_current_version()  # any later commit to the slice is a conflict

    def get_schema(self, result_schema: T.StructType | None = None) -> T.StructType:
        return self.table.read_version(None).schema

    def get_partition_columns(self, schema: T.StructType, requested: list[str]) -> list[str]:
        table = find_table(self.spark, self.table.sql_name)
        return [name for name in table.partition_columns if name in schema.names] if table else requested

    def has_slice_rows(self) -> bool:
        return not self.read_slice().isEmpty()

    def read_slice(self, schema: T.StructType | None = None) -> DataFrame:
        return self.table_slice.filter_rows(self.table.read_version(None))

    def read_other_rows(self, schema: T.StructType) -> DataFrame | None:
        return self.table.read_version(None).where(self.table_slice.build_complement(schema))

    def validate_write(self, df: DataFrame, partition_columns: list[str]) -> None:
        if self.format == "delta":
            properties = self.table.read_metadata("detail").collect()[0].properties
            if properties.get("delta.appendOnly", "").lower() == "true":
                raise ImbalSparkError(
                    f"{self.table.sql_name} has delta.appendOnly=true, so its rows cannot be replaced."
                )
        if self.format == "iceberg" and not set(self.table_slice.columns) <= set(partition_columns):
            rows = self.table.read_version(None).withColumn("imbal_file", F.col("_file"))
            slice_files = self.table_slice.filter_rows(rows).select("imbal_file").distinct()
            other_rows = rows.where(self.table_slice.build_complement(rows.schema))
            if not slice_files.isEmpty() and not other_rows.join(slice_files, "imbal_file", "semi").isEmpty():
                raise self._create_partial_file_error()

    def add_columns(self, fields: list[T.StructField]) -> None:
        if self.format == "delta":  # in the same commit as the rows
            self.options = merge_options(self.options, {"mergeSchema": "true"})
        else:
            add_table_columns(self.spark, self.table.sql_name, fields)

    @contextmanager
    def stage_rows(self, df: DataFrame, partition_columns: list[str]) -> Iterator[tuple[DataFrame, Commit]]:
        yield df, partial(self._commit_rows, df)

    def _commit_rows(self, df: DataFrame, counts: RowCounts) -> None:
        commit_id = f"imbal-spark {uuid.uuid4().hex}"
        if self.format == "delta" and self._is_slice_changed():
            raise _create_busy_error(self.table.sql_name)
        failure: Exception = _create_busy_error(self.table.sql_name)  # Delta silently skips a conflicting write
        try:
            self._overwrite_slice(df, self._build_commit_options(commit_id))
        except Exception as error:  # which may have come after the commit, as from a canceled checkpoint
            failure = error
        ignore_termination()
        if not (version := self._find_commit(commit_id)):
            resume_termination()
            raise failure
        try:
            counts.verify_published(self._read_slice_at(version).count())
        except RowCountError:
            self._overwrite_slice(self._read_slice_at(self._base_version) if self._base_version else df.limit(0), {})
            raise

    def _build_commit_options(self, commit_id: str) -> dict[str, str]:
        """Make the commit fail, or do nothing, if another run that began at the same version has committed."""
        if self.format == "iceberg":
            options = {"isolation-level": "serializable", "snapshot-property.imbal-commit": commit_id}
            return options | ({"validate-from-snapshot-id": self._base_version} if self._base_version else {})
        # Delta looks for conflicts only from the start of the write. Its idempotent writes cover the time before.
        slice_id = hashlib.sha256(
            f"{normalize_location(self.location) if self.location else self.table.name} {self.table_slice}".encode()
        ).hexdigest()[:32]
        return {
            "txnAppId": f"imbal-spark-{slice_id}",
            "txnVersion": str(self._base_version),
            "userMetadata": f"{get_option(self.options, 'userMetadata') or ''} {commit_id}".strip(),
        }

    def _overwrite_slice(self, df: DataFrame, commit_options: dict[str, str]) -> None:
        options = merge_options(self.options, isolation.WRITE_OPTIONS | commit_options)
        try:
            with convert_commit_conflicts(self.table.sql_name):
                df.writeTo(self.table.sql_name).options(**options).overwrite(
                    self.table_slice.build_condition(df.schema)
                )
        except Exception as error:
            if _PARTIAL_FILE in str(error):
                raise self._create_partial_file_error() from error
            raise

    def _is_slice_changed(self) -> bool:
        if (version := self.table.get_current_version()) == self._base_version:
            return False
        old_files, new_files = (find_source_files(self._read_slice_at(one)) for one in (self._base_version, version))
        return old_files != new_files

    def _find_commit(self, commit_id: str) -> str | None:
        if self.format == "delta":
            commit_count = int(self.table.get_current_version() or 0) - int(self._base_version or 0)
            history = self.spark.sql(f"describe history {self.table.sql_name} limit {commit_count + 10}")
            commits = history.selectExpr("version", "userMetadata as label")
        else:
            commits = self.table.read_metadata("snapshots").selectExpr(
                "snapshot_id", "summary['imbal-commit'] as label"
            )
        row = commits.where(F.col("label").endswith(commit_id)).head()
        return str(row[0]) if row else None

    def _read_slice_at(self, version: str | None) -> DataFrame:
        return self.table_slice.filter_rows(self.table.read_version(version))

    def _create_partial_file_error(self) -> ImbalSparkError:
        return ImbalSparkError(
            f"Files of {self.table.sql_name} mix rows inside and outside the slice ({self.table_slice}), and Iceberg "
            "replaces whole files. Partition the table by the slice's columns and rewrite its data files, or use Delta."
        )
