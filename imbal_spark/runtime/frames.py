"""Creates DataFrames from arrays on the driver, and assigns rows to specific partitions."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from imbal_spark.arrays import Array
from imbal_spark.runtime.sql import build_lookup_sql

_SPARK_HASH_SEED = 42


def create_long_frame(spark: SparkSession, **columns: Array) -> DataFrame:
    """Return a DataFrame with the integer arrays `columns`."""
    table = pa.table({name: np.asarray(values, np.int64) for name, values in columns.items()})
    return create_frame_from_arrow(spark, table, ", ".join(f"{name} long" for name in columns))


def create_frame_from_arrow(spark: SparkSession, table: pa.Table, schema: str) -> DataFrame:
    """Return `table` as one partition that is serialized in the plan, whatever the session's Arrow settings."""

    def emit_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        list(batches)  # Spark discards a worker that leaves input unread, and a new one takes a second to start
        yield from table.to_batches(65_536)

    return spark.range(1, numPartitions=1).mapInArrow(emit_batches, schema)


def repartition_by_index(df: DataFrame, partition_count: int, index: str) -> DataFrame:
    """Send each row to the partition that the SQL `index` gives.

    Hashing the index itself would leave a third of the partitions empty, so it is mapped to an integer whose hash
    selects that partition.
    """
    from sklearn.utils import murmurhash3_32

    hashes = murmurhash3_32(np.arange(40 * partition_count, dtype=np.int32), _SPARK_HASH_SEED)
    keys = np.resize(np.unique(hashes % partition_count, return_index=True)[1], partition_count)
    return df.repartition(partition_count, F.expr(f"cast({build_lookup_sql(keys, index)} as int)"))
