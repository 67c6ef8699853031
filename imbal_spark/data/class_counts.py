"""Row counts by group, class and origin, and the encoding of that triple as one integer, the stratum.

A row's origin is real or synthetic. This is the only module that knows the encoding.
"""

from dataclasses import dataclass

import numpy as np

from imbal_spark.arrays import Array

# A boolean array with the shape of `ClassCounts.values`, which selects strata.
StratumMask = Array

STRATA_PER_CLASS = 2
IS_REAL_SQL = "imbal_stratum % 2 = 0"


@dataclass(frozen=True)
class ClassCounts:
    """A row count, or a sum of weights, for each stratum."""

    values: Array  # [group, class, (real, synthetic)]; a stratum is an index into `values.ravel()`

    @staticmethod
    def from_parts(real: Array | int = 0, synthetic: Array | int = 0) -> "ClassCounts":
        """Combine two [group, class] arrays."""
        return ClassCounts(np.stack(np.broadcast_arrays(real, synthetic), axis=2))

    @property
    def real(self) -> Array:
        """[group, class]"""
        return self.values[:, :, 0]

    @property
    def synthetic(self) -> Array:
        """[group, class]"""
        return self.values[:, :, 1]

    @property
    def by_group_and_class(self) -> Array:
        return self.values.sum(axis=2)

    @property
    def by_class(self) -> Array:
        return self.values.sum(axis=(0, 2))

    @property
    def real_by_class(self) -> Array:
        return self.real.sum(axis=0)

    @property
    def total(self) -> int:
        return int(self.values.sum())

    @property
    def group_count(self) -> int:
        return self.values.shape[0]

    @property
    def class_count(self) -> int:
        return self.values.shape[1]

    @property
    def nonempty_strata(self) -> StratumMask:
        return self.values > 0

    @property
    def real_strata(self) -> StratumMask:
        return ClassCounts.from_parts(real=self.real).nonempty_strata

    def select_classes(self, class_mask: Array) -> StratumMask:
        """Return the nonempty strata of `class_mask`, which is indexed by class, or by group and class."""
        return self.nonempty_strata & class_mask[..., None]

    def select_class(self, class_index: int) -> StratumMask:
        return self.select_classes(np.arange(self.class_count) == class_index)

    def keep_strata(self, strata: StratumMask) -> "ClassCounts":
        """Return these counts with 0 outside `strata`."""
        return ClassCounts(self.values * strata)

    def repeat_by_class(self, class_values: Array) -> Array:
        """Return the value of each stratum's class."""
        return np.broadcast_to(class_values[:, None], self.values.shape)

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        return ClassCounts(self.values + other.values)

    def __sub__(self, other: "ClassCounts") -> "ClassCounts":
        return ClassCounts(self.values - other.values)


def build_stratum_sql(group_index: str, class_index: str, is_synthetic: str, class_count: int) -> str:
    return f"({group_index} * {class_count} + {class_index}) * 2 + int({is_synthetic})"


def get_group_class_index(strata: Array) -> Array:
    """Return indices into a raveled [group, class] array. Without groups, they are class indices."""
    return strata // STRATA_PER_CLASS


def is_real_stratum(strata: Array) -> Array:
    return strata % STRATA_PER_CLASS == 0
