"""Versions of Delta and Iceberg tables: pinning one for reading, and detecting commits by other runs."""

import datetime as dt
import re
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, create_unknown_name_error
from imbal_spark.io import isolation
from imbal_spark.io.locations import exclude_options, get_option, merge_options
from imbal_spark.io.slices import parse_value
from imbal_spark.runtime import sql

_VERSION_OPTIONS = ("versionAsOf", "snapshot-id", "branch", "tag", "timestampAsOf", "as-of-timestamp")
_INCREMENTAL_OPTIONS = ("readChangeFeed", "readChangeData", "start-snapshot-id", "start-timestamp")
_PACKAGE_FLAGS = {
    "delta": "--packages io.delta:delta-spark_{suffix}:VERSION --conf spark.sql.extensions=io.delta.sql."
    "DeltaSparkSessionExtension --conf spark.sql.catalog.spark_catalog=org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "iceberg": "--packages org.apache.iceberg:iceberg-spark-runtime-{release}_{scala}:VERSION",
}


def require_package(spark: SparkSession, table_format: str) -> None:
    try:
        spark.read.format(table_format).load().schema  # noqa: B018  # Connect resolves the format only on request
    except Exception as error:  # with the package, it is the missing path that fails
        if "DATA_SOURCE_NOT_FOUND" in str(error):
            major, minor = map(int, spark.version.split(".")[:2])
            release, scala = f"{major}.{minor}", "2.12" if major < 4 else "2.13"
            suffix = scala if (major, minor) < (4, 1) else f"{release}_{scala}"
            flags = _PACKAGE_FLAGS[table_format].format(suffix=suffix, release=release, scala=scala)
            raise ImbalSparkError(
                f"This Spark session has no {table_format} support. Pass its package, in a VERSION that supports "
                f"Spark {release}, to imbal-spark or spark-submit: {flags}"
            ) from None


@dataclass(frozen=True)
class VersionedTable:
    """A table by its quoted `name`, or else by its `path`."""

    spark: SparkSession
    format: str
    name: str | None
    path: str | None = None

    @property
    def sql_name(self) -> str:
        return self.name or f"{self.format}.{sql.quote_identifier(str(self.path))}"

    def read_version(self, version: str | None, options: dict[str, str] | None = None) -> DataFrame:
        """Return the rows at `version`, or the current rows if it is None."""
        options = merge_options(exclude_options(options or {}, *_VERSION_OPTIONS), isolation.READ_OPTIONS)
        reader = self.spark.read.options(**options, **({"versionAsOf": version} if version else {}))
        name = self._split_branch()[0] if version else self.name
        return reader.table(name) if name else reader.format(self.format).load(self.path)

    def get_current_version(self) -> str | None:
        """Return the Delta version or the Iceberg snapshot id. An Iceberg table that was never written has none."""
        if self.format == "delta":
            return str(self.spark.sql(f"describe history {self.sql_name} limit 1").collect()[0].version)
        if self.name:  # Iceberg's catalog caches a table, and would hide the commits of other processes
            self.spark.catalog.refreshTable(self.name)
        return self._list_references().get(self._split_branch()[1])

    def find_requested_version(self, options: dict[str, str], time_zone: str) -> str | None:
        """Return the version that a time travel option selects, or None if there is no such option."""
        requested = {name: value for name in _VERSION_OPTIONS if (value := get_option(options, name)) is not None}
        if len(requested) > 1:
            raise ImbalSparkError(f"input.options has both {' and '.join(requested)}. Give only one of them.")
        for name, value in requested.items():
            if "timestamp" in name.lower():
                return self._find_version_at(name, value, time_zone)
            if value.isdigit() and name in ("versionAsOf", "snapshot-id"):
                return value
            if value not in (references := self._list_references() if self.format == "iceberg" else {}):
                raise create_unknown_name_error(
                    f"version in input.options.{name}:", value, references or ["a version number"]
                )
            return references[value]
        return None

    def is_altered_since(self, version: str) -> bool:
        """Return whether the current columns may differ from those of `version`, which is the current one.

        Iceberg reads a snapshot with the schema that it was written with, and ALTER TABLE creates no snapshot.
        """
        if self.format != "iceberg":
            return False
        entries = self.read_metadata("metadata_log_entries").where(F.col("latest_snapshot_id") == int(version))
        return entries.count() > 1 or self.read_version(version).schema != self.read_version(None).schema

    def read_metadata(self, metadata_table: str) -> DataFrame:
        if self.format == "delta":
            return self.spark.sql(f"describe {metadata_table} {self.sql_name}")
        if self.name:
            return self.spark.table(f"{self._split_branch()[0]}.{metadata_table}")
        return self.spark.read.format("iceberg").load(f"{self.path}#{metadata_table}")

    def _split_branch(self) -> tuple[str | None, str]:
        """Return the table's own name and the branch, which an Iceberg name selects as in `db.table.branch_audit`."""
        match = re.fullmatch(r"(.+\..+)\.`branch_(.+)`", self.name or "")
        if match and self.format == "iceberg" and self.spark.catalog.tableExists(match[1]):
            return match[1], match[2]
        return self.name, "main"

    def _list_references(self) -> dict[str, str]:
        return {row.name: str(row.snapshot_id) for row in self.read_metadata("refs").collect()}

    def _find_version_at(self, option: str, text: str, time_zone: str) -> str:
        try:
            if option == "as-of-timestamp":
                time = dt.datetime.fromtimestamp(int(text) / 1000, dt.UTC)
            else:
                time = parse_value(text, T.TimestampType(), time_zone)
        except ValueError:
            raise ImbalSparkError(f"input.options.{option}={text!r} is not a time.") from None
        columns = ("timestamp", "version") if self.format == "delta" else ("made_current_at", "snapshot_id")
        history = self.read_metadata("history").select(*columns).toDF("time", "version")
        earlier = history.where(F.col("time") <= F.lit(time.isoformat()).cast("timestamp_ltz"))
        if not (row := earlier.sort(F.desc("time"), F.desc("version")).head()):
            raise ImbalSparkError(f"{self.sql_name} has no version at or before input.options.{option}={text}.")
        return str(row.version)


def is_incremental_read(options: dict[str, str]) -> bool:
    """Return whether `options` ask for the changes between versions, which Spark refuses to combine with a version."""
    return any((get_option(options, name) or "false").lower() != "false" for name in _INCREMENTAL_OPTIONS)
