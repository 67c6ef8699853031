"""Generates a row between a base row and a neighbor, in Spark expressions, so that every column type stays exact."""

from functools import partial
from itertools import combinations

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array, count_row_matches
from imbal_spark.data.class_counts import ClassCounts
from imbal_spark.data.column_types import is_floating_type, is_vector_type
from imbal_spark.data.input_schema import describe_input
from imbal_spark.data.table import ProfiledTable
from imbal_spark.neighbors.search import NULL_CODE, NeighborBatch, NeighborSearch, SearchResult
from imbal_spark.runtime import sql
from imbal_spark.runtime.packed_rows import can_collect
from imbal_spark.runtime.session_capabilities import convert_array_to_vector
from imbal_spark.sampling.over_sampling.base import SyntheticRows, explode_base_rows
from imbal_spark.sampling.over_sampling.value_kinds import ValueKind, classify_values


def interpolate_rows(
    search: NeighborSearch,
    base_rows: DataFrame,
    quotas: ClassCounts,
    k: int,
    *,
    same_class: bool = True,
    votes: bool = False,
) -> SyntheticRows:
    """Generate the quota of each of `base_rows`, each row toward a random one of the base row's `k` neighbors.

    With `same_class` the neighbors are real rows of its class. A step toward another class goes at most halfway.
    With `votes`, a category is the mode among the neighbors. Every other discrete value is the base row's.
    """
    table, roles, seed, queries = search.table, search.table.roles, search.params.random_state, quotas.nonempty_strata
    references = queries if same_class else table.counts.select_classes(quotas.real.sum(axis=1, keepdims=True) > 0)
    voted, kinds = roles.categorical if votes else [], _classify_features(search)
    neighbors = search.find_neighbors(queries, references, k, same_class=same_class, keeps_values=bool(voted))
    neighbors = neighbors.materialize_rows(search.store)
    neighbor_rows = table.coalesce_if_small(table.filter_strata(search.rows, references))
    has_duplicates = not same_class or neighbors.may_have_duplicates
    if not same_class:
        used_rows = neighbors.select_rows(lambda batch: ~batch.is_present[:, 0], lambda batch: batch.is_present)
        neighbor_rows = used_rows.filter_frame(neighbor_rows)

    neighbor_lists = _build_neighbor_lists(table, neighbors, neighbor_rows, has_duplicates, voted)
    # Each operator copies its rows, and one array costs much less than many columns.
    packed_names = [name for name in kinds if _is_in_number_array(table, name) and name in table.view.sql_names]
    base_numbers = ", ".join(f"double({table.view.get_sql(name)})" for name in packed_names)
    base_rows = base_rows.withColumn("imbal_base_numbers", F.expr(f"cast(array({base_numbers}) as array<double>)"))
    rows = explode_base_rows(table, base_rows.join(neighbor_lists, "imbal_key", "inner"), quotas.total)
    draw = seed, "imbal_stratum", "imbal_synthetic_index"
    rows = rows.selectExpr(
        "*",
        f"imbal_neighbor_keys[int(pmod({sql.build_hash_sql(*draw)}, imbal_neighbor_count))] as imbal_neighbor_key",
        f"{sql.build_uniform_sql(*draw, 1)} as imbal_step",
    )
    id_cols = table.view.params.list_columns("id_col")
    names = (name for name in (*kinds, *voted) if not _is_in_number_array(table, name))
    values = {name: table.view.get_sql(name) for name in (*names, *id_cols)}
    values |= {name: f"imbal_sequence{index}" for index, name in enumerate(roles.sequences) if name in kinds}
    values = {_get_neighbor_column_name(table, name): value for name, value in values.items()}
    values |= {"imbal_neighbor_class": "imbal_class", "imbal_neighbor_numbers": "imbal_numbers"}
    neighbor_values = _select_by_key(neighbor_rows, values, has_duplicates)
    is_small = can_collect(
        min(table.counts.keep_strata(references).total, neighbors.query_count * k), search.point_width
    )
    rows = rows.join(neighbor_values.hint("broadcast" if is_small else "merge"), "imbal_neighbor_key", "inner")
    if not same_class:
        rows = rows.withColumn(
            "imbal_step", F.expr("if(imbal_neighbor_class = imbal_class, imbal_step, imbal_step / 2)")
        )
    rows, changed_columns = _assign_struct_fields(
        table, *_interpolate_features(table, rows, kinds, voted, packed_names, search.params.metric)
    )
    return SyntheticRows(rows, quotas, changed_columns, *(_get_neighbor_column_name(table, name) for name in id_cols))


