"""The rebalance job: reads a table, runs a chain of samplers, and publishes the result."""

import json
from functools import cache
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.app.config import Config
from imbal_spark.app.context import JobContext
from imbal_spark.app.resampling_charts import plot_samples
from imbal_spark.data.column_types import ROLE_METADATA, SAMPLE_WEIGHT_COL, STATE_COL, find_column
from imbal_spark.data.population import list_format_1_fields
from imbal_spark.data.profile import SingleClassError
from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.reconciliation import RowCounts
from imbal_spark.io.targets.publisher import Publisher
from imbal_spark.reporting import charts
from imbal_spark.reporting.tables import format_html_table, format_text_table
from imbal_spark.runtime.spark_errors import log_and_suppress_errors
from imbal_spark.sampling.chain import SamplerChain
from imbal_spark.sampling.context import ChainContext
from imbal_spark.sampling.fidelity import compare_rows
from imbal_spark.sampling.registry import get_step_name
from imbal_spark.sampling.step_sample import find_last_grown_sample
from imbal_spark.sampling.strategy import StrategyResolver
from imbal_spark.sampling.under_sampling.tomek_links import TomekLinks

USED_SETTINGS = ("output", "columns", "steps", "step", "seed")
_PRINTED_COLUMN_COUNT = 8


def validate_config(config: Config) -> None:
    config.output.validate_config()
    if config.output.columns is not None:
        raise ImbalSparkError("rebalance writes every column. Remove --output-columns.")
    _build_chain(config, T.StructType())


def _build_chain(config: Config, source_schema: T.StructType) -> SamplerChain:
    """Steps write `sample_weight`, unless the source has such a column that is not known to contain weights."""
    if not config.steps:
        raise ImbalSparkError("Name the steps to run, as in --steps tomek,smote.")
    name = find_column(source_schema, SAMPLE_WEIGHT_COL)
    is_available = (
        not name or name == config.columns.weight or source_schema[name].metadata.get(ROLE_METADATA) == "weight"
    )
    weight_col = (name or SAMPLE_WEIGHT_COL) if is_available else None
    return SamplerChain([config.build_sampler(step_name, weight_col) for step_name in config.steps])


def _disable_state_column(chain: SamplerChain, target_schema: T.StructType) -> None:
    """Write to a target without the state column, provided that a model can be calibrated without it.

    Weights suffice after random undersampling. Tomek links remove few rows, unless each represents many after
    undersampling. Other cleaning steps need the target to have format-1 metadata.
    """
    steps = chain.list_steps()
    is_undersampled = any(step.sampling_type == "under" for step in steps)
    for step in steps:
        is_weighted = getattr(step, "is_random", False) and getattr(step, "weight_col", None) == SAMPLE_WEIGHT_COL
        has_metadata = step.sampling_type == "clean" and list_format_1_fields(target_schema)
        is_negligible = isinstance(step, TomekLinks) and not is_undersampled
        if getattr(step, "record_state", False) and not (is_weighted or has_metadata or is_negligible):
            raise ImbalSparkError(
                f'The target has no column "{STATE_COL}", without which a model that is trained after '
                f"{get_step_name(step)} gives wrong probabilities. Add it as a string column, or write to a new "
                "target. If you train no calibrated model on this table, pass --set STEP.record_state=false."
            )
    chain.set_params(record_state=False)


