"""Detects a DataFrame whose rows may differ between two actions. A plan that is not known to be safe counts as one."""

import io
import re
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

from imbal_spark.runtime.session_capabilities import get_capabilities
from imbal_spark.runtime.spark_errors import logger, summarize_error

UNINSPECTABLE_PLAN = "has a plan that this session cannot inspect"

_CLOCK_CALL = r"(?i)\b((current_(timestamp|date|time)|localtimestamp)(?![\w#:])|curdate\(|now\(|unix_timestamp\(\))"
_RANDOM_CALL = r"(?i)\b(randn?|random|randstr|uniform|uuid|shuffle|monotonically_increasing_id|spark_partition_id)\("
_TRUNCATION = r"(?m)(\.\.\. \d+ more characters|^Truncated plan of \d+ characters)\s*$"
_OPERATOR = r"(?m)^[ :+-]*"
_ORDER_DEPENDENT_OPERATOR = (
    _OPERATOR + r"((?:Aggregate|Window|Deduplicate|GlobalLimit (?!0)|Offset|Tail|Flat\w*Groups).*)"
)
_SHUFFLE_OPERATOR = (
    _OPERATOR + r"(Join|Repartition(?! \d+, false)|Rebalance|Sort .*, true|Aggregate|Distinct|Except|Intersect|Window)"
)
# A version 1 source that is no file format, such as JDBC, is queried again by each action.
_LIVE_RELATION = _OPERATOR + r"Relation (?!.*\] (parquet|orc|csv|json|text|avro|xml|binaryFile)$)"
_UNKNOWN_RDD = r"RDD\[\d+\] at (?!(localC|c)heckpoint|toDataFrame)"  # toDataFrame reads Arrow batches from the driver
_WORKING_COLUMN = r"\bimbal_(?!state#|sample_weight#)\w+#"  # those two are in a sampler's result
_ORDER_INDEPENDENT_FUNCTIONS = {"count", "count_if", "min", "max", "cast"}
_stdout_lock = threading.Lock()


@dataclass(frozen=True)
class _PlanDetails:
    text: str
    reads_clock: bool
    has_nondeterministic_expression: bool


class _PlanAccessError(Exception):
    """This version of Spark, or this platform, does not expose the details of a plan."""


def find_nondeterminism(df: DataFrame) -> str | None:
    """Return why two passes over `df` may give different rows, or None if its plan shows that they cannot.

    Spark plans each action separately, and prunes columns and sizes shuffles differently for each.
    """
    capabilities = get_capabilities(df.sparkSession)
    try:
        plan = _inspect_classic_plan(df) if capabilities.has_spark_context else _inspect_connect_plan(df)
    except _PlanAccessError as error:
        logger.debug(f"Treating the input as nondeterministic: {error}")
        return UNINSPECTABLE_PLAN
    if re.search(_TRUNCATION, plan.text):  # by spark.sql.maxPlanStringLength
        return UNINSPECTABLE_PLAN
    if plan.reads_clock:
        return "reads the clock"
    if plan.has_nondeterministic_expression:
        return "has a nondeterministic expression, such as rand(), uuid() or a nondeterministic UDF"
    if re.search(_LIVE_RELATION, plan.text) or ("RelationV2" in plan.text and "JDBC" in _capture_explanation(df)):
        return "reads a source that is not a snapshot, such as a JDBC table"
    if (
        capabilities.has_spark_context
        and "LogicalRDD" in plan.text
        and re.search(_UNKNOWN_RDD, _capture_explanation(df, "formatted"))
    ):
        return "is computed by an RDD, whose functions cannot be inspected"
    if any(map(_is_order_dependent, re.findall(_ORDER_DEPENDENT_OPERATOR, plan.text))):
        return "has an aggregate, a window, a limit or a deduplication, which depend on the order of rows"
    is_sample_stable = capabilities.preserves_sample_seed and not re.search(_SHUFFLE_OPERATOR, plan.text)
    return "is a random sample" if re.search(_OPERATOR + "Sample", plan.text) and not is_sample_stable else None


def _is_order_dependent(operator: str) -> bool:
    """Float sums, `first`, window ties and limits are. This package's own windows and aggregates are not."""
    is_complete_aggregate = operator.startswith("Aggregate") and "more field" not in operator
    is_exact = is_complete_aggregate and set(re.findall(r"(\w+)\(", operator)) <= _ORDER_INDEPENDENT_FUNCTIONS
    return not is_exact and not re.search(_WORKING_COLUMN, operator)


def _inspect_classic_plan(df: Any) -> _PlanDetails:
    """Read the plan in the JVM.

    No public API gives the details: `explain` prints only 25 expressions of a logical operator, replaces the clock
    with a literal in the physical plan, and prints a nondeterministic UDF like any other.
    """
    projection = df.select("*")
    try:
        plan = projection._jdf.queryExecution().withCachedData()  # noqa: SLF001
        tree_patterns = df.sparkSession._jvm.org.apache.spark.sql.catalyst.trees.TreePattern  # noqa: SLF001
        reads_clock = plan.containsPattern(tree_patterns.CURRENT_LIKE())
        return _PlanDetails(plan.toString(), reads_clock, not plan.deterministic())
    except Exception as error:
        raise _PlanAccessError(summarize_error(error)) from error


def _inspect_connect_plan(df: Any) -> _PlanDetails:
    """Combine the server's text, which expands views, with the client's message, which has all expressions.

    No public API returns that message.
    """
    explanation = _capture_explanation(df)
    try:
        text = re.split(r"== (?:Analyzed|Optimized) Logical Plan ==", explanation)[1]
        message = str(df._plan.to_proto(df.sparkSession.client))  # noqa: SLF001
    except Exception as error:
        raise _PlanAccessError(summarize_error(error)) from error
    sent_expressions = re.findall(r'(?m)^ *(?:function_name|expression|query): "(.*)"$', message)
    calls = text + "( ".join([*sent_expressions, ""])
    # Only the message says whether a UDF is deterministic, and it lacks those that are registered or in a view.
    udf_flags = re.findall(r'user_defined_function \{\s*function_name: ".*"\s*(deterministic: true)?', message)
    has_unknown_udf = not all(udf_flags) if udf_flags else "EvalPython" in explanation
    return _PlanDetails(
        text, bool(re.search(_CLOCK_CALL, calls)), has_unknown_udf or bool(re.search(_RANDOM_CALL, calls))
    )


def _capture_explanation(df: DataFrame, mode: str = "extended") -> str:
    """Return what `df.explain(mode)` prints."""
    with _stdout_lock, redirect_stdout(_ThreadOutput()) as output:
        df.explain(mode)
    return output.getvalue()


class _ThreadOutput(io.StringIO):
    """Captures what the creating thread writes, and forwards what other threads write to the previous `sys.stdout`."""

    def __init__(self) -> None:
        super().__init__()
        self._thread_id = threading.get_ident()
        self._stdout = sys.stdout

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread_id:
            return super().write(text)
        return self._stdout.write(text) if self._stdout else len(text)
