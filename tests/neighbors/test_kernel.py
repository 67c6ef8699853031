"""The search kernel, the merge and the partitioner agree with a brute-force search. No test starts Spark."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imbal_spark.arrays import view_as_float64
from imbal_spark.neighbors import centroids
from imbal_spark.neighbors.centroids import fit_centroid_tree
from imbal_spark.neighbors.distance import DistanceMetric
from imbal_spark.neighbors.execution import search_on_driver
from imbal_spark.neighbors.index import BucketIndex
from imbal_spark.neighbors.neighbor_batch import PARTITION_ID, NeighborBatch
from imbal_spark.neighbors.partitioner import SearchPartitioner
from imbal_spark.neighbors.points import (
    DUPLICATE_COUNT,
    HEADER_WIDTH,
    IDENTITY_WIDTH,
    INFINITY,
    PRIMARY_HASH,
    SQUARED_RADIUS,
    STRATUM,
)
from imbal_spark.neighbors.tuning import PointSetSummary

NUMERIC_COUNT = 3
STRATA_PER_GROUP = 4
DATA_OPTIONS = {
    "numbers": {},
    "nulls": {"null_fraction": 0.2},
    "categories": {"level_count": 50},
    "duplicates": {"has_duplicates": True},
    "search_groups": {"group_count": 3},
    "combined": {"null_fraction": 0.2, "level_count": 3, "has_duplicates": True, "group_count": 3},
}
parametrize_data = pytest.mark.parametrize("options", DATA_OPTIONS.values(), ids=DATA_OPTIONS)


def make_points(seed, row_count, null_fraction=0.0, level_count=0, has_duplicates=False, group_count=1):
    """Return points with distinct keys, in key order. With `has_duplicates`, the numbers are on a small grid."""
    rng = np.random.default_rng(seed)
    shape = (row_count, NUMERIC_COUNT)
    values = (rng.integers(3, size=shape) if has_duplicates else rng.normal(size=shape)) * [1.0, 2.0, 5.0] + 1000
    values[1:][rng.random(shape)[1:] < null_fraction] = np.nan
    header = np.zeros((row_count, HEADER_WIDTH), np.int64)
    header[:, PRIMARY_HASH] = np.sort(rng.integers(-(2**63), 2**63, row_count))
    header[:, STRATUM] = rng.integers(group_count * STRATA_PER_GROUP, size=row_count)
    header[:, DUPLICATE_COUNT] = rng.integers(1, 4, row_count) if has_duplicates else 1
    header[:, SQUARED_RADIUS:] = INFINITY
    codes = rng.integers(max(1, level_count), size=(row_count, 2 if level_count else 0))
    return np.hstack([header, values.view(np.int64), codes])


def get_values(points):
    return view_as_float64(points)[:, HEADER_WIDTH : HEADER_WIDTH + NUMERIC_COUNT]


def make_index(points, k, bucket_count, standardize=True):
    """Return an exact index in which every search group but the second is bucketed. 16 buckets have two levels."""
    values = get_values(points)
    moments = SimpleNamespace(
        mean=np.nanmean(values, axis=0),
        standard_deviation=np.nanstd(values, axis=0),
        null_counts=np.isnan(values).sum(axis=0),
    )
    metric = DistanceMetric(moments, points, standardize)
    with patch.object(centroids, "MAX_SINGLE_LEVEL_BUCKETS", 15):
        tree = fit_centroid_tree(metric.embed_points(points), bucket_count, seed=0)
    return BucketIndex(metric, k, STRATA_PER_GROUP, tree, np.array([True, False, True]) & (bucket_count > 1))


def search_by_brute_force(points, k, standardize=True):
    """Return the squared distances and the keys, of shape [point, k], of each point's neighbors among `points`."""
    references = np.repeat(points, points[:, DUPLICATE_COUNT], axis=0)
    deviations = np.nanstd(get_values(points), axis=0)
    null_distances = np.where(deviations > 0, deviations, 1)
    left, right = get_values(points)[:, None], get_values(references)[None]
    differences = np.where(np.isnan(left) != np.isnan(right), null_distances, np.nan_to_num(left - right))
    distances = ((differences / (null_distances if standardize else 1)) ** 2).sum(axis=2)
    codes = slice(HEADER_WIDTH + NUMERIC_COUNT, None)
    category_distance = 1 if standardize else np.median(deviations) or 1
    distances += (points[:, None, codes] != references[None, :, codes]).sum(axis=2) * category_distance**2
    distances[points[:, None, STRATUM] // STRATA_PER_GROUP != references[:, STRATUM] // STRATA_PER_GROUP] = np.inf
    distances = np.pad(distances, [(0, 0), (0, k)], constant_values=np.inf)
    order = np.argsort(distances.round(11), axis=1, kind="stable")[:, :k]  # stable, so the lower key wins a tie
    return np.take_along_axis(distances, order, axis=1), np.pad(references[:, PRIMARY_HASH], (0, k))[order]


def assert_matches_brute_force(result, points, standardize=True):
    expected_distances, expected_keys = search_by_brute_force(points, result.k, standardize)
    np.testing.assert_array_equal(result.query_keys, points[:, PRIMARY_HASH])
    np.testing.assert_allclose(result.squared_distances, expected_distances, rtol=1e-9)
    np.testing.assert_array_equal(result.neighbor_keys[result.is_present], expected_keys[result.is_present])


def search_partition(index, queries, references, partition_id):
    result = search_on_driver(index, queries.copy(), references.copy(), IDENTITY_WIDTH)
    result.rows[:, PARTITION_ID] = partition_id
    return result.rows


@parametrize_data
@pytest.mark.parametrize("bucket_count", [1, 12, 60])
@pytest.mark.parametrize("standardize", [True, False])
def test_driver_search_matches_brute_force(options, bucket_count, standardize):
    points = make_points(0, 300, **options)
    index = make_index(points, 5, bucket_count, standardize)
    result = search_on_driver(index, points.copy(), points.copy(), IDENTITY_WIDTH)
    assert_matches_brute_force(result, points, standardize)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    row_count=st.integers(1, 80),
    k=st.integers(1, 12),
    bucket_count=st.integers(1, 30),
    partition_count=st.integers(1, 4),
    options=st.sampled_from(list(DATA_OPTIONS.values())),
)
def test_merged_partial_results_match_brute_force(seed, row_count, k, bucket_count, partition_count, options):
    points = make_points(seed, row_count, **options)
    index = make_index(points, k, bucket_count)
    rows = [search_partition(index, points, points[i::partition_count], i) for i in range(partition_count)]
    result = NeighborBatch(np.random.default_rng(seed).permutation(np.concatenate(rows)), k).merge_partial_results()
    assert_matches_brute_force(result, points)
    np.testing.assert_array_equal(result.duplicate_counts, points[:, DUPLICATE_COUNT])


