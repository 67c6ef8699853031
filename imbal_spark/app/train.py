"""The train job: fits a model to a table, and saves it."""

from typing import Any

import pandas as pd

from imbal_spark.app.config import Config, parse_none_values
from imbal_spark.app.context import JobContext
from imbal_spark.app.model_versions import ModelVersions
from imbal_spark.app.retraining import Retraining, create_refusal, require_met_criterion
from imbal_spark.classifiers.model import ClassificationModel
from imbal_spark.classifiers.role_inspection import inspect_columns
from imbal_spark.data.population import Population
from imbal_spark.errors import ImbalSparkError, check_flag
from imbal_spark.inference.model_files import DamagedModelError
from imbal_spark.io.lock import TargetLock
from imbal_spark.io.ownership import is_hidden, reject_enclosing_table, reject_overlap, verify_owned_files
from imbal_spark.io.targets.trial_write import validate_directory_writable
from imbal_spark.ml.model_directory import MODEL_DIRECTORIES, check_destination
from imbal_spark.ml.persistence import load_instance
from imbal_spark.model_selection.candidates import build_estimator
from imbal_spark.model_selection.challenger import RowSample
from imbal_spark.reporting import charts
from imbal_spark.runtime.file_system import get_file_system, resolve_path
from imbal_spark.runtime.permissions import PermissionSnapshot
from imbal_spark.runtime.spark_errors import convert_to_input_error
from imbal_spark.runtime.termination import ignore_termination

USED_SETTINGS = ("output.path", "output.mode", "columns", "model", "steps", "step", "seed")
_REPLACEMENT_FLAGS = ("allow_feature_change", "allow_worse_model", "trusted")


def validate_config(config: Config) -> None:
    _get_model_path(config)
    _build_estimator(config)
    for name in _REPLACEMENT_FLAGS:
        check_flag(f"model.{name}", config.model.get(name, False))


def _get_model_path(config: Config) -> str:
    if not isinstance(path := config.model.get("path") or config.output.path, str):
        raise ImbalSparkError("The model path is missing. Pass --model PATH.")
    if config.output.path not in (None, path):
        raise ImbalSparkError("train writes only the model, and --model and --output differ. Give one of them.")
    return path


def _acquire_model_path(job: JobContext, path: str) -> bool:
    """Validate and lock `path`, and return whether it has a model."""
    with convert_to_input_error(f"Cannot write {path}. Check the path and the permissions."):
        file_system = get_file_system(job.spark, path := resolve_path(job.spark, path))
        reject_overlap(path, "output", job.input_paths)
        reject_enclosing_table(file_system, path, "model path")
        validate_directory_writable(file_system, path)
        # A save replaces these directories, and checks them through Spark, which lists no hidden file.
        entries = (entry for name in MODEL_DIRECTORIES for entry in file_system.list_tree(f"{path}/{name}"))
        hidden_files = (entry for entry in entries if not entry.is_directory and is_hidden(entry.name))
        verify_owned_files(file_system, path, hidden_files, "model")
        if job.config.dry_run:
            TargetLock(file_system, path).raise_if_held()
        else:
            job.exit_stack.enter_context(TargetLock(file_system, path))
    overwrites = job.config.output.mode == "overwrite"
    return bool(check_destination(job.spark, path, overwrites, "Give --mode overwrite to replace it."))


def _load_stored_model(job: JobContext, path: str) -> ClassificationModel | None:
    """Return None if there is nothing to protect: a damaged model, or a stage that is no fitted classifier."""
    settings = job.config.model
    try:
        stored = load_instance(object, path, settings.get("trusted") is True)
    except ImbalSparkError as error:
        if not (isinstance(error, DamagedModelError) or settings.get("allow_worse_model")):
            advice = "Pass --set model.trusted=true if it needs that, or --allow-worse-model to replace it unchecked."
            raise create_refusal(path, str(error), advice) from error
        job.report.summary.append(f"Not compared with the stored model, which cannot be loaded: {error}")
        return None
    return stored if isinstance(stored, ClassificationModel) else None


