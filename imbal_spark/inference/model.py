"""What every fitted classifier can do without Spark."""

import copy
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.drift import DriftAggregator
from imbal_spark.inference.drift_report import DriftLimits, DriftReport
from imbal_spark.inference.inputs import select_input
from imbal_spark.inference.reasons import REASONS_COL, Explainer
from imbal_spark.inference.record_scorer import RecordScorer
from imbal_spark.inference.role_table import ColumnRole, ColumnRoleTable
from imbal_spark.inference.scorer import Scorer
from imbal_spark.inference.threshold import CostMatrix, ThresholdCriterion
from imbal_spark.metrics.scores import Metrics

Rows: TypeAlias = pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class FittedClassifier:
    """`rows` are a pandas frame, one row as a dict, or a list of dicts."""

    uid: str
    decision_rule_: DecisionRule
    _column_roles: dict[str, ColumnRole]
    _training_params: dict[str, Any]
    _record_scorer: RecordScorer | None = None

    @property
    def column_roles_(self) -> ColumnRoleTable:
        """The role of each column of the training table. A format-1 model has only those of its features."""
        if self._column_roles or not (scorer := self.find_scorer()):
            return ColumnRoleTable(self._column_roles)
        encoder = scorer.encoder
        names = {"numeric": encoder.numeric_columns, "sequence": encoder.array_lengths, "categorical": encoder.levels}
        return ColumnRoleTable(
            {name: ColumnRole(role, "a feature in training", [name]) for role in names for name in names[role]}
        )

    @property
    def feature_importances_(self) -> dict[str, float]:
        """The importance of each feature column, largest first. They sum to 1."""
        if not (scorer := self.find_scorer()):
            raise AttributeError("A wrapped Spark ML model has no feature_importances_. See this model's `model`.")
        return scorer.compute_importances()

    @property
    def classes_(self) -> list[Any]:
        """The sorted labels, which is the order of the probabilities."""
        return list(self.decision_rule_.classes)

    @property
    def pos_label_(self) -> Any:
        """The class to which `score` and `threshold_` refer."""
        return self.decision_rule_.classes[self.decision_rule_.positive_index]

    @property
    def threshold_(self) -> float | None:
        """The lowest score that is predicted positive, or None if no single threshold decides."""
        return self.decision_rule_.threshold

    @property
    def metrics_(self) -> Metrics | None:
        """The metrics on the rows that were held out during the fit, or None if there were none."""
        return self.decision_rule_.metrics

    def get_training_params(self) -> dict[str, Any]:
        """Return the parameters of the fit, with an object as its `repr`. They are empty before format 3."""
        return copy.deepcopy(self._training_params)

    def predict_proba(self, frame: Rows) -> Array:
        """Return [row, class] probabilities for a pandas `frame`, a dict or a list of dicts."""
        return self.decision_rule_.compute_probabilities(self._score_rows(frame))

    def predict(self, frame: Rows) -> Array:
        """Return the predicted label of each row of a pandas `frame`, a dict or a list of dicts."""
        return np.array(self.classes_)[self._predict_rows(frame)[1]]

    def predict_outputs(self, frame: Rows) -> pd.DataFrame:
        """Return `score` and `prediction` for a pandas `frame`, a dict or a list of dicts.

        With more than two classes, `score` is the probability of the predicted class.
        """
        return self._build_outputs(*self._predict_rows(frame), frame.index if isinstance(frame, pd.DataFrame) else None)

    def explain_predictions(self, df: Any, top_k: int = 3) -> Any:
        """Return the rows of `df` with the model's outputs, and with `reasons`: the columns that raise the score most.

        Each of the `top_k` reasons has the `column`, its `value` as text and its `contribution` to the log odds before
        calibration. With more than two classes, they explain the predicted class.
        """
        frame, explainer = _convert_to_frame(df), self._create_explainer(self.find_scorer(), top_k)
        score_col = "model_score" if "score" in self.column_roles_ else "score"
        for name in (name for name in (score_col, "prediction", REASONS_COL) if name in frame.columns):
            raise ImbalSparkError(f'The output "{name}" conflicts with another column. Rename or drop that.')
        probabilities, class_indices = self._predict_rows(frame)
        reasons = []
        if len(frame):
            names = explainer.scorer.encoder.feature_names
            reasons = explainer.compute_reasons(self._select_inputs(frame), class_indices).to_lists(names)
        outputs = self._build_outputs(probabilities, class_indices, frame.index)
        outputs = outputs.rename(columns={"score": score_col})
        return frame.assign(**outputs, **{REASONS_COL: pd.Series(reasons, frame.index, object)})

    def compute_drift(self, df: Any, limits: DriftLimits | None = None) -> DriftReport:
        """Compare the columns and the scores of `df` with those of training. `limits` define a gross change."""
        frame, aggregator = _convert_to_frame(df), DriftAggregator(self.decision_rule_, self.find_scorer())
        sums: Array | int = 0
        if len(frame):
            columns = self._select_inputs(frame) if aggregator.scorer else []
            sums = aggregator.compute_partial_sums(columns, self._score_rows(frame), self._select_costs(frame))
        return aggregator.build_report(sums, limits or DriftLimits())

    def get_threshold_table(self) -> pd.DataFrame:
        """Return `threshold`, `precision`, `recall`, `alert_rate` and `false_positive_rate` on the holdout.

        It has about 300 thresholds in descending order, among them the model's own.
        """
        return self.decision_rule_.build_threshold_table()

    def tune_threshold(
        self,
        *,
        threshold: float | None = None,
        beta: float = 1.0,
        min_precision: float | None = None,
        min_recall: float | None = None,
        alert_rate: float | None = None,
        max_false_positive_rate: float | None = None,
        costs: Sequence[float | str] | None = None,
        decision_rule: str | None = None,
        cost_matrix: CostMatrix | None = None,
    ) -> Self:
        """Return a new model with the same scores, whose predictions meet another criterion on the stored holdout.

        The parameters are those of the classifiers. Set at most one.
        """
        criterion = ThresholdCriterion(
            *(threshold, beta, min_precision, min_recall, alert_rate, max_false_positive_rate),
            *(costs, decision_rule, cost_matrix),
        )
        scorer = self.find_scorer()
        medians = {}
        if scorer and scorer.summary:
            medians = {name: scorer.summary.distributions[name].median for name in scorer.encoder.numeric_columns}
        model = self._replace_rule(self.decision_rule_.change_criterion(criterion, medians))
        model._training_params = self._training_params and self._training_params | asdict(criterion)  # noqa: SLF001
        return model

    def format_operating_point(self) -> str:
        """Return the threshold, with the alert rate, the precision and the recall that it had on the holdout."""
        rule, metrics = self.decision_rule_, self.metrics_
        text = "threshold by row costs" if rule.cost_cols else "no threshold"
        text = text if rule.threshold is None else f"threshold={rule.threshold:.3g}"
        if not metrics:
            return text
        supports = [row["support"] for row in metrics.per_class]
        alert_rate = metrics.precision and metrics.recall * supports[rule.positive_index] / metrics.precision / max(
            1, sum(supports)
        )
        alerts = f"alert rate {alert_rate:.1%}, " if len(supports) == 2 and metrics.precision else ""
        return f"{text}: {alerts}precision {metrics.precision:.2f}, recall {metrics.recall:.2f}"

    def find_scorer(self) -> Scorer | None:
        """Return the encoder and the predictor, or None for a model that wraps one of Spark ML."""
        raise NotImplementedError

    def __repr__(self) -> str:
        if not hasattr(self, "decision_rule_"):
            return super().__repr__()
        rule, metrics = self.decision_rule_, self.metrics_
        classes = (
            f"classes {rule.classes}, pos_label={self.pos_label_!r}"
            if len(rule.classes) == 2
            else f"{len(rule.classes)} classes"
        )
        holdout = metrics and ", ".join(
            f"{name}={metrics[name]:.3g}" for name in ("average_precision", "roc_auc", "brier")
        )
        lines = [
            f"{type(self).__name__}: label_col={rule.label_col!r}, {classes}",
            f"{self._describe_predictor()}, {'calibrated' if rule.calibrator else 'not calibrated'}",
            f"holdout: {holdout or 'none'}",
            self.format_operating_point(),
        ]
        return "\n  ".join(lines)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(ThresholdCriterion, name):
            raise ImbalSparkError(
                f"A fitted model's {name} cannot be assigned. Call tune_threshold({name}={value!r}) for a new model."
            )
        if name in ("pos_label", "calibrate"):
            raise ImbalSparkError(f"A fitted model's {name} cannot be assigned. Fit again with {name}={value!r}.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record_scorer": None}

    def _describe_predictor(self) -> str:
        return f"{len(self._get_scorer().encoder.feature_names)} feature columns"

    def _get_scorer(self) -> Scorer:
        scorer = self.find_scorer()
        assert scorer
        return scorer

    def _find_time_zone(self) -> str | None:
        """Return the time zone of naive times, or None for that of training."""
        return None

    def _copy_with_uid(self, uid: str) -> Self:
        model = copy.copy(self)
        model.uid = uid
        return model

    def _replace_rule(self, rule: DecisionRule) -> Self:
        model = self._copy_with_uid(f"{self.uid.rpartition('_')[0]}_{uuid.uuid4().hex[-12:]}")
        model.decision_rule_ = rule
        for note in rule.notes:
            logging.getLogger("imbal_spark").warning(note)
        return model

    def _create_explainer(self, scorer: Scorer | None, top_k: int) -> Explainer:
        if not scorer:
            raise ImbalSparkError("Reasons need one of this package's classifiers, and this model wraps Spark ML's.")
        return Explainer(scorer, self.decision_rule_.drop_holdout(), top_k)

    def _select_inputs(self, frame: pd.DataFrame) -> list[pd.Series]:
        return self._get_scorer().encoder.select_inputs(frame, self._find_time_zone())

    def _select_costs(self, frame: pd.DataFrame) -> Array:
        costs = np.full((len(frame), len(self.decision_rule_.cost_cols)), np.nan)
        for index, name in enumerate(self.decision_rule_.cost_cols):
            costs[:, index] = select_input(frame, name, [name]).to_numpy(float, na_value=np.nan) if name else np.nan
        return costs

    def _score_rows(self, rows: Rows) -> Array:
        if (record := _find_single_record(rows)) is not None:
            if not self._record_scorer and (scorer := self.find_scorer()):
                self._record_scorer = RecordScorer(scorer)
            if self._record_scorer:
                scores = self._record_scorer.compute_raw_scores(record, self._find_time_zone())
                if scores is not None:
                    return scores
        frame = _convert_to_frame(rows)
        return self._compute_raw_scores(frame) if len(frame) else np.empty((0, len(self.classes_)))

    def _compute_raw_scores(self, frame: pd.DataFrame) -> Array:
        return self._get_scorer().compute_raw_scores(self._select_inputs(frame))

    def _predict_rows(self, rows: Rows) -> tuple[Array, Array]:
        """Return the probabilities and the predicted class indices."""
        rule, raw_scores = self.decision_rule_, self._score_rows(rows)
        costs = self._select_costs(_convert_to_frame(rows)) if rule.cost_cols else np.empty((len(raw_scores), 0))
        probabilities = rule.compute_probabilities(raw_scores)
        return probabilities, rule.predict_class_indices(raw_scores, probabilities, costs)

    def _build_outputs(self, probabilities: Array, class_indices: Array, index: Any) -> pd.DataFrame:
        scored_indices = self.decision_rule_.positive_index if len(self.classes_) == 2 else class_indices
        scores = probabilities[np.arange(len(probabilities)), scored_indices]
        return pd.DataFrame({"score": scores, "prediction": np.array(self.classes_)[class_indices]}, index)


