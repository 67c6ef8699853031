"""Mutual exclusion for a target that has no transactions.

Each contender creates a file beside the target and then lists the others' files. It proceeds only after a listing
that shows no other, so two never proceed together. If contenders see each other, all but the earliest withdraw.
The file's name holds its owner and a timestamp, which is renewed while the run is alive.
"""

import hashlib
import os
import socket
import threading
import time
import uuid
from contextlib import suppress

from imbal_spark.errors import TargetBusyError
from imbal_spark.runtime.file_system import FileSystem
from imbal_spark.runtime.paths import split_path

LOCK_PREFIX = "_imbal_lock_"
EXPIRY_SECONDS = 600
_WITHDRAWAL_TIMEOUT_SECONDS, _POLL_SECONDS = 5, 0.02
_HOST = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]


class TargetLock:
    def __init__(self, file_system: FileSystem, target: str) -> None:
        self._file_system, self._target = file_system, target
        self._directory, name = split_path(target)
        self._prefix = f"{LOCK_PREFIX}{hashlib.sha256(name.encode()).hexdigest()[:12]}_"
        self._owner = f"{self._prefix}{_HOST}_{os.getpid()}_{uuid.uuid4().hex}"
        self._released, self._renewal_mutex = threading.Event(), threading.Lock()

    def __enter__(self) -> "TargetLock":
        self._path = self._build_path()
        self._file_system.write_bytes(self._path, b"")
        try:
            self._wait_for_withdrawals()
        except BaseException:
            self._file_system.delete_path(self._path)
            raise
        threading.Thread(target=self._renew_periodically, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._renewal_mutex:
            self._released.set()
            self._file_system.delete_path(self._path)

    def raise_if_held(self) -> None:
        """Raise `TargetBusyError` if another run holds the lock. This changes nothing."""
        for path in filter(_is_alive, self._list_other_locks()):
            raise self._create_busy_error(path)

    def renew_lease(self) -> None:
        """Raise `TargetBusyError` if the lock expired and another run acquired it."""
        with self._renewal_mutex:
            if not self._file_system.has_path(self._path):
                raise TargetBusyError(f"This run stalled, and another has taken over {self._target}. Run it again.")
            if (renewed_path := self._build_path()) != self._path:
                self._file_system.rename_path(self._path, renewed_path)
                self._path = renewed_path

    def _wait_for_withdrawals(self) -> None:
        deadline = time.monotonic() + _WITHDRAWAL_TIMEOUT_SECONDS
        while other_paths := self._list_other_locks():
            for path in other_paths:
                if not _is_alive(path):
                    self._file_system.delete_path(path)
                elif (_get_timestamp(path), path) < (_get_timestamp(self._path), self._path):
                    raise self._create_busy_error(path)
            if time.monotonic() > deadline:
                raise self._create_busy_error(other_paths[0])
            time.sleep(_POLL_SECONDS)

    def _list_other_locks(self) -> list[str]:
        entries = self._file_system.list_directory(f"{self._directory}/")
        return [e.path for e in entries if e.name.startswith(self._prefix) and not e.name.startswith(self._owner)]

    def _create_busy_error(self, lock_path: str) -> TargetBusyError:
        return TargetBusyError(
            f"Another run is writing {self._target}. Try again when it has ended. If it was killed, its lock "
            f"({split_path(lock_path)[1]}) expires within {EXPIRY_SECONDS // 60} minutes."
        )

    def _build_path(self) -> str:
        return f"{self._directory}/{self._owner}_{time.time():.3f}"

    def _renew_periodically(self) -> None:
        while not self._released.wait(EXPIRY_SECONDS / 10):
            with suppress(Exception):  # the run renews the lease itself before it changes the target
                self.renew_lease()


def _get_timestamp(lock_path: str) -> float:
    return float(lock_path.rpartition("_")[2])


def _is_alive(lock_path: str) -> bool:
    host, process_id = lock_path.split("_")[-4:-2]
    if host == _HOST and os.name == "posix":
        try:
            os.kill(int(process_id), 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return time.time() - _get_timestamp(lock_path) < EXPIRY_SECONDS
