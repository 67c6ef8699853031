"""Persists intermediate results, in a scratch directory or in Spark's cache."""

import atexit
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pyspark.sql import DataFrame

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime.determinism import find_nondeterminism
from imbal_spark.runtime.file_system import get_file_system, resolve_path
from imbal_spark.runtime.frame_cache import make_plan_unique
from imbal_spark.runtime.paths import escape_glob
from imbal_spark.runtime.permissions import make_private_directory
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import is_cached, try_local_checkpoint
from imbal_spark.runtime.spark_errors import convert_to_input_error, log_and_suppress_errors, summarize_error

SCRATCH_VARIABLE = "SPARKML_TEMP_DFS_PATH"
SCRATCH_DIR_DOC = f"A directory for large intermediate results. None is ${SCRATCH_VARIABLE}, or else Spark's cache."
_SCRATCH_ADVICE = f"Set scratch_dir or {SCRATCH_VARIABLE} to a directory that the executors can write."


class IntermediateStore:
    """Persists DataFrames until `release`: in `scratch_dir` if there is one, and in Spark's cache otherwise."""

    def __init__(self, scratch_dir: str | None = None) -> None:
        self.scratch_dir = scratch_dir or os.environ.get(SCRATCH_VARIABLE)
        self._cleanup_callbacks: list[Callable[[], Any]] = []

    def persist_frame(self, df: DataFrame, reason: str = "An intermediate result must be persisted") -> DataFrame:
        """Return a persisted `df`. Unlike a local checkpoint, it survives the loss of an executor."""
        if self.scratch_dir:
            return self._write_copy(df, f"{os.fspath(self.scratch_dir).rstrip('/')}/imbal-{uuid.uuid4().hex}")
        try:
            df = df.persist()
        except Exception as error:
            raise ImbalSparkError(
                f"{reason}, and this Spark session cannot cache ({summarize_error(error)}). {_SCRATCH_ADVICE}"
            ) from error
        self._cleanup_callbacks.append(df.unpersist)
        return df

    def materialize_if_nondeterministic(self, df: DataFrame) -> DataFrame:
        """Return `df`, or a copy if two passes over it could differ. Samplers and splits identify rows by value."""
        if not (cause := find_nondeterminism(df)) or is_cached(df):
            return df
        reason = f"The input DataFrame {cause}, so it must be copied"
        with track_phase(df.sparkSession, "copy the nondeterministic input"):
            # A checkpoint fails if a partition is lost, whereas a cache would recompute it with different rows.
            if not self.scratch_dir and (checkpoint := try_local_checkpoint(df)):
                return checkpoint
            with convert_to_input_error(f"{reason}, and that failed. Write it to a table, and read that."):
                copy = self.persist_frame(make_plan_unique(df), reason)
        if not self.scratch_dir and not is_cached(copy):  # each new seed makes it a different plan
            raise ImbalSparkError(f"{reason}, and a plan without a seed cannot be cached. {_SCRATCH_ADVICE}")
        return copy

    def _write_copy(self, df: DataFrame, path: str) -> DataFrame:
        spark = df.sparkSession
        file_system = get_file_system(spark, path := resolve_path(spark, path))
        self._cleanup_callbacks.append(lambda: file_system.delete_path(path))
        if file_system.supports_rename:  # the copy must not be more readable than the source
            make_private_directory(file_system, path)
        atexit.unregister(self._release_at_exit)
        atexit.register(self._release_at_exit)
        renamed = df.toDF(*(f"c{i}" for i in range(len(df.columns))))
        void_columns = {name for name, type_name in renamed.dtypes if type_name == "void"}  # Parquet has no such type
        (stored := renamed.drop(*void_columns)).write.parquet(path, "append")
        copy = spark.read.schema(stored.schema).options(ignoreMissingFiles=False).parquet(escape_glob(path))
        return copy.selectExpr(*("null" if name in void_columns else name for name in renamed.columns)).toDF(
            *df.columns
        )

    def release(self) -> None:
        atexit.unregister(self._release_at_exit)
        while self._cleanup_callbacks:
            with log_and_suppress_errors("An intermediate result could not be released"):
                self._cleanup_callbacks.pop()()

    def _release_at_exit(self) -> None:
        with suppress(Exception):  # the JVM may have exited
            self.release()

    def __enter__(self) -> "IntermediateStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
