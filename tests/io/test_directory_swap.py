"""The journal, the lock and permissions, on a local disk and without Spark."""

import itertools
import json
import os
import signal
import stat
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import expect_error
from storage_fixtures import read_tree

from imbal_spark import TargetBusyError
from imbal_spark.io.directory_swap import DirectorySwap
from imbal_spark.io.listing import FileLister, reject_uncommitted_swaps
from imbal_spark.io.lock import TargetLock
from imbal_spark.runtime.file_system import LocalFileSystem
from imbal_spark.runtime.permissions import PermissionSnapshot

FILE_SYSTEM = LocalFileSystem()
NOBODY = 65534


class Killed(BaseException):
    pass


class FailingFileSystem(LocalFileSystem):
    """From operation number `failure_step` on, nothing happens, as after SIGKILL."""

    def __init__(self, failure_step):
        super().__init__()
        steps = itertools.count()

        def inject_failure(method):
            def call_method(*args):
                if next(steps) >= failure_step:
                    raise Killed
                return method(*args)

            return call_method

        for name in ("write_bytes", "make_directory", "_move_path", "delete_path"):
            setattr(self, name, inject_failure(getattr(self, name)))


def write_tree(directory, files):
    for path, content in files.items():
        FILE_SYSTEM.write_bytes(f"{directory}/{path}", content)


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@contextmanager
def create_unprivileged_directory():
    """Yield a directory, as a user to whom permissions apply."""
    user_id = os.geteuid()
    os.seteuid(user_id or NOBODY)
    try:
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory)
    finally:
        os.seteuid(user_id)


@pytest.mark.parametrize(
    ("old", "staged", "relative_paths", "new"),
    [
        ({"a": b"1"}, {"b": b"2"}, [""], {"b": b"2"}),
        (
            {"d=1/a": b"1", "d=2/a": b"1", "d=3/a": b"1"},
            {"d=3/b": b"2", "d=4/b": b"2", "_imbal_schema": b"2"},
            ["/d=2", "/d=3", "/d=4", "/_imbal_schema"],
            {"d=1/a": b"1", "d=3/b": b"2", "d=4/b": b"2", "_imbal_schema": b"2"},
        ),
        ({"d=1/r=1/a": b"1"}, {"d=2/r=1/b": b"2"}, ["/d=2/r=1"], {"d=1/r=1/a": b"1", "d=2/r=1/b": b"2"}),
    ],
    ids=["whole", "partitions", "nested"],
)
def test_a_crash_at_any_step_of_a_swap_and_of_its_rollback_leaves_old_or_new(
    tmp_path, old, staged, relative_paths, new
):
    outcomes = []
    for swap_step, rollback_step in itertools.product(range(24), range(12)):
        target = str(tmp_path / f"{swap_step}-{rollback_step}/out")
        write_tree(target, old)
        write_tree(DirectorySwap(FILE_SYSTEM, target).staging_directory, staged)
        for step, action in ((swap_step, "swap"), (rollback_step, "rollback")):
            swap = DirectorySwap(FailingFileSystem(step), target)
            try:
                swap.swap_paths(relative_paths, lambda _: None) if action == "swap" else swap.rollback_and_clean()
            except Killed:
                continue
        DirectorySwap(FILE_SYSTEM, target).rollback_and_clean()
        outcomes.append(read_tree(target))
        assert outcomes[-1] in (old, new)
        assert os.listdir(Path(target).parent) == ["out"]
    assert (outcomes[0], outcomes[-1]) == (old, new)


def test_a_source_is_refused_after_a_kill_during_a_swap_until_a_writer_rolls_it_back(tmp_path):
    write_tree(target := str(tmp_path / "out"), old := {"day=2024-01-01/a": b"1", "day=2024-01-02/a": b"1"})
    process = subprocess.run([sys.executable, Path(__file__).with_name("kill_during_swap.py"), target])
    assert (process.returncode, list(read_tree(target))) == (-signal.SIGKILL, ["day=2024-01-01/a"])
    for source in (target, f"{target}/day=2024-01-01"):
        with expect_error("was killed while it replaced"):
            reject_uncommitted_swaps(FILE_SYSTEM, source)
    with TargetLock(FILE_SYSTEM, target):
        with pytest.raises(TargetBusyError):
            reject_uncommitted_swaps(FILE_SYSTEM, target)
        DirectorySwap(FILE_SYSTEM, target).rollback_and_clean()
    assert (read_tree(target), os.listdir(tmp_path)) == (old, ["out"])


def test_a_journal_of_one_partition_blocks_readers_of_its_table(tmp_path):
    write_tree(tmp_path, {"day=1/a": b"1", "_imbal_work_day-2/journal": b"{}"})
    with expect_error("was killed while it replaced"):
        FileLister(FILE_SYSTEM, {}).list_partitions(str(tmp_path))


def test_a_version_1_journal_is_rolled_back_after_a_rename_fell_back_to_a_copy(tmp_path):
    """Hadoop's local client copies a read-only directory, and then fails to delete all or part of the original."""
    journal = json.dumps({"version": 1, "units": [["", True]]}).encode()
    write_tree(tmp_path / "_imbal_work_out", {"journal": journal, "old/0/a": b"1", "old/0/b": b"1", "new/c": b"2"})
    write_tree(tmp_path / "out", {"b": b"1"})
    DirectorySwap(FILE_SYSTEM, str(tmp_path / "out")).rollback_and_clean()
    assert read_tree(tmp_path) == {"out/a": b"1", "out/b": b"1"}


