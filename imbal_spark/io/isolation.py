"""Keeping session settings and options from changing which rows a job reads or replaces.

A setting is overridden by a reader or writer option where Spark has one. Where it has none, the job refuses to run.
The session itself is never modified.
"""

import re
from collections.abc import Collection
from contextlib import suppress

from pyspark.sql import SparkSession

from imbal_spark.errors import ImbalSparkError

READ_OPTIONS = {"ignoreCorruptFiles": "false", "ignoreMissingFiles": "false"}
WRITE_OPTIONS = {"partitionOverwriteMode": "static"}
# Setting: the pattern of its unsafe values, and the kinds of input or output to which it applies.
_UNSAFE_SETTINGS = {
    "spark.sql.files.ignoreCorruptFiles": ("true", {"catalog scan", "delta"}),
    "spark.sql.files.ignoreMissingFiles": ("true", {"catalog scan", "delta"}),
    "spark.wap.branch": (".+", {"iceberg"}),
    "spark.wap.id": (".+", {"iceberg"}),
    "spark.sql.legacy.timeParserPolicy": ("legacy", {"csv timestamp", "json timestamp"}),
    "spark.sql.parquet.outputTimestampType": ("timestamp_millis", {"timestamp"}),
}
_UNSAFE_OPTIONS = {
    "input": r"ignore(corrupt|missing)files=true|mode=(dropmalformed|permissive)|paths?=.*",
    "output": r"(partitionoverwritemode|overwrite-mode)=dynamic|(replacewhere|overwriteschema|branch|txn\w+)=.*",
}


def reject_unsafe_settings(spark: SparkSession, *scopes: str) -> None:
    for name, (unsafe_pattern, affected_scopes) in _UNSAFE_SETTINGS.items():
        value = None
        if affected_scopes.intersection(scopes):
            with suppress(Exception):  # serverless hides the settings that it does not let users change
                value = spark.conf.get(name, None)
        if value and re.fullmatch(unsafe_pattern, value, re.IGNORECASE):
            raise ImbalSparkError(
                f"The session has {name}={value}, which would change the rows that this job reads or writes, and "
                "which no option overrides. Unset it for this job."
            )


def reject_unsafe_options(section: str, options: Collection[tuple[str, str]]) -> None:
    for name, value in options:
        if re.fullmatch(_UNSAFE_OPTIONS[section], f"{name}={value}", re.IGNORECASE | re.DOTALL):
            raise ImbalSparkError(
                f"{section}.options.{name} would let the job skip or replace rows other than those of the slice. "
                "Remove it, and select rows with --where or --date-col."
            )