def test_merge_sums_the_counts_of_duplicate_queries_without_repeating_their_neighbors():
    points = make_points(1, 50)
    index = make_index(points, 4, 1)
    rows = [search_partition(index, np.tile(points, (3, 1)), points[i::2], i) for i in range(2)]
    result = NeighborBatch(np.concatenate(rows), 4).merge_partial_results()
    assert_matches_brute_force(result, points)
    assert (result.duplicate_counts == 3).all()


def test_merge_accepts_an_empty_batch():
    batch = NeighborBatch.create_empty(make_points(0, 0), 3, IDENTITY_WIDTH)
    assert batch.merge_partial_results().rows.shape == batch.rows.shape


def test_approximate_search_returns_k_neighbors_that_are_no_nearer_than_the_true_ones():
    points = make_points(2, 300)
    index = make_index(points, 5, 40)
    segments, sizes = np.unique(index.get_segments(index.assign_buckets(points)), return_counts=True)
    index = replace(index, probe_radius_factor=0.01, segments_with_k_rows=segments[sizes >= 5])
    result = search_on_driver(index, points.copy(), points.copy(), IDENTITY_WIDTH)
    excess = result.squared_distances - search_by_brute_force(points, 5)[0]
    assert result.is_present.all()
    assert excess.min() > -1e-9
    assert excess.max() > 1e-3


@pytest.mark.parametrize("bucket_count", [12, 60])
def test_a_bucket_is_probed_from_the_probe_radius_that_the_tuning_computes(bucket_count):
    points = make_points(4, 300)
    index = make_index(points, 5, bucket_count)
    embedding, all_buckets = index.metric.embed_points(points), np.arange(index.bucket_count)
    buckets = np.random.default_rng(0).choice(all_buckets, len(points))
    radii = index.tree.compute_probe_radii(embedding, buckets)
    assert (len(index.tree.children) > 1) == (bucket_count == 60)
    for factor, expected_indices in ((1.001, np.arange(len(points))), (0.9, np.flatnonzero(radii == 0))):
        probes = index.tree.find_probes(embedding, np.full(len(points), np.inf), factor * radii, all_buckets)
        indices, probed_buckets, _ = map(np.concatenate, zip(*probes))
        np.testing.assert_array_equal(np.sort(indices[probed_buckets == buckets[indices]]), expected_indices)


@parametrize_data
@pytest.mark.parametrize(
    ("bucket_count", "max_rows", "task_count"), [(1, 60, 8), (12, 15, 2), (12, 1000, 40), (60, 15, 8)]
)
def test_partitioner_sends_each_query_to_each_true_neighbor_once(options, bucket_count, max_rows, task_count):
    points = make_points(3, 300, **options)
    index = make_index(points, 5, bucket_count)
    distances, keys = search_by_brute_force(points, 5)
    view_as_float64(index.assign_buckets(points))[:, SQUARED_RADIUS] = distances[:, -1]
    sizes = np.bincount(index.get_search_groups(points), points[:, DUPLICATE_COUNT], 3).astype(int)
    summary = PointSetSummary(sizes, points[::3])
    partitioner = SearchPartitioner(index, summary, summary, max_rows, task_count)

    query_counts, reference_counts = np.zeros((2, len(points), partitioner.partition_count), int)  # [point, partition]
    np.add.at(query_counts, partitioner.assign_queries(points), 1)
    np.add.at(reference_counts, partitioner.assign_references(points), 1)
    common_partition_counts = query_counts @ reference_counts.T
    neighbor_indices = np.searchsorted(points[:, PRIMARY_HASH], keys)
    assert partitioner.partition_count > 1
    assert (np.take_along_axis(common_partition_counts, neighbor_indices, axis=1) == 1).all()
