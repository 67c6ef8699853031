"""Builds a ProfiledTable: a user's DataFrame together with its SQL view, its profile and its column roles."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array, divide_or_default
from imbal_spark.data import weight_detection
from imbal_spark.data.class_counts import ClassCounts, StratumMask, build_stratum_sql
from imbal_spark.data.column_roles import ColumnParams, ColumnRoles, check_feature_width
from imbal_spark.data.column_selection import ColumnSelection
from imbal_spark.data.column_types import (
    CLASS_WEIGHT_COL,
    SAMPLE_WEIGHT_COL,
    SYNTHETIC_COL,
    get_feature_type,
    is_vector_type,
    to_spark_frame,
)
from imbal_spark.data.derived_features import derive_array
from imbal_spark.data.key_detection import KeyDetector, build_key_statistic_sql
from imbal_spark.data.leak_detection import LEAK_THRESHOLD, FeatureStatistics
from imbal_spark.data.profile import TableProfile, compute_profile
from imbal_spark.data.resampling_state import build_factor_sql
from imbal_spark.data.role_inference import DetectedColumns, RoleInference
from imbal_spark.data.view import TableView
from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.inference.derivation import Derivation
from imbal_spark.inference.role_table import ColumnRoleTable
from imbal_spark.runtime import sql
from imbal_spark.runtime.frame_cache import FrameCache
from imbal_spark.runtime.frames import create_long_frame
from imbal_spark.runtime.intermediate_store import IntermediateStore
from imbal_spark.runtime.progress import track_phase
from imbal_spark.runtime.session_capabilities import get_parallelism
from imbal_spark.runtime.sql import build_in_sql, build_lookup_sql

MIN_REBALANCED_CELLS = 10_000_000  # in the largest partition


@dataclass(frozen=True)
class ProfiledTable:
    view: TableView
    profile: TableProfile
    roles: ColumnRoles
    column_roles: ColumnRoleTable  # the same roles by column, with their reasons
    derivation: Derivation
    entity_cols: list[str]  # rows with equal values in them stay on one side of a holdout
    key_detector: KeyDetector
    detected: DetectedColumns
    # The mean state weight of each class, if training weights include each row's deviation from that mean.
    mean_state_weights: Array | None = None
    late_condition: Column | None = None  # selects the latest rows, if they are the holdout
    cost_cols: Sequence[str | None] = ()  # of a false positive and of a false negative

    @property
    def spark(self) -> SparkSession:
        return self.view.df.sparkSession

    @property
    def classes(self) -> list[Any]:
        return self.profile.classes

    @property
    def counts(self) -> ClassCounts:
        return self.profile.counts

    @property
    def known_columns(self) -> DetectedColumns:
        """What a later profile of the same real rows must reuse, because removing rows must not change a role."""
        return replace(self.detected, unique_columns=self.key_detector.select_known_unique(self.roles.keys))

    @property
    def value_columns(self) -> list[str]:
        """The columns in which duplicate rows are equal."""
        ignored = {name for name, column in self.column_roles.items() if column.role in ("key", "label", "weight")}
        ignored |= {str(self.view.state_col), SYNTHETIC_COL, *self.view.params.list_columns("exclude_cols")}
        return self.roles.features or [name for name in self.view.sql_names if name not in ignored]

    def build_entity_key_sql(self, seed: int, row_key: str = "imbal_random_key") -> str:
        """Return SQL for a hash of the entity, or for `row_key` in a row that has no entity."""
        columns = list(map(self.view.get_sql, self.entity_cols))
        has_no_entity = " and ".join(f"isnull({column})" for column in columns)
        if self.detected.placeholder is not None and self.entity_cols == [self.detected.holdout_col]:
            has_no_entity += f" or binary(string({columns[0]})) = X'{self.detected.placeholder.encode().hex()}'"
        entity_hash = sql.build_hash_sql(seed, *self.view.build_hash_arguments(self.entity_cols))
        return f"if({has_no_entity}, {row_key}, {entity_hash})"

    @property
    def has_named_entities(self) -> bool:
        """Whether the user named the entity columns, which are otherwise inferred."""
        return bool(self.entity_cols) and not self.entity_note

    @property
    def entity_note(self) -> str | None:
        """The message that users get if a holdout keeps an inferred entity together."""
        params = self.view.params
        if not self.entity_cols or params.entity_cols or params.list_role_columns("entity"):
            return None
        return (
            f'"{self.entity_cols[0]}" identifies an entity with several rows, so rows are held out by it. To hold out '
            "single rows, pass group_cols=[]."
        )

    @property
    def numeric_source_columns(self) -> list[str]:
        """The column of each number in a feature vector."""
        elements = (name for name, length in self.roles.sequences.items() for _ in range(length))
        return [*self.roles.numeric, *elements, *self.derivation.source_names]

    @property
    def has_serial_key(self) -> bool:
        return self.key_detector.has_serial_key(self.roles.keys)

    @property
    def task_count(self) -> int:
        """The number of tasks for a pass through Python, where even an empty task takes 50 ms."""
        return max(2 * get_parallelism(self.spark), self.counts.total // 1_000_000)

    @property
    def is_skewed(self) -> bool:
        return _is_skewed(self.spark, self.profile)

    def describe_subset(self, df: DataFrame, counts: ClassCounts, is_reweighted: bool) -> "ProfiledTable":
        """Return the table of `df`, a subset with `counts` that may have more columns, without a pass over it.

        Its profile has no valid weights or state, so it serves an oversampler only.
        """
        view = replace(self.view, df=df, schema=df.schema)
        return replace(self, view=view, profile=self.profile.reduce_counts(counts, is_reweighted))

    @cached_property
    def rows(self) -> DataFrame:
        """`view.internal_df` with `imbal_class` (an index) and `imbal_stratum`, which are null where the label is."""
        view, rows, group_index = self.view, self.view.internal_df, "0"
        if view.params.group_cols:
            hashes, group_index = np.array(self.profile.group_hashes), "imbal_group_index"
            groups = create_long_frame(self.spark, imbal_group=hashes, imbal_group_index=np.arange(len(hashes)))
            rows = rows.join(groups.hint("broadcast"), F.expr(f"{view.group_sql} = imbal_group"), "left")
        label_type = view.get_type(view.params.label_col) if view.params.label_col else T.IntegerType()
        labels = F.array(*map(F.lit, self.classes)).cast(T.ArrayType(label_type))
        rows = rows.withColumn("imbal_class", F.call_function("array_position", labels, F.expr(view.label_sql)) - 1)
        stratum = build_stratum_sql(group_index, "imbal_class", view.synthetic_sql, len(self.classes))
        late_flag = [self.late_condition.cast("long").alias("imbal_late")] if self.late_condition is not None else []
        return rows.select(*view.sql_names.values(), "imbal_class", F.expr(stratum).alias("imbal_stratum"), *late_flag)

    @property
    def has_time_holdout(self) -> bool:
        """Whether `rows` has `imbal_late`, which is 1 in the holdout period and otherwise 0."""
        return self.late_condition is not None

    @property
    def training_weight_sql(self) -> str:
        if self.mean_state_weights is None:
            return self.view.weight_sql
        mean = build_lookup_sql(self.mean_state_weights, "imbal_class")
        return f"{self.view.weight_sql} * round({build_factor_sql(self.view.state_sql)} / {mean}, 6)"

    def with_state_weights(self) -> "ProfiledTable":
        """Restore the proportions within each class, which differ if groups or slices were sampled at different rates.

        The proportions between the classes stay as the samplers left them.
        """
        means = divide_or_default(self.profile.population_weights.real_by_class, self.profile.weights.real_by_class, 1)
        return replace(self, mean_state_weights=means) if self.profile.state.is_present else self

    def add_random_key(self, rows: DataFrame, seed: int, ignored_cols: Collection[str] = ()) -> DataFrame:
        """Like the view's, with relative weights instead of the user's, whose scale must change no model."""
        view, maximum = self.view, self.profile.summarize_column(None).maximum
        if view.params.weight_col in (None, *view.sampling_weight_cols):
            return view.add_random_key(rows, seed, ignored_cols)
        relative_weight = f"float(try_divide({view.weight_sql}, double('{maximum or 1}')))"
        return view.add_random_key(rows, seed, {*ignored_cols, str(view.params.weight_col)}, [relative_weight])

    def with_cost_cols(self, names: Sequence[str | None]) -> "ProfiledTable":
        for name in filter(None, names):
            check_choice("column in costs:", name, self.view.schema.names)
            if not isinstance(data_type := self.view.get_type(name), T.NumericType):
                raise ImbalSparkError(f'The cost column "{name}" must be numeric, not {data_type.simpleString()}.')
        return replace(self, cost_cols=names) if names else self

    @property
    def labeled_rows(self) -> DataFrame:
        return self.rows.where("imbal_class is not null")

    def drop_working_columns(self, rows: DataFrame) -> DataFrame:
        """Keep only the columns that `self.rows` has."""
        return rows.selectExpr(
            *self.view.sql_names.values(), "imbal_class", "imbal_stratum", *["imbal_late"] * self.has_time_holdout
        )

    def filter_strata(self, rows: DataFrame, strata: StratumMask) -> DataFrame:
        """Keep the `rows` of `strata`. A filter on whole classes needs no lookup."""
        class_mask = ClassCounts(strata).by_class > 0
        rows = rows.where(build_in_sql("imbal_class", np.flatnonzero(class_mask)))
        return rows if strata[self.counts.select_classes(class_mask)].all() else rows.where(build_lookup_sql(strata))

    def coalesce_if_small(self, rows: DataFrame) -> DataFrame:
        """Put a small table in one partition, where joins and windows need no shuffle and so no extra job."""
        return rows.coalesce(1) if is_small_table(self.profile) else rows

    def require_features(self) -> None:
        if not self.roles.features:
            keys = f" ({', '.join(self.roles.keys)} were inferred as keys)" if self.roles.keys else ""
            raise ImbalSparkError(f"The table has no usable feature column{keys}. Name some in feature_cols.")
        check_feature_width(len(self.numeric_source_columns) + len(self.roles.categorical), "The features")
        for name in self.roles.sequences:
            if (lengths := self.profile.summarize_column(name)).minimum != lengths.maximum:
                raise ImbalSparkError(
                    f'Column "{name}" has from {lengths.minimum:,} to {lengths.maximum:,} values per row. Pad them to '
                    "one length, or name the other features in feature_cols."
                )

    def describe_columns(self, statistics: FeatureStatistics) -> ColumnRoleTable:
        """Return `column_roles` with the probable leaks and the null fractions."""
        columns = ColumnRoleTable(self.column_roles)
        for name, null_fraction in statistics.null_fractions.items():
            is_leak = statistics.leak_scores.get(name, 0) >= LEAK_THRESHOLD
            reason = columns[name].reason + "; probable leak" * is_leak
            columns[name] = replace(columns[name], reason=reason, is_probable_leak=is_leak, null_fraction=null_fraction)
        return columns


def is_small_table(profile: TableProfile) -> bool:
    return profile.counts.total <= 50_000 and profile.partition_count <= 2


def _is_skewed(spark: SparkSession, profile: TableProfile) -> bool:
    """Return whether the largest partition would leave many cores idle."""
    return profile.largest_partition_size * min(get_parallelism(spark), 32) > 1.5 * profile.row_count


def _rebalance_partitions(view: TableView, profile: TableProfile, cache: FrameCache) -> tuple[TableView, TableProfile]:
    """Cache a large skewed table in even partitions, so that only one more pass is limited by its largest one."""
    spark = view.df.sparkSession
    if profile.largest_partition_size * len(view.sql_names) < MIN_REBALANCED_CELLS or not _is_skewed(spark, profile):
        return view, profile
    if not (df := cache.try_add_frame(view.df.repartition(count := 2 * get_parallelism(spark)))):
        return view, profile
    largest_size = math.ceil(profile.row_count / count)
    return replace(view, df=df), replace(profile, partition_count=count, largest_partition_size=largest_size)


def profile_table(
    df: DataFrame,
    params: ColumnParams,
    *,
    infers_features: bool = True,
    infers_keys: bool = True,
    store: IntermediateStore | None = None,
    known_columns: DetectedColumns | None = None,
    cache: FrameCache | None = None,
) -> ProfiledTable:
    """Count the classes of `df` and assign its column roles.

    With neither `infers_features` nor `infers_keys`, only the label, the groups and the weights are read. A caller
    that needs the same rows in every pass gives a `store`, to which a nondeterministic `df` is copied. One that
    makes several passes gives a `cache`, in which a skewed `df` is rebalanced.
    """
    df, known = to_spark_frame(df), known_columns or DetectedColumns()
    params.validate_schema(schema := df.schema)
    df = store.materialize_if_nondeterministic(df) if store else df
    view = TableView(df, schema, params, ())
    selection = ColumnSelection.from_view(view, infers_features, infers_keys)
    with track_phase(df.sparkSession, "count classes"):
        view, profile = _compute_view_and_profile(view, selection.features, selection.key_candidates)
        view, profile = _rebalance_partitions(view, profile, cache) if cache else (view, profile)
        rows = view.internal_df.coalesce(1) if is_small_table(profile) else view.internal_df
        detector = KeyDetector(view, profile, rows, known.unique_columns)
        inference = RoleInference(view, profile, detector, selection, known)
        columns, detected = inference.assign_roles()
    lengths = {name: profile.summarize_column(name).maximum for name in columns if columns[name].role == "sequence"}
    roles, entity_cols = ColumnRoles.from_columns(columns, lengths), inference.list_entity_cols(columns, detected)
    derivation = detected.derivation if selection.features else Derivation()
    return ProfiledTable(view, profile, roles, columns, derivation, entity_cols, detector, detected)


def _compute_view_and_profile(
    view: TableView, features: list[str], key_candidates: list[str]
) -> tuple[TableView, TableProfile]:
    """Profile the table with the weight columns that its schema suggests, and again if its values show others."""
    schema, params = view.schema, view.params
    unmarked = [weight_detection.find_unmarked_column(schema, name) for name in (SAMPLE_WEIGHT_COL, CLASS_WEIGHT_COL)]
    assumed_weight_cols = {*weight_detection.list_marked_weight_cols(schema), unmarked[0]}
    view = replace(view, sampling_weight_cols=tuple(name for name in schema.names if name in assumed_weight_cols))
    rows, statistics = view.internal_df, {name: view.sql_names[name] for name in unmarked if name}
    for name in dict.fromkeys(
        [*key_candidates, *features, *params.list_columns("id_col"), *params.list_role_columns("key")]
    ):
        data_type = view.get_type(name)
        if get_feature_type(data_type) != "sequence":
            statistics |= {name: statistic} if (statistic := build_key_statistic_sql(view, name)) else {}
        elif name in features:
            if is_vector_type(data_type):  # refuse a wide sparse vector before every row is made dense
                first_row = rows.select(view.get_column(name).alias("imbal_vector")).dropna().head()
                check_feature_width(len(first_row[0]) if first_row else 0, f'The vectors in "{name}"')
            statistics[name] = f"imbal_length{len(statistics)}"
            rows = rows.withColumn(statistics[name], F.array_size(derive_array(view.get_column(name), data_type)))
    profile = compute_profile(view, rows, statistics)
    if (weight_cols := weight_detection.find_sampling_weight_cols(schema, profile)) != view.sampling_weight_cols:
        view = replace(view, sampling_weight_cols=weight_cols)
        profile = compute_profile(view, rows, statistics)
    return view, profile