def _classify_features(search: NeighborSearch) -> dict[str, list[ValueKind]]:
    """Return the kind of each number of the numeric and sequence columns, except the columns that are copied whole."""
    view, roles, (sample, _) = search.table.view, search.table.roles, search.feature_sample
    is_continuous = np.zeros(sample.shape[1], bool)
    for block in search.points.reader.cosine_blocks:
        is_continuous[block] = True
    columns, offset = {}, 0
    for name, length in (dict.fromkeys(roles.numeric, 1) | roles.sequences).items():
        indices, offset = range(offset, offset + length), offset + length
        kinds = [ValueKind.CONTINUOUS if is_continuous[i] else classify_values(sample[:, i]) for i in indices]
        if name in view.params.list_role_columns("numeric", "sequence"):
            kinds = [ValueKind.CONTINUOUS] * length
        elif isinstance(getattr(view.get_type(name), "elementType", None), T.IntegralType):  # such as token ids
            continue
        for slot in describe_input(view.fields[name]).slot_levels:
            kinds[slot] = ValueKind.DISCRETE
        if set(kinds) != {ValueKind.DISCRETE}:
            columns[name] = kinds
    return columns


def _is_in_number_array(table: ProfiledTable, name: str) -> bool:
    """Return whether `imbal_numbers` has the exact values of `name`. Spark plans that array as one column."""
    return is_floating_type(table.view.get_type(name)) and name in table.roles.numeric


def _get_neighbor_column_name(table: ProfiledTable, name: str) -> str:
    """Return the working column that has the neighbor's value of column `name`."""
    return f"imbal_neighbor_value{list(table.view.fields).index(name)}"


def _select_by_key(rows: DataFrame, values: dict[str, str], has_duplicates: bool) -> DataFrame:
    """Return `values` once for each distinct key, which is named `imbal_neighbor_key`."""
    if has_duplicates:
        first_values = [F.expr(f"first({value}) as {name}") for name, value in values.items()]
        return rows.groupBy(F.col("imbal_key").alias("imbal_neighbor_key")).agg(*first_values)
    rows = sql.add_columns_with_optimizer_barrier(rows, imbal_neighbor_key="imbal_key", **values)
    return rows.select("imbal_neighbor_key", *values)


def _build_neighbor_lists(
    table: ProfiledTable, neighbors: SearchResult, neighbor_rows: DataFrame, has_duplicates: bool, voted: list[str]
) -> DataFrame:
    """Return each base row's key, its neighbors' keys and number, and their mode of each `voted` category."""
    key_names = [f"neighbor{i}" for i in range(neighbors.k)]
    mode_names = [f"mode{i}" for i in range(len(voted))]
    summarize = partial(_summarize_neighbors, category_count=len(mode_names))
    summaries = neighbors.compute_columns(["neighbor_count", *key_names, *mode_names], summarize)
    keys, modes = ", ".join(f"imbal_{name}" for name in key_names), [f"imbal_{name}" for name in mode_names]
    lists = summaries.to_frame().selectExpr(
        "imbal_key", "imbal_neighbor_count", f"array({keys}) as imbal_neighbor_keys", *modes
    )
    if not modes:
        return summaries.packed.add_join_hint(lists)
    # Replace the rank in each mode column by the level of the neighbor at that rank.
    levels = {f"{mode}_level": table.view.get_sql(name) for mode, name in zip(modes, voted)}
    pairs = lists.selectExpr("*", "posexplode(imbal_neighbor_keys) as (imbal_rank, imbal_neighbor_key)").hint("merge")
    pairs = pairs.join(_select_by_key(neighbor_rows, levels, has_duplicates), "imbal_neighbor_key", "inner")
    aggregates = [f"first({name}) as {name}" for name in ("imbal_neighbor_count", "imbal_neighbor_keys")]
    aggregates += [f"first(if(imbal_rank = {mode}, {mode}_level, null), true) as {mode}" for mode in modes]
    return pairs.groupBy("imbal_key").agg(*map(F.expr, aggregates)).hint("merge")


