"""The path or table that a user names as input or output, and the storage formats."""

import re
from dataclasses import dataclass, field

from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.masking import MASK

TABLE_FORMATS = ("delta", "iceberg")
TEXT_FORMATS = ("csv", "json")
FORMATS = ("parquet", "orc", "json", "csv", *TABLE_FORMATS)
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "txt"), "csv"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    "orc": "orc",
}


@dataclass(frozen=True, kw_only=True)
class DatasetLocation:
    """The field names are config keys."""

    path: str | None = None
    table: str | None = None
    format: str | None = None
    options: dict[str, object] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return self.path or f"table {self.table}"

    def validate_config(self, section: str) -> None:
        if bool(self.path) == bool(self.table):
            raise ImbalSparkError(f"Give the {section} as one of --{section} PATH and --{section}-table NAME.")
        check_choice(f"{section}.format", self.format, (*FORMATS, None))
        if MASK in (self.path or ""):
            raise ImbalSparkError(f"Part of {section}.path was masked when this config was written. Set its value.")
        for name in (name for name, value in self.options.items() if value == MASK):
            raise ImbalSparkError(f"{section}.options.{name} was masked when this config was written. Set its value.")

    @property
    def spark_options(self) -> dict[str, str]:
        return {
            name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in self.options.items()
        }


def get_option(options: dict[str, str], name: str) -> str | None:
    """Look up a Spark option, whose name is case-insensitive."""
    return next((value for key, value in options.items() if key.lower() == name.lower()), None)


def exclude_options(options: dict[str, str], *names: str) -> dict[str, str]:
    return {key: value for key, value in options.items() if key.lower() not in map(str.lower, names)}


def merge_options(defaults: dict[str, str], overrides: dict[str, str]) -> dict[str, str]:
    return exclude_options(defaults, *overrides) | overrides


def get_suffix_format(file_name: str) -> str | None:
    """Return the format that the suffix names, disregarding a compression suffix."""
    _, dot, suffix = re.sub(r"\.(gz|bz2|zst|deflate|snappy|lz4)$", "", file_name.lower()).rpartition(".")
    return _FORMAT_BY_SUFFIX.get(suffix) if dot else None
