"""The selection of rows that are new to a stored model, and the test of significance."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from imbal_spark.model_selection.challenger import RowSample, compare_scores


def simulate_scores(y, separation, seed):
    scores = separation * y + np.random.default_rng(seed).normal(size=len(y))
    return np.column_stack([-scores, scores])


@pytest.mark.parametrize(
    ("row_count", "new_separation", "is_worse"),
    [(3000, 1, True), (3000, 2, False), (3000, 3, False), (100, 1.6, False)],
)
def test_only_a_significant_loss_is_worse(row_count, new_separation, is_worse):
    y = (np.arange(row_count) % 20 == 0).astype(int)
    old, new = simulate_scores(y, 2, 0), simulate_scores(y, new_separation, 1)
    result = compare_scores(old, new, y, np.ones(row_count), [1])
    assert result.is_worse == is_worse
    assert result.new_average_precision == pytest.approx(average_precision_score(y, new[:, 1]))


def test_withheld_rows_were_not_trained_on_even_if_the_record_is_a_sample():
    hashes = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 20_000)
    y, is_old = (np.arange(len(hashes)) % 10 == 0).astype(int), np.arange(len(hashes)) < 10_000
    is_recorded = is_old & ((y == 1) | (hashes % 2**40 < 0.3 * 2**40))
    record = {"rates": np.array([0.3, 1]), "hashes": hashes[is_recorded]}
    withheld = RowSample(np.ones(2), hashes, y, np.ones(len(y))).select_new_rows(record, np.bincount(y))
    assert not np.isin(withheld.hashes, hashes[is_old]).any()
    assert withheld.count_rows() == pytest.approx([0.3 * 9000, 0.25 * 2000], rel=0.1)
