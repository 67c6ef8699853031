"""Cross-validates strategies for class imbalance. Only training rows are resampled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.classifiers.base import CLASSIFIER_PARAM_DOCS, build_column_params, create_uncalibrated_rule
from imbal_spark.classifiers.calibrated import CalibratedClassifier
from imbal_spark.classifiers.holdout import build_entity_fold_sql
from imbal_spark.classifiers.role_inspection import inspect_columns
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS
from imbal_spark.data.column_types import normalize_column_names, to_spark_frame
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.data.time_order import find_start_times, select_is_from
from imbal_spark.errors import ImbalSparkError, check_choice, check_integer, create_unknown_name_error
from imbal_spark.inference.threshold import CostMatrix, ThresholdCriterion
from imbal_spark.metrics.scores import MetricsAggregator
from imbal_spark.model_selection.candidates import MODEL_STRATEGIES, Candidate
from imbal_spark.model_selection.comparison import METRIC_NAMES, Comparison
from imbal_spark.model_selection.splits import add_fold_column
from imbal_spark.model_selection.trials import FoldEvaluator, persist_evenly
from imbal_spark.runtime.intermediate_store import SCRATCH_DIR_DOC, IntermediateStore
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.spark_errors import logger
from imbal_spark.sampling.base import Sampler
from imbal_spark.sampling.registry import STEPS, get_step_name
from imbal_spark.signatures import document_params

DEFAULT_STRATEGIES = ("none", "threshold", "class_weight", "focal", "random_under", "smote", "bagging")
THRESHOLD_PARAMS = ("pos_label", "holdout", *(field.name for field in fields(ThresholdCriterion)))
_FOLD_COL = "imbal_fold"


@document_params(
    COLUMN_PARAM_DOCS,
    CLASSIFIER_PARAM_DOCS,
    df="A Spark DataFrame without synthetic rows.",
    strategies='"none", "threshold", "class_weight", "focal", "bagging", step names or samplers. "none" always runs.',
    learners='"linear" and "boosted", or a dict of Spark ML classifiers by name.',
    metric=f"The metric that ranks the candidates: {', '.join(METRIC_NAMES)}.",
    n_splits="The number of folds.",
    group_cols="Rows with equal values in these columns stay in one fold. None infers an entity column. With "
    "`time_col`, a third of the groups is validated on, and the others are trained on.",
    time_col="Validate each of `n_splits` consecutive time ranges on the rows before it.",
    random_state="The seed.",
    scratch_dir=SCRATCH_DIR_DOC,
    holdout="The fraction of a fold's training rows on which candidates are calibrated. None is 0.25.",
)
def compare(
    df: DataFrame,
    *,
    label_col: str = "label",
    strategies: Sequence[str | Sampler] = DEFAULT_STRATEGIES,
    learners: Sequence[str] | Mapping[str, Any] = ("linear", "boosted"),
    metric: str = "average_precision",
    n_splits: int = 3,
    group_cols: Sequence[str] | None = None,
    time_col: str | None = None,
    feature_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    exclude_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    column_roles: Mapping[str, str] | None = None,
    random_state: int = 0,
    scratch_dir: str | None = None,
    pos_label: Any = None,
    holdout: float | None = None,
    threshold: float | None = None,
    beta: float | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    alert_rate: float | None = None,
    max_false_positive_rate: float | None = None,
    costs: Sequence[float | str] | None = None,
    decision_rule: str | None = None,
    cost_matrix: CostMatrix | None = None,
) -> Comparison:
    """Evaluate each strategy with each learner on the same folds, and recommend the simplest of the nearly best.

    >>> df = spark.range(600).selectExpr("sin(id) + 4 * int(id < 60) as x", "int(id < 60) as label")
    >>> compare(df, strategies=["none", "class_weight"], learners=["linear"], n_splits=2).recommended.name
    'linear + none'
    """
    arguments = dict(locals())
    threshold_params = {name: arguments[name] for name in THRESHOLD_PARAMS if arguments[name] is not None}
    check_choice("metric", metric, METRIC_NAMES)
    check_integer("n_splits", n_splits, 2, 100)
    column_params = {
        "label_col": label_col,
        "feature_cols": feature_cols,
        "categorical_cols": categorical_cols,
        "exclude_cols": exclude_cols or None,
        "id_col": id_col,
        "weight_col": weight_col,
        "group_cols": group_cols,
        "time_col": time_col,
        "column_roles": column_roles,
    }
    (calibrator := CalibratedClassifier(random_state=random_state, **threshold_params)).validate_params()
    common_params = {name: value for name, value in column_params.items() if value is not None} | {
        "random_state": random_state
    }
    candidates, df = _list_candidates(learners, strategies, common_params), to_spark_frame(df)
    records = []
    metric_sums: dict[str, Any] = {}
    with track_phase(df.sparkSession, "compare"), IntermediateStore(scratch_dir) as store:
        _validate_table(table := profile_table(df, build_column_params(column_params), store=store), n_splits)
        (criterion := calibrator.get_threshold_criterion()).validate_classes(table.classes)
        table, roles = table.with_cost_cols(criterion.cost_cols), inspect_columns(table)
        for note in (*filter(None, [not time_col and table.entity_note]), *roles.list_warnings()):
            logger.warning(note)
        # The roles are fixed here, because the values of one fold may suggest others.
        fixed_roles = {name: roles[name].role for name in table.roles.features}
        fixed_roles = {name: role for name, role in fixed_roles.items() if role in ("categorical", "text")}
        fold_params = {
            **common_params,
            "feature_cols": table.roles.features,
            "group_cols": table.entity_cols,
            "time_col": None,
        }
        fold_params["column_roles"] = fixed_roles | dict(column_roles or {})
        folds = (
            _iter_time_folds(table, n_splits, random_state)
            if time_col
            else _iter_stratified_folds(table, n_splits, random_state, store)
        )
        for index, (training, validation) in enumerate(folds):
            with (
                track_phase(table.spark, f"fold {index + 1} of {n_splits}"),
                IntermediateStore(scratch_dir) as fold_store,
            ):
                for trial in FoldEvaluator(training, validation, table, calibrator, fold_params, fold_store).run_trials(
                    candidates
                ):
                    records.append({"fold": index, **trial.record})
                    name = trial.record["candidate"]
                    metric_sums[name] = metric_sums.get(name, 0) + trial.metric_sums
    aggregator = MetricsAggregator(table.classes, create_uncalibrated_rule(table, pos_label).positive_index)
    no_areas = np.zeros((len(aggregator.ranked_classes), 2))
    curves = {name: aggregator.finalize_metrics(sums, no_areas).curves for name, sums in metric_sums.items()}
    counts = table.counts.real_by_class * (n_splits / (n_splits + 1) if time_col else 1)  # of the validation rows
    standard_error = np.sqrt(np.mean(1 / counts + 1 / (counts.sum() - counts)) / 12 / max(1, len(counts) - 1))
    return Comparison(
        candidates, pd.DataFrame(records), curves, float(standard_error), common_params, threshold_params, roles, metric
    )


def _validate_table(table: ProfiledTable, n_splits: int) -> None:
    table.profile.require_classes(table.view.params.label_col)
    table.require_features()
    if table.counts.synthetic.any():
        raise ImbalSparkError("The table has synthetic rows, which would leak into validation. Compare on real rows.")
    if (counts := table.counts.real_by_class).min() < n_splits:
        label = table.classes[counts.argmin()]
        raise ImbalSparkError(
            f"Class {label!r} has {counts.min()} rows, too few for {n_splits} folds. Drop or merge it."
        )


def _list_candidates(
    learners: Any, strategies: Sequence[str | Sampler], common_params: dict[str, Any]
) -> list[Candidate]:
    """Return the candidates from the simplest to the most complex. Samplers come before bagging."""
    estimators = dict(learners) if isinstance(learners, Mapping) else dict.fromkeys(normalize_column_names(learners))
    for name, estimator in estimators.items():
        if estimator is None:
            check_choice("learner", name, ("linear", "boosted"))
        elif not isinstance(estimator, Estimator) or isinstance(estimator, Sampler):
            raise ImbalSparkError(f'The learner "{name}" must be a Spark ML classifier, not {estimator!r}.')
    samplers: dict[str, Sampler | None] = {"none": None}
    for strategy in [strategies] if isinstance(strategies, str | Sampler) else strategies:
        if isinstance(strategy, str) and strategy in MODEL_STRATEGIES:
            samplers[strategy] = None
            continue
        if not isinstance(strategy, Sampler) and strategy not in STEPS:
            raise create_unknown_name_error("strategy", strategy, [*MODEL_STRATEGIES, *STEPS])
        sampler = strategy if isinstance(strategy, Sampler) else STEPS[strategy]()
        (
            sampler := sampler.clone(
                **{n: value for n, value in common_params.items() if n not in ("weight_col", "group_cols", "time_col")}
            )
        ).validate_params()
        names = (f"{get_step_name(sampler)} {number}".removesuffix(" 1") for number in count(1))
        samplers[next(name for name in names if name not in samplers)] = sampler
    ranks = {name: index for index, name in enumerate(MODEL_STRATEGIES)}
    candidates = (
        Candidate.from_strategy(learner, estimator, strategy, samplers[strategy], common_params["label_col"])
        for strategy in sorted(samplers, key=lambda name: ranks.get(name, ranks["bagging"] - 0.5))
        for learner, estimator in estimators.items()
    )
    if not (applicable := list(filter(None, candidates))):
        raise ImbalSparkError("learners is empty. Pass at least one.")
    return applicable


def _iter_stratified_folds(
    table: ProfiledTable, n_splits: int, seed: int, store: IntermediateStore
) -> Iterator[tuple[DataFrame, DataFrame]]:
    persist_rows = partial(persist_evenly, table, store)
    rows = persist_rows(add_fold_column(table, n_splits, _FOLD_COL, seed, persist_rows))
    for index in range(n_splits):
        yield (
            rows.where(F.col(_FOLD_COL) != index).drop(_FOLD_COL),
            rows.where(F.col(_FOLD_COL) == index).drop(_FOLD_COL),
        )


def _iter_time_folds(table: ProfiledTable, n_splits: int, seed: int) -> Iterator[tuple[DataFrame, DataFrame]]:
    """Divide the rows into `n_splits` + 1 time ranges of about equal size. The first is used only for training."""
    starts = find_start_times(table, [index / (n_splits + 1) for index in range(1, n_splits + 1)])
    if len(starts) < n_splits:
        raise ImbalSparkError(
            f'time_col="{table.view.params.time_col}" has too few distinct values for {n_splits} folds. Lower n_splits.'
        )
    for index, start in enumerate(starts):
        training, validation = (
            table.rows.where(select_is_from(table, start) == is_later) for is_later in (False, True)
        )
        for end in starts[index + 1 : index + 2]:
            validation = validation.where(~select_is_from(table, end))
        if table.has_named_entities:
            is_new_entity = F.expr(build_entity_fold_sql(table, seed + index)) == 0
            training, validation = training.where(~is_new_entity), validation.where(is_new_entity)
        yield table.view.restore_column_names(training), table.view.restore_column_names(validation)
