"""The public API: signatures, `help` output, and parameter handling that needs no Spark session."""

import inspect
import pydoc
import re

import pytest
from helpers import expect_error
from pyspark.ml.param import Params

import imbal_spark
from imbal_spark import (
    BalancedBaggingClassifier,
    BalancedBaggingModel,
    BoostedClassifier,
    BoostedModel,
    CalibratedClassifier,
    CalibratedModel,
    ClassWeighter,
    FocalLogisticRegression,
    FocalLogisticRegressionModel,
)
from imbal_spark.sampling.base import Sampler

PUBLIC_OBJECTS = {name: getattr(imbal_spark, name) for name in imbal_spark.__all__}
CLASSIFIERS = [BalancedBaggingClassifier, BoostedClassifier, CalibratedClassifier, FocalLogisticRegression]


def list_subclass_names(base_class):
    return [name for name, value in PUBLIC_OBJECTS.items() if inspect.isclass(value) and issubclass(value, base_class)]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_a_signature_has_no_variadic_parameter(name):
    kinds = {parameter.kind for parameter in inspect.signature(PUBLIC_OBJECTS[name]).parameters.values()}
    assert not kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_a_public_name_has_its_own_docstring(name):
    summary = (PUBLIC_OBJECTS[name].__doc__ or "").partition("Args:")[0].strip()
    assert summary
    assert not summary.startswith(f"{name}(")  # `dataclass` generates this for a class without a docstring


@pytest.mark.parametrize("name", [name for name in PUBLIC_OBJECTS if name not in list_subclass_names(Exception)])
def test_help_describes_every_parameter(name):
    text = pydoc.plain(pydoc.render_doc(PUBLIC_OBJECTS[name]))
    # A class's section ends where its methods begin. A signature that spans several lines is no description.
    text = re.split(r"Method resolution order:|Methods defined here:", text)[0]
    text = re.split(r"Args:|Attributes:", text, maxsplit=1)[1:]
    described_names = re.findall(r"(?m)^[ |]+(\w+): \S", "".join(text))
    assert set(inspect.signature(PUBLIC_OBJECTS[name]).parameters) <= set(described_names)


@pytest.mark.parametrize(
    "name", [name for name in list_subclass_names(Params) if name not in list_subclass_names(Sampler)]
)
def test_the_signature_of_a_stage_has_its_spark_params_and_their_defaults(name):
    stage, parameters = PUBLIC_OBJECTS[name](), inspect.signature(PUBLIC_OBJECTS[name]).parameters
    expected = {param.name: stage.getOrDefault(param) for param in stage.params}
    assert {parameter.name: parameter.default for parameter in parameters.values()} == expected
    assert all(param.doc for param in stage.params)


@pytest.mark.parametrize("classifier_class", CLASSIFIERS)
def test_assignment_sets_the_value_of_a_param(classifier_class):
    estimator = classifier_class()
    estimator.beta = 2
    assert estimator.getOrDefault(estimator.beta) == estimator.get_threshold_criterion().beta == 2
    assert classifier_class().get_threshold_criterion().beta == 1


@pytest.mark.parametrize(
    "model_class", [BalancedBaggingModel, BoostedModel, CalibratedModel, FocalLogisticRegressionModel]
)
def test_assigning_the_threshold_of_a_model_is_rejected(model_class):
    with expect_error("threshold cannot be assigned", "threshold=0.05"):
        model_class().threshold = 0.05


@pytest.mark.parametrize("classifier_class", [BalancedBaggingClassifier, BoostedClassifier])
def test_a_lightgbm_parameter_as_a_keyword_is_rejected_with_a_reference_to_estimator_params(classifier_class):
    with expect_error('estimator_params={"learning_rate": ...}'):
        classifier_class(learning_rate=0.1)


@pytest.mark.parametrize(
    ("estimator", "fragments"),
    [
        (BalancedBaggingClassifier(gamma=1), ("gamma=1", 'loss="focal"')),
        (BoostedClassifier(gamma=1), ("gamma=1", 'loss="focal"')),
        (BalancedBaggingClassifier(bootstrap=True, sampling_strategy=0.5), ("bootstrap=True", "sampling_strategy")),
        *((cls(beta=2, min_precision=0.8), ("beta and min_precision", "only one")) for cls in CLASSIFIERS),
        (ClassWeighter(beta=0.9), ("beta=0.9", 'class_weight="effective"')),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Params) else value[0],
)
def test_fit_rejects_a_parameter_that_would_be_ignored_before_it_reads_the_dataset(estimator, fragments):
    with expect_error(*fragments):
        estimator.fit(None)