def _summarize_neighbors(batch: NeighborBatch, category_count: int) -> Array:
    """Return the neighbor count, the neighbor keys, and for each category the lowest rank that has the mode, or -1.

    A row with no neighbor is its own neighbor, and so is copied.
    """
    is_same_class, mode_ranks = batch.is_present & ~batch.is_other_class, []
    for codes in batch.get_category_codes(category_count) if category_count else ():
        vote_counts = count_row_matches(codes, is_same_class & (codes != NULL_CODE))
        mode_ranks.append(np.where(vote_counts.any(axis=1), vote_counts.argmax(axis=1), -1))
    keys = np.where(batch.is_present, batch.neighbor_keys, batch.query_keys[:, None])
    return np.column_stack([np.maximum(batch.is_present.sum(axis=1), 1), keys, *mode_ranks])


def _interpolate_features(
    table: ProfiledTable,
    rows: DataFrame,
    kinds: dict[str, list[ValueKind]],
    voted: list[str],
    packed_names: list[str],
    metric: str,
) -> tuple[DataFrame, dict[str, str]]:
    """Return `rows` and the SQL of each changed feature. Where either parent is null, the value is the base row's.

    `imbal_base_numbers` has the base row's values of `packed_names`.
    """
    view, values, packed_indices = table.view, {}, {name: index for index, name in enumerate(packed_names)}
    parents = {name: (view.get_sql(name), _get_neighbor_column_name(table, name)) for name in (*kinds, *voted)}
    for index, name in enumerate(table.roles.numeric):
        if name in kinds:
            base, neighbor = parents[name]
            if name in packed_indices:
                base = f"imbal_base_numbers[{packed_indices[name]}]"
                base = base if view.fields[name].field.nullable else f"coalesce({base}, 0D)"
                base = f"cast({base} as {view.get_type(name).simpleString()})"
            neighbor = f"imbal_neighbor_numbers[{index}]" if _is_in_number_array(table, name) else neighbor
            values[name] = _build_interpolation_sql(base, neighbor, view.get_type(name), kinds[name][0])
    for index, name in enumerate(voted):
        base, neighbor = parents[name]
        values[name] = f"coalesce(if(isnull({base}) or isnull({neighbor}), null, imbal_mode{index}), {base})"
    for index, name in enumerate(table.roles.sequences):
        if name in kinds:
            sequence, (base, neighbor) = f"imbal_sequence{index}", parents[name]
            rows = _interpolate_sequence(rows, sequence, neighbor, view.get_type(name), kinds[name], metric == "cosine")
            values[name] = f"coalesce({sequence}_result, {base})"
    return rows, values


