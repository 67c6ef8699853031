"""Names the phases of a call in Spark's UI, and logs the current phase and the elapsed time of a long call."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from pyspark.sql import SparkSession

from imbal_spark.runtime.session_capabilities import get_spark_context
from imbal_spark.runtime.spark_errors import reraise_executor_error
from imbal_spark.runtime.termination import raise_if_terminated

SILENT_SECONDS = 5.0  # a shorter call logs nothing, and two lines are at least this far apart
HEARTBEAT_SECONDS = 30.0  # the interval at which an unchanged phase is logged again

_logger = logging.getLogger("imbal_spark.progress")
_current_reporter: ContextVar["_ProgressReporter | None"] = ContextVar("progress_reporter", default=None)


class _ProgressReporter(threading.Thread):
    """Logs the phases of one outermost call. It is a thread because the caller blocks in Spark."""

    def __init__(self) -> None:
        super().__init__(name="imbal_spark progress", daemon=True)
        self.phases: list[str] = []
        self.finished = threading.Event()
        self._start_time = time.monotonic()

    def run(self) -> None:
        logged_phases, logged_time = None, self._start_time
        while not self.finished.wait(SILENT_SECONDS):
            if self.phases != logged_phases or time.monotonic() - logged_time >= HEARTBEAT_SECONDS:
                logged_phases, logged_time = list(self.phases), time.monotonic()
                minutes, seconds = divmod(round(logged_time - self._start_time), 60)
                _log_progress(f"[{minutes}:{seconds:02}] {': '.join(dict.fromkeys(logged_phases))}")


def _log_progress(line: str) -> None:
    """Log `line` at level INFO if the application set a level on this package's logger. Otherwise print it."""
    if _logger.level or logging.getLogger("imbal_spark").level:
        _logger.info(line)
    else:
        print(f"imbal_spark {line}", file=sys.stderr, flush=True)


@contextmanager
def track_phase(spark: SparkSession, name: str) -> Iterator[None]:
    """Run a block as the phase `name`, and re-raise an `ImbalSparkError` from an executor as that type."""
    raise_if_terminated()
    spark_context = get_spark_context(spark)
    outer_description = spark_context and spark_context.getLocalProperty("spark.job.description")
    if spark_context:
        spark_context.setJobDescription(f"{outer_description or 'imbal_spark'}: {name}")
    reporter = _current_reporter.get() or _ProgressReporter()
    token = _current_reporter.set(reporter)
    reporter.phases.append(name)
    if is_outermost := len(reporter.phases) == 1:
        reporter.start()
    try:
        yield
    except Exception as error:
        reraise_executor_error(error)
        raise
    finally:
        if is_outermost:
            reporter.finished.set()
            reporter.join()
        reporter.phases.pop()
        _current_reporter.reset(token)
        if spark_context:
            with suppress(Exception):  # the JVM may have exited, which the block's own error reports
                spark_context.setJobDescription(outer_description)


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Log no progress for the calls in a block. A worker thread uses it when its parent thread reports already."""
    reporter = _ProgressReporter()
    reporter.phases.append("")
    token = _current_reporter.set(reporter)
    try:
        yield
    finally:
        _current_reporter.reset(token)
