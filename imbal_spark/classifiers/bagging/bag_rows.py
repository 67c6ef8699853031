"""Samples the training rows and the out-of-bag rows of each bag, by hashes that depend on no partitioning."""

from pyspark.sql import DataFrame

from imbal_spark.classifiers.bagging.bag_plan import BagSamplingPlan
from imbal_spark.classifiers.bagging.hard_examples import HardExampleSampler
from imbal_spark.classifiers.training_data import select_training_columns
from imbal_spark.data.class_counts import IS_REAL_SQL
from imbal_spark.data.table import ProfiledTable
from imbal_spark.inference.encoder import Encoder
from imbal_spark.runtime.frames import repartition_by_index
from imbal_spark.runtime.sql import add_columns_with_optimizer_barrier, build_lookup_sql, build_uniform_sql


def select_bag_rows(
    table: ProfiledTable,
    keyed_rows: DataFrame,
    encoder: Encoder,
    plan: BagSamplingPlan,
    seed: int,
    sampler: HardExampleSampler | None,
    holds_out_late_rows: bool,
) -> DataFrame:
    """Return the training columns with `imbal_bag` and `imbal_is_oob`, in one partition for each bag."""
    bag_count, key = plan.bag_count, "imbal_random_key"
    has_oob_rows, oob_rate, training_rate = (
        build_lookup_sql(values, "imbal_class")
        for values in (plan.has_oob_rows, plan.oob_sampling_rates, plan.sampling_rates)
    )
    unit_key = table.build_entity_key_sql(seed) if table.entity_cols else key
    rows = keyed_rows.where(IS_REAL_SQL).selectExpr("*", f"pmod({unit_key}, {bag_count}) as imbal_first_oob_bag")
    sampling_columns = [key, "imbal_class", "imbal_first_oob_bag", *["imbal_late"] * holds_out_late_rows]
    if sampler:
        # The lowest factor that puts a row in any bag, so that Python returns only the few rows which are sampled.
        lowest_draw = f"least(1D, {', '.join(build_uniform_sql(key, bag) for bag in range(bag_count))})"
        ratios = f"try_divide({build_uniform_sql(key)}, {oob_rate}), try_divide({lowest_draw}, {training_rate})"
        rows = add_columns_with_optimizer_barrier(rows.coalesce(table.task_count), imbal_min_factor=f"least({ratios})")
        rows = select_training_columns(table, encoder, rows, *sampling_columns, "imbal_min_factor")
        rows = sampler.filter_candidates(encoder, rows)
        oob_rate, training_rate = (f"{rate} * imbal_sampling_factor" for rate in (oob_rate, training_rate))

    is_oob = f"{has_oob_rows} and pmod(imbal_first_oob_bag - imbal_bag, {bag_count}) < {plan.oob_bags_per_row}"
    rows = rows.selectExpr("*", f"explode(sequence(0, {bag_count - 1})) as imbal_bag")
    rows = rows.selectExpr("*", f"{is_oob} as imbal_is_oob")
    oob_draw, training_draw = build_uniform_sql(key), build_uniform_sql(key, "imbal_bag")
    rows = rows.where(f"if(imbal_is_oob, {oob_draw} < {oob_rate}, {training_draw} < {training_rate})")
    rows = rows.where("imbal_is_oob = (imbal_late = 1)") if holds_out_late_rows else rows
    if sampler:
        rows = rows.drop(*sampling_columns, "imbal_min_factor", "imbal_sampling_factor")
    else:
        rows = select_training_columns(table, encoder, rows, "imbal_bag", "imbal_is_oob")
    return repartition_by_index(rows, bag_count, "imbal_bag")
