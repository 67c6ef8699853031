"""The versions of a model that `train` has replaced. PATH has the newest, and PATH/_versions/N a copy of version N."""

from dataclasses import dataclass

from pyspark.sql import SparkSession

from imbal_spark.errors import ImbalSparkError, check_integer
from imbal_spark.ml.model_directory import MODEL_DIRECTORIES
from imbal_spark.runtime.file_system import FileSystem, get_file_system, resolve_path
from imbal_spark.runtime.permissions import PermissionSnapshot, make_private_directory

_VERSIONS_DIRECTORY = "_versions"  # Spark's readers skip it for its underscore
_COMPLETION_MARKER = "_SUCCESS"


@dataclass(frozen=True)
class ModelVersions:
    file_system: FileSystem
    path: str

    @staticmethod
    def from_path(spark: SparkSession, path: str) -> "ModelVersions":
        return ModelVersions(get_file_system(spark, path := resolve_path(spark, path)), path)

    def list_archived_versions(self) -> list[int]:
        entries = self.file_system.list_directory(f"{self.path}/{_VERSIONS_DIRECTORY}")
        complete = (entry for entry in entries if self.file_system.has_path(f"{entry.path}/{_COMPLETION_MARKER}"))
        return sorted(int(entry.name) for entry in complete if entry.name.isdecimal())

    def get_current_version(self) -> int:
        return max(self.list_archived_versions(), default=0) + 1

    def get_version_path(self, version: int) -> str:
        check_integer("model.version", version)
        if version == (current := self.get_current_version()):
            return self.path
        if version not in (archived := self.list_archived_versions()):
            raise ImbalSparkError(
                f"{self.path} has no version {version}. Its versions are {[*archived, current][-20:]}."
            )
        return f"{self.path}/{_VERSIONS_DIRECTORY}/{version}"

    def archive_current_version(self) -> None:
        """Copy the files unchanged, with their permissions. A copy that was interrupted is no version."""
        file_system, destination = self.file_system, f"{self.path}/{_VERSIONS_DIRECTORY}/{self.get_current_version()}"
        entries = [entry for name in MODEL_DIRECTORIES for entry in file_system.list_tree(f"{self.path}/{name}")]
        templates = [*filter(None, [file_system.get_entry(self.path)]), *entries] if file_system.supports_rename else []
        file_system.delete_path(destination)
        if templates:
            make_private_directory(file_system, destination)
        for entry in entries:
            if not (entry.is_directory or entry.name.endswith(".crc")):
                file_system.write_bytes(
                    destination + entry.path.removeprefix(self.path), file_system.read_bytes(entry.path)
                )
        file_system.write_bytes(f"{destination}/{_COMPLETION_MARKER}", b"")
        PermissionSnapshot(file_system, self.path, templates).apply_to_tree(destination)
