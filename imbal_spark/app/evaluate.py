"""The evaluate job: measures the result of `score` once its labels have arrived."""

import json
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.app.config import Config, ConfigDict, parse_none_values, reject_unknown_keys
from imbal_spark.app.context import DEFAULT_REPORT_DIRECTORY, JobContext
from imbal_spark.data.column_types import get_column_type
from imbal_spark.errors import ImbalSparkError, MissingInputError, check_integer
from imbal_spark.io.slices import Slice, parse_value
from imbal_spark.io.source import Source
from imbal_spark.ml.evaluators import evaluate
from imbal_spark.runtime import sql
from imbal_spark.runtime.intermediate_store import IntermediateStore

USED_SETTINGS = ("labels", "evaluate", "columns.label", "columns.id", "columns.groups", "columns.weight")
_SETTINGS = ("top_k", "pos_label", "probability_col", "prediction_col", "default_label")


def validate_config(config: Config) -> None:
    reject_unknown_keys("evaluate", config.evaluate, _SETTINGS)
    check_integer("evaluate.top_k", config.evaluate.get("top_k", 1))
    if config.labels != Source():
        config.labels.validate_config("labels")
        if not config.columns.id:
            raise ImbalSparkError("Labels from another table need the key to join on. Pass --id COL.")


def run_job(job: JobContext) -> None:
    has_labels, report = job.config.labels != Source(), job.report
    job.input_paths += job.config.labels.find_locations(job.spark) if has_labels else []
    job.validate_locations(None)
    if not job.config.report.dir:
        job.validate_report_directory(DEFAULT_REPORT_DIRECTORY, "default report directory (see --report-dir)", [])
    df = job.read_source()
    columns, params = job.config.columns, parse_none_values(job.config.evaluate)
    with report.time_phase(job.spark, "count"):
        df = _join_labels(job, df) if has_labels else df
        label_type = get_column_type(df.schema, columns.label, "label column (see --label and --labels):")
        if (default := params.pop("default_label", None)) is not None:
            try:
                label = F.lit(parse_value(str(default), label_type, "UTC")).cast(label_type)
            except ValueError:
                raise ImbalSparkError(
                    f'default_label={default!r} is no value of "{columns.label}" ({label_type.simpleString()}).'
                ) from None
            df = df.withColumn(columns.label, F.coalesce(sql.get_column(columns.label), label))
        row_count, labeled_count = df.select(F.count(F.lit(1)), F.count(sql.get_column(columns.label))).collect()[0]
    if not labeled_count:
        raise MissingInputError(f'None of the {row_count:,} rows has a label in "{columns.label}" yet.')
    report.details |= {"rows": row_count, "labeled_rows": labeled_count}
    report.summary.append(f"{labeled_count:,} of {row_count:,} rows have a label.")
    if job.config.dry_run:
        return
    with report.time_phase(job.spark, "evaluate"):
        df = _assemble_probabilities(df, columns.label, params.get("probability_col", "probability"))
        params.setdefault("pos_label", _find_scored_class(df, params))
        metrics = evaluate(df, label_col=columns.label, weight_col=columns.weight, group_cols=columns.groups, **params)
    report.details["metrics"] = metrics.to_dict()
    report.text.append(repr(metrics))
    report.html += [metrics._repr_html_()] if job.config.report.html else []
    job.set_report_parent(None)


def _join_labels(job: JobContext, scored: DataFrame) -> DataFrame:
    """A scored row without a label keeps a null. A label that `scored` has itself is replaced."""
    config, store = job.config, job.exit_stack.enter_context(IntermediateStore(job.config.scratch_dir))
    key, label_col = str(config.columns.id), config.columns.label
    types = {key.lower(): get_column_type(scored.schema, key, "key column of the input:")}
    snapshot = config.labels.read_snapshot(job.spark, Slice(time_zone=config.slice.time_zone), store, types)
    job.report.details["labels"] = snapshot.details
    for name in (key, label_col):
        get_column_type(snapshot.df.schema, name, "column of the labels:")
    labels = snapshot.df.select(sql.get_column(key).alias("imbal_key"), sql.get_column(label_col).alias("imbal_label"))
    labels = labels.dropna().distinct()
    if conflict := labels.groupBy("imbal_key").count().where("count > 1").head():
        raise ImbalSparkError(f"{config.labels} has different labels for {key}={conflict[0]!r}. Keep one for each key.")
    if "default_label" not in config.evaluate and labels.select("imbal_label").distinct().limit(2).count() == 1:
        raise ImbalSparkError(
            f"{config.labels} has one class only. If all other rows have another, name that with --default-label."
        )
    joined = scored.join(labels, sql.get_column(key) == F.col("imbal_key"), "left")
    return joined.withColumn(label_col, F.col("imbal_label")).drop("imbal_key", "imbal_label")


def _find_scored_class(df: DataFrame, params: ConfigDict) -> Any:
    """Text files lose the metadata that names the class of `score`. It is the prediction at the highest score."""
    score_col = params.get("probability_col", "model_score" if "model_score" in df.columns else "score")
    prediction_col = params.get("prediction_col", "prediction")
    if not {score_col, prediction_col} <= set(df.columns):
        return None
    if "positive" in (field := df.schema[score_col]).metadata or not isinstance(field.dataType, T.NumericType):
        return None
    columns = sql.get_column(prediction_col), sql.get_column(score_col)
    highest, lowest = df.select(F.max_by(*columns), F.min_by(*columns)).collect()[0]
    return None if highest == lowest else highest


def _assemble_probabilities(df: DataFrame, label_col: str, probability_col: str) -> DataFrame:
    """With more than two classes, `score` writes a column for each. Combine those into an array."""
    prefix = f"{probability_col}_"
    names = [name for name in df.columns if name.startswith(prefix)]
    if len(names) < 3 or probability_col in df.columns:
        return df
    label_type = df.schema[label_col].dataType.typeName()
    parse_label = str if label_type == "string" else json.loads
    try:
        classes = [parse_label(name.removeprefix(prefix)) for name in names]
    except ValueError:
        raise ImbalSparkError(
            f'The columns {names[:10]} do not name classes of "{label_col}" ({label_type}).'
        ) from None
    probabilities = F.array(*map(sql.get_column, names)).alias(
        probability_col, metadata={"classes": json.dumps(classes)}
    )
    return df.select("*", probabilities)
