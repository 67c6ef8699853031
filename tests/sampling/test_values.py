"""Edge cases of values, labels and column names, and the random samplers."""

import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from helpers import collect_class_counts, collect_multiset, expect_error, make_blobs

from imbal_spark import SMOTE, NearMiss, RandomOverSampler, RandomUnderSampler, TomekLinks
from imbal_spark.data import ranking

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("sampler_class", [RandomUnderSampler, NearMiss])
def test_identical_rows_are_undersampled_exactly(spark, sampler_class):
    df = spark.range(1010).selectExpr("1.0 as x", "int(id < 10) as label")
    assert collect_class_counts(sampler_class().fit_resample(df)) == {0: 10, 1: 10}


def test_duplicates_are_undersampled_proportionally_and_weights_restore_the_class_sizes(spark):
    df = spark.range(1050).selectExpr("if(id < 750, -1, id) as x", "int(id < 50) as label")
    kept = RandomUnderSampler(sampling_strategy=0.5, weight_col="w").fit_resample(df).toPandas()
    assert ((kept.x == -1) & (kept.label == 0)).sum() == 70
    assert kept.groupby("label").w.sum().tolist() == pytest.approx([1000, 50])


@pytest.mark.smoke
def test_weights_multiply_along_a_chain_and_are_not_a_feature(spark):
    df = spark.createDataFrame(make_blobs((400, 20)))
    for ratio in (0.1, 0.5):
        df = RandomUnderSampler(sampling_strategy=ratio, weight_col="w").fit_resample(df)
    smote = SMOTE()
    assert {(row.label, row.w) for row in smote.fit_resample(df).collect()} == {(0, 10.0), (1, 1.0)}
    assert smote.report_.roles.features == ["x0", "x1", "x2"]


@pytest.mark.parametrize("sampler_class", [RandomUnderSampler, RandomOverSampler, NearMiss])
@pytest.mark.smoke
def test_large_strata_are_ranked_in_bins_with_the_same_result(spark, monkeypatch, sampler_class):
    df = spark.createDataFrame(make_blobs((700, 200, 60)))
    unbinned_rows = collect_multiset(sampler_class().fit_resample(df))
    monkeypatch.setattr(ranking, "MAX_WINDOW_ROWS", 100)
    assert collect_multiset(sampler_class().fit_resample(df)) == unbinned_rows


@pytest.mark.smoke
def test_infinite_values_are_rejected_only_by_samplers_that_use_features(spark):
    df = spark.range(40).selectExpr("if(id < 3, double('-inf'), id) as amount", "int(id % 4 = 0) as label")
    with expect_error('"amount" has 3 infinite values'):
        TomekLinks().fit_resample(df)
    assert collect_class_counts(RandomOverSampler().fit_resample(df)) == {0: 30, 1: 30}


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("id / 7", "fractions"),
        ("id", "1,000 classes"),
        ("cast(null as int)", "null in every row"),
        ("array(id)", "Cast it"),
    ],
)
def test_an_invalid_label_column_is_rejected(spark, label, message):
    with expect_error('"label"', message):
        SMOTE().fit_resample(spark.range(5000).selectExpr("sin(id) as x", f"{label} as label"))


@pytest.mark.parametrize(
    "label", ["id < 5", "float(id < 5)", "cast(id < 5 as decimal(2, 0))", "if(id < 5, \"it's\", '')"]
)
def test_boolean_numeric_and_string_labels_are_supported(spark, label):
    df = spark.range(20).selectExpr("sin(id) as x", f"{label} as label")
    assert list(collect_class_counts(SMOTE().fit_resample(df)).values()) == [15, 15]


def test_a_ratio_that_is_already_reached_adds_no_rows(spark):
    df = spark.createDataFrame(make_blobs((100, 28)))
    assert_df_equality(SMOTE(sampling_strategy=0.2).fit_resample(df).drop("is_synthetic"), df, ignore_row_order=True)


def test_ragged_arrays_oversized_arrays_and_empty_tables_are_rejected(spark):
    df = spark.range(20).selectExpr("sequence(0, id % 3) as a", "sequence(0, 5000) as b", "int(id < 5) as label")
    with expect_error('"a"', "1 to 3"):
        SMOTE(feature_cols=["a"]).fit_resample(df)
    with expect_error("5,001", "4,096"):
        SMOTE(feature_cols=["b"]).fit_resample(df)
    with expect_error("no rows"):
        SMOTE().fit_resample(df.limit(0))


def test_too_many_groups_are_rejected(spark):
    df = spark.range(100_001).selectExpr("id as shop", "sin(id) as x", "id % 2 as label")
    with expect_error("100,001 groups", "200,000"):
        SMOTE(group_cols=["shop"]).fit_resample(df)


def test_fit_resample_validates_the_parameters(spark):
    with expect_error("k_neighbors", "200"):
        SMOTE(k_neighbors=201).fit_resample(spark.range(10).selectExpr("sin(id) as x", "id % 2 as label"))


