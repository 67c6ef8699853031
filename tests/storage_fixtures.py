"""Targets of every kind, and small tables to publish to them."""

import datetime as dt
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from imbal_spark.io.reconciliation import RowCounts
from imbal_spark.io.slices import Slice
from imbal_spark.io.source import Source
from imbal_spark.io.targets.publisher import Publisher, Target
from imbal_spark.runtime.intermediate_store import IntermediateStore

needs_jars = pytest.mark.warehouse
SWAPPED = [
    pytest.param("parquet path", marks=pytest.mark.contract),
    "parquet table",
    pytest.param("hive table", marks=needs_jars),
]
TRANSACTIONAL = [pytest.param(kind, marks=needs_jars) for kind in ("delta path", "delta table", "iceberg table")]
ROW_COUNT_PER_DAY = 4


def make_days(spark, note, *day_numbers):
    """Return four rows for each of these days of January 2024, in one JVM task."""
    days = ", ".join(f"date'2024-01-{number:02}'" for number in day_numbers)
    rows = spark.range(ROW_COUNT_PER_DAY, numPartitions=1)
    return rows.selectExpr(
        "id as n", f"'{note}' as note", "concat('r', id % 2) as region", f"explode(array({days})) day"
    )


def make_slice(day_number, **settings):
    return Slice(date_col="day", run_date=dt.date(2024, 1, day_number), **settings)


def make_table_name(table_format=None):
    return f"{'ice.db.' * (table_format == 'iceberg')}t{uuid.uuid4().hex}"


def read_tree(directory):
    """Return the content of every file, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def read_source(spark, table_slice=None, expected_types=None, **settings):
    """Return the schema and the rows that a job reads."""
    settings |= {"path": str(settings["path"])} if "path" in settings else {}
    with IntermediateStore() as store:
        df = Source(**settings).read_snapshot(spark, table_slice or Slice(), store, expected_types).df
        return df.schema, df.collect()


@contextmanager
def open_publisher(spark, table_slice=None, input_paths=(), escapes_formulas=False, **settings):
    settings |= {"path": str(settings["path"])} if "path" in settings else {}
    target = Target(**{"mode": "overwrite", **settings})
    with ExitStack() as exit_stack:
        yield Publisher(spark, target, table_slice or Slice(), list(input_paths), exit_stack, escapes_formulas)


def publish_rows(df, table_slice=None, **settings):
    with open_publisher(df.sparkSession, table_slice, **settings) as publisher:
        publisher.publish_result(df, RowCounts(df.count()))


class TargetFixture:
    """`kind` is a format and "path" or "table". A table is created beforehand, with a property that must survive."""

    def __init__(self, spark, directory, kind, columns="n long, note string, region string, day date", by="day"):
        self.spark, (self.format, form) = spark, kind.split()
        self.location = {"path": str(directory / f"out {uuid.uuid4().hex}"), "format": self.format}
        if form == "table":
            self.location = {"table": (name := make_table_name(self.format))}
            using = "hive options (fileFormat 'parquet')" if self.format == "hive" else self.format
            layout = f"partitioned by ({by})" * bool(by)
            spark.sql(f"create table {name} ({columns}) using {using} {layout} tblproperties ('team' = 'risk')")

    def open_publisher(self, table_slice=None, **settings):
        return open_publisher(self.spark, table_slice, **self.location, **settings)

    def publish_rows(self, df, table_slice=None, **settings):
        publish_rows(df, table_slice, **self.location, **settings)

    def read_rows(self):
        """Read with Spark's own reader, as an independent oracle."""
        if "table" in self.location:
            self.spark.catalog.refreshTable(self.location["table"])
            return self.spark.table(self.location["table"])
        return self.spark.read.option("header", "true").load(self.location["path"], self.format)

    def count_notes(self):
        return dict(Counter(f"{str(row.day)[-1]} {row.note}" for row in self.read_rows().collect()))
