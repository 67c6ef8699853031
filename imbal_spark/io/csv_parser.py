"""Split one CSV file into cells with the strict `csv.reader`. Its first lines give the dialect and the header."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import chain, compress, filterfalse, product, repeat
from math import inf
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imbal_spark.arrays import Array
from imbal_spark.errors import ImbalSparkError
from imbal_spark.io.csv_types import is_value

MAX_COLUMNS, MAX_ROW_CHARACTERS, BLOCK_CHARACTERS, SAMPLE_LINES = 5000, 2_000_000, 2_000_000, 2000
# Unicode noncharacters, for the separator (`csv` takes one character), a quoted empty cell, and an unset option.
_DELIMITER, _EMPTY, _UNUSED = _MARKERS = "\ufdd0", "\ufdd1", "\ufdd2"
_ADVICE = "Fix the file, or set input.options.sep, .quote, .escape or .skipRows."
_Rows = dict[int, tuple[str, ...]]  # by last line number


class Dialect(NamedTuple):
    sep: str
    quote: str
    escape: str
    comment: str
    is_spaced: bool = True  # whether spaces at the start of a cell are skipped
    marks_empty: bool = False  # whether a quoted empty cell differs from null


def _parse_lines(lines: list[str], dialect: Dialect) -> _Rows:
    """Parse up to the first row that is malformed, incomplete or too long."""
    sep, quote, escape, comment, is_spaced, marks_empty = dialect
    too_long = np.flatnonzero(_count_lengths(lines) > MAX_ROW_CHARACTERS)
    text = "".join(lines[: too_long.min(initial=len(lines))]).replace(sep, _DELIMITER)
    if comment in text or (escape != quote and escape in text) or (marks_empty and quote * 2 in text):
        text = _normalize_tokens(text, dialect)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=_DELIMITER, quotechar=quote, skipinitialspace=is_spaced, strict=True)
    # Built-in iterators keep the loop over rows in C. A blank line parses as (), which is less than any other row.
    cells, line_numbers = map(max, map(tuple, reader), repeat(("",))), map(attrgetter("line_num"), repeat(reader))
    rows: _Rows = {}
    with suppress(csv.Error):
        rows.update(map(itemgetter(1, 0), zip(cells, line_numbers)))
    return rows


def _normalize_tokens(text: str, dialect: Dialect) -> str:
    """`csv` has no comments and no null, and its `escapechar` would also drop the backslash of C:\\temp."""
    quote, escape, comment = map(re.escape, (dialect.quote, dialect.escape, dialect.comment))
    escaped, empty_cell = re.compile(f"{escape}([{escape}{quote}])"), dialect.quote * 2
    cell = f"{' *' * dialect.is_spaced}{quote}(?:{escaped.pattern}|{quote * 2}|[^{quote}])*+{quote}?"

    def normalize_token(token: re.Match[str]) -> str:
        if dialect.marks_empty and token[0] == empty_cell:
            return _EMPTY
        return escaped.sub(lambda pair: pair[1].replace(dialect.quote, empty_cell), token["cell"] or " ")

    return re.sub(rf"(?<![^\r\n]){comment}[^\r\n]*|(?<![^{_DELIMITER}\r\n])(?P<cell>{cell})", normalize_token, text)


class CsvFile:
    """The file whose bytes are `chunks`. With `recorded_names`, a job wrote it, so nothing is detected or skipped."""

    def __init__(self, path: str, chunks: Iterable[bytes], options: dict[str, str], recorded_names: list[str]) -> None:
        self.path, self.options, self.is_recorded = path, options, bool(recorded_names)
        self.names, self.line_count = recorded_names, 0
        blocks = (io.StringIO(text, newline="").readlines() for text in self._decode_blocks(chunks))
        lines, skip_count = next(blocks), int(options.get("skipRows", 0))
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
        lines[:skip_count] = ["\n"] * skip_count
        if self.is_recorded:
            marks_empty = options.get("quoteAll") != "true" or "nullValue" in options  # else null is written as ""
            self.dialect = Dialect(options["sep"], options["quote"], options["escape"], _UNUSED, False, marks_empty)
            if options["header"] == "true":
                self.line_count, row = min(_parse_lines(lines[:SAMPLE_LINES], self.dialect).items(), default=(0, ()))
                self.names = [name.replace(_DELIMITER, options["sep"]) for name in row]
        else:
            self._find_header(lines, self._detect_dialect(lines[:SAMPLE_LINES]))
        self.blocks = chain([lines[self.line_count :]], blocks)

    def _decode_blocks(self, chunks: Iterable[bytes]) -> Iterator[str]:
        """Yield whole lines, about `BLOCK_CHARACTERS` at a time. A line that exceeds the limit is cut."""
        encoding, text = self.options.get("encoding", "UTF-8"), ""
        block = re.compile(rf"(?s).{{{BLOCK_CHARACTERS}}}([^\r\n]*+(\r?\n|\r(?=.))|.{{{MAX_ROW_CHARACTERS + 2}}})")
        try:
            # Never finalized: Spark terminates the last line with a byte that is no character in UTF-16.
            for chunk in map(codecs.getincrementaldecoder(encoding)().decode, chunks):
                if any(marker in chunk for marker in _MARKERS) or ("\0" in chunk and not self.is_recorded):
                    raise UnicodeError("it contains NUL or a noncharacter")
                text += chunk
                while match := block.match(text):
                    yield match[0]
                    text = text[match.end() :]
        except UnicodeError as error:
            advice = "Save it as UTF-8, or set input.options.encoding, for example to ISO-8859-1 or UTF-16."
            raise ImbalSparkError(f"{self.path} is not {encoding} text: {error}. {advice}") from None
        yield text

    def _detect_dialect(self, lines: list[str]) -> _Rows:
        """Choose the dialect under which most rows have one width, and return those rows."""
        options, sample = self.options, "".join(lines)
        rest, single_quoted = re.subn(r"(?<![^,;\t|\n])'[^'\n]*'(?![^,;\t|\r\n])", "", sample)
        quote = options.get("quote", "'" if single_quoted and not set("'\"") & set(rest) else '"') or _UNUSED
        separators = [options["sep"]] if "sep" in options else [sep for sep in "\x01\t;,|" if sep in sample] or [","]
        candidates = product(separators, [quote], options.get("escape") or (quote, "\\"))
        dialects = [Dialect(*candidate, options.get("comment") or _UNUSED) for candidate in candidates]
        rows = {dialect: _drop_blank_rows(_parse_lines(lines, dialect)) for dialect in dialects}
        widths = {key: Counter(len(row) for row in rows[key].values() if len(row) > 1) for key in rows}
        margins = {key: 2 * max(widths[key].values(), default=-inf) - len(rows[key]) for key in rows}
        self.dialect = best = max(rows, key=lambda key: (margins[key], widths[key].total()))
        self.width = max(widths[best], key=widths[best].__getitem__, default=1)
        if not 2 <= self.width <= MAX_COLUMNS:
            cause = f"does not have 2 to {MAX_COLUMNS:,} columns" if sample.strip() else "is empty"
            raise ImbalSparkError(f"{self.path} {cause}. It starts with {sample.strip()[:80]!r}. {_ADVICE}")
        return rows[best]

    def _find_header(self, lines: list[str], numbered_rows: _Rows) -> None:
        sep, header = self.dialect.sep, self.options.get("header")
        rows = [[cell.replace(_DELIMITER, sep).strip() for cell in row] for row in numbered_rows.values()]
        start = next((index for index, row in enumerate(rows) if not _is_title(row, self.width)), 0)
        if header == "false" or not _has_header(rows[start:]):
            start = 0  # titles occur only above a header
        has_header = header == "true" if header else _has_header(rows[start:])
        line_number = list(numbered_rows)[start]
        first_line = lines[line_number - 1].rstrip("\r\n")
        is_spaced = 0 < first_line.count(sep + " ") == first_line[:-1].count(sep)
        is_spaced = self.options.get("ignoreLeadingWhiteSpace", str(is_spaced).lower()) == "true"
        self.dialect = self.dialect._replace(is_spaced=is_spaced)
        self.names = [name if has_header and name else f"_c{index}" for index, name in enumerate(rows[start])]
        self.line_count = line_number if has_header else 0
        row = _parse_lines(lines[: self.line_count], self.dialect).get(line_number, ("",))
        self.header_rows = [row, ("\ufeff" + row[0], *row[1:])]  # as they recur in concatenated files
        self.header_is_guessed = not header and not any(map(is_value, filter(None, chain(*rows))))

    def read_columns(self) -> Iterator[list[pa.Array]]:
        """Yield the columns of each block as string arrays. Empty cells are null."""
        lines: list[str] = []
        for block in self.blocks:
            lines += block
            rows = _parse_lines(lines, self.dialect)
            cells = pa.array(list(chain.from_iterable(self._select_data_rows(rows, lines))), pa.string())
            cells = pc.if_else(pc.is_in(cells, pa.array(["", self.options.get("nullValue", "")])), None, cells)
            cells = pc.replace_substring(cells, _DELIMITER, self.dialect.sep)
            if self.is_recorded:  # Spark also writes `lineSep` for a line feed inside a cell
                cells = pc.replace_substring(pc.replace_substring(cells, _EMPTY, ""), self.options["lineSep"], "\n")
            yield list(map(cells.take, np.arange(len(cells)).reshape(-1, len(self.names)).T))
            self.line_count += (line_count := max(rows, default=0))
            lines = lines[line_count:]  # a row that continues in the next block, or a malformed one
            if sum(map(len, lines)) > MAX_ROW_CHARACTERS:
                break
        if lines:
            cause = f"has an unclosed or stray quote, or starts a row of over {MAX_ROW_CHARACTERS:,} characters"
            raise self._build_line_error(lines, 1, cause)

    def _select_data_rows(self, rows: _Rows, lines: list[str]) -> Iterable[tuple[str, ...]]:
        rows = rows if self.is_recorded else _drop_blank_rows(rows)
        for index in np.flatnonzero(_count_lengths(rows.values()) != len(self.names)):
            cause = f"does not have {len(self.names)} cells separated by {self.dialect.sep!r}"
            raise self._build_line_error(lines, list(rows)[index], cause)
        if self.is_recorded:
            return rows.values()
        data_rows = list(filterfalse(self.header_rows.__contains__, rows.values()))
        if self.header_is_guessed and len(data_rows) < len(rows):
            raise ImbalSparkError(
                f"The first row of {self.path} recurs among the others, so it may not be a header. "
                "Set input.options.header to true or false."
            )
        return data_rows

    def _build_line_error(self, lines: list[str], number: int, cause: str) -> ImbalSparkError:
        text = lines[number - 1][:80].rstrip("\r\n")
        return ImbalSparkError(f"In {self.path}, line {self.line_count + number:,} {cause}: {text!r}. {_ADVICE}")


def _drop_blank_rows(rows: _Rows) -> _Rows:
    return dict(compress(rows.items(), map(str.strip, map("".join, rows.values()), repeat(" \t\x1a"))))


def _count_lengths(items: Iterable[Sized]) -> Array:
    return np.fromiter(map(len, items), np.int64)


def _is_title(row: list[str], width: int) -> bool:
    """A title is a `# remark` or a nearly empty row, which a spreadsheet may have padded to the table's width."""
    is_remark = row[0].startswith("# " if len(row) == width else "#")
    return is_remark or (bool(row[0]) and sum(map(bool, row)) <= max(1, (width - 1) // 2))


def _has_header(rows: list[list[str]]) -> bool:
    """A header has no number or date, or has text above a column of them, or is pandas' default 0, 1, 2, ..."""
    names = [name for name in rows[0] if name]
    above_values = [name for name, *cells in zip(*rows) if any(cells) and all(map(is_value, cells))]
    is_numbered = len(rows[0]) > 2 and names == [str(index) for index in range(len(rows[0]) - (not rows[0][0]))]
    return is_numbered or not any(map(is_value, names)) or not all(map(is_value, above_values))
