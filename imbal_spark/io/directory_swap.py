"""Replacing directories by renames, under a journal, so that a crash at any point can be rolled back.

The work directory is beside the target. In it, `new` holds the staged data and `old` the data that was moved aside.
While `journal` exists the swap is not committed, and nothing is deleted.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.lock import TargetLock
from imbal_spark.runtime.file_system import FileEntry, FileSystem
from imbal_spark.runtime.paths import split_path
from imbal_spark.runtime.permissions import PermissionSnapshot, make_private_directory

JOURNAL_VERSION = 1
WORK_PREFIX = "_imbal_work_"


@dataclass(frozen=True)
class DirectorySwap:
    """A relative path names one entry to replace, such as "/day=2024-01-31". The empty one is the whole target."""

    file_system: FileSystem
    target: str
    register_partitions: Callable[[list[str]], None] = lambda _: None  # tells a catalog which relative paths changed

    @property
    def work_directory(self) -> str:
        parent, name = split_path(self.target)
        return f"{parent}/{WORK_PREFIX}{name.replace('=', '-')}"

    @property
    def staging_directory(self) -> str:
        return f"{self.work_directory}/new"

    @property
    def journal_path(self) -> str:
        return f"{self.work_directory}/journal"

    def create_staging_directory(self) -> None:
        """If the target exists, nobody can read staged or replaced data who could not read it in the target."""
        file_system, work_directory = self.file_system, self.work_directory
        if not (target := file_system.get_entry(self.target)):
            return
        snapshot = PermissionSnapshot(file_system, self.target, [target])
        permissions = snapshot.find_template(replace(target, is_directory=True), self.target)
        make_private_directory(file_system, work_directory)
        make_private_directory(file_system, self.staging_directory, permissions)
        if permissions:  # anyone who can write the target can roll back a crashed run
            file_system.set_permissions(work_directory, replace(permissions, mode=permissions.mode | 0o700))

    def swap_paths(self, relative_paths: list[str], verify: Callable[[list[FileEntry]], None]) -> None:
        """Replace each path by its staged counterpart, or remove it if there is none, and commit.

        `verify` is called last, with the files that were moved aside under their former paths. If it raises, the swap
        is not committed. The caller calls `rollback_and_clean` afterwards in either case.
        """
        file_system, replaced_files = self.file_system, []
        plan = [(path, file_system.has_path(self.staging_directory + path)) for path in relative_paths]
        draft_path = f"{self.work_directory}/draft"
        file_system.write_bytes(draft_path, json.dumps({"version": JOURNAL_VERSION, "units": plan}).encode())
        file_system.rename_path(draft_path, self.journal_path)
        if any(path.count("/") > 1 for path in relative_paths):  # these leave the parents that restricted access
            make_private_directory(file_system, f"{self.work_directory}/old")
        for index, (path, is_staged) in enumerate(plan):
            if file_system.has_path(self.target + path):
                file_system.rename_path(self.target + path, self._get_backup_path(index))
            if is_staged:
                self._move_entry(self.staging_directory, self.target, path)
        for index, path in enumerate(relative_paths):
            replaced_files += self.list_files(self._get_backup_path(index), path)
        self.register_partitions(relative_paths)
        verify(replaced_files)
        file_system.delete_path(self.journal_path)

    def list_files(self, path: str, relative_path: str) -> list[FileEntry]:
        """Return the files under `path`, named as they would be if `path` were at `relative_path` in the target."""
        files = (entry for entry in self.file_system.list_tree(path) if not entry.is_directory)
        return [replace(file, path=self.target + relative_path + file.path.removeprefix(path)) for file in files]

    def rollback_and_clean(self) -> None:
        """Roll back an uncommitted swap, and delete the work directory. This can be interrupted and repeated."""
        file_system = self.file_system
        if file_system.has_path(self.journal_path):
            journal = json.loads(file_system.read_bytes(self.journal_path))
            if journal["version"] > JOURNAL_VERSION:
                raise ImbalSparkError(f"A newer release wrote {self.journal_path}. Run that release to roll it back.")
            for index, (path, is_staged) in enumerate(journal["units"]):
                published_path, staged_path = self.target + path, self.staging_directory + path
                if is_staged and not file_system.has_path(staged_path) and file_system.has_path(published_path):
                    file_system.rename_path(published_path, staged_path)
                self._restore_missing_entries(self._get_backup_path(index), published_path)
            self.register_partitions([path for path, _ in journal["units"]])
            file_system.delete_path(self.journal_path)
        file_system.delete_path(self.work_directory)

    def reject_uncommitted_swap(self) -> None:
        """For readers, which would miss the partitions that are moved aside."""
        if self.file_system.has_path(self.journal_path):
            TargetLock(self.file_system, self.target).raise_if_held()
            raise ImbalSparkError(
                f"A job was killed while it replaced {self.target}, so rows may be missing ({self.journal_path} "
                "exists). Rerun the job that writes it, which restores them first."
            )

    def _get_backup_path(self, index: int) -> str:
        return f"{self.work_directory}/old/{index}"

    def _move_entry(self, source_root: str, destination_root: str, path: str) -> None:
        """Move one relative path. A parent that has to be created gets the permissions of its source."""
        file_system, names = self.file_system, path.split("/")
        for parent in ("/".join(names[:depth]) for depth in range(1, len(names))):
            if not file_system.has_path(destination_root + parent):
                file_system.make_directory(destination_root + parent)
                file_system.set_permissions(
                    destination_root + parent, file_system.get_permissions(source_root + parent)
                )
        file_system.rename_path(source_root + path, destination_root + path)

    def _restore_missing_entries(self, backup_path: str, path: str) -> None:
        """Both paths exist if a file system fell back to copy-and-delete for a rename, and was interrupted."""
        if self.file_system.has_path(path):
            for entry in self.file_system.list_directory(backup_path):
                self._restore_missing_entries(entry.path, f"{path}/{entry.name}")
        elif self.file_system.has_path(backup_path):
            self.file_system.rename_path(backup_path, path)
