"""The behavior that all fitted classifiers share."""

import pandas as pd
import pytest
from helpers import expect_error, make_blobs

from imbal_spark import FocalLogisticRegression

# By column: SQL for the training value, whose placeholder is a condition, and SQL that changes its type for scoring.
CATEGORY_SQL = {
    "flag": ("{}", "int(flag)"),
    "code": ("40012345678 + int({})", "cast(code as decimal(38, 0))"),
    "price": ("cast(if({}, 1.10, 2.25) as decimal(5, 2))", "double(price)"),
    "rate": ("float(if({}, 0.1, 0.7))", "if(rate < 0.5, 0.1D, 0.7D)"),
    "version": ("if({}, '2.10', '1.0')", "double(version)"),
    "zip": ("if({}, '00123', '04500')", "int(zip)"),
    "account": ("cast(123456789012345678 + int({}) as decimal(38, 0))", "bigint(account)"),
    "day": ("if({}, date'2024-01-01', date'2024-01-02')", "timestamp(day)"),
    "moment": ("if({}, timestamp'2024-01-01 10:00:00', timestamp'2024-01-01 10:00:00.25')", "moment"),
}


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(make_blobs((180, 20), gap=2))


@pytest.fixture(scope="module")
def model(df):
    return FocalLogisticRegression(score_col="risk").fit(df.withColumnRenamed("x0", "score"))


@pytest.mark.contract
@pytest.mark.smoke
def test_scores_are_equal_on_executors_and_driver_after_a_category_changes_type(spark):
    training_columns = (
        f"{sql.format(f'id % {divisor} = 0')} as {name}"
        for divisor, (name, (sql, _)) in enumerate(CATEGORY_SQL.items(), start=2)
    )
    label = "int(id % 2 = 0 and id % 3 = 0 or id % 5 = 0 and id % 7 = 0) as label"
    df = spark.range(840).selectExpr(*training_columns, label)
    model = FocalLogisticRegression(categorical_cols=list(CATEGORY_SQL)).fit(df)
    assert all(len(levels) == 2 for levels in model.scorer.encoder.levels.values())
    expected = [row.score for row in model.transform(df).collect()]
    cast_df = df.selectExpr(*(f"{sql} as {name}" for name, (_, sql) in CATEGORY_SQL.items()))
    assert [row.score for row in model.transform(cast_df).collect()] == pytest.approx(expected)
    for rows in (df, cast_df):
        assert model.predict_proba(rows.toPandas())[:, 1] == pytest.approx(expected)


def test_repr_shows_the_class_the_labels_the_holdout_metrics_and_the_threshold(model):
    text, metrics = repr(model), model.metrics_
    assert text.startswith("FocalLogisticRegressionModel: label_col='label', classes [0, 1], pos_label=1")
    assert f"holdout: average_precision={metrics.average_precision:.3g}, roc_auc={metrics.roc_auc:.3g}" in text
    assert f"threshold={model.threshold_:.3g}" in text
    assert f"precision {metrics.precision:.2f}, recall {metrics.recall:.2f}" in text


@pytest.mark.contract
def test_predict_names_a_missing_feature_column(model):
    with expect_error('"x2"'):
        model.predict(pd.DataFrame({"score": [0], "x1": [0]}))


def test_a_users_score_column_is_a_feature_and_the_default_output_becomes_model_score(df):
    df = df.withColumnRenamed("x0", "score")
    model = FocalLogisticRegression().fit(df)
    assert "score" in model.feature_importances_
    assert model.transform(df).columns == [*df.columns, "rawPrediction", "probability", "prediction", "model_score"]


def test_fit_rejects_an_output_name_that_a_feature_has(df):
    with expect_error('"x0" conflicts', "score_col"):
        FocalLogisticRegression(score_col="x0").fit(df)


def test_transform_rejects_a_table_that_has_its_output_columns(df, model):
    scored = model.transform(df.withColumnRenamed("x0", "score"))
    assert scored.columns[-1] == "risk"
    with expect_error("conflicts"):
        model.transform(scored)
