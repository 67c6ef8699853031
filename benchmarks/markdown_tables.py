"""Markdown for the generated pages."""

import textwrap


def format_section(title, description, header, rows):
    if not rows:
        return ""
    lines = ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]]
    return f"## {title}\n\n{wrap_text(description)}\n\n" + "\n".join(lines)


def wrap_text(text, **options):
    return textwrap.fill(text, 120, break_on_hyphens=False, break_long_words=False, **options)
