"""Produces the holdout on which a classifier is calibrated, and weights it to represent the rows before resampling."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from imbal_spark.arrays import Array, allocate_max_min_fair, divide_or_default, rank_in_run
from imbal_spark.classifiers.duplicates import find_first_duplicate_indices
from imbal_spark.classifiers.nested_stages import ModelOutput, find_nested_param
from imbal_spark.classifiers.training_data import (
    HEADER_WIDTH,
    TrainingBatch,
    build_header_sql,
    build_state_hash_sql,
    select_feature_series,
)
from imbal_spark.data.class_counts import IS_REAL_SQL, ClassCounts
from imbal_spark.data.folds import RowPersister, add_group_key, assign_groups, create_test_assigner
from imbal_spark.data.input_schema import adapt_encoder, select_encoder_inputs
from imbal_spark.data.population import Population
from imbal_spark.data.ranking import HAS_QUOTA_SQL, add_cumulative_weight, allocate_quota
from imbal_spark.data.resampling_state import RowState, encode_labels
from imbal_spark.data.table import ProfiledTable
from imbal_spark.data.time_order import find_start_times, select_is_from
from imbal_spark.inference.holdout import HoldoutPredictions
from imbal_spark.inference.scorer import Scorer
from imbal_spark.metrics.curves import Curve
from imbal_spark.runtime import sql
from imbal_spark.runtime.frames import create_long_frame
from imbal_spark.runtime.packed_rows import DRIVER_BYTES, Batches, PackedRows
from imbal_spark.runtime.progress import track_phase

_FOLD_COUNT = 3
_SATURATED_PROBABILITY = 1e-14


def plan_holdout(table: ProfiledTable, late_fraction: float) -> tuple[ProfiledTable, list[str]]:
    """Return `table` with the entities and the late period that its holdout can use, and notes for the user.

    The late period has the last `late_fraction` of the rarest class.
    """
    sizes, notes = table.profile.original_sizes.real_by_class, [table.entity_note] if table.entity_note else []
    if table.has_named_entities:
        entity_hash = sql.build_hash_sql(*table.view.build_hash_arguments(table.entity_cols))
        rare_rows = table.coalesce_if_small(table.rows.where(f"imbal_class = {sizes.argmin()}"))
        if rare_rows.selectExpr(entity_hash).distinct().limit(_FOLD_COUNT).count() < _FOLD_COUNT:
            notes.append(
                f"The rarest class is in fewer than {_FOLD_COUNT} groups of group_cols={table.entity_cols!r}, so "
                "single rows are held out."
            )
            table = replace(table, entity_cols=[])
    if not (time_col := table.view.params.time_col):
        return table, notes
    for start in find_start_times(table, [1 - late_fraction], int(sizes.argmin())):
        late_table = replace(table, late_condition=F.coalesce(select_is_from(table, start), F.lit(False)))
        late_counts, largest = count_late_rows(late_table)[0], np.argsort(sizes, kind="stable")[-1]
        if 0 < late_counts[largest] < table.counts.real_by_class[largest]:
            return late_table, notes
    return table, [*notes, f'time_col="{time_col}" has no two periods with both classes, so the holdout is random.']


def count_late_rows(table: ProfiledTable) -> tuple[Array, Array]:
    """Return the number and the weight of the late real rows of each class."""
    rows = table.labeled_rows.where(f"{IS_REAL_SQL} and imbal_late = 1").groupBy("imbal_class")
    sums = np.zeros((len(table.classes), 2))
    for class_index, *values in rows.agg(F.count("*"), F.expr(f"sum({table.training_weight_sql})")).collect():
        sums[class_index] = values
    return sums[:, 0], sums[:, 1]


def split_holdout(
    table: ProfiledTable, fraction: float, seed: int, persist_rows: RowPersister | None = None
) -> tuple[DataFrame, DataFrame, ClassCounts]:
    """Split the real rows. Return the training rows, the holdout as `table.rows`, and the holdout's expected counts.

    `persist_rows` is applied to the intermediate results that are read more than once.
    """
    counts = ClassCounts.from_parts(real=(table.counts.real * fraction).astype(np.int64))
    rows = table.coalesce_if_small(table.rows).where(IS_REAL_SQL)
    if table.has_time_holdout:
        is_training, is_holdout = "imbal_late = 0", "imbal_late = 1"
        if table.has_named_entities:  # an inferred entity would cost too many of the late rows
            is_new_entity = f"({build_entity_fold_sql(table, seed)} = 0)"
            is_training, is_holdout = f"{is_training} and not {is_new_entity}", f"{is_holdout} and {is_new_entity}"
    elif (grouped_rows := add_group_key(table, rows, seed)) is not None:
        rows = assign_groups(
            table, grouped_rows, np.array([1 - fraction, fraction]), create_test_assigner(fraction), persist_rows
        )
        is_training, is_holdout = "imbal_fold_index = 0", "imbal_fold_index = 1"
    else:
        rows = add_cumulative_weight(table.add_random_key(rows, seed), table.counts.values)
        rows = allocate_quota(rows, counts.values, table.counts.values)
        is_training, is_holdout = f"not ({HAS_QUOTA_SQL})", HAS_QUOTA_SQL
    rows = persist_rows(rows) if persist_rows else rows
    training_rows = table.view.restore_column_names(rows.where(is_training))
    return training_rows, table.drop_working_columns(rows.where(is_holdout)), counts


def build_entity_fold_sql(table: ProfiledTable, seed: int) -> str:
    """Return SQL for one of three folds, by the hash of the row's entity, or of its values if it has no entity."""
    row_hash = sql.build_hash_sql(seed, *table.view.build_hash_arguments(table.value_columns))
    return f"pmod({table.build_entity_key_sql(seed, row_hash)}, {_FOLD_COUNT})"


