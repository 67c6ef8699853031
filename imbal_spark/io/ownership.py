"""Deciding which files a job may delete, and which directories it may read or write.

A job deletes only files that are verified to be its target's data or that a job wrote, and it accesses the directory
of a Delta, Iceberg or Hudi table only through the table.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.locations import get_suffix_format
from imbal_spark.io.recorded_schema import SCHEMA_FILE
from imbal_spark.runtime.file_system import FileEntry, FileSystem
from imbal_spark.runtime.paths import find_relative_path, list_ancestors, split_path

_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_SPARK_PART = re.compile(rf"part-\d+-(tid-\d+-)?{_UUID}([-._]\d+)*[-.]c\d{{3}}(\.[a-z0-9_]+){{0,3}}")
# The names that Hadoop, Hive, Arrow and Dask generate. A user could choose them too, so content decides.
_GENERATED_NAME = re.compile(r"(part[-.]([mr]-)?\d+|0\d{5}_\d+(_copy_\d+)?|[0-9a-f]{32}(-\d+)?)(\.\w+)*")
_WRITER_MARKER = re.compile(rf"_(SUCCESS|(common_)?metadata|(committed|started)_(vacuum)?\d+)|\.DS_Store|{SCHEMA_FILE}")
_RUN_REPORT = re.compile(r"(rebalance|train|score|compare)-\d{8}T\d{6}-[0-9a-f]{6}\.(json|html)")
TABLE_METADATA_DIRECTORIES = {"_delta_log": "delta", ".hoodie": "hudi", "metadata": "iceberg"}
_MAGIC_BYTES = {"parquet": (b"PAR1", b"PARE"), "orc": (b"ORC",)}


def is_hidden(name: str) -> bool:
    """Return whether Spark's readers skip a file or directory of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


def is_bookkeeping(name: str) -> bool:
    """Return whether a file is a writer's marker, a checksum or a run report."""
    return bool(_WRITER_MARKER.fullmatch(name) or _RUN_REPORT.fullmatch(name) or re.fullmatch(r"\..+\.crc", name))


def is_generated_name(name: str) -> bool:
    """Return whether a file is named as a table writer names its data files."""
    return bool(_SPARK_PART.fullmatch(name) or _GENERATED_NAME.fullmatch(name))


def _is_table_entry(entry: FileEntry) -> bool:
    return "=" in entry.name if entry.is_directory else is_generated_name(entry.name)


def detect_table_format(file_system: FileSystem, directory: str) -> str | None:
    """Return the table format whose log or metadata is in `directory`."""
    for name, table_format in TABLE_METADATA_DIRECTORIES.items():
        if file_system.has_path(path := f"{directory}/{name}") and (
            table_format != "iceberg"
            or any(".metadata.json" in entry.name for entry in file_system.list_directory(path))
        ):
            return table_format
    return None


def reject_table_format_directory(file_system: FileSystem, path: str, role: str, *, allow_root: bool = False) -> None:
    """Refuse a `path` inside a Delta, Iceberg or Hudi table, or at its root unless `allow_root` is set."""
    for directory in list_ancestors(path)[allow_root:]:
        table_format = None
        if directory == path:
            table_format = detect_table_format(file_system, directory)
        else:
            with suppress(Exception):  # credentials are often limited to a prefix
                table_format = detect_table_format(file_system, directory)
        if table_format:
            raise create_table_format_error(f"The {role} {path}", table_format, directory)


def create_table_format_error(subject: str, table_format: str, directory: str) -> ImbalSparkError:
    return ImbalSparkError(
        f"{subject} has files of the {table_format.capitalize()} table {directory}, which must be accessed through "
        "the table. To read or replace some of its rows, name the table itself and use --where, or --date-col with "
        "--run-date. Keep other files outside its directory."
    )


def reject_overlap(path: str, role: str, other_paths: Iterable[str], other_role: str = "input") -> None:
    for other_path in other_paths:
        if find_relative_path(path, other_path) is not None or find_relative_path(other_path, path) is not None:
            raise ImbalSparkError(
                f"The {role} ({path}) is, contains or lies inside the {other_role} ({other_path}). Choose another path."
            )


