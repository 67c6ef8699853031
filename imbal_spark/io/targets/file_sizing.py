"""Arranging a result in tasks so that its files have a sensible size."""

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import DataFrame

from imbal_spark.runtime.session_capabilities import get_parallelism
from imbal_spark.runtime.spark_errors import log_and_suppress_errors

_CELLS_PER_FILE = 24_000_000  # about 128 MB


@contextmanager
def repartition_for_write(df: DataFrame, row_count: int, partition_columns: list[str]) -> Iterator[DataFrame]:
    spark, cell_count = df.sparkSession, row_count * len(df.columns)
    if not partition_columns:  # no shuffle, and enough tasks to use the cores
        parallelism = min(get_parallelism(spark), math.ceil(cell_count / (_CELLS_PER_FILE / 50)))
        yield df.coalesce(parallelism * math.ceil(cell_count / _CELLS_PER_FILE / parallelism))
        return
    # In Spark 3 this hint takes columns only in SQL, and Connect resolves the view for each action.
    view, keys = f"imbal_{uuid.uuid4().hex}", ", ".join(f"c{df.columns.index(name)}" for name in partition_columns)
    df.toDF(*(f"c{index}" for index in range(len(df.columns)))).createTempView(view)
    try:
        yield spark.sql(f"select /*+ rebalance({keys}) */ * from {view}").toDF(*df.columns)
    finally:
        with log_and_suppress_errors("A temporary view could not be dropped"):
            spark.catalog.dropTempView(view)
