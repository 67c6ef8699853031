"""The rows that a run reads and replaces. A slice's values become typed literals, never SQL text."""

import datetime as dt
from dataclasses import dataclass, field
from decimal import Decimal
from functools import reduce
from operator import and_, or_
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from imbal_spark.data.column_types import get_column_type
from imbal_spark.errors import ImbalSparkError, MissingInputError, check_integer
from imbal_spark.runtime import sql
from imbal_spark.runtime.spark_errors import logger

DATE_TEXT_PATTERN = r"^\d{4}(-\d\d-\d\d|\d{4})"
_MAX_DAYS, _MAX_LISTED_DATES = 36_500, 14
_AFTER_ANY_TIME = "~"  # sorts after every character that can follow the date in a timestamp


@dataclass(frozen=True, kw_only=True)
class Slice:
    """The field names are config keys."""

    date_col: str | None = None
    run_date: str | dt.date | None = None
    days: int = 1  # ending with the run date
    start_date: str | dt.date | None = None  # with `end_date`, the run dates of a backfill
    end_date: str | dt.date | None = None
    allow_missing_days: bool = False
    time_zone: str = "UTC"  # in which a day starts, and in which a time with no offset is read
    where: dict[str, Any] = field(default_factory=dict)  # a value, or a list of values, for each column

    def validate_config(self) -> None:
        check_integer("slice.days", self.days, 1, _MAX_DAYS)
        if self.start_date or self.end_date:
            if self.run_date or not (self.start_date and self.end_date and self.date_col):
                raise ImbalSparkError("A backfill needs --date-col, --start-date and --end-date, and no --run-date.")
            self.list_run_dates()
        elif bool(self.date_col) != bool(self.run_date) or (self.days > 1 and not self.date_col):
            raise ImbalSparkError("A slice by date needs both --date-col and --run-date.")
        if self.run_date:
            self._get_date_range()
        load_time_zone(self.time_zone)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.date_col]), *self.where]))

    def list_run_dates(self) -> list[dt.date]:
        """Return the dates of a backfill."""
        start, end = _parse_date(self.start_date, "start date"), _parse_date(self.end_date, "end date")
        if not 0 <= (end - start).days < _MAX_DAYS:
            raise ImbalSparkError(
                f"The end date {end} must be from 0 to {_MAX_DAYS:,} days after the start date {start}."
            )
        return _list_dates(start, end)

    def require_rows(self, df: DataFrame, source: object) -> list[dt.date]:
        """Refuse the slice's rows `df` if there are none, or if a date is missing after the first that has rows.

        Return the dates without rows. Those before the first precede the table, so they are not late.
        """
        present: set[str] = set()
        if self.days > 1:
            column, data_type = sql.get_column(str(self.date_col)), df.schema[str(self.date_col)].dataType
            if data_type == T.TimestampType():
                day_number = F.floor(F.unix_seconds(F.from_utc_timestamp(column, self.time_zone)) / 86_400)
                column = F.date_from_unix_date(day_number.cast("int"))
            digits = F.translate(column.cast("string"), "-", "").substr(1, 8)
            present = {row[0] for row in df.select(digits).distinct().collect()}
        if not present and df.isEmpty():
            raise self.create_missing_error(source)
        missing = (
            [day for day in _list_dates(*self._get_date_range()) if f"{day:%Y%m%d}" not in present] if present else []
        )
        late = [day for day in missing if f"{day:%Y%m%d}" > min(present)]
        if late and not self.allow_missing_days:
            raise MissingInputError(
                f"{source} has no rows for {format_dates(late)}. Run again when they have arrived, or pass "
                "--allow-missing-days."
            )
        return missing

    def get_values(self, name: str) -> list[Any]:
        return values if isinstance(values := self.where.get(name, []), list) else [values]

    def __str__(self) -> str:
        terms = [f"{name} = {value!r}" for name, value in self.where.items()]
        if self.date_col:
            first_day, last_day = self._get_date_range()
            terms.insert(0, f"{self.date_col} from {first_day} to {last_day}")
        return ", ".join(terms) or "the whole table"

    def build_condition(self, schema: T.StructType) -> Column:
        """Return the predicate for rows in the slice. It is null where a slice column is null."""
        terms = []
        for name in self.columns:
            column, data_type = sql.get_column(name), get_column_type(schema, name, "column of the slice:")
            if name == self.date_col:
                ranges = [
                    (column >= _build_literal(start, data_type)) & (column < _build_literal(end, data_type))
                    for start, end in self._list_ranges(data_type)
                ]
                terms.append(reduce(or_, ranges))
            if name in self.where:
                values = (self._parse_value(value, name, data_type) for value in self.get_values(name))
                terms.append(column.isin(*(_build_literal(value, data_type) for value in values)))
        return reduce(and_, terms) if terms else F.lit(True)

    def build_complement(self, schema: T.StructType) -> Column:
        """Return the predicate for rows outside the slice."""
        return ~F.coalesce(self.build_condition(schema), F.lit(False))

    def filter_rows(self, df: DataFrame) -> DataFrame:
        return df.where(self.build_condition(df.schema)) if self.columns else df

    def contains_value(self, name: str, value: Any, data_type: T.DataType) -> bool:
        """Evaluate the slice's condition on column `name` for one result of `parse_value`, or None."""
        if name == self.date_col and (
            value is None or not any(start <= value < end for start, end in self._list_ranges(data_type))
        ):
            return False
        return name not in self.where or any(
            value == self._parse_value(given, name, data_type) for given in self.get_values(name)
        )

    def validate_date_text(self, df: DataFrame) -> None:
        """Refuse a text `date_col` with a value in another form, because no run date would select its rows."""
        if self.date_col and isinstance(
            get_column_type(df.schema, self.date_col, "column of the slice:"), T.StringType
        ):
            column = sql.get_column(self.date_col)
            if row := df.where((column != "") & ~column.rlike(DATE_TEXT_PATTERN)).select(column).head():
                raise self.create_date_text_error(row[0])

    def warn_of_time_zone(self, df: DataFrame) -> None:
        """Spark's own queries would put the boundaries of a day elsewhere than the slice does."""
        if self.date_col and self.time_zone == "UTC" and df.schema[self.date_col].dataType == T.TimestampType():
            session_zone = df.sparkSession.conf.get("spark.sql.session.timeZone")
            if session_zone not in ("UTC", "Etc/UTC", "GMT"):
                logger.warning(
                    f'Days of "{self.date_col}" are in UTC. For the session\'s, pass --time-zone {session_zone}.'
                )

    def create_missing_error(self, source: object) -> ImbalSparkError:
        if not self.date_col:
            return ImbalSparkError(f"{source} has no rows for {self}. Check the slice.")
        return MissingInputError(f"{source} has no rows for {self}. Check the slice, or run again when they arrive.")

    def create_date_text_error(self, value: str) -> ImbalSparkError:
        return ImbalSparkError(
            f'The date column "{self.date_col}" holds {value!r}. As text, dates must start with yyyy-mm-dd or '
            f"yyyymmdd. Convert the column to a date, or select rows with --where {self.date_col}=VALUE."
        )

    def _get_date_range(self) -> tuple[dt.date, dt.date]:
        last_day = _parse_date(self.run_date, "run date")
        return last_day - dt.timedelta(self.days - 1), last_day

    def _list_ranges(self, data_type: T.DataType) -> list[tuple[Any, Any]]:
        """Return the half-open ranges of `date_col` values that are in the slice."""
        first_day, last_day = self._get_date_range()
        if isinstance(data_type, T.StringType):
            # Within one year, no yyyymmdd text sorts between two yyyy-mm-dd texts, or the reverse.
            years = range(first_day.year, last_day.year + 1)
            spans = [(max(first_day, dt.date(year, 1, 1)), min(last_day, dt.date(year, 12, 31))) for year in years]
            forms = ("%Y-%m-%d", "%Y%m%d")
            return [(f"{start:{form}}", f"{end:{form}}{_AFTER_ANY_TIME}") for start, end in spans for form in forms]
        form = "%Y%m%d" if isinstance(data_type, T.IntegerType | T.LongType) else "%Y-%m-%d"
        start, end = (
            self._parse_value(f"{day:{form}}", str(self.date_col), data_type)
            for day in (first_day, last_day + dt.timedelta(1))
        )
        return [(start, end)]

    def _parse_value(self, value: Any, name: str, data_type: T.DataType) -> Any:
        try:
            return parse_value(str(value), data_type, self.time_zone)
        except ValueError:
            raise ImbalSparkError(
                f'The slice compares "{name}", of type {data_type.simpleString()}, with {str(value)!r}. '
                "Give a value of that type."
            ) from None


