"""Class-imbalance toolkit for Apache Spark.

Names are imported on first use, so that an executor loads only the modules that its task needs.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from imbal_spark.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "mlflow":
        return import_module("imbal_spark.mlflow")
    if name == "__all__":
        return import_module("imbal_spark.api").__all__
    if not (name.startswith("_") or find_spec(f"imbal_spark.{name}")):
        for module in map(import_module, ("imbal_spark.serving", "imbal_spark.api")):  # the second needs PySpark
            if name in module.__all__:
                return getattr(module, name)
    raise AttributeError(f"module 'imbal_spark' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
