"""Matching columns by name, and converting types only where no value can change."""

from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime import sql

_INTEGERS = ["tinyint", "smallint", "int"]
_WIDENING_ORDERS = ([*_INTEGERS, "bigint"], [*_INTEGERS, "double"], ["float", "double"])


def can_widen(source: T.DataType, target: T.DataType) -> bool:
    """Return whether `target` holds every value of `source`."""
    match source, target:
        case T.NullType(), _:
            return True
        case T.ArrayType(), T.ArrayType():
            return can_widen(source.elementType, target.elementType)
        case T.MapType(), T.MapType():
            return can_widen(source.keyType, target.keyType) and can_widen(source.valueType, target.valueType)
        case T.StructType(), T.StructType():
            pairs = zip(source, target)
            return source.names == target.names and all(can_widen(old.dataType, new.dataType) for old, new in pairs)
        case T.DecimalType(), T.DecimalType():
            return 0 <= target.scale - source.scale <= target.precision - source.precision
    source_name, target_name = source.simpleString(), target.simpleString()
    return source_name == target_name or any(
        source_name in order and target_name in order[order.index(source_name) :] for order in _WIDENING_ORDERS
    )


def get_types_by_name(schema: T.StructType) -> dict[str, T.DataType]:
    """Return the types by lower-case column name."""
    return {field.name.lower(): field.dataType for field in schema}


def list_added_fields(result_schema: T.StructType, schema: T.StructType) -> list[T.StructField]:
    """Return the columns of `result_schema` that `schema` lacks."""
    types = get_types_by_name(schema)
    return [T.StructField(field.name, field.dataType) for field in result_schema if field.name.lower() not in types]


def align_to_schema(df: DataFrame, schema: T.StructType, target: object, *, merges_schema: bool = False) -> DataFrame:
    """Return `df` with the column names, order and types of `schema`, which is that of `target`.

    With `merges_schema`, the other columns of `df` follow those, and a column that `df` lacks is null.
    """
    result_types, added_fields = get_types_by_name(df.schema), list_added_fields(df.schema, schema)
    problems = [f'it lacks "{field.name}" ({field.dataType.simpleString()})' for field in added_fields]
    problems, needs_merge = ([], False) if merges_schema else (problems, bool(problems))
    for field in schema:
        if (result_type := result_types.get(field.name.lower())) is None:
            if not (merges_schema and field.nullable):
                problems.append(f'the result lacks "{field.name}"')
                needs_merge |= field.nullable
        elif not can_widen(result_type, field.dataType):
            target_name, result_name = field.dataType.simpleString(), result_type.simpleString()
            problems.append(f'"{field.name}" is {target_name} there and {result_name} in the result')
    if problems:
        advice = (
            "Pass --merge-schema to add new columns and write null for absent ones, or select the columns of score "
            "with --output-columns."
            if needs_merge
            else "Alter the target, or write to a new one. For CSV input, input.types sets the type that a new "
            "target gets."
        )
        raise ImbalSparkError(f"The result does not fit {target}: {'; '.join(problems[:8])}. {advice}")
    return select_schema(df, T.StructType([*schema, *added_fields]))


def select_schema(df: DataFrame, schema: T.StructType) -> DataFrame:
    """Cast the columns of `df` to those of `schema`, and add the missing ones as nulls."""
    fields, columns = {field.name.lower(): field for field in df.schema}, []
    for target in schema:
        source = fields.get(target.name.lower())
        column = sql.get_column(source.name) if source else F.lit(None)
        if not source or source.dataType.simpleString() != target.dataType.simpleString():
            column = column.cast(target.dataType)
        columns.append(column.alias(target.name))
    return df.select(*columns)


def merge_schemas(schemas: dict[str, T.StructType]) -> T.StructType:
    """Return all columns, each with its widest type. The keys of `schemas` are file names, for the error message."""
    merged: dict[str, tuple[T.StructField, str]] = {}
    for path, schema in schemas.items():
        for field in schema:
            known, known_path = merged.setdefault(field.name.lower(), (field, path))
            if can_widen(field.dataType, known.dataType):
                continue
            if not can_widen(known.dataType, field.dataType):
                raise ImbalSparkError(
                    f'Column "{field.name}" is {known.dataType.simpleString()} in {known_path} and '
                    f"{field.dataType.simpleString()} in {path}. Rewrite one of them with the other's type."
                )
            merged[field.name.lower()] = field, path
    return T.StructType([field for field, _ in merged.values()])


def union_frames(frames: dict[str, DataFrame]) -> DataFrame:
    """Return the rows of all frames, which are keyed by the name of one of their files."""
    if len(frames) == 1:
        return next(iter(frames.values()))
    schema = merge_schemas({path: frame.schema for path, frame in frames.items()})
    return reduce(
        lambda first, second: first.union(second), (select_schema(frame, schema) for frame in frames.values())
    )
