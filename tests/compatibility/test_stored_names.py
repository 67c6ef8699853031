"""The names in saved models are fixed, and independent of the names of Python classes and attributes."""

import dataclasses
import io
import json
from collections import ChainMap
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow.parquet as pq
import pytest
from compatibility.record import FIXTURE_DIRECTORY
from helpers import expect_error

import imbal_spark
from imbal_spark import SMOTE, ClassWeighter, ClassWeighterModel, DriftLimits, RunReport, SamplerChain, api, load_model
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.predictors.target_encoding import TargetEncodedPredictor
from imbal_spark.inference.serialization import STORED_CLASSES, decode_state, encode_state, map_class
from imbal_spark.ml import persistence
from imbal_spark.sampling.base import Sampler

# Format 1, as the first release wrote it. Names may be added, but none may be changed or removed.
SAMPLER_FIELDS = (
    "label_col feature_cols categorical_cols exclude_cols id_col group_cols sampling_strategy scale recall "
    "random_state scratch_dir"
)
EXPECTED_VALUE_NAMES = {
    "Encoder": "numeric sequences levels text",
    "Design": "centre spread gappy levels",
    "Calibrator": "floor knots slopes bias",
    "Scorer": "encoder predictor",
    "Head": "classes label_type rare_first positive calibrator threshold by_raw metrics notes label_col",
    "Metrics": "average_precision roc_auc brier log_loss g_mean balanced_accuracy mcc precision recall f1 per_class "
    "curves",
    "Linear": "design theta squashed",
    "Boosted": "centre start column threshold subset subsets children values gains",
    "Forest": "design sizes children feature threshold shares gains",
    "Foreign": "design estimator classes",
    "Rates": "columns tables",
    "Rated": "rates member",
    "Vote": "bags weights hard rare_first",
}
EXPECTED_SAMPLER_NAMES = {
    "RandomOverSampler": f"{SAMPLER_FIELDS} provenance",
    "SMOTE": f"{SAMPLER_FIELDS} provenance k_neighbors",
    "SMOTENC": f"{SAMPLER_FIELDS} provenance k_neighbors categorical_features",
    "SMOTEN": f"{SAMPLER_FIELDS} provenance k_neighbors",
    "BorderlineSMOTE": f"{SAMPLER_FIELDS} provenance k_neighbors m_neighbors kind",
    "ADASYN": f"{SAMPLER_FIELDS} provenance n_neighbors",
    "RandomUnderSampler": f"{SAMPLER_FIELDS} weight_col",
    "NearMiss": f"{SAMPLER_FIELDS} weight_col version n_neighbors n_neighbors_ver3",
    "TomekLinks": f"{SAMPLER_FIELDS} weight_col",
    "EditedNearestNeighbours": f"{SAMPLER_FIELDS} weight_col n_neighbors kind_sel",
    "RepeatedEditedNearestNeighbours": f"{SAMPLER_FIELDS} weight_col n_neighbors kind_sel max_iter",
    "AllKNN": f"{SAMPLER_FIELDS} weight_col n_neighbors kind_sel allow_minority",
    "NeighbourhoodCleaningRule": f"{SAMPLER_FIELDS} weight_col n_neighbors threshold_cleaning",
    "SMOTETomek": f"{SAMPLER_FIELDS} smote weight_col tomek",
    "SMOTEENN": f"{SAMPLER_FIELDS} smote weight_col enn",
    "SamplerChain": f"{SAMPLER_FIELDS} samplers weight_col",
}
# Added by formats 2 and 3. Only the samplers that have weight_col have record_state.
ADDED_SAMPLER_FIELDS = ("explicit_params", "column_roles", "metric", "record_state")
ADDED_VALUE_NAMES = {
    "Encoder": "derivation inputs time_zone",
    "Design": "z_limits",
    "Scorer": "importances summary",
    "Head": "class_scales class_offsets cost_matrix cost_cols default_costs criterion holdout",
    "Metrics": "top_k precision_at_k recall_at_k groups",
    "Boosted": "leaf_counts",
    "Forest": "leaf_weights",
    "TrainingSummary": "distributions reference_row",
    "ColumnDistribution": "edges fractions mean median low high magnitude zero_fraction is_continuous",
    "Holdout": "raw_scores y weights costs",
    "ThresholdCriterion": "threshold beta min_precision min_recall alert_rate max_false_positive_rate costs "
    "decision_rule cost_matrix",
    "CalibratedPredictor": "predictor calibrator class_indices",
    "NeuralNetwork": "transformer layer_weights layer_biases",
    "Derivation": "time_features text_features",
    "TimeFeature": "kind column end_column source",
    "TextFeatures": "vocabulary bucket_count",
    "InputColumn": "path type_name ignores_case index_levels slot_names slot_levels",
    "ColumnRole": "role reason features is_probable_leak null_fraction",
}
ADDED_STAGE_NAMES = {
    **dict.fromkeys(
        ["BalancedBaggingModel", "BoostedModel", "FocalLogisticRegressionModel"],
        "column_roles training_params row_hashes",
    ),
    "CalibratedModel": "column_roles training_params row_hashes vector_input compresses_margins",
}
EXPECTED_STAGE_NAMES = {
    "BalancedBaggingClassifier": "",
    "BalancedBaggingModel": "head scorer bag_counts_",
    "BoostedClassifier": "",
    "BoostedModel": "head scorer",
    "CalibratedClassifier": "",
    "CalibratedModel": "head model places",
    "ResampledClassifier": "",
    "ClassWeighter": "",
    "ClassWeighterModel": "weights_",
    "FocalLogisticRegression": "",
    "FocalLogisticRegressionModel": "head scorer n_iter_",
    "FocalLossEvaluator": "",
    "ImbalanceEvaluator": "",
}


