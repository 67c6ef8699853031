"""Writing Parquet, ORC, JSON or CSV files so that a job reads the same values back."""

from dataclasses import dataclass, replace

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io import isolation
from imbal_spark.io.csv_options import build_csv_write_options, select_csv_dialect_options
from imbal_spark.io.formulas import escape_formulas
from imbal_spark.io.json_reader import build_json_write_options, select_json_dialect_options
from imbal_spark.io.locations import get_option, merge_options
from imbal_spark.io.recorded_schema import RecordedSchema

_DICTIONARY_OPTION = "parquet.enable.dictionary"
_LEAF_SUFFIXES = {"array": ".list.element", "vectorudt": ".values.list.element"}
_TEXT_OPTION_BUILDERS = {
    "csv": (build_csv_write_options, select_csv_dialect_options),
    "json": (build_json_write_options, select_json_dialect_options),
}


@dataclass(frozen=True)
class FileWriter:
    options: dict[str, str]
    record: RecordedSchema

    @staticmethod
    def from_schema(
        schema: T.StructType, partition_columns: list[str], file_format: str, options: dict[str, str], escapes: bool
    ) -> "FileWriter":
        dialect: dict[str, str] = {}
        if file_format in _TEXT_OPTION_BUILDERS:
            build_options, select_dialect = _TEXT_OPTION_BUILDERS[file_format]
            options = build_options(options)
            dialect = select_dialect(options)
            for field in schema:
                _validate_text_type(field, file_format)
        if any(schema[name].dataType == T.TimestampType() for name in partition_columns):
            dialect["timeZone"] = get_option(options, "timeZone") or "UTC"  # a directory name has no offset
        columns = T.StructType([T.StructField(field.name, field.dataType) for field in schema])
        record = RecordedSchema(file_format, columns, partition_columns, dialect, escapes and file_format == "csv")
        return FileWriter(merge_options(options, isolation.WRITE_OPTIONS), record)

    def disable_dictionaries(self, columns: list[str]) -> "FileWriter":
        """Return a writer that encodes `columns` of Parquet files plainly, unless the user has set that option."""
        if get_option(self.options, _DICTIONARY_OPTION):
            return self
        suffixes = {field.name: _LEAF_SUFFIXES.get(field.dataType.typeName(), "") for field in self.record.schema}
        paths = (name + suffixes.get(name, "") for name in columns)
        options = {f"{_DICTIONARY_OPTION}#{path}": "false" for path in paths}
        return replace(self, options=merge_options(options, self.options))

    def apply_recorded_schema(self, existing: RecordedSchema, target: str) -> "FileWriter":
        """Return a writer whose files can be read together with those that `existing` describes."""
        for name in sorted(existing.options.keys() | self.record.options.keys()):
            if (old := existing.options.get(name)) != (new := self.record.options.get(name)):
                raise ImbalSparkError(
                    f"{target} was written with {name}={old!r}, and this run has {new!r}. All its files must have one "
                    "dialect: change output.options, or replace the whole target."
                )
        escapes = existing.escapes_formulas or self.record.escapes_formulas
        return replace(self, record=replace(self.record, escapes_formulas=escapes))

    def append_rows(self, df: DataFrame, path: str) -> None:
        record = self.record
        df = escape_formulas(df, record.partition_columns) if record.escapes_formulas else df
        df.write.options(**self.options).save(path, record.format, "append", record.partition_columns)

    def try_write(self, df: DataFrame, path: str) -> None:
        """Write no rows. Spark then opens a file, and so uses the options, only if there are no partition columns."""
        if len(self.record.partition_columns) == len(df.columns):
            raise ImbalSparkError("output.partition_by names every column. Leave at least one for the files.")
        df.limit(0).write.options(**self.options).save(path, self.record.format, "append")
        for name in self.record.partition_columns:
            if not isinstance(data_type := df.schema[name].dataType, T.AtomicType) or data_type == T.BinaryType():
                raise ImbalSparkError(f'"{name}" ({data_type.simpleString()}) cannot be a partition column.')


def _validate_text_type(field: T.StructField, file_format: str) -> None:
    type_name = field.dataType.simpleString()
    if file_format == "csv":
        is_supported = isinstance(field.dataType, T.AtomicType) and type_name not in ("binary", "variant")
    else:
        is_supported = type_name.count("map<") == type_name.count("map<string,")
    if not is_supported:
        raise ImbalSparkError(f'{file_format.upper()} cannot hold "{field.name}" ({type_name}). Write Parquet.')
