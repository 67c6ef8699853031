"""Resampling inside the fit of any Spark ML classifier."""

from typing import Any

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from imbal_spark.classifiers.base import Classifier
from imbal_spark.classifiers.boosted import BoostedClassifier
from imbal_spark.classifiers.calibrated import calibrate_externally
from imbal_spark.classifiers.model import OUTPUT_PARAMS
from imbal_spark.classifiers.nested_stages import HasClassifier, find_label_col, find_nested_param
from imbal_spark.data.column_types import (
    list_absolute_time_cols,
    list_nested_fields,
    normalize_column_names,
    to_spark_frame,
)
from imbal_spark.data.population import UnrepresentativeRowsError
from imbal_spark.errors import ImbalSparkError
from imbal_spark.ml.params import ParamWithDefault, define_param
from imbal_spark.ml.persistence import PersistenceMixin
from imbal_spark.sampling.base import Sampler
from imbal_spark.sampling.chain import SamplerChain

_WEIGHT_COL = "imbal_sample_weight"

# A validator saves the values of its grid, and a Pipeline calls the `fit` that refers to this module, only if they are
# estimators. Real inheritance would make every executor that runs a sampler's code import pyspark.ml.
Estimator.register(Sampler)


class ResampledClassifier(HasClassifier, PersistenceMixin, Estimator[Any]):
    """Resamples inside `fit` only, so that validation folds and scored rows are never resampled.

    `fit` returns the classifier's own model, with the report of each sampler in `sampler_reports_`. If one of this
    package's classifiers cannot calibrate itself on the resampled rows, as after NearMiss, a quarter of the rows is
    held out for that before resampling.

    >>> from pyspark.ml.classification import LogisticRegression
    >>> from pyspark.ml.feature import VectorAssembler
    >>> df = spark.range(100).selectExpr("sin(id) as x", "int(id < 10) as label")
    >>> df = VectorAssembler(inputCols=["x"], outputCol="features").transform(df)
    >>> model = ResampledClassifier(SMOTE(), LogisticRegression()).fit(df)
    >>> model.sampler_reports_[0].after, model.transform(df).count()
    ({0: 90, 1: 90}, 100)
    """

    sampler: ParamWithDefault[Any] = define_param(
        default=None,
        doc="A sampler, a list of them, or None for no resampling. A sampler takes from the classifier each column "
        "parameter that it does not set.",
        kw_only=False,
    )
    sampler_params: ParamWithDefault[dict[str, Any] | None] = define_param(
        default=None, doc="Parameters to set on each sampler, for use in a grid."
    )

    def _fit(self, dataset: DataFrame) -> Any:
        model = self._fit_on_resampled_rows(to_spark_frame(dataset), classifier := self.get_classifier())
        if isinstance(classifier, Classifier):
            options = self.options
            sampler_params = {"sampler": options.sampler, "sampler_params": options.sampler_params}
            model.record_training_params(vars(classifier.options) | sampler_params)
        return model

    def _fit_on_resampled_rows(self, dataset: DataFrame, classifier: Any) -> Any:
        samplers = self.options.sampler
        samplers = samplers if isinstance(samplers, list | tuple) else [] if samplers is None else [samplers]
        if not samplers:
            model = classifier.fit(dataset)
            model.sampler_reports_ = []
            return model
        chain = SamplerChain(
            [configure_sampler(sampler, classifier, dataset, self.options.sampler_params) for sampler in samplers]
        )
        is_calibrated = isinstance(classifier, Classifier) and classifier.options.calibrate is not False
        # A BoostedClassifier would exclude the synthetic rows in order to calibrate itself.
        adds_rows = any(step.sampling_type == "over" for step in chain.list_steps())
        if not (is_calibrated and adds_rows and isinstance(classifier, BoostedClassifier)):
            try:
                model = classifier.fit(chain.fit_resample(dataset))
                model.sampler_reports_ = chain.step_reports_
                return model
            except UnrepresentativeRowsError:
                if not is_calibrated:
                    raise
            finally:
                chain.release()
        calibrated = calibrate_externally(classifier, lambda inner: self.copy().setParams(classifier=inner)).fit(
            dataset
        )
        calibrated.model.decision_rule_ = calibrated.decision_rule_
        return calibrated.model.setParams(**{name: calibrated.getOrDefault(name) for name in OUTPUT_PARAMS})


def configure_sampler(sampler: Any, classifier: Any, df: DataFrame, overrides: dict[str, Any] | None = None) -> Sampler:
    """Return a copy of `sampler` that takes from `classifier` the columns that it does not name itself."""
    if not isinstance(sampler, Sampler):
        raise ImbalSparkError(f"sampler must be one of imbal_spark's samplers, not {sampler!r}.")
    params = {
        name: getattr(sampler, name) or find_nested_param(classifier, name)
        for name in ("feature_cols", "categorical_cols", "id_col", "column_roles")
    }
    if sampler.label_col == "label" and (label_col := find_label_col(classifier)) in df.columns:
        params["label_col"] = label_col
    if not params["feature_cols"] and (vector_col := find_nested_param(classifier, "featuresCol")) in df.columns:
        params["feature_cols"] = [vector_col]
    excluded = [
        sampler.exclude_cols,
        find_nested_param(classifier, "exclude_cols"),
        find_nested_param(classifier, "weight_col", "weightCol"),
        find_nested_param(classifier, "group_cols"),
        list_absolute_time_cols(df.schema, find_nested_param(classifier, "time_col")),
    ]
    fields = list_nested_fields(df.schema)
    params["exclude_cols"] = [n for names in excluded for n in normalize_column_names(names or None) if n in fields]
    if find_nested_param(classifier, "calibrate") and getattr(sampler, "weight_col", "") is None:
        params["weight_col"] = _WEIGHT_COL  # so that the classifier is trained at the original prior
    return sampler.clone(**{name: value for name, value in params.items() if value} | (overrides or {}))
