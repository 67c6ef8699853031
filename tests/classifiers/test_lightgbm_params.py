import re

import lightgbm
import numpy as np
import pytest
from helpers import expect_error

from imbal_spark.classifiers.base_learners.lightgbm_params import (
    is_lightgbm_param,
    reject_unsupported_params,
    resolve_aliases,
)

pytestmark = [pytest.mark.contract, pytest.mark.smoke]


def get_effective_params(params):
    booster = lightgbm.train({"verbosity": -1, **params}, lightgbm.Dataset(np.eye(50), np.arange(50)), 1)
    return dict(re.findall(r"(?m)^\[(\w+): (.*)\]$", booster.model_to_string()))


def test_aliases_resolve_as_lightgbm_resolves_them():
    params = {"eta": 0.25, "max_leaves": 7, "reg_lambda": 3, "min_child_samples": 9, "colsample_bytree": 0.5}
    resolved, effective = resolve_aliases(params), get_effective_params(params)
    assert {name: float(effective[name]) for name in resolved} == resolved
    assert len(resolved) == len(params)
    assert all(map(is_lightgbm_param, [*params, *resolved]))


def test_every_training_parameter_of_the_installed_version_is_accepted():
    params = {**get_effective_params({}), "seed": 1, "use_quantized_grad": True, "data_sample_strategy": "goss"}
    assert resolve_aliases(params) == params


@pytest.mark.parametrize("name", ["num_leafs", "predict_contrib", "output_model"])
def test_a_name_that_training_would_ignore_is_rejected(name):
    assert not is_lightgbm_param(name)
    with expect_error("LightGBM parameter", name):
        resolve_aliases({name: 1})


@pytest.mark.parametrize(
    ("params", "class_count", "is_focal"),
    [
        ({"zero_as_missing": True}, 2, False),
        ({"sigmoid": 2}, 2, False),
        ({"objective": "cross_entropy_lambda"}, 2, False),
        ({"objective": "multiclassova"}, 3, False),
        ({"objective": "binary"}, 2, True),
        ({"boosting": "rf"}, 2, False),
        ({"scale_pos_weight": 5}, 2, True),
        ({"is_unbalance": True}, 2, True),
        ({"is_unbalance": True}, 3, False),
        ({"monotone_constraints": [1, 0]}, 2, False),
        ({"feature_contri": [1, 0]}, 2, False),
    ],
)
def test_a_parameter_that_would_be_ignored_or_misapplied_is_rejected_by_name(params, class_count, is_focal):
    with expect_error(*params):
        reject_unsupported_params(params, class_count, is_focal, has_numeric_columns_only=False)