def test_the_run_after_a_read_only_target_is_made_writable_succeeds():
    with create_unprivileged_directory() as directory:
        write_tree(target := directory / "out", {"a": b"1"})
        swap = DirectorySwap(FILE_SYSTEM, str(target))
        target.chmod(0o555)
        swap.create_staging_directory()
        with pytest.raises(PermissionError):
            swap.swap_paths([""], lambda _: None)
        target.chmod(0o755)
        swap.rollback_and_clean()
        write_tree(swap.staging_directory, {"b": b"2"})
        swap.swap_paths([""], lambda _: None)
        swap.rollback_and_clean()
        assert read_tree(directory) == {"out/b": b"2"}


def test_of_runs_that_start_at_once_exactly_one_acquires_the_lock(tmp_path):
    contender_count = 3
    written, finished = threading.Barrier(contender_count), threading.Barrier(contender_count)

    class SimultaneousFileSystem(LocalFileSystem):
        def write_bytes(self, path, content):
            super().write_bytes(path, content)
            written.wait(timeout=30)

    def try_lock(_):
        try:
            with TargetLock(SimultaneousFileSystem(), str(tmp_path / "out")):
                finished.wait(timeout=30)
                return True
        except TargetBusyError:
            finished.wait(timeout=30)
            return False

    for _ in range(10):
        with ThreadPoolExecutor(contender_count) as pool:
            assert sum(pool.map(try_lock, range(contender_count))) == 1
    assert os.listdir(tmp_path) == []


def swap_with_permissions(target, staged, relative_paths):
    swap = DirectorySwap(FILE_SYSTEM, str(target))
    swap.create_staging_directory()
    write_tree(swap.staging_directory, staged)
    assert get_mode(swap.staging_directory) & 0o777 == 0o700
    assert not get_mode(swap.work_directory) & ~get_mode(target) & 0o66
    PermissionSnapshot(FILE_SYSTEM, str(target), FILE_SYSTEM.list_tree(str(target))).apply_to_tree(
        swap.staging_directory
    )
    swap.swap_paths(relative_paths, lambda _: None)
    swap.rollback_and_clean()


def test_replaced_and_new_partitions_keep_mode_and_group(tmp_path):
    write_tree(target := tmp_path / "out", {"d=1/r=1/a": b"1", "d=2/r=1/a": b"1"})
    group_id = NOBODY if os.geteuid() == 0 else os.getgroups()[-1]
    modes = {"": 0o2750, "d=1": 0o750, "d=1/r=1": 0o755, "d=1/r=1/a": 0o640}
    modes |= {"d=2": 0o710, "d=2/r=1": 0o700, "d=2/r=1/a": 0o600}
    for path, mode in modes.items():
        os.chown(target / path, -1, group_id)
        (target / path).chmod(mode)
    swap_with_permissions(target, {"d=1/r=1/b": b"2", "d=3/r=1/b": b"2"}, ["/d=1/r=1", "/d=3/r=1"])
    expected = {"": 0o2750, "d=1/r=1": 0o755, "d=1/r=1/b": 0o640, "d=3": 0o710, "d=3/r=1": 0o700, "d=3/r=1/b": 0o600}
    assert {path: get_mode(target / path) for path in expected} == expected
    assert {path.stat().st_gid for path in target.rglob("*")} == {group_id}


def test_a_private_file_is_replaced_by_a_private_directory(tmp_path):
    (target := tmp_path / "out.parquet").write_bytes(b"1")
    target.chmod(0o600)
    swap_with_permissions(target, {"part": b"2"}, [""])
    assert (get_mode(target), get_mode(target / "part")) == (0o700, 0o600)


def test_an_acl_survives_an_overwrite(tmp_path):
    write_tree(target := tmp_path / "out", {"a": b"1"})
    unset = 2**32 - 1
    entries = [
        (1, 7, unset),
        (2, 5, NOBODY),
        (4, 0, unset),
        (16, 5, unset),
        (32, 0, unset),
    ]  # owner, a user, group, ...
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        for path in (target, target / "a"):
            os.setxattr(path, "system.posix_acl_access", acl)
        (empty_target := tmp_path / "empty").mkdir()
        os.setxattr(empty_target, "system.posix_acl_default", acl)
    except (OSError, AttributeError):
        pytest.skip("this file system has no POSIX ACLs")
    swap_with_permissions(target, {"b": b"2"}, [""])
    assert [os.getxattr(path, "system.posix_acl_access") for path in (target, target / "b")] == [acl, acl]
    swap_with_permissions(empty_target, {"b": b"2"}, [""])
    (empty_target / "plain").touch()
    assert FILE_SYSTEM.get_permissions(f"{empty_target}/b") == FILE_SYSTEM.get_permissions(f"{empty_target}/plain")


def test_data_that_is_moved_out_of_a_private_parent_stays_private(tmp_path):
    write_tree(target := tmp_path / "out", {"region=EU/day=1/a": b"1"})
    (target / "region=EU").chmod(0o700)
    (swap := DirectorySwap(FILE_SYSTEM, str(target))).create_staging_directory()
    swap.swap_paths(["/region=EU/day=1"], lambda _: None)
    assert get_mode(f"{swap.work_directory}/old") == 0o700