def _sample_holdout(table: ProfiledTable, rows: DataFrame, counts: ClassCounts) -> tuple[DataFrame, dict[str, str]]:
    """Return a bounded sample of `rows`, which have `counts`, and SQL for the header of its weighted TrainingBatch."""
    max_rows = DRIVER_BYTES / 32 / (counts.class_count + 2)
    rate = sql.build_lookup_sql(
        allocate_max_min_fair(counts.values, max_rows) / np.maximum(counts.values, 1) + (counts.values == 0)
    )
    rows = table.add_random_key(rows, 1).where(f"{sql.build_uniform_sql('imbal_random_key')} < {rate}")
    header = build_header_sql(table)
    header[list(header)[-1]] += f" / {rate}"  # the weight
    return rows.coalesce(table.task_count), header


def score_holdout_with_scorers(
    scorers: list[Scorer], table: ProfiledTable, rows: DataFrame, counts: ClassCounts
) -> list[TrainingBatch]:
    """Return `score_holdout_sample` for each of `scorers`, from one pass. Their encoders must take the same inputs."""
    rows, header = _sample_holdout(table, rows, counts)
    scorers = [replace(scorer, encoder=adapt_encoder(scorer.encoder, table.view)) for scorer in scorers]
    header_columns = (F.expr(value).alias(name) for name, value in header.items())
    source = rows.select(*header_columns, *select_encoder_inputs(scorers[0].encoder, table.view))

    def read_chunks(batches: Batches) -> Iterator[Array]:
        for batch in filter(len, batches):
            inputs = select_feature_series(scorers[0].encoder, batch)
            fields = [column.to_numpy(False) for column in batch.columns[:HEADER_WIDTH]]
            fields += [scorer.compute_raw_scores(inputs) for scorer in scorers]
            yield np.column_stack([values.view(np.int64) for values in fields])

    with track_phase(table.spark, "score the holdout"):
        width = HEADER_WIDTH + len(scorers) * counts.class_count
        sample = TrainingBatch.from_fields(PackedRows(table.spark, width, None, source, read_chunks).collect_rows())
    return [replace(sample, x=scores) for scores in np.hsplit(sample.x, len(scorers))]


