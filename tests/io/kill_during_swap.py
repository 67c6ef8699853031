"""Acquires a target's lock, moves one partition aside, and then receives SIGKILL."""

import os
import signal
import sys

from imbal_spark.io.directory_swap import DirectorySwap
from imbal_spark.io.lock import TargetLock
from imbal_spark.runtime.file_system import LocalFileSystem

if __name__ == "__main__":
    file_system, target = LocalFileSystem(), sys.argv[1]
    with TargetLock(file_system, target):
        swap = DirectorySwap(file_system, target, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        swap.swap_paths(["/day=2024-01-02"], print)
