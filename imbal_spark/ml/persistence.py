"""Saves and loads stages and samplers.

A class of this package is stored under its public name, as "imbal_spark.NAME", which Spark's Pipeline reader imports
too. Its parameters are public, and are stored under their own names.
"""

import json
import os
import time
from importlib import import_module
from typing import Any, ClassVar, Self

import pyarrow as pa
import pyspark
from pyspark import cloudpickle
from pyspark.ml.param import Params
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from imbal_spark.arrays import iter_slices
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference import serialization
from imbal_spark.inference.model_files import (
    FORMAT_VERSION,
    ModelFiles,
    create_missing_model_error,
    create_truncated_model_error,
)
from imbal_spark.ml.model_directory import STATE_SCHEMA, check_destination, read_state
from imbal_spark.runtime.frames import create_frame_from_arrow
from imbal_spark.runtime.session_capabilities import find_active_session

_PACKAGE = "imbal_spark"
_PARAM_PREFIX = "param:"


class PersistenceMixin(Params, MLWritable, MLReadable[Any]):
    # The fitted attributes by stored name. Stored names are part of the format, and never change.
    _stored_attributes: ClassVar[dict[str, str]] = {}
    _stored_defaults: ClassVar[dict[str, Any]] = {}  # for the stored names that an earlier format lacks

    def get_state(self) -> dict[str, Any]:
        """Return the parameters and the fitted attributes by stored name."""
        params = {_PARAM_PREFIX + param.name: value for param, value in self.extractParamMap().items()}
        return params | {name: getattr(self, attribute) for name, attribute in self._stored_attributes.items()}

    @classmethod
    def from_state(cls, uid: str, values: dict[str, Any]) -> Self:
        """Invert `get_state`."""
        stage = cls(
            **{n.removeprefix(_PARAM_PREFIX): value for n, value in values.items() if n.startswith(_PARAM_PREFIX)}
        )
        values = cls._stored_defaults | values
        vars(stage).update({attribute: values[name] for name, attribute in cls._stored_attributes.items()})
        return stage._resetUid(uid)

    def write(self) -> MLWriter:
        """Return a writer, as in `write().overwrite().save(path)`."""
        return ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader[Any]:
        """Return a reader, as in `read().load(path)`."""
        return _ModelReader(cls)

    @classmethod
    def load(cls, path: str, trusted: bool = False) -> Self:
        """Load an instance of this class from `path`. `trusted` is as for `load_model`."""
        return load_instance(cls, path, trusted)


def load_instance(expected_class: type, path: str, trusted: bool) -> Any:
    with serialization.trusted(trusted):
        return _ModelReader(expected_class).load(path)


def _is_sampler(value: Any) -> bool:
    return hasattr(value, "fit_resample")


def _get_class_name(cls: type) -> str:
    if cls.__module__.partition(".")[0] != _PACKAGE:
        return f"{cls.__module__}.{cls.__name__}"
    if cls.__name__ not in import_module(_PACKAGE).__all__:
        raise ImbalSparkError(f"Cannot save an instance of {cls.__module__}.{cls.__name__}: the class is not public.")
    return f"{_PACKAGE}.{cls.__name__}"


def _import_class(qualified_name: str) -> Any:
    module, _, name = qualified_name.rpartition(".")
    if module == _PACKAGE and name not in import_module(_PACKAGE).__all__:
        raise ImbalSparkError(f"This release cannot load the stored class {qualified_name}. Upgrade imbal-spark.")
    if module != _PACKAGE and not module.startswith("pyspark.ml."):
        serialization.require_trust(f"a {qualified_name}")
    return getattr(import_module(module), name)


def _encode_object(value: Any) -> tuple[str, dict[str, Any]] | bytes:
    module, _, name = _get_class_name(type(value)).rpartition(".")
    if module != _PACKAGE:
        return cloudpickle.dumps(value.clone() if _is_sampler(value) else value)  # a fitted sampler holds DataFrames
    if not _is_sampler(value):
        raise ImbalSparkError(f"Cannot save a {name} as the value of a parameter.")
    return name, {**value.get_params(), "explicit_params": sorted(value.explicit_params)}


