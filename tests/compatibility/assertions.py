"""Comparisons with the results that `record.py` stored."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from compatibility.record import FIXTURE_DIRECTORY, collect_rows

# The release voted on these in a synthetic row, as SMOTENC still does.
CATEGORY_COLUMNS = ("channel", "is_member")


def read_json(relative_path):
    return json.loads((FIXTURE_DIRECTORY / relative_path).read_text())


def assert_rows_match_recording(df, name, ignored_columns=()):
    """Compare the schema and all cells exactly, except `distance`, whose sum NumPy may evaluate in any order."""
    df = df.drop("imbal_state")  # which the release did not write
    recording = pq.read_table(FIXTURE_DIRECTORY / "outputs" / f"{name}.parquet")
    expected_rows = recording.drop_columns(list(ignored_columns)).to_pylist()
    if "distance" in recording.column_names:
        expected_rows = [row | {"distance": pytest.approx(row["distance"], rel=1e-12)} for row in expected_rows]
    assert df.schema.simpleString() == recording.schema.metadata[b"schema"].decode()
    assert collect_rows(df.drop(*ignored_columns)) == expected_rows


def assert_outputs_match(actual, expected, tolerance):
    """Compare two results of `compute_model_outputs`: floats within the absolute `tolerance`, the rest exactly."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert actual[name] == pytest.approx(value, rel=0, abs=tolerance), name
        elif np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, err_msg=name)
        else:
            assert actual[name] == value, name


def assert_probabilities_similar(actual, expected):
    """Allow two [row, class] matrices to differ as much as fits with different seeds do.

    The relative error is 1 for a model that predicts the prior. With other seeds, the LightGBM cases measured 0.05 to
    0.34, and their class means moved by at most 6%.
    """
    actual, expected = np.array(actual), np.array(expected)
    relative_error = np.abs(actual - expected).mean() / np.abs(expected - expected.mean(axis=0)).mean()
    assert relative_error < 0.4, f"relative_error={relative_error:.3f}"
    np.testing.assert_allclose(actual.mean(axis=0), expected.mean(axis=0), rtol=0.1, err_msg="class means")
