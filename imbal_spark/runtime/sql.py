"""SQL fragments. They contain quoted column names and the package's own constants, never a user's raw values.

Every working column has the prefix `imbal_`, so that it cannot collide with a user's column.
"""

import json
import re
from collections.abc import Iterable

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.arrays import Array

NAN = "double('nan')"
_NULL_FLOAT = "1.2345678987654321E-300D"  # hashed instead of a null


def get_column(name: str | Column) -> Column:
    """Return the column with the literal `name`, which may contain dots and backticks."""
    return F.col(quote_identifier(name)) if isinstance(name, str) else name


def quote_identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def build_hash_arguments(columns: Iterable[tuple[str, T.DataType]]) -> list[str]:
    """Return arguments for xxhash64 that distinguish all values of `columns`. It skips nulls and rejects maps."""
    arguments, float_values = [], []
    for name, data_type in columns:
        if isinstance(data_type, T.DoubleType | T.FloatType):
            float_values.append(f"coalesce({name}, {_NULL_FLOAT})")
        elif isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.NumericType):
            arguments += build_array_hash_arguments(name)
        elif re.search(r"(^|[<:,])geo(metry|graphy)\(", data_type.simpleString()):  # it has no hash and no text form
            arguments += [f"st_asbinary({name})"] * isinstance(data_type, T.AtomicType) + [f"isnull({name})"]
        else:
            is_hashable = not re.search(r"(^|[<:,])(map<|variant\b)", data_type.simpleString())
            # The text of a nested value shows the positions of its nulls, but not the boundaries of its strings.
            needs_text = not (is_hashable and isinstance(data_type, T.AtomicType))
            arguments += [name] * is_hashable + [f"cast({name} as string)"] * needs_text + [f"isnull({name})"]
    # An array compiles to a loop. With separate arguments, a wide table exceeds the JIT compiler's method size limit.
    return [*arguments, f"array({', '.join(float_values)})"] if float_values else arguments


def build_array_hash_arguments(name: str) -> list[str]:
    # array_contains returns null exactly when the array has a null element and no match.
    has_null_element = f"isnull(array_contains({name}, double('inf')))"
    return [name, f"isnull({name})", f"if({has_null_element}, cast({name} as string), '')"]


def build_hash_sql(*arguments: str | int) -> str:
    return f"xxhash64({', '.join(map(str, arguments))})"


def build_uniform_sql(*arguments: str | int) -> str:
    """Return SQL for a number in [0, 1) that depends on `arguments` only, and so on no partitioning or retry."""
    return f"(shiftrightunsigned({build_hash_sql(*arguments)}, 11) * {2.0**-53}D)"


def build_in_sql(expression: str, values: Iterable[int]) -> str:
    literals = ", ".join(str(int(value)) for value in values)
    return f"{expression} in ({literals})" if literals else "false"


def build_lookup_sql(values: Array, index: str = "imbal_stratum") -> str:
    """Return SQL for `values.ravel()[index]`."""
    return f"{build_array_sql(values)}[cast({index} as int)]"


def build_array_sql(values: Array) -> str:
    """Return SQL for `values.ravel()`. Strings in `values` must be URL-encoded.

    Spark folds the JSON into one constant, whereas a long `array(...)` is slow to parse.
    """
    element_type = {"f": "double", "b": "boolean", "U": "string"}.get(values.dtype.kind, "long")
    return f"from_json('{json.dumps(values.ravel().tolist())}', 'array<{element_type}>')"


def add_columns_with_optimizer_barrier(df: DataFrame, **columns: str) -> DataFrame:
    """Add `columns`, given as SQL, in a generator that the optimizer cannot inspect.

    It would otherwise keep "key = hash(all columns)" as a constraint, and copy that for each subset of the columns
    that a later step renames.
    """
    fields = ", ".join(f"'{name}', {value}" for name, value in columns.items())
    return df.selectExpr("*", f"inline(array(named_struct({fields})))")
