"""`imbal-spark NAME ...` and `spark-submit jobs/NAME.py ...` both run this module."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from imbal_spark import __version__
from imbal_spark.errors import ImbalSparkError, MissingInputError, TargetBusyError, create_unknown_name_error
from imbal_spark.masking import mask_text, mask_urls
from imbal_spark.runtime.termination import JobTerminated, replace_sigterm_handler

SUCCESS, FAILURE, BAD_INPUT, BUSY, MISSING_INPUT, TERMINATED = 0, 1, 2, 3, 4, 143
_JOBS = {
    "rebalance": "resample a table",
    "train": "fit a model and save it",
    "score": "add a saved model's predictions to a table",
    "evaluate": "measure a scored table against its labels",
    "compare": "cross-validate strategies for class imbalance",
}
# flag: (setting, metavar, help)
_FLAGS = {
    "input": ("input.path", "PATH", "Parquet, ORC, JSON, CSV or Delta"),
    "input-table": ("input.table", "NAME", "a catalog table"),
    "input-format": ("input.format", "FORMAT", "if the file names do not show it"),
    "output": ("output.path", "PATH", "written as Parquet by default"),
    "output-table": ("output.table", "NAME", "a catalog table"),
    "output-format": ("output.format", "FORMAT", "parquet, orc, json, csv, delta or iceberg"),
    "output-columns": ("output.columns", "A,B", "the columns that score writes"),
    "mode": ("output.mode", "overwrite", "needed to replace anything"),
    "model": ("model.path", "PATH", "where train saves, and score loads"),
    "model-version": ("model.version", "N", "score with this version instead of the newest"),
    "model-id-col": ("model.model_id_col", "COL", "add the model's identifier to the scored rows"),
    "reasons": ("model.reasons", "N", "add the columns that raise each score the most"),
    "labels": ("labels.path", "PATH", "the labels that evaluate joins on --id"),
    "labels-table": ("labels.table", "NAME", "the same, from a catalog table"),
    "default-label": ("evaluate.default_label", "CLASS", "the label of a row that has none"),
    "top-k": ("evaluate.top_k", "N", "also evaluate this many highest scores of each group"),
    "label": ("columns.label", "COL", 'the class; "last" for the last column'),
    "id": ("columns.id", "COL", "a key"),
    "features": ("columns.features", "A,B", "inferred by default"),
    "categorical": ("columns.categorical", "A,B", "numbers that are codes"),
    "exclude": ("columns.exclude", "A,B", "passed through, but not features"),
    "groups": (
        "columns.groups",
        "A,B",
        "resample inside each group; in train and compare, hold out whole groups; in evaluate, measure each",
    ),
    "steps": ("steps", "A,B", "samplers, such as tomek,smote"),
    "date-col": ("slice.date_col", "COL", "read and replace only the run date's rows"),
    "run-date": ("slice.run_date", "DATE", "such as 2024-01-31"),
    "start-date": ("slice.start_date", "DATE", "run once for each date from this one"),
    "end-date": ("slice.end_date", "DATE", "to this one, inclusive"),
    "days": ("slice.days", "N", "a window that ends with the run date"),
    "time-zone": ("slice.time_zone", "ZONE", "in which a day starts and times without an offset are read; UTC"),
    "seed": ("seed", "N", "the same seed gives the same result"),
    "scratch-dir": ("scratch_dir", "PATH", "for intermediates, where the session cannot cache"),
    "report-dir": ("report.dir", "PATH", "by default _reports inside the output"),
    "audit-table": ("report.audit_table", "NAME", "also append the report to this table"),
}
# flag: (setting, help)
_SWITCHES = {
    "dry-run": ("dry_run", "make the checks and print the counts; publish nothing"),
    "merge-schema": ("output.merge_schema", "add the result's new columns to the target"),
    "allow-missing-days": ("slice.allow_missing_days", "run although a date of the window has no rows"),
    "allow-drift": ("drift.allow", "publish scores despite a gross change from training"),
    "allow-feature-change": ("model.allow_feature_change", "replace a model by one with other features"),
    "allow-worse-model": ("model.allow_worse_model", "replace a model without comparing the two"),
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="imbal-spark", description="Class-imbalance toolkit for Apache Spark.")
    parser.add_argument("--version", action="version", version=__version__)
    jobs = parser.add_subparsers(dest="job", required=True)
    for name, purpose in _JOBS.items():
        job = jobs.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)
        job.add_argument("--config", metavar="FILE.toml", help="flags override it")
        for flag, (setting, metavar, help_text) in _FLAGS.items():
            job.add_argument(
                f"--{flag}", dest=setting, metavar=metavar, help=help_text, type=int if metavar == "N" else str
            )
        job.add_argument(
            "--where", action="append", default=[], metavar="COL=VALUE", help="narrow the slice; repeatable"
        )
        job.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="any setting, such as smote.k_neighbors=3"
        )
        job.add_argument(
            "--conf", action="append", default=[], metavar="KEY=VALUE", help="a setting for Spark; repeatable"
        )
        job.add_argument("--packages", metavar="GROUP:NAME:VERSION,...", help="Maven packages for Spark, such as Delta")
        for flag, (setting, help_text) in _SWITCHES.items():
            job.add_argument(f"--{flag}", dest=setting, action="store_const", const=True, help=help_text)
        job.add_argument("--json", action="store_true", help="print the report as JSON, also if the job fails")
    return parser


def _read_settings(args: argparse.Namespace) -> dict[str, Any]:
    from imbal_spark.app.config import apply_assignment, parse_toml, set_nested_value

    settings = parse_toml(_read_config_file(args.config), args.config) if args.config else {}
    for setting, *_ in (*_FLAGS.values(), *_SWITCHES.values()):
        if (value := getattr(args, setting)) is not None:
            section, _, key = setting.rpartition(".")
            if (
                section in ("input", "output", "labels")
                and key in ("path", "table")
                and isinstance(settings.get(section), dict)
            ):
                settings[section].pop("table" if key == "path" else "path", None)
            set_nested_value(settings, setting.split("."), value)
    values: dict[str, list[str]] = {}
    for column, equals, value in (term.partition("=") for term in args.where):
        if not equals:
            raise ImbalSparkError(f"--where takes COL=VALUE, not {column!r}.")
        set_nested_value(settings, ["slice", "where", column], values.setdefault(column, []))
        values[column].append(value)
    for setting in args.set:
        apply_assignment(settings, setting)
    return settings


def _read_config_file(name: str) -> bytes:
    path = Path(name)
    if not path.is_file() and "PYSPARK_GATEWAY_PORT" in os.environ:  # in client mode, --files puts it elsewhere
        from pyspark import SparkContext, SparkFiles

        SparkContext.getOrCreate()
        path = Path(SparkFiles.get(name))
    if not path.is_file():
        raise ImbalSparkError(f"There is no config file {name}. Check the path, or pass it by spark-submit --files.")
    return path.read_bytes()


def _execute_job(args: argparse.Namespace, unknown_flags: list[str]) -> None:
    if unknown_flags:
        flags = [f"--{flag}" for flag in (*_FLAGS, *_SWITCHES, "config", "where", "set", "conf", "packages", "json")]
        raise create_unknown_name_error("flag", unknown_flags[0].partition("=")[0], flags)
    if not find_spec("pyspark"):
        raise ImbalSparkError("Spark is not installed. Install it with: pip install 'imbal-spark[spark]'")
    from imbal_spark.app.jobs import create_report, execute_job, load_job_config
    from imbal_spark.app.spark_session import get_session

    config, spark_conf = load_job_config(args.job, settings := _read_settings(args)), _parse_spark_conf(args)
    uses_tables = bool(config.input.table or config.output.table or config.labels.table or config.report.audit_table)
    try:
        spark = get_session(args.job, spark_conf, uses_tables=uses_tables, source=config.input.path)
    except RuntimeError as error:
        raise RuntimeError(mask_text(str(error), {"options": spark_conf})) from None
    with replace_sigterm_handler(lambda *_: None):  # a signal after the commit does not turn success into failure
        report = create_report(args.job, settings)
        try:
            execute_job(report, settings, spark)
        finally:
            if args.json or report.status != "failed" or report.runs:
                print(report.to_json() if args.json else report, flush=True)


def _parse_spark_conf(args: argparse.Namespace) -> dict[str, str]:
    if any("=" not in setting for setting in args.conf):
        raise ImbalSparkError("--conf takes KEY=VALUE.")
    spark_conf = dict(setting.split("=", 1) for setting in args.conf)
    return spark_conf | ({"spark.jars.packages": args.packages} if args.packages else {})


def run_command(argv: Sequence[str]) -> int:
    """Return the exit status: 0 succeeded, 1 failed, 2 bad input or config, 3 busy, 4 missing input, 143 SIGTERM."""
    args, unknown_flags = _build_parser().parse_known_args(argv)
    logger, handler = logging.getLogger("imbal_spark"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        _execute_job(args, unknown_flags)
    except ImbalSparkError as error:
        print(f"imbal-spark: {error}", file=sys.stderr)
        return {TargetBusyError: BUSY, MissingInputError: MISSING_INPUT}.get(type(error), BAD_INPUT)
    except JobTerminated as error:
        print(f"imbal-spark: {error}", file=sys.stderr)
        return TERMINATED
    except Exception:
        print(mask_urls(traceback.format_exc()), file=sys.stderr)
        return FAILURE
    finally:
        logger.removeHandler(handler)
    return SUCCESS


def main(argv: Sequence[str] | None = None) -> None:
    """Success does not call `exit`, which a Databricks task would report as a failure."""
    if status := run_command(sys.argv[1:] if argv is None else argv):
        sys.exit(status)
