"""Serializes a model's state as JSON and NumPy arrays.

Decoding builds listed classes from plain values. It runs no other code, except for pickles inside `trusted()`.

Stored names never change. A field that a later format added has a default, with which older models score as before.
To rename an attribute, replace "stored_name" in STORED_CLASSES by
stored_name="new_attribute".
"""

import io
import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any

import numpy as np

from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.calibrator import Calibrator
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.derivation import Derivation, TextFeatures, TimeFeature
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.distributions import ColumnDistribution, TrainingSummary
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.inputs import InputColumn
from imbal_spark.inference.predictors.boosted_trees import BoostedTreesPredictor
from imbal_spark.inference.predictors.calibrated import CalibratedPredictor
from imbal_spark.inference.predictors.extra_trees import ExtraTreesPredictor
from imbal_spark.inference.predictors.linear import LinearPredictor
from imbal_spark.inference.predictors.neural_network import NeuralNetworkPredictor
from imbal_spark.inference.predictors.sklearn_estimator import SklearnPredictor
from imbal_spark.inference.predictors.target_encoding import TargetEncodedPredictor, TargetEncoder
from imbal_spark.inference.predictors.voting import VotingPredictor
from imbal_spark.inference.role_table import ColumnRole
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.threshold import ThresholdCriterion
from imbal_spark.metrics.scores import Metrics

ObjectEncoder = Callable[[Any], tuple[str, dict[str, Any]] | bytes]
ObjectDecoder = Callable[[str, dict[str, Any]], Any]

_PICKLE_FREE_PACKAGES = ("imbal_spark.inference.", "imbal_spark.metrics.")  # their classes must be in STORED_CLASSES
_is_trusted = ContextVar("is_trusted", default=False)


@dataclass(frozen=True)
class StoredClass:
    cls: type
    attributes: dict[str, str]  # attribute names by stored field name

    def get_stored_name(self, attribute: str) -> str:
        for stored_name, candidate in self.attributes.items():
            if candidate == attribute:
                return stored_name
        raise ImbalSparkError(
            f"Cannot save the attribute {attribute!r} of {self.cls.__name__}: it has no stored name. "
            "Add it to the class's entry in the table of stored classes."
        )


def map_class(cls: type, /, *unchanged: str, **renamed: str) -> StoredClass:
    """`unchanged` are the attributes that are stored under their own names; `renamed` is stored_name="attribute"."""
    return StoredClass(cls, {name: name for name in unchanged} | renamed)


STORED_CLASSES = {
    "Encoder": map_class(
        Encoder,
        *("levels", "derivation", "inputs", "time_zone"),
        numeric="numeric_columns",
        sequences="array_lengths",
        text="string_columns",
    ),
    "Derivation": map_class(Derivation, "time_features", "text_features"),
    "TimeFeature": map_class(TimeFeature, "kind", "column", "end_column", "source"),
    "TextFeatures": map_class(TextFeatures, "vocabulary", "bucket_count"),
    "InputColumn": map_class(
        InputColumn, "path", "type_name", "ignores_case", "index_levels", "slot_names", "slot_levels"
    ),
    "ColumnRole": map_class(ColumnRole, "role", "reason", "features", "is_probable_leak", "null_fraction"),
    "Design": map_class(
        DesignMatrixTransformer,
        "z_limits",
        centre="mean",
        spread="standard_deviation",
        gappy="nullable_indices",
        levels="one_hot_widths",
    ),
    "Calibrator": map_class(Calibrator, "knots", "slopes", "bias", floor="smoothing"),
    "Scorer": map_class(Scorer, "encoder", "predictor", "importances", "summary"),
    "TrainingSummary": map_class(TrainingSummary, "distributions", "reference_row"),
    "ColumnDistribution": map_class(
        ColumnDistribution,
        *("edges", "fractions", "mean", "median", "low", "high", "magnitude", "zero_fraction", "is_continuous"),
    ),
    "Holdout": map_class(HoldoutPredictions, "raw_scores", "y", "weights", "costs"),
    "ThresholdCriterion": map_class(
        ThresholdCriterion,
        *("threshold", "beta", "min_precision", "min_recall", "alert_rate", "max_false_positive_rate", "costs"),
        *("decision_rule", "cost_matrix"),
    ),
    "CalibratedPredictor": map_class(CalibratedPredictor, "predictor", "calibrator", "class_indices"),
    "Head": map_class(
        DecisionRule,
        *("classes", "label_type", "calibrator", "threshold", "metrics", "notes", "label_col"),
        *("class_scales", "class_offsets", "cost_matrix", "cost_cols", "default_costs", "criterion", "holdout"),
        rare_first="class_order_by_rarity",
        positive="positive_index",
        by_raw="uses_raw_scores",
    ),
    "Metrics": map_class(
        Metrics,
        *("average_precision", "roc_auc", "brier", "log_loss", "g_mean", "balanced_accuracy", "mcc", "precision"),
        *("recall", "f1", "per_class", "curves", "top_k", "precision_at_k", "recall_at_k", "groups"),
    ),
    "Linear": map_class(LinearPredictor, design="transformer", theta="coefficients", squashed="applies_arcsinh"),
    "Boosted": map_class(
        BoostedTreesPredictor,
        *("children", "leaf_counts"),
        centre="feature_offsets",
        start="initial_margins",
        column="split_features",
        threshold="thresholds",
        subset="category_set_indices",
        subsets="category_sets",
        values="leaf_values",
        gains="feature_importances",
    ),
    "Forest": map_class(
        ExtraTreesPredictor,
        *("children", "leaf_weights"),
        design="transformer",
        sizes="node_counts",
        feature="split_features",
        threshold="thresholds",
        shares="class_probabilities",
        gains="feature_importances",
    ),
    "NeuralNetwork": map_class(NeuralNetworkPredictor, "transformer", "layer_weights", "layer_biases"),
    "Foreign": map_class(SklearnPredictor, "estimator", design="transformer", classes="class_count"),
    "Rates": map_class(TargetEncoder, columns="column_indices", tables="encoding_tables"),
    "Rated": map_class(TargetEncodedPredictor, rates="target_encoder", member="predictor"),
    "Vote": map_class(
        VotingPredictor, "bags", weights="learner_weights", hard="is_hard", rare_first="class_order_by_rarity"
    ),
}


