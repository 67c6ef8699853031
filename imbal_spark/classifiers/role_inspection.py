"""Shows how the classifiers and the samplers would use each column of a table."""

from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame

from imbal_spark.classifiers.training_data import summarize_batch
from imbal_spark.classifiers.training_set import TrainingSet
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS, ColumnParams
from imbal_spark.data.table import ProfiledTable, profile_table
from imbal_spark.inference.role_table import ColumnRoleTable
from imbal_spark.signatures import document_params

_SAMPLE_ROWS, _SAMPLE_CELLS = 24_000, 4_000_000


@document_params(
    COLUMN_PARAM_DOCS,
    df="A Spark DataFrame.",
    label_col="The class column, or None. Without one, no leak is detected.",
    weight_col="Row weights.",
    group_cols="The columns that identify an entity, as for a classifier. None infers them.",
    time_col="The column that orders the rows, as for a classifier.",
)
def infer_column_roles(
    df: DataFrame,
    *,
    label_col: str | None = "label",
    feature_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    exclude_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    group_cols: Sequence[str] | None = None,
    time_col: str | None = None,
    column_roles: Mapping[str, str] | None = None,
) -> ColumnRoleTable:
    """Return the role of each column, the features that are derived from it, and the reason.

    >>> df = spark.range(1000).selectExpr("id", "timestamp_seconds(id * 999) as ts", "int(id % 9 = 0) as label")
    >>> infer_column_roles(df)
    Column roles
      id     key          named like a key
      ts     time         of type timestamp: hour(ts), weekday(ts)
      label  label        label_col
    """
    params = ColumnParams(
        label_col=label_col,
        feature_cols=feature_cols,
        categorical_cols=categorical_cols,
        exclude_cols=exclude_cols,
        id_col=id_col,
        weight_col=weight_col,
        entity_cols=group_cols,
        time_col=time_col,
        column_roles=column_roles,
    )
    return inspect_columns(profile_table(df, params))


def inspect_columns(table: ProfiledTable) -> ColumnRoleTable:
    """Return the roles with the probable leaks, which costs a sample of the features."""
    if not table.roles.features or len(table.classes) < 2:
        return table.column_roles
    encoder = (training_set := TrainingSet(table, 0)).get_encoder(keeps_rare_levels=True)
    sample = training_set.sample_rows(encoder, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(encoder.source_names)))
    return table.describe_columns(summarize_batch(sample, encoder, table.profile.original_sizes.real_by_class))
