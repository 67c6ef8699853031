"""Giving new files the permissions of the files that they replace, so that an overwrite never widens access."""

import stat
from dataclasses import replace

from imbal_spark.runtime.file_system import INHERITED_ACL_KEYS, FileEntry, FileSystem, Permissions
from imbal_spark.runtime.paths import split_path


def make_private_directory(file_system: FileSystem, path: str, template: Permissions | None = None) -> None:
    """Create a directory that only its owner can enter. New files in it inherit as under `template`."""
    file_system.make_directory(path)
    permissions = template or file_system.get_permissions(path)
    # Where there is an ACL, the group bits are its mask, so no entry of it applies.
    file_system.set_permissions(path, replace(permissions, mode=permissions.mode & stat.S_ISGID | 0o700))


class PermissionSnapshot:
    """The permissions under `root` that apply to the entries of a new tree with the same layout.

    An entry takes the permissions of the old entry at the same relative path. If there is none, it takes those of
    the least accessible old entry of its type in the same directory, or else at the same depth, or else anywhere.
    """

    def __init__(self, file_system: FileSystem, root: str, old_entries: list[FileEntry]) -> None:
        self._file_system = file_system
        self._templates: dict[tuple[bool, str, object], Permissions] = {}
        pairs = [(entry, file_system.get_permissions(entry.path)) for entry in old_entries]
        # A data file is a better template than a marker such as _SUCCESS; then the fewest access bits are preferred.
        pairs.sort(key=lambda pair: (pair[0].name.startswith(("_", ".")), (pair[1].mode & 0o77).bit_count()))
        for entry, permissions in pairs:
            for key in _list_template_keys(entry, root):
                self._templates.setdefault(key, permissions)

    def find_template(self, entry: FileEntry, root: str) -> Permissions | None:
        """Return the permissions for `entry`, which is at or below `root`, or None to leave its own."""
        for key in _list_template_keys(entry, root):
            if key in self._templates:
                return self._templates[key]
        if not (other_type := self._templates.get((not entry.is_directory, "any", None))):
            return None
        if other_type.acl.keys() & INHERITED_ACL_KEYS:
            return None  # a new file has inherited the directory's default ACL
        mode = other_type.mode & 0o666
        if other_type.acl:  # the group bits are then the ACL's mask, which the group itself may not have
            mode &= 0o606
        return replace(other_type, mode=mode | 0o700 | (mode & 0o44) >> 2 if entry.is_directory else mode, acl={})

    def apply_to_tree(self, root: str) -> None:
        """Set the permissions of everything under `root`. It comes last, so its contents stay private until then."""
        for entry in reversed(self._file_system.list_tree(root) if self._templates else []):
            if template := self.find_template(entry, root):
                self._file_system.set_permissions(entry.path, template)


def _list_template_keys(entry: FileEntry, root: str) -> list[tuple[bool, str, object]]:
    relative_path = entry.path.removeprefix(root)
    scopes: dict[str, object] = {"path": relative_path, "parent": (split_path(relative_path)[0], bool(relative_path))}
    scopes |= {"depth": relative_path.count("/"), "any": None}
    return [(entry.is_directory, scope, value) for scope, value in scopes.items()]
