"""The record of a run: a JSON report, an HTML page, and optionally a row in an audit table."""

import datetime as dt
import json
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from typing import Any

from pyspark.sql import SparkSession

from imbal_spark import __version__
from imbal_spark.app.audit import append_audit_row
from imbal_spark.app.config import ConfigDict
from imbal_spark.io.ownership import reject_table_format_directory
from imbal_spark.masking import mask_config
from imbal_spark.runtime.file_system import get_file_system, resolve_path
from imbal_spark.runtime.progress import track_phase

REPORT_VERSION = 1
_STYLE = """
.imbal{font:15px/1.5 system-ui,sans-serif;color:#1a1a1a;background:#fff;max-width:70em;margin:auto}
.imbal{padding:1em;overflow-wrap:anywhere}
.imbal table{border-collapse:collapse;font-variant-numeric:tabular-nums;display:block;overflow-x:auto}
.imbal th,.imbal td{padding:.2em .8em;text-align:right;border-bottom:1px solid #ddd;white-space:nowrap}
.imbal th:first-child,.imbal td:first-child{text-align:left}
.imbal h3{margin:1.6em 0 .4em}.imbal pre{background:#f5f5f5;padding:1em;overflow-x:auto}
"""


def _get_utc_time() -> dt.datetime:
    return dt.datetime.now(dt.UTC)


@dataclass(repr=False)
class RunReport:
    """The result of `run_job`. It prints as text, and displays its HTML page in a notebook.

    Attributes:
        job: The name of the job.
        config: The settings, with secrets masked.
        status: "succeeded", "dry run" or "failed".
        started: The start time, in UTC.
        run_id: A unique identifier, which is in the names of the report files.
        details: The job's results, such as class counts and metrics. They are keys of the JSON report.
        seconds: The duration of each phase.
        summary: The closing lines of the text form.
        text: The tables of the text form.
        html: The sections of the HTML page.
        directory: Where the report files are written.
        audit_table: The table to which the report is appended.
        runs: For a backfill, the report of each date.
    """

    job: str
    config: ConfigDict
    status: str = "running"
    started: dt.datetime = field(default_factory=_get_utc_time)
    run_id: str = field(default_factory=lambda: f"{_get_utc_time():%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}")
    details: ConfigDict = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    html: list[str] = field(default_factory=list)
    directory: str | None = None
    audit_table: str | None = None
    runs: list["RunReport"] = field(default_factory=list)

    @contextmanager
    def time_phase(self, spark: SparkSession, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        with track_phase(spark, name):
            yield
        self.add_seconds(name, time.perf_counter() - start_time)

    def add_seconds(self, name: str, seconds: float) -> None:
        self.seconds[name] = round(self.seconds.get(name, 0) + seconds, 3)

    def to_dict(self) -> ConfigDict:
        """Return the content of the JSON report."""
        head: ConfigDict = {
            "report_version": REPORT_VERSION,
            "imbal_spark": __version__,
            "job": self.job,
            "run_id": self.run_id,
        }
        head |= {"status": self.status, "started": self.started.isoformat(timespec="seconds")}
        head |= {"runs": [run.to_dict() for run in self.runs]} if self.runs else {}
        return _replace_non_finite(
            mask_config({**head, "config": self.config, **self.details, "seconds": self.seconds})
        )

    def to_json(self) -> str:
        """Return the JSON report."""
        return json.dumps(self.to_dict(), indent=2, default=str, allow_nan=False)

    def __repr__(self) -> str:
        return "\n\n".join([*self.text, "\n".join(mask_config(self.summary))])

    def _repr_html_(self) -> str:
        timings = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self.seconds.items())
        errors = [self.details["error"]] if "error" in self.details else []
        lines = [*errors, *mask_config(self.summary), f"Run {self.run_id} {self.status}. {timings}"]
        top = f"<h1>{escape(self.job.capitalize())}</h1>" + "".join(f"<p>{escape(line)}</p>" for line in lines)
        return f'<style>{_STYLE}</style><div class="imbal">{top}{"".join(self.html)}</div>'

    def save_files(self, spark: SparkSession, *, html: bool) -> None:
        if not self.directory:
            return
        file_system = get_file_system(spark, directory := resolve_path(spark, self.directory))
        reject_table_format_directory(file_system, directory, "report directory")
        name = f"{self.job}-{self.run_id}"
        file_system.write_bytes(f"{directory}/{name}.json", self.to_json().encode())
        if html:
            head = '<!doctype html><html lang="en"><meta charset="utf-8">'
            head += '<meta name="viewport" content="width=device-width">'
            page = f"{head}<title>imbal_spark {escape(self.job)}</title>{self._repr_html_()}</html>"
            file_system.write_bytes(f"{directory}/{name}.html", page.encode())
        self.summary.append(f"Report: {self.directory}/{name}.{'html' if html else 'json'}")

    def save_audit_row(self, spark: SparkSession) -> None:
        if self.audit_table:
            values = [self.run_id, self.job, self.status, self.started.isoformat(), self.to_json()]
            append_audit_row(spark, self.audit_table, values)


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {str(key): _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
