"""The selection of the bucket count and the probe radius. Both depend on the data and the seed only."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from imbal_spark.arrays import Array, hash_to_uniform, view_as_float64
from imbal_spark.neighbors.centroids import CentroidTree, fit_centroid_tree
from imbal_spark.neighbors.distance import DistanceMetric
from imbal_spark.neighbors.index import BucketIndex
from imbal_spark.neighbors.kernel import ReferenceSearcher
from imbal_spark.neighbors.neighbor_batch import NeighborBatch
from imbal_spark.neighbors.points import (
    BUCKET,
    DUPLICATE_COUNT,
    IDENTITY_WIDTH,
    PRIMARY_HASH,
    SQUARED_RADIUS,
    limit_duplicates,
)

ROW_READ_COST = 4000  # the cost of reading one row from Spark, measured in distance comparisons
_MAX_MIN_BUCKET_SIZE = 8  # in sampled rows, of which a bucket has 16 or more on average
_TUNING_QUERY_COUNT = 2000  # the queries that set the probe radius; an equal number validates the recall


@dataclass(frozen=True)
class PointSetSummary:
    """The queries or the reference points of a search: the row count of each search group, and a sample of points."""

    sizes: Array
    sample: Array

    @property
    def row_count(self) -> int:
        return int(self.sizes.sum())


def build_index(
    metric: DistanceMetric,
    k: int,
    strata_per_group: int,
    query_set: PointSetSummary,
    reference_set: PointSetSummary,
    seed: int,
) -> BucketIndex:
    """Return an exact index. It is flat, with one bucket, if comparing all pairs costs less than reading the rows."""
    sizes, sample = reference_set.sizes, reference_set.sample
    single_bucket = CentroidTree.from_centroids(np.zeros((1, metric.dimension_count)))
    flat = BucketIndex(metric, k, strata_per_group, single_bucket, np.zeros(len(sizes), bool))
    pair_counts = query_set.sizes.astype(float) * sizes
    if pair_counts.sum() <= ROW_READ_COST / 2 * (query_set.row_count + reference_set.row_count):
        return flat
    sample, largest = sample[np.sort(limit_duplicates(sample, np.zeros(len(sample), int), 1))], pair_counts.argmax()
    count = min(2 * np.sqrt(query_set.sizes[largest]), sizes[largest] / 256, len(sample) / 16)
    if count < 2:
        return flat
    sample = _sample_points(sample, min(int(count) * 24, (1 << 23) // metric.dimension_count), seed)
    # A query in a bucket that is not known to have k rows gets no probe radius.
    tree = fit_centroid_tree(metric.embed_points(sample), int(count), seed, min(k, _MAX_MIN_BUCKET_SIZE))
    return replace(flat, tree=tree, is_bucketed=sizes >= 32 * len(tree.centroids))


def tune_index(
    index: BucketIndex,
    query_set: PointSetSummary,
    reference_set: PointSetSummary,
    recall: float,
    seed: int,
    search_exactly: Callable[[Array], NeighborBatch],
    is_shuffled: bool,
) -> tuple[BucketIndex, float | None]:
    """Return an approximate index and its measured recall, or `index` and None if the search should remain exact.

    The approximate index is used if it achieves the target `recall` on validation queries and saves enough work.
    `search_exactly` returns the true neighbors of its queries, sorted by key. It scans all reference points, so it is
    called only if the samples predict that an exact search costs more than a scan. If `is_shuffled`, that prediction
    uses the radii within the reference sample, because those determine the partitions that a query is sent to.
    """
    if index.bucket_count == 1 or recall == 1 or not len(query_set.sample):
        return index, None
    sample = index.assign_buckets(reference_set.sample.copy())
    queries = index.assign_buckets(_sample_points(query_set.sample, 2 * _TUNING_QUERY_COUNT, seed))
    scan_cost = ROW_READ_COST * (query_set.row_count + reference_set.row_count) / query_set.row_count  # per query
    pilot, sizes = queries[:400], reference_set.sizes
    radii = _compute_radii(index, pilot, sample) if is_shuffled else _estimate_radii(index, pilot, sample, sizes)
    if _estimate_cost(index, pilot, radii, sample, sizes) <= scan_cost:
        return index, None

    queries = queries[np.argsort(queries[:, PRIMARY_HASH])]
    exact_result = search_exactly(queries.copy())
    segments, segment_sizes = np.unique(index.get_segments(sample), return_counts=True)
    segments_with_k_rows = segments[segment_sizes >= index.k]
    has_probe_radius = np.isin(index.get_segments(queries), segments_with_k_rows)
    has_probe_radius &= index.is_bucketed[index.get_search_groups(queries)]
    factors = _compute_required_factors(index, queries, exact_result) * has_probe_radius[:, None]
    is_counted = exact_result.is_present & (exact_result.neighbor_keys != queries[:, PRIMARY_HASH, None])
    tuning_factors, validation_factors = factors[::2][is_counted[::2]], factors[1::2][is_counted[1::2]]
    if min(len(tuning_factors), len(validation_factors)) * (1 - recall) < 10:  # too few expected misses to measure
        return index, None
    # The miss rate is tuned to 1 / 2.5 of the permitted one, as a margin for sampling error.
    factor = float(np.quantile(tuning_factors, 1 - (1 - recall) / 2.5)) + 1e-6
    measured_recall, radii = float(np.mean(validation_factors <= factor)), exact_result.squared_distances[:, -1]
    approximate = replace(index, probe_radius_factor=factor, segments_with_k_rows=segments_with_k_rows)
    exact_cost = _estimate_cost(index, queries, radii, sample, sizes)
    approximate_cost = _estimate_cost(approximate, approximate.set_probe_radius(queries), radii, sample, sizes)
    if measured_recall < recall or exact_cost <= max(scan_cost / 2, 1.2 * approximate_cost):
        return index, None
    return approximate, measured_recall


def _estimate_bucket_fractions(index: BucketIndex, sample: Array) -> Array:
    """Return, for each bucket, the fraction of the rows in `sample` that it retains after `limit_duplicates`."""
    rows = limit_duplicates(sample, index.get_search_groups(sample), index.k)
    return np.bincount(sample[rows, BUCKET], minlength=index.bucket_count) / max(1, sample[:, DUPLICATE_COUNT].sum())


def _sample_points(points: Array, count: int, seed: int) -> Array:
    """Return at most `count` of `points`, selected by key so that their input order has no effect."""
    return points[np.argsort(hash_to_uniform(points[:, PRIMARY_HASH], seed + 1))[:count]]


def _compute_radii(index: BucketIndex, queries: Array, points: Array) -> Array:
    """Return the squared distance from each query to its k-th neighbor among `points`."""
    return ReferenceSearcher(points, index).find_neighbors(queries, IDENTITY_WIDTH).squared_distances[:, -1]


def _estimate_radii(index: BucketIndex, queries: Array, sample: Array, sizes: Array) -> Array:
    """Estimate the squared distance from each query to its k-th neighbor among all `sizes.sum()` reference points.

    The distance is assumed to follow a power law in the row count, fitted to `sample` and to an eighth of it.
    """
    radii, subsample_radii = _compute_radii(index, queries, sample), _compute_radii(index, queries, sample[::8].copy())
    is_valid = np.isfinite(subsample_radii) & (radii > 0)
    ratio = np.median(radii[is_valid] / subsample_radii[is_valid]) if is_valid.any() else 1
    return radii * ratio ** (np.log(int(sizes.sum()) / max(1, sample[:, DUPLICATE_COUNT].sum())) / np.log(8))


def _estimate_cost(index: BucketIndex, queries: Array, squared_radii: Array, sample: Array, sizes: Array) -> float:
    """Return the mean number of reference points that each of `queries` is compared with, given `squared_radii`.

    `sample` and `sizes` are those of the reference set. The buckets of `queries` and `sample` must be assigned.
    """
    bucket_fractions, groups = _estimate_bucket_fractions(index, sample), index.get_search_groups(queries)
    queries = queries.copy()
    view_as_float64(queries)[:, SQUARED_RADIUS] = squared_radii
    fractions, all_buckets = bucket_fractions[queries[:, BUCKET]], np.arange(index.bucket_count)
    for batch in index.split_query_batches(queries, index.bucket_count):
        indices, buckets, _ = index.find_probes(queries[batch], index.metric.embed_points(queries[batch]), all_buckets)
        fractions[batch] += np.bincount(indices, bucket_fractions[buckets], len(batch))
    return float(np.mean(np.where(index.is_bucketed[groups], fractions, 1) * sizes[groups]))


def _compute_required_factors(index: BucketIndex, queries: Array, exact_result: NeighborBatch) -> Array:
    """Return the lowest `probe_radius_factor` at which each true neighbor's bucket is probed, of shape [query, k]."""
    embedding, query_buckets = index.metric.embed_points(queries), queries[:, BUCKET]
    distances, factors = index.get_centroid_distances(embedding, query_buckets), np.zeros((len(queries), index.k))
    for rank, buckets in enumerate(exact_result.neighbors[:, :, BUCKET].T):
        np.divide(
            index.tree.compute_probe_radii(embedding, buckets), distances, out=factors[:, rank], where=distances > 0
        )
    return factors
