"""The score job: adds the predictions of a saved model to a table, and publishes the result."""

from collections import Counter
from dataclasses import fields, replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.app.config import Config, ConfigDict, parse_none_values, reject_unknown_keys
from imbal_spark.app.context import JobContext
from imbal_spark.app.model_versions import ModelVersions
from imbal_spark.classifiers.model import ClassificationModel
from imbal_spark.data.column_roles import ColumnParams
from imbal_spark.data.view import TableView
from imbal_spark.errors import ImbalSparkError, check_choice, check_flag, check_integer
from imbal_spark.inference.drift_report import DriftLimits, DriftReport
from imbal_spark.inference.inputs import resolve_name
from imbal_spark.inference.reasons import REASONS_COL
from imbal_spark.inference.role_table import FEATURE_ROLES
from imbal_spark.io.reconciliation import RowCounts
from imbal_spark.io.targets.publisher import Publisher
from imbal_spark.ml.persistence import load_instance
from imbal_spark.runtime import sql
from imbal_spark.runtime.session_capabilities import convert_vector_to_array
from imbal_spark.runtime.spark_errors import log_and_suppress_errors

USED_SETTINGS = ("output", "model", "drift")
_OUTPUT_SETTINGS = ("prediction_col", "score_col", "probability_col")
_MODEL_SETTINGS = ("path", "version", "trusted", "allow_null_features", "reasons", "model_id_col", *_OUTPUT_SETTINGS)
_MIN_ROW_COUNT, _MAX_NULL_FRACTION = 20, 0.5  # from which a feature that is null in every row is no coincidence
_PRECHECK_ROW_COUNT = 1000
_DRIFT_SAMPLE_ROWS = 50_000
_MAX_LISTED_CHANGES = 5


def validate_config(config: Config) -> None:
    config.output.validate_config()
    reject_unknown_keys("model", config.model, _MODEL_SETTINGS)
    if not isinstance(config.model.get("path"), str):
        raise ImbalSparkError("The model path is missing. Pass --model PATH.")
    check_integer("model.reasons", config.model.get("reasons", 0), 0)
    _build_drift_limits(config)


def _build_drift_limits(config: Config) -> DriftLimits:
    reject_unknown_keys("drift", config.drift, ["allow", *(field.name for field in fields(DriftLimits))])
    settings = parse_none_values(config.drift)
    check_flag("drift.allow", settings.pop("allow", False))
    settings |= {"max_null_increase": None} if config.model.get("allow_null_features") is True else {}
    return DriftLimits(**settings)


def run_job(job: JobContext) -> None:
    job.validate_locations(job.config.output.path)
    model = _load_model(job, settings := parse_none_values(job.config.model))
    publisher = job.open_publisher(escapes_formulas=True)
    df = job.read_source(_get_feature_types(model, bool(job.config.slice.columns)) | publisher.get_column_types())
    scored = _add_outputs(model, df, settings, publisher.format)
    job.validate_result(
        publisher, scored := _select_output_columns(job.config, scored, scored.columns[len(df.columns) :])
    )
    with job.report.time_phase(job.spark, "count"):
        counts = RowCounts(read=df.count())
        if settings.get("allow_null_features") is not True:
            _reject_null_features(job, model, df, counts.read)
    counts.require_rows(job.config.output)
    drift = _check_drift(job, model, df, counts.read)
    if job.config.dry_run:
        job.report.summary.append(f"Dry run: {counts.read:,} rows would be scored.")
    else:
        job.publish_result(publisher, scored, counts)
    with log_and_suppress_errors("The drift could not be reported"):
        if drift.row_count != counts.read:
            drift = _scale_to_all_rows(job, publisher, model, drift, counts.read)
        _report_drift(job, drift)
    job.report_roles(model.column_roles_)


def _load_model(job: JobContext, settings: ConfigDict) -> ClassificationModel:
    with job.report.time_phase(job.spark, "load model"):
        path, version = settings["path"], settings.get("version")
        versions = ModelVersions.from_path(job.spark, path)
        version_path = path if version is None else versions.get_version_path(version)
        model = load_instance(object, version_path, settings.get("trusted") is True)
    if not isinstance(model, ClassificationModel):
        raise ImbalSparkError(f"{path} has a {type(model).__name__}, which is not a fitted classifier.")
    job.input_paths.append(versions.path)
    version = version or versions.get_current_version()
    job.report.details["model"] = {"path": path, "uid": model.uid, "version": version, "threshold": model.threshold_}
    return model