class LocalModel(FittedClassifier):
    """A fitted classifier where PySpark is not installed. It has the methods that take a dict or a pandas frame.

    Args:
        uid: The identifier of the saved model.
        values: Its attributes, by stored name.
    """

    def __init__(self, uid: str, values: Mapping[str, Any]) -> None:
        self.uid, self.decision_rule_, self.scorer = uid, values["head"], values["scorer"]
        self._column_roles, self._training_params = values.get("column_roles", {}), values.get("training_params", {})

    def find_scorer(self) -> Scorer:
        """Return the encoder and the predictor."""
        return self.scorer


def _find_single_record(rows: Rows) -> Mapping[str, Any] | None:
    if isinstance(rows, pd.DataFrame):
        return dict(zip(rows.columns, rows.to_numpy(object)[0])) if len(rows) == 1 and rows.columns.is_unique else None
    record = rows[0] if isinstance(rows, list) and len(rows) == 1 else rows
    return record if isinstance(record, Mapping) else None


def _convert_to_frame(rows: Rows) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows
    records = [rows] if isinstance(rows, Mapping) else rows
    if not (isinstance(records, list) and all(isinstance(record, Mapping) for record in records)):
        raise ImbalSparkError(
            f"Expected a pandas frame, a dict or a list of dicts, not {type(rows).__name__}. For Spark's, call "
            "transform."
        )
    return pd.DataFrame(records)
