"""The metrics of a scored table, which are exact at any size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pyspark.ml.evaluation import Evaluator
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, divide_or_default, view_as_float64
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS
from imbal_spark.data.column_types import normalize_column_names
from imbal_spark.errors import ImbalSparkError, check_choice, check_integer
from imbal_spark.losses.class_weights import PerClass, resolve_alpha, resolve_per_class_values
from imbal_spark.losses.focal import FocalLossTerms, convert_to_margins
from imbal_spark.metrics.scores import GROUP_KEYS, LARGER_IS_BETTER, Metrics
from imbal_spark.ml.group_metrics import GroupMetrics, compute_group_metrics
from imbal_spark.ml.params import KeywordParams, ParamWithDefault, define_param
from imbal_spark.ml.persistence import PersistenceMixin
from imbal_spark.ml.scored_rows import ScoredRows, read_scored_rows
from imbal_spark.ml.top_k import sum_top_rows
from imbal_spark.runtime import sql
from imbal_spark.runtime.progress import track_phase
from imbal_spark.signatures import document_params

_MAX_GROUP_CURVES = 10_000  # groups, times classes if there are more than two
_DOCS = {
    "df": "A scored Spark DataFrame.",
    "label_col": COLUMN_PARAM_DOCS["label_col"],
    "probability_col": "A vector or array in the order of the sorted classes, or of the label's StringIndexer. With "
    "two classes, it may be the probability of the positive one. If there is no `probability`, it is `score`.",
    "prediction_col": "The predicted label. Without that column, the most probable class is the prediction.",
    "weight_col": "Row weights. The weight column of an undersampler is applied in addition.",
    "pos_label": "The positive class. None is the model's, or else the rarer one.",
    "group_cols": "Also measure each group of these columns, such as each day, in `Metrics.by_group`.",
    "top_k": "Also measure precision and recall among this many highest scores, of each group if there are groups.",
}


@document_params(_DOCS)
def evaluate(
    df: DataFrame,
    *,
    label_col: str = "label",
    probability_col: str = "probability",
    prediction_col: str | None = "prediction",
    weight_col: str | None = None,
    pos_label: Any = None,
    group_cols: Sequence[str] | None = None,
    top_k: int | None = None,
) -> Metrics:
    """Return average precision, ROC AUC, Brier score, log loss, G-mean, balanced accuracy, MCC and per-class metrics.

    Synthetic rows and rows with a null label are excluded.

    >>> df = spark.createDataFrame([(1, 0.9), (0, 0.8), (1, 0.7), (0, 0.1), (0, 0.2)], "label int, score double")
    >>> round(evaluate(df, probability_col="score").average_precision, 3)
    0.833
    """
    check_integer("top_k", 1 if top_k is None else top_k)
    scored = read_scored_rows(df, label_col, probability_col, prediction_col, weight_col, pos_label)
    if top_k and len(classes := scored.aggregator.classes) > 2:
        raise ImbalSparkError(f"top_k needs two classes, and the label has {len(classes)}.")
    with track_phase(scored.table.spark, "evaluate"):
        names, group_hash, hashes = normalize_column_names(group_cols), F.lit(0).cast("long"), np.zeros(1, np.int64)
        (overall,) = compute_group_metrics(scored, group_hash, hashes)
        by_group = [overall]
        if names:
            group_hash, hashes, group_values = _list_groups(scored, names)
            by_group = compute_group_metrics(scored, group_hash, hashes)
        if top_k:
            top_sums = sum_top_rows(scored.select_ranked_rows(group_hash), top_k, hashes)
            overall = _add_top_k(overall, top_k, top_sums.sum(axis=0))
            by_group = [_add_top_k(metrics, top_k, sums) for metrics, sums in zip(by_group, top_sums)]
    if not names:
        return overall.metrics
    return replace(overall.metrics, groups=[values | one.to_row() for values, one in zip(group_values, by_group)])


def _list_groups(scored: ScoredRows, names: list[str]) -> tuple[Column, Array, list[dict[str, Any]]]:
    """Return the hash of the columns `names`, and the hash and the values of each group, sorted by those values."""
    view, max_count = scored.table.view, _MAX_GROUP_CURVES // len(scored.aggregator.ranked_classes)
    for name in names:
        check_choice("column in group_cols:", name, view.fields)
        if name in GROUP_KEYS:
            raise ImbalSparkError(f'The group column "{name}" has the name of a metric. Rename it.')
    group_hash = F.expr(sql.build_hash_sql(*view.build_hash_arguments(names)))
    values = (F.first(view.get_column(name)).alias(f"imbal_value{index}") for index, name in enumerate(names))
    groups = scored.real_rows.groupBy(group_hash.alias("imbal_hash")).agg(*values)
    if len(rows := groups.sort(*groups.columns[1:]).limit(max_count + 1).collect()) > max_count:
        raise ImbalSparkError(f"group_cols={names!r} has more than {max_count:,} groups. Choose coarser columns.")
    return group_hash, np.array([row[0] for row in rows]), [dict(zip(names, row[1:])) for row in rows]


def _add_top_k(group: GroupMetrics, top_k: int, sums: Array) -> GroupMetrics:
    precision, recall = divide_or_default(sums[:1], np.array([sums[1], group.positive_weight]), np.nan).tolist()
    return replace(group, metrics=replace(group.metrics, top_k=top_k, precision_at_k=precision, recall_at_k=recall))


class _BaseEvaluator(KeywordParams, PersistenceMixin, Evaluator):
    label_col: ParamWithDefault[str] = define_param(default="label", doc=_DOCS["label_col"])
    probability_col: ParamWithDefault[str] = define_param(default="probability", doc=_DOCS["probability_col"])
    weight_col: ParamWithDefault[str | None] = define_param(default=None, doc=_DOCS["weight_col"])
    pos_label: ParamWithDefault[Any] = define_param(default=None, doc=_DOCS["pos_label"])


class ImbalanceEvaluator(_BaseEvaluator):
    """Computes one metric of `evaluate`, for CrossValidator and TrainValidationSplit."""

    metric: ParamWithDefault[str] = define_param(
        default="average_precision", doc=f"One of {', '.join(LARGER_IS_BETTER)}."
    )
    prediction_col: ParamWithDefault[str | None] = define_param(default="prediction", doc=_DOCS["prediction_col"])

    def _evaluate(self, dataset: DataFrame) -> float:
        params = vars(self.options)
        check_choice("metric", metric := params.pop("metric"), LARGER_IS_BETTER)
        return evaluate(dataset, **params)[metric]

    def isLargerBetter(self) -> bool:
        return LARGER_IS_BETTER[self.options.metric]


class FocalLossEvaluator(_BaseEvaluator):
    """Computes the weighted mean focal loss, for CrossValidator and TrainValidationSplit. Lower is better."""

    alpha: ParamWithDefault[PerClass | None] = define_param(
        default=None,
        doc="Class weights: a list in the order of the probabilities, a dict, or the positive class's weight.",
    )
    gamma: ParamWithDefault[PerClass] = define_param(
        default=2.0, doc="The focusing exponent: a number, a list or a dict."
    )

    def _evaluate(self, dataset: DataFrame) -> float:
        options = self.options
        scored = read_scored_rows(
            dataset, options.label_col, options.probability_col, None, options.weight_col, options.pos_label
        )
        alpha = resolve_alpha(options.alpha, classes := scored.aggregator.classes, scored.aggregator.positive_index)
        gamma = resolve_per_class_values("gamma", options.gamma, classes, 2.0)

        def sum_loss_and_weight(chunk: Array) -> Array:
            rows = view_as_float64(chunk)
            y, weights = rows[:, 0].astype(int), rows[:, 2]
            losses = FocalLossTerms.from_margins(convert_to_margins(rows[:, 3:]), y, alpha[y], gamma[y]).loss
            return np.array([weights @ losses, weights.sum()])

        with track_phase(scored.table.spark, "focal loss"):
            return float(np.divide(*scored.pack_rows().sum_over_chunks(sum_loss_and_weight)))

    def isLargerBetter(self) -> bool:
        return False
