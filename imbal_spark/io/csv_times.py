"""Parse dates and timestamps by Spark's datetime patterns, independently of the session's settings."""

import datetime as dt
import re
from contextlib import suppress
from functools import cache

from imbal_spark.errors import create_unknown_name_error
from imbal_spark.io.slices import load_time_zone

TIME_FORMATS = ("timestampFormat", "timestampNTZFormat", "dateFormat")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = {"y": r"\d{4}", "yy": r"\d\d", "D": r"\d{1,3}", "S": r"\d{1,9}", "a": "[ap]m", "E": "[a-z]+"}
_FIELDS |= dict.fromkeys("MdHhKms", r"\d\d?") | dict.fromkeys(("MMM", "MMMM"), "[a-z]{3,9}")
_FIELDS |= dict.fromkeys("XxZOVz", r"[+-][\d:]+|[a-z][\w/:+-]*")
_DATES_BY_ORDER = {"dmy": ["d-M-y"], "mdy": ["M-d-y"]}
_CLOCK = "[['T'][ ]H:m[:s[.S]][[ ]a][[ ]X]]"


@cache
def compile_time_pattern(pattern: str) -> re.Pattern[str]:
    """Return a regular expression, also valid in RE2, whose group names start with the pattern's letters."""

    def convert_token(token: re.Match[str]) -> str:
        if not (letter := token["letter"]):
            return {"[": "(?:", "]": ")?", "''": "'"}.get(token[0]) or re.escape(token[0].strip("'"))
        if letter not in _FIELDS:
            raise create_unknown_name_error("letter in the date pattern:", token[0], _FIELDS)
        name = "X" if letter in "xZOVz" else "H" if letter in "hK" else letter
        return f"(?P<{name}{token.start()}>{_FIELDS.get(token[0], _FIELDS[letter])})"

    return re.compile(re.sub(r"'[^']*'|(?P<letter>[A-Za-z])\1*|.", convert_token, pattern), re.IGNORECASE)


@cache
def load_zone(name: str) -> dt.tzinfo:
    """Return the time zone for a region name, or for an offset such as Z, +02, -0530 or GMT+8."""
    offset = re.fullmatch(r"(?i)(?:Z|GMT|UTC)?(?:([+-])(\d\d?):?(\d\d)?)?", name)
    return load_time_zone(f"{offset[1] or '+'}{offset[2] or '':0>2}:{offset[3] or '00'}" if offset else name)


def parse_time(text: str, user_patterns: list[str], order: str) -> dt.datetime:
    """Try `user_patterns`, then ISO 8601, then common forms with day and month in `order`. Raises ValueError."""
    with suppress(ValueError):
        for pattern in user_patterns:
            if match := compile_time_pattern(pattern).fullmatch(text):
                return _build_time(match)
        try:
            return dt.datetime.fromisoformat(text)
        except ValueError:
            dashed = re.sub(r"^(\w+)[/. ](\w+),?[/. ]", r"\1-\2-", text)
        numeric_dates = [] if user_patterns else _DATES_BY_ORDER.get(order, ["d-M-y", "M-d-y"])
        patterns = (compile_time_pattern(date + _CLOCK) for date in ["y-M-d", "d-MMM-y", "MMM-d-y", *numeric_dates])
        if len(times := {_build_time(match) for pattern in patterns if (match := pattern.fullmatch(dashed))}) == 1:
            return times.pop()
    raise ValueError(f"{text[:80]!r} is not a valid date, or can be read in two ways")


def _build_time(match: re.Match[str]) -> dt.datetime:
    fields = {name[0]: value for name, value in match.groupdict().items() if value}
    year_text, month_text, hour = fields.get("y", "1970"), fields.get("M", "1").lower(), int(fields.get("H", 0))
    year = int(year_text) if len(year_text) == 4 else dt.datetime.strptime(year_text, "%y").year
    month = int(month_text) if month_text.isdigit() else MONTHS.index(month_text[:3]) + 1
    if "a" in fields and hour <= 12:
        hour = hour % 12 + 12 * (fields["a"].lower() == "pm")
    clock = hour, int(fields.get("m", 0)), int(fields.get("s", 0)), int(fields.get("S", "")[:6].ljust(6, "0"))
    time = dt.datetime(year, month, int(fields.get("d", 1)), *clock, load_zone(fields["X"]) if "X" in fields else None)
    return time.replace(month=1, day=1) + dt.timedelta(int(fields["D"]) - 1) if "D" in fields else time
