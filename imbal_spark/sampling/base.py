"""What every sampler shares: its parameters, its entry point and its fitted attributes."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS, ColumnParams
from imbal_spark.data.column_types import to_spark_frame
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.errors import ImbalSparkError, check_integer, create_unknown_name_error
from imbal_spark.neighbors.search import MAX_NEIGHBORS, SEARCH_PARAM_DOCS, SearchParams
from imbal_spark.runtime.intermediate_store import SCRATCH_DIR_DOC, IntermediateStore
from imbal_spark.runtime.progress import track_phase
from imbal_spark.sampling.context import ChainContext, ResampleContext, ResampleResult
from imbal_spark.sampling.fidelity import measure_fidelity
from imbal_spark.sampling.report import SamplerReport
from imbal_spark.sampling.step_sample import StepSample
from imbal_spark.sampling.strategy import Strategy, StrategyResolver, validate_strategy
from imbal_spark.signatures import insert_param_docs

Value = TypeVar("Value")


def define_param(default: Value, doc: str) -> Value:
    """Return a dataclass field whose `doc` appears in the docstring of the class and of its subclasses."""
    return field(default=default, metadata={"doc": doc})


@dataclass(kw_only=True, eq=False)
class Sampler:
    """The base class of all samplers."""

    label_col: str = define_param("label", COLUMN_PARAM_DOCS["label_col"])
    feature_cols: Sequence[str] | None = define_param(None, COLUMN_PARAM_DOCS["feature_cols"])
    categorical_cols: Sequence[str] | None = define_param(None, COLUMN_PARAM_DOCS["categorical_cols"])
    exclude_cols: Sequence[str] | None = define_param(None, COLUMN_PARAM_DOCS["exclude_cols"])
    id_col: str | None = define_param(None, f"{COLUMN_PARAM_DOCS['id_col']} Synthetic rows get new keys in it.")
    group_cols: Sequence[str] | None = define_param(None, "Each group of these columns is resampled separately.")
    sampling_strategy: Strategy = define_param(
        "auto",
        'The classes to resample: "auto", "minority", "majority", "not minority", "not majority", "all" or a list of '
        "labels. Except for a cleaning sampler, also the ratio of minority to majority rows, a dict of row counts by "
        "label, or a function from the current counts to such a dict.",
    )
    column_roles: Mapping[str, str] | None = define_param(None, COLUMN_PARAM_DOCS["column_roles"])
    metric: str = define_param("euclidean", SEARCH_PARAM_DOCS["metric"])
    scale: str | None = define_param("standard", SEARCH_PARAM_DOCS["scale"])
    recall: float = define_param(0.99, SEARCH_PARAM_DOCS["recall"])
    random_state: int = define_param(0, SEARCH_PARAM_DOCS["random_state"])
    scratch_dir: str | None = define_param(None, SCRATCH_DIR_DOC)

    sampling_type: ClassVar[str]  # "over", "under" or "clean"
    uses_features: ClassVar[bool] = True
    has_exact_counts: ClassVar[bool] = True  # whether `estimate_counts` gives the counts of the result

    def __init_subclass__(cls) -> None:
        declared = {f.name: f for f in fields(cls)} | {n: f for n, f in vars(cls).items() if isinstance(f, Field)}
        cls.__doc__ = insert_param_docs(cls.__doc__, {n: f.metadata["doc"] for n, f in declared.items() if f.metadata})

    def __new__(cls, *args: Any, **params: Any) -> Self:
        sampler = super().__new__(cls)
        sampler.explicit_params = set(params)
        return sampler

    def __post_init__(self) -> None:
        self.explicit_params: set[str]  # the parameters that were passed, even with their default values
        self.chain_context: ChainContext | None = None
        self._resources = ExitStack()

    def fit_resample(self, df: DataFrame, y: None = None) -> DataFrame:
        """Return the resampled table, and set `report_` (a `SamplerReport`) and `removed_rows_`.

        The result is lazy and reads `df` again, so `df` must not change while it is in use.

        Args:
            df: A Spark DataFrame or a pandas-on-Spark frame, with the features and the label.
            y: Must be None, because the label is the column `label_col` of `df`.
        """
        if y is not None:
            raise ImbalSparkError(
                f"fit_resample takes one Spark DataFrame that contains the label, not (X, y). Call "
                f'{type(self).__name__}(label_col="label").fit_resample(spark.createDataFrame(X.assign(label=y))).'
            )
        df = to_spark_frame(df)
        self.validate_params(df.schema)
        context = self.chain_context or ChainContext()
        with track_phase(df.sparkSession, type(self).__name__):
            return context.run_sampler(partial(self._run_steps, df, context))

    @property
    def removed_rows_(self) -> DataFrame:
        """The rows that the last `fit_resample` removed, as a lazy DataFrame with two more columns.

        `removed_by` is the class name of the sampler that removed the row. For a cleaning sampler, `removal_neighbor`
        is a struct with the row of another class that caused the removal.
        """
        return self._build_removed_rows()

    def release(self) -> None:
        """Free the intermediate results of `fit_resample`. Use its result and `removed_rows_` first."""
        self._resources.close()

    def get_params(self, deep: bool = False) -> dict[str, Any]:
        """Return the parameters by name. `deep` is accepted for scikit-learn's `clone`, and has no effect."""
        return {f.name: getattr(self, f.name) for f in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Set `params`, and return this sampler."""
        for name, value in params.items():
            if name not in self.get_params():
                raise create_unknown_name_error(f"parameter of {type(self).__name__}:", name, self.get_params())
            setattr(self, name, value)
        self.explicit_params = self.explicit_params | set(params)
        return self

    def clone(self, **params: Any) -> Self:
        """Return an unfitted copy with `params` changed."""
        sampler = type(self).__new__(type(self))
        is_fitted = re.compile(r".*_|_build_removed_rows").fullmatch
        vars(sampler).update({name: value for name, value in vars(self).items() if not is_fitted(name)})
        Sampler.__post_init__(sampler)
        return sampler.set_params(**params)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the parameters to `path`, from which `load_model` reads them."""
        from imbal_spark.ml.persistence import ModelWriter

        ModelWriter(self).save(os.fspath(path))

    @classmethod
    def load(cls, path: str, trusted: bool = False) -> Self:
        """Load a sampler that `save` wrote. `trusted` is as for `load_model`."""
        from imbal_spark.ml.persistence import load_instance

        return load_instance(cls, path, trusted)

    def fit(self, *_: Any) -> NoReturn:
        """Refuse the use as a Pipeline stage, which would also resample the rows that the pipeline scores."""
        raise ImbalSparkError(
            f"{type(self).__name__} cannot be a Pipeline stage. Use ResampledClassifier({type(self).__name__}(), "
            "classifier) as the last stage, or call fit_resample(df)."
        )

    copy = fit  # a validator copies a pipeline's stages before it fits them

    def get_explicit_params(self) -> dict[str, Any]:
        """Return the parameters that were passed, or that differ from their defaults."""
        defaults = {f.name: f.default for f in fields(self)}
        return {n: value for n, value in self.get_params().items() if n in self.explicit_params or value != defaults[n]}

    def list_steps(self) -> list["Sampler"]:
        """Return the single samplers that this one runs, in order."""
        return [self]

    def validate_params(self, schema: T.StructType | None = None) -> None:
        """Make every check that reads no rows."""
        SearchParams(self.scale, self.recall, self.random_state, self.metric)
        validate_strategy(self.sampling_strategy, self.sampling_type)
        for name, value in self.get_params().items():
            if "_neighbors" in name:
                check_integer(name, value, 1, MAX_NEIGHBORS)
            elif name.endswith("_col") and not isinstance(value, str) and (value is not None or name == "label_col"):
                raise ImbalSparkError(f"{name} must be the name of a column, not {value!r}.")
        if schema is not None:
            self._build_column_params(schema).validate_schema(schema)

    def profile_input(self, df: DataFrame, context: ChainContext) -> ProfiledTable:
        """Return the profile of `df`. An oversampler derives it from that of a large table that was just cleaned."""
        if context.last_table and context.last_table.view.df is df:
            return context.last_table
        self._resources.callback(context.row_cache.release)
        params, is_over_sampler = self._build_column_params(df.schema), self.sampling_type == "over"
        points = context.find_remaining_points(df) if is_over_sampler and self.uses_features else None
        if points and not points.is_local and replace(points.table.view.params, weight_col=None) == params:
            is_reweighted = bool(context.last_result and context.last_result.is_reweighted)
            context.last_table = points.table.describe_subset(df, points.counts, is_reweighted)
            return context.last_table
        is_source = not context.is_last_result(df)
        context.last_table = profile_table(
            df,
            params,
            infers_features=self.uses_features,
            store=self._resources.enter_context(IntermediateStore(self.scratch_dir)) if is_source else None,
            known_columns=context.known_columns,
            cache=context.row_cache if is_source else None,
        )
        context.last_table.profile.require_classes(self.label_col)
        return context.last_table

    def estimate_counts(self, resolver: StrategyResolver, counts: ClassCounts) -> ClassCounts:
        """Return the counts of the result, as far as they are known without a search."""
        resolver.select_target_classes(self.sampling_strategy, self.sampling_type)
        return counts

    def add_output_columns(self, df: DataFrame) -> DataFrame:
        """Return `df` with the columns that `fit_resample` adds, as they are in a row that it leaves unchanged."""
        raise NotImplementedError

    def _build_column_params(self, schema: T.StructType) -> ColumnParams:
        params = {name: value for name, value in self.get_params().items() if hasattr(ColumnParams, name)}
        # A weight column that does not exist yet is an output.
        return ColumnParams(
            **{name: value for name, value in params.items() if name != "weight_col" or value in schema.names}
        )

    def _run_steps(self, df: DataFrame, chain_context: ChainContext) -> DataFrame:
        table = self.profile_input(df, chain_context)
        store = self._resources.enter_context(IntermediateStore(self.scratch_dir))
        search_params = SearchParams(self.scale, self.recall, self.random_state, self.metric)
        result = self._resample_table(context := ResampleContext(table, search_params, store, chain_context))
        self.report_, name = self._build_report(context, result), type(self).__name__
        if search := context.prepared_search:
            sample = StepSample(search.get_sample(), result.counts - table.counts, result.flag_removed_rows)
            chain_context.samples.append(sample)
            self.report_ = replace(self.report_, measure_fidelity=partial(measure_fidelity, sample, result.df))
        self._build_removed_rows: Callable[[], DataFrame] = lambda: _format_removed_rows(
            table, result.select_removed_rows(), name
        )
        chain_context.known_columns, chain_context.last_result = table.known_columns, result
        return result.df

    def _resample_table(self, context: ResampleContext) -> ResampleResult:
        raise NotImplementedError

    def _build_report(self, context: ResampleContext, result: ResampleResult) -> SamplerReport:
        table, counts, change = context.table, result.counts, result.counts - context.table.counts
        before, after = table.profile.format_counts(table.counts), table.profile.format_counts(counts)
        if counts.group_count > 1 and (incomplete_count := (table.counts.by_group_and_class == 0).any(axis=1).sum()):
            context.notes.append(
                f"{incomplete_count:,} of {counts.group_count:,} groups lack a class, which is not resampled there."
            )
        return SamplerReport(
            type(self).__name__,
            before=before,
            after=after,
            added=int(np.maximum(change.values, 0).sum()),
            removed=int(np.maximum(-change.values, 0).sum()),
            real_minority_removed=int(-change.real_by_class[context.resolver.minority_index]),
            null_labels=table.profile.null_label_count,
            groups=counts.group_count,
            roles=table.roles,
            searches=context.search_reports,
            notes=context.notes,
            column_roles=context.describe_columns(),
        )


def _format_removed_rows(table: ProfiledTable, rows: DataFrame, sampler_name: str) -> DataFrame:
    view = table.view
    if "imbal_cause" not in rows.columns:
        rows = rows.withColumn("imbal_cause", F.when(F.lit(False), view.build_row_struct()))
    if conflicts := {"removed_by", "removal_neighbor"} & set(map(str.lower, view.sql_names)):
        raise ImbalSparkError(f'removed_rows_ adds the column "{min(conflicts)}", which the input has. Rename that.')
    rows = rows.withColumn("imbal_sampler", F.lit(sampler_name))
    return view.restore_column_names(rows, {"removed_by": "imbal_sampler", "removal_neighbor": "imbal_cause"})
