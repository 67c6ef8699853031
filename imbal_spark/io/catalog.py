"""Table names, and what the catalog says about a table."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from pyspark.sql import SparkSession
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime import sql

_NAME_PART = r"`(?:[^`]|``)+`|[^.`]+"
_DETAILS_HEADING, _PARTITION_HEADING = "# Detailed Table Information", "# Partition Information"


def split_table_name(name: str) -> list[str]:
    """Return the quoted parts of a user's table name."""
    if not re.fullmatch(rf"(?:{_NAME_PART})(?:\.(?:{_NAME_PART}))*", name):
        raise ImbalSparkError(f"{name!r} is not a table name. Write it as catalog.schema.table or schema.table.")
    return [part if part[0] == "`" else sql.quote_identifier(part) for part in re.findall(_NAME_PART, name)]


def quote_table_name(name: str) -> str:
    return ".".join(split_table_name(name))


def require_namespace(spark: SparkSession, table_name: str) -> None:
    """Raise Spark's error if the namespace in which `table_name` would be created does not exist."""
    if namespace := ".".join(split_table_name(table_name)[:-1]):
        spark.sql(f"describe namespace {namespace}").collect()


def add_table_columns(spark: SparkSession, quoted_name: str, fields: list[T.StructField]) -> None:
    columns = ", ".join(f"{sql.quote_identifier(field.name)} {_format_type(field.dataType)}" for field in fields)
    if "${" in columns:  # SQL would expand it
        raise ImbalSparkError(f"Cannot add the columns {columns} to {quoted_name}. Rename the one that has ${{.")
    spark.sql(f"alter table {quoted_name} add columns ({columns})")


def _format_type(data_type: T.DataType) -> str:
    """Unlike `simpleString`, this quotes the names of fields."""
    match data_type:
        case T.StructType():
            return (
                f"struct<{', '.join(f'{sql.quote_identifier(f.name)}: {_format_type(f.dataType)}' for f in data_type)}>"
            )
        case T.ArrayType():
            return f"array<{_format_type(data_type.elementType)}>"
        case T.MapType():
            return f"map<{_format_type(data_type.keyType)}, {_format_type(data_type.valueType)}>"
    return data_type.simpleString()


@dataclass(frozen=True)
class CatalogTable:
    name: str  # quoted
    format: str  # one of FORMATS, "view", or the catalog's name for any other provider
    location: str | None
    partition_columns: list[str]
    has_plain_files: bool  # Parquet or ORC files, with no buckets and no Hive transactions


def find_table(spark: SparkSession, name: str) -> CatalogTable | None:
    if not spark.catalog.tableExists(name := quote_table_name(name)):
        return None
    rows = [(row[0], row[1]) for row in spark.sql(f"describe table extended {name}").collect()]
    keys = [key for key, _ in rows]
    details_start = keys.index(_DETAILS_HEADING) if _DETAILS_HEADING in keys else len(rows)
    details = dict(rows[details_start:])
    table_format = details.get("Provider", "view").lower()
    if table_format == "hive":
        serde = details.get("Serde Library", "").lower()
        table_format = next((known for known in ("parquet", "orc") if known in serde), "Hive text")
    partition_columns = []
    if _PARTITION_HEADING in keys:
        section = [*keys[keys.index(_PARTITION_HEADING) + 2 : details_start], ""]
        partition_columns = section[: section.index("")]
    has_plain_files = (
        table_format in ("parquet", "orc")
        and "Num Buckets" not in details
        and "transactional=true" not in details.get("Table Properties", "")
    )
    location = details.get("Location")
    return CatalogTable(name, table_format, location and unquote(location), partition_columns, has_plain_files)
