"""Default LightGBM parameters, and the validation of names and aliases, for which LightGBM has no public function."""

import re
from functools import cache
from typing import Any

import numpy as np

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError, check_choice

LARGE_ROW_COUNT = 60_000  # above this, coarser bins lose little and are faster
WIDE_FEATURE_COUNT = 128  # above this, each tree uses a smaller fraction of the features

# The aliases of each training parameter in LightGBM 4.
ALIASES = {
    "bagging_fraction": "bagging sub_row subsample",
    "bagging_freq": "subsample_freq",
    "bagging_seed": "bagging_fraction_seed",
    "bin_construct_sample_cnt": "subsample_for_bin",
    "boosting": "boost boosting_type",
    "categorical_feature": "cat_column cat_feature categorical_column categorical_features",
    "data": "data_filename train train_data train_data_file",
    "data_random_seed": "data_seed",
    "device_type": "device",
    "drop_rate": "rate_drop",
    "early_stopping_round": "early_stopping early_stopping_rounds n_iter_no_change",
    "enable_bundle": "bundle is_enable_bundle",
    "eval_at": "map_at map_eval_at ndcg_at ndcg_eval_at",
    "extra_trees": "extra_tree",
    "feature_contri": "fc feature_contrib feature_penalty fp",
    "feature_fraction": "colsample_bytree sub_feature",
    "feature_fraction_bynode": "colsample_bynode sub_feature_bynode",
    "forcedsplits_filename": "forced_splits forced_splits_file forced_splits_filename fs",
    "group_column": "group group_id query query_column query_id",
    "header": "has_header",
    "histogram_pool_size": "hist_pool_size",
    "ignore_column": "blacklist ignore_feature",
    "is_enable_sparse": "enable_sparse is_sparse sparse",
    "is_unbalance": "unbalance unbalanced_sets",
    "label_column": "label",
    "lambda_l1": "l1_regularization reg_alpha",
    "lambda_l2": "l2_regularization lambda reg_lambda",
    "learning_rate": "eta shrinkage_rate",
    "linear_tree": "linear_trees",
    "local_listen_port": "local_port port",
    "machine_list_filename": "machine_list machine_list_file mlist",
    "machines": "nodes workers",
    "max_bin": "max_bins",
    "max_delta_step": "max_leaf_output max_tree_output",
    "metric": "metric_types metrics",
    "min_data_in_leaf": "min_child_samples min_data min_data_per_leaf min_samples_leaf",
    "min_gain_to_split": "min_split_gain",
    "min_sum_hessian_in_leaf": "min_child_weight min_hessian min_sum_hessian min_sum_hessian_per_leaf",
    "monotone_constraints": "mc monotone_constraint monotonic_cst",
    "monotone_constraints_method": "mc_method monotone_constraining_method",
    "monotone_penalty": "mc_penalty monotone_splits_penalty ms_penalty",
    "neg_bagging_fraction": "neg_bagging neg_sub_row neg_subsample",
    "num_class": "num_classes",
    "num_iterations": (
        "max_iter n_estimators n_iter nrounds num_boost_round num_iteration num_round num_rounds num_tree num_trees"
    ),
    "num_leaves": "max_leaf max_leaf_nodes max_leaves num_leaf",
    "num_machines": "num_machine",
    "num_threads": "n_jobs nthread nthreads num_thread",
    "objective": "app application loss objective_type",
    "pos_bagging_fraction": "pos_bagging pos_sub_row pos_subsample",
    "pre_partition": "is_pre_partition",
    "seed": "random_seed random_state",
    "top_k": "topk",
    "tree_learner": "tree tree_learner_type tree_type",
    "two_round": "two_round_loading use_two_round_loading",
    "valid": "test test_data test_data_file valid_data valid_data_file valid_filenames",
    "verbosity": "verbose",
    "weight_column": "weight",
}
# LightGBM 4.0 supports these parameters, but omits them from its model text.
_OMITTED_NAMES = (
    "data_sample_strategy",
    "num_grad_quant_bins",
    "quant_train_renew_leaf",
    "stochastic_rounding",
    "use_quantized_grad",
)
_POSITIONAL_NAMES = (
    *("categorical_feature", "cegb_penalty_feature_coupled", "cegb_penalty_feature_lazy", "feature_contri"),
    *("forcedbins_filename", "forcedsplits_filename", "interaction_constraints", "max_bin_by_feature"),
)