def score_holdout_sample(
    model: Any, table: ProfiledTable, rows: DataFrame, counts: ClassCounts, compresses_margins: bool
) -> TrainingBatch:
    """Return the raw scores of `model` on a bounded, weighted sample of `rows`, which have `counts`."""
    rows, header = _sample_holdout(table, rows, counts)
    scored = model.transform(table.view.restore_column_names(rows, header))
    output = ModelOutput.from_model(model, scored, table, compresses_margins)
    with track_phase(table.spark, "score the holdout"):
        fields = PackedRows.from_frame(scored.select(*header, *output.select_columns(scored))).collect_rows()
    sample = TrainingBatch.from_fields(fields)
    return replace(sample, x=output.convert_to_raw_scores(sample.x))


def score_without_saturation(
    model: Any, table: ProfiledTable, rows: DataFrame, counts: ClassCounts
) -> tuple[TrainingBatch, bool]:
    """Return `score_holdout_sample`, and whether it compresses margins because the probabilities round to 0 or 1."""
    sample = score_holdout_sample(model, table, rows, counts, False)
    if not ((sample.x < _SATURATED_PROBABILITY).any() and find_nested_param(model, "rawPredictionCol")):
        return sample, False
    # The raw predictions of a tree or a forest are counts, which rank no better than their probabilities.
    compressed, rarest_class = score_holdout_sample(model, table, rows, counts, True), counts.by_class.argmin()

    def compute_auc_area(batch: TrainingBatch) -> float:
        own, other = batch.x[:, rarest_class], np.delete(batch.x, rarest_class, axis=1).sum(axis=1)
        log_odds = np.log(own + 1e-15) - np.log(other + 1e-15)
        return float(Curve.from_scores(log_odds, batch.y == rarest_class, batch.weights).compute_areas()[1])

    return (
        (compressed, True) if compute_auc_area(compressed) > compute_auc_area(sample) * (1 + 1e-9) else (sample, False)
    )


def score_out_of_fold(
    sample: TrainingBatch, class_count: int, fit_and_score: Callable[[TrainingBatch, Array], Array]
) -> TrainingBatch:
    """Return the real rows of `sample`, or only the late ones, with their scores from `fit_and_score(other_rows, x)`.

    The other rows are of other folds, and are not late. A synthetic row would leak its parents into a fold, so the
    real rows of its class receive its weight.
    """
    rows = sample[sample.is_real]
    rows = rows[np.argsort(rows.y, kind="stable")]
    is_late, has_entities = rows.late_flags > 0, rows.entity_keys.any()
    is_scored = is_late if is_late.any() else ~is_late
    folds = is_late.astype(int) if is_late.any() and not has_entities else assign_folds(rows)
    all_weights, real_weights = (np.bincount(batch.y, batch.weights, class_count) for batch in (sample, rows))
    scores = np.full((len(folds), class_count), 1 / class_count)
    for fold in np.unique(folds[is_scored]):
        training, is_held_out = rows[(folds != fold) & ~is_late], (folds == fold) & is_scored
        # Each class keeps its total weight, so that the scores are on the scale of the fit to all rows.
        expected_weights = real_weights * (_FOLD_COUNT - 1) / _FOLD_COUNT
        is_uneven = has_entities or is_late.any()
        fold_weights = np.bincount(training.y, training.weights, class_count) if is_uneven else expected_weights
        if len(training.y):
            weights = training.weights * divide_or_default(all_weights, fold_weights)[training.y]
            scores[is_held_out] = fit_and_score(replace(training, weights=weights), rows.x[is_held_out])
    return replace(rows, x=scores)[is_scored]


