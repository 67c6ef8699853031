"""Converts the rows of a table to points: Spark hashes the inputs, and Python derives and packs the features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array, view_as_float64
from imbal_spark.data.column_types import ignores_case
from imbal_spark.data.derived_features import derive_array, select_seconds
from imbal_spark.data.table import ProfiledTable
from imbal_spark.data.view import TableView
from imbal_spark.inference.derivation import Derivation
from imbal_spark.inference.encoder import convert_lists_to_matrix
from imbal_spark.neighbors.distance import NULL_CODE
from imbal_spark.neighbors.points import HEADER_WIDTH, IDENTITY_WIDTH, fill_point_chunks
from imbal_spark.runtime import sql
from imbal_spark.runtime.packed_rows import Batches

_MAX_EXACT_INTEGER = 2**53  # of a double


def build_code_sql(view: TableView, name: str) -> str:
    """Return SQL for the hash of the categorical column `name`."""
    column = view.get_sql(name)
    level = f"binary(lower({column}))" if ignores_case(view.get_type(name)) else column
    return f"if(isnull({column}), {NULL_CODE}L, xxhash64({level}))"


def _build_number_sql(table: ProfiledTable, name: str) -> str:
    view, offset = table.view, 0
    if isinstance(view.get_type(name), T.LongType) and name in table.profile.summarized_columns:
        summary = table.profile.summarize_column(name)
        is_inexact = summary.non_null_count and max(summary.minimum, -summary.maximum) > _MAX_EXACT_INTEGER
        offset = summary.minimum if is_inexact else 0
    return f"coalesce(double({view.get_sql(name)}{f' - {offset}L' * bool(offset)}), {sql.NAN})"


@dataclass(frozen=True)
class PointReader:
    """The numbers of a point are the numeric columns, the elements of each sequence, and the derived features.

    Equal readers give equal points for equal rows. A null is NaN, NULL_CODE or empty text, because a hash skips nulls.
    """

    number_sql: list[str]
    code_sql: list[str]
    sequence_lengths: dict[str, int]
    derivation: Derivation
    identity_sql: list[str]  # the hashed values that are no features
    tag_sql: str | None  # replaces the secondary hash
    is_cosine: bool

    @staticmethod
    def from_table(table: ProfiledTable, metric: str, tag_sql: str | None = None) -> "PointReader":
        view, roles = table.view, table.roles
        label = f"cast({view.label_sql} as string)" if view.params.label_col else "0"
        ids = view.build_hash_arguments(view.params.list_columns("id_col"))
        return PointReader(
            [_build_number_sql(table, name) for name in roles.numeric],
            [build_code_sql(view, name) for name in roles.categorical],
            roles.sequences,
            table.derivation,
            [view.group_sql, label, view.synthetic_sql, *ids],
            tag_sql,
            metric == "cosine",
        )

    @property
    def lengths(self) -> list[int]:
        """The number of numeric columns, and then the length of each sequence."""
        return [len(self.number_sql), *self.sequence_lengths.values()]

    @property
    def category_count(self) -> int:
        return len(self.code_sql)

    @property
    def cosine_blocks(self) -> list[slice]:
        """The numbers that are compared by their angle: each sequence, or else the numeric columns together."""
        blocks = _list_blocks(0, self.lengths)
        return (blocks[1:] or blocks[: bool(self.number_sql)]) if self.is_cosine else []

    @property
    def number_count(self) -> int:
        return sum(self.lengths) + len(self.derivation.source_names)

    @property
    def width(self) -> int:
        return HEADER_WIDTH + self.number_count + self.category_count

    @property
    def normalized_blocks(self) -> list[slice]:
        """The cosine blocks and the tokens of each text. The squared distance within each is 1 minus the cosine."""
        widths = [text.width for text in self.derivation.text_features.values()]
        return self.cosine_blocks + _list_blocks(self.number_count - sum(widths), widths)

    def add_row_hashes(self, table: ProfiledTable, build_filter: Callable[[str], str] | None = None) -> DataFrame:
        """Return `table.rows` with the inputs of its features, the hash `imbal_key` and the secondary `imbal_tag`.

        `build_filter` turns the SQL of the key into a condition. It precedes the optimizer barrier, which copies every
        row, and so takes half the time of a later filter on a wide table.
        """
        inputs, arguments = self._select_inputs(table.view), []
        for name in inputs:
            arguments += sql.build_array_hash_arguments(name) if "sequence" in name else [name]
        arguments += self.identity_sql
        rows, key = table.rows.withColumns(inputs), sql.build_hash_sql(*arguments)
        return sql.add_columns_with_optimizer_barrier(
            rows.where(build_filter(key)) if build_filter else rows,
            imbal_key=key,
            imbal_tag=self.tag_sql or sql.build_hash_sql(1, *reversed(arguments)),
        )

    def _select_inputs(self, view: TableView) -> dict[str, Column]:
        inputs = {
            "imbal_numbers": F.expr(f"cast(array({', '.join(self.number_sql)}) as array<double>)"),
            "imbal_codes": F.expr(f"cast(array({', '.join(self.code_sql)}) as array<long>)"),
        }
        for index, name in enumerate(self.sequence_lengths):
            inputs[f"imbal_sequence{index}"] = derive_array(view.get_column(name), view.get_type(name))
        for index, name in enumerate(self.derivation.input_names):
            inputs[f"imbal_input{index}"] = (
                F.expr(f"binary(coalesce(string({view.get_sql(name)}), ''))")
                if name in self.derivation.text_features
                else F.coalesce(select_seconds(view, name), F.expr(sql.NAN))
            )
        return inputs

    def select_columns(self, rows: DataFrame) -> DataFrame:
        """Select, from a result of `add_row_hashes`, the columns that `read_points` takes."""
        sequences = (f"imbal_sequence{index}" for index in range(len(self.lengths) - 1))
        inputs = (f"imbal_input{index}" for index in range(len(self.derivation.input_names)))
        return rows.select(
            "imbal_key", "imbal_tag", "imbal_stratum", "imbal_codes", "imbal_numbers", *sequences, *inputs
        )

    def read_points(self, batches: Batches) -> Iterator[Array]:
        """Yield chunks of points, each of which overwrites the previous one."""
        return fill_point_chunks(batches, self.width, self._fill_points)

    def _fill_points(self, points: Array, batch: pa.RecordBatch) -> None:
        for field in range(IDENTITY_WIDTH):
            points[:, field] = batch.column(field).to_numpy()
        codes, *columns = batch.columns[IDENTITY_WIDTH:]
        points[:, HEADER_WIDTH + self.number_count :] = convert_lists_to_matrix(codes, self.category_count)
        numbers = view_as_float64(points)[:, HEADER_WIDTH:][:, : self.number_count]
        for lists, length, block in zip(columns, self.lengths, _list_blocks(0, self.lengths)):
            numbers[:, block] = convert_lists_to_matrix(lists, length)
        inputs = dict(zip(self.derivation.input_names, columns[len(self.lengths) :]))
        self.derivation.derive_features(inputs, numbers[:, sum(self.lengths) :])
        for block in self.normalized_blocks:
            finite_values = np.nan_to_num(numbers[:, block], posinf=0, neginf=0)
            norms = np.sqrt(2 * np.einsum("ij,ij->i", finite_values, finite_values))
            # A vector of zeros has no angle, and counts as null. Text without tokens stays at the origin.
            has_no_angle = block in self.cosine_blocks and (numbers[:, block] == 0).all(axis=1)
            numbers[:, block] /= np.where(norms > 0, norms, np.where(has_no_angle, np.nan, 1))[:, None]


def _list_blocks(start: int, lengths: list[int]) -> list[slice]:
    ends = (start + np.cumsum(lengths, dtype=int)).tolist()
    return list(map(slice, [start, *ends], ends))
