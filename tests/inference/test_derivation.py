"""Derived features and outliers, against plain Python."""

import datetime as dt
import re
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import expect_error
from hypothesis import given
from hypothesis import strategies as st

from imbal_spark.inference.derivation import TextFeatures, TimeFeature
from imbal_spark.inference.design_matrix import DesignMatrixTransformer
from imbal_spark.inference.inputs import convert_to_seconds, select_input
from imbal_spark.inference.outliers import find_outliers

TIMES = st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2199, 1, 1)).map(lambda time: time.replace(microsecond=0))


@given(TIMES, TIMES)
def test_time_features_equal_those_of_datetime(start, end):
    columns = {
        name: convert_to_seconds(pd.Series([time]), name, "timestamp", "UTC")
        for name, time in (("a", start), ("b", end))
    }
    features = TimeFeature("hour", "a"), TimeFeature("weekday", "a"), TimeFeature("days", "a", "b")
    expected = [start.hour, start.weekday(), (end - start) / dt.timedelta(days=1)]
    assert [feature.compute_values(columns)[0] for feature in features] == pytest.approx(expected)


def test_a_time_has_the_same_seconds_in_every_representation():
    instant = dt.datetime(2024, 7, 1, 1, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    for value in (instant, instant.astimezone(dt.UTC), instant.replace(tzinfo=None), instant.isoformat()):
        column = pd.Series([value, None])
        for type_name, offset in (("timestamp", 0), ("timestamp_ntz", 7200), ("date", 1800)):
            seconds = convert_to_seconds(column, "t", type_name, "Europe/Berlin")
            np.testing.assert_array_equal(seconds, [instant.timestamp() + offset, np.nan])
    assert convert_to_seconds(pd.Series([dt.date(9999, 12, 31)]), "t", "date", "UTC")[0] == 2_932_896 * 86_400
    with expect_error('"t"', "times"):
        convert_to_seconds(pd.Series([1.5]), "t", "date", "UTC")


@given(st.lists(st.none() | st.text("abAB1é ,-\n", max_size=12), min_size=1, max_size=8))
def test_token_indicators_equal_those_of_a_regular_expression(texts):
    vocabulary = ["a", "ab", "1", "é"]
    indicators = TextFeatures(vocabulary, 4).compute_values(pa.array(texts, pa.string()))
    for text, row in zip(texts, indicators):
        tokens = set(re.findall(r"\w+", (text or "").lower()))
        assert row[:4].tolist() == [token in tokens for token in vocabulary]
        assert row[4:].any() == any(token.isalpha() for token in tokens - set(vocabulary))


def test_a_struct_field_is_read_from_dicts_or_from_a_flattened_column():
    frame = pd.DataFrame({"Device": [{"OS": {"name": "ios"}}, {"OS": None}, None]})
    assert select_input(frame, "device.os.name", ["device", "os", "name"]).fillna("").tolist() == ["ios", "", ""]
    assert select_input(pd.DataFrame({"device.os": ["web"]}), "device.os", ["device", "os"]).tolist() == ["web"]
    with expect_error("age"):
        select_input(frame, "device.age", ["device", "age"])


def test_a_sentinel_is_an_outlier_and_a_heavy_tail_or_a_rare_flag_is_not():
    rng = np.random.default_rng(0)
    assert np.flatnonzero(find_outliers(np.append([999_999_999, -9999], rng.normal(size=2000)))).tolist() == [0, 1]
    assert not find_outliers(rng.lognormal(size=2000)).any()
    assert not find_outliers((np.arange(2000) < 3) * 1.0).any()


def test_the_design_matrix_limits_an_outlier_and_ignores_rounding_errors():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=2000), 1 + 8e-16 * rng.random(2000), 1e-15 * rng.normal(size=2000)])
    x[0, 0] = 999_999_999
    z = DesignMatrixTransformer.from_matrix(x, np.ones(2000), [], 10).transform_matrix(x)
    assert z[1:].std(axis=0) == pytest.approx([1, 0, 1], abs=0.001)
    assert z[0, 0] < 25
