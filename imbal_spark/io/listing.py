"""Listing the partitions and the data files under a path. Each visible file is returned, or named in a refusal."""

import datetime as dt
import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.directory_swap import WORK_PREFIX, DirectorySwap
from imbal_spark.io.locations import get_option, get_suffix_format
from imbal_spark.io.lock import LOCK_PREFIX
from imbal_spark.io.ownership import (
    TABLE_METADATA_DIRECTORIES,
    create_table_format_error,
    detect_table_format,
    is_bookkeeping,
    is_hidden,
)
from imbal_spark.io.slices import load_time_zone
from imbal_spark.runtime.file_system import FileEntry, FileSystem
from imbal_spark.runtime.paths import has_glob, list_ancestors, split_path

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NOT_DATA = re.compile(r"(?i)(readme|license)(\.txt)?|.*\.(md|rst|pdf)|thumbs\.db|desktop\.ini|.*_\$folder\$")
_SKIP_ADVICE = "Move it, or exclude it with input.options.pathGlobFilter."


@dataclass(frozen=True)
class Partition:
    """A directory of data files, or a single file. An unpartitioned table is one partition with no values."""

    path: str
    root: str
    values: dict[str, str | None] = field(default_factory=dict)

    @property
    def relative_path(self) -> str:
        return self.path.removeprefix(self.root)


def parse_partition_name(name: str) -> tuple[str, str | None]:
    column, _, value = name.partition("=")
    return unquote(column), None if value == NULL_PARTITION else unquote(value)


def expand_glob(file_system: FileSystem, pattern: str) -> list[str]:
    """Return the existing paths that match a Hadoop glob. A path that exists as it is spelled is no glob."""
    if file_system.has_path(pattern):
        return [pattern]
    if not has_glob(pattern):
        return []
    paths = set()
    for alternative in _expand_braces(pattern):
        parent, name = split_path(alternative)
        for directory in expand_glob(file_system, parent) if has_glob(parent) else [parent]:
            for entry in file_system.list_directory(f"{directory}/"):
                if is_glob_match(entry.name, WORK_PREFIX + name.replace("=", "-")):  # a match may be moved aside
                    _reject_uncommitted_work(file_system, entry)
                # As in Spark a wildcard skips hidden names, but the lister must see one that is named like data.
                is_skipped = is_hidden(entry.name) and (entry.name[0] == "." or not get_suffix_format(name))
                if entry.name == name or (is_glob_match(entry.name, name) and not is_skipped):
                    paths.add(entry.path)
    return sorted(paths)


def is_glob_match(name: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, one.replace("[^", "[!")) for one in _expand_braces(pattern))


def _expand_braces(pattern: str) -> Iterator[str]:
    if group := re.search(r"\{([^{}]*)\}", pattern):
        for choice in group[1].split(","):
            yield from _expand_braces(pattern[: group.start()] + choice + pattern[group.end() :])
    else:
        yield pattern


def reject_uncommitted_swaps(file_system: FileSystem, path: str) -> None:
    """Refuse to read `path` while it, or the table of which it is a partition, is half replaced."""
    for directory in list_ancestors(path):
        DirectorySwap(file_system, directory).reject_uncommitted_swap()
        if "=" not in split_path(directory)[1] and not has_glob(directory) and file_system.is_directory(directory):
            break


def _reject_uncommitted_work(file_system: FileSystem, work_directory: FileEntry) -> None:
    parent, name = split_path(work_directory.path)
    DirectorySwap(file_system, f"{parent}/{name.removeprefix(WORK_PREFIX)}").reject_uncommitted_swap()


def create_hidden_file_error(path: str) -> ImbalSparkError:
    return ImbalSparkError(
        f"Spark skips {path}, because of how its name starts. Rename it if it holds rows. Otherwise: {_SKIP_ADVICE}"
    )


