"""The compare job: ranks strategies on a table, and writes the train config of the recommended one."""

from html import escape

from imbal_spark.app.config import CONFIG_VERSION, Config, ConfigDict, format_toml, reject_unknown_keys
from imbal_spark.app.context import DEFAULT_REPORT_DIRECTORY, JobContext
from imbal_spark.classifiers.role_inspection import inspect_columns
from imbal_spark.data.column_types import normalize_column_names
from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.ownership import reject_overlap
from imbal_spark.io.targets.trial_write import validate_directory_writable
from imbal_spark.masking import mask_config
from imbal_spark.model_selection.compare import DEFAULT_STRATEGIES, THRESHOLD_PARAMS, compare
from imbal_spark.model_selection.comparison import Comparison
from imbal_spark.runtime.file_system import get_file_system, resolve_path

USED_SETTINGS = ("output.path", "output.mode", "columns", "compare", "steps", "step", "seed")
_CONFIG_NAME = "recommended.toml"
_SETTINGS = ("strategies", "learners", "metric", "n_splits", *THRESHOLD_PARAMS)


def validate_config(config: Config) -> None:
    _build_compare_params(config)


def _build_compare_params(config: Config) -> ConfigDict:
    reject_unknown_keys("compare", config.compare, _SETTINGS)
    params = {**config.get_model_params(), **config.compare, "scratch_dir": config.scratch_dir}
    strategies = [*normalize_column_names(params.get("strategies", DEFAULT_STRATEGIES)), *config.steps]
    samplers = {name: config.build_sampler(name, uses_groups=False) for name in (*config.step, *config.steps)}
    params["strategies"] = [samplers.get(name, name) for name in dict.fromkeys(strategies)]
    return params


def run_job(job: JobContext) -> None:
    job.validate_locations(None)
    report, spark = job.report, job.spark
    directory = (job.config.output.path or f"{DEFAULT_REPORT_DIRECTORY}/{report.run_id}").rstrip("/")
    file_system = get_file_system(spark, path := resolve_path(spark, directory))
    reject_overlap(path, "output", job.input_paths)
    config_path = f"{path}/{_CONFIG_NAME}"
    if file_system.has_path(config_path) and job.config.output.mode != "overwrite":
        raise ImbalSparkError(
            f"{config_path} exists. Give --mode overwrite to replace it, or choose another directory."
        )
    job.validate_report_directory(directory, "output directory", [])
    validate_directory_writable(file_system, path)
    df = job.read_source()
    config = job.config
    if config.dry_run:
        job.report_roles(inspect_columns(table := job.profile_source(df, {})))
        report.summary.append(f"Dry run: {table.counts.total:,} rows in {len(table.classes)} classes would be used.")
        return
    with report.time_phase(job.spark, "compare"):
        comparison = compare(df, **_build_compare_params(config))
    toml = format_toml(mask_config(_build_train_config(job, comparison, f"{directory}/model")))
    file_system.write_bytes(config_path, toml.encode())
    report.directory = report.directory or directory
    report.details["comparison"] = comparison.to_dict()
    job.report_roles(comparison.column_roles)
    report.text.append(repr(comparison))
    report.summary.append(f"To apply it: imbal-spark train --config {directory}/{_CONFIG_NAME}")
    if config.report.html:
        report.html += [comparison._repr_html_(), f"<h3>The config that applies it</h3><pre>{escape(toml)}</pre>"]


def _build_train_config(job: JobContext, comparison: Comparison, path: str) -> ConfigDict:
    candidate, settings, config = comparison.recommended, job.report.config, job.config
    step = candidate.strategy.partition(" ")[0]
    columns = {
        name: value for name, value in vars(config.columns).items() if value or (name == "groups" and value == [])
    }
    columns["exclude"] = comparison.common_params.get("exclude_cols", [])
    return {
        "version": CONFIG_VERSION,
        "seed": config.seed,
        "steps": [step] if candidate.sampler else [],
        **{name: settings[name] for name in ("input", "slice") if name in settings},
        "columns": columns,
        "step": {step: config.step[step]} if candidate.sampler and step in config.step else {},
        "model": {
            "path": path,
            **candidate.model,
            **({} if candidate.strategy == "none" else comparison.threshold_params),
        },
    }
