"""The differences between sessions: classic or Connect, Spark 3.5 or later, and restricted platforms.

Other modules do not test a version or a session type.
"""

import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import pyspark
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F


@dataclass
class SessionCapabilities:
    """What one session supports."""

    is_spark_3: bool
    has_spark_context: bool  # Connect has none, and shared clusters deny access to it
    connect_parallelism: int | None = None  # measured on first use

    @property
    def preserves_sample_seed(self) -> bool:
        """Connect 3.5 selects the seed of an unseeded `sample` again for each action."""
        return self.has_spark_context or not self.is_spark_3


_capabilities: WeakKeyDictionary[SparkSession, SessionCapabilities] = WeakKeyDictionary()


def get_capabilities(spark: SparkSession) -> SessionCapabilities:
    if spark not in _capabilities:
        _capabilities[spark] = SessionCapabilities(spark.version.startswith("3."), bool(get_spark_context(spark)))
    return _capabilities[spark]


def get_spark_context(spark: SparkSession) -> Any:
    """Return the SparkContext, or None if the session gives no access to one."""
    try:
        return spark.sparkContext
    except Exception:
        return None


def get_parallelism(spark: SparkSession) -> int:
    """Return the number of concurrent tasks. It determines partition counts, and never a result."""
    if spark_context := get_spark_context(spark):
        return int(spark_context.defaultParallelism)
    capabilities = get_capabilities(spark)
    if capabilities.connect_parallelism is None:
        capabilities.connect_parallelism = spark.range(4096).selectExpr("spark_partition_id()").tail(1)[0][0] + 1
    return capabilities.connect_parallelism


def get_time_zone(spark: SparkSession) -> str:
    return str(spark.conf.get("spark.sql.session.timeZone"))


def find_active_session() -> SparkSession | None:
    try:
        return SparkSession.active()
    except Exception:
        return None


def try_local_checkpoint(df: DataFrame) -> DataFrame | None:
    """Return `df` if it is cached, otherwise a local checkpoint of it, or None if the session supports neither."""
    try:
        return df if is_cached(df) else df.localCheckpoint()
    except Exception as error:
        if not re.search(r"(?i)not.(supported|implemented)", str(error).partition("\n")[0]):
            raise
    return None


def is_cached(df: DataFrame) -> bool:
    """Return whether `df` is persisted. A session that forbids the question forbids caching too."""
    try:
        return df.storageLevel.useDisk or df.storageLevel.useMemory
    except Exception:
        return False


def has_matching_row(df: DataFrame, condition: str) -> bool:
    """Return whether a row meets the SQL `condition`, or False if Spark cannot resolve it.

    A filter can refer to a column that a `select` or a `drop` has removed from `df`.
    """
    # Spark 4 logs an analysis error even if it is caught.
    loggers = [] if pyspark.__version__.startswith("3.") else [_get_query_logger()]
    for logger in loggers:
        logger.disabled = True
    try:
        return not df.where(condition).isEmpty()
    except AnalysisException:
        return False
    finally:
        for logger in loggers:
            logger.disabled = False


def _get_query_logger() -> Any:
    from pyspark.logger import PySparkLogger

    return PySparkLogger.getLogger("SQLQueryContextLogger")


def union_by_position(first: DataFrame, second: DataFrame) -> DataFrame:
    """Return `first.union(second)`, without the exponential planning time that it can have on Spark 3.

    Spark 3 aliases every column of `second`, and copies a constraint such as that of `dropna` for each subset of the
    aliases. A generator hides the constraints.
    """
    is_spark_3 = get_capabilities(first.sparkSession).is_spark_3
    return first.union(second.selectExpr("inline(array(struct(*)))") if is_spark_3 else second)


def convert_vector_to_array(vector: Column) -> Column:
    return F.when(vector.isNotNull(), _import_ml_functions(vector).vector_to_array(vector))


def convert_array_to_vector(array: Column) -> Column:
    return _import_ml_functions(array).array_to_vector(array)


def _import_ml_functions(column: Column) -> Any:
    """Return the module with the vector conversions. PySpark 3.5 has a separate one for Connect."""
    if pyspark.__version__.startswith("3.") and "connect" in type(column).__module__:
        from pyspark.ml.connect import functions as connect_functions

        return connect_functions
    from pyspark.ml import functions

    return functions
