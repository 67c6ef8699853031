"""Formats a table with a title and notes, as text for a terminal or as HTML for a notebook."""

import math
from html import escape
from numbers import Integral
from typing import Any

import pandas as pd


def format_text_table(title: str, table: pd.DataFrame, notes: list[str]) -> str:
    lines = [*(_format_cells(table).to_string(index=False).splitlines() if len(table) else ()), *notes]
    return "\n".join([title, *(f"  {line}" for line in lines)])


def format_html_table(title: str, table: pd.DataFrame, notes: list[str]) -> str:
    list_items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    with pd.option_context("display.max_colwidth", None):
        return f"<h3>{escape(title)}</h3>{_format_cells(table).to_html(index=False, border=0)}<ul>{list_items}</ul>"


def _format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Format the numbers of `table`, except in its first column, which contains labels or names."""
    label_column, *value_columns = table.columns
    formatted_values = {name: table[name].map(_format_number) for name in value_columns}
    return pd.DataFrame({label_column: table[label_column].map(str), **formatted_values})


def _format_number(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.4f}"
    return f"{value:,}" if isinstance(value, Integral) else value
