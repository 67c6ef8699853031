"""Runs a job, from the command line or from Python."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pyspark.sql import SparkSession

from imbal_spark.app import compare, evaluate, rebalance, score, train
from imbal_spark.app.config import Config, reject_unused_settings
from imbal_spark.app.context import DEFAULT_REPORT_DIRECTORY, JobContext
from imbal_spark.app.run_report import RunReport
from imbal_spark.errors import ImbalSparkError, MissingInputError, check_choice
from imbal_spark.io.file_dataset import convert_damaged_file_errors
from imbal_spark.io.slices import format_dates
from imbal_spark.masking import mask_config, mask_text
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import get_spark_context
from imbal_spark.runtime.spark_errors import log_and_suppress_errors, summarize_error
from imbal_spark.runtime.termination import defer_termination, handle_termination
from imbal_spark.signatures import document_params

JOBS: dict[str, Any] = {
    "rebalance": rebalance,
    "train": train,
    "score": score,
    "evaluate": evaluate,
    "compare": compare,
}


def load_job_config(name: str, settings: Mapping[str, Any]) -> Config:
    """Make every check that needs no session."""
    check_choice("job", name, JOBS)
    config = Config.from_dict(settings)
    reject_unused_settings(name, settings, JOBS[name].USED_SETTINGS)
    if config.slice.start_date and name in ("train", "compare"):
        raise ImbalSparkError(f"{name} has no backfill. For one run on several days, pass --run-date and --days.")
    JOBS[name].validate_config(config)
    return config


@document_params(
    name='"rebalance", "train", "score", "evaluate" or "compare".',
    config="The settings, as a dict with the structure of a TOML config.",
    spark="The session. None is the active one, or else a new one.",
)
def run_job(name: str, config: Mapping[str, Any], spark: SparkSession | None = None) -> RunReport:
    """Run a job, and return its report. The session is neither stopped nor reconfigured.

    On SIGTERM the job rolls back, writes its report and raises `SystemExit(143)`. If its result is committed
    already, it finishes first, and the signal is then delivered to the previous handler.
    """
    execute_job(report := create_report(name, config), config, spark)
    return report


def create_report(name: str, settings: Mapping[str, Any]) -> RunReport:
    return RunReport(name, mask_config(settings))


def execute_job(report: RunReport, settings: Mapping[str, Any], spark: SparkSession | None) -> None:
    """Run the job of `report` and fill that in, so that the caller has it after a failure too."""
    with _mask_exceptions(settings):
        config = load_job_config(report.job, settings)
        spark = spark or SparkSession.getActiveSession() or SparkSession.builder.getOrCreate()
        try:
            (_run_backfill if config.slice.start_date else _run_once)(report, settings, config, spark)
        except BaseException as error:
            report.details.setdefault("error", mask_text(summarize_error(error), settings))
            raise


def _run_once(report: RunReport, settings: Mapping[str, Any], config: Config, spark: SparkSession) -> None:
    with handle_termination(spark, get_spark_context(spark)) as cancellable:
        try:
            with (
                ExitStack() as exit_stack,
                cancellable(),
                convert_damaged_file_errors(),
                track_phase(spark, report.job),
            ):
                JOBS[report.job].run_job(JobContext(spark, config, report, exit_stack))
            report.status = "dry run" if config.dry_run else "succeeded"
        except BaseException as error:
            report.status, report.details["error"] = "failed", mask_text(summarize_error(error), settings)
            if isinstance(error, ConnectionError) and get_spark_context(spark):
                report.details["error"] += ". The JVM has exited, as it does when spark-submit receives SIGTERM."
            if not isinstance(error, ImbalSparkError):  # a refusal's message is complete without a report
                report.directory = report.directory or DEFAULT_REPORT_DIRECTORY
            raise
        finally:
            if not config.dry_run:
                with log_and_suppress_errors("The report could not be saved"):
                    report.save_files(spark, html=config.report.html)
                with log_and_suppress_errors("The audit row could not be written"):
                    report.save_audit_row(spark)


def _run_backfill(report: RunReport, settings: Mapping[str, Any], config: Config, spark: SparkSession) -> None:
    """Make the nightly run of each date. A date without input is skipped, and any other failure ends the backfill."""
    report.status, missing_dates = "failed", []
    slice_settings = {key: value for key, value in settings["slice"].items() if key not in ("start_date", "end_date")}
    with defer_termination() as stop_if_terminated:
        for run_date in config.slice.list_run_dates():
            stop_if_terminated()
            daily_settings = {**settings, "slice": slice_settings | {"run_date": str(run_date)}}
            report.runs.append(daily_report := create_report(report.job, daily_settings))
            try:
                execute_job(daily_report, daily_settings, spark)
            except MissingInputError:
                missing_dates.append(run_date)
            finally:
                outcome = daily_report.details.get("error") or " ".join(daily_report.summary[1:])
                report.summary.append(f"{run_date}: {daily_report.status}. {outcome}")
    if missing_dates:
        report.details["missing_dates"] = list(map(str, missing_dates))
        raise MissingInputError(
            f"{config.input} lacks rows for the runs of {format_dates(missing_dates)}. The other dates are done. Run "
            "these when their rows have arrived."
        )
    report.status = "dry run" if config.dry_run else "succeeded"


@contextmanager
def _mask_exceptions(config: Mapping[str, Any]) -> Iterator[None]:
    """Replace an exception by a masked copy if it, or one that it was raised from, shows a secret of `config`."""
    try:
        yield
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        if mask_text(text, config) == text:
            raise
        is_refusal = isinstance(error, ImbalSparkError)
        masked = (type(error) if is_refusal else RuntimeError)(mask_text(str(error) if is_refusal else text, config))
        try:
            raise masked from None
        finally:
            masked.__context__ = None
