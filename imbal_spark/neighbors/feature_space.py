"""Presents points as named features, for the reports that are drawn from the samples of a search."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, view_as_float64
from imbal_spark.data.class_counts import get_group_class_index
from imbal_spark.data.column_types import SYNTHETIC_COL
from imbal_spark.data.table import ProfiledTable
from imbal_spark.neighbors.point_reader import PointReader, build_code_sql
from imbal_spark.neighbors.points import DUPLICATE_COUNT, HEADER_WIDTH, PRIMARY_HASH, STRATUM
from imbal_spark.runtime import sql
from imbal_spark.runtime.packed_rows import PackedRows

_MAX_SLOTS = 16


@dataclass(frozen=True)
class FeatureSpace:
    table: ProfiledTable
    reader: PointReader

    @property
    def copied_columns(self) -> set[str]:
        """The columns of `to_frame` that an oversampler never interpolates."""
        derivation = self.reader.derivation
        return {*self.table.roles.categorical, *derivation.text_features, *(f.name for f in derivation.time_features)}

    def has_features_of(self, other: "FeatureSpace") -> bool:
        return replace(self.reader, identity_sql=[]) == replace(other.reader, identity_sql=[])

    def to_frame(self, points: Array) -> pd.DataFrame:
        """Return the numbers as floats, with the first slots of a sequence. A category or a text is an integer hash."""
        roles, derivation, offset = self.table.roles, self.reader.derivation, 0
        numbers = view_as_float64(points)[:, HEADER_WIDTH:]
        columns: dict[str, Array] = {}
        blocks = [(roles.numeric, len(roles.numeric))]
        blocks += [([f"{name}[{i}]" for i in range(min(n, _MAX_SLOTS))], n) for name, n in roles.sequences.items()]
        blocks += [([feature.name for feature in derivation.time_features], len(derivation.time_features))]
        for names, width in blocks:
            columns |= zip(names, numbers[:, offset:].T)
            offset += width
        for name, text in derivation.text_features.items():
            has_token = pd.DataFrame(numbers[:, offset : (offset := offset + text.width)] > 0)
            columns[name] = pd.util.hash_pandas_object(has_token, index=False).to_numpy().view(np.int64)
        return pd.DataFrame(columns | dict(zip(roles.categorical, points[:, HEADER_WIDTH + offset :].T)))

    def sample_synthetic_rows(self, result: DataFrame, class_index: int, rate: float, max_count: int) -> pd.DataFrame:
        """Return a sample of one class's synthetic rows in `result`, which may be a stored copy."""
        view, result_types = self.table.view, {field.name.lower(): field.dataType for field in result.schema}
        # A hash depends on the type, and a target may have a wider one.
        casts = {
            field.name: sql.get_column(field.name).cast(field.dataType)
            for field in view.schema
            if result_types.get(field.name.lower(), field.dataType).simpleString() != field.dataType.simpleString()
        }
        result = result.where(F.col(SYNTHETIC_COL))
        table = replace(self.table, view=replace(view, df=result.withColumns(casts) if casts else result))
        key_arguments = view.build_hash_arguments(table.roles.keys)
        rows = self.reader.add_row_hashes(
            table, lambda key: f"imbal_class = {class_index} and {sql.build_uniform_sql(key, *key_arguments)} < {rate}D"
        )
        source = self.reader.select_columns(rows).repartition(1).limit(max_count)
        points = PackedRows(table.spark, self.reader.width, None, source, self.reader.read_points).collect_rows()
        return self.to_frame(points[np.argsort(points[:, PRIMARY_HASH])])

    def look_up_levels(self, codes_by_column: dict[str, list[int]]) -> dict[tuple[str, int], str | None]:
        """Return the text of each code of some categorical columns."""
        view, names = self.table.view, list(codes_by_column)
        structs = []
        for name, codes in codes_by_column.items():
            code, level = build_code_sql(view, name), f"binary(left(string({view.get_sql(name)}), 100))"
            structs.append(f"if({sql.build_in_sql(code, codes)}, named_struct('code', {code}, 'level', {level}), null)")
        cells = view.internal_df.selectExpr(f"posexplode(array({', '.join(structs)}))").where("isnotnull(col)")
        return {
            (names[index], code): level and bytes(level).decode(errors="replace")
            for index, code, level in cells.groupBy("pos", "col.code").agg(F.min("col.level")).collect()
        }


@dataclass(frozen=True)
class PointSample:
    """Points in random order, with duplicates merged. Classes can have different sampling rates."""

    space: FeatureSpace
    points: Array
    is_class_complete: Array

    @property
    def keys(self) -> Array:
        return self.points[:, PRIMARY_HASH]

    @property
    def strata(self) -> Array:
        return self.points[:, STRATUM]

    @property
    def class_indices(self) -> Array:
        return get_group_class_index(self.strata) % len(self.space.table.classes)

    def select_rows(self, mask: Array, row_count: int) -> pd.DataFrame:
        """Return about `row_count` of the rows in `mask` as features, with duplicates in their proportions."""
        indices = np.flatnonzero(mask)[:row_count]
        counts = self.points[indices, DUPLICATE_COUNT]
        repeat_counts = np.ceil(counts * min(1, row_count / max(1, counts.sum()))).astype(int)
        return self.space.to_frame(self.points[np.repeat(indices, repeat_counts)])
