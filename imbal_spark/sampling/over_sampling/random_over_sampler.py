"""Random oversampling."""

from dataclasses import dataclass

from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.sampling.context import ResampleContext
from imbal_spark.sampling.over_sampling.base import OverSampler, SyntheticRows, allocate_base_quotas, explode_base_rows


@dataclass(kw_only=True, eq=False)
class RandomOverSampler(OverSampler):
    """Adds copies of real rows. The numbers of copies within a class differ by at most one.

    >>> df = spark.range(100).selectExpr("id", "int(id < 10) as label")
    >>> sampler = RandomOverSampler(sampling_strategy=0.5)
    >>> sampler.fit_resample(df).where("is_synthetic").count()
    35
    >>> sampler.report_.after
    {0: 90, 1: 45}
    """

    uses_features = False

    def _generate_rows(self, context: ResampleContext, quotas: ClassCounts) -> SyntheticRows:
        table = context.table
        base_rows = table.coalesce_if_small(table.filter_strata(table.rows, quotas.nonempty_strata))
        base_rows = allocate_base_quotas(table, base_rows, quotas, self.random_state)
        return SyntheticRows(explode_base_rows(table, base_rows, quotas.total), quotas, {})