def _save_model(job: JobContext, model: Any, path: str, has_model: bool) -> int:
    """Return the version of `model`."""
    ignore_termination()  # a save is short, and its last steps come after its commit
    versions = ModelVersions.from_path(job.spark, path)
    if has_model:
        versions.archive_current_version()
    file_system = get_file_system(job.spark, path := resolve_path(job.spark, path))
    permissions = PermissionSnapshot(
        file_system, path, file_system.list_tree(path) if file_system.supports_rename else []
    )
    model.write().overwrite().save(path)
    permissions.apply_to_tree(path)
    return versions.get_current_version()


def _build_estimator(config: Config, **defaults: Any) -> Any:
    params = {**defaults, **config.get_model_params(), **parse_none_values(config.model)}
    kind = params.pop("kind", "bagging")
    params = {name: value for name, value in params.items() if name not in ("path", *_REPLACEMENT_FLAGS)}
    return build_estimator(kind, params, [config.build_sampler(name, uses_groups=False) for name in config.steps])


def run_job(job: JobContext) -> None:
    job.validate_locations(path := _get_model_path(job.config))
    has_model = _acquire_model_path(job, path)
    df, report, config = job.read_source(), job.report, job.config
    with report.time_phase(job.spark, "count"):
        table = job.profile_source(df, config.model)
    weights = Population.from_table(table).weights
    counts = dict(zip(table.classes, table.counts.real_by_class.tolist()))
    report.details |= {"counts": counts, "priors": dict(zip(table.classes, (weights / weights.sum()).tolist()))}
    report.summary.append("Real rows by class: " + ", ".join(f"{label}: {n:,}" for label, n in counts.items()))
    stored = _load_stored_model(job, path) if has_model else None
    retraining = stored and Retraining(stored, path, table, report)
    if retraining and (change := retraining.describe_feature_change()):
        if not config.model.get("allow_feature_change"):
            advice = "If that is intended, pass --allow-feature-change. --exclude omits a column."
            raise create_refusal(path, change, advice)
        report.summary.append(change)
    if config.dry_run:
        job.report_roles(inspect_columns(table))
        report.summary.append("Dry run: nothing was written.")
        return

    estimator = _build_estimator(config, **retraining.get_inherited_params() if retraining else {})
    with report.time_phase(job.spark, "fit"):
        model = estimator.fit(df)
    _report_model(job, model)
    with report.time_phase(job.spark, "check"):
        if has_model:
            require_met_criterion(model, path)
        row_sample = RowSample.from_table(table, model.find_scorer().encoder)
        model.row_hashes = row_sample.to_record()
        if retraining and not config.model.get("allow_worse_model"):
            retraining.require_no_worse(model, estimator, row_sample)
    with report.time_phase(job.spark, "save"):
        version = _save_model(job, model, path, has_model)
    report.details["model"] = {"path": path, "uid": model.uid, "version": version}
    report.summary.append(f"Saved the model to {path} as version {version}.")
    job.set_report_parent(path)


def _report_model(job: JobContext, model: ClassificationModel) -> None:
    report, config = job.report, job.config
    job.report_roles(model.column_roles_)
    importances = model.feature_importances_
    report.details |= {
        "threshold": model.threshold_,
        "feature_importances": importances,
        "notes": model.decision_rule_.notes,
    }
    report.summary += model.decision_rule_.notes
    if model.threshold_ is not None or model.decision_rule_.cost_cols:
        report.summary.append(f"pos_label={model.pos_label_!r}, {model.format_operating_point()}.")
    if model.metrics_:
        report.details["held_out_metrics"] = model.metrics_.to_dict()
        report.text.append(f"On the holdout rows. {model.metrics_!r}")
    if config.report.html:
        report.html += ["<h2>On the holdout rows</h2>", model.metrics_._repr_html_()] if model.metrics_ else []
        report.html.append(charts.plot_bars("Feature importances", pd.Series(importances)[:20]))
