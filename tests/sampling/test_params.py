"""Parameter and schema validation, which needs no Spark session."""

import pytest
from helpers import expect_error
from pyspark.sql import types as T

from imbal_spark import SMOTE, RandomUnderSampler, TomekLinks


def make_schema(**extra_columns):
    columns = {"x": T.DoubleType(), "label": T.IntegerType(), **extra_columns}
    return T.StructType([T.StructField(name, data_type) for name, data_type in columns.items()])


@pytest.mark.parametrize(
    ("sampler", "fragments"),
    [
        (RandomUnderSampler(weight_col=True), ["weight_col", "name of a column"]),
        (SMOTE(id_col=["x"]), ["id_col", "name of a column"]),
        (SMOTE(provenance="False"), ["provenance", "true or false"]),
        (TomekLinks(record_state="False"), ["record_state", "true or false"]),
        (SMOTE(k_neighbors=201), ["k_neighbors", "200"]),
    ],
)
def test_an_invalid_parameter_is_rejected(sampler, fragments):
    with expect_error(*fragments):
        sampler.validate_params(make_schema())


@pytest.mark.parametrize(
    ("sampler", "schema", "message"),
    [
        (TomekLinks(), make_schema(X=T.IntegerType()), 'two columns named "x"'),
        (RandomUnderSampler(weight_col="W"), make_schema(w=T.IntegerType()), 'conflicts with "W"'),
        (SMOTE(id_col="m"), make_schema(m=T.MapType(T.IntegerType(), T.LongType())), "nested"),
    ],
)
def test_a_conflicting_or_unsupported_column_is_rejected(sampler, schema, message):
    with expect_error(message):
        sampler.validate_params(schema)
