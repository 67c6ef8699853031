"""Computes the number of bags and their sampling rates from the class counts."""

from dataclasses import dataclass, replace

import numpy as np

from imbal_spark.arrays import Array, allocate_max_min_fair, divide_or_default
from imbal_spark.classifiers.base_learners.lightgbm_params import WIDE_FEATURE_COUNT

MAX_BAG_CELLS = 16_000_000
# By default, a bag has up to this multiple of the rarest class's rows from each class, or up to this many if more.
_MAJORITY_MULTIPLE, _MAJORITY_ROWS = 10, 20_000
_MEDIUM_ROWS, _LARGE_ROWS = 15_000, 40_000  # larger bags vary less, so fewer are needed
_MIN_ROWS_FOR_OOB = 5  # a class with fewer rows is in every bag
_MIN_SAMPLED_ROWS = 20  # of each class, so that random sampling does not omit it


@dataclass(frozen=True)
class BagSamplingPlan:
    """Each array has one element per class."""

    bag_count: int
    oob_bags_per_row: int  # the number of bags for which a row is out-of-bag (OOB)
    has_oob_rows: Array
    sampling_rates: Array  # the probability that a row is sampled into a bag for which it is not OOB
    oob_sampling_rates: Array  # the probability that a row is scored by the bags for which it is OOB
    rows_per_bag: Array  # expected

    @property
    def is_large(self) -> bool:
        return bool(self.rows_per_bag.sum() > _LARGE_ROWS)

    @staticmethod
    def from_class_counts(
        counts: Array,
        bag_count: int | None,
        sampling_ratio: float | None,
        max_rows: int,
        feature_count: int,
        is_smooth: bool = True,
    ) -> "BagSamplingPlan":
        """`sampling_ratio` is that of the rarest class to each other class in a bag of at most `max_rows` rows.

        0 samples all classes at the same rate. None selects the default, for `bag_count` too. `is_smooth` is false
        if one bag's scores may be coarse, as those of a single tree or a hard vote are.
        """
        minority_count, min_counts = max(1, counts[counts > 0].min()), np.minimum(counts, _MIN_SAMPLED_ROWS)
        if sampling_ratio == 0:
            targets = counts * min(1, max_rows / counts.sum())
        elif sampling_ratio:
            targets = np.minimum(counts, minority_count / sampling_ratio)
            targets = targets * min(1, max_rows / targets.sum())
        else:
            targets = np.minimum(counts, max(_MAJORITY_MULTIPLE * minority_count, _MAJORITY_ROWS))
            targets = allocate_max_min_fair(targets, max_rows)
        targets = np.maximum(targets, min_counts)
        training_cost = targets.sum() * max(1, len(counts) / 4, feature_count / WIDE_FEATURE_COUNT)
        default_count = 10 if training_cost <= _MEDIUM_ROWS else 4 if training_cost > _LARGE_ROWS and is_smooth else 6
        # One bag's scores can stand for those of the vote in calibration only if they are similar to them.
        oob_bags_per_row = 1 if is_smooth and not bag_count and default_count < 10 else min(2, (bag_count or 4) // 2)
        bag_count = bag_count or default_count
        has_oob_rows = (counts >= _MIN_ROWS_FOR_OOB) & (oob_bags_per_row > 0)
        available_counts = counts * (1 - has_oob_rows * oob_bags_per_row / bag_count)
        if sampling_ratio:
            targets = np.maximum(targets * (1 - oob_bags_per_row / bag_count), min_counts)
        rows_per_bag = np.minimum(targets, available_counts)
        oob_counts = allocate_max_min_fair(counts, min(max_rows / 2, 3_000_000 / len(counts)))
        rates, oob_rates = rows_per_bag / np.maximum(available_counts, 1e-9), oob_counts / np.maximum(counts, 1)
        return BagSamplingPlan(bag_count, oob_bags_per_row, has_oob_rows, rates, oob_rates, rows_per_bag)

    def restrict_to_early_rows(self, counts: Array, late_counts: Array) -> "BagSamplingPlan":
        """Return the plan for training on the early rows, in the same class ratio, and scoring the late ones."""
        early_fractions = divide_or_default(counts - late_counts, counts)
        factors = divide_or_default(
            np.full(len(counts), early_fractions[early_fractions > 0].min(initial=1)), early_fractions
        )
        oob_rates = np.minimum(1, self.oob_sampling_rates * divide_or_default(counts, late_counts))
        return replace(self, sampling_rates=self.sampling_rates * factors, oob_sampling_rates=oob_rates)
