"""Tomek links (Tomek, 1976)."""

from dataclasses import dataclass

from imbal_spark.arrays import Array
from imbal_spark.sampling.context import ResampleContext
from imbal_spark.sampling.under_sampling.cleaning import CleaningSampler, Removal


@dataclass(kw_only=True, eq=False)
class TomekLinks(CleaningSampler):
    """Removes rows that form a link: two rows of different classes, each strictly the other's nearest (Tomek, 1976).

    >>> df = spark.createDataFrame([(0.0, 1), (0.1, 0), (5.0, 0), (6.0, 0), (7.0, 0)], "x double, label int")
    >>> sampler = TomekLinks()
    >>> sorted(row.x for row in sampler.fit_resample(df).collect())
    [0.0, 5.0, 6.0, 7.0]
    >>> sampler.removed_rows_.select("x", "removed_by", "removal_neighbor.x").collect()
    [Row(x=0.1, removed_by='TomekLinks', x=0.0)]
    """

    def _find_removal(self, context: ResampleContext, target_classes: Array) -> Removal:
        search = context.search
        links = search.find_mutual_nearest(different_class=True)
        return Removal.from_rows(search, links.select_strata(search.counts.select_classes(target_classes)))
