"""With the same rows and seed, samplers, searches, splits and classifiers give the results of commit 94a9838."""

import warnings

import numpy as np
import pytest
from compatibility.assertions import (
    CATEGORY_COLUMNS,
    assert_outputs_match,
    assert_probabilities_similar,
    assert_rows_match_recording,
    read_json,
)
from compatibility.record import (
    ESTIMATOR_FACTORIES,
    TABLE_FUNCTIONS,
    compute_model_outputs,
    create_samplers,
    get_library_versions,
    prepare_model_input,
)

import imbal_spark

FIT_TOLERANCE = 1e-6  # for a CPU's rounding: holdout scores pass through float32
# The libraries whose algorithms determine each fit. The other cases depend on no version.
FITTING_LIBRARIES = {
    "bagging": ["lightgbm", "scikit-learn"],
    "multiclass_bagging": ["lightgbm"],
    "boosted": ["lightgbm"],
    "calibrated": ["pyspark"],
}


def assert_fit_matches_recording(outputs, name, versions):
    """Require the recorded outputs. If a library of the fit has another version, similar ones pass with a warning."""
    expected, recorded_versions = read_json(f"scores/{name}.json"), read_json("manifest.json")["versions"]
    # The release reported split gains or coefficient sizes as importances.
    outputs, expected = ({k: v for k, v in d.items() if k != "feature_importances_"} for d in (outputs, expected))
    changed = [
        library for library in FITTING_LIBRARIES.get(name, []) if versions[library] != recorded_versions[library]
    ]
    try:
        assert_outputs_match(outputs, expected, FIT_TOLERANCE)
    except AssertionError:
        if not changed:
            raise
        assert (outputs.keys(), outputs["classes_"]) == (expected.keys(), expected["classes_"])
        assert_probabilities_similar(outputs["probability"], expected["probability"])
        warnings.warn(
            f"The outputs of {name!r} are similar to the recording, but not equal. To compare them exactly, install "
            f"the versions of {changed} in manifest.json.",
            stacklevel=2,
        )


@pytest.fixture
def voting_smote(monkeypatch):
    """In the release, SMOTE was what SMOTENC is."""
    monkeypatch.setattr(imbal_spark.SMOTE, "votes_on_categories", True)


def test_every_public_sampler_has_a_recording():
    public = {value for name in imbal_spark.__all__ if hasattr(value := getattr(imbal_spark, name), "fit_resample")}
    assert public - {imbal_spark.SamplerChain} == set(map(type, create_samplers().values()))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.contract] if name == "smote" else []) for name in create_samplers()]
)
@pytest.mark.usefixtures("voting_smote")
def test_a_sampler_gives_the_recorded_rows(recorded_input, name):
    ignored_columns = CATEGORY_COLUMNS if name in ("borderline_smote", "adasyn") else ()
    assert_rows_match_recording(create_samplers()[name].fit_resample(recorded_input), name, ignored_columns)


@pytest.mark.parametrize("name", TABLE_FUNCTIONS)
def test_a_function_gives_the_recorded_rows(recorded_input, name):
    assert_rows_match_recording(TABLE_FUNCTIONS[name](recorded_input), name)


@pytest.mark.usefixtures("voting_smote")
def test_resampling_inside_a_fit_gives_the_recorded_raw_scores(recorded_input):
    """The release calibrated without the rows that Tomek links removed, so its probabilities are only similar."""
    outputs = compute_model_outputs("resampled", ESTIMATOR_FACTORIES["resampled"]().fit(recorded_input), recorded_input)
    expected = read_json("scores/resampled.json")
    np.testing.assert_allclose(outputs["rawPrediction"], expected["rawPrediction"], rtol=0, atol=FIT_TOLERANCE)
    assert_probabilities_similar(outputs["probability"], expected["probability"])


def test_a_weighted_fit_gives_similar_scores(recorded_input):
    """The release ordered the rows by a hash that depended on the scale of their weights."""
    outputs = compute_model_outputs("pipeline", ESTIMATOR_FACTORIES["pipeline"]().fit(recorded_input), recorded_input)
    assert_probabilities_similar(outputs["probability"], read_json("scores/pipeline.json")["probability"])


@pytest.mark.parametrize("name", [name for name in ESTIMATOR_FACTORIES if name not in ("resampled", "pipeline")])
def test_an_estimator_gives_the_recorded_scores(recorded_input, name):
    estimator = ESTIMATOR_FACTORIES[name]()
    if name.startswith("multiclass"):
        estimator.setParams(decision_rule="most_probable")  # the release's rule
    model = estimator.fit(prepare_model_input(name, recorded_input))
    outputs = compute_model_outputs(name, model, recorded_input)
    assert_fit_matches_recording(outputs, name, get_library_versions())


def test_a_small_difference_passes_only_with_another_library_version():
    outputs, versions = read_json("scores/bagging.json"), read_json("manifest.json")["versions"]
    outputs["probability"] = (np.array(outputs["probability"]) + np.array([-1e-5, 1e-5])).tolist()
    with pytest.raises(AssertionError, match="probability"):
        assert_fit_matches_recording(outputs, "bagging", versions | {"scipy": "99"})
    with pytest.warns(UserWarning, match="similar to the recording"):
        assert_fit_matches_recording(outputs, "bagging", versions | {"lightgbm": "99"})


@pytest.mark.parametrize(
    ("distort", "message"),
    [
        pytest.param(lambda scores: scores[::-1], "relative_error", id="other_rows"),
        pytest.param(lambda scores: np.full_like(scores, scores.mean()), "relative_error", id="constant"),
        pytest.param(lambda scores: 0.85 * scores, "class means", id="other_prior"),
    ],
)
def test_wrong_scores_fail_with_any_library_version(distort, message):
    outputs, versions = read_json("scores/bagging.json"), read_json("manifest.json")["versions"]
    scores = distort(np.array(outputs["score"]))
    outputs["probability"] = np.column_stack([1 - scores, scores]).tolist()
    with pytest.raises(AssertionError, match=message):
        assert_fit_matches_recording(outputs, "bagging", versions | {"lightgbm": "99"})
