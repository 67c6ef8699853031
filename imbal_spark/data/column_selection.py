"""The roles that the parameters and the schema determine, before any row is read."""

from collections.abc import Iterable
from dataclasses import dataclass

from imbal_spark.data.column_roles import has_key_name
from imbal_spark.data.column_types import (
    PARENT_ID_COLS,
    ROLE_METADATA,
    SYNTHETIC_COL,
    get_feature_type,
    list_absolute_time_cols,
)
from imbal_spark.data.view import TableView
from imbal_spark.inference.role_table import FEATURE_ROLES, ColumnRole


@dataclass(frozen=True)
class ColumnSelection:
    fixed_roles: dict[str, ColumnRole]
    named_features: set[str]
    features: list[str]  # the columns that are features, unless their values show otherwise
    key_candidates: list[str]

    @staticmethod
    def from_view(view: TableView, infers_features: bool, infers_keys: bool) -> "ColumnSelection":
        params = view.params
        named = view.expand_structs(params.list_columns("feature_cols"))
        excluded = view.expand_structs(params.list_columns("exclude_cols")) - set(params.list_columns("feature_cols"))
        added = {view.state_col, *((SYNTHETIC_COL, *PARENT_ID_COLS) if SYNTHETIC_COL in view.sql_names else ())}
        added |= {name for name, nested in view.fields.items() if ROLE_METADATA in nested.field.metadata}
        absolute_times = set(list_absolute_time_cols(view.schema, params.time_col))
        # A later entry takes precedence.
        assignments: tuple[tuple[Iterable[str | None], str, str], ...] = (
            (excluded, "passthrough", "in exclude_cols"),
            (added - named, "passthrough", "added by imbal_spark"),
            (absolute_times - named, "passthrough", "time_col, and not a date or a timestamp"),
            (view.expand_structs(params.list_columns("entity_cols")) - named, "entity", "in group_cols"),
            (view.expand_structs(params.list_columns("group_cols")) - named, "group", "in group_cols"),
            ({params.weight_col} - named, "weight", "weight_col"),
            ({params.id_col} - named, "key", "id_col"),
            (params.list_columns("categorical_cols"), "categorical", "in categorical_cols"),
            *((view.expand_structs([n]), r, "in column_roles") for n, r in (params.column_roles or {}).items()),
            ([params.label_col], "label", "label_col"),
        )
        fixed = {
            name: ColumnRole(role, reason) for names, role, reason in assignments for name in names if name is not None
        }
        usable = [name for name in view.fields if name not in fixed and get_feature_type(view.get_type(name))]
        features = {name for name in usable if name in named or params.feature_cols is None}
        features |= {name for name, column in fixed.items() if column.role in FEATURE_ROLES}
        # A column that is named like a key remains a key or an entity when it is excluded from the features.
        excluded_keys = [
            n for n in view.fields if n in excluded and has_key_name(n) and fixed[n].reason == "in exclude_cols"
        ]
        id_cols = [name for name in params.list_columns("id_col") if fixed.get(name) == ColumnRole("key", "id_col")]
        key_candidates = [
            n
            for n in (*usable, *excluded_keys, *id_cols)
            if get_feature_type(view.get_type(n)) in ("number", "category")
        ]
        return ColumnSelection(
            fixed,
            named,
            [name for name in view.fields if name in features and infers_features],
            key_candidates if infers_keys else [],
        )
