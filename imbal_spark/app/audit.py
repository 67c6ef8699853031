"""The audit table, which gets one row for each run."""

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.catalog import quote_table_name, require_namespace
from imbal_spark.io.schema_alignment import select_schema
from imbal_spark.runtime.frames import create_frame_from_arrow
from imbal_spark.runtime.spark_errors import convert_to_input_error

AUDIT_COLUMNS = ("run_id", "job", "status", "started", "report")


def validate_audit_table(spark: SparkSession, name: str, data_tables: list[str | None]) -> None:
    """Refuse a table that is one of the job's `data_tables`, or to which the row could not be appended."""
    quoted_name = quote_table_name(name)
    if quoted_name.lower() in (quote_table_name(table).lower() for table in data_tables if table):
        raise ImbalSparkError(f"The audit table {name} is also the job's input or output. Choose another.")
    with convert_to_input_error(f"Cannot use the audit table {name}."):
        if spark.catalog.tableExists(quoted_name):
            _validate_columns(name, spark.table(quoted_name).schema)
        else:
            require_namespace(spark, name)


def _validate_columns(name: str, schema: T.StructType) -> None:
    if not set(AUDIT_COLUMNS) <= set(map(str.lower, schema.names)):
        raise ImbalSparkError(f"{name} is not an audit table, which has the columns {', '.join(AUDIT_COLUMNS)}.")
    for field in (field for field in schema if field.name.lower() not in AUDIT_COLUMNS and not field.nullable):
        raise ImbalSparkError(f'Column "{field.name}" of the audit table {name} is NOT NULL, and a job has no value.')


def append_audit_row(spark: SparkSession, name: str, values: list[str]) -> None:
    """`values` are in the order of AUDIT_COLUMNS. The table's other columns get null."""
    schema = T.StructType([T.StructField(column, T.StringType()) for column in AUDIT_COLUMNS]).simpleString()
    row = create_frame_from_arrow(spark, pa.Table.from_pylist([dict(zip(AUDIT_COLUMNS, values))]), schema)
    if spark.catalog.tableExists(name := quote_table_name(name)):
        _validate_columns(name, table_schema := spark.table(name).schema)  # this run may have created it as its output
        select_schema(row, table_schema).write.insertInto(name)
    else:
        row.write.saveAsTable(name, mode="append")
