"""The roles that are inferred for the columns of raw tables."""

import pytest
from helpers import expect_error, make_blobs

from imbal_spark import SMOTE, SMOTEN, RandomOverSampler, RandomUnderSampler, infer_column_roles

pytestmark = pytest.mark.contract


@pytest.fixture(scope="module")
def raw_table(spark):
    return spark.range(3000, numPartitions=1).selectExpr(
        "7000000 + 8 * id + pmod(hash(id), 8) as txn_no",
        "timestamp_seconds(1700000000 + 977 * id) as ts",
        "date(timestamp_seconds(1700000000 + 977 * id)) as day",
        "date_add('2020-01-01', pmod(hash(id % 500), 900)) as opened",
        "id % 500 as card_id",
        "id % 250 as customer_id",
        "4000 + pmod(hash(pmod(hash(id), 25)), 4000) as trade",
        "pmod(hash(id, 1), 12) as shop_id",
        "named_struct('os', string(id % 3), 'screen', named_struct('width', sin(id))) as device",
        "concat('paid ', if(id % 2 = 0, 'rent', 'lunch'), ' ref ', id) as memo",
        "sequence(0, id % 3) as ragged",
        "map('a', id) as tags",
        "pmod(hash(id, 2), 20) = 0 and id % 30 > 0 as refunded",
        "int(pmod(hash(id, 2), 20) = 0) as label",
    )


def get_role_names(roles):
    return {name: column.role for name, column in roles.items()}


@pytest.mark.smoke
def test_every_column_has_a_role_and_a_reason(raw_table):
    roles = infer_column_roles(raw_table)
    assert get_role_names(roles) == {
        **{"txn_no": "key", "ts": "time", "day": "passthrough", "opened": "time"},
        **{"card_id": "entity", "customer_id": "entity", "trade": "categorical", "shop_id": "categorical"},
        **{"device": "struct", "device.os": "categorical", "device.screen": "struct", "device.screen.width": "numeric"},
        **{"memo": "text", "ragged": "passthrough", "tags": "passthrough", "refunded": "categorical", "label": "label"},
    }
    assert roles["ts"].features == ["hour(ts)", "weekday(ts)", "days(opened, ts)"]
    assert roles.probable_leaks == ["refunded"]
    assert all(f"{name} " in repr(roles) and column.reason in repr(roles) for name, column in roles.items())


def test_roles_can_be_overridden(raw_table):
    overrides = {
        "trade": "numeric",
        "card_id": "categorical",
        "memo": "key",
        "shop_id": "entity",
        "device": "passthrough",
    }
    roles = get_role_names(infer_column_roles(raw_table, label_col=None, column_roles=overrides))
    assert roles.items() >= (overrides | {"device.os": "passthrough"}).items()
    with expect_error('"memo"', 'role "time"'):
        infer_column_roles(raw_table, column_roles={"memo": "time"})
    with expect_error("device.oss", "device.os"):
        infer_column_roles(raw_table, feature_cols=["device.oss"])


def test_free_text_is_copied_and_only_identifiers_are_generated(raw_table):
    rows = RandomOverSampler(sampling_strategy=0.2).fit_resample(raw_table).toPandas()
    assert set(rows.memo[rows.is_synthetic]) == set(rows.memo[~rows.is_synthetic & (rows.label == 1)])
    assert rows.txn_no.is_unique


def test_a_stored_pandas_index_is_a_key(spark, tmp_path):
    frame = (
        make_blobs((90_000, 10_000))
        .drop(columns="id")
        .sort_values("label", ignore_index=True)
        .sample(300, random_state=0)
    )
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    parquet = spark.read.parquet(str(tmp_path / "t.parquet"))
    csv = spark.read.csv(str(tmp_path / "t.csv"), header=True, inferSchema=True)
    for df, name in ((parquet, "__index_level_0__"), (csv, "_c0")):
        assert infer_column_roles(df, label_col=None)[name].role == "key"


def test_continuous_values_are_refused_as_categories_and_as_classes(spark):
    with expect_error("SMOTEN", '"x', "continuous"):
        SMOTEN().fit_resample(spark.createDataFrame(make_blobs((540, 20))))
    with expect_error('"price"', "quantity"):
        SMOTE(label_col="price").fit_resample(spark.range(2000).selectExpr("sin(id) as x", "5 * (id % 400) as price"))


def test_stray_labels_do_not_set_the_size_of_the_other_classes(spark):
    label = "case when id < 918 then 'no' when id < 996 then 'yes' when id < 998 then 'Yes' else 'no ' end as label"
    with expect_error("stray", "'Yes' (2 rows)", "'no ' (2 rows)"):
        RandomUnderSampler().fit_resample(spark.range(1000).selectExpr("sin(id) as x", label))


def test_a_geometry_column_is_passed_through(spark):
    if tuple(map(int, spark.version.split(".")[:2])) < (4, 2):
        pytest.skip("GEOMETRY needs Spark 4.2")
    point = "st_geomfromwkb(X'0101000000000000000000F03F0000000000000040') as position"
    result = SMOTE().fit_resample(spark.range(60).selectExpr("sin(id) as x", point, "int(id < 10) as label"))
    assert result.selectExpr("count(st_asbinary(position))").first()[0] == 100


@pytest.mark.slow
def test_a_quantity_with_a_rescaled_copy_is_not_an_entity_and_a_load_time_gives_no_difference(spark):
    df = spark.range(6000).selectExpr(
        "id % 700 as tenure_days",
        "id % 700 / 365D as tenure_years",
        "id % 700 / 30D as tenure_months",
        "timestamp_seconds(1700000000 + 977 * id) as ts",
        "timestamp_seconds(1800000007) as loaded_at",
        "if(pmod(hash(id), 10) = 0, timestamp_seconds(1700300000 + 977 * id), null) as disputed_at",
        "int(pmod(hash(id), 10) = 0) as label",
    )
    roles = infer_column_roles(df)
    assert (roles["tenure_days"].role, roles["loaded_at"].role) == ("numeric", "passthrough")
    assert roles.probable_leaks == ["disputed_at"]


@pytest.mark.slow
def test_a_large_table_with_few_distinct_rows_keeps_its_date(spark):
    df = spark.range(400_000).selectExpr("date_add('2025-01-01', int(id % 28)) as day", "id % 7 = 0 as label")
    assert infer_column_roles(df)["day"].features == ["weekday(day)"]
