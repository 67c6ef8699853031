"""The in-memory peers of the quality benchmarks. Each function returns a fitted model and its test input."""

import warnings

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_array, validate_data

STOPPED_LIGHTGBM = "LightGBM, stopped early"


def _encode_categories(train, test):
    x = pd.concat([train, test]).drop(columns="label").dropna(axis=1, how="all")
    x = x.astype(dict.fromkeys(x.select_dtypes(object), "category")).set_axis(map(str, range(x.shape[1])), axis=1)
    return x[: len(train)], x[len(train) :]


def _encode_one_hot(train, test):
    """Return dense input, in which a null is the median of the training rows."""
    x_train, x_test = _encode_categories(train, test)
    medians = x_train.median(numeric_only=True)
    return [pd.get_dummies(x, dtype=float).fillna(medians).fillna(0) for x in (x_train, x_test)]


def fit_catboost(train, test):
    from catboost import CatBoostClassifier

    x_train, x_test = _encode_categories(train, test)
    names = list(x_train.select_dtypes("category"))
    x_train, x_test = (x.astype(dict.fromkeys(names, str)) for x in (x_train, x_test))
    model = CatBoostClassifier(cat_features=names, verbose=False, allow_writing_files=False)
    return model.fit(x_train, train.label), x_test


def fit_stopped_lightgbm(train, test):
    """Stop on the log loss of a tenth of the rows, and then refit on all rows with that number of iterations."""
    import lightgbm

    x_train, x_test = _encode_categories(train, test)
    params = {"num_leaves": 63, "learning_rate": 0.05, "colsample_bytree": 0.5, "reg_lambda": 10, "verbose": -1}
    x_fit, x_stop, y_fit, y_stop = train_test_split(
        x_train, train.label, test_size=0.1, stratify=train.label, random_state=0
    )
    model = lightgbm.LGBMClassifier(n_estimators=3000, **params)
    model.fit(x_fit, y_fit, eval_set=[(x_stop, y_stop)], callbacks=[lightgbm.early_stopping(50, verbose=False)])
    return lightgbm.LGBMClassifier(n_estimators=model.best_iteration_, **params).fit(x_train, train.label), x_test


def fit_lightgbm(train, test):
    from lightgbm import LGBMClassifier

    x_train, x_test = _encode_categories(train, test)
    return LGBMClassifier(verbose=-1).fit(x_train, train.label), x_test


def fit_xgboost(train, test):
    from xgboost import XGBClassifier

    x_train, x_test = _encode_categories(train, test)
    return XGBClassifier(enable_categorical=True).fit(x_train, train.label), x_test


def fit_balanced_forest(train, test):
    from imblearn.ensemble import BalancedRandomForestClassifier

    x_train, x_test = _encode_one_hot(train, test)
    return BalancedRandomForestClassifier(random_state=0, n_jobs=-1).fit(x_train, train.label), x_test


def fit_self_paced_ensemble(train, test):
    from imbens.ensemble import SelfPacedEnsembleClassifier, base

    # imbalanced-ensemble validates its input by two calls that scikit-learn has since renamed.
    BaseEstimator._validate_data, base.check_array = map(_wrap_validator, (validate_data, check_array))
    x_train, x_test = _encode_one_hot(train, test)
    return SelfPacedEnsembleClassifier(random_state=0).fit(x_train, train.label), x_test


def _wrap_validator(validator):
    """Return `validator` with the former name of its parameter `ensure_all_finite`."""
    return lambda *args, force_all_finite=True, **kwargs: validator(*args, ensure_all_finite=force_all_finite, **kwargs)


LARGE_TABLE_PEERS = {"CatBoost": fit_catboost, STOPPED_LIGHTGBM: fit_stopped_lightgbm}
PEERS = {
    **LARGE_TABLE_PEERS,
    "XGBoost": fit_xgboost,
    "LightGBM": fit_lightgbm,
    "BalancedRandomForestClassifier": fit_balanced_forest,
    "SelfPacedEnsembleClassifier": fit_self_paced_ensemble,
}


def predict_with_peer(name, train, test, method="predict_proba"):
    with warnings.catch_warnings(action="ignore"):
        model, x_test = PEERS[name](train, test)
        return getattr(model, method)(x_test)
