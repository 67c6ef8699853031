"""The batch functions of `NeighborSearch.find_mutual_nearest`.

A candidate pair is verified by an exact search from one endpoint, limited to the pair's distance. That query has the
features of the endpoint and the key of its partner, so the result shows which partner it must have found.
"""

import numpy as np

from imbal_spark.arrays import Array, view_as_float64
from imbal_spark.neighbors.distance import DistanceMetric
from imbal_spark.neighbors.neighbor_batch import TIE_TOLERANCE, NeighborBatch
from imbal_spark.neighbors.points import (
    DUPLICATE_COUNT,
    IDENTITY_WIDTH,
    INFINITY,
    PRIMARY_HASH,
    PROBE_RADIUS,
    SQUARED_RADIUS,
)
from imbal_spark.neighbors.search_result import build_selection


def build_candidate_queries(batch: NeighborBatch, is_query_class: Array, different_class: bool) -> Array:
    """Return a verification query at the strictly nearest neighbor of each query, once for each pair."""
    is_neighbor_queried = is_query_class[batch.neighbor_classes[:, 0] % len(is_query_class)]
    is_first_of_pair = ~is_neighbor_queried | (batch.query_keys < batch.neighbor_keys[:, 0])
    is_eligible = batch.is_other_class if different_class else batch.is_present
    pairs = batch.select_queries(is_eligible[:, 0] & batch.is_strictly_nearer(0) & is_first_of_pair)
    return _build_queries(pairs.neighbors[:, 0], pairs.query_keys, pairs.squared_distances[:, 0])


def build_reverse_queries(batch: NeighborBatch) -> Array:
    """Return a verification query at the other endpoint of each verified pair."""
    pairs, squared_distances = _select_verified_pairs(batch)
    return _build_queries(pairs[:, 1], pairs[:, 0, PRIMARY_HASH], squared_distances)


def select_endpoints(batch: NeighborBatch, metric: DistanceMetric) -> Array:
    """Return both endpoints of each verified pair, with SELECTION_COLUMNS. A row with no values is in no pair."""
    pairs, _ = _select_verified_pairs(batch)
    pairs = pairs[~metric.is_empty(pairs).any(axis=1), :, :IDENTITY_WIDTH]
    endpoints, partners = pairs.reshape(-1, IDENTITY_WIDTH), pairs[:, ::-1].reshape(-1, IDENTITY_WIDTH)
    rows = build_selection(endpoints, partners[:, PRIMARY_HASH], partners[:, None])
    rows[:, DUPLICATE_COUNT] = 1  # a duplicate would be a tie
    return rows


def _build_queries(endpoints: Array, partner_keys: Array, squared_distances: Array) -> Array:
    queries = endpoints.copy()
    queries[:, PRIMARY_HASH], queries[:, DUPLICATE_COUNT], queries[:, PROBE_RADIUS] = partner_keys, 1, INFINITY
    view_as_float64(queries)[:, SQUARED_RADIUS] = squared_distances * (1 + 3 * TIE_TOLERANCE)
    return queries


def _select_verified_pairs(batch: NeighborBatch) -> tuple[Array, Array]:
    """Return (endpoint, partner) and their squared distance, where a query found those two and nothing as near."""
    is_partner = batch.is_present[:, :2] & (batch.neighbor_keys[:, :2] == batch.query_keys[:, None])
    is_verified = is_partner.any(axis=1) & batch.is_strictly_nearer(1)
    pairs = batch.neighbors[is_verified, :2]
    return np.where(is_partner[is_verified, :1, None], pairs[:, ::-1], pairs), batch.squared_distances[is_verified, 1]
