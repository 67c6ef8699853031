"""Validate the options for reading CSV files, and for writing files that can be read back."""

import codecs
import re
from typing import Any

from imbal_spark.errors import ImbalSparkError, create_unknown_name_error
from imbal_spark.io.csv_times import TIME_FORMATS, compile_time_pattern, load_zone

SCAN_OPTIONS = ("basePath", "timeZone", "pathGlobFilter", "recursiveFileLookup", "modifiedBefore", "modifiedAfter")
_IGNORED_OPTIONS = ("inferSchema", "mergeSchema", "samplingRatio", "maxColumns", "maxCharsPerColumn")
_ALIASES = {"delimiter": "sep", "charset": "encoding", "codec": "compression"}
_LOADERS: dict[str, Any] = dict.fromkeys(TIME_FORMATS, compile_time_pattern)
_LOADERS |= {"encoding": codecs.lookup, "timeZone": load_zone}
# Each option has a pattern for its valid values.
_BOOLEAN, _ANY = "true|false", "(?s).*"
_DIALECT = {"sep": ".+", "quote": ".", "escape": ".", "header": _BOOLEAN, "quoteAll": _BOOLEAN, "lineSep": "\r?\n"}
_DIALECT |= dict.fromkeys(("encoding", "nullValue", *TIME_FORMATS), _ANY)
_READ_OPTIONS = _DIALECT | dict.fromkeys((*SCAN_OPTIONS, *_IGNORED_OPTIONS, "writerTimeZone"), _ANY)
_READ_OPTIONS |= {"quote": ".?", "escape": ".?", "comment": ".?", "decimal": "[.,]", "skipRows": r"\d{1,3}"}
_READ_OPTIONS |= {"multiLine": _BOOLEAN, "ignoreLeadingWhiteSpace": _BOOLEAN, "mode": "(?i)FAILFAST"}
_WRITE_OPTIONS = _DIALECT | {"dateFormat": "(?=.*yyyy)(?=.*M)(?=.*d).*", "escapeQuotes": "(?i)true", "emptyValue": '""'}
_WRITE_OPTIONS |= {"ignoreLeadingWhiteSpace": "(?i)false", "ignoreTrailingWhiteSpace": "(?i)false", "timeZone": _ANY}
_WRITE_OPTIONS["sep"] = r"(?!(.+).*\1$).+"  # Spark does not quote "a|", so "a|||b" would have two readings under "||"
_ISO_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_ISO_FORMATS = {"timestampFormat": f"{_ISO_TIME}XXX", "timestampNTZFormat": _ISO_TIME, "dateFormat": "yyyy-MM-dd"}
_WRITE_DEFAULTS = {"sep": ",", "header": "true", "quote": '"', "escape": '"', "lineSep": "\n", "timeZone": "UTC"}
_WRITE_DEFAULTS |= {"ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false", **_ISO_FORMATS}
_WRITE_DEFAULTS["comment"] = "\ufeff"  # quotes a first cell that starts with a byte-order mark, which readers strip


def normalize_read_options(user_options: dict[str, str]) -> dict[str, str]:
    """Return validated options under their canonical keys. Keys with a dot belong to Hadoop."""
    options = _normalize_options(user_options, _READ_OPTIONS, "input.options")
    for key in (key for key in options if key not in _READ_OPTIONS and "." not in key):
        raise create_unknown_name_error("or unsupported CSV option in input.options:", key, _READ_OPTIONS)
    return options


def build_csv_write_options(user_options: dict[str, str]) -> dict[str, str]:
    """Return all options for Spark's CSV writer."""
    options = _WRITE_DEFAULTS | _normalize_options(user_options, _WRITE_OPTIONS, "output.options")
    return options | {"emptyValue": options["quote"] * 2}


def select_csv_dialect_options(write_options: dict[str, str]) -> dict[str, str]:
    """Return the writer options that `read_csv` needs with `recorded_schema`. Others may be secrets."""
    dialect = {key: value for key, value in write_options.items() if key in _DIALECT and value != _ISO_FORMATS.get(key)}
    return dialect | ({"writerTimeZone": write_options["timeZone"]} if "timestampFormat" in dialect else {})


def _normalize_options(user_options: dict[str, str], patterns: dict[str, str], section: str) -> dict[str, str]:
    keys, options = {key.lower(): key for key in patterns} | _ALIASES, {}
    for user_key, value in user_options.items():
        if (key := keys.get(user_key.lower(), user_key)) in ("sep", "quote", "escape"):
            value = value.replace("\\t", "\t").replace("\\u0001", "\x01").replace("\\u0000", "").replace("\0", "")
        options[key] = value.lower() if patterns.get(key) == _BOOLEAN else value
        try:
            if not re.fullmatch(patterns.get(key, _ANY), options[key]):
                raise ValueError(f"CSV values could be misread unless it matches {patterns[key]!r}.")
            _LOADERS.get(key, str)(value)
        except (LookupError, ValueError, re.error) as error:
            raise ImbalSparkError(f"Change or remove {section}.{user_key}={value!r}: {error}") from None
    return options
