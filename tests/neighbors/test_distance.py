"""Faults in single cells do not change the neighbors, and derived features and angles do."""

import numpy as np
import pandas as pd
import pytest
from helpers import collect_ids, find_tomek_links, make_blobs
from sklearn.metrics.pairwise import cosine_distances

from imbal_spark import SMOTE, EditedNearestNeighbours, TomekLinks, nearest_neighbors

pytestmark = pytest.mark.contract


def test_an_outlier_and_a_constant_with_rounding_errors_do_not_change_the_removed_rows(spark):
    frame = make_blobs((1800, 200))
    expected = set(collect_ids(EditedNearestNeighbours().fit_resample(spark.createDataFrame(frame[1:]))))
    frame = frame.assign(x1=frame.x1 * 1e-15, constant=1 + 8e-16 * np.random.default_rng(0).random(2000))
    frame.loc[0, "x0"] = 999_999_999
    kept = collect_ids(EditedNearestNeighbours().fit_resample(spark.createDataFrame(frame)))
    assert set(kept) - {0} == expected


def test_epoch_nanoseconds_give_the_links_of_their_offsets(spark):
    frame = make_blobs((900, 100), width=2)
    frame["x0"] = (frame.x0 * 100).astype(np.int64)
    expected = frame.id[~(find_tomek_links(frame, ["x0", "x1"]) & (frame.label == 0))].tolist()
    frame["x0"] += 1_700_000_000_000_000_000
    df = spark.createDataFrame(frame)
    assert collect_ids(TomekLinks(column_roles={"x0": "numeric"}).fit_resample(df)) == expected


@pytest.fixture(scope="module")
def embeddings(spark):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(200, 8)) * rng.lognormal(size=(200, 1))
    frame = pd.DataFrame({"id": range(200), "embedding": vectors.tolist(), "label": (np.arange(200) < 40) * 1})
    return vectors, spark.createDataFrame(frame)


@pytest.mark.smoke
def test_cosine_neighbors_equal_scikit_learns(embeddings):
    vectors, df = embeddings
    edges = nearest_neighbors(df.drop("label"), k=3, metric="cosine").toPandas().sort_values(["id", "rank"])
    distances = cosine_distances(vectors) + 9 * np.eye(200)
    np.testing.assert_array_equal(edges.neighbor_id, np.argsort(distances)[:, :3].ravel())
    np.testing.assert_allclose(edges.distance, np.sort(distances)[:, :3].ravel())


def test_synthetic_vectors_keep_their_norm(embeddings):
    df = embeddings[1].selectExpr(
        "label", "transform(embedding, a -> a / sqrt(aggregate(embedding, 0D, (s, b) -> s + b * b))) as unit"
    )
    rows = SMOTE(metric="cosine").fit_resample(df).where("is_synthetic").collect()
    np.testing.assert_allclose(np.linalg.norm([row.unit for row in rows], axis=1), np.ones(120))
    assert len({tuple(row.unit) for row in rows}) == 120


def test_the_nearest_row_has_the_same_hour_and_the_same_words(spark):
    memo = "concat(array('rent due', 'gift card', 'taxi ride')[id % 3], ' ', id) as memo"
    df = spark.range(120).selectExpr("id", "timestamp_seconds(604800 * id + 3600 * (id % 5)) as ts", memo)
    edges = nearest_neighbors(df, k=8).toPandas()
    assert ((edges.id - edges.neighbor_id) % 15 == 0).tolist() == (edges["rank"] < 8).tolist()
