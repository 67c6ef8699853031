"""Measures the rows with the highest scores: those that a team with a fixed capacity would review."""

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from imbal_spark.arrays import Array


def sum_top_rows(rows: DataFrame, top_k: int, group_hashes: Array) -> Array:
    """Return the (positive, total) weight of the `top_k` rows of each group, in the order of `group_hashes`.

    `rows` has `group_hash`, `score`, `is_positive` and `weight`. Rows that tie for the last ranks share them equally.
    """
    rank = F.rank().over(Window.partitionBy("group_hash").orderBy(F.desc("score")))
    ties = rows.withColumn("rank", rank).where(F.col("rank") <= top_k).groupBy("group_hash", "rank")
    fraction = F.least(F.lit(1.0), (top_k + 1 - F.col("rank")) / F.count(F.lit(1)))
    weights = {"positive": F.expr("sum(if(is_positive, weight, 0))"), "total": F.sum("weight")}
    sums = ties.agg(*((fraction * weight).alias(name) for name, weight in weights.items()))
    by_hash = {row[0]: row[1:] for row in sums.groupBy("group_hash").sum(*weights).collect()}
    return np.array([by_hash[group_hash] for group_hash in group_hashes.tolist()])
