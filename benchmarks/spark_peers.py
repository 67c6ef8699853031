"""The alternatives that run on Spark: Spark ML, xgboost.spark and `nearestByJoin`."""

from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression, RandomForestClassifier
from pyspark.ml.feature import BucketedRandomProjectionLSH, SQLTransformer, StandardScaler, VectorAssembler
from pyspark.sql import functions as F


def list_feature_columns(df):
    return [name for name in df.columns if name.startswith("f")]


def build_pipeline(name, df, minority_fraction, xgboost_rounds=100):
    """Return the learner `name` after a VectorAssembler. Spark ML's learners get balanced class weights."""
    from xgboost.spark import SparkXGBClassifier

    weight_sql = f"if(label = 1, {0.5 / minority_fraction}D, {0.5 / (1 - minority_fraction)}D)"
    weighter = SQLTransformer(statement=f"select *, {weight_sql} as w from __THIS__")
    stages = {
        "xgboost.spark": [SparkXGBClassifier(num_workers=2, n_estimators=xgboost_rounds)],
        "Spark ML forest": [weighter, RandomForestClassifier(numTrees=50, maxDepth=10, weightCol="w")],
        "Spark ML logistic": [weighter, LogisticRegression(weightCol="w")],
    }
    assembler = VectorAssembler(inputCols=list_feature_columns(df), outputCol="x")
    return Pipeline(stages=[assembler, *map(_set_features_column, stages[name])])


def _set_features_column(stage):
    if stage.hasParam("featuresCol"):
        stage.set(stage.featuresCol, "x")
    return stage


def search_by_lsh_join(df, k=5):
    """Self-join `df` on random projections, and keep the `k` nearest pairs of each row."""
    stages = [
        VectorAssembler(inputCols=list_feature_columns(df), outputCol="raw"),
        StandardScaler(inputCol="raw", outputCol="x"),
    ]
    rows = Pipeline(stages=stages).fit(df).transform(df).select("id", "x").repartition(2)
    lsh = BucketedRandomProjectionLSH(inputCol="x", outputCol="h", bucketLength=0.1, numHashTables=3, seed=0).fit(rows)
    pairs = lsh.approxSimilarityJoin(rows, rows, float("inf"), "d")
    pairs = pairs.selectExpr("datasetA.id as id", "datasetB.id as neighbor_id", "d").where("id != neighbor_id")
    return pairs.selectExpr("*", "row_number() over (partition by id order by d) as rank").where(f"rank <= {k}")


def search_by_nearest_by_join(df, k=5):
    deviations = df.select(*map(F.stddev, list_feature_columns(df))).first()
    x = F.array(*(F.col(name) / deviation for name, deviation in zip(list_feature_columns(df), deviations))).cast(
        "array<float>"
    )
    left, right = (
        df.select("id", x.alias("a")).repartition(2),
        df.select(F.col("id").alias("neighbor_id"), x.alias("b")),
    )
    pairs = left.nearestByJoin(right, F.expr("vector_l2_distance(a, b)"), k + 1, "approx", "distance")
    return pairs.where("id != neighbor_id").select("id", "neighbor_id")