def get_boosting_params(row_count: int, feature_count: int, class_count: int) -> dict[str, Any]:
    """Return the default parameters for a training matrix of this size."""
    iteration_count = 60 if row_count > LARGE_ROW_COUNT or class_count > 4 else 100
    return {
        "num_iterations": iteration_count,
        "learning_rate": 0.075 if iteration_count == 100 else 0.15,
        "max_bin": 63 if row_count > LARGE_ROW_COUNT or feature_count > WIDE_FEATURE_COUNT else 255,
        "feature_fraction": 0.3 if feature_count > WIDE_FEATURE_COUNT else 0.5,
        "lambda_l2": 1.0,
        "min_data_in_leaf": int(np.clip(row_count // 20, 1, 20)),
        "min_data_in_bin": 1 if row_count < 400 else 3,
        "min_data_per_group": int(np.clip(row_count // 20, 1, 100)),
        "bin_construct_sample_cnt": min(30_000, 2_400_000 // feature_count),
    }


def get_early_stopping_params(class_counts: Array) -> dict[str, Any]:
    """Return the parameters that replace those of `get_boosting_params` if validation rows can limit the capacity."""
    tree_count = 1 if len(class_counts) == 2 else len(class_counts)  # per iteration
    return {
        "num_iterations": int(np.clip(1200 // tree_count, 60, 400)),
        "learning_rate": 0.1 if tree_count < 5 else 0.15,
        "num_leaves": 63 if class_counts.min() > 4000 else 31,
        "lambda_l2": float(np.clip(class_counts.min() / 500, 1, 10)),
        "cat_l2": 50,
        "max_cat_threshold": 4,
    }


def is_lightgbm_param(name: str) -> bool:
    """Return whether `name` is a training parameter of the installed LightGBM, or an alias of one."""
    return name in _get_canonical_names()


def reject_unsupported_params(
    params: dict[str, Any], class_count: int, is_focal: bool, has_numeric_columns_only: bool
) -> None:
    """Refuse parameters that LightGBM would ignore or misapply, or whose trees would be scored unlike in LightGBM."""
    params = resolve_aliases(params)
    supported_values: dict[str, list[Any]] = {
        "objective": [] if is_focal else ["binary"] if class_count == 2 else ["multiclass", "softmax"],
        "num_class": [1 if class_count == 2 else class_count],
        "boosting": ["gbdt", "gbrt", "dart", "goss"],
        "sigmoid": [1],
        "zero_as_missing": [False],
        "linear_tree": [False],
    }
    if is_focal or class_count > 2:  # only LightGBM's own binary objective reads these
        supported_values |= {"scale_pos_weight": [1], "is_unbalance": [False]}
    for name, value in params.items():
        if name in supported_values and value not in supported_values[name]:
            raise ImbalSparkError(
                f"The LightGBM parameter {name}={value!r} is not supported with {class_count} classes and "
                f'loss="{"focal" if is_focal else "log_loss"}". Remove it from estimator_params.'
            )
        if name == "monotone_constraints":
            raise ImbalSparkError(
                "Pass monotone_constraints to the classifier instead of in estimator_params, and by column name, as "
                'in monotone_constraints={"amount": 1}.'
            )
        if name in _POSITIONAL_NAMES and not has_numeric_columns_only:
            raise ImbalSparkError(
                f"The LightGBM parameter {name} refers to features by index, which is defined only if all features "
                "are numeric columns. Remove it from estimator_params."
            )


def resolve_aliases(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` keyed by canonical name. Raise `ImbalSparkError` for a name that is no training parameter.

    LightGBM silently ignores an unknown name, and an alias of a parameter that the defaults have set.
    """
    if not params:
        return {}
    canonical_names = _get_canonical_names()
    for name in params:
        check_choice("LightGBM parameter", name, canonical_names)
    return {canonical_names[name]: value for name, value in params.items()}


@cache
def _get_canonical_names() -> dict[str, str]:
    """Map each name and alias to its canonical name. A model's text lists the parameters of the installed version."""
    import lightgbm

    params = {"verbosity": -1, "num_threads": 1}
    empty_model = lightgbm.Booster(params, lightgbm.Dataset(np.eye(2), np.arange(2), params=params))
    listed_names = re.findall(r"(?m)^\[(\w+): ", empty_model.model_to_string())
    canonical_names = {name: name for name in (*listed_names, *_OMITTED_NAMES, *ALIASES)}
    return canonical_names | {alias: name for name, aliases in ALIASES.items() for alias in aliases.split()}
