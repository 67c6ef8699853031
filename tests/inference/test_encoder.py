"""A categorical level has the same code in every type in which it can arrive for scoring."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
from helpers import expect_error
from hypothesis import given
from hypothesis import strategies as st

from imbal_spark.inference.encoder import Encoder


def encode_values(encoder, values):
    return encoder.encode_columns([pd.Series(values)]).ravel()


@given(st.lists(st.integers(-(2**40), 2**40), min_size=2, max_size=8, unique=True), st.sampled_from([float, Decimal]))
def test_known_levels_match_in_any_numeric_type_and_unseen_levels_become_nan(levels, value_type):
    encoder = Encoder([], {}, {"c": list(map(str, levels[1:]))})
    codes = encode_values(encoder, list(map(value_type, levels)))
    np.testing.assert_array_equal(codes, [np.nan, *range(len(levels) - 1)])


def test_a_text_match_takes_precedence_over_a_numeric_match_and_long_integers_are_not_rounded():
    encoder = Encoder([], {}, {"c": ["7", "007", "true", "123456789012345678"]})
    codes = encode_values(encoder, ["007", "7", "True", "123456789012345679", "x", None])
    np.testing.assert_array_equal(codes, [1, 0, 2, np.nan, np.nan, np.nan])


def test_an_unseen_string_does_not_match_a_level_with_the_same_numeric_value():
    encoder = Encoder([], {}, {"code": ["1.1", "250.0"]}, string_columns=["code"])
    np.testing.assert_array_equal(encode_values(encoder, [None, "1.10", "250.0"]), [np.nan, np.nan, 1])
    np.testing.assert_array_equal(encode_values(encoder, [250, 3]), [1, np.nan])


def test_timestamps_in_a_numeric_column_are_rejected():
    with expect_error('"x"', "timestamps"):
        encode_values(Encoder(["x"], {}, {}), [dt.datetime(2024, 1, 1)])
