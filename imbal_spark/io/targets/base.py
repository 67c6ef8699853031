"""What the publisher needs from each kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from imbal_spark.io.reconciliation import RowCounts
from imbal_spark.io.slices import Slice

Commit = Callable[[RowCounts], None]  # calls `verify_published`, and restores the old rows if that raises


@dataclass
class Destination(ABC):
    spark: SparkSession
    table_slice: Slice
    format: str
    options: dict[str, str]
    overwrite: bool

    @property
    @abstractmethod
    def location(self) -> str | None: ...

    @abstractmethod
    def acquire_target(self, exit_stack: ExitStack | None) -> None:
        """Begin a run that lasts until `exit_stack` closes, and refuse a target that it cannot replace.

        Without an `exit_stack`, as in a dry run, the checks are the same and nothing changes.
        """

    @abstractmethod
    def get_schema(self, result_schema: T.StructType | None = None) -> T.StructType | None:
        """Return the schema that the result must fit, or None if the result defines it."""

    @abstractmethod
    def get_partition_columns(self, schema: T.StructType, requested: list[str]) -> list[str]:
        """Return the columns to write by. `requested` applies if the run defines the layout."""

    @abstractmethod
    def has_slice_rows(self) -> bool: ...

    @abstractmethod
    def read_slice(self, schema: T.StructType) -> DataFrame | None:
        """Return the current rows of the slice, which were published with `schema`, or None if it has no files."""

    @abstractmethod
    def read_other_rows(self, schema: T.StructType) -> DataFrame | None:
        """Return the readable stored rows outside the slice."""

    @abstractmethod
    def validate_write(self, df: DataFrame, partition_columns: list[str]) -> None:
        """Refuse a result with the columns of `df` if writing it would fail."""

    @abstractmethod
    def add_columns(self, fields: list[T.StructField]) -> None:
        """Prepare a commit of rows that have `fields` besides the target's columns."""

    @abstractmethod
    def stage_rows(
        self, df: DataFrame, partition_columns: list[str]
    ) -> AbstractContextManager[tuple[DataFrame, Commit]]:
        """Yield the rows as they would be published, and the function that publishes them."""
