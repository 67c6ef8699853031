"""The state column says which original rows each remaining row represents. The oracle is a brute-force search."""

from collections import Counter
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from helpers import compute_distances, expect_error, make_blobs

import imbal_spark as im
from imbal_spark.data.resampling_state import RowState, StateSummary

FEATURES = ["x0", "x1", "x2"]
LABELS = np.array(["a/b", "1:2+*", "it's ${x}"])
FRAME = make_blobs((200, 70, 30), gap=1.5).assign(label=lambda frame: LABELS[frame.label])


def collect_represented_rows(df, weight_col=None):
    """Return the represented row counts by (id, label)."""
    counts = Counter()
    for row in df.collect():
        for label, count in RowState.from_text(row.imbal_state).row_counts.items():
            counts[row.id, unquote(label)] += count * (row[weight_col] if weight_col else 1)
    return counts


def move_to_nearest(counts, frame, remaining_ids):
    """Return `counts` after the rows of `frame` outside `remaining_ids` have passed theirs to the nearest inside."""
    is_remaining = frame.id.isin(remaining_ids).to_numpy()
    distances = np.where(is_remaining, compute_distances(frame, FEATURES, scale=False), np.inf)
    nearest_ids = dict(zip(frame.id, np.where(is_remaining, frame.id, frame.id.to_numpy()[distances.argmin(axis=1)])))
    moved = Counter()
    for (row_id, label), count in counts.items():
        moved[nearest_ids[row_id], label] += count
    return moved


@pytest.mark.parametrize(
    ("sampler", "strategy"),
    [
        (im.TomekLinks(), "driver"),
        pytest.param(
            im.EditedNearestNeighbours(sampling_strategy="all"),
            "driver",
            marks=[pytest.mark.contract, pytest.mark.smoke],
        ),
        pytest.param(im.EditedNearestNeighbours(weight_col="w"), "streaming", marks=pytest.mark.slow),
        pytest.param(im.AllKNN(), "driver", marks=pytest.mark.slow),
        pytest.param(im.NeighbourhoodCleaningRule(), "shuffle", marks=pytest.mark.slow),
    ],
    ids=["tomek", "enn_all", "enn_weighted", "allknn", "ncr"],
)
def test_a_removed_row_is_counted_at_its_nearest_remaining_row(spark, force_execution_strategy, sampler, strategy):
    force_execution_strategy(strategy, chunk_bytes=8000)
    result = sampler.clone(scale=None).fit_resample(spark.createDataFrame(FRAME))
    actual = collect_represented_rows(result, sampler.weight_col)
    expected = move_to_nearest(Counter(zip(FRAME.id, FRAME.label)), FRAME, {row_id for row_id, _ in actual})
    assert len({row_id for row_id, _ in actual}) < len(FRAME)
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.contract
@pytest.mark.slow
def test_each_step_passes_on_what_the_removed_rows_represented(spark):
    df = im.RandomUnderSampler(sampling_strategy=0.4, weight_col="w").fit_resample(spark.createDataFrame(FRAME))
    expected = collect_represented_rows(df, "w")
    for sampler in (im.TomekLinks(scale=None), im.EditedNearestNeighbours(scale=None, sampling_strategy="all")):
        frame, df = FRAME[FRAME.id.isin({row_id for row_id, _ in expected})], sampler.fit_resample(df)
        actual = collect_represented_rows(df, "w")
        expected = move_to_nearest(expected, frame, {row_id for row_id, _ in actual})
        assert sampler.report_.removed
        assert actual == pytest.approx(expected, rel=1e-4)
    assert sum(actual.values()) == pytest.approx(len(FRAME))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["driver", "shuffle"])
def test_duplicate_rows_divide_what_they_represent(spark, force_execution_strategy, strategy):
    force_execution_strategy(strategy)
    frame = pd.concat([FRAME, FRAME[FRAME.id % 3 == 0]]).assign(id=lambda frame: range(len(frame)))
    sampler = im.EditedNearestNeighbours(n_neighbors=5)
    totals = Counter()
    for (_, label), count in collect_represented_rows(sampler.fit_resample(spark.createDataFrame(frame))).items():
        totals[label] += count
    assert totals == pytest.approx(sampler.report_.before, rel=1e-5)


def test_without_the_state_a_result_has_the_columns_of_its_input(spark):
    df = spark.createDataFrame(FRAME)
    assert im.TomekLinks(record_state=False).fit_resample(df).schema == df.schema


def test_a_stored_value_of_version_1_is_parsed():
    state = RowState.from_text("v1/6/2/1.5/yes/w/serial/no:2.0+yes:1.0E-1+no:1.0")
    assert (state.label, state.row_counts) == ("yes", pytest.approx({"yes": 4.4, "no": 12}))
    summary = StateSummary.from_signatures(["v1/w+a%2Fb/serial+shop/false", "v1/w/serial/true", ""])
    assert summary == StateSummary(True, False, False, ("w", "a/b"), ("serial",))


def test_a_column_with_other_values_is_refused(spark):
    with expect_error('"imbal_state"', "'Ohio'", "rename"):
        im.RandomOverSampler().fit_resample(spark.range(10).selectExpr("id % 2 as label", "'Ohio' as imbal_state"))
