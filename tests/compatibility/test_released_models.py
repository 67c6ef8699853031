"""Models and estimators that commit 94a9838 saved load with the same parameters and give the same scores."""

import pytest
from compatibility.assertions import assert_outputs_match, read_json
from compatibility.record import FIXTURE_DIRECTORY, STORED_MODELS, compute_model_outputs, describe_params
from helpers import expect_error
from pyspark.ml import PipelineModel

from imbal_spark import load_model

SCORE_TOLERANCE = 1e-12  # for a CPU's rounding of exp and of matrix products


def select_recorded_keys(actual, recorded):
    """Return `actual` without the dict keys that `recorded` lacks: a later release may add parameters."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        return {key: select_recorded_keys(value, recorded[key]) for key, value in actual.items() if key in recorded}
    if isinstance(actual, list) and isinstance(recorded, list):
        return [select_recorded_keys(*pair) for pair in zip(actual, recorded, strict=True)]
    return actual


@pytest.mark.parametrize("name", STORED_MODELS)
def test_a_released_model_gives_the_released_scores(recorded_input, name):
    path = str(FIXTURE_DIRECTORY / "models" / name)
    model = PipelineModel.load(path) if name == "pipeline" else load_model(path, trusted=name == "pickled_learner")
    outputs = compute_model_outputs(name, model, recorded_input)
    assert_outputs_match(outputs, read_json(f"scores/{name}.json"), SCORE_TOLERANCE)


def test_a_released_model_with_a_pickled_learner_requires_trust(spark):
    with expect_error("a pickled GaussianNB", "trusted=True"):
        load_model(str(FIXTURE_DIRECTORY / "models" / "pickled_learner"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.contract] if name == "all_samplers" else [])
        for name in read_json("unfitted_params.json")
    ],
)
def test_a_released_unfitted_stage_keeps_its_parameters(spark, name):
    expected = read_json("unfitted_params.json")[name]
    actual = describe_params(load_model(str(FIXTURE_DIRECTORY / "unfitted" / name)))
    assert select_recorded_keys(actual, expected) == expected
