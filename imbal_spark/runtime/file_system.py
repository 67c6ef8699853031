"""File operations on the paths that Spark reads and writes.

Local paths use the operating system. Other paths use Hadoop's client, with the session's credentials, in a classic
session, and Arrow's client on Spark Connect, which has no JVM.
"""

import errno
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow.fs
from pyspark.sql import SparkSession

from imbal_spark.errors import ImbalSparkError
from imbal_spark.runtime.paths import parse_uri, split_path, to_local_path
from imbal_spark.runtime.session_capabilities import get_spark_context

_OBJECT_STORE_MOUNTS = ("/dbfs/", "/Volumes/")
_working_directories: WeakKeyDictionary[SparkSession, str] = WeakKeyDictionary()
INHERITED_ACL_KEYS = {"system.posix_acl_default", "system.nfs4_acl", "hdfs"}
_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl")


@dataclass(frozen=True, order=True)
class FileEntry:
    path: str
    is_directory: bool
    size: int
    modified_time: float  # seconds since the epoch

    @property
    def name(self) -> str:
        return split_path(self.path)[1]


@dataclass(frozen=True)
class Permissions:
    mode: int
    owner: Any
    group: Any
    acl: dict[str, Any] = field(default_factory=dict)


class FileSystem(ABC):
    """Every method takes paths that `resolve_path` returned, or paths below them."""

    supports_rename = False  # whether a directory is renamed atomically; only then are permissions used

    @abstractmethod
    def get_entry(self, path: str) -> FileEntry | None: ...

    @abstractmethod
    def _list_children(self, path: str) -> Iterator[FileEntry]: ...

    @abstractmethod
    def read_bytes(self, path: str, limit: int = 2**30) -> bytes: ...

    @abstractmethod
    def write_bytes(self, path: str, content: bytes) -> None:
        """Create or replace a file, and create its parent directories."""

    @abstractmethod
    def make_directory(self, path: str) -> None: ...

    @abstractmethod
    def _move_path(self, source: str, destination: str) -> None: ...

    @abstractmethod
    def delete_path(self, path: str) -> None:
        """Delete a file or a directory tree, if it exists."""

    def get_permissions(self, path: str) -> Permissions:
        raise NotImplementedError

    def set_permissions(self, path: str, permissions: Permissions) -> None:
        raise NotImplementedError

    def is_writable(self, path: str) -> bool:
        return True

    def has_path(self, path: str) -> bool:
        return self.get_entry(path) is not None

    def is_directory(self, path: str) -> bool:
        return (entry := self.get_entry(path)) is not None and entry.is_directory

    def list_directory(self, path: str) -> list[FileEntry]:
        """Return the entries in name order, or none if `path` is not a directory."""
        return sorted(self._list_children(path)) if self.is_directory(path) else []

    def list_tree(self, path: str) -> list[FileEntry]:
        """Return the entry at `path` and all entries below it, each directory before its contents."""
        entries = [entry] if (entry := self.get_entry(path)) else []
        for parent in entries:
            entries += sorted(self._list_children(parent.path)) if parent.is_directory else []
        return entries

    def rename_path(self, source: str, destination: str) -> None:
        """Rename to a `destination` that does not exist, and create its parent directories."""
        if self.has_path(destination):
            raise FileExistsError(f"Cannot rename {source} to {destination}, which exists.")
        self.make_directory(split_path(destination)[0])
        self._move_path(source, destination)


def resolve_path(spark: SparkSession, path: str) -> str:
    """Return the absolute form of a user's path, with local symbolic links followed."""
    scheme, authority, remainder = parse_uri(path := os.fspath(path))
    if scheme != "file" and not authority and get_spark_context(spark):
        if spark not in _working_directories:
            _working_directories[spark] = HadoopFileSystem(spark, ".").get_qualified_path(".")
        default_scheme, _, working_directory = parse_uri(_working_directories[spark])
        if not scheme and default_scheme == "file":  # without the JVM, so that a report can be written after it exits
            scheme, remainder = "file", os.path.join(working_directory, remainder)
        else:
            scheme, _, remainder = parse_uri(path := HadoopFileSystem(spark, path).get_qualified_path(path))
    if scheme in ("", "file"):
        return f"{scheme}:".lstrip(":") + os.path.realpath(remainder)
    return path.rstrip("/")


def get_file_system(spark: SparkSession, resolved_path: str) -> FileSystem:
    scheme = parse_uri(resolved_path)[0]
    if scheme in ("", "file") or (scheme == "dbfs" and not get_spark_context(spark)):
        return LocalFileSystem(resolved_path)
    return HadoopFileSystem(spark, resolved_path) if get_spark_context(spark) else ArrowFileSystem(resolved_path)


