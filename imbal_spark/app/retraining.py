"""The checks that a new model must pass before `train` replaces the stored one."""

from dataclasses import asdict, dataclass
from typing import Any

from imbal_spark.app.run_report import RunReport
from imbal_spark.classifiers.model import ClassificationModel
from imbal_spark.data.input_schema import select_encoder_inputs
from imbal_spark.data.table import ProfiledTable
from imbal_spark.errors import ImbalSparkError
from imbal_spark.inference.role_table import FEATURE_ROLES, ColumnRoleTable
from imbal_spark.model_selection.challenger import MIN_RARE_ROWS, RowSample, compare_with_stored

_MAX_LISTED_COLUMNS = 10


@dataclass(frozen=True)
class Retraining:
    stored: ClassificationModel
    path: str
    table: ProfiledTable
    report: RunReport

    @property
    def has_same_classes(self) -> bool:
        rule = self.stored.decision_rule_
        return rule.label_col in (None, self.table.view.params.label_col) and rule.classes == self.table.classes

    def get_inherited_params(self) -> dict[str, Any]:
        """The score must keep referring to the same class."""
        is_binary = self.has_same_classes and len(self.table.classes) == 2
        return {"pos_label": self.stored.pos_label_} if is_binary else {}

    def describe_feature_change(self) -> str | None:
        """Return how the inputs or the classes of the new model would differ from those of the stored one."""
        old, new = map(_list_features, (self.stored.column_roles_, self.table.column_roles))
        changes = [
            f"{verb} " + ", ".join(f'"{name}"' for name in names[:_MAX_LISTED_COLUMNS])
            for verb, own, other in (("adds", new, old), ("lacks", old, new))
            if (names := [name for key, name in own.items() if key not in other])
        ]
        if changes and old:
            return f"The new feature set {' and '.join(changes)}."
        if not self.has_same_classes:
            label_col, rule = self.table.view.params.label_col, self.stored.decision_rule_
            return (
                f'The label "{label_col}" has the classes {self.table.classes[:_MAX_LISTED_COLUMNS]}, and the stored '
                f'model\'s "{rule.label_col or label_col}" has {rule.classes[:_MAX_LISTED_COLUMNS]}.'
            )
        return self._find_scoring_error()

    def _find_scoring_error(self) -> str | None:
        try:
            if scorer := self.stored.find_scorer():
                select_encoder_inputs(scorer.encoder, self.table.view)
        except ImbalSparkError as error:
            return str(error)
        return None

    def require_no_worse(self, model: ClassificationModel, estimator: Any, row_sample: RowSample) -> None:
        """`model` is the fit of `estimator`, and `row_sample` is by the hash of its inputs."""
        scorer, new_scorer, record = self.stored.find_scorer(), model.find_scorer(), self.stored.row_hashes
        if not (scorer and new_scorer and record and self.has_same_classes):
            return self._report_omission("it has other classes" if record else "it does not record its training rows")
        if self._find_scoring_error():
            return self._report_omission("it cannot score this table")
        if (
            scorer.encoder.inputs != new_scorer.encoder.inputs
            or scorer.encoder.feature_names != new_scorer.encoder.feature_names
        ):
            row_sample = RowSample.from_table(self.table, scorer.encoder)
        withheld = row_sample.select_new_rows(record, self.table.counts.real_by_class)
        counts = withheld.count_rows()
        rare_count = counts[self.stored.decision_rule_.alert_class_indices].sum()
        if min(rare_count, counts.sum() - rare_count) < MIN_RARE_ROWS:
            return self._report_omission(f"too few rows are new to it ({rare_count} positive rows could be withheld)")
        result = compare_with_stored(self.stored, scorer.encoder, estimator, self.table, withheld)
        self.report.details["stored_model_comparison"] = asdict(result)
        figures = (
            f"On {result.row_count:,} rows that are new to both, average precision is "
            f"{result.new_average_precision:.3f}, against {result.stored_average_precision:.3f} for the stored model "
            f"(standard error {result.standard_error:.3f})."
        )
        if result.is_worse:
            raise create_refusal(
                self.path,
                f"The new model is significantly worse. {figures}",
                "To replace it anyway, pass --allow-worse-model.",
            )
        self.report.summary.append(figures)

    def _report_omission(self, cause: str) -> None:
        self.report.summary.append(f"Not compared with the stored model, because {cause}.")


def require_met_criterion(model: ClassificationModel, path: str) -> None:
    """Refuse a model whose threshold criterion leaves it without a correct alert on the holdout."""
    rule = model.decision_rule_
    for name in rule.criterion.specified_params if rule.criterion else ():
        is_met = rule.metrics.recall > 0 if rule.metrics else name == "threshold"  # a fixed one needs no holdout
        if not is_met:
            cause = f"The new model cannot meet {name}={getattr(rule.criterion, name)!r} and raise any alert."
            raise create_refusal(path, " ".join([cause, *rule.notes]), "Relax that setting, or train on more rows.")


def create_refusal(path: str, cause: str, advice: str) -> ImbalSparkError:
    return ImbalSparkError(f"{cause} The model at {path} is unchanged. {advice}")


def _list_features(roles: ColumnRoleTable) -> dict[str, str]:
    """Return the names by their lower case, because scoring matches them in any case."""
    return {name.lower(): name for name, column in roles.items() if column.role in FEATURE_ROLES}
