"""Turning SIGTERM into an ordinary failure, so that a job rolls back and writes its report.

The handler raises nothing, because an exception in the middle of a call to Spark would leave the JVM free to commit
after the job has reported a failure. It cancels the job's Spark work instead, and the job stops at its next check.
"""

import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

_CANCEL_INTERVAL_SECONDS = 0.1
_requested, _ignored = threading.Event(), threading.Event()
_cancellation_mutex = threading.Lock()


class JobTerminated(SystemExit):
    """The process received SIGTERM. Unless it is caught, the process exits with status 143."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)

    def __str__(self) -> str:
        return "The job received SIGTERM, and stopped without publishing."


def raise_if_terminated() -> None:
    if _requested.is_set() and not _ignored.is_set():
        raise JobTerminated


def ignore_termination() -> None:
    """Let the job run to its end whatever signal arrives. It calls this once its result is committed."""
    with _cancellation_mutex:  # no cancellation is in flight afterwards
        _ignored.set()


def resume_termination() -> None:
    _ignored.clear()


@contextmanager
def handle_termination(spark: Any, spark_context: Any) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Within this block SIGTERM does not end the process. `spark_context` is None on Spark Connect.

    It yields a context manager for the work that the signal cancels, which then raises `JobTerminated`. Python
    delivers signals only to the main thread, so on any other thread neither has an effect.
    """
    if threading.current_thread() is not threading.main_thread():
        yield nullcontext
        return
    tag, finished = f"imbal-{uuid.uuid4().hex}", threading.Event()
    if spark_context:
        add, remove, cancel = spark_context.addJobTag, spark_context.removeJobTag, spark_context.cancelJobsWithTag
    else:
        add, remove, cancel = spark.addTag, spark.removeTag, spark.interruptTag

    def cancel_until_finished() -> None:
        while not finished.wait(_CANCEL_INTERVAL_SECONDS):
            with _cancellation_mutex, suppress(Exception):  # the JVM may have received the signal too
                if not _ignored.is_set():
                    cancel(tag)

    def handle_sigterm(*_: object) -> None:
        _requested.set()
        threading.Thread(target=cancel_until_finished, daemon=True).start()

    @contextmanager
    def run_cancellably() -> Iterator[None]:
        add(tag)
        try:
            yield
        except Exception:
            raise_if_terminated()
            raise
        finally:
            ignore_termination()
            with suppress(Exception):
                remove(tag)

    resume_termination()
    with replace_sigterm_handler(handle_sigterm):
        try:
            yield run_cancellably
            is_pending = _requested.is_set()  # the signal came too late to stop the work
        finally:
            finished.set()
            _requested.clear()
    if is_pending:
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def defer_termination() -> Iterator[Callable[[], None]]:
    """For a series of jobs. Yield a function that raises `JobTerminated` if a signal came too late to stop the last."""
    is_pending = threading.Event()

    def stop_if_terminated() -> None:
        if is_pending.is_set():
            raise JobTerminated

    with replace_sigterm_handler(lambda *_: is_pending.set()):
        yield stop_if_terminated
    if is_pending.is_set():
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def replace_sigterm_handler(handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous_handler is None else previous_handler)