@contextmanager
def _handle_group_error(path: str, permissions: Permissions) -> Iterator[None]:
    """Only a member can set a file's group. Ignore the error if the group has the same access as other users."""
    try:
        yield
    except Exception as error:
        if permissions.acl or permissions.mode >> 3 & 7 != permissions.mode & 7:
            raise ImbalSparkError(
                f"Cannot give {path} the target's group {permissions.group}. Run the job as a member of that group."
            ) from error


class LocalFileSystem(FileSystem):
    def __init__(self, path: str = "/") -> None:
        self.supports_rename = not to_local_path(path).startswith(_OBJECT_STORE_MOUNTS)

    def get_entry(self, path: str) -> FileEntry | None:
        for follow_symlinks in (True, False):  # a dangling link is listed as a file
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(to_local_path(path), follow_symlinks=follow_symlinks)
                return FileEntry(path, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)
        return None

    def _list_children(self, path: str) -> Iterator[FileEntry]:
        for name in os.listdir(to_local_path(path)):
            child_path = f"{path.rstrip('/')}/{name}"
            # An entry that was renamed since the listing still counts: it may be another run's lock.
            yield self.get_entry(child_path) or FileEntry(child_path, False, 0, 0)

    def read_bytes(self, path: str, limit: int = 2**30) -> bytes:
        with open(to_local_path(path), "rb") as stream:
            return stream.read(limit)

    def write_bytes(self, path: str, content: bytes) -> None:
        self.make_directory(split_path(path)[0])
        Path(to_local_path(path)).write_bytes(content)

    def make_directory(self, path: str) -> None:
        os.makedirs(to_local_path(f"{path}/"), exist_ok=True)

    def _move_path(self, source: str, destination: str) -> None:
        os.rename(to_local_path(source), to_local_path(destination))

    def delete_path(self, path: str) -> None:
        local_path = Path(to_local_path(path))
        if local_path.is_dir() and not local_path.is_symlink():
            shutil.rmtree(local_path)
        else:
            local_path.unlink(missing_ok=True)

    def get_permissions(self, path: str) -> Permissions:
        status = os.stat(local_path := to_local_path(path))
        acl = {name: os.getxattr(local_path, name) for name in self._list_acl_attributes(local_path)}
        return Permissions(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def set_permissions(self, path: str, permissions: Permissions) -> None:
        status = os.stat(local_path := to_local_path(path))
        if status.st_gid != permissions.group:
            with _handle_group_error(path, permissions):
                os.chown(local_path, -1, permissions.group)
        for name in self._list_acl_attributes(local_path):
            if name not in permissions.acl and "posix" in name:  # inherited from the parent's default ACL
                os.removexattr(local_path, name)
        for name, value in permissions.acl.items():
            os.setxattr(local_path, name, value)
        os.chmod(local_path, permissions.mode)
        if status.st_uid != permissions.owner:
            with suppress(PermissionError):  # only a superuser can change a file's owner
                os.chown(local_path, permissions.owner, -1)

    def is_writable(self, path: str) -> bool:
        return os.access(to_local_path(path), os.W_OK | os.X_OK)

    def _list_acl_attributes(self, local_path: str) -> list[str]:
        try:
            names = os.listxattr(local_path) if hasattr(os, "listxattr") else []
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return []
        return [name for name in _ACL_ATTRIBUTES if name in names]


class HadoopFileSystem(FileSystem):
    def __init__(self, spark: SparkSession, path: str) -> None:
        # PySpark has no public handle on Hadoop's client, which alone knows the session's schemes and credentials.
        self._java = get_spark_context(spark)._jvm
        hadoop_conf = spark._jsparkSession.sessionState().newHadoopConf()
        self._hadoop = self._java.org.apache.hadoop.fs
        self._to_path = self._hadoop.Path
        self._client = self._to_path(path).getFileSystem(hadoop_conf)
        self.supports_rename = parse_uri(path)[0] in ("hdfs", "viewfs")

    def get_qualified_path(self, path: str) -> str:
        return self._client.makeQualified(self._to_path(path)).toString()

    def get_entry(self, path: str) -> FileEntry | None:
        if not self._client.exists(hadoop_path := self._to_path(path)):
            return None
        return self._to_entry(path, self._client.getFileStatus(hadoop_path))

    def _list_children(self, path: str) -> Iterator[FileEntry]:
        for status in self._client.listStatus(self._to_path(path)):
            yield self._to_entry(f"{path.rstrip('/')}/{status.getPath().getName()}", status)

    def _to_entry(self, path: str, status: Any) -> FileEntry:
        return FileEntry(path, status.isDirectory(), status.getLen(), status.getModificationTime() / 1000)

    def read_bytes(self, path: str, limit: int = 2**30) -> bytes:
        with closing(self._client.open(self._to_path(path))) as stream:
            return bytes(stream.readNBytes(limit))

    def write_bytes(self, path: str, content: bytes) -> None:
        with closing(self._client.create(self._to_path(path), True)) as stream:
            stream.write(bytearray(content))

    def make_directory(self, path: str) -> None:
        self._client.mkdirs(self._to_path(f"{path}/"))

    def _move_path(self, source: str, destination: str) -> None:
        if not self._client.rename(self._to_path(source), self._to_path(destination)):
            raise OSError(f"Cannot rename {source} to {destination}.")

    def delete_path(self, path: str) -> None:
        self._client.delete(self._to_path(path), True)

    def get_permissions(self, path: str) -> Permissions:
        status = self._client.getFileStatus(hadoop_path := self._to_path(path))
        acl = {}
        if status.hasAcl():
            entries = self._client.getAclStatus(hadoop_path).getEntries()
            acl["hdfs"] = self._hadoop.permission.AclUtil.getAclFromPermAndEntries(status.getPermission(), entries)
        return Permissions(status.getPermission().toShort(), status.getOwner(), status.getGroup(), acl)

    def set_permissions(self, path: str, permissions: Permissions) -> None:
        status = self._client.getFileStatus(hadoop_path := self._to_path(path))
        if status.getGroup() != permissions.group:
            with _handle_group_error(path, permissions):
                self._client.setOwner(hadoop_path, None, permissions.group)
        if status.hasAcl():
            self._client.removeAcl(hadoop_path)
        if permissions.acl:
            self._client.setAcl(hadoop_path, permissions.acl["hdfs"])
        self._client.setPermission(
            hadoop_path, self._hadoop.permission.FsPermission(f"{permissions.mode & 0o1777:03o}")
        )
        if status.getOwner() != permissions.owner:
            with suppress(Exception):  # only a superuser can change a file's owner
                self._client.setOwner(hadoop_path, permissions.owner, None)

    def is_writable(self, path: str) -> bool:
        try:
            if self.supports_rename:  # an object store's client reports placeholder permissions
                self._client.access(self._to_path(path), self._hadoop.permission.FsAction.WRITE_EXECUTE)
        except Exception as error:
            if "AccessControlException" in str(error):
                return False
            raise
        return True


class ArrowFileSystem(FileSystem):
    def __init__(self, path: str) -> None:
        scheme, authority, _ = parse_uri(path)
        try:
            self._client, root = pyarrow.fs.FileSystem.from_uri(f"{re.sub('^s3[an]$', 's3', scheme)}://{authority}/")
        except (pyarrow.ArrowException, OSError) as error:
            raise ImbalSparkError(
                f"This Spark Connect client cannot reach {path} ({error}). Use a catalog table, or a path that "
                "both the client and the cluster can access, such as a volume."
            ) from error
        self._root = root.rstrip("/")

    def _to_path(self, path: str) -> str:
        return self._root + parse_uri(path)[2].rstrip("/")

    def _to_entry(self, path: str, info: Any) -> FileEntry:
        return FileEntry(path, not info.is_file, info.size or 0, (info.mtime_ns or 0) / 1e9)

    def get_entry(self, path: str) -> FileEntry | None:
        info = self._client.get_file_info(self._to_path(path))
        return None if info.type == pyarrow.fs.FileType.NotFound else self._to_entry(path, info)

    def _list_children(self, path: str) -> Iterator[FileEntry]:
        for info in self._client.get_file_info(pyarrow.fs.FileSelector(self._to_path(path))):
            yield self._to_entry(f"{path.rstrip('/')}/{info.base_name}", info)

    def read_bytes(self, path: str, limit: int = 2**30) -> bytes:
        with self._client.open_input_file(self._to_path(path)) as stream:
            return stream.read(min(limit, stream.size()))

    def write_bytes(self, path: str, content: bytes) -> None:
        self.make_directory(split_path(path)[0])
        with self._client.open_output_stream(self._to_path(path), compression=None) as stream:
            stream.write(content)

    def make_directory(self, path: str) -> None:
        self._client.create_dir(self._to_path(path))

    def _move_path(self, source: str, destination: str) -> None:
        self._client.move(self._to_path(source), self._to_path(destination))

    def delete_path(self, path: str) -> None:
        if entry := self.get_entry(path):
            (self._client.delete_dir if entry.is_directory else self._client.delete_file)(self._to_path(path))
