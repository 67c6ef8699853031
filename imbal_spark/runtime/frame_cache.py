"""Caches DataFrames to save passes over a table. A session without a cache gives the same results more slowly."""

import threading
import uuid
import weakref
from contextlib import suppress

from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F


def make_plan_unique(df: DataFrame) -> DataFrame:
    """Return `df` with a plan that equals no other, because a cache entry serves every equal plan."""
    return df.where(F.lit(uuid.uuid4().hex).isNotNull())


class FrameCache:
    """DataFrames in Spark's cache. After `release`, Spark computes them from their source again."""

    def __init__(self) -> None:
        self._frames: list[DataFrame] = []

    def try_add_frame(self, df: DataFrame, *, is_table_sized: bool = False) -> DataFrame | None:
        """Return `df` as it will be cached on first use, or None if the session does not support that.

        A frame that `is_table_sized` is kept on disk, because it would fill the heap that its own tasks need.
        """
        unique_df = make_plan_unique(df)
        level = StorageLevel.DISK_ONLY if is_table_sized else StorageLevel.MEMORY_AND_DISK_DESER
        with suppress(Exception):
            self._frames.append(cached := unique_df.persist(level))
            return cached
        return None

    def release(self) -> None:
        while self._frames:
            with suppress(Exception):  # the session may have stopped
                self._frames.pop().unpersist()

    def release_with(self, result: DataFrame) -> None:
        """Release the frames when `result` is garbage-collected."""
        if self._frames:
            # A collection can interrupt another call to Spark, whose connection belongs to the current thread.
            weakref.finalize(result, threading.Thread(target=self.release, daemon=True).start).atexit = False
