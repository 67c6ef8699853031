"""The column `imbal_state`, in which samplers that remove rows record what each remaining row represents.

It is an ordinary string column, so it survives filters, unions and every storage format. Its fields are separated by
"/", its list items by "+", and names and labels are URL-encoded:

    v1/WEIGHT/WRITTEN_FACTOR/CLEANING_FACTOR/LABEL/WEIGHT_COLS/KEY_COLS/REMOVED_ROWS        v1/1.02/1/1.02/1///0:2.0

WEIGHT           The factor that restores the size of the row's class, apart from WRITTEN_FACTOR.
WRITTEN_FACTOR   The factor that samplers multiplied into WEIGHT_COLS, which may also contain a user's weights.
CLEANING_FACTOR  The part of all factors that is due to cleaning samplers, which do not remove rows at random.
LABEL            The row's label when it was resampled.
WEIGHT_COLS      The columns into which samplers wrote weights.
KEY_COLS         The columns that were inferred as keys from their values, which removing rows can disguise.
REMOVED_ROWS     "LABEL:COUNT" for the cleaned rows whose nearest remaining real row is this one, in multiples of this
                 row. The item "*" says that the removed rows cannot be represented.

A row thus represents (WEIGHT_COLS * WEIGHT / CLEANING_FACTOR) times itself and its REMOVED_ROWS.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.data.column_types import STATE_COL
from imbal_spark.errors import ImbalSparkError, format_label
from imbal_spark.runtime.sql import build_lookup_sql

UNREPRESENTABLE = "*"
_VERSION = "v1"
_FIELDS = ("version", "weight", "written_factor", "cleaning_factor", "label", "weight_cols", "key_cols", "removed_rows")


@dataclass(frozen=True)
class StateSummary:
    """What the states of all rows of a table have in common."""

    is_present: bool = False  # in any labeled row
    is_complete: bool = False  # in every labeled row
    is_representative: bool = True
    weight_cols: tuple[str, ...] = ()
    key_cols: tuple[str, ...] = ()

    @staticmethod
    def from_signatures(signatures: Iterable[str]) -> "StateSummary":
        """Merge the distinct values of `build_signature_sql`."""
        distinct = sorted(set(signatures))
        rows = [signature.split("/") for signature in distinct if signature]
        for version in {row[0] for row in rows} - {_VERSION}:
            raise ImbalSparkError(
                f'Column "{STATE_COL}" has a value that starts with {version!r} instead of "{_VERSION}". If a '
                "sampler wrote it, upgrade imbal-spark. Otherwise rename the column."
            )
        weight_cols = tuple(dict.fromkeys(name for row in rows for name in _split_list(row[1])))
        # Every run must have inferred a key, because the values of a category can be distinct in one small slice.
        key_lists = [_split_list(row[2]) for row in rows] or [[]]
        key_cols = tuple(name for name in key_lists[0] if all(name in names for names in key_lists))
        return StateSummary(
            bool(rows), bool(rows) and "" not in distinct, all(row[3] == "false" for row in rows), weight_cols, key_cols
        )


@dataclass(frozen=True)
class RowState:
    """One parsed value. `row_counts` has, by label, the rows represented per unit of the row's weight columns."""

    label: str
    weight: float
    row_counts: dict[str, float]

    @staticmethod
    def from_text(text: str) -> "RowState":
        fields = dict(zip(_FIELDS, text.split("/")))
        multiplier, label = float(fields["weight"]) / float(fields["cleaning_factor"]), fields["label"]
        row_counts = {label: multiplier}
        for removed_label, count in (item.split(":") for item in fields["removed_rows"].split("+") if ":" in item):
            row_counts[removed_label] = row_counts.get(removed_label, 0) + multiplier * float(count)
        return RowState(label, float(fields["weight"]), row_counts)


def encode_labels(classes: list[Any]) -> Array:
    return np.array([quote(format_label(label), safe="") for label in classes])


