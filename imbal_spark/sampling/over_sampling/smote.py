"""SMOTE, and the variants that weight its base rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.column_roles import ColumnParams
from imbal_spark.data.column_types import normalize_column_names
from imbal_spark.data.table import ProfiledTable, is_small_table
from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.runtime.sql import build_lookup_sql
from imbal_spark.sampling.base import define_param
from imbal_spark.sampling.context import ChainContext, ResampleContext
from imbal_spark.sampling.over_sampling.base import OverSampler, SyntheticRows, allocate_base_quotas
from imbal_spark.sampling.over_sampling.interpolation import interpolate_rows

_MAX_FEW_LEVELS = 30


def _select_base_rows(context: ResampleContext, quotas: ClassCounts, k: int) -> DataFrame:
    table, real_counts = context.table, context.table.counts.keep_strata(quotas.nonempty_strata).real
    context.add_note(real_counts == 1, "a single real row, which is copied")
    for count in np.unique(real_counts[(real_counts > 1) & (real_counts <= k)]):
        context.add_note(
            real_counts == count, f"only {count} real rows, so each has {count - 1} neighbors instead of {k}"
        )
    return table.coalesce_if_small(table.filter_strata(context.search.rows, quotas.nonempty_strata))


def _weight_base_rows(
    context: ResampleContext,
    base_rows: DataFrame,
    quotas: ClassCounts,
    k: int,
    compute_weights: Callable[[Array, Array], Array],
) -> tuple[DataFrame, ClassCounts]:
    """Add the integer `imbal_weight`, and return its sums too.

    `compute_weights` takes the number of each row's `k` nearest rows that are of other classes, and their total number.
    """
    counts = context.search.count_neighbor_classes(quotas.nonempty_strata, context.table.counts.nonempty_strata, k)
    weights = counts.select_columns(weight=lambda c: compute_weights(c["other_class_count"], c["neighbor_count"]))
    weights = weights.materialize_rows(context.store)
    sums = weights.select_columns(duplicate_count=lambda c: c["duplicate_count"] * c["weight"]).count_by_stratum(quotas)
    frame = weights.to_frame().select("imbal_key", "imbal_weight")
    frame = frame.hint("merge") if is_small_table(context.table.profile) else weights.packed.add_join_hint(frame)
    return base_rows.join(frame, "imbal_key", "inner"), sums


@dataclass(kw_only=True, eq=False)
class SMOTE(OverSampler):
    """Adds rows between a real row and one of its nearest neighbors of the same class (Chawla et al., 2002).

    Continuous features are interpolated, and whole numbers stay whole. Categories, codes, flags, times and text are
    those of the real row, so that they occur in the same combinations and at the same rates as in its class.

    >>> df = spark.range(100).selectExpr("id", "sin(id) as x", "int(id < 10) as label")
    >>> sampler = SMOTE(sampling_strategy=0.5)
    >>> sampler.fit_resample(df).where("is_synthetic").count()
    35
    >>> sampler.report_.after
    {0: 90, 1: 45}
    """

    k_neighbors: int = define_param(5, "The number of nearest neighbors from which the second parent is drawn.")

    votes_on_categories: ClassVar[bool] = False

    def _generate_rows(self, context: ResampleContext, quotas: ClassCounts) -> SyntheticRows:
        context.prepare_search(quotas.nonempty_strata)
        base_rows = _select_base_rows(context, quotas, self.k_neighbors)
        base_rows = allocate_base_quotas(context.table, base_rows, quotas, self.random_state)
        return interpolate_rows(context.search, base_rows, quotas, self.k_neighbors, votes=self.votes_on_categories)


@dataclass(kw_only=True, eq=False)
class SMOTENC(SMOTE):
    """`SMOTE` in which each category of a synthetic row is its mode among the neighbors, as in the paper."""

    categorical_features: Sequence[str] | str = define_param(
        "auto", 'Column names to add to `categorical_cols`. "auto" adds none.'
    )

    votes_on_categories = True

    def _build_column_params(self, schema: T.StructType) -> ColumnParams:
        params = super()._build_column_params(schema)
        names = [] if self.categorical_features == "auto" else normalize_column_names(self.categorical_features)
        return replace(params, categorical_cols=params.list_columns("categorical_cols") + names)


@dataclass(kw_only=True, eq=False)
class SMOTEN(SMOTE):
    """`SMOTENC` with every feature, numeric ones too, treated as a category. It refuses a continuous one."""

    votes_on_categories = True

    def profile_input(self, df: DataFrame, context: ChainContext) -> ProfiledTable:
        roles = (table := super().profile_input(df, context)).roles
        return replace(table, roles=replace(roles, numeric=[], categorical=roles.numeric + roles.categorical))

    def _generate_rows(self, context: ResampleContext, quotas: ClassCounts) -> SyntheticRows:
        table, (sample, _) = context.table, context.prepare_search(quotas.nonempty_strata).feature_sample
        for name, codes in zip(table.roles.categorical[::-1], sample.T[::-1]):
            level_count = len(np.unique(codes))
            if table.column_roles[name].role == "numeric" and level_count > max(_MAX_FEW_LEVELS, len(codes) / 4):
                raise ImbalSparkError(
                    f'SMOTEN treats every feature as a category, and "{name}" is continuous: {len(codes):,} rows have '
                    f"{level_count:,} distinct values. Use SMOTE, bin the column, or add it to exclude_cols."
                )
        return super()._generate_rows(context, quotas)


@dataclass(kw_only=True, eq=False)
class BorderlineSMOTE(SMOTE):
    """`SMOTE` from the borderline rows only (Han et al., 2005).

    A row is borderline if at least half, but not all, of its `m_neighbors` nearest rows are of other classes. A class
    with no such row gets no synthetic rows.

    >>> df = spark.range(100).selectExpr("sqrt(id) as x", "int(id < 20 and id % 2 = 0) as label")
    >>> sampler = BorderlineSMOTE()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 90, 1: 90}
    """

    m_neighbors: int = define_param(10, "The number of neighbors that determine whether a row is borderline.")
    kind: str = define_param(
        "borderline-1", '"borderline-2" also interpolates toward neighbors of other classes, at most half the distance.'
    )

    has_exact_counts = False

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        check_choice("kind", self.kind, ("borderline-1", "borderline-2"))

    def _generate_rows(self, context: ResampleContext, quotas: ClassCounts) -> SyntheticRows:
        def is_borderline(other_class_counts: Array, neighbor_counts: Array) -> Array:
            return (2 * other_class_counts >= neighbor_counts) & (other_class_counts < neighbor_counts)

        base_rows = _select_base_rows(context, quotas, self.k_neighbors)
        base_rows, weight_sums = _weight_base_rows(context, base_rows, quotas, self.m_neighbors, is_borderline)
        context.add_note((quotas.real > 0) & (weight_sums.real == 0), "no row is borderline, so none was added")
        base_rows = allocate_base_quotas(context.table, base_rows, quotas, self.random_state, weight_sums.values)
        rows = interpolate_rows(
            context.search, base_rows, quotas, self.k_neighbors, same_class=self.kind == "borderline-1"
        )
        return replace(rows, counts=quotas.keep_strata(weight_sums.nonempty_strata))


@dataclass(kw_only=True, eq=False)
class ADASYN(OverSampler):
    """`SMOTE` in which a row's quota is proportional to its number of neighbors of other classes (He et al., 2008).

    The total is exact. If no row of a class has such a neighbor, the quotas are equal.

    >>> df = spark.range(100).selectExpr("sin(id) as x", "int(id < 10) as label")
    >>> sampler = ADASYN()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 90, 1: 90}
    """

    n_neighbors: int = define_param(5, "The number of neighbors, both for the quotas and for the second parent.")

    def _generate_rows(self, context: ResampleContext, quotas: ClassCounts) -> SyntheticRows:
        base_rows = _select_base_rows(context, quotas, k := self.n_neighbors)
        base_rows, weight_sums = _weight_base_rows(context, base_rows, quotas, k, lambda other_counts, _: other_counts)
        separated_strata = quotas.nonempty_strata & ~weight_sums.nonempty_strata
        context.add_note(
            ClassCounts(separated_strata).real, "no row has a neighbor of another class, so the quotas are equal"
        )
        base_rows = base_rows.withColumn(
            "imbal_weight", F.expr(f"imbal_weight + int({build_lookup_sql(separated_strata)})")
        )
        weight_sums += context.table.counts.keep_strata(separated_strata)
        base_rows = allocate_base_quotas(context.table, base_rows, quotas, self.random_state, weight_sums.values)
        return interpolate_rows(context.search, base_rows, quotas, k)