class FileLister:
    """Lists as Spark does, under the same `options`, but refuses where Spark would silently skip a data file.

    `ignored_paths` collects the entries that are not data by their names, such as `_archive` or `README.md`.
    """

    def __init__(self, file_system: FileSystem, options: dict[str, str]) -> None:
        self.file_system, self.options = file_system, options
        self.ignored_paths: set[str] = set()
        self.has_commit_log = False  # Structured Streaming and Databricks list the committed files beside the data
        self._is_recursive = (get_option(options, "recursiveFileLookup") or "").lower() == "true"
        self._entries: dict[str, list[FileEntry]] = {}

    def list_partitions(self, root: str) -> list[Partition]:
        """Return the leaf partitions. Their contents are not listed, so that a slice costs only its own files."""
        level = [Partition(root, root)]
        while not self._is_recursive and (column := self._find_next_column(level)):
            children = []
            for partition in level:
                for entry in self._list_visible(partition.path):
                    name, value = parse_partition_name(entry.name)
                    if entry.is_directory and "=" in entry.name and name.lower() == column.lower():
                        children.append(Partition(entry.path, root, {**partition.values, column: value}))
                    elif files := self._list_recursively(entry):
                        raise ImbalSparkError(
                            f'{root} is partitioned by "{column}", and {files[0].path} is outside those partitions. '
                            f"Its rows would be skipped. {_SKIP_ADVICE}"
                        )
            level = children
        return level

    def list_files(self, partition: Partition) -> list[FileEntry]:
        files = []
        for entry in self._list_visible(partition.path):
            nested_files = self._list_recursively(entry)
            if entry.is_directory and nested_files and not self._is_recursive:
                raise ImbalSparkError(
                    f"{nested_files[0].path} is in a subdirectory of {partition.path} that is not a partition, so its "
                    "rows would be skipped. Move it, or set input.options.recursiveFileLookup=true."
                )
            files += nested_files
        return files

    def find_first_file(self, partitions: list[Partition]) -> FileEntry | None:
        entries = (entry for partition in partitions for entry in self._list_visible(partition.path))
        return next((file for entry in entries for file in self._list_recursively(entry)), None)

    def _find_next_column(self, level: list[Partition]) -> str | None:
        """Return the column that partitions the first partition of `level` that has any data file."""
        for partition in level:
            entries = self._list_visible(partition.path)
            for entry in entries:
                if entry.is_directory and "=" in entry.name and self._has_files(entry):
                    return parse_partition_name(entry.name)[0]
            if any(map(self._has_files, entries)):
                break
        return None

    def _has_files(self, entry: FileEntry) -> bool:
        return not entry.is_directory or any(map(self._has_files, self._list_visible(entry.path)))

    def _list_recursively(self, entry: FileEntry) -> list[FileEntry]:
        if not entry.is_directory:
            return [entry]
        return [file for child in self._list_visible(entry.path) for file in self._list_recursively(child)]

    def _list_visible(self, path: str) -> list[FileEntry]:
        if path not in self._entries:
            entry = self.file_system.get_entry(path)
            entries = [entry] if entry and not entry.is_directory else self.file_system.list_directory(path)
            is_candidate = any(entry.name in TABLE_METADATA_DIRECTORIES for entry in entries)
            if is_candidate and (table_format := detect_table_format(self.file_system, path)):
                raise create_table_format_error(path, table_format, path)
            self._entries[path] = [child for child in entries if self._is_visible(child, is_named=child == entry)]
        return self._entries[path]

    def _is_visible(self, entry: FileEntry, is_named: bool) -> bool:
        name = entry.name
        self.has_commit_log |= name.startswith(("_spark_metadata", "_committed_", "_started_"))
        if name.startswith(WORK_PREFIX):  # a job whose output is one partition of this table
            _reject_uncommitted_work(self.file_system, entry)
        if name.startswith((WORK_PREFIX, LOCK_PREFIX, "._")) or name in ("_reports", "_temporary", "_spark_metadata"):
            return False
        if not entry.is_directory and (
            (is_bookkeeping(name) and is_hidden(name)) or not self._is_selected_by_filters(entry)
        ):
            return False
        if is_named and is_hidden(name):
            raise create_hidden_file_error(entry.path)
        if is_hidden(name) or (not is_named and not entry.is_directory and _NOT_DATA.fullmatch(name)):
            self.ignored_paths.add(entry.path)
            return False
        return True

    def _is_selected_by_filters(self, file: FileEntry) -> bool:
        pattern = get_option(self.options, "pathGlobFilter")
        after, before = self._get_time_option("modifiedAfter"), self._get_time_option("modifiedBefore")
        return (
            (pattern is None or is_glob_match(file.name, pattern))
            and (after is None or file.modified_time > after)
            and (before is None or file.modified_time < before)
        )

    def _get_time_option(self, name: str) -> float | None:
        if (text := get_option(self.options, name)) is None:
            return None
        try:
            time = dt.datetime.fromisoformat(text)
        except ValueError:
            raise ImbalSparkError(f"input.options.{name}={text!r} is not a time such as 2024-01-31T12:00:00.") from None
        time_zone = load_time_zone(get_option(self.options, "timeZone") or "UTC")
        return time.replace(tzinfo=time.tzinfo or time_zone).timestamp()