def build_field_sql(state: str, field: str) -> str:
    return f"split_part({state}, '/', {_FIELDS.index(field) + 1})"


def build_factor_sql(state: str | None, field: str = "weight", default: str = "1D") -> str:
    """Return SQL for a numeric field, which is `default` in a row without a state."""
    return f"coalesce(try_cast({build_field_sql(state, field)} as double), {default})" if state else default


def build_signature_sql(state: str) -> str:
    """Return SQL for the fields that StateSummary needs. They have few distinct values."""
    fields = [build_field_sql(state, field) for field in ("version", "weight_cols", "key_cols")]
    is_unrepresentable = f"string(contains({state}, '{UNREPRESENTABLE}'))"
    signature = f"concat_ws('/', {', '.join(fields)}, {is_unrepresentable})"
    return f"case when startswith({state}, '{_VERSION}/') then {signature} else coalesce(left({state}, 4), '') end"


def build_is_needed_sql(state: str, available_weight_cols: Iterable[str]) -> str:
    """Return SQL that is true if the row's state says more than `available_weight_cols` do."""
    recorded = f"split({build_field_sql(state, 'weight_cols')}, '[+]')"
    missing = f"array_except({recorded}, split('+{_join_list(available_weight_cols)}', '[+]'))"
    return f"{build_factor_sql(state)} != 1 or {build_field_sql(state, 'removed_rows')} != '' or size({missing}) > 0"


def build_removed_rows_sql(state: str, labels: Array) -> str:
    """Return SQL for REMOVED_ROWS as an array of (class, count), where class is an index into `labels`."""
    label_array = f"split('{'+'.join(labels)}', '[+]')"
    items = f"filter(split(coalesce({build_field_sql(state, 'removed_rows')}, ''), '[+]'), item -> contains(item, ':'))"
    class_index, count = f"array_position({label_array}, split_part(item, ':', 1)) - 1", "split_part(item, ':', 2)"
    parsed = f"transform({items}, item -> named_struct('class', {class_index}, 'count', double({count})))"
    return f"filter({parsed}, item -> item.class >= 0)"


def build_state_sql(
    previous_state: str | None,
    previous_weights: str | None,
    factors: dict[str, Array],
    labels: Array,
    summary: StateSummary,
    removed_rows: str,
) -> str:
    """Return SQL for the state after one more sampler. `labels`, and `factors` by field, have a value for each stratum.

    `previous_weights` is SQL for the samplers' weight columns so far, and `removed_rows` for the items to append to
    that field, or null.
    """
    column_lists = f"/{_join_list(summary.weight_cols)}/{_join_list(summary.key_cols)}/"
    if not (
        previous_state or previous_weights
    ):  # constant within a stratum, which saves formatting numbers in each row
        strata = zip(np.column_stack([values.ravel() for values in factors.values()]).tolist(), labels.ravel())
        prefixes = np.array(["/".join([_VERSION, *(f"{n:.9g}" for n in numbers), label]) for numbers, label in strata])
        return f"concat({build_lookup_sql(prefixes)}, '{column_lists}', coalesce({removed_rows}, ''))"
    state, defaults = previous_state or "string(null)", {"written_factor": previous_weights or "1D"}
    previous = {field: build_factor_sql(state, field, defaults.get(field, "1D")) for field in factors}
    products = (f"string(round({previous[field]} * {build_lookup_sql(factors[field])}, 9)), '/'" for field in factors)
    label = f"coalesce({build_field_sql(state, 'label')}, {build_lookup_sql(labels)})"
    all_removed = f"concat_ws('+', nullif({build_field_sql(state, 'removed_rows')}, ''), {removed_rows})"
    return f"concat('{_VERSION}/', {', '.join(products)}, {label}, '{column_lists}', {all_removed})"


def _join_list(names: Iterable[str]) -> str:
    return "+".join(quote(name, safe="") for name in names)


def _split_list(text: str) -> list[str]:
    return [unquote(name) for name in text.split("+") if name]