def test_report_shows_labels_as_text(spark):
    sampler = RandomOverSampler()
    sampler.fit_resample(spark.range(9).selectExpr("if(id < 3, '<b>', 'ok') as label"))
    assert "&lt;b&gt;" in sampler.report_._repr_html_()
    assert sampler.report_.to_dict()["after"] == {"<b>": 6, "ok": 6}


@pytest.mark.slow
def test_a_wide_table_with_names_like_internal_columns_passes_through_three_samplers(spark, tmp_path):
    common = "bag before bin cls codes copy count g high k key low out part partner start step stratum t turn weight x"
    names = [*common.split(), "imbal_c0", "imbal_key", "imbal_stratum", "${a}", "a*", *(f"f{j}" for j in range(40))]
    frame = pd.DataFrame(np.random.default_rng(0).random((80, len(names))), columns=names)
    frame.assign(label=(frame.index < 10) * 1, grp=frame.index % 2).to_parquet(tmp_path / "t")
    df = spark.read.parquet(str(tmp_path / "t")).dropna(subset=names[-40:])
    for sampler_class in (NearMiss, SMOTE, TomekLinks):
        df = sampler_class(
            group_cols=["grp"], **({"sampling_strategy": {1: 12}} if sampler_class is SMOTE else {})
        ).fit_resample(df)
    assert df.columns == [*names, "label", "grp", "imbal_state", "is_synthetic"]
    assert df.where("label = 1").count() == 24


def test_user_weights_do_not_change_the_minority_class(spark):
    df = spark.range(100).selectExpr("sin(id) as x", "int(id < 10) as label", "if(id < 10, 200, 1) as sample_weight")
    assert collect_class_counts(RandomUnderSampler().fit_resample(df)) == {0: 10, 1: 10}


def test_a_filtered_serial_column_is_still_a_key(spark):
    sampler = TomekLinks()
    sampler.fit_resample(
        spark.range(3000).where("sin(id) > 0.5").selectExpr("id as n", "cos(id) as x", "int(id < 300) as label")
    )
    assert sampler.report_.roles.keys == ["n"]


def test_sparse_unique_integers_are_a_feature_unless_the_table_was_undersampled(spark):
    df = spark.range(3000).selectExpr("1700000000 + 60 * id + id * id % 47 as epoch", "int(id % 9 = 0) as label")
    assert SMOTE().fit_resample(df).where("epoch < 1700000000").count() == 0
    sampler = RandomOverSampler()
    sampler.fit_resample(df.selectExpr("*", "if(label = 1, 1D, 2D) as sample_weight"))  # as an undersampler writes it
    assert sampler.report_.roles.keys == ["epoch"]
    sampler.fit_resample(df.selectExpr("*", "2D as sample_weight"))  # the name alone does not imply undersampling
    assert sampler.report_.roles.keys == []


def test_a_named_feature_is_copied_and_an_excluded_id_is_still_a_key(spark):
    df = spark.range(120).selectExpr("id", "id as shop_id", "concat('review ', id) as text", "int(id < 20) as label")
    rows = RandomOverSampler(feature_cols=["text", "shop_id"], exclude_cols=["id"]).fit_resample(df).collect()
    assert (len({row.id for row in rows}), len({row.shop_id for row in rows})) == (200, 120)
    assert {row.text for row in rows} == {f"review {i}" for i in range(120)}


def test_smote_keeps_a_column_named_level0_and_an_array_without_nulls(spark):
    df = spark.range(60).selectExpr("string(id % 3) as level0", "array(id, 2 * id) as pair", "int(id < 10) as label")
    result = SMOTE().fit_resample(df)
    assert result.drop("is_synthetic").schema == df.schema
    assert collect_class_counts(result) == {0: 50, 1: 50}


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("false as IS_SYNTHETIC", 'conflicts with "is_synthetic"'),
        ("if(id = 0, double('-inf'), id) as d_id", "no free range"),
    ],
)
def test_smote_rejects_a_conflicting_column_name_and_an_infinite_key(spark, column, message):
    with expect_error(message):
        SMOTE().fit_resample(spark.range(60).selectExpr("sin(id) as x", "int(id < 10) as label", column))


def test_rows_appended_to_an_undersampled_table_have_weight_one(spark):
    undersampled = RandomUnderSampler(weight_col="sample_weight").fit_resample(
        spark.createDataFrame(make_blobs((180, 20)))
    )
    combined = undersampled.unionByName(
        spark.createDataFrame(make_blobs((60, 10, 50), seed=1)), allowMissingColumns=True
    )
    kept = RandomUnderSampler(weight_col="sample_weight").fit_resample(combined).toPandas()
    assert kept.label.value_counts().to_dict() == {0: 30, 1: 30, 2: 30}
    assert kept.groupby("label").sample_weight.sum()[[1, 2]].tolist() == pytest.approx([30, 50])


def test_different_structs_with_the_same_string_form_are_different_groups(spark):
    pair = "if(id < 50, named_struct('a', 'x, y', 'b', 'z'), named_struct('a', 'x', 'b', 'y, z')) as pair"
    sampler = RandomUnderSampler(group_cols=["pair"])
    sampler.fit_resample(spark.range(100).selectExpr(pair, "id % 2 as label"))
    assert sampler.report_.groups == 2
