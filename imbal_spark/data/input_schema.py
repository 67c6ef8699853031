"""Records the inputs of a model, and selects them from a DataFrame: checked, and remapped by Spark ML's metadata."""

from dataclasses import replace
from typing import Any

import numpy as np
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.column_types import NestedField, get_feature_type, ignores_case
from imbal_spark.data.derived_features import derive_array, derive_level, derive_seconds
from imbal_spark.data.view import TableView
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.inputs import InputColumn, resolve_name
from imbal_spark.runtime import sql


def describe_input(nested: NestedField) -> InputColumn:
    data_type, attribute = nested.field.dataType, nested.field.metadata.get("ml_attr", {})
    slots: list[dict[str, Any]] = [slot for group in attribute.get("attrs", {}).values() for slot in group]
    names = {slot["idx"]: slot["name"] for slot in slots if "name" in slot}
    has_names = len(set(names.values())) == attribute.get("num_attrs")
    return InputColumn(
        list(nested.path),
        data_type.typeName(),
        ignores_case(data_type),
        attribute.get("vals", []),
        [names[index] for index in sorted(names)] if has_names else [],
        {slot["idx"]: slot["vals"] for slot in slots if "vals" in slot},
    )


def select_encoder_inputs(encoder: Encoder, view: TableView, *, uses_original_names: bool = False) -> list[Column]:
    """Return a column of `view.internal_df`, or else of `view.df`, for each of `encoder.feature_names`."""
    columns = []
    for index, (name, view_name) in enumerate(_resolve_inputs(encoder, view).items()):
        nested = view.fields[view_name]
        column = (
            F.col(".".join(map(sql.quote_identifier, nested.path)))
            if uses_original_names
            else view.get_column(view_name)
        )
        columns.append(_convert_input(encoder, name, column, nested).alias(f"imbal_feature{index}"))
    return columns


def adapt_encoder(encoder: Encoder, view: TableView) -> Encoder:
    """Most categories reach Python as text, so only the schema shows which of them are strings."""
    names = _resolve_inputs(encoder, view)
    strings = [name for name in encoder.string_columns if isinstance(view.get_type(names[name]), T.StringType)]
    return replace(encoder, string_columns=strings)


def _resolve_inputs(encoder: Encoder, view: TableView) -> dict[str, str]:
    """Return the name in `view` of each input."""
    return {name: name if name in view.fields else resolve_name(name, view.fields) for name in encoder.feature_names}


def _convert_input(encoder: Encoder, name: str, column: Column, nested: NestedField) -> Column:
    stored, actual, data_type = encoder.get_input(name), describe_input(nested), nested.field.dataType
    feature_type, is_null = get_feature_type(data_type), isinstance(data_type, T.NullType)
    if feature_type == "number":
        column = _remap_indices(column, actual.index_levels, stored.index_levels, name, name in encoder.levels)
    if encoder.takes_seconds(name):
        if is_null or (feature_type == "time" and (actual.type_name != "date" or stored.type_name == "date")):
            return derive_seconds(column.cast(stored.type_name), stored.type_name)
    elif name in encoder.derivation.text_features:
        if is_null or feature_type == "category":
            return column.cast("string").cast("binary")
    elif name in encoder.levels:
        if is_null or isinstance(data_type, T.AtomicType):
            level = derive_level(column, data_type)
            # Bytes, so that the encoder and not Arrow reports invalid UTF-8, with the name of the column.
            return level.cast("binary") if isinstance(data_type, T.StringType) else level
    elif name in encoder.array_lengths:
        if feature_type == "sequence":
            return _remap_slots(derive_array(column, data_type).cast("array<double>"), actual, stored, name)
    elif is_null or feature_type == "number":
        return column.cast("double")
    raise ImbalSparkError(
        f'Column "{name}" is of type {data_type.simpleString()}, unlike in training'
        f"{f' ({stored.type_name})' * bool(stored.type_name)}. Cast it to the type that the model was fitted on (for a "
        "job's CSV or partition column, in input.types)."
    )


def _remap_indices(column: Column, levels: list[str], stored_levels: list[str], name: str, is_category: bool) -> Column:
    """Convert indices into `levels` to indices into `stored_levels`. A level that is new becomes null."""
    if not (levels and stored_levels) or levels == stored_levels:
        return column
    stored_indices = {level: index for index, level in enumerate(stored_levels)}
    indices = np.array([stored_indices.get(level, -1) for level in levels])
    if (indices < 0).all() or ((indices < 0).any() and not is_category):
        raise ImbalSparkError(
            f'The indices in "{name}" refer to other values than in training, such as {levels[indices.argmin()]!r}. '
            "Apply the indexer or the bucketizer that was fitted for training."
        )
    return F.nullif(F.get(F.expr(sql.build_array_sql(indices)), column.cast("int")), F.lit(-1)).cast("double")


def require_same_slots(actual: InputColumn, stored: InputColumn) -> None:
    """Refuse a vector whose metadata differs from that in training, for a model that reads it without an encoder."""
    has_names = actual.slot_names and stored.slot_names
    if has_names and (actual.slot_names, actual.slot_levels) != (stored.slot_names, stored.slot_levels):
        raise ImbalSparkError(
            f'The vectors in "{stored.path[0]}" have other slots or indices than in training, where the slots were '
            f"{stored.slot_names[:10]}. Assemble them in that order, with the same fitted stages."
        )


def _remap_slots(array: Column, actual: InputColumn, stored: InputColumn, name: str) -> Column:
    """Return `array` with the slots and the indices that it had in training, or `array` itself if it has those."""
    if not (actual.slot_names and stored.slot_names):
        return array
    slot_indices = {slot_name: index for index, slot_name in enumerate(actual.slot_names)}
    if missing := [slot_name for slot_name in stored.slot_names if slot_name not in slot_indices]:
        raise ImbalSparkError(
            f'The vectors in "{name}" have no slot "{missing[0]}", which they had in training. Assemble them from '
            "the same columns, with the same fitted stages."
        )
    if (actual.slot_names, actual.slot_levels) == (stored.slot_names, stored.slot_levels):
        return array
    sources = [slot_indices[slot_name] for slot_name in stored.slot_names]

    def reorder_slots(values: Column) -> Column:
        slots = (
            _remap_indices(
                values[source], actual.slot_levels.get(source, []), stored.slot_levels.get(index, []), name, True
            )
            for index, source in enumerate(sources)
        )
        return F.when(values.isNotNull(), F.array(*slots))

    return F.transform(F.array(array), reorder_slots)[0]  # the lambda evaluates `array` once
