"""The columns that a user names, and the role that each column has as a result."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import types as T

from imbal_spark.data.column_types import (
    SYNTHETIC_COL,
    get_column_type,
    get_feature_type,
    list_nested_fields,
    normalize_column_names,
    reject_case_variant,
)
from imbal_spark.errors import ImbalSparkError, check_choice, create_unknown_name_error
from imbal_spark.inference.role_table import ColumnRole

MAX_FEATURE_WIDTH = 4096
COLUMN_PARAM_DOCS = {
    "label_col": "The class column: integer, whole-valued floating-point, boolean or string.",
    "feature_cols": "The feature columns: numeric, boolean, string, date, timestamp, array, ML vector or struct. A "
    'field of a struct is named "column.field". None infers them.',
    "categorical_cols": "Columns to treat as categories, in addition to strings, booleans and inferred codes.",
    "exclude_cols": "Columns that are never inferred as features.",
    "id_col": "A key column, which is never inferred as a feature.",
    "column_roles": 'Roles by column name, which override the inferred ones: "numeric", "categorical", "sequence", '
    '"time", "text", "key", "entity" or "passthrough".',
}
# The feature types that each role accepts. None is any type.
_ROLE_TYPES: dict[str, tuple[str, ...] | None] = {
    "numeric": ("number",),
    "categorical": None,
    "sequence": ("sequence",),
    "time": ("time",),
    "text": ("category",),
    "key": ("number", "category"),
    "entity": ("number", "category", "time"),
    "passthrough": None,
}
_NESTED_PARAMS = ("feature_cols", "categorical_cols", "exclude_cols", "entity_cols", "time_col", "column_roles")


def has_key_name(name: str) -> bool:
    return bool(re.fullmatch(r"(.*[._])?id|.*_key", name, re.IGNORECASE))


@dataclass(frozen=True, kw_only=True)
class ColumnParams:
    """The column parameters of a sampler, an estimator or a function."""

    label_col: str | None = None
    feature_cols: Sequence[str] | None = None
    categorical_cols: Sequence[str] | None = None
    exclude_cols: Sequence[str] | None = None
    id_col: str | None = None
    group_cols: Sequence[str] | None = None
    weight_col: str | None = None
    entity_cols: Sequence[str] | None = None  # the `group_cols` of a classifier or a split; None infers them
    time_col: str | None = None
    column_roles: Mapping[str, str] | None = None

    def list_columns(self, *param_names: str) -> list[str]:
        """Return the distinct columns that these parameters name."""
        return list(dict.fromkeys(n for param in param_names for n in normalize_column_names(getattr(self, param))))

    def list_role_columns(self, *roles: str) -> list[str]:
        """Return the columns to which `column_roles` gives one of `roles`."""
        return [name for name, role in (self.column_roles or {}).items() if role in roles]

    def validate_schema(self, schema: T.StructType) -> None:
        """Make every check that reads no rows."""
        name_counts = Counter(name.lower() for name in schema.names)
        if duplicates := [name for name in schema.names if name_counts[name.lower()] > 1]:
            raise ImbalSparkError(
                f'The table has two columns named "{duplicates[0]}", ignoring case. Rename or drop one.'
            )
        reject_case_variant(schema, SYNTHETIC_COL)
        if not isinstance(self.column_roles, Mapping | None):
            raise ImbalSparkError(f"column_roles must be a dict of roles by column name, not {self.column_roles!r}.")
        types = {name: nested.field.dataType for name, nested in list_nested_fields(schema).items()}
        for param, value in (vars(self) | {"column_roles": list(self.column_roles or ())}).items():
            category = f"column in {param.replace('entity', 'group')}:"
            for name in normalize_column_names(value) if param.endswith("s") or value is None else [value]:
                if param not in _NESTED_PARAMS:
                    get_column_type(schema, name, category)  # type: ignore[arg-type]
                elif not isinstance(name, str) or name not in types:
                    raise create_unknown_name_error(category, name, types)
        named = self.list_columns("feature_cols", "group_cols", "entity_cols", "time_col", "id_col")
        if self.label_col in (*named, *(self.column_roles or ())):
            raise ImbalSparkError(f'The label "{self.label_col}" cannot also be a feature, a group, a time or the id.')
        self._validate_roles(types)
        self._validate_types(schema, types)

    def _validate_roles(self, types: dict[str, T.DataType]) -> None:
        for name, role in (self.column_roles or {}).items():
            check_choice(f'role for "{name}" in column_roles:', role, _ROLE_TYPES)
            if (accepted := _ROLE_TYPES[role]) and get_feature_type(types[name]) not in accepted:
                raise ImbalSparkError(
                    f'Column "{name}" is of type {types[name].simpleString()} and cannot have the role "{role}". '
                    "Cast it first."
                )

    def _validate_types(self, schema: T.StructType, types: dict[str, T.DataType]) -> None:
        if self.label_col and get_feature_type(label_type := types[self.label_col]) not in ("number", "category"):
            raise ImbalSparkError(
                f'The label "{self.label_col}" is of type {label_type.simpleString()}. Cast it to an integer, '
                "boolean or string."
            )
        categories = self.list_columns("categorical_cols") + self.list_role_columns("categorical")
        for name in set(self.list_columns("feature_cols")) - set(categories):
            if not (get_feature_type(types[name]) or isinstance(types[name], T.StructType)):
                raise ImbalSparkError(
                    f'Column "{name}" is of type {types[name].simpleString()} and cannot be a feature. '
                    "Derive numbers from it, or omit it from feature_cols: it is passed through either way."
                )
        for name in (*categories, *self.list_columns("id_col")):
            if not isinstance(types[name], T.AtomicType) or types[name].typeName() == "variant":
                raise ImbalSparkError(f'Column "{name}" has nested values, and can be neither a category nor the id.')
        if self.time_col and get_feature_type(time_type := types[self.time_col]) in (None, "sequence"):
            raise ImbalSparkError(
                f'time_col="{self.time_col}" is of type {time_type.simpleString()}. Name a date, a timestamp, a number '
                "or a string that sorts by time."
            )
        if SYNTHETIC_COL in schema.names and schema[SYNTHETIC_COL].dataType != T.BooleanType():
            raise ImbalSparkError(
                f'Column "{SYNTHETIC_COL}" marks synthetic rows and must be boolean. Cast or rename it.'
            )
        if self.weight_col and get_feature_type(schema[self.weight_col].dataType) != "number":
            raise ImbalSparkError(f'weight_col="{self.weight_col}" must be numeric. Cast it, or name another column.')


@dataclass(frozen=True)
class ColumnRoles:
    """Every column but the label and the groups is in one field. The field names are keys of the run report."""

    numeric: list[str] = field(default_factory=list)
    sequences: dict[str, int] = field(default_factory=dict)  # the length of each array or vector column
    categorical: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    carried: list[str] = field(default_factory=list)  # passed through
    times: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    entities: list[str] = field(default_factory=list)

    @staticmethod
    def from_columns(columns: Mapping[str, ColumnRole], lengths: dict[str, int]) -> "ColumnRoles":
        """`lengths` has the length of each sequence."""

        def list_names(*roles: str) -> list[str]:
            return [name for name, column in columns.items() if column.role in roles]

        return ColumnRoles(
            numeric=list_names("numeric"),
            sequences={name: lengths[name] for name in list_names("sequence")},
            categorical=list_names("categorical"),
            keys=list_names("key"),
            carried=list_names("passthrough", "weight"),
            times=list_names("time"),
            texts=list_names("text"),
            entities=list_names("entity"),
        )

    @property
    def features(self) -> list[str]:
        return [*self.numeric, *self.sequences, *self.times, *self.texts, *self.categorical]


def check_feature_width(width: int, subject: str) -> None:
    if width > MAX_FEATURE_WIDTH:
        raise ImbalSparkError(
            f"{subject} have {width:,} values per row, and the limit is {MAX_FEATURE_WIDTH:,}. Name fewer in "
            "feature_cols, or reduce them first, for example with PCA."
        )