def _decode_object(class_name: str, fields: dict[str, Any]) -> Any:
    if not _is_sampler(sampler_class := _import_class(f"{_PACKAGE}.{class_name}")):
        raise KeyError(class_name)
    explicit_params = set(fields.pop("explicit_params", ()))
    sampler = sampler_class(**fields)
    sampler.explicit_params = explicit_params
    return sampler


class _HasSession:
    """PySpark's `sparkSession` property starts a classic session if none was given, which fails on Connect 3.5."""

    spark: SparkSession | None = None

    def session(self, sparkSession: SparkSession) -> Self:
        self.spark = sparkSession
        return self


class ModelWriter(_HasSession, MLWriter):
    def __init__(self, instance: Any) -> None:
        super().__init__()
        self.instance = instance

    def save(self, path: str) -> None:
        spark, instance, path = self.spark or SparkSession.active(), self.instance, os.fspath(path).rstrip("/")
        previous = check_destination(
            spark, path, self.shouldOverwrite, "Replace it with write().overwrite().save(...)."
        )
        generation = 0 if previous is None or previous.generation is None else previous.generation + 1

        uid, values = ("", {"sampler": instance}) if _is_sampler(instance) else (instance.uid, instance.get_state())
        stages: dict[str, Any] = {
            name: value for name, value in values.items() if isinstance(value, Params) and not _is_sampler(value)
        }
        state = {
            "class": (class_name := _get_class_name(type(instance))),
            "uid": uid,
            "inner": {name: _get_class_name(type(stage)) for name, stage in stages.items()},
            "values": {name: value for name, value in values.items() if name not in stages},
        }
        content = serialization.encode_state(state, _encode_object)
        for index, stage in enumerate(stages.values()):
            stage.write().overwrite().save(f"{path}/stages/{generation % 2}/{index}")

        parts = [content[block] for block in iter_slices(len(content), 1 << 20)]
        columns = [[generation] * len(parts), [FORMAT_VERSION] * len(parts), list(range(len(parts))), parts]
        table = pa.table(columns, names=["generation", "version", "part", "content"])
        create_frame_from_arrow(spark, table, STATE_SCHEMA).write.mode("overwrite").parquet(
            f"{path}/state/{generation % 2}"
        )
        metadata: dict[str, Any] = {"class": class_name, "formatVersion": FORMAT_VERSION, "uid": uid, "paramMap": {}}
        metadata |= {"timestamp": int(time.time() * 1000), "sparkVersion": pyspark.__version__, "defaultParamMap": {}}
        line = create_frame_from_arrow(spark, pa.table({"value": [json.dumps(metadata)]}), "value string")
        line.write.mode("overwrite").text(f"{path}/metadata")
        if previous:
            spark.createDataFrame([], STATE_SCHEMA).write.mode("overwrite").parquet(
                f"{path}/state/{1 - generation % 2}"
            )


def _read_model_files(spark: SparkSession, path: str) -> ModelFiles:
    if not (stored := read_state(spark, path)):
        raise create_missing_model_error(path)
    if stored.damaged_files or not stored.rows or stored.generation is None:
        raise create_truncated_model_error(path, next(iter(stored.damaged_files), f"{path}/state"))
    return ModelFiles(path, [row.asDict() for row in stored.rows.collect()])


class _ModelReader(_HasSession, MLReader[Any]):
    def __init__(self, expected_class: type) -> None:
        super().__init__()
        self.expected_class = expected_class

    def load(self, path: str) -> Any:
        spark, path = self.spark or find_active_session(), os.fspath(path).rstrip("/")
        files = _read_model_files(spark, path) if spark else ModelFiles.from_local_path(path)
        state = files.decode_state(_decode_object)
        values = state["values"]
        cls = type(values["sampler"]) if "sampler" in values else _import_class(state["class"])
        if not issubclass(cls, self.expected_class):
            raise ImbalSparkError(f"{path} has a {cls.__name__}, not a {self.expected_class.__name__}. Use load_model.")
        for index, (name, class_name) in enumerate(state["inner"].items()):
            values[name] = _import_class(class_name).load(files.get_stage_path(index))
        return values["sampler"] if "sampler" in values else cls.from_state(state["uid"], values)
