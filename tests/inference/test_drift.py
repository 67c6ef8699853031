"""Gross changes are told apart from ordinary drift and from small or uniform slices."""

import json

import numpy as np
import pytest
from helpers import expect_error
from local_models import fit_local_model, make_payments

from imbal_spark import DriftLimits

FRAME = make_payments(4000, 5)


def compute_drift(frame, **limits):
    return fit_local_model("linear").compute_drift(frame, DriftLimits(**limits))


@pytest.mark.parametrize(
    ("column", "values", "fragment"),
    [
        ("amount", FRAME.amount * 100, "times its size"),
        ("amount", FRAME.amount / 100, "times its size"),
        ("amount", 0.0, "is 0 in 100%"),
        ("risk", -999.0, "far outside"),
        ("month", FRAME.month * 100, "times its size"),
        ("noise", FRAME.noise.where(FRAME.risk > 1), "is null in"),
        ("channel", FRAME.channel.str.upper(), "recoded"),
        ("channel", FRAME.channel.replace("web", "online"), "recoded"),
        ("channel", FRAME.channel.replace("atm", "ATM"), "no longer has 'atm'"),
        ("merchant", FRAME.merchant + 1000, "recoded"),
    ],
)
def test_a_gross_change_names_its_column_only(column, values, fragment):
    changed = FRAME.assign(**{column: values})
    (message,) = (report := compute_drift(changed)).gross_changes
    assert message.startswith(f'"{column}"')
    assert fragment in message
    assert report.columns.column[0] == column
    assert not compute_drift(changed, ignore_cols=[column]).gross_changes
    assert not compute_drift(changed[:30]).gross_changes


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.assign(amount=FRAME.amount * 1.5, noise=FRAME.noise.where(FRAME.index % 4 > 0)),
        FRAME.assign(month=52),
        FRAME.assign(merchant=FRAME.merchant + 60),
        FRAME[FRAME.channel == "atm"],
        *(FRAME[start : start + 50] for start in range(0, 250, 50)),
    ],
)
def test_ordinary_drift_and_slices_are_not_gross(frame):
    assert compute_drift(frame).gross_changes == []


def test_the_figures_equal_those_of_pandas():
    frame = FRAME.assign(amount=FRAME.amount * 3, channel=FRAME.channel.where(FRAME.risk < 1).replace("atm", "cash"))
    model, report = fit_local_model("linear"), compute_drift(frame)
    columns = report.columns.set_index("column")
    assert (report.row_count, report.alert_count) == (len(frame), model.predict(frame).sum())
    assert report.mean_score == pytest.approx(model.predict_proba(frame)[:, 1].mean())
    assert columns.null_fraction.to_dict() == pytest.approx(frame[columns.index].isna().mean().to_dict())
    assert columns.unseen_fraction["channel"] == pytest.approx((frame.channel == "cash").mean())
    assert columns["mean"]["amount"] == pytest.approx(frame.amount.mean())
    assert columns.scale_ratio["amount"] == pytest.approx(
        frame.amount.median() / make_payments().amount.median(), rel=0.02
    )
    assert columns.psi["amount"] > 0.5 > 0.02 > columns.psi["risk"]
    assert json.loads(json.dumps(report.to_dict()))["alert_count"] == report.alert_count
    assert report._repr_html_().count("<img") == 2


def test_each_estimate_of_the_prior_follows_its_kind_of_shift():
    fewer_negatives = FRAME[(FRAME.label == 1) | (np.random.default_rng(0).random(len(FRAME)) < 0.25)]
    assert compute_drift(fewer_negatives).label_shift_prior == pytest.approx(fewer_negatives.label.mean(), rel=0.15)
    for frame in (FRAME, FRAME[FRAME.risk > 0.5]):
        assert compute_drift(frame).estimated_prior == pytest.approx(frame.label.mean(), rel=0.15)


def test_the_limits_are_settings():
    frame = FRAME.assign(amount=FRAME.amount * 10)
    assert not compute_drift(frame).gross_changes
    for name, value in (("max_scale_ratio", 5), ("max_psi", 1), ("max_alert_ratio", 2)):
        assert f"{name}={value}" in compute_drift(frame, **{name: value}).gross_changes[0]
    with expect_error("max_scale_ratio", "at least 1"):
        DriftLimits(max_scale_ratio=0.5)
    with expect_error("ignore_cols", 'Did you mean "amount"'):
        compute_drift(frame, ignore_cols=["amout"])
    with expect_error("no rows"):
        compute_drift(frame[:0])
