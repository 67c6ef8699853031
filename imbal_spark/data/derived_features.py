"""Selects the inputs of features from columns of every supported Spark type, as doubles, arrays and strings.

Python derives the features of times and text from these inputs, so that pandas frames get the same ones.
"""

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.column_types import is_floating_type, is_vector_type
from imbal_spark.data.view import TableView
from imbal_spark.runtime.session_capabilities import convert_vector_to_array


def derive_array(column: Column, data_type: T.DataType) -> Column:
    """Return a sequence as an array. Any other column is returned unchanged."""
    return convert_vector_to_array(column) if is_vector_type(data_type) else column


def derive_level(column: Column, data_type: T.DataType) -> Column:
    """Return a category as text. A float stays a number, because Spark and Arrow format floats differently."""
    return column.cast("double" if is_floating_type(data_type) else "string")


def derive_seconds(column: Column, type_name: str) -> Column:
    """Return a date or a timestamp as seconds since the epoch. The session's time zone has no effect on it."""
    if type_name == "timestamp":
        return F.unix_micros(column).cast("double") / 1e6
    seconds = F.unix_date(column.cast("date")) * 86_400.0
    if type_name == "timestamp_ntz":
        seconds += F.hour(column) * 3600 + F.minute(column) * 60 + F.date_part(F.lit("second"), column).cast("double")
    return seconds


def select_seconds(view: TableView, name: str) -> Column:
    return derive_seconds(view.get_column(name), view.get_type(name).typeName())