def reject_enclosing_table(file_system: FileSystem, path: str, role: str, *, allow_root: bool = False) -> None:
    """Refuse to write at a `path` where the new files would become part of another table."""
    reject_table_format_directory(file_system, path, role, allow_root=allow_root)
    for child, directory in pairwise(list_ancestors(path)):
        if is_hidden(name := split_path(child)[1]) or (allow_root and "=" in name):
            return
        is_table = False
        with suppress(Exception):  # credentials are often limited to a prefix
            is_table = any(file_system.has_path(f"{directory}/{marker}") for marker in ("_SUCCESS", SCHEMA_FILE))
            is_table = is_table and any(map(_is_table_entry, file_system.list_directory(directory)))
        if is_table:
            raise ImbalSparkError(f"The {role} {path} lies inside the table {directory}. Choose another path.")


def validate_document_directory(file_system: FileSystem, directory: str, role: str, datasets: list[str]) -> None:
    """Refuse a directory for reports if readers of a table, such as one of `datasets`, would take them for data."""
    reject_enclosing_table(file_system, directory, role)
    for dataset in datasets:
        names = find_relative_path(dataset, directory)
        if names is not None and not any(map(is_hidden, names)):
            raise ImbalSparkError(
                f"The {role} {directory} is or lies inside {dataset}, whose readers would take its files for data. "
                "Choose another directory, or a subdirectory whose name starts with an underscore."
            )
    if (entry := file_system.get_entry(directory)) and not entry.is_directory:
        raise ImbalSparkError(f"The {role} {directory} is a file. Choose a directory.")
    visible = [entry for entry in file_system.list_directory(directory) if not is_hidden(entry.name)]
    holds_dataset = any(find_relative_path(directory, dataset) for dataset in datasets)
    has_only_data = visible and all(entry.name.endswith((".parquet", ".orc", ".csv")) for entry in visible)
    if any(map(_is_table_entry, visible)) or (has_only_data and not holds_dataset):
        raise ImbalSparkError(f'The {role} {directory} holds a table ("{visible[0].name}"). Choose another directory.')


def verify_owned_files(
    file_system: FileSystem, target: str, files: Iterable[FileEntry], file_format: str, *, is_in_catalog: bool = False
) -> None:
    """Refuse unless each of `files`, which are at or below `target`, may be deleted when `target` is replaced.

    A file that a person named counts as data only if a catalog or a partition layout shows that `target` is a table.
    """
    for file in files:
        if not _is_owned(file_system, file, file.path.removeprefix(target).split("/")[1:], file_format, is_in_catalog):
            raise ImbalSparkError(
                f'{target} holds "{file.path.removeprefix(f"{target}/")}", which is not verified to be {file_format} '
                "data of this table and would be deleted. Move the file, or choose another path."
            )


def _is_owned(
    file_system: FileSystem, file: FileEntry, names: list[str], file_format: str, is_in_catalog: bool
) -> bool:
    if not names:  # the user named this very file as the output
        is_text = file_format not in _MAGIC_BYTES
        return get_suffix_format(file.name) == file_format if is_text else _has_magic(file_system, file, file_format)
    directories = names[:-1]
    if is_bookkeeping(file.name):
        return not {"_delta_log", ".hoodie"}.intersection(directories)
    is_partition = all("=" in name for name in directories)
    if not is_partition and "_temporary" not in directories:
        return False
    if _SPARK_PART.fullmatch(file.name) and get_suffix_format(file.name) in (file_format, None):
        return True  # even if it is truncated
    has_table_name = is_generated_name(file.name) or ((is_in_catalog or bool(directories)) and not is_hidden(file.name))
    return has_table_name and _has_magic(file_system, file, file_format)


def _has_magic(file_system: FileSystem, file: FileEntry, file_format: str) -> bool:
    """Return whether a file starts as `file_format` does. One that is truncated within the magic bytes does too."""
    if file_format not in _MAGIC_BYTES or get_suffix_format(file.name) not in (file_format, None):
        return False
    head = file_system.read_bytes(file.path, 4)
    is_truncated = get_suffix_format(file.name) == file_format or "." not in file.name
    return any(
        head.startswith(magic) or (is_truncated and magic.startswith(head)) for magic in _MAGIC_BYTES[file_format]
    )
