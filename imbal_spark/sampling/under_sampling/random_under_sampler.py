"""Random undersampling."""

from dataclasses import dataclass

from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.data.ranking import HAS_QUOTA_SQL, add_cumulative_weight, allocate_quota, find_key_limits
from imbal_spark.runtime.sql import build_lookup_sql
from imbal_spark.sampling.context import ResampleContext
from imbal_spark.sampling.under_sampling.base import RowSelection, UnderSampler, add_unchanged_rows


@dataclass(kw_only=True, eq=False)
class RandomUnderSampler(UnderSampler):
    """Keeps an exact number of random rows of each class. Duplicate rows are kept in proportion to their number.

    >>> df = spark.range(100).selectExpr("id", "int(id < 10) as label")
    >>> sampler = RandomUnderSampler(sampling_strategy=0.5, weight_col="sample_weight")
    >>> sampler.fit_resample(df).groupBy("label", "sample_weight").count().sort("label").collect()
    [Row(label=0, sample_weight=4.5, count=20), Row(label=1, sample_weight=1.0, count=10)]
    """

    uses_features = False
    is_random = True

    def _select_from_strata(self, context: ResampleContext, strata: StratumMask, targets: ClassCounts) -> RowSelection:
        table, sizes = context.table, context.table.counts.keep_strata(strata).values
        keyed_rows = table.view.add_random_key(table.rows, self.random_state)
        # Without duplicates, the rows with the lowest keys are a random sample, and a filter selects them.
        if table.has_serial_key and (limits := find_key_limits(keyed_rows, sizes, targets.values)) is not None:
            is_kept = f"coalesce(imbal_random_key <= {build_lookup_sql(limits)}, true)"
            return RowSelection(keyed_rows.where(is_kept), targets, lambda: keyed_rows.where(f"not {is_kept}"))
        ranked = add_cumulative_weight(table.coalesce_if_small(table.filter_strata(keyed_rows, strata)), sizes)
        if table.has_serial_key:
            is_kept = f"imbal_cumulative_weight < {build_lookup_sql(targets.values)}"
        else:
            ranked, is_kept = allocate_quota(ranked, targets.values, table.counts.values), HAS_QUOTA_SQL
        kept_rows = add_unchanged_rows(table, strata, ranked.where(is_kept))
        return RowSelection(kept_rows, targets, lambda: ranked.where(f"not ({is_kept})"))
