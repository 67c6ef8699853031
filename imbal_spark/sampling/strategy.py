"""Resolves `sampling_strategy` to classes and row counts. Counts are per group; the minority is the whole table's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.profile import TableProfile
from imbal_spark.errors import ImbalSparkError, check_choice, check_integer, check_number, find_class_index

Strategy = str | float | Mapping[Any, int] | Sequence[Any] | Callable[[dict[Any, int]], Mapping[Any, int]]
MAX_GROWTH = 50
# A class is stray if a class other than the majority is this many times as large: with few rows, and with any number.
_MAX_STRAY_ROWS, _FEW_ROWS_RATIO, _STRAY_RATIO = 9, 10, 1000


def validate_strategy(strategy: Strategy, sampling_type: str) -> None:
    """Make the checks that need no table. `sampling_type` is "over", "under" or "clean"."""
    if isinstance(strategy, str):
        single_class = "minority" if sampling_type == "over" else "majority"
        check_choice("sampling_strategy", strategy, ("auto", single_class, "not minority", "not majority", "all"))
    elif isinstance(strategy, list | tuple):
        return
    elif sampling_type == "clean":
        raise ImbalSparkError(
            f"A cleaning sampler has no target counts, so sampling_strategy={strategy!r} does not apply. "
            'Pass a string such as "auto", or a list of the classes to clean.'
        )
    elif isinstance(strategy, Mapping):
        for label, count in strategy.items():
            check_integer(f"sampling_strategy[{label!r}]", count, 0, 10**15)
    elif not callable(strategy):
        check_number("sampling_strategy, as a ratio of minority to majority,", strategy, 0, 1, excludes_minimum=True)


@dataclass(frozen=True)
class StrategyResolver:
    classes: list[Any]
    minority_index: int
    majority_index: int
    stray_sizes: dict[int, int] = field(default_factory=dict)  # by class index
    smallest_regular_index: int = 0  # of the classes that are not stray

    @staticmethod
    def from_profile(profile: TableProfile, removed_counts: Array | int = 0) -> "StrategyResolver":
        """Rank the classes by their weighted real rows, less `removed_counts`. Their original sizes break ties."""
        sizes, original_sizes = (
            c.real_by_class.astype(np.float32) for c in (profile.restored_sizes, profile.original_sizes)
        )
        sort_keys = list(zip((sizes - removed_counts).tolist(), original_sizes.tolist()))
        stray_sizes = find_stray_classes(profile.classes, sizes)
        regular_index = min((i for i in range(len(sizes)) if i not in stray_sizes), key=sort_keys.__getitem__)
        minority_index, majority_index = sort_keys.index(min(sort_keys)), sort_keys.index(max(sort_keys))
        return StrategyResolver(profile.classes, minority_index, majority_index, stray_sizes, regular_index)

    def select_target_classes(self, strategy: Strategy, sampling_type: str) -> Array:
        """Return a mask of the classes that may change."""
        indices = np.arange(len(self.classes))
        if isinstance(strategy, list | tuple):
            return np.isin(indices, [find_class_index(label, self.classes, "sampling_strategy") for label in strategy])
        is_minority = indices == self.minority_index
        if self.minority_index in self.stray_sizes:  # a stray label must not expose the rare class to cleaning
            is_minority = np.isin(indices, [*self.stray_sizes, self.smallest_regular_index])
        masks = {
            "minority": indices == self.minority_index,
            "majority": indices == self.majority_index,
            "not minority": ~is_minority,
            "not majority": indices != self.majority_index,
            "all": indices >= 0,
        }
        return masks.get(str(strategy), masks["not majority" if sampling_type == "over" else "not minority"])

    def count_rows_to_add(self, strategy: Strategy, counts: ClassCounts) -> Array:
        """Return the number of synthetic rows to generate, by group and class. Only real rows can be parents."""
        current = counts.by_group_and_class
        added = np.maximum(self._compute_target_counts(strategy, "over", current) - current, 0) * (counts.real > 0)
        if (result_count := counts.total + int(added.sum())) > MAX_GROWTH * counts.total and isinstance(
            strategy, str | Real
        ):
            raise ImbalSparkError(
                f"sampling_strategy={strategy!r} would grow {counts.total:,} rows in {len(self.classes):,} classes to "
                f"{result_count:,}, over {MAX_GROWTH} times as many. Check label_col, use a smaller ratio, or pass a "
                "dict with the count of each class."
            )
        return added

    def count_rows_to_keep(self, strategy: Strategy, counts: ClassCounts) -> ClassCounts:
        """Return the counts after undersampling. Real and synthetic rows are kept at the same rate."""
        current = counts.by_group_and_class
        kept = np.minimum(self._compute_target_counts(strategy, "under", current), current)
        synthetic = (kept.astype(object) * counts.synthetic // np.maximum(current, 1)).astype(np.int64)
        return ClassCounts.from_parts(kept - synthetic, synthetic)

    def _compute_target_counts(self, strategy: Strategy, sampling_type: str, counts: Array) -> Array:
        """`counts` and the result are [group, class]. A group that lacks the reference class is unchanged."""
        if callable(strategy):
            strategy = strategy(dict(zip(self.classes, counts.sum(axis=0).tolist())))
            if not isinstance(strategy, Mapping):
                raise ImbalSparkError(f"A callable sampling_strategy must return a dict of counts, not {strategy!r}.")
            validate_strategy(strategy, sampling_type)
        reference_counts = counts[:, self.majority_index if sampling_type == "over" else self.minority_index, None]
        if isinstance(strategy, Mapping):
            targets = counts.copy()
            for label, count in strategy.items():
                targets[:, find_class_index(label, self.classes, "sampling_strategy")] = count
            return np.where(reference_counts > 0, targets, counts)
        if sampling_type == "under" and self.minority_index in self.stray_sizes:
            labels = ", ".join(f"{self.classes[i]!r} ({n:,} row{'s' * (n != 1)})" for i, n in self.stray_sizes.items())
            raise ImbalSparkError(
                f"sampling_strategy={strategy!r} would let stray labels set the size of every other class: {labels}. "
                "Correct or filter those rows, or pass a dict with the count of each class."
            )
        ratio = _to_exact_fraction(float(strategy)) if isinstance(strategy, Real) else Fraction(1)
        if sampling_type == "over":
            targets = counts.max(axis=1, keepdims=True).astype(object) * ratio.numerator // ratio.denominator
        else:
            targets = np.minimum(reference_counts.astype(object) * ratio.denominator // ratio.numerator, 2**62)
        is_target = self.select_target_classes(strategy, sampling_type) & (reference_counts > 0)
        return np.where(is_target, targets, counts).astype(np.int64)


def find_stray_classes(classes: list[Any], sizes: Array) -> dict[int, int]:
    """Return, by index, the sizes of the classes that are tiny beside a rare class, or are misspellings of another."""
    if len(classes) < 3:
        return {}
    second_size = np.sort(sizes)[-2]
    is_stray = sizes * np.where(sizes <= _MAX_STRAY_ROWS, _FEW_ROWS_RATIO, _STRAY_RATIO) <= second_size
    spellings = np.array([str(label).strip().casefold() for label in classes])
    is_stray |= ((spellings[:, None] == spellings) & (_FEW_ROWS_RATIO * sizes[:, None] <= sizes)).any(axis=1)
    return {int(index): round(float(sizes[index])) for index in np.flatnonzero(is_stray & (sizes > 0))}


def _to_exact_fraction(ratio: float) -> Fraction:
    """Read `ratio` as a small fraction or as its shortest decimal: 1/3 of 300 is 100, and 0.29 of 100 is 29."""
    small_fraction = Fraction(ratio).limit_denominator(10**6)
    return small_fraction if float(small_fraction) == ratio else Fraction(repr(ratio))
