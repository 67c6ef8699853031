"""A job's settings: a TOML file and the flags that override it, validated before any data is read."""

import datetime as dt
import json
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from imbal_spark.errors import ImbalSparkError, check_integer, create_unknown_name_error
from imbal_spark.io.slices import Slice
from imbal_spark.io.source import Source
from imbal_spark.io.targets.publisher import Target
from imbal_spark.sampling.base import Sampler
from imbal_spark.sampling.combine import SMOTEENN, SMOTETomek
from imbal_spark.sampling.registry import STEPS, get_sampler_class

CONFIG_VERSION = 1
ConfigDict = dict[str, Any]
Section = TypeVar("Section")
_COMMON_SETTINGS = ("version", "scratch_dir", "dry_run", "input", "slice", "report")


@dataclass(frozen=True, kw_only=True)
class ColumnSettings:
    label: str = "label"
    id: str | None = None
    features: list[str] | None = None
    categorical: list[str] | None = None
    exclude: list[str] = field(default_factory=list)
    groups: list[str] | None = None
    time: str | None = None
    weight: str | None = None
    roles: ConfigDict = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    dir: str | None = None
    html: bool = True
    audit_table: str | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    version: int = CONFIG_VERSION
    seed: int = 0
    scratch_dir: str | None = None
    dry_run: bool = False
    steps: list[str] = field(default_factory=list)
    input: Source = field(default_factory=Source)
    output: Target = field(default_factory=Target)
    slice: Slice = field(default_factory=Slice)
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    model: ConfigDict = field(default_factory=dict)
    compare: ConfigDict = field(default_factory=dict)
    drift: ConfigDict = field(default_factory=dict)
    evaluate: ConfigDict = field(default_factory=dict)
    labels: Source = field(default_factory=Source)
    step: ConfigDict = field(default_factory=dict)  # parameters, by step name

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> "Config":
        check_integer("version", version := settings.get("version", CONFIG_VERSION))
        if version > CONFIG_VERSION:
            raise ImbalSparkError(
                f"The config has version {version}, and this release reads up to {CONFIG_VERSION}. Upgrade imbal-spark."
            )
        config = _parse_section(Config, settings, "")
        config.input.validate_config()
        config.slice.validate_config()
        used_classes = {get_sampler_class(name) for name in config.steps}
        for name in config.step:
            if get_sampler_class(name) not in used_classes and name not in config.compare.get("strategies", ()):
                raise ImbalSparkError(
                    f'There are settings for the step "{name}", which is not among the steps. Add it, or remove them.'
                )
        return config

    def get_common_params(self) -> ConfigDict:
        """Return the parameters that samplers and models share. Slice and partition columns are excluded."""
        columns = self.columns
        excluded = [*columns.exclude, *self.slice.columns, *self.output.partition_by]
        params = {"label_col": columns.label, "id_col": columns.id, "exclude_cols": list(dict.fromkeys(excluded))}
        return {
            **params,
            "feature_cols": columns.features,
            "categorical_cols": columns.categorical,
            "column_roles": columns.roles or None,
            "random_state": self.seed,
        }

    def get_model_params(self) -> ConfigDict:
        """Return the common parameters, with the columns that only models take."""
        columns = self.columns
        return self.get_common_params() | {
            "group_cols": columns.groups,
            "time_col": columns.time,
            "weight_col": columns.weight,
        }

    def build_sampler(self, name: str, default_weight_col: str | None = None, *, uses_groups: bool = True) -> Sampler:
        """Return the sampler of the step `name`, with its settings. `uses_groups` resamples each group separately."""
        sampler_class = get_sampler_class(name)
        settings: Any = next((value for key, value in self.step.items() if get_sampler_class(key) is sampler_class), {})
        params = {
            **self.get_common_params(),
            "group_cols": self.columns.groups if uses_groups else None,
            "scratch_dir": self.scratch_dir,
        }
        params["exclude_cols"] += filter(None, [self.columns.weight])
        # Tomek links remove so few rows that they write no weights by default.
        if hasattr(sampler_class, "weight_col") and sampler_class not in (STEPS["tomek"], SMOTETomek):
            params["weight_col"] = default_weight_col
        for key, value in parse_none_values(_require_table(settings, f"step.{name}")).items():
            if sampler_class in (SMOTETomek, SMOTEENN) and key in STEPS:
                defaults = {} if key == "smote" else {"sampling_strategy": "all"}
                value = STEPS[key]().set_params(**defaults | parse_none_values(_require_table(value, key)))
            params[key] = value
        (sampler := sampler_class().set_params(**params)).validate_params()
        return sampler