def run_job(job: JobContext) -> None:
    job.validate_locations(job.config.output.path)
    publisher = job.open_publisher()
    source, report = job.read_source(publisher.get_column_types()), job.report
    chain = _build_chain(job.config, source.schema)
    job.exit_stack.callback(chain.release)
    chain.validate_params(source.schema)
    target_schema = publisher.get_schema(chain.add_output_columns(source).schema)
    if target_schema and not (find_column(target_schema, STATE_COL) or job.config.output.merges_schema):
        _disable_state_column(chain, target_schema)
    job.validate_result(publisher, placeholder := chain.add_output_columns(source))

    chain.chain_context = ChainContext(cache(lambda: publisher.read_other_rows(placeholder.schema)))
    with report.time_phase(job.spark, "count"):
        try:
            table = chain.profile_input(source, chain.chain_context)
        except SingleClassError as error:
            if not job.config.slice.columns:
                raise
            return _publish_unchanged_rows(
                job, publisher, _copy_metadata(placeholder, target_schema), error.class_counts
            )
        if chain.list_steps()[0].uses_features:
            table.require_features()
        estimated_counts = chain.estimate_counts(StrategyResolver.from_profile(table.profile), table.counts)
    if job.config.dry_run:
        names = [get_step_name(step) for step in chain.list_steps() if not step.has_exact_counts]
        notes = [f"Not known without the search: the rows that {', '.join(names)} would change."] * bool(names)
        before, after = map(table.profile.format_counts, (table.counts, estimated_counts))
        job.report_roles(table.column_roles)
        _report_counts(job, before, after, notes)
        report.summary.append("Dry run: nothing was written.")
        return

    result, total = chain.fit_resample(table.view.df), chain.report_
    for name, seconds in zip(job.config.steps, chain.step_seconds_):
        report.add_seconds(name, seconds)
    report.details |= {"steps": [step.to_dict() for step in chain.step_reports_], "recall": total.recall}
    job.report_roles(total.column_roles)
    report.text += map(repr, chain.step_reports_)
    _report_counts(job, total.before, total.after, [])
    samples = chain.chain_context.samples
    counts = RowCounts(read=table.profile.row_count, removed=total.removed, synthetic=total.added)
    publisher.disable_dictionaries(samples[0].list_continuous_columns() if samples else [])
    job.publish_result(publisher, _copy_metadata(result, target_schema), counts)
    grown_class = None
    if sample := find_last_grown_sample(samples):
        with report.time_phase(job.spark, "measure fidelity"), log_and_suppress_errors("The fidelity was not measured"):
            # The stored rows are faster to read than to generate again.
            grown_class = sample.sample_grown_class(publisher.read_published())
            _report_fidelity(job, compare_rows(sample, grown_class))
    if job.config.report.html:
        with report.time_phase(job.spark, "draw"), log_and_suppress_errors("The charts could not be drawn"):
            report.html.append(charts.plot_class_counts(total.before, total.after) + plot_samples(samples, grown_class))
    report.html += [step._repr_html_() for step in chain.step_reports_]


def _copy_metadata(df: DataFrame, target_schema: T.StructType | None) -> DataFrame:
    """Give `df` the format-1 metadata of the target, which a reader may take from any of the files."""
    for field in list_format_1_fields(target_schema or T.StructType()):
        df = df.withMetadata(field.name, field.metadata) if field.name in df.columns else df
    return df


def _publish_unchanged_rows(job: JobContext, publisher: Publisher, df: DataFrame, class_counts: dict[Any, int]) -> None:
    """A slice without a rare row is no fault, and the target must still get its rows."""
    note = f"The slice has only the class {next(iter(class_counts))!r}, so its rows pass through without resampling."
    job.report.details["is_passed_through"] = True
    job.report.summary.append(note)
    _report_counts(job, class_counts, class_counts, [])
    if job.config.dry_run:
        job.report.summary.append("Dry run: nothing was written.")
    else:
        job.publish_result(publisher, df, RowCounts(read=df.count()))


def _report_fidelity(job: JobContext, table: pd.DataFrame) -> None:
    job.report.details["fidelity"] = json.loads(table.to_json(orient="records"))
    if len(table):
        title, worst = "Fidelity of the synthetic rows", table.sort_values(list(table)[1:], ascending=[True, False])
        notes = [f"These are the lowest of {len(table):,} columns."] * (len(table) > _PRINTED_COLUMN_COUNT)
        job.report.text.append(format_text_table(title, worst[:_PRINTED_COLUMN_COUNT], notes))
        job.report.html.append(format_html_table(title, table, []))


def _report_counts(job: JobContext, before: dict[Any, int], after: dict[Any, int], notes: list[str]) -> None:
    table = pd.DataFrame({"class": list(before)})
    for stage, counts in (("before", before), ("after", after)):
        priors = {label: counts.get(label, 0) / max(1, sum(counts.values())) for label in before}
        table[stage] = [counts.get(label, 0) for label in before]
        table[f"fraction {stage}"] = [f"{prior:.2%}" for prior in priors.values()]
        job.report.details |= {f"counts_{stage}": counts, f"priors_{stage}": priors}
    job.report.text.append(format_text_table("Rows by class", table, notes))
    job.report.html.append(format_html_table("Rows by class", table, notes))
