"""Keeping text as text when a spreadsheet opens a CSV file.

A cell or a column name that would be evaluated gets a leading apostrophe. So does one that looks escaped already,
which makes the escaping reversible.
"""

import re

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.runtime import sql

_FORMULA = r"(?='*[ ]*[=+\-@\t\r\n])(?![+-]?[0-9]+(?:\.[0-9]+)?$)"  # a signed number is harmless


def escape_formula_text(text: str) -> str:
    return re.sub(f"^{_FORMULA}", "'", text)


def escape_formulas(df: DataFrame, partition_columns: list[str]) -> DataFrame:
    return _replace_in_text(df, partition_columns, f"^{_FORMULA}", "'")


def remove_formula_escapes(df: DataFrame, partition_columns: list[str]) -> DataFrame:
    return _replace_in_text(df, partition_columns, f"^'{_FORMULA}", "")


def _replace_in_text(df: DataFrame, partition_columns: list[str], pattern: str, replacement: str) -> DataFrame:
    columns = []
    for field in df.schema:
        column = sql.get_column(field.name)
        if field.name not in partition_columns:
            column = F.regexp_replace(column, pattern, replacement) if field.dataType == T.StringType() else column
            column = column.alias(re.sub(pattern, replacement, field.name))
        columns.append(column)
    return df.select(*columns)
