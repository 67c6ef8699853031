"""Classifies Spark's column types, and names the columns and the metadata that this package writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, create_unknown_name_error

SYNTHETIC_COL = "is_synthetic"
STATE_COL = "imbal_state"
SAMPLE_WEIGHT_COL = "sample_weight"
CLASS_WEIGHT_COL = "class_weight"
PARENT_ID_COLS = ("base_id", "neighbor_id")

# Keys of column metadata. They are stored with tables.
ROLE_METADATA = "imbal_spark"  # "weight" for a sampler's weights, "output" for any other added column
CLASS_WEIGHT_METADATA = "imbal_spark_class_weights"  # the factor that the column contains for each class


@dataclass(frozen=True)
class NestedField:
    """A column, or a field of a struct column at any depth."""

    path: tuple[str, ...]
    field: T.StructField
    parent: str | None  # the name of the enclosing struct


def list_nested_fields(schema: T.StructType) -> dict[str, NestedField]:
    """Return each column, followed by its fields as "column.field", except fields that SQL cannot refer to."""
    fields: dict[str, NestedField] = {}
    column_names = set(schema.names)

    def add_field(name: str, nested: NestedField) -> None:
        fields[name] = nested
        children = nested.field.dataType.fields if isinstance(nested.field.dataType, T.StructType) else []
        lower_names = [child.name.lower() for child in children]
        for child in children:
            if lower_names.count(child.name.lower()) == 1 and not re.search(r"\$\{|^$", child.name):
                child_name = f"{name}.{child.name}"
                is_taken = child_name in column_names or child_name in fields
                path = (*nested.path, child.name)
                add_field(f"{name}.`{child.name}`" if is_taken else child_name, NestedField(path, child, name))

    for column in schema:
        add_field(column.name, NestedField((column.name,), column, None))
    return fields


def ignores_case(data_type: T.DataType) -> bool:
    """Return whether `data_type` is a string type with a case-insensitive collation."""
    return bool(re.search("LCASE|_CI", str(getattr(data_type, "collation", "")).upper()))


def get_feature_type(data_type: T.DataType) -> str | None:
    """Return "number", "category", "time" or "sequence" (a numeric array or an ML vector), or None for other types."""
    if isinstance(data_type, T.DateType | T.TimestampType | T.TimestampNTZType):
        return "time"
    if isinstance(data_type, T.NumericType):
        return "number"
    if isinstance(data_type, T.StringType | T.CharType | T.VarcharType | T.BooleanType):
        return "category"
    is_numeric_array = isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.NumericType)
    return "sequence" if is_numeric_array or is_vector_type(data_type) else None


def list_absolute_time_cols(schema: T.StructType, time_col: str | None) -> list[str]:
    """Return `time_col` if it is a number or a string, which yields no feature that holds for later rows."""
    nested = list_nested_fields(schema).get(time_col) if time_col else None
    return [str(time_col)] if nested and get_feature_type(nested.field.dataType) != "time" else []


def is_vector_type(data_type: T.DataType) -> bool:
    return type(data_type).__name__ == "VectorUDT"


def is_floating_type(data_type: T.DataType) -> bool:
    return isinstance(data_type, T.FloatType | T.DoubleType)


def get_column_type(schema: T.StructType, name: str, category: str = "column") -> T.DataType:
    """Return the type of column `name`. `category` describes the column in the error for an unknown name."""
    if not isinstance(name, str) or name not in schema.names:
        raise create_unknown_name_error(category, name, schema.names)
    return schema[name].dataType


def find_column(schema: T.StructType, name: str) -> str | None:
    """Return the spelling of `name` in `schema`, ignoring case as Spark does."""
    return next((candidate for candidate in schema.names if candidate.lower() == name.lower()), None)


def reject_case_variant(schema: T.StructType, name: str) -> None:
    """Refuse a column whose name differs from `name` only in case."""
    if (variant := find_column(schema, name)) not in (None, name):
        raise ImbalSparkError(
            f'Column "{variant}" conflicts with "{name}". Rename it, to "{name}" if it has the same meaning.'
        )


def normalize_column_names(names: str | Sequence[str] | None) -> list[str]:
    """Return `names` as a list without duplicates."""
    if not isinstance(names, str | list | tuple | None):
        raise ImbalSparkError(f"Expected a list of column names, not {names!r}.")
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def to_spark_frame(df: Any, *, allows_streaming: bool = False) -> DataFrame:
    """Return `df`, which may be a pandas-on-Spark frame, as a Spark DataFrame."""
    if hasattr(type(df), "to_spark"):
        return df.to_spark()
    if not hasattr(df, "sparkSession"):
        library = type(df).__module__.partition(".")[0]
        raise ImbalSparkError(
            f"Expected a Spark DataFrame, not a {library} {type(df).__name__}. Convert it with "
            "spark.createDataFrame(...), with the label as a column."
        )
    if df.isStreaming and not allows_streaming:
        raise ImbalSparkError("A streaming DataFrame cannot be counted. Call this inside foreachBatch.")
    return df
