"""Converts the errors of third-party learners."""

from collections.abc import Iterator
from contextlib import contextmanager

from imbal_spark.errors import ImbalSparkError


@contextmanager
def convert_learner_errors() -> Iterator[None]:
    """Reraise errors as `ImbalSparkError`, because each library has its own exception type for an invalid parameter."""
    try:
        yield
    except (ImbalSparkError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ImbalSparkError(f"The learner failed to fit: {reason} Check estimator_params.") from error