def parse_none_values(params: ConfigDict) -> ConfigDict:
    """Replace "none" by None, which TOML lacks."""
    return {key: None if value == "none" else value for key, value in params.items()}


def reject_unknown_keys(section: str, settings: ConfigDict, valid_keys: Collection[str]) -> None:
    for key in (key for key in settings if key not in valid_keys):
        raise create_unknown_name_error("setting", f"{section}.{key}", [f"{section}.{name}" for name in valid_keys])


def _require_table(value: Any, name: str) -> ConfigDict:
    if not isinstance(value, Mapping):
        raise ImbalSparkError(f"{name} must be a table of settings, not a {type(value).__name__}.")
    return dict(value)


def _parse_section(section_class: type[Section], settings: Any, prefix: str) -> Section:
    """Return `settings` as the dataclass `section_class`. `prefix` precedes the keys in error messages."""
    types: ConfigDict = {f.name: f.type for f in fields(section_class)}  # type: ignore[arg-type]
    values = {}
    for key, value in _require_table(settings, prefix.rstrip(".")).items():
        if key not in types:
            nested_keys = [
                f"{name}.{f.name}" for name, hint in types.items() if is_dataclass(hint) for f in fields(hint)
            ]
            raise create_unknown_name_error("setting", prefix + key, [*(prefix + name for name in types), *nested_keys])
        is_section = is_dataclass(types[key])
        values[key] = (
            _parse_section(types[key], value, f"{key}.")
            if is_section
            else _convert_value(prefix + key, value, types[key])
        )
    return section_class(**values)


def _convert_value(name: str, value: Any, expected_type: Any) -> Any:
    alternatives = get_args(expected_type) if isinstance(expected_type, UnionType) else [expected_type]
    types = [get_origin(alternative) or alternative for alternative in alternatives]
    if list in types and isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if str in types and type(value) in (int, dt.date):
        value = str(value)
    if not isinstance(value, tuple(types)) or (isinstance(value, list) and not all(isinstance(v, str) for v in value)):
        type_names = {
            str: "a string",
            int: "an integer",
            bool: "true or false",
            list: "a list of names",
            dict: "a table",
        }
        actual = f"a {type(value).__name__}" if name.endswith("options") else repr(value)  # options may be secret
        raise ImbalSparkError(f"{name} must be {type_names[types[0]]}, not {actual}.")
    return value


def parse_toml(content: bytes, file_name: str) -> ConfigDict:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ImbalSparkError(f"{file_name} is not valid TOML in UTF-8: {error}.") from None


def set_nested_value(settings: ConfigDict, path: list[str], value: Any) -> None:
    for key in path[:-1]:
        settings[key] = settings = _require_table(settings.get(key, {}), key)
    settings[path[-1]] = value


def apply_assignment(settings: ConfigDict, setting: str) -> None:
    """Apply `--set key=value`. The value is parsed as TOML if that succeeds, and is a string otherwise."""
    key, equals, text = setting.partition("=")
    if not equals:
        raise ImbalSparkError(f"--set takes key=value, not {setting!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    path = key.strip().split(".")
    if path[0] in STEPS:
        path.insert(0, "step")
    # In these tables a key is a column name or a reader option, which may contain dots.
    if path[1:2] in (["options"], ["types"], ["where"], ["roles"]) and len(path) > 2:
        path = [*path[:2], ".".join(path[2:])]
    set_nested_value(settings, path, value)


def reject_unused_settings(job: str, settings: Mapping[str, Any], used_settings: tuple[str, ...]) -> None:
    """`used_settings` names the sections, or the keys as "section.key", that `job` reads besides the common ones."""
    for section, value in settings.items():
        if section not in (*_COMMON_SETTINGS, *used_settings):
            values = {f"{section}.{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {section: value}
            if unused := [name for name, item in values.items() if name not in used_settings and item not in ([], {})]:
                raise ImbalSparkError(
                    f"{job} does not use the setting {unused[0]}. Remove it, or the flag that sets it."
                )


def format_toml(settings: ConfigDict) -> str:
    def format_value(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{ " + ", ".join(format_pair(k, v) for k, v in value.items()) + " }"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(format_value, value))}]"
        return json.dumps("none" if value is None else value, ensure_ascii=False, default=str)

    def format_pair(key: Any, value: Any) -> str:
        return f"{key if re.fullmatch(r'[A-Za-z0-9_]+', str(key)) else format_value(str(key))} = {format_value(value)}"

    lines = [format_pair(key, value) for key, value in settings.items() if not isinstance(value, Mapping)]
    for name, table in settings.items():
        if isinstance(table, Mapping) and table:
            lines += ["", f"[{name}]", *(format_pair(key, value) for key, value in table.items())]
    return "\n".join(lines) + "\n"