@dataclass
class UserSettings:
    depth: int


@dataclass
class RenamedPredictor:
    first: int
    second: int


class UserSampler(SMOTE):
    pass


class UserWeighterModel(ClassWeighterModel):
    _stored_attributes: ClassVar[dict[str, str]] = {**ClassWeighterModel._stored_attributes, "owner": "owner"}


def encode_value(value):
    return encode_state(value, persistence._encode_object)


def decode_value(content):
    return decode_state(content, persistence._decode_object)


def read_document(content, omits_added_fields=False):
    """Return the JSON document of a serialized state, in which each array's content replaces its name."""
    arrays = np.load(io.BytesIO(content))

    def convert_object(value):
        if omits_added_fields and "class" in value:
            is_sampler = value["class"] in EXPECTED_SAMPLER_NAMES
            added_fields = ADDED_SAMPLER_FIELDS if is_sampler else ADDED_VALUE_NAMES.get(value["class"], "").split()
            value["fields"] = {n: field for n, field in value["fields"].items() if n not in added_fields}
        if "array" not in value:
            return value
        array = arrays[value["array"]]
        return array.dtype.str, array.shape, array.tobytes()

    return json.loads(arrays["json"].tobytes(), object_hook=convert_object, parse_constant=str)


def find_public_subclasses(base_class):
    public_objects = {name: getattr(imbal_spark, name) for name in imbal_spark.__all__}
    return {name: cls for name, cls in public_objects.items() if isinstance(cls, type) and issubclass(cls, base_class)}


def split_field_names(*tables):
    """Return the union of the field names of each class in `tables`."""
    return {name: {field for table in tables for field in table.get(name, "").split()} for name in ChainMap(*tables)}


def test_stored_names_of_values_are_unchanged():
    actual = {name: set(entry.attributes) for name, entry in STORED_CLASSES.items()}
    assert actual == split_field_names(EXPECTED_VALUE_NAMES, ADDED_VALUE_NAMES)


def test_stored_names_of_all_public_samplers_are_unchanged():
    documents = [read_document(encode_value(cls())) for cls in find_public_subclasses(Sampler).values()]
    expected = {
        name: fields.union(ADDED_SAMPLER_FIELDS if "weight_col" in fields else ADDED_SAMPLER_FIELDS[:-1])
        for name, fields in split_field_names(EXPECTED_SAMPLER_NAMES).items()
    }
    assert {document["class"]: set(document["fields"]) for document in documents} == expected


