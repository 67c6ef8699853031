"""The role of each column of a table, with its features and its reason, as users see it and as models store it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from imbal_spark.reporting.tables import format_html_table

FEATURE_ROLES = ("numeric", "categorical", "sequence", "time", "text")
_MAX_PLAIN_FEATURES = 30  # in the printed table


@dataclass(frozen=True)
class ColumnRole:
    """How one column, or one field of a struct, is used.

    Attributes:
        role: "numeric", "categorical", "sequence", "time" or "text" for a feature. Otherwise "label", "key", "entity",
            "group", "weight", "struct" or "passthrough".
        reason: The parameter, the type or the values that determined the role.
        features: The features that are derived from the column.
        is_probable_leak: Whether the column alone nearly determines the label.
        null_fraction: The fraction of nulls in a sample of a feature, or None if it was not measured.
    """

    role: str
    reason: str
    features: list[str] = field(default_factory=list)
    is_probable_leak: bool = False
    null_fraction: float | None = None


class ColumnRoleTable(dict[str, ColumnRole]):
    """A `ColumnRole` by column name, in which a field of a struct is named "column.field". It prints as a table.

    Args:
        roles: The roles by name.
    """

    def __init__(self, roles: Mapping[str, ColumnRole] | None = None) -> None:
        super().__init__(roles or {})

    @property
    def probable_leaks(self) -> list[str]:
        """The features that alone nearly determine the label."""
        return [name for name, column in self.items() if column.is_probable_leak]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return the roles as JSON values."""
        return {name: asdict(column) for name, column in self.items()}

    def list_warnings(self) -> list[str]:
        """Return a message for each probable leak."""
        return [
            f'"{name}" is a probable leak: it alone nearly determines the label. If it is not known at the time of '
            "scoring, add it to exclude_cols."
            for name in self.probable_leaks
        ]

    def _build_content(self) -> tuple[pd.DataFrame, list[str]]:
        plain = [name for name, column in self.items() if column.features == [name] and not column.is_probable_leak]
        omitted, rows = set(plain[_MAX_PLAIN_FEATURES:]), []
        for name, column in self.items():
            if name not in omitted:
                derived = "" if column.features in ([], [name]) else f": {', '.join(column.features)}"
                rows.append((name, column.role, column.reason + derived))
        notes = [f"{len(omitted):,} more columns are features as they are."] * bool(omitted)
        return pd.DataFrame(rows, columns=["column", "role", "reason"]), notes + self.list_warnings()

    def __repr__(self) -> str:
        table, notes = self._build_content()
        width = max(map(len, table.column), default=0)
        lines = [f"{name:{width}}  {role:11}  {reason}" for name, role, reason in table.itertuples(index=False)]
        return "\n  ".join(["Column roles", *lines, *notes])

    def _repr_html_(self) -> str:
        return format_html_table("Column roles", *self._build_content())
