import logging
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest

from imbal_spark.runtime import progress
from imbal_spark.runtime.progress import suppress_progress, track_phase

POLL_SECONDS = 0.005


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition is false after {timeout_seconds} seconds."
        time.sleep(POLL_SECONDS)


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    """Reset the logger levels, shorten SILENT_SECONDS, and return the clock that the progress module reads."""
    for name in ("imbal_spark", "imbal_spark.progress"):
        caplog.set_level(logging.NOTSET, name)
    clock = SimpleNamespace(monotonic=Mock(return_value=0.0))
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "SILENT_SECONDS", POLL_SECONDS)
    return clock


@pytest.fixture
def session():
    return Mock(**{"sparkContext.getLocalProperty.return_value": None})


@pytest.fixture
def read_stderr(monkeypatch, capsys):
    """Return a function that returns everything printed to stderr so far."""
    chunks, lock, log_progress = [], threading.Lock(), progress._log_progress

    def log_with_lock(line):  # `readouterr` would lose a line that is printed while it runs
        with lock:
            log_progress(line)

    def read_output():
        with lock:
            chunks.append(capsys.readouterr().err)
        return "".join(chunks)

    monkeypatch.setattr(progress, "_log_progress", log_with_lock)
    return read_output


def test_a_short_call_prints_nothing(session, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 600)
    with track_phase(session, "SMOTE"), track_phase(session, "count classes"):
        pass
    assert capsys.readouterr() == ("", "")


def test_a_long_call_prints_the_elapsed_time_and_the_nested_phases(session, clock, read_stderr):
    with track_phase(session, "SMOTE"):
        wait_until(lambda: "imbal_spark [0:00] SMOTE\n" in read_stderr())
        clock.monotonic.return_value = 65.0
        with track_phase(session, "count classes"):
            wait_until(lambda: "imbal_spark [1:05] SMOTE: count classes\n" in read_stderr())


def test_an_unchanged_phase_is_printed_again_only_after_heartbeat_seconds(session, clock, read_stderr):
    with track_phase(session, "SMOTE"):
        wait_until(read_stderr)
        call_count = clock.monotonic.call_count
        wait_until(lambda: clock.monotonic.call_count > call_count + 3)
        clock.monotonic.return_value = 30.0
        wait_until(lambda: "[0:30]" in read_stderr())
    assert read_stderr().splitlines() == ["imbal_spark [0:00] SMOTE", "imbal_spark [0:30] SMOTE"]


@pytest.mark.parametrize("logger_name", ["imbal_spark", "imbal_spark.progress"])
def test_a_logger_level_redirects_progress_from_stderr_to_the_logger(session, caplog, capsys, logger_name):
    caplog.set_level(logging.INFO, logger_name)
    with track_phase(session, "SMOTE"):
        wait_until(lambda: caplog.records)
    assert caplog.record_tuples == [("imbal_spark.progress", logging.INFO, "[0:00] SMOTE")]
    assert "imbal_spark [" not in capsys.readouterr().err


def test_a_logger_level_above_info_disables_progress(session, clock, caplog, capsys):
    caplog.set_level(logging.WARNING, "imbal_spark")
    with track_phase(session, "SMOTE"):
        wait_until(lambda: clock.monotonic.call_count > 3)
    assert (caplog.records, capsys.readouterr().err) == ([], "")


def test_suppress_progress_starts_no_reporter_thread(session):
    with suppress_progress(), track_phase(session, "SMOTE"):
        assert "imbal_spark progress" not in [thread.name for thread in threading.enumerate()]


def test_an_error_stops_the_reporter_thread_and_restores_the_job_description(session):
    session.sparkContext.getLocalProperty.return_value = "daily job"
    with pytest.raises(KeyError), track_phase(session, "SMOTE"):
        raise KeyError("label")
    assert "imbal_spark progress" not in [thread.name for thread in threading.enumerate()]
    assert session.sparkContext.setJobDescription.call_args_list == [call("daily job: SMOTE"), call("daily job")]
