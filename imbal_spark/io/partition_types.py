"""The types of partition columns, whose values exist only as text in directory names, and pruning by them."""

import re

from pyspark.sql import types as T

from imbal_spark.errors import ImbalSparkError, check_choice
from imbal_spark.io.listing import Partition
from imbal_spark.io.slices import DATE_TEXT_PATTERN, Slice, parse_value

_TYPES_BY_NAME: dict[str, T.DataType] = {
    "string": T.StringType(),
    "int": T.IntegerType(),
    "long": T.LongType(),
    "double": T.DoubleType(),
    "date": T.DateType(),
}
_TIME_PATTERNS = {T.DateType(): r"\d{4}-\d\d-\d\d", T.TimestampType(): r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?"}


def infer_partition_schema(
    partitions: list[Partition], user_types: dict[str, str], known_types: dict[str, T.DataType]
) -> T.StructType:
    """`user_types` is `input.types`. `known_types`, by lower-case name, is used where all values are of that type."""
    fields = []
    for name in partitions[0].values if partitions else ():
        values = {value for partition in partitions if (value := partition.values[name]) is not None}
        known_type = known_types.get(name.lower())
        if name in user_types:
            check_choice(f"input.types.{name}", user_types[name], _TYPES_BY_NAME)
            data_type = _TYPES_BY_NAME[user_types[name]]
            if invalid := _find_invalid_value(values, data_type):
                raise ImbalSparkError(f"input.types.{name} is {user_types[name]}, but a partition has {invalid!r}.")
        elif known_type is not None and not _find_invalid_value(values, known_type):
            data_type = known_type
        else:
            data_type = _infer_type(values)
        fields.append(T.StructField(name, data_type))
    return T.StructType(fields)


def prune_partitions(
    partitions: list[Partition], schema: T.StructType, table_slice: Slice, time_zone: str
) -> list[Partition]:
    """Return the partitions that can hold rows of the slice. `time_zone` is that of timestamps in directory names."""
    for field in (field for field in schema if field.name in table_slice.columns):
        name, data_type = field.name, field.dataType
        texts = {partition.values[name] for partition in partitions}
        if data_type == T.StringType():
            _validate_text_values(name, {text for text in texts if text}, table_slice)
        values = {text: None if text is None else parse_value(text, data_type, time_zone) for text in texts}
        selected = {text for text, value in values.items() if table_slice.contains_value(name, value, data_type)}
        partitions = [partition for partition in partitions if partition.values[name] in selected]
    return partitions


def _validate_text_values(name: str, texts: set[str], table_slice: Slice) -> None:
    """Refuse a slice that would miss a partition because of how its value is spelled."""
    for text in sorted(texts) if name == table_slice.date_col else ():
        if not re.match(DATE_TEXT_PATTERN, text):
            raise table_slice.create_date_text_error(text)
    padded = {text.lstrip("0"): text for text in texts}
    for value in (set(map(str, table_slice.get_values(name))) - texts) & padded.keys():
        raise ImbalSparkError(
            f'The slice asks for {name} = {value}, and the directory is "{padded[value]}". Spell it that way, or set '
            f'input.types.{name} to "int".'
        )


def _find_invalid_value(values: set[str], data_type: T.DataType) -> str | None:
    for value in sorted(values):
        try:
            parse_value(value, data_type, "UTC")
        except ValueError:
            return value
    return None


def _infer_type(values: set[str]) -> T.DataType:
    """Values are numbers if that is lossless, unlike for "00123" and "7d", or if all have two digits, as months do."""
    if not values:
        return T.StringType()
    if all(re.fullmatch(r"[0-9]{2}", value) for value in values):
        return T.IntegerType()
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", value) for value in values):
        bit_count = max(int(value).bit_length() for value in values)
        return T.IntegerType() if bit_count < 32 else T.LongType() if bit_count < 64 else T.StringType()
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value) for value in values):
        is_lossless = all(str(float(value)) in (value, f"{value}.0") for value in values)
        return T.DoubleType() if is_lossless else T.StringType()
    for data_type, pattern in _TIME_PATTERNS.items():
        if all(re.fullmatch(pattern, value) for value in values) and not _find_invalid_value(values, data_type):
            return data_type
    return T.StringType()