def assign_folds(rows: TrainingBatch) -> Array:
    """Assign the entities, or else the sets of duplicate rows, to folds round-robin. `rows` are sorted by class."""
    keys = rows.entity_keys if rows.entity_keys.any() else find_first_duplicate_indices(rows.x.view(np.int64), rows.y)
    _, unit_indices = np.unique(keys, return_inverse=True)
    rarest_sizes = np.full(unit_indices.max() + 1, len(keys))
    if rows.entity_keys.any():
        np.minimum.at(rarest_sizes, unit_indices, np.bincount(rows.y)[rows.y])
    return np.argsort(np.argsort(rarest_sizes, kind="stable"))[unit_indices] % _FOLD_COUNT


def weight_to_population(table: ProfiledTable, population: Population, rows: TrainingBatch) -> HoldoutPredictions:
    """Return the scored `rows` with the weights and the labels of the original rows that they represent."""
    rows = rows[rows.weights > 0]
    if not (table.profile.state.is_present and len(rows.y)):
        return HoldoutPredictions(rows.x, rows.y, rows.weights / population.weight_factors[rows.y], rows.costs)
    # A row is repeated for each class that it represents, with the same scores.
    keys, state_indices = np.unique(np.column_stack([rows.state_hashes, rows.y]), axis=0, return_inverse=True)
    entries = _read_represented_rows(table, keys)
    entry_counts = np.array([len(counts) for counts in entries])
    classes, multipliers = np.array([item for counts in entries for item in counts.items()]).T
    row_indices = np.repeat(np.arange(len(rows.y)), entry_counts[state_indices.ravel()])
    entry_indices = (np.cumsum(entry_counts) - entry_counts)[state_indices.ravel()[row_indices]] + rank_in_run(
        row_indices
    )
    y = classes[entry_indices].astype(int)
    # The multipliers include the state weights, whose class means are also in `weight_factors`.
    state_factors = divide_or_default(
        table.profile.weights.real_by_class, table.profile.population_weights.real_by_class, 1
    )
    weights = (rows.weights * (state_factors / population.weight_factors)[rows.y])[row_indices] * multipliers[
        entry_indices
    ]
    return HoldoutPredictions(rows.x[row_indices], y, weights, rows.costs[row_indices])


def _read_represented_rows(table: ProfiledTable, keys: Array) -> list[dict[int, float]]:
    """Return, for each (state hash, class index) in `keys`, the number of rows that it represents by class index."""
    hashes = create_long_frame(table.spark, imbal_hash=np.unique(keys[:, 0])).hint("broadcast")
    states = table.rows.where(IS_REAL_SQL).selectExpr(
        f"{build_state_hash_sql(table)} as imbal_hash", str(table.view.state_sql)
    )
    with track_phase(table.spark, "read the resampling state"):
        rows = table.coalesce_if_small(states.dropna().join(hashes, "imbal_hash", "left_semi")).distinct().collect()
    states_by_hash = {state_hash: RowState.from_text(text) for state_hash, text in rows}
    pairs = [(states_by_hash.get(state_hash), class_index) for state_hash, class_index in keys.tolist()]
    # The label may have been recoded since, so a recorded label is matched through the rows that still have it.
    observed = {(state.label, class_index) for state, class_index in pairs if state}
    class_indices = dict(zip(encode_labels(table.classes), range(len(table.classes)))) | dict(observed)
    if len(dict(observed)) < len(observed):  # the samplers used another label, which says nothing about these classes
        class_indices = {}
    entries = []
    for state, own_class in pairs:
        state, means = state or RowState("", 1, {"": 1}), table.mean_state_weights
        applied_factor = 1 if means is None else state.weight / means[own_class]  # it is in the row's weight already
        entries.append(counts := {own_class: 0.0})
        for label, count in state.row_counts.items():
            class_index = class_indices.get(label, own_class)
            counts[class_index] = counts.get(class_index, 0) + count / applied_factor
    return entries
