"""Matrices of int64 fields, which are on the driver when small and distributed otherwise.

Distributed rows are packed into binary blobs. Spark then moves a few large values instead of many small ones, and
Python reads them without a copy. A float is stored as its bit pattern.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, concatenate_into_chunks, iter_runs, iter_slices, view_as_float64
from imbal_spark.runtime.frames import repartition_by_index
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.tasks import limit_native_threads

DRIVER_BYTES = 64 << 20  # the maximum that one operation collects, or sends in a closure
CHUNK_BYTES = 48 << 20  # the maximum that a worker processes at a time
_BLOB_BYTES = 2 << 10  # Spark keeps 10,000 blobs in one buffer, both in its cache and on the way to Python
BLOB_SCHEMA = "shuffle_key long, blob binary"

Batches = Iterable[pa.RecordBatch]


def can_collect(row_count: float, width: int) -> bool:
    """Return whether `row_count` rows of `width` fields are within DRIVER_BYTES."""
    return row_count * width * 8 <= DRIVER_BYTES


def get_chunk_row_count(width: int) -> int:
    return max(1, CHUNK_BYTES // (8 * width))


def pack_rows(rows: Array, shuffle_keys: Array | int = 0) -> Iterator[pa.RecordBatch]:
    """Yield `rows` as batches of BLOB_SCHEMA. Rows with the same shuffle key must be adjacent."""
    if not len(rows):
        return
    row_bytes, shuffle_keys = rows.shape[1] * 8, np.broadcast_to(shuffle_keys, len(rows))
    rows_per_blob = max(1, _BLOB_BYTES // row_bytes)
    for block in iter_slices(len(rows), 4096 * rows_per_blob):
        data, keys = np.ascontiguousarray(rows[block]), shuffle_keys[block]
        starts = np.concatenate([np.arange(run.start, run.stop, rows_per_blob) for _, run in iter_runs(keys)])
        offsets = (np.append(starts, len(data)) * row_bytes).astype(np.int32)
        blobs = pa.Array.from_buffers(pa.binary(), len(starts), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
        yield pa.RecordBatch.from_arrays([pa.array(keys[starts], pa.int64()), blobs], ["shuffle_key", "blob"])


def spool_blobs(batches: Batches) -> Iterator[pa.RecordBatch]:
    """Yield the `batches` of `pack_rows` from a temporary file, after the last has been computed.

    A task whose output is as large as its input needs this. Otherwise its socket can be full in both directions, and
    Linux may then drop the window updates that would release it, so that the task never ends.
    """
    schema = pa.schema({"shuffle_key": pa.int64(), "blob": pa.binary()})
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.seek(0)
        yield from pa.ipc.open_stream(file)


def unpack_rows(batches: Batches, width: int) -> Iterator[tuple[int, Array]]:
    """Yield the shuffle key and the rows of each run of blobs with an equal key."""
    for batch in batches:
        blobs = batch.column(1)
        offset_type = np.int64 if pa.types.is_large_binary(blobs.type) else np.int32
        offsets = np.frombuffer(blobs.buffers()[1], offset_type)[blobs.offset :]
        for shuffle_key, run in iter_runs(batch.column(0).to_numpy()):
            data = blobs.buffers()[2][int(offsets[run.start]) : int(offsets[run.stop])]
            yield shuffle_key, np.frombuffer(data, np.int64).reshape(-1, width)


def group_by_shuffle_key(batches: Batches, width: int) -> Iterator[tuple[int, Iterator[Array]]]:
    """Yield each shuffle key of the sorted `batches`, with an iterator over its rows."""
    for shuffle_key, pairs in groupby(unpack_rows(batches, width), key=lambda pair: pair[0]):
        yield shuffle_key, (rows for _, rows in pairs)


def shuffle_blobs(blobs: DataFrame, partition_count: int, keys_per_partition: int) -> DataFrame:
    """Shuffle `blobs` so that each partition has `keys_per_partition` consecutive shuffle keys, in order."""
    partitioned = repartition_by_index(blobs, partition_count, f"shuffle_key div {keys_per_partition}")
    return partitioned.sortWithinPartitions("shuffle_key")


def collect_fields(blobs: DataFrame) -> Array:
    """Return all fields of `blobs` in one flat array. The caller must have bounded their number."""
    return concatenate_blobs(row.blob for row in blobs.collect())


def concatenate_blobs(blobs: Iterable[bytes]) -> Array:
    return np.frombuffer(bytearray().join(blobs), np.int64)


@dataclass(frozen=True)
class PackedRows:
    """Rows of `width` fields: `local_rows` on the driver, or what `read_chunks` yields for each partition of `source`.

    Transformations are composed in Python, so that a sequence of them transfers the rows from the JVM once.
    """

    spark: SparkSession
    width: int
    local_rows: Array | None = None
    source: DataFrame | None = None
    read_chunks: Callable[[Batches], Iterator[Array]] = iter

    @staticmethod
    def from_blobs(blobs: DataFrame, width: int) -> "PackedRows":
        def read_chunks(batches: Batches) -> Iterator[Array]:
            arrays = (rows for _, rows in unpack_rows(batches, width))
            return concatenate_into_chunks(arrays, get_chunk_row_count(width))

        return PackedRows(blobs.sparkSession, width, None, blobs, read_chunks)

    @staticmethod
    def from_frame(df: DataFrame) -> "PackedRows":
        """Return one field for each column of `df`. Columns are doubles, where null becomes NaN, or non-null longs."""
        width = len(df.columns)

        def read_chunks(batches: Batches) -> Iterator[Array]:
            arrays = (np.column_stack([c.to_numpy(False).view(np.int64) for c in batch.columns]) for batch in batches)
            return concatenate_into_chunks(arrays, get_chunk_row_count(width))

        return PackedRows(df.sparkSession, width, None, df.toDF(*(f"c{i}" for i in range(width))), read_chunks)

    def map_chunks(self, function: Callable[[Array], Array], width: int) -> "PackedRows":
        """Return the rows, of `width` fields, that `function` returns for each chunk."""
        if self.local_rows is not None:
            return PackedRows(self.spark, width, function(self.local_rows))
        read_chunks = self.read_chunks
        return PackedRows(self.spark, width, None, self.source, lambda batches: map(function, read_chunks(batches)))

    def union_rows(self, other: "PackedRows") -> "PackedRows":
        first, second = self.local_rows, other.local_rows
        if first is not None and second is not None and can_collect(len(first) + len(second), self.width):
            return PackedRows(self.spark, self.width, np.concatenate([first, second]))
        return PackedRows.from_blobs(self.to_blobs().union(other.to_blobs()), self.width)

    def map_partitions(self, task: Callable[[Iterator[Array]], Batches], schema: str = BLOB_SCHEMA) -> DataFrame:
        """Return the batches that `task` yields for the chunks of each partition."""
        local_rows, read_chunks = self.local_rows, self.read_chunks
        source = self.spark.range(1, numPartitions=1) if self.source is None else self.source

        def run_task(batches: Batches) -> Iterator[pa.RecordBatch]:
            with limit_native_threads():
                yield from task(read_chunks(batches) if local_rows is None else (local_rows for _ in list(batches)))

        return source.mapInArrow(run_task, schema)

    def to_blobs(self) -> DataFrame:
        return self.map_partitions(lambda chunks: (batch for chunk in chunks for batch in pack_rows(chunk)))

    def collect_rows(self) -> Array:
        if self.local_rows is not None:
            return self.local_rows
        return collect_fields(self.to_blobs()).reshape(-1, self.width)

    def sum_over_chunks(self, compute_sums: Callable[[Array], Array]) -> Array:
        """Return the sum of the float vectors that `compute_sums` returns for each chunk."""

        def sum_partition(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
            if isinstance(sums := sum(map(compute_sums, chunks)), np.ndarray):
                yield from pack_rows(sums.view(np.int64)[None])

        return np.sum([np.frombuffer(row.blob) for row in self.map_partitions(sum_partition).collect()], axis=0)

    def materialize_rows(self, store: IntermediateStore, max_row_count: int) -> "PackedRows":
        """Compute the rows once, and keep them on the driver or in `store`. `max_row_count` bounds their number."""
        if self.local_rows is not None or can_collect(max_row_count, self.width):
            return PackedRows(self.spark, self.width, self.collect_rows())
        blobs = store.persist_frame(self.to_blobs())
        persisted = PackedRows.from_blobs(blobs, self.width)
        is_small = (blobs.agg(F.sum(F.length("blob"))).collect()[0][0] or 0) <= DRIVER_BYTES // 4
        return PackedRows(self.spark, self.width, persisted.collect_rows()) if is_small else persisted

    def to_frame(self, schema: str) -> DataFrame:
        """Return the leading fields as the long and double columns of `schema`."""
        names, types = zip(*(field.split() for field in schema.split(",")))

        def emit_batches(chunks: Iterator[Array]) -> Iterator[pa.RecordBatch]:
            for rows in (chunk[block] for chunk in chunks for block in iter_slices(len(chunk), 65_536)):
                fields = np.ascontiguousarray(rows[:, : len(names)].T)
                columns = [view_as_float64(f) if name == "double" else f for f, name in zip(fields, types)]
                yield pa.RecordBatch.from_arrays(list(map(pa.array, columns)), list(names))

        return self.map_partitions(emit_batches, schema)

    def add_join_hint(self, df: DataFrame) -> DataFrame:
        """Set the join strategy of `df`, which derives from these rows. Spark sizes a Python stage by its input."""
        return df.hint("merge" if self.local_rows is None else "broadcast")
