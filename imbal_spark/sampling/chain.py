"""Runs samplers in sequence. The combined samplers, ResampledClassifier and the rebalance job all use this chain."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError
from imbal_spark.sampling.base import Sampler, define_param
from imbal_spark.sampling.context import ChainContext
from imbal_spark.sampling.strategy import StrategyResolver
from imbal_spark.sampling.under_sampling.base import RECORD_STATE_DOC, WEIGHT_COL_DOC


@dataclass(kw_only=True, eq=False)
class BaseChain(Sampler):
    """A sampler that consists of steps. A step takes from the chain each parameter that it does not set itself."""

    weight_col: str | None = define_param(None, WEIGHT_COL_DOC)
    record_state: bool = define_param(True, RECORD_STATE_DOC)

    def list_steps(self) -> list[Sampler]:
        return [single_step for step in self._configure_steps() for single_step in step.list_steps()]

    def validate_params(self, schema: T.StructType | None = None) -> None:
        for step in self.list_steps():
            step.validate_params(schema)

    def profile_input(self, df: DataFrame, context: ChainContext) -> ProfiledTable:
        self._resources.callback((first_step := self.list_steps()[0]).release)
        return first_step.profile_input(df, context)

    def estimate_counts(self, resolver: StrategyResolver, counts: ClassCounts) -> ClassCounts:
        return reduce(lambda counts, step: step.estimate_counts(resolver, counts), self.list_steps(), counts)

    def add_output_columns(self, df: DataFrame) -> DataFrame:
        return reduce(lambda df, step: step.add_output_columns(df), self.list_steps(), df)

    def _get_given_steps(self) -> Sequence[Sampler]:
        raise NotImplementedError

    def _configure_steps(self) -> list[Sampler]:
        """Return a copy of each step with the chain's parameters. A cleaning step keeps its `sampling_strategy`."""
        shared = {name: value for name, value in self.get_explicit_params().items() if hasattr(BaseChain, name)}
        steps = []
        for step in self._get_given_steps():
            unset = set(step.get_params()) - set(step.get_explicit_params())
            if getattr(step, "sampling_type", None) == "clean":
                unset.discard("sampling_strategy")
            steps.append(step.clone(**{name: value for name, value in shared.items() if name in unset}))
        return steps

    def _run_steps(self, df: DataFrame, chain_context: ChainContext) -> DataFrame:
        steps, self.step_seconds_ = self._configure_steps(), []
        for step in steps:
            self._resources.callback(step.release)
            step.chain_context, start_time = chain_context, time.perf_counter()
            df = step.fit_resample(df)
            self.step_seconds_.append(time.perf_counter() - start_time)
        self.step_reports_ = [step.report_ for step in steps]
        self.report_ = replace(reduce(add, self.step_reports_), sampler=type(self).__name__)
        self._build_removed_rows = lambda: reduce(
            lambda first, second: first.unionByName(second, allowMissingColumns=True), (s.removed_rows_ for s in steps)
        )
        return df


@dataclass(kw_only=True, eq=False)
class SamplerChain(BaseChain):
    """Runs `samplers` in order, each on the result of the previous one. Column roles are inferred once.

    A step takes from the chain each parameter that it does not set itself. The chain runs copies of `samplers`:
    `report_` covers all steps, and `step_reports_` has the report of each.

    >>> df = spark.range(100).selectExpr("sqrt(id) as x", "int(id < 10) as fraud")
    >>> chain = SamplerChain([TomekLinks(), SMOTE(sampling_strategy=0.5)], label_col="fraud")
    >>> _ = chain.fit_resample(df)
    >>> chain.report_.after, chain.removed_rows_.count()
    ({0: 90, 1: 45}, 0)
    """

    samplers: Sequence[Sampler] = field(default=(), kw_only=False, metadata={"doc": "The steps, in order."})

    def _get_given_steps(self) -> Sequence[Sampler]:
        is_list = isinstance(self.samplers, list | tuple)
        if not (is_list and self.samplers and all(isinstance(step, Sampler) for step in self.samplers)):
            raise ImbalSparkError(f"samplers must be a nonempty list of imbal_spark's samplers, not {self.samplers!r}.")
        return self.samplers
