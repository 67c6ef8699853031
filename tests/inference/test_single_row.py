"""One row takes a faster path than a frame, and must get the same result."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from helpers import expect_error
from hypothesis import given
from hypothesis import strategies as st
from local_models import LEARNERS, fit_local_model, make_payments

from imbal_spark.inference.derivation import Derivation, TextFeatures, TimeFeature
from imbal_spark.inference.encoder import Encoder
from imbal_spark.inference.inputs import InputColumn
from imbal_spark.inference.record_scorer import RecordScorer
from imbal_spark.inference.scorer import Scorer


class IdentityPredictor:
    def predict_proba(self, x):
        return x


ENCODER = Encoder(
    ["amount", "device.age"],
    {"embedding": 2},
    {"channel": ["web", "7", "true"], "code": ["7", "12"], "rate": ["1.5", "7"], "flag": ["false", "true"]},
    ["channel"],
    Derivation(
        [TimeFeature("hour", "ts"), TimeFeature("days", "opened", "ts", "opened"), TimeFeature("hour", "local")],
        {"memo": TextFeatures(["gift", "café"], 4)},
    ),
    {
        "device.age": InputColumn(["device", "age"], "integer"),
        "ts": InputColumn(["ts"], "timestamp"),
        "opened": InputColumn(["opened"], "date"),
        "local": InputColumn(["local"], "timestamp_ntz"),
    },
    "Europe/Berlin",
)
NUMBERS = st.sampled_from([None, float("nan"), 7, 7.0, 12, 1.5, True, False, np.int32(7), Decimal("7")])
LEVELS = NUMBERS | st.sampled_from(["web", "7", "7.0", "WEB", "true", ""])
NAIVE_TIMES = st.datetimes(dt.datetime(2024, 3, 30), dt.datetime(2024, 4, 1)) | st.just(
    dt.datetime(2024, 10, 27, 2, 30)
)
TIMES = st.one_of(
    st.none(),
    NAIVE_TIMES,
    NAIVE_TIMES.map(dt.datetime.date),
    NAIVE_TIMES.map(dt.datetime.isoformat),
    NAIVE_TIMES.map(lambda time: pd.Timestamp(time, tz="Asia/Tokyo")),
)
RECORDS = st.fixed_dictionaries(
    {
        "amount": NUMBERS,
        "device": st.none() | st.fixed_dictionaries({"age": st.none() | st.integers(0, 9)}),
        "embedding": st.just([0.5, None]) | st.just(np.arange(2.0)),
        **dict.fromkeys(["channel", "code", "rate", "flag"], LEVELS),
        **dict.fromkeys(["ts", "opened", "local"], TIMES),
        "memo": st.sampled_from([None, "", "Gift-card #12", "CAFÉ rent"]) | st.text("gift GI_9\t\n-", max_size=12),
    }
)
USUAL_RECORD = {"amount": 1.5, "device": {"age": 3}, "embedding": [1, 2], "memo": "gift", "opened": dt.date(2020, 1, 2)}
USUAL_RECORD |= {"channel": "new", "code": 99, "rate": 7, "flag": True, "ts": "2024-05-01T10:00Z", "local": None}


@given(RECORDS)
def test_each_value_of_a_record_is_encoded_as_in_a_frame(values):
    scorer = RecordScorer(Scorer(ENCODER, IdentityPredictor()))
    assert scorer.compute_raw_scores(USUAL_RECORD, None) is not None
    for record in (USUAL_RECORD | {name: value} for name, value in values.items()):
        if (actual := scorer.compute_raw_scores(record, None)) is not None:
            expected = ENCODER.encode_columns(ENCODER.select_inputs(pd.DataFrame([record] * 2)))[:1]
            np.testing.assert_allclose(actual, expected, rtol=1e-12, err_msg=repr(record))


@pytest.mark.parametrize("options", [{}, {"class_count": 3}, {"is_hard": True}], ids=str)
def test_stacked_bags_give_the_scores_of_a_batch(options):
    model, frame = fit_local_model(*LEARNERS, **options), make_payments(60, 4)
    frame.loc[::3, "sparse"], frame.loc[::4, "channel"], frame.loc[::5, "merchant"] = np.nan, None, 999
    expected = model.predict_proba(frame)
    by_dict = np.concatenate([model.predict_proba(record) for record in frame.to_dict("records")])
    np.testing.assert_allclose(by_dict, expected, rtol=1e-9, atol=1e-14)
    np.testing.assert_array_equal(model.predict_proba(frame[7:8]), by_dict[7:8])
    assert model.predict(frame.to_dict("records")).tolist() == model.predict(frame).tolist()


def test_a_model_that_has_scored_a_row_can_be_pickled():
    model, record = fit_local_model("linear"), make_payments(1).to_dict("records")[0]
    expected = model.predict_proba(record)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(record), expected)


@pytest.mark.parametrize(
    ("change", "fragments"),
    [({"amount": "high"}, ('"amount"', "incompatible")), ({"amount": float("inf")}, ('"amount"', "infinite"))],
)
def test_an_invalid_value_is_refused_by_name(change, fragments):
    with expect_error(*fragments):
        fit_local_model("linear").predict_proba(make_payments(1).to_dict("records")[0] | change)


def test_a_missing_key_is_refused_by_name():
    with expect_error('"risk"'):
        fit_local_model("linear").predict_proba(make_payments(1).drop(columns="risk").to_dict("records")[0])
