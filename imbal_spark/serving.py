"""The public names that need no PySpark. Import them from `imbal_spark`."""

import os
from typing import Any

from imbal_spark.errors import ImbalSparkError, MissingInputError, TargetBusyError
from imbal_spark.inference import serialization
from imbal_spark.inference.drift_report import DriftLimits, DriftReport
from imbal_spark.inference.model import LocalModel
from imbal_spark.inference.model_files import load_local_model
from imbal_spark.inference.role_table import ColumnRole, ColumnRoleTable
from imbal_spark.inference.serialization import trusted
from imbal_spark.metrics.scores import Metrics
from imbal_spark.signatures import document_params

__all__ = [
    "ColumnRole",
    "ColumnRoleTable",
    "DriftLimits",
    "DriftReport",
    "ImbalSparkError",
    "LocalModel",
    "Metrics",
    "MissingInputError",
    "TargetBusyError",
    "load_model",
    "trusted",
]


@document_params(
    path="Any path that the active Spark session can read. Without a session, a local path.",
    trusted="Whether to allow pickled objects, such as your own scikit-learn base learners. Loading those runs code.",
)
def load_model(path: str, trusted: bool = False) -> Any:
    """Load the model, estimator, evaluator or sampler that is saved at `path`.

    A fitted classifier needs neither Java nor PySpark. If PySpark is not installed, it is a `LocalModel`.
    """
    try:
        import pyspark  # noqa: F401
    except ImportError:
        with serialization.trusted(trusted):
            return load_local_model(os.fspath(path).rstrip("/"))
    from imbal_spark.ml.persistence import load_instance

    return load_instance(object, path, trusted)
