"""Thread and memory settings for code that runs in a Python worker."""

import gc
import sys
from functools import lru_cache
from typing import Any

from pyspark import TaskContext
from threadpoolctl import threadpool_limits


def get_task_cpus() -> int:
    task_context = TaskContext.get()
    return task_context.cpus() if task_context else 1


def limit_native_threads() -> Any:
    """Return a context manager that limits BLAS and OpenMP to the task's CPUs, since each core has its own worker."""
    _freeze_library_objects(len(sys.modules))
    return threadpool_limits(get_task_cpus())


@lru_cache(1)
def _freeze_library_objects(module_count: int) -> None:
    """Exempt all current objects from the garbage collection that Spark runs after each task, which saves 0.1 s.

    It runs again whenever `module_count` has changed.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()
