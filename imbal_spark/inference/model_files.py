"""Decodes the state of a saved model, and reads it from a local directory without Spark."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit
from zipfile import BadZipFile

import pyarrow as pa
import pyarrow.parquet as pq

from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.model import LocalModel
from imbal_spark.inference.predictors.calibrated import wrap_scorer
from imbal_spark.inference.serialization import ObjectDecoder, decode_state

FORMAT_VERSION = 3


class DamagedModelError(ImbalSparkError):
    """The files of a saved model cannot be decoded."""


@dataclass(frozen=True)
class ModelFiles:
    path: str
    parts: list[Mapping[str, Any]]  # the rows of the newest generation

    @staticmethod
    def from_local_path(path: str) -> "ModelFiles":
        if (scheme := urlsplit(path).scheme) not in ("", "file") and ":/" in path and len(scheme) > 1:
            raise ImbalSparkError(f"{path} is not a local path. Start a Spark session, or copy the model to this host.")
        directory = Path(path.removeprefix("file://").removeprefix("file:"))
        if not (files := sorted(directory.glob("state/[01]/part-*"))):
            raise create_missing_model_error(path)
        rows = []
        for file in files:
            try:
                rows += pq.ParquetFile(file).read().to_pylist()
            except pa.ArrowInvalid:
                raise create_truncated_model_error(path, os.fspath(file)) from None
        if not rows:
            raise create_truncated_model_error(path, f"{path}/state")
        generation = max(row["generation"] for row in rows)
        return ModelFiles(path, [row for row in rows if row["generation"] == generation])

    def get_stage_path(self, index: int) -> str:
        return f"{self.path}/stages/{self.parts[0]['generation'] % 2}/{index}"

    def decode_state(self, decode_object: ObjectDecoder) -> dict[str, Any]:
        require_readable_format(self.parts[0]["version"], self.path)
        content: Iterable[bytes] = (row["content"] for row in sorted(self.parts, key=lambda row: row["part"]))
        try:
            return decode_state(b"".join(content), decode_object)
        except (BadZipFile, KeyError, TypeError) as error:
            raise DamagedModelError(f"The model at {self.path} is damaged ({error!r}). Save it again.") from error


def require_readable_format(version: int, path: str) -> None:
    if version > FORMAT_VERSION:
        raise ImbalSparkError(
            f"The model at {path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade imbal-spark."
        )


def create_missing_model_error(path: str) -> ImbalSparkError:
    return ImbalSparkError(
        f"No imbal_spark model is saved at {path}. Check the path. Load a pipeline with PipelineModel.load, or "
        "one of its stages from stages/."
    )


def create_truncated_model_error(path: str, file: str) -> ImbalSparkError:
    return DamagedModelError(f"The model at {path} is damaged: {file} is truncated. Train or save it again.")


def raise_needs_pyspark(class_name: str, *_: object) -> NoReturn:
    raise ImbalSparkError(f"Loading a {class_name} needs PySpark. Install it with: pip install 'imbal-spark[spark]'")


def load_local_model(path: str) -> LocalModel:
    files = ModelFiles.from_local_path(path)
    state = files.decode_state(raise_needs_pyspark)
    if "head" not in (values := state["values"]):
        raise_needs_pyspark(state["class"])
    if inner_class := state["inner"].get("model"):  # of a CalibratedModel
        if not inner_class.startswith("imbal_spark."):
            raise_needs_pyspark(inner_class)
        inner = load_local_model(files.get_stage_path(0))
        values["scorer"] = wrap_scorer(inner.scorer, inner.decision_rule_.calibrator, values["places"])
    return LocalModel(state["uid"], values)
