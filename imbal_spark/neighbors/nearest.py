"""The neighbor search as a public function."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from imbal_spark.arrays import Array
from imbal_spark.data.column_roles import COLUMN_PARAM_DOCS, ColumnParams
from imbal_spark.data.column_types import get_column_type, to_spark_frame
from imbal_spark.data.table import profile_table
from imbal_spark.errors import check_integer
from imbal_spark.neighbors.neighbor_batch import NeighborBatch
from imbal_spark.neighbors.points import PRIMARY_HASH, SECONDARY_HASH
from imbal_spark.neighbors.search import MAX_NEIGHBORS, SEARCH_PARAM_DOCS, NeighborSearch, PointSources, SearchParams
from imbal_spark.runtime.frame_cache import FrameCache
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.progress import track_phase
from imbal_spark.signatures import document_params


@document_params(
    COLUMN_PARAM_DOCS,
    SEARCH_PARAM_DOCS,
    df="A Spark DataFrame.",
    id_col="The column that identifies rows in the result. Its values may repeat.",
    k="The number of neighbors of each row.",
    group_cols="Neighbors are searched within each group of these columns.",
)
def nearest_neighbors(
    df: DataFrame,
    *,
    id_col: str = "id",
    feature_cols: Sequence[str] | None = None,
    k: int = 5,
    categorical_cols: Sequence[str] | None = None,
    group_cols: Sequence[str] | None = None,
    scale: str | None = "standard",
    recall: float = 0.99,
    random_state: int = 0,
    metric: str = "euclidean",
    exclude_cols: Sequence[str] | None = None,
    column_roles: Mapping[str, str] | None = None,
) -> DataFrame:
    """Return the `k` nearest other rows of every row, as `id`, `neighbor_id`, `rank` (from 1) and `distance`.

    The result's `report_` has the execution strategy (`route`) and the measured `recall`. With `metric="cosine"`,
    the distance between two vectors is 1 minus their cosine.

    >>> df = spark.createDataFrame([(1, 0.0), (2, 1.0), (3, 5.0)], "id int, x double")
    >>> sorted(map(tuple, nearest_neighbors(df, k=1, scale=None).collect()))
    [(1, 2, 1, 1.0), (2, 1, 1, 1.0), (3, 2, 1, 4.0)]
    """
    check_integer("k", k, 1, MAX_NEIGHBORS)
    search_params, df, store = (
        SearchParams(scale, recall, random_state, metric),
        to_spark_frame(df),
        IntermediateStore(),
    )
    id_type = get_column_type(df.schema, id_col, "column in id_col:")
    params = ColumnParams(
        id_col=id_col,
        feature_cols=feature_cols,
        categorical_cols=categorical_cols,
        group_cols=group_cols,
        exclude_cols=exclude_cols,
        column_roles=column_roles,
    )
    with track_phase(df.sparkSession, "nearest_neighbors"), ExitStack() as on_failure:
        on_failure.callback((cache := FrameCache()).release)
        table = profile_table(df, params, store=store, cache=cache)
        # An integer id replaces the secondary hash during the search. Any other id is joined back by key.
        id_sql = table.view.sql_names[id_col]
        has_nulls = table.profile.summarize_column(id_col).non_null_count < table.counts.total
        is_inline = isinstance(id_type, T.IntegralType) and not has_nulls
        tag_sql = f"bigint({id_sql})" if is_inline else None
        search = NeighborSearch.from_table(table, search_params, store, PointSources(cache, cache), tag_sql=tag_sql)
        result = search.find_neighbors(table.counts.nonempty_strata, table.counts.nonempty_strata, k)
        on_failure.pop_all()
    id_field = SECONDARY_HASH if is_inline else PRIMARY_HASH

    def list_edges(batch: NeighborBatch) -> Array:
        batch = batch.select_queries(np.repeat(np.arange(len(batch.rows)), batch.duplicate_counts))
        queries, ranks = np.nonzero(batch.is_present)
        squares = batch.squared_distances[queries, ranks]
        distances = (squares if metric == "cosine" else np.sqrt(squares)).view(np.int64)
        endpoints = batch.queries[queries, id_field], batch.neighbors[queries, ranks, id_field]
        return np.column_stack([*endpoints, ranks + 1, distances])

    edges = result.map_batches(list_edges, 4).to_frame("query long, neighbor long, rank long, distance double")
    ids = [f"cast({endpoint} as {id_type.simpleString()})" for endpoint in ("query", "neighbor")]
    if not is_inline:
        keys = search.rows.selectExpr("imbal_key", id_sql).dropDuplicates(["imbal_key"])
        ids = ["query_id", "neighbor_id"]
        for endpoint in ("query", "neighbor"):
            edges = edges.hint("merge").join(keys.toDF(endpoint, f"{endpoint}_id"), endpoint, "inner")
    edges = edges.selectExpr(f"{ids[0]} as id", f"{ids[1]} as neighbor_id", "int(rank) as rank", "distance")
    edges.report_ = replace(search.reports[0], k=k)  # type: ignore[attr-defined]
    cache.release_with(edges)
    return edges