def test_stored_names_of_all_public_stages_are_unchanged():
    stages = find_public_subclasses(persistence.PersistenceMixin)
    assert {name: set(cls._stored_attributes) for name, cls in stages.items()} == split_field_names(
        EXPECTED_STAGE_NAMES, ADDED_STAGE_NAMES
    )
    # Spark's Pipeline reader imports the stored class name.
    assert all(persistence._get_class_name(cls) == f"imbal_spark.{name}" for name, cls in stages.items())


@pytest.mark.parametrize("name", STORED_CLASSES)
def test_each_stored_class_has_a_stored_name_for_every_field(name):
    entry = STORED_CLASSES[name]
    assert sorted(entry.attributes.values()) == sorted(field.name for field in dataclasses.fields(entry.cls))


def test_released_states_are_encoded_again_with_the_same_names_and_values():
    # A pickle's bytes depend on library versions.
    paths = [path for path in FIXTURE_DIRECTORY.rglob("state/0") if "pickled_learner" not in path.parts]
    assert len(paths) == 17
    for path in paths:
        content = b"".join(pq.read_table(path).sort_by("part")["content"].to_pylist())
        assert read_document(encode_value(decode_value(content)), omits_added_fields=True) == read_document(content), (
            path
        )


def test_a_decoded_chain_step_keeps_a_parameter_that_was_set_to_its_default():
    chain = SamplerChain([SMOTE(random_state=0), SMOTE()], random_state=7)
    assert [step.random_state for step in decode_value(encode_value(chain)).list_steps()] == [0, 7]


def test_a_renamed_class_and_field_keep_their_stored_names(monkeypatch):
    content = encode_value(TargetEncodedPredictor(1, 2))
    monkeypatch.setitem(STORED_CLASSES, "Rated", map_class(RenamedPredictor, rates="first", member="second"))
    assert decode_value(content) == RenamedPredictor(first=1, second=2)
    assert read_document(encode_value(RenamedPredictor(1, 2))) == {
        "class": "Rated",
        "fields": {"rates": 1, "member": 2},
    }


def test_a_renamed_attribute_of_a_stage_keeps_its_stored_name(spark, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(ClassWeighterModel, "_stored_attributes", {"weights_": "renamed"})
        model = load_model(str(FIXTURE_DIRECTORY / "models" / "class_weighter"))
        model.save(str(tmp_path))
    assert model.renamed
    assert ClassWeighterModel.load(str(tmp_path)).weights_ == model.renamed


def test_a_package_class_without_a_stored_name_is_not_pickled():
    with expect_error("DriftLimits", "no stored name", "STORED_CLASSES"):
        encode_value({"values": [DriftLimits()]})
    with expect_error("Cannot save a RunReport"):
        encode_value({"values": [RunReport("train", {})]})


def test_a_field_without_a_stored_name_is_not_saved(monkeypatch):
    monkeypatch.delitem(STORED_CLASSES["Encoder"].attributes, "numeric")
    with expect_error("'numeric_columns'", "Encoder", "no stored name"):
        encode_value(Encoder([], {}, {}))


def test_a_stage_without_a_public_name_is_neither_saved_nor_loaded(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(api, "__all__", [name for name in api.__all__ if name != "ClassWeighter"])
    with expect_error("ClassWeighter", "not public"):
        ClassWeighter().save(str(tmp_path / "model"))
    assert not (tmp_path / "model").exists()
    with expect_error("imbal_spark.ClassWeighter", "Upgrade"):
        load_model(str(FIXTURE_DIRECTORY / "unfitted" / "class_weighter"))


def test_a_users_objects_are_pickled_and_require_trust():
    content = encode_value([UserSettings(3), UserSampler(k_neighbors=2)])
    with expect_error("a pickled UserSettings", "trusted=True"):
        decode_value(content)
    with imbal_spark.trusted():
        settings, sampler = decode_value(content)
    assert (settings.depth, type(sampler).__name__, sampler.k_neighbors) == (3, "UserSampler", 2)


def test_a_users_subclass_stores_inherited_and_own_attributes():
    params = {"param:label_col": "fraud", "param:output_col": "w", "param:weight_col": None}
    state = {**params, "weights_": {0: 1.0}, "owner": "risk"}
    model = UserWeighterModel.from_state("uid", state)
    assert (model.weights_, model.owner, model.get_state()) == ({0: 1.0}, "risk", state)