def _interpolate_sequence(
    rows: DataFrame, start: str, end: str, data_type: T.DataType, kinds: list[ValueKind], keeps_norm: bool
) -> DataFrame:
    """Add the column `{start}_result`. With `keeps_norm`, its norm is interpolated between those of its parents."""
    element_type, result = getattr(data_type, "elementType", T.DoubleType()), f"{start}_result"

    def build_element_sql(value: str) -> str:
        """Spark cannot infer that an element is never null."""
        is_nullable = getattr(data_type, "containsNull", True)
        return value if is_nullable else f"coalesce({value}, cast(0 as {element_type.simpleString()}))"

    def build_norm_sql(array: str) -> str:
        return f"sqrt(aggregate({array}, 0D, (total, a) -> total + nanvl(coalesce(double(a) * a, 0D), 0D)))"

    if set(kinds) == {ValueKind.CONTINUOUS}:
        array = (
            f"zip_with({start}, {end}, (a, b) -> {build_element_sql(_build_interpolation_sql('a', 'b', element_type))})"
        )
    else:
        cases = (
            f"when {kind:d} then {_build_interpolation_sql('a', f'{end}[i]', element_type, kind)}" for kind in ValueKind
        )
        element = build_element_sql(f"case {sql.build_lookup_sql(np.array(kinds), 'i')} {' '.join(cases)} end")
        array = f"transform({start}, (a, i) -> {element})"
    rows = rows.withColumn(result, F.expr(array))
    if keeps_norm:
        norm = f"(1 - imbal_step) * {build_norm_sql(start)} + imbal_step * {build_norm_sql(end)}"
        factor = f"coalesce(try_divide({norm}, {build_norm_sql(result)}), 1D)"
        rows = sql.add_columns_with_optimizer_barrier(rows, **{f"{start}_factor": factor})
        element = build_element_sql(f"try_cast(a * {start}_factor as {element_type.simpleString()})")
        rows = rows.withColumn(result, F.expr(f"transform({result}, a -> {element})"))
    if is_vector_type(data_type):
        has_parents = F.expr(f"isnotnull({start}) and isnotnull({end})")
        rows = rows.withColumn(result, F.when(has_parents, convert_array_to_vector(F.col(result))))
    return rows


def _assign_struct_fields(
    table: ProfiledTable, rows: DataFrame, values: dict[str, str]
) -> tuple[DataFrame, dict[str, str]]:
    """Replace the `values` of fields by those of the struct columns that contain them."""
    view, columns = table.view, {name: value for name, value in values.items() if name in table.view.sql_names}
    structs: dict[str, Column] = {}
    for name in (name for name in values if name not in columns):
        (column, *field_names), field, value = view.fields[name].path, view.fields[name].field, F.expr(values[name])
        # Spark cannot infer that a new value is never null. A number gets a default, and any other field is copied.
        chain = [
            nested.field for nested in view.fields.values() if nested.path == (column, *field_names)[: len(nested.path)]
        ]
        required = (inner for outer, inner in combinations(chain, 2) if outer.nullable and not inner.nullable)
        if any(not isinstance(inner.dataType, T.NumericType) for inner in required):
            continue
        if not field.nullable and isinstance(field.dataType, T.NumericType):
            value = F.coalesce(value, F.lit(0).cast(field.dataType))
        path = ".".join(map(sql.quote_identifier, field_names))
        structs[column] = structs.get(column, view.get_column(column)).withField(path, value)
    names = {column: f"imbal_struct{index}" for index, column in enumerate(structs)}
    return rows.withColumns({names[c]: struct for c, struct in structs.items()}) if structs else rows, columns | names


def _build_interpolation_sql(
    start: str, end: str, data_type: T.DataType, kind: ValueKind = ValueKind.CONTINUOUS
) -> str:
    """Return SQL for `start + imbal_step * (end - start)` in `data_type`, or for `start` if either is missing."""
    if kind == ValueKind.DISCRETE:
        return start
    type_name, rounding = data_type.simpleString(), "rint" * (kind == ValueKind.WHOLE)
    if isinstance(data_type, T.IntegralType):
        value = f"cast({start} + bigint(rint(imbal_step * try_subtract(bigint({end}), {start}))) as {type_name})"
    elif isinstance(data_type, T.DecimalType):
        wider_type = f"decimal({min(data_type.precision + 1, 38)}, {data_type.scale})"
        offset = f"try_cast({rounding}(imbal_step * (double({end}) - double({start}))) as {wider_type})"
        unclipped = f"try_cast({start} + {offset} as {type_name})"
        clipped = f"least(greatest({unclipped}, least({start}, {end})), greatest({start}, {end}))"
        value = f"if(isnull({unclipped}), null, {clipped})"
    else:
        value = f"nanvl(cast({start} + {rounding}(imbal_step * (double({end}) - {start})) as {type_name}), {start})"
    return f"coalesce({value}, {start})"
