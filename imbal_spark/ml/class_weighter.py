"""Class weights as a Pipeline stage."""

from typing import Any, ClassVar

from pyspark.ml import Estimator, Model
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS, ColumnParams
from imbal_spark.data.column_types import (
    CLASS_WEIGHT_COL,
    CLASS_WEIGHT_METADATA,
    ROLE_METADATA,
    find_column,
    get_column_type,
    get_feature_type,
    to_spark_frame,
)
from imbal_spark.data.label_mapping import LabelMapping
from imbal_spark.data.table import profile_table
from imbal_spark.errors import ImbalSparkError, format_label
from imbal_spark.losses.class_weights import compute_class_weights
from imbal_spark.ml.params import KeywordParams, ParamWithDefault, define_param
from imbal_spark.ml.persistence import PersistenceMixin
from imbal_spark.runtime import sql

_DEFAULT_BETA = 0.9999


class _ClassWeighterParams(KeywordParams):
    label_col: ParamWithDefault[str] = define_param(default="label", doc=COLUMN_PARAM_DOCS["label_col"])
    output_col: ParamWithDefault[str] = define_param(default=CLASS_WEIGHT_COL, doc="The column to add.")
    weight_col: ParamWithDefault[str | None] = define_param(
        default=None, doc="Row weights, which determine the class sizes and are multiplied into the output."
    )


class ClassWeighter(_ClassWeighterParams, PersistenceMixin, Estimator["ClassWeighterModel"]):
    """Computes a weight for each class. Its model adds them as a column, in which a null or unseen label gets 1.

    >>> df = spark.range(100).selectExpr("int(id < 20) as label")
    >>> ClassWeighter().fit(df).weights_
    {0: 0.625, 1: 2.5}
    """

    class_weight: ParamWithDefault[str | dict[Any, float]] = define_param(
        default="balanced", doc='"balanced", "sqrt", "effective" (Cui et al., 2019), or a dict by label.'
    )
    beta: ParamWithDefault[float] = define_param(
        default=_DEFAULT_BETA, doc='For "effective": a class of n rows counts as (1 - beta ** n) / (1 - beta).'
    )

    def _fit(self, dataset: DataFrame) -> "ClassWeighterModel":
        options = self.options
        if options.beta != _DEFAULT_BETA and options.class_weight != "effective":
            raise ImbalSparkError(f'beta={options.beta!r} applies only to class_weight="effective". Remove it.')
        dataset = to_spark_frame(dataset)
        params = ColumnParams(label_col=options.label_col, weight_col=options.weight_col)
        # Only these columns, because the weights must balance the rows as they are, without a sampler's weights.
        params.validate_schema(dataset.schema)
        dataset = dataset.select(*map(sql.get_column, params.list_columns("label_col", "weight_col")))
        table = profile_table(dataset, params, infers_features=False, infers_keys=False)
        table.profile.require_weights(table.view)
        positive_index = LabelMapping.from_profile(table.view, table.profile).positive_index
        sizes = table.profile.weights.by_class / table.profile.weight_scale
        weights = compute_class_weights(
            options.class_weight, table.classes, sizes, positive_index, options.beta, "class_weight"
        )
        return self._initialize_model(ClassWeighterModel(), weights_=dict(zip(table.classes, weights.tolist())))


class ClassWeighterModel(_ClassWeighterParams, PersistenceMixin, Model):
    """A fitted `ClassWeighter`. `weights_` has the weight of each label."""

    _stored_attributes: ClassVar[dict[str, str]] = {"weights_": "weights_"}

    def __post_init__(self) -> None:
        self.weights_: dict[Any, float] = {}

    def _transform(self, dataset: DataFrame) -> DataFrame:
        options, weight, dataset = self.options, F.lit(1.0), to_spark_frame(dataset, allows_streaming=True)
        if find_column(dataset.schema, options.output_col):
            raise ImbalSparkError(f'The table has a column "{options.output_col}" already. Drop it, or set output_col.')
        if options.label_col in dataset.columns:  # rows that are being scored have no label
            label, label_type = sql.get_column(options.label_col), type(next(iter(self.weights_)))
            if label_type in (str, bool) or get_feature_type(dataset.schema[options.label_col].dataType) != "number":
                # The column's type may differ from that in training. A value that cannot be cast is an unseen label.
                type_name = {str: "string", bool: "boolean", float: "double"}.get(label_type, "long")
                label = F.expr(f"try_cast({sql.quote_identifier(options.label_col)} as {type_name})")
            weight = F.coalesce(*(F.when(label == F.lit(key), value) for key, value in self.weights_.items()), weight)
            if options.weight_col:
                get_column_type(dataset.schema, options.weight_col, "column in weight_col:")
                weight *= sql.get_column(options.weight_col).cast("double")
        weights = {format_label(key): value for key, value in self.weights_.items()}
        return dataset.select(
            "*", weight.alias(options.output_col, metadata={ROLE_METADATA: "output", CLASS_WEIGHT_METADATA: weights})
        )

    def __repr__(self) -> str:
        return f"ClassWeighterModel: label_col={self.options.label_col!r}, weights_={self.weights_}"
