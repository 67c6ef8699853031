"""The points that the driver has: the small classes, and a sample of the others that is selected by key."""

from dataclasses import dataclass, replace

import numpy as np

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.data.class_counts import ClassCounts, StratumMask
from imbal_spark.neighbors.points import DUPLICATE_COUNT, PRIMARY_HASH, STRATUM
from imbal_spark.runtime.packed_rows import can_collect
from imbal_spark.runtime.sql import build_lookup_sql

SAMPLE_BYTES = 24 << 20
_DRAW_RANGE = 2**40  # a point's draw is its key modulo this, which Spark and NumPy compute alike
_RATES_PER_OCTAVE = 4  # rates are rounded down, so that a sample usually stays sufficient when a few rows are removed


@dataclass(frozen=True)
class SamplingPlan:
    sampling_rates: Array  # by stratum
    complete_strata: StratumMask  # of which all points are collected, whatever their rate

    @staticmethod
    def from_counts(counts: ClassCounts, width: int) -> "SamplingPlan":
        """The complete strata are those that fit on the driver, smallest first. Groups are treated alike."""
        sizes = counts.values.sum(axis=0)
        budget = min(max(20_000, sizes.sum() // 25), SAMPLE_BYTES // (8 * width))
        rates = np.minimum(1, budget / max(1, (sizes > budget / sizes.size).sum()) / np.maximum(sizes, 1))
        rates = 2 ** (np.floor(np.log2(rates) * _RATES_PER_OCTAVE) / _RATES_PER_OCTAVE)
        order = np.argsort(sizes.ravel(), kind="stable")
        is_complete = np.zeros(sizes.size, bool)
        is_complete[order] = [can_collect(row_count, width) for row_count in np.cumsum(sizes.ravel()[order])]
        shape = counts.values.shape
        return SamplingPlan(np.broadcast_to(rates, shape), np.broadcast_to(is_complete.reshape(sizes.shape), shape))

    @property
    def collection_rates(self) -> Array:
        return np.where(self.complete_strata, 1, self.sampling_rates)

    def build_filter_sql(self, key: str) -> str:
        """Return the SQL equivalent of `is_sampled(points, self.collection_rates)` for the SQL `key`."""
        return f"pmod({key}, {_DRAW_RANGE}L) < {build_lookup_sql(self.collection_rates * float(_DRAW_RANGE))}"


def is_sampled(points: Array, rates: Array) -> Array:
    """Return whether each point is in the sample with `rates` by stratum. A lower rate gives a subset."""
    return np.asarray(points[:, PRIMARY_HASH] & (_DRAW_RANGE - 1) < rates.ravel()[points[:, STRATUM]] * _DRAW_RANGE)


@dataclass(frozen=True)
class DriverPoints:
    points: Array  # those that `plan` collects; sorted by key, with duplicates merged
    plan: SamplingPlan

    @property
    def keys(self) -> Array:
        return self.points[:, PRIMARY_HASH]

    def select_sample(self, strata: StratumMask, *, is_uniform: bool = True) -> Array:
        """Return a sample of the nonempty `strata`, which does not depend on the plan's `complete_strata`.

        With `is_uniform`, all of them are sampled at the lowest of their rates.
        """
        rates = self.plan.sampling_rates
        return self.points[is_sampled(self.points, (rates[strata].min(initial=1) if is_uniform else rates) * strata)]

    def try_apply_plan(self, plan: SamplingPlan) -> "DriverPoints | None":
        """Return the points that `plan` collects, or None if some of them may be absent."""
        if (plan.collection_rates > self.plan.collection_rates).any():
            return None
        return DriverPoints(self.points[is_sampled(self.points, plan.collection_rates)], plan)

    def exclude_keys(self, keys: Array) -> "DriverPoints":
        return replace(self, points=self.points[~np.isin(self.keys, keys)])


def compute_point_weights(sample: Array, counts: ClassCounts) -> Array:
    """Return the number of rows that each point represents. A class has the same factor in all groups."""
    sizes = counts.values.sum(axis=0).ravel()
    strata = sample[:, STRATUM] % len(sizes)
    factors = divide_or_default(sizes, np.bincount(strata, sample[:, DUPLICATE_COUNT], len(sizes)))
    return np.asarray(sample[:, DUPLICATE_COUNT] * factors[strata])
