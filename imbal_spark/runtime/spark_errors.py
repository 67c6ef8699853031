"""Conversion of Spark's exceptions to this package's errors and warnings."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.errors import PySparkException

from imbal_spark.errors import ImbalSparkError
from imbal_spark.masking import mask_urls

DAMAGED_FILE_PATTERN = (  # in Spark's message or its causes
    "not a Parquet file|CANNOT_READ_FILE_FOOTER|Malformed ORC|MALFORMED_RECORD|EOFException|ChecksumException"
)
logger = logging.getLogger("imbal_spark")


@contextmanager
def convert_to_input_error(message: str) -> Iterator[None]:
    """Raise an error of Spark or of a file system as `ImbalSparkError`, prefixed with `message`.

    Use it for the first access to a location that the user named.
    """
    try:
        yield
    except Exception as error:
        reraise_executor_error(error)
        if isinstance(error, PySparkException | OSError) or hasattr(error, "java_exception"):
            raise ImbalSparkError(f"{message} {summarize_error(error)}") from error
        raise


@contextmanager
def log_and_suppress_errors(message: str) -> Iterator[None]:
    """Log an exception as a warning. Reporting and cleanup must neither hide a run's failure nor undo its success."""
    try:
        yield
    except Exception as error:
        logger.warning(f"{message}: {summarize_error(error)}")


def reraise_executor_error(error: Exception) -> None:
    """If Spark's `error` wraps an `ImbalSparkError` from an executor, raise that."""
    if not isinstance(error, ImbalSparkError) and (match := re.search(r"ImbalSparkError: (.+)", str(error))):
        raise ImbalSparkError(match[1]) from error


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, without the plan and the stack trace."""
    cause = getattr(error, "java_exception", None)
    return mask_urls(str(error if cause is None else cause.toString()).strip().partition("\n")[0])
