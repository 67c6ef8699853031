"""The report of one call of `fit_resample`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from imbal_spark.data.column_roles import ColumnRoles
from imbal_spark.inference.role_table import ColumnRoleTable
from imbal_spark.neighbors.search import SearchReport
from imbal_spark.reporting.tables import format_html_table, format_text_table
from imbal_spark.sampling.fidelity import create_empty_fidelity

_MAX_LISTED_COLUMNS = 20


@dataclass(frozen=True)
class SamplerReport:
    """What a sampler did. It prints as a table, and `to_dict` returns it as JSON values.

    Attributes:
        sampler: The sampler's class name.
        before: The row count of each class in the input.
        after: The row count of each class in the result.
        added: The number of synthetic rows that were generated.
        removed: The number of rows that were removed.
        real_minority_removed: How many of those were real rows of the rarest class.
        null_labels: The number of rows with a null label, which are passed through.
        groups: The number of groups.
        roles: The columns that have each role.
        searches: The execution strategy, the size and the recall of each neighbor search.
        notes: Anything unusual, such as a class with too few rows.
        column_roles: The role of each column, with its features and its reason.
        measure_fidelity: The function that computes `fidelity`.
    """

    sampler: str
    before: dict[Any, int]
    after: dict[Any, int]
    added: int
    removed: int
    real_minority_removed: int
    null_labels: int
    groups: int
    roles: ColumnRoles
    searches: list[SearchReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    column_roles: ColumnRoleTable = field(default_factory=ColumnRoleTable)
    measure_fidelity: Callable[[], pd.DataFrame] = field(default=create_empty_fidelity, compare=False)

    @cached_property
    def fidelity(self) -> pd.DataFrame:
        """How closely each feature of the synthetic rows follows the real rows, in the rarest class that grew.

        `valid_fraction` is the fraction of synthetic values that could occur: a level of a real row, or a whole number
        where the real ones are. `distribution_difference` is the largest difference in the fraction of one level, or
        between the cumulative distributions. The first use samples the result, so it must precede `release`.
        """
        return self.measure_fidelity()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has `fidelity` only if it has been measured, because a DataFrame cannot be pickled."""
        return vars(self) | {"measure_fidelity": create_empty_fidelity}

    @property
    def recall(self) -> float | None:
        """The lowest recall of the searches: 1 if all were exact, None if there was none."""
        return min((search.recall for search in self.searches), default=None)

    def __add__(self, later: "SamplerReport") -> "SamplerReport":
        """Return the report of this step followed by `later`."""
        summed_fields = ("added", "removed", "real_minority_removed", "searches")
        sums = {name: getattr(self, name) + getattr(later, name) for name in summed_fields}
        with_roles = self if self.roles.features else later
        with_synthetic_rows = later if later.added and later.searches else self
        return replace(
            self,
            **sums,
            after=later.after,
            roles=with_roles.roles,
            column_roles=with_roles.column_roles,
            notes=list(dict.fromkeys(self.notes + later.notes)),
            measure_fidelity=with_synthetic_rows.measure_fidelity,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `recall`, with the labels as text."""
        counts = {name: {str(label): n for label, n in getattr(self, name).items()} for name in ("before", "after")}
        values = asdict(replace(self, measure_fidelity=create_empty_fidelity))
        del values["measure_fidelity"]
        return {**values, **counts, "column_roles": self.column_roles.to_dict(), "recall": self.recall}

    def _build_content(self) -> tuple[str, pd.DataFrame, list[str]]:
        table = pd.DataFrame({"class": list(self.before), "before": list(self.before.values())})
        table["after"] = [self.after.get(label, 0) for label in self.before]
        roles = {role.replace("carried", "passed through"): list(names) for role, names in vars(self.roles).items()}
        lines = [
            f"{role}: {', '.join(names[:_MAX_LISTED_COLUMNS])}"
            + f" and {len(names) - _MAX_LISTED_COLUMNS} more (see report_.roles)" * (len(names) > _MAX_LISTED_COLUMNS)
            for role, names in roles.items()
            if names
        ]
        if self.recall is not None:
            is_exact = all(search.exact for search in self.searches)
            lines.append("neighbors: exact" if is_exact else f"neighbors: measured recall {self.recall:.4f}")
        counts = {
            "groups": self.groups * (self.groups > 1),
            "real minority rows removed": self.real_minority_removed,
            "rows with a null label, passed through": self.null_labels,
        }
        lines += [f"{name}: {count:,}" for name, count in counts.items() if count]
        return (
            self.sampler,
            table.assign(change=table["after"] - table["before"]),
            lines + self.notes + self.column_roles.list_warnings(),
        )

    def __repr__(self) -> str:
        return format_text_table(*self._build_content())

    def _repr_html_(self) -> str:
        return format_html_table(*self._build_content())
