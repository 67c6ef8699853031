"""Masking credentials in configs, reports and error messages. A value is shown only if it is known to be harmless."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

MASK = "***"
_HARMLESS_OPTIONS = frozenset(
    """allowcomments allowsinglequotes allowunquotedfieldnames as-of-timestamp basepath branch charset comment
    compression dateformat decimal delimiter emptyvalue encoding escape header ignoreleadingwhitespace
    ignoretrailingwhitespace inferschema linesep maxrecordsperfile mergeschema mode modifiedafter modifiedbefore
    multiline nullvalue path pathglobfilter prefersdecimal primitivesasstring quote quoteall recursivefilelookup sep
    skiprows snapshot-id tag timestampasof timestampformat timestampntzformat timezone versionasof
    write-format""".split()  # noqa: SIM905
)
_USER_INFO = re.compile(r"((?<=://)[^/@\s:]*:(?!\d+/)\S*|(?<=https://)[^/@\s]+)(?=@)")
_QUERY_VALUE = re.compile(r"((?:[?&;]|%3F)[\w.-]+=)([^&;\s]+)")
_BARE_QUERY = re.compile(r"(\w://[^\s?]*\?)([\w%.~+-]+)(?![^&\s]*=)")
_MIN_SECRET_LENGTH = 4  # replacing shorter values wherever they occur would garble a message


def mask_urls(text: str) -> str:
    """Return `text` without the user info and the query values of any URL or path in it."""
    return _BARE_QUERY.sub(rf"\1{MASK}", _QUERY_VALUE.sub(rf"\1{MASK}", _USER_INFO.sub(MASK, text)))


def mask_config(value: Any, key: str = "") -> Any:
    """Return a copy of a config or a report with URLs masked, and options that are not known to be harmless."""
    if isinstance(value, Mapping):
        return {name: MASK if _is_secret(key, name) else mask_config(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [mask_config(item) for item in value]
    return mask_urls(value) if isinstance(value, str) else value


def mask_text(text: str, config: Any) -> str:
    """Return `text`, such as a message from Spark, without any value that `mask_config` would remove from `config`."""
    secrets = {form for secret in _iter_secrets(config) for form in (secret, quote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH and secret.lower() not in ("true", "false"):
            text = text.replace(secret, MASK)
    return mask_urls(text)


def _is_secret(section: str, name: Any) -> bool:
    return section == "options" and str(name).lower() not in _HARMLESS_OPTIONS


def _iter_secrets(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if _is_secret(key, name):
                yield str(item)
            yield from _iter_secrets(item, name)
    elif isinstance(value, str):
        yield from (user_info.split(":", 1)[-1] for user_info in _USER_INFO.findall(value))
        yield from (secret for pattern in (_QUERY_VALUE, _BARE_QUERY) for _, secret in pattern.findall(value))
