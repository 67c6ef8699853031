"""The files that a directory target holds before a run, as far as the run's slice concerns them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.catalog_files import find_source_files
from imbal_spark.io.file_dataset import FileDataset
from imbal_spark.io.listing import Partition
from imbal_spark.io.locations import TEXT_FORMATS
from imbal_spark.io.schema_alignment import merge_schemas
from imbal_spark.io.slices import Slice
from imbal_spark.runtime.paths import normalize_location, split_path


@dataclass
class StoredFiles:
    dataset: FileDataset
    table_slice: Slice
    declared_schema: T.StructType | None = None  # from a catalog

    @cached_property
    def slice_partitions(self) -> list[Partition]:
        """The partitions that may hold rows of the slice."""
        return self.dataset.select_partitions(self.table_slice) if self.dataset.first_file else []

    @property
    def shares_files(self) -> bool:
        """Whether a file can hold rows both inside and outside the slice."""
        return not set(self.table_slice.columns) <= set(self.dataset.partition_schema.names)

    def infer_data_fields(self) -> list[T.StructField] | None:
        """Return the columns inside the files, or None if no file is readable."""
        dataset, schemas = self.dataset, {}
        if dataset.format not in TEXT_FORMATS:
            first, *others = dataset.partitions
            for candidates in ([first], reversed(others)):
                for partition in candidates:
                    with suppress(ImbalSparkError):  # a damaged file must not block the run that would replace it
                        if df := dataset.read_partitions([partition]):
                            schemas[partition.path] = df.schema
                            break
        elif dataset.recorded:
            schemas[dataset.path] = dataset.recorded.schema
        else:  # the types are about to be recorded, so they must fit every file that stays
            retained = [one for one in dataset.partitions if self.shares_files or one not in self.slice_partitions]
            schemas = {dataset.path: df.schema} if (df := dataset.read_partitions(retained)) else {}
        fields = [field for field in merge_schemas(schemas) if field.name not in dataset.partition_schema.names]
        if dataset.format == "json" and not dataset.recorded:
            fields = [_apply_expected_type(field, dataset.expected_types) for field in fields]
        return fields or None

    def read_partitions(self, partitions: list[Partition]) -> DataFrame | None:
        return self.dataset.read_partitions(partitions, self.declared_schema)

    def read_slice(self) -> DataFrame | None:
        df = self.read_partitions(self.slice_partitions)
        return self.table_slice.filter_rows(df) if df else None

    def read_complement(self, partitions: list[Partition]) -> DataFrame | None:
        """Return the rows of `partitions` that are outside the slice."""
        df = self.read_partitions(partitions)
        return df.where(self.table_slice.build_complement(df.schema)) if df else None

    def select_replaced_partitions(self, staged_paths: list[str]) -> list[Partition]:
        """Return the partitions that have rows of the slice, or whose relative path is among `staged_paths`."""
        if not self.shares_files or self.dataset.format in TEXT_FORMATS:  # a CSV row does not know its file
            return self.slice_partitions
        rows = self.read_slice()
        directories = {split_path(path)[0] for path in find_source_files(rows)} if rows else set()
        return [
            partition
            for partition in self.slice_partitions
            if partition.relative_path in staged_paths or normalize_location(partition.path) in directories
        ]


def _apply_expected_type(field: T.StructField, expected_types: dict[str, T.DataType]) -> T.StructField:
    """JSON shows no timestamps, decimals or field order. It does show fractions, which an integer would lose."""
    data_type = expected_types.get(field.name.lower(), field.dataType)
    is_lossy = field.dataType == T.DoubleType() and isinstance(data_type, T.IntegralType)
    return field if is_lossy else T.StructField(field.name, data_type)