def _add_outputs(model: ClassificationModel, df: DataFrame, settings: ConfigDict, file_format: str | None) -> DataFrame:
    # Tables outside Spark cannot hold ML vectors. Two classes need only the score; more get a column each.
    params = {"raw_prediction_col": None, "probability_col": "probability" if len(model.classes_) > 2 else None}
    model.setParams(**params | {name: settings[name] for name in _OUTPUT_SETTINGS if name in settings})
    scored = model.transform(df)  # also with reasons, because it refuses a table that has scores already
    if reason_count := settings.get("reasons"):
        scored = model.explain_predictions(df, reason_count)
        scored = scored.withColumn(REASONS_COL, F.to_json(REASONS_COL)) if file_format == "csv" else scored
    if name := model.options.probability_col:
        vector = convert_vector_to_array(sql.get_column(name))
        probabilities = [vector[index].alias(f"{name}_{label}") for index, label in enumerate(model.classes_)]
        scored = scored.select(*(sql.get_column(other) for other in scored.columns if other != name), *probabilities)
    if name := settings.get("model_id_col"):
        scored = scored.select("*", F.lit(model.uid).alias(str(name)))
    if duplicates := [column for column, count in Counter(map(str.lower, scored.columns)).items() if count > 1]:
        raise ImbalSparkError(
            f'Two columns would be named "{duplicates[0]}", ignoring case. Set model.probability_col or --model-id-col '
            'to another name if one is the input\'s, or the former to "none" if two classes differ only in case.'
        )
    return scored


def _select_output_columns(config: Config, scored: DataFrame, output_names: list[str]) -> DataFrame:
    """The columns of the slice and of the partitions are always kept, and so are the outputs unless one is named."""
    if (names := config.output.columns) is None:
        return scored
    for name in names:
        check_choice("column in output.columns:", name, scored.columns)
    implied = [
        *([] if set(names) & set(output_names) else output_names),
        *config.slice.columns,
        *config.output.partition_by,
    ]
    return scored.select(*map(sql.get_column, dict.fromkeys([*names, *(n for n in implied if n in scored.columns)])))


def _check_drift(job: JobContext, model: ClassificationModel, df: DataFrame, row_count: int) -> DriftReport:
    with job.report.time_phase(job.spark, "check drift"):
        sample = df.sample(_DRIFT_SAMPLE_ROWS / row_count, 0) if row_count > _DRIFT_SAMPLE_ROWS else df
        drift = model.compute_drift(sample, _build_drift_limits(job.config))
    if drift.gross_changes and not job.config.drift.get("allow"):
        _report_drift(job, drift)
        job.set_report_parent(None)  # the charts are not in the message
        raise ImbalSparkError(
            f"{' '.join(drift.gross_changes[:_MAX_LISTED_CHANGES])} Nothing was published. If the change is real, "
            "retrain the model, or pass --allow-drift or --set drift.ignore_cols=NAME."
        )
    return drift


def _scale_to_all_rows(
    job: JobContext, publisher: Publisher, model: ClassificationModel, drift: DriftReport, row_count: int
) -> DriftReport:
    """Return the `drift` of a sample with the alert count of all rows. That is exact if predictions were published."""
    job.report.details["drift_sample_rows"] = drift.row_count
    alert_count, rule, name = round(drift.alert_rate * row_count), model.decision_rule_, model.options.prediction_col
    if not job.config.dry_run and name in (published := publisher.read_published()).columns:
        labels = (F.lit(rule.classes[index]).cast(rule.label_type) for index in rule.alert_class_indices)
        with job.report.time_phase(job.spark, "count alerts"):
            alert_count = published.where(sql.get_column(name).isin(*labels)).count()
    return replace(drift, row_count=row_count, alert_count=alert_count)


def _report_drift(job: JobContext, drift: DriftReport) -> None:
    job.report.details["drift"] = drift.to_dict()
    job.report.text.append(repr(drift))
    job.report.html += [drift._repr_html_()] if job.config.report.html else []


def _reject_null_features(job: JobContext, model: ClassificationModel, df: DataFrame, row_count: int) -> None:
    """Refuse a feature that the files lack, or that has no value. Its column was probably renamed."""
    view, absent = TableView(df, df.schema, ColumnParams(), ()), job.report.details["source"].get("absent_columns", [])
    features = {resolve_name(n, view.fields): c for n, c in model.column_roles_.items() if c.role in FEATURE_ROLES}
    fractions = {name: column.null_fraction for name, column in features.items() if column.null_fraction is not None}
    names = [name for name in fractions if fractions[name] < _MAX_NULL_FRACTION and row_count >= _MIN_ROW_COUNT]
    for rows in (view.internal_df.limit(_PRECHECK_ROW_COUNT), view.internal_df):
        counts = rows.select(*(F.count(view.get_column(name)) for name in names)).collect()[0] if names else ()
        names = [name for name, count in zip(names, counts) if not count]
    for name in (*names, *(name for name in features if view.fields[name].path[0] in absent)):
        raise ImbalSparkError(
            f'The feature "{name}" is null in all {row_count:,} rows, unlike in training. Check whether the '
            "column was renamed. To score it as null, pass --set model.allow_null_features=true."
        )


def _get_feature_types(model: ClassificationModel, is_sliced: bool) -> dict[str, T.DataType]:
    """Return the types in which to read features from text.

    A slice's whole numbers are read as doubles, because a later slice of the same target may have fractions.
    """
    if not (scorer := model.find_scorer()):
        return {}
    encoder, number_type = scorer.encoder, T.DoubleType() if is_sliced else T.LongType()
    types: dict[str, T.DataType] = {name.lower(): number_type for name in encoder.numeric_columns}
    return types | {
        name.lower(): T.StringType() for name in (*encoder.string_columns, *encoder.derivation.text_features)
    }
