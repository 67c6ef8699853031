"""Assigns each column its role, with a reason: from the parameters first, then from its type and its values."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from pyspark.sql import types as T

from imbal_spark.data import value_patterns as patterns
from imbal_spark.data.column_roles import has_key_name
from imbal_spark.data.column_selection import ColumnSelection
from imbal_spark.data.column_types import (
    get_feature_type,
)
from imbal_spark.data.key_detection import KeyDetector
from imbal_spark.data.label_mapping import find_label_aliases, get_indexer_levels
from imbal_spark.data.profile import TableProfile
from imbal_spark.data.value_sample import ValueSample, collect_value_sample
from imbal_spark.data.view import TableView
from imbal_spark.data.weight_detection import find_class_weight_cols
from imbal_spark.inference.derivation import Derivation
from imbal_spark.inference.role_table import FEATURE_ROLES, ColumnRole, ColumnRoleTable

_MIN_ROW_COUNT = 50  # with fewer rows, the values of a column show nothing about its role
_MAX_KEY_ROWS = 1.1  # per value
_MIN_CODE = 1000  # an integer without a key's name may be a code if all its values have this many digits or more
_TYPE_ROLES = {"number": "numeric", "category": "categorical", "sequence": "sequence", "time": "time"}


@dataclass(frozen=True)
class DetectedColumns:
    """What the values showed."""

    roles: dict[str, ColumnRole | None] = field(default_factory=dict)  # None if the column's type determines its role
    holdout_col: str | None = None  # the coarsest entity
    placeholder: str | None = None  # its value in the rows that have no entity, such as "0"
    derived_columns: tuple[str, ...] = ()  # the time and text columns to which `derivation` was fitted
    derivation: Derivation = field(default_factory=Derivation)
    repeated_dates: dict[str, str] = field(default_factory=dict)  # the timestamp of which each is the date
    unique_columns: frozenset[str] = frozenset()


@dataclass
class RoleInference:
    view: TableView
    profile: TableProfile
    key_detector: KeyDetector
    selection: ColumnSelection
    known: DetectedColumns

    def assign_roles(self) -> tuple[ColumnRoleTable, DetectedColumns]:
        view, selection, detected = self.view, self.selection, self._detect_roles()
        inferred = [
            n for n in selection.features if n not in selection.fixed_roles and n not in selection.named_features
        ]
        label_col, columns = view.params.label_col, [name for name in inferred if name in view.sql_names]
        aliases = find_label_aliases(view.df, label_col, self.profile.classes, columns) if label_col else []
        roles = ColumnRoleTable({name: self._assign_role(name, detected, name in aliases) for name in view.fields})
        derived_columns = tuple(name for name in roles if roles[name].role in ("time", "text"))
        if selection.features and derived_columns != detected.derived_columns:
            detected = replace(self._fit_derivation(roles, detected), derived_columns=derived_columns)
        for name, column in roles.items():
            if column.role in FEATURE_ROLES:
                roles[name] = self._add_features(name, column, detected)
        for name, nested in reversed(view.fields.items()):
            if nested.parent and roles[name].features:
                features = [*roles[name].features, *roles[nested.parent].features]
                roles[nested.parent] = ColumnRole("struct", "its fields are features", features)
        return roles, detected

    def list_entity_cols(self, roles: ColumnRoleTable, detected: DetectedColumns) -> list[str]:
        if self._named_entities or self.view.params.entity_cols is not None:
            return self._named_entities
        return [name for name in roles if name == detected.holdout_col and roles[name].role == "entity"]

    def _assign_role(self, name: str, detected: DetectedColumns, is_label_alias: bool) -> ColumnRole:
        selection, data_type = self.selection, self.view.get_type(name)
        by_values, is_named = detected.roles.get(name), name in selection.named_features
        if name in self._weight_cols and not is_named:
            return ColumnRole("weight", "weights from a sampler or a ClassWeighter")
        is_identifier = by_values and by_values.role in ("key", "entity")
        if by_values and is_identifier and name in selection.key_candidates and not is_named:
            return by_values
        if (fixed := selection.fixed_roles.get(name)) and fixed.role not in FEATURE_ROLES:
            return fixed
        if not (feature_type := get_feature_type(data_type)) and not fixed:
            return ColumnRole("passthrough", f"no feature is derived from the type {data_type.typeName()}")
        if name not in selection.features:
            return ColumnRole("passthrough", "not in feature_cols" if selection.features else "no features are used")
        if is_label_alias:
            return ColumnRole("passthrough", "the label before or after a StringIndexer")
        if feature_type == "sequence":
            lengths = self.profile.summarize_column(name)
            if not lengths.maximum or (lengths.minimum != lengths.maximum and not (is_named or fixed)):
                return ColumnRole("passthrough", "arrays that are empty or differ in length")
        if fixed:
            return fixed
        nested = self.view.fields[name]
        if get_indexer_levels(nested.field) and not nested.field.metadata["ml_attr"].get("ord"):
            return ColumnRole("categorical", "indices from a StringIndexer")
        if by_values and by_values.role == "entity" and self._is_named_id(name):
            return ColumnRole("categorical", "a repeating id in feature_cols")
        if by_values and not is_identifier and (not is_named or by_values.role == "text" or self._is_named_id(name)):
            return by_values
        return ColumnRole(_TYPE_ROLES[str(feature_type)], f"of type {data_type.typeName().removesuffix('udt')}")

    def _add_features(self, name: str, column: ColumnRole, detected: DetectedColumns) -> ColumnRole:
        derivation, features = detected.derivation, [name]
        if column.role == "sequence":
            features = [f"{name}[0..{self.profile.summarize_column(name).maximum - 1}]"]
        elif column.role == "time":
            features = [f.name for f in derivation.time_features if name in (f.column, f.end_column)]
        elif column.role == "text":
            text = derivation.text_features.get(name)
            features = (
                [f"{len(text.vocabulary)} tokens", *[f"{text.bucket_count} hash buckets"] * bool(text.bucket_count)]
                if text
                else []
            )
        if timestamp := detected.repeated_dates.get(name):
            return ColumnRole("passthrough", f"the date of {timestamp}")
        return (
            replace(column, features=features) if features else ColumnRole("passthrough", "no derived feature varies")
        )

    @property
    def _named_entities(self) -> list[str]:
        params = self.view.params
        return list(dict.fromkeys(params.list_columns("entity_cols") + params.list_role_columns("entity")))

    @cached_property
    def _weight_cols(self) -> set[str]:
        return {*self.view.sampling_weight_cols, *find_class_weight_cols(self.view.schema, self.profile)}

    @cached_property
    def _undecided_columns(self) -> list[str]:
        return [n for n in self.selection.key_candidates if n not in self.known.roles and n not in self._weight_cols]

    @cached_property
    def _sampled_columns(self) -> list[str]:
        """The columns that may be text, codes or entities. For a table of plain numbers there are none."""
        return list(filter(self._needs_sample, self._undecided_columns))

    @cached_property
    def _sample(self) -> ValueSample:
        fixed, known = self.selection.fixed_roles, self.known.roles
        derived = [
            name
            for name in self.selection.features
            if get_feature_type(self.view.get_type(name)) == "time"
            or getattr(fixed.get(name) or known.get(name), "role", None) == "text"
        ]
        entities = [
            n for n in self._named_entities[:1] if get_feature_type(self.view.get_type(n)) not in (None, "sequence")
        ]
        return collect_value_sample(
            self.view, self.profile, list(dict.fromkeys([*self._sampled_columns, *derived, *entities]))
        )

    def _is_named_id(self, name: str) -> bool:
        return has_key_name(name) or name == self.view.params.id_col

    def _needs_sample(self, name: str) -> bool:
        data_type = self.view.get_type(name)
        if isinstance(data_type, T.BooleanType) or not (
            isinstance(data_type, T.StringType | T.IntegralType) or self._is_named_id(name)
        ):
            return False
        summary = self.profile.summarize_column(name, is_synthetic=False)
        if (count := summary.non_null_count) < _MIN_ROW_COUNT or name in self.profile.state.key_cols:
            return False
        if isinstance(data_type, T.StringType):
            # The minimum of n distinct uniform hashes is almost certainly below 10 / n.
            return self._is_named_id(name) or summary.minimum < 10 / max(40, count / patterns.MAX_ENTITY_ROWS)
        span = summary.maximum - summary.minimum + 1 if isinstance(data_type, T.IntegralType) else 0
        if self._is_named_id(name):
            is_row_id = name.lower() == "id" or name == self.view.params.id_col
            return not count <= span <= count * (1.25 if is_row_id else 1)
        has_fixed_width = summary.minimum >= _MIN_CODE and len(str(summary.minimum)) == len(str(summary.maximum))
        may_number_entities = (
            summary.minimum in (0, 1) and max(50, count / patterns.MAX_ENTITY_ROWS) <= span <= count / 2
        )
        return (has_fixed_width and span != count) or may_number_entities

    def _detect_roles(self) -> DetectedColumns:
        roles = {name: self._detect_role(name) for name in self._undecided_columns}
        candidates = [name for name in self._sampled_columns if self._is_entity_candidate(name, roles[name])]
        if named := self._named_entities:  # then only a finer unit within the first one is an entity too
            values = self._sample.values if candidates else {}
            candidates = [
                n for n in candidates if named[0] in values and patterns.determines_values(values[n], values[named[0]])
            ]
        if not candidates:
            return replace(self.known, roles=self.known.roles | roles)
        # The finest candidate is an entity, and so is a coarser one that contains it. The others are categories.
        sample = self._sample
        sizes = {name: patterns.estimate_rows_per_value(sample, name) for name in candidates}
        finest, *others = sorted(candidates, key=lambda name: (not self._is_named_id(name), sizes[name]))
        containing = [
            n
            for n in others
            if self._is_named_id(n) and patterns.determines_values(sample.values[finest], sample.values[n])
        ]
        for name in (finest, *containing):
            roles[name] = ColumnRole("entity", f"an identifier with about {sizes[name]:,.0f} rows per value")
        placeholder = patterns.find_placeholder(sample.values[holdout_col := [finest, *containing][-1]])
        return replace(self.known, roles=self.known.roles | roles, holdout_col=holdout_col, placeholder=placeholder)

    def _detect_role(self, name: str) -> ColumnRole | None:
        data_type, detector = self.view.get_type(name), self.key_detector
        values = self._sample.values[name] if name in self._sampled_columns else None
        is_string, may_be_key = isinstance(data_type, T.StringType), name not in self.selection.named_features
        if name in self.profile.state.key_cols:
            return ColumnRole("key", "a key before rows were removed")
        if may_be_key and detector.is_stored_index(name):
            return ColumnRole("key", "an index that pandas stored")
        if self._is_named_id(name):
            if values is None or patterns.estimate_rows_per_value(self._sample, name) < _MAX_KEY_ROWS:
                return ColumnRole("key", "id_col" if name == self.view.params.id_col else "named like a key")
            return ColumnRole("categorical", "a repeating id")
        if values is not None and is_string and patterns.is_free_text(values):
            return ColumnRole("text", "many distinct values with words")
        if may_be_key and detector.has_key_values(name):
            return ColumnRole("key", "nearly all values are distinct" if is_string else "serial numbers")
        if (
            values is not None
            and not is_string
            and values.dropna().min() >= _MIN_CODE
            and patterns.is_sparse_code(values)
        ):
            return ColumnRole("categorical", "repeating integers with irregular gaps")
        return None

    def _is_entity_candidate(self, name: str, role: ColumnRole | None) -> bool:
        sample = self._sample
        if (role and role.role != "categorical") or name in self.selection.named_features:
            return False
        if not patterns.has_many_values(sample.values[name]):
            return False
        has_few_rows = patterns.estimate_rows_per_value(sample, name) <= patterns.MAX_ENTITY_ROWS
        if self._is_named_id(name):
            return (
                has_few_rows
                or patterns.has_repeated_events(sample, name)
                or patterns.has_one_class_per_value(sample, name)
            )
        is_quantity = isinstance(self.view.get_type(name), T.IntegralType) and patterns.is_skewed_count(
            sample.values[name]
        )
        return has_few_rows and not is_quantity and patterns.has_repeated_events(sample, name)

    def _fit_derivation(self, roles: ColumnRoleTable, detected: DetectedColumns) -> DetectedColumns:
        times = {name: self._sample.values[name].to_numpy(float) for name in roles if roles[name].role == "time"}
        dates = {name for name in times if isinstance(self.view.get_type(name), T.DateType)}
        time_features, repeated_dates = patterns.fit_time_features(times, dates)
        texts = {
            name: patterns.fit_text_features(self._sample.values[name]) for name in roles if roles[name].role == "text"
        }
        derivation = Derivation(time_features, {name: text for name, text in texts.items() if text.width})
        return replace(detected, derivation=derivation, repeated_dates=repeated_dates)
