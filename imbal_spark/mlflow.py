"""Logs a fitted classifier to MLflow as a pyfunc model, which scores without Spark. It needs the `mlflow` extra."""

import math
import pickle
import tempfile
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from imbal_spark import __version__
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.inputs import InputColumn
from imbal_spark.inference.model import FittedClassifier, LocalModel
from imbal_spark.inference.model_files import FORMAT_VERSION, raise_needs_pyspark, require_readable_format
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.serialization import decode_state, encode_state, trusted
from imbal_spark.metrics.scores import LARGER_IS_BETTER
from imbal_spark.signatures import document_params

_REQUIRED_PACKAGES = ("numpy", "pandas", "pyarrow", "scipy")
# MLflow's type by Spark's type name. Any other is "double".
_COLUMN_TYPES = {
    **{name: name for name in ("boolean", "integer", "long", "float", "string", "binary")},
    **dict.fromkeys(("byte", "short"), "integer"),
    **dict.fromkeys(("char", "varchar"), "string"),
    **dict.fromkeys(("date", "timestamp_ntz"), "datetime"),
}


@document_params(
    model="A fitted classifier of this package.",
    name="The name of the logged model.",
    registered_model_name="The name under which to register it as a new version. None does not register it.",
    pip_requirements="The packages for serving. None is this release, with the installed NumPy, pandas, pyarrow and "
    "SciPy.",
)
def log_model(
    model: FittedClassifier,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    pip_requirements: list[str] | None = None,
) -> Any:
    """Log `model` with its signature, training parameters and holdout metrics, and return MLflow's `ModelInfo`.

    It uses the active run, or else a new one. The pyfunc returns `score` and `prediction`, as `predict_outputs` does.
    """
    try:
        import mlflow
    except ImportError:
        raise ImbalSparkError("MLflow is not installed. Install it with: pip install 'imbal-spark[mlflow]'") from None
    if not (scorer := model.find_scorer() if isinstance(model, FittedClassifier) else None):
        raise ImbalSparkError(
            f"log_model needs a fitted classifier of this package that wraps no Spark ML model, not this "
            f"{type(model).__name__}. Use mlflow.spark for that."
        )
    params = {key: value for key, value in model.get_training_params().items() if value is not None}
    values = {"head": model.decision_rule_, "scorer": scorer, "column_roles": dict(model.column_roles_)}
    state = {"version": FORMAT_VERSION, "uid": model.uid, "values": values | {"training_params": params}}
    metrics = {key: model.metrics_[key] for key in LARGER_IS_BETTER} if model.metrics_ else {}
    metrics |= {} if model.threshold_ is None else {"threshold": model.threshold_}
    requirements = [f"imbal-spark=={__version__}", *(f"{n}=={metadata.version(n)}" for n in _REQUIRED_PACKAGES)]
    with ExitStack() as exit_stack:
        if not (run := mlflow.active_run()):
            run = exit_stack.enter_context(mlflow.start_run())
        path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()), "model.npz")
        path.write_bytes(encode_state(state, pickle.dumps))
        info = mlflow.pyfunc.log_model(
            name=name,
            loader_module=__name__,
            data_path=str(path),
            signature=_build_signature(model, scorer),
            pip_requirements=pip_requirements or requirements,
            registered_model_name=registered_model_name,
            params=params,
            metadata={"uid": model.uid},
        )
        # A run's parameters cannot change, so those of a second model are only on the logged model.
        logged_params = mlflow.get_run(run.info.run_id).data.params
        mlflow.log_params({key: value for key, value in params.items() if key not in logged_params})
        mlflow.log_metrics(
            {key: value for key, value in metrics.items() if math.isfinite(value)}, model_id=info.model_id
        )
    return info


def _build_signature(model: FittedClassifier, scorer: Scorer) -> Any:
    """Every input is optional, because MLflow refuses a null in a required integer. The model refuses a missing one."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, Schema
    from mlflow.types.schema import AnyType, Array, Object, Property

    encoder, tree = scorer.encoder, dict[str, Any]()
    inputs = {name: InputColumn([name]) for name in model.decision_rule_.cost_cols if name}
    for name, column in (inputs | {name: encoder.get_input(name) for name in encoder.feature_names}).items():
        type_name = column.type_name or ("string" if name in encoder.levels else "double")
        data_type = DataType[_COLUMN_TYPES.get(type_name, "double")]
        # MLflow's types refuse a time that has a zone, and the floats in which pandas keeps integers that have nulls.
        has_nulls = name in (roles := model.column_roles_) and roles[name].null_fraction
        if type_name == "timestamp" or (has_nulls and data_type in (DataType.integer, DataType.long)):
            data_type = AnyType()
        fields = tree
        for struct_name in column.path[:-1]:
            fields = fields.setdefault(struct_name, {})
        fields[column.path[-1]] = Array(DataType.double) if name in encoder.array_lengths else data_type

    def build_type(node: Any) -> Any:
        is_struct = isinstance(node, dict)
        return Object([Property(n, build_type(f), required=False) for n, f in node.items()]) if is_struct else node

    label_type = {bool: "boolean", int: "long", float: "double"}.get(type(model.classes_[0]), "string")
    return ModelSignature(
        Schema([ColSpec(build_type(node), name, required=False) for name, node in tree.items()]),
        Schema([ColSpec("double", "score"), ColSpec(label_type, "prediction")]),
    )


class _PyfuncModel:
    def __init__(self, model: LocalModel) -> None:
        self.model = model

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        return self.model.predict_outputs(model_input)

    def get_raw_model(self) -> LocalModel:
        return self.model


def _load_pyfunc(path: str) -> _PyfuncModel:
    """MLflow calls this. Loading any pyfunc runs the code that its files name, so pickled learners are allowed."""
    with trusted():
        state = decode_state(Path(path).read_bytes(), raise_needs_pyspark)
    require_readable_format(state["version"], path)
    return _PyfuncModel(LocalModel(state["uid"], state["values"]))
