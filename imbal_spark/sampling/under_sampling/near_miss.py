"""NearMiss (Mani and Zhang, 2003)."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.data.ranking import add_cumulative_weight
from imbal_spark.errors import ImbalSparkError
from imbal_spark.neighbors.search import NeighborBatch, NeighborSearch, PointSample, RowSet
from imbal_spark.runtime.frames import create_long_frame
from imbal_spark.runtime.packed_rows import can_collect
from imbal_spark.runtime.sql import build_lookup_sql
from imbal_spark.sampling.base import define_param
from imbal_spark.sampling.context import ResampleContext
from imbal_spark.sampling.under_sampling.base import RowSelection, UnderSampler, add_unchanged_rows


@dataclass(kw_only=True, eq=False)
class NearMiss(UnderSampler):
    """Keeps rows by the sum of their distances to the nearest minority rows (Mani and Zhang, 2003).

    The kept rows do not represent their class, so a model cannot be calibrated on them. Pass this sampler to a
    `ResampledClassifier`, which calibrates on rows that were not resampled.

    >>> df = spark.range(100).selectExpr("double(id * id) as x", "int(id < 10) as label")
    >>> sampler = NearMiss()
    >>> _ = sampler.fit_resample(df)
    >>> sampler.report_.after
    {0: 10, 1: 10}
    """

    version: int = define_param(
        1, "1 keeps the nearest rows. 3 keeps the farthest of the candidates, which may be fewer than the target."
    )
    n_neighbors: int = define_param(3, "The number of minority rows whose distances are summed.")
    n_neighbors_ver3: int = define_param(3, "For version 3, the number of candidates around each minority row.")

    has_exact_counts = False
    is_random = False

    def validate_params(self, schema: T.StructType | None = None) -> None:
        super().validate_params(schema)
        if self.version not in (1, 3):
            raise ImbalSparkError(
                f"NearMiss supports versions 1 and 3, not {self.version!r}. Version 2 needs the farthest neighbors, "
                "which LSH does not find."
            )

    def _select_from_strata(self, context: ResampleContext, strata: StratumMask, targets: ClassCounts) -> RowSelection:
        search, sign = context.search, 1 if self.version == 1 else -1
        minority = search.counts.select_class(context.resolver.minority_index)
        candidates = self._find_candidates(search, strata, minority) if self.version == 3 else None
        neighbors = search.find_neighbors(strata, minority, self.n_neighbors, query_rows=candidates)

        def compute_sort_keys(batch: NeighborBatch) -> Array:
            distance_sums = np.where(batch.is_present, np.sqrt(batch.squared_distances), 0).sum(axis=1)
            return sign * (distance_sums.view(np.int64) >> 12)  # the bits of a positive float sort like its value

        sort_keys = neighbors.compute_columns(["sort_key"], compute_sort_keys).materialize_rows(context.store)
        return _keep_lowest(context, strata, sort_keys, targets)

    def _find_candidates(self, search: NeighborSearch, strata: StratumMask, minority: StratumMask) -> RowSet:
        """Return the `n_neighbors_ver3` nearest rows of each minority row, in each class of `strata`."""
        class_strata = (
            strata & search.counts.select_class(int(i)) for i in np.flatnonzero(ClassCounts(strata).by_class)
        )
        results = (search.find_neighbors(minority, references, self.n_neighbors_ver3) for references in class_strata)
        row_sets = (result.select_rows(neighbors=lambda batch: batch.is_present).select_columns() for result in results)
        return reduce(RowSet.union_rows, (rows.materialize_rows(search.store) for rows in row_sets))


def _keep_lowest(
    context: ResampleContext, strata: StratumMask, sort_keys: RowSet, targets: ClassCounts
) -> RowSelection:
    """Keep the `targets` rows with the lowest `sort_key`. The limit may fall inside a set of duplicate rows."""
    table, available = context.table, sort_keys.count_by_stratum(context.table.counts)
    is_short = ClassCounts(available.values < targets.values).by_group_and_class > 0
    context.add_note(is_short, "there are fewer candidates than the target count, so all of them are kept")
    ranked = add_cumulative_weight(
        sort_keys.to_frame(),
        available.values,
        sort_key="imbal_sort_key",
        weight="imbal_duplicate_count",
        bin_shift=32,
        tie_breaker="imbal_key",
        limits=targets.values,
    )
    quotas = ranked.selectExpr(
        "imbal_key", f"{build_lookup_sql(targets.values)} - imbal_cumulative_weight as imbal_quota"
    )
    quotas = quotas.where("imbal_quota > 0").hint("broadcast" if can_collect(targets.total, 8) else "merge")
    rows = table.coalesce_if_small(table.filter_strata(context.search.rows, strata))

    def filter_rows(is_kept: bool) -> DataFrame:
        joined = rows.join(quotas, "imbal_key", "inner" if is_kept else "left")
        duplicate_number = "row_number() over (partition by imbal_key order by imbal_random_key) as imbal_number"
        numbered = table.view.add_random_key(joined, context.search_params.random_state).selectExpr(
            "*", duplicate_number
        )
        return numbered.where(f"(imbal_number <= coalesce(imbal_quota, 0)) = {is_kept}")

    def flag_removed_rows(sample: PointSample) -> Array:
        keys = create_long_frame(table.spark, imbal_key=sample.keys)
        kept_keys = [row[0] for row in keys.join(quotas, "imbal_key", "left_semi").collect()]
        return np.asarray(strata.ravel()[sample.strata] & ~np.isin(sample.keys, kept_keys))

    kept_counts = ClassCounts(np.minimum(available.values, targets.values))
    kept_rows = add_unchanged_rows(table, strata, filter_rows(True))
    return RowSelection(kept_rows, kept_counts, lambda: filter_rows(False), flag_removed_rows=flag_removed_rows)
