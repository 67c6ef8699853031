"""The agreement of reasons with LightGBM's TreeSHAP, and the time to score one row without Spark."""

import timeit

import lightgbm
import numpy as np

import imbal_spark as im
from imbal_spark.arrays import clip_to_float32

REASON_TABLES = ("adult", "bank_marketing", "creditcard", "give_me_some_credit", "mammography", "telco_churn")
_MAX_FLAGGED_ROWS = 400


def format_tree(predictor, index):
    """Return one tree of a BoostedTreesPredictor in LightGBM's text format."""
    children, node_count = predictor.children[:, :, index], len(predictor.children)
    children = children[children[:, 0] != children[:, 1]]
    split_count, feature_count = len(children), len(predictor.feature_offsets)
    counts = np.append(np.zeros(node_count, int), predictor.leaf_counts[index])
    for node in reversed(range(split_count)):
        counts[node] = counts[children[node]].sum()
    features, set_indices = (
        predictor.split_features[:split_count, index],
        predictor.category_set_indices[:split_count, index],
    )
    is_categorical = set_indices >= 0
    bitsets = [
        np.packbits(np.pad(predictor.category_sets[i], (0, 5)), bitorder="little") for i in set_indices[is_categorical]
    ]
    fields = {
        "num_leaves": [split_count + 1],
        "num_cat": [len(bitsets)],
        "split_feature": features % feature_count,
        "threshold": np.where(is_categorical, np.cumsum(is_categorical) - 1, predictor.thresholds[:split_count, index]),
        "decision_type": np.where(is_categorical, 1, 8 + 2 * (features >= feature_count)),
        **dict(
            zip(("left_child", "right_child"), np.where(children < node_count, children, node_count - 1 - children).T)
        ),
        "leaf_value": predictor.leaf_values[index, : split_count + 1],
        "leaf_count": predictor.leaf_counts[index, : split_count + 1],
        "internal_count": counts[:split_count],
        "cat_boundaries": 8 * np.arange(len(bitsets) + 1),
        "cat_threshold": np.array(bitsets, np.uint8).ravel().view(np.uint32),
    }
    lines = (f"{name}={' '.join(map(str, np.asarray(values).tolist()))}" for name, values in fields.items())
    return "\n".join([f"Tree={index}", *lines, "\n"])


def compute_tree_shap(predictor, x):
    """Load the trees into LightGBM, check that it gives the same margins, and return its TreeSHAP values."""
    names = " ".join(f"f{index}" for index in range(x.shape[1]))
    header = (
        f"tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0\nmax_feature_idx={x.shape[1] - 1}\n"
    )
    header += f"feature_names={names}\nfeature_infos={names}\n\n"
    trees = "".join(format_tree(predictor, index) for index in range(len(predictor.leaf_values)))
    booster = lightgbm.Booster(model_str=f"{header}{trees}end of trees\n")
    values = booster.predict(clip_to_float32(x - predictor.feature_offsets), pred_contrib=True)
    np.testing.assert_allclose(values.sum(axis=1), predictor.compute_margins(x)[:, 0], atol=1e-6)
    return values[:, :-1]


def measure_agreement(df):
    train, test = im.stratified_split(df)
    model, frame = im.BalancedBaggingClassifier(estimator="lightgbm").fit(train), test.toPandas()
    flagged = frame[model.predict(frame) == model.pos_label_]
    flagged, encoder = flagged.sample(min(len(flagged), _MAX_FLAGGED_ROWS), random_state=0), model.scorer.encoder
    x = encoder.encode_columns(encoder.select_inputs(flagged))
    values = sum(compute_tree_shap(learner, x) for (learner,) in model.scorer.predictor.bags)
    expected = np.array(encoder.source_names)[
        (values if model.decision_rule_.positive_index else -values).argmax(axis=1)
    ]
    actual = [[reason["column"] for reason in reasons] for reasons in model.explain_predictions(flagged).reasons]
    return {
        "rows": len(flagged),
        "first": np.mean([columns[0] == name for columns, name in zip(actual, expected)]),
        "top_three": np.mean([name in columns for columns, name in zip(actual, expected)]),
    }


def measure_latency(model, df):
    """Return the median milliseconds over 300 different rows, for a dict and for a pandas frame."""
    local_model = im.LocalModel(model.uid, model.get_state())
    frame = df.limit(300).toPandas()
    inputs = {
        "dict_ms": frame.to_dict("records"),
        "frame_ms": [frame[index : index + 1] for index in range(len(frame))],
    }
    return {
        name: 1000
        * np.median([timeit.timeit(lambda row=row: local_model.predict_proba(row), number=1) for row in rows])
        for name, rows in inputs.items()
    }