def _parse_date(value: object, name: str) -> dt.date:
    try:
        return dt.date.fromisoformat(str(value))
    except ValueError:
        raise ImbalSparkError(f"The {name} {value!r} is not a date. Write it as 2024-01-31.") from None


def _list_dates(first_day: dt.date, last_day: dt.date) -> list[dt.date]:
    return [first_day + dt.timedelta(offset) for offset in range((last_day - first_day).days + 1)]


def format_dates(dates: list[dt.date]) -> str:
    omitted_count = len(dates) - _MAX_LISTED_DATES
    return ", ".join(map(str, dates[:_MAX_LISTED_DATES])) + f" and {omitted_count:,} later dates" * (omitted_count > 0)


def load_time_zone(name: str) -> dt.tzinfo:
    try:
        if name.startswith(("+", "-")):
            return dt.datetime.strptime(name, "%z").tzinfo or dt.UTC
        return dt.UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError):
        raise ImbalSparkError(f"Unknown time zone {name!r}. Give a name such as Europe/Berlin, or +01:00.") from None


def parse_value(text: str, data_type: T.DataType, time_zone: str) -> Any:
    """Convert the text of a slice value or a partition value to Python. Raises ValueError if it is of another type."""
    try:
        match data_type:
            case T.StringType():
                return text
            case T.IntegralType():
                return int(text)
            case T.FractionalType():
                return Decimal(text)
            case T.BooleanType():
                return {"true": True, "false": False}[text.lower()]
            case T.DateType():
                return dt.date.fromisoformat(text)
            case T.TimestampNTZType():
                return dt.datetime.fromisoformat(text).replace(tzinfo=None)
            case T.TimestampType():
                time = dt.datetime.fromisoformat(text)
                return time if time.tzinfo else time.replace(tzinfo=load_time_zone(time_zone))
    except (KeyError, ArithmeticError):
        pass
    raise ValueError(text)


def _build_literal(value: Any, data_type: T.DataType) -> Column:
    return F.lit(value.isoformat() if isinstance(value, dt.datetime) else value).cast(data_type)
