"""With unscaled distances, an exact search and no ties, the samplers select the same rows as imbalanced-learn."""

from collections import Counter

import numpy as np
import pytest
from helpers import collect_ids, make_blobs, split_features_and_label
from imblearn import over_sampling, under_sampling
from sklearn.neighbors import NearestNeighbors

import imbal_spark

EXACT_SEARCH = {"scale": None, "recall": 1.0}


@pytest.fixture(scope="module", params=[(500, 60), (400, 150, 50)], ids=["binary", "multiclass"])
def frame(request):
    return make_blobs(request.param, gap=1.5)


@pytest.fixture(scope="module")
def df(spark, frame):
    return spark.createDataFrame(frame)


@pytest.fixture(scope="module")
def smote_input_and_output(spark):
    df = spark.createDataFrame(make_blobs((300, 60)))
    return df, imbal_spark.SMOTE(**EXACT_SEARCH).fit_resample(df).toPandas()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("TomekLinks", {}),
        ("TomekLinks", {"sampling_strategy": "all"}),
        ("EditedNearestNeighbours", {}),
        ("EditedNearestNeighbours", {"kind_sel": "mode", "n_neighbors": 4, "sampling_strategy": "all"}),
        ("RepeatedEditedNearestNeighbours", {}),
        ("RepeatedEditedNearestNeighbours", {"sampling_strategy": "majority", "max_iter": 3}),
        ("AllKNN", {}),
        ("AllKNN", {"allow_minority": True, "kind_sel": "mode"}),
        ("NeighbourhoodCleaningRule", {}),
        ("NeighbourhoodCleaningRule", {"threshold_cleaning": 4, "n_neighbors": 4}),
        ("NearMiss", {}),
        ("NearMiss", {"version": 3}),
    ],
    ids=str,
)
def test_keeps_the_same_rows(frame, df, name, params):
    reference = getattr(under_sampling, name)(**params)
    reference.fit_resample(*split_features_and_label(frame))
    # `record_state` selects the join that removes the rows. Each of the two tables tests one.
    sampler = getattr(imbal_spark, name)(**params, **EXACT_SEARCH, record_state=frame.label.nunique() > 2)
    assert collect_ids(sampler.fit_resample(df)) == sorted(reference.sample_indices_)


def collect_synthetic_rows(sampler, df):
    result = sampler.set_params(id_col="id", provenance=True, **EXACT_SEARCH).fit_resample(df)
    return result.where("is_synthetic").toPandas()


@pytest.mark.parametrize("kind", ["borderline-1", "borderline-2"])
def test_borderline_smote_uses_the_borderline_rows_evenly(frame, df, kind):
    x, y = split_features_and_label(frame)
    reference = over_sampling.BorderlineSMOTE(kind=kind, random_state=0)
    _, reference_labels = reference.fit_resample(x, y)
    synthetic = collect_synthetic_rows(imbal_spark.BorderlineSMOTE(kind=kind), df)
    assert Counter(y) + Counter(synthetic.label) == Counter(reference_labels)
    for label, rows in synthetic.groupby("label"):
        is_borderline = reference._in_danger_noise(reference.nn_m_, x[y == label], label, y, kind="danger")
        assert set(rows.base_id) == set(np.flatnonzero(y == label)[is_borderline])
        assert np.ptp(rows.base_id.value_counts().to_numpy()) <= 1
    base, neighbor = synthetic.base_id.astype(int), synthetic.neighbor_id.astype(int)
    step = (split_features_and_label(synthetic)[0] - x[base])[:, 0] / (x[neighbor] - x[base])[:, 0]
    is_other_class = y[neighbor] != y[base]
    assert is_other_class.any() == (kind == "borderline-2")
    assert (step[is_other_class] <= 0.5).all()


def test_adasyn_allocates_the_same_quotas_and_an_exact_total(frame, df):
    x, y = split_features_and_label(frame)
    synthetic = collect_synthetic_rows(imbal_spark.ADASYN(), df)
    sizes = np.bincount(y)
    other_class_counts = (y[NearestNeighbors(n_neighbors=5).fit(x).kneighbors()[1]] != y[:, None]).sum(axis=1)
    actual_counts, expected_counts = np.bincount(synthetic.base_id.astype(int), minlength=len(y)), np.zeros(len(y))
    for label in range(1, len(sizes)):
        weights = other_class_counts[y == label]
        expected_counts[y == label] = weights / weights.sum() * (sizes[0] - sizes[label])
    assert (np.abs(actual_counts - expected_counts) < 1).all()
    assert np.rint(expected_counts).sum() == len(over_sampling.ADASYN(random_state=0).fit_resample(x, y)[1]) - len(y)
    assert len(synthetic) + len(y) == sizes[0] * len(sizes)


@pytest.mark.parametrize(
    ("name", "cleaner_name"), [("SMOTETomek", "TomekLinks"), ("SMOTEENN", "EditedNearestNeighbours")]
)
def test_combined_samplers_remove_the_same_rows_from_the_smote_result(smote_input_and_output, name, cleaner_name):
    df, oversampled = smote_input_and_output
    reference = getattr(under_sampling, cleaner_name)(sampling_strategy="all")
    reference.fit_resample(*split_features_and_label(oversampled))
    expected_rows, sampler = oversampled.iloc[reference.sample_indices_], getattr(imbal_spark, name)(**EXACT_SEARCH)
    assert collect_ids(sampler.fit_resample(df)) == sorted(expected_rows.id)
    assert (
        sampler.report_.real_minority_removed == 60 - ((expected_rows.label == 1) & ~expected_rows.is_synthetic).sum()
    )
