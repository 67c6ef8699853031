"""Operations on path strings. None of them contacts a file system, except to follow local symbolic links."""

import os
import posixpath
import re
from pathlib import PurePosixPath

_URI = re.compile(r"(?:(?P<scheme>[A-Za-z][\w+.-]*):(?=/)(?://(?P<authority>[^/]*))?)?(?P<path>.*)", re.DOTALL)
# Schemes that are different clients of one storage service.
_SCHEME_ALIASES = {
    **dict.fromkeys(("s3a", "s3n"), "s3"),
    **dict.fromkeys(("abfss", "wasb", "wasbs"), "abfs"),
    **dict.fromkeys(("webhdfs", "swebhdfs"), "hdfs"),
}


def parse_uri(path: str) -> tuple[str, str, str]:
    """Return the lower-case scheme, the authority and the path. As in Hadoop, `?` and `#` are ordinary characters."""
    parts = _URI.fullmatch(path)
    assert parts
    return (parts["scheme"] or "").lower(), parts["authority"] or "", parts["path"]


def to_local_path(path: str) -> str:
    """Return the operating system's name for a `file:` path, a Databricks `dbfs:` path or a path with no scheme."""
    scheme, _, local_path = parse_uri(path)
    return f"/dbfs{local_path}" if scheme == "dbfs" and not local_path.startswith("/Volumes/") else local_path


def normalize_location(path: str) -> str:
    """Return a key that is equal for all spellings of one resolved path. It is for comparison, not for access."""
    scheme, authority, remainder = parse_uri(path)
    if scheme in ("", "file", "dbfs"):
        return "file:" + os.path.realpath(to_local_path(path))
    host = re.sub(r"^[^@]*:[^@]*@|:\d+$", "", authority.lower()).replace(".blob.core.", ".dfs.core.")
    return f"{_SCHEME_ALIASES.get(scheme, scheme)}:/{host}{posixpath.normpath('/' + remainder.lstrip('/'))}".rstrip("/")


def find_relative_path(directory: str, path: str) -> tuple[str, ...] | None:
    """Return the names that lead from `directory` to `path`, or None if `path` is not at or below `directory`."""
    outer, inner = (PurePosixPath(normalize_location(location)) for location in (directory, path))
    return inner.relative_to(outer).parts if inner.is_relative_to(outer) else None


def split_path(path: str) -> tuple[str, str]:
    """Return the parent directory and the name."""
    parent, _, name = path.rstrip("/").rpartition("/")
    return parent, name


def list_ancestors(path: str) -> list[str]:
    """Return `path` and the directories above it, nearest first, without the root of the file system."""
    remainder = parse_uri(path)[2]
    prefix, names = path.removesuffix(remainder), remainder.strip("/").split("/")
    return [f"{prefix}/{'/'.join(names[:depth])}" for depth in range(len(names), 0, -1) if names[0]]


def escape_glob(path: str) -> str:
    """Escape the characters that Spark's readers interpret as a pattern."""
    return re.sub(r"([\[\]{}*?\\])", r"\\\1", path)


def has_glob(path: str) -> bool:
    return bool(set(path) & set("*?[{"))