@contextmanager
def trusted(trust: bool = True) -> Iterator[None]:
    """Within this block, saved models may contain pickled objects, such as your own scikit-learn base learners.

    Loading those runs code from the file. Use it around `PipelineModel.load`; this package's `load` methods take
    `trusted=True`.

    Args:
        trust: Whether to allow them. False keeps the setting of an enclosing block.
    """
    token = _is_trusted.set(trust or _is_trusted.get())
    try:
        yield
    finally:
        _is_trusted.reset(token)


def require_trust(description: str) -> None:
    if not _is_trusted.get():
        raise ImbalSparkError(
            f"This model contains {description}, and loading that runs code from the file. If you trust its source, "
            "load it with trusted=True, or inside `with imbal_spark.trusted():`."
        )


def encode_state(state: Any, encode_object: ObjectEncoder) -> bytes:
    """Serialize `state` as an .npz archive.

    For a value that is neither plain nor in STORED_CLASSES, `encode_object(value)` returns either its stored class name
    and its fields by stored name, which are encoded recursively, or its pickled bytes.
    """
    arrays: dict[str, Any] = {}
    array_names: dict[int, str] = {}  # by id(), so that an array that several base learners share is stored once
    class_names = {entry.cls: name for name, entry in STORED_CLASSES.items()}

    def add_array(array: Any) -> str:
        arrays[name := array_names.setdefault(id(array), f"a{len(arrays)}")] = array
        return name

    def encode_instance(class_name: str, values: dict[str, Any]) -> dict[str, Any]:
        return {"class": class_name, "fields": {name: encode_value(value) for name, value in values.items()}}

    def encode_value(value: Any) -> Any:
        cls = type(value)
        if name := class_names.get(cls):
            entry = STORED_CLASSES[name]
            return encode_instance(name, {entry.get_stored_name(f.name): getattr(value, f.name) for f in fields(value)})
        if cls.__module__.startswith(_PICKLE_FREE_PACKAGES) and not isinstance(value, dict):
            raise ImbalSparkError(
                f"Cannot save an instance of {cls.__module__}.{cls.__qualname__}: the class has no stored name. "
                f"If it belongs in a saved model, add it to {__name__}.STORED_CLASSES."
            )
        if isinstance(value, np.generic | Decimal):
            return int(value) if isinstance(value, Decimal) else value.item()
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | tuple):
            return list(map(encode_value, value))
        if isinstance(value, dict):
            return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
        if isinstance(value, np.ndarray):
            return {"array": add_array(value)}
        if isinstance(encoded := encode_object(value), bytes):
            return {"pickle": add_array(np.frombuffer(encoded, np.uint8)), "of": cls.__name__}
        return encode_instance(*encoded)

    document, buffer = json.dumps(encode_value(state)).encode(), io.BytesIO()
    np.savez(buffer, json=np.frombuffer(document, np.uint8), **arrays)
    return buffer.getvalue()


def decode_state(content: bytes, decode_object: ObjectDecoder) -> Any:
    """Invert `encode_state`. `decode_object(stored_class_name, fields)` builds a class that STORED_CLASSES lacks."""
    arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))

    def decode_value(value: Any) -> Any:
        match value:
            case list():
                return list(map(decode_value, value))
            case {"dict": pairs}:
                return {decode_value(key): decode_value(item) for key, item in pairs}
            case {"array": name}:
                return arrays[name]
            case {"class": name, "fields": encoded_fields}:
                values = {field: decode_value(item) for field, item in encoded_fields.items()}
                if entry := STORED_CLASSES.get(name):
                    return entry.cls(**{entry.attributes[field]: item for field, item in values.items()})
                return decode_object(name, values)
            case {"pickle": name, "of": class_name}:
                require_trust(f"a pickled {class_name}")
                return pickle.loads(arrays[name].tobytes())
        return value

    return decode_value(json.loads(arrays["json"].tobytes()))
