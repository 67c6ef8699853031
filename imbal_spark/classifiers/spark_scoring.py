"""Runs a model on the executors: to add its outputs and reasons to a DataFrame, or to measure drift."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array
from imbal_spark.data.column_roles import ColumnParams
from imbal_spark.data.column_types import ROLE_METADATA
from imbal_spark.data.input_schema import adapt_encoder, select_encoder_inputs
from imbal_spark.data.view import TableView
from imbal_spark.inference.decision_rule import DecisionRule
from imbal_spark.inference.drift import DriftAggregator
from imbal_spark.inference.inputs import resolve_name
from imbal_spark.inference.reasons import REASONS_COL, Explainer
from imbal_spark.inference.scorer import Scorer
from imbal_spark.runtime import sql
from imbal_spark.runtime.session_capabilities import convert_array_to_vector, get_parallelism
from imbal_spark.runtime.tasks import limit_native_threads


@dataclass(frozen=True)
class ScoringPlan:
    """`compute_raw_scores` runs on the executors, on the values of `inputs`."""

    df: DataFrame
    inputs: list[Column]
    compute_raw_scores: Callable[[Sequence[pd.Series]], Array]
    scorer: Scorer | None = None  # None for a Spark ML model, whose scores are the inputs
    working_cols: tuple[str, ...] = ()  # of `df`, which the result omits

    @staticmethod
    def from_scorer(scorer: Scorer, df: DataFrame) -> "ScoringPlan":
        view = TableView(df, df.schema, ColumnParams(), ())
        scorer = replace(scorer, encoder=adapt_encoder(scorer.encoder, view))
        inputs = select_encoder_inputs(scorer.encoder, view, uses_original_names=True)
        return ScoringPlan(df, inputs, scorer.compute_raw_scores, scorer)

    def add_outputs(self, rule: DecisionRule, names: dict[str, str], explainer: Explainer | None = None) -> DataFrame:
        """Add the output columns `names`, which are by parameter, and the reasons of `explainer`."""
        rule, class_count = rule.drop_holdout(), len(rule.classes)
        compute_raw_scores, input_count = self.compute_raw_scores, len(self.inputs)
        ranks = range(explainer.reason_count if explainer else 0)
        raw_names, probability_names = ([f"{name}{k}" for k in range(class_count)] for name in ("raw", "probability"))

        def score_batches(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
            with limit_native_threads():
                for columns, costs in (_split_batch(batch, input_count) for batch in batches):
                    probabilities = rule.compute_probabilities(raw_scores := compute_raw_scores(columns))
                    class_indices = rule.predict_class_indices(raw_scores, probabilities, costs).astype(np.int32)
                    outputs = [*raw_scores.T, *probabilities.T, class_indices]
                    if explainer:
                        reasons = explainer.compute_reasons(columns, class_indices)
                        outputs += [*reasons.column_indices.T, *reasons.values.T, *reasons.contributions.T]
                    yield pd.DataFrame(dict(zip(types, outputs)))

        types = dict.fromkeys(raw_names + probability_names, "double") | {"class_index": "int"}
        for name, type_name in (("column", "int"), ("value", "string"), ("contribution", "double")):
            types |= {f"{name}{rank}": type_name for rank in ranks}
        udf = F.pandas_udf(score_batches, ", ".join(map(" ".join, types.items())))  # type: ignore[attr-defined]
        result = udf(F.struct(*self._select_batch_columns(rule)))
        outputs = {
            "raw_prediction_col": convert_array_to_vector(F.array(*(result[name] for name in raw_names))),
            "probability_col": convert_array_to_vector(F.array(*(result[name] for name in probability_names))),
            "prediction_col": F.get(F.array(*map(F.lit, rule.classes)), result["class_index"]).cast(rule.label_type),
            **({"score_col": result[probability_names[rule.positive_index]]} if class_count == 2 else {}),
        }
        metadata = {ROLE_METADATA: "output", "classes": json.dumps(rule.classes), "positive": rule.positive_index}
        metadata |= {"label": rule.label_col} if rule.label_col else {}
        added = [outputs[param].alias(names[param], metadata=metadata) for param in names if param in outputs]
        if explainer:
            column_names = F.array(*map(F.lit, explainer.scorer.encoder.feature_names))
            structs = (
                F.struct(
                    F.get(column_names, result[f"column{rank}"]).alias("column"),
                    *(result[f"{name}{rank}"].alias(name) for name in ("value", "contribution")),
                )
                for rank in ranks
            )
            added.append(F.array(*structs).alias(REASONS_COL, metadata={ROLE_METADATA: "output"}))
        scored = self.df.select("*", *added)
        return scored.drop(*self.working_cols) if self.working_cols else scored

    def sum_drift(self, rule: DecisionRule) -> Array | int:
        """Return the argument of `DriftAggregator.build_report`."""
        aggregator = DriftAggregator(rule.drop_holdout(), self.scorer)
        compute_raw_scores, input_count = self.compute_raw_scores, len(self.inputs)

        def sum_partition(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
            with limit_native_threads():
                pairs = (_split_batch(batch, input_count) for batch in filter(len, batches))
                sums = sum(aggregator.compute_partial_sums(x, compute_raw_scores(x), costs) for x, costs in pairs)
            if isinstance(sums, np.ndarray):
                yield pd.DataFrame({"sums": [sums.tobytes()]})

        rows = self.df.select(*self._select_batch_columns(rule)).coalesce(2 * get_parallelism(self.df.sparkSession))
        return sum(np.frombuffer(row.sums) for row in rows.mapInPandas(sum_partition, "sums binary").collect())

    def _select_batch_columns(self, rule: DecisionRule) -> list[Column]:
        names = self.df.columns
        costs = (sql.get_column(resolve_name(name, names)) if name else F.lit(None) for name in rule.cost_cols)
        columns = [*self.inputs, *(column.cast("double") for column in costs)]
        return [column.alias(f"input{index}") for index, column in enumerate(columns)]


def _split_batch(batch: pd.DataFrame, input_count: int) -> tuple[list[pd.Series], Array]:
    """Return the inputs and the costs."""
    costs = batch.iloc[:, input_count:].to_numpy(float, na_value=np.nan)
    return [batch[name] for name in batch.columns[:input_count]], costs
