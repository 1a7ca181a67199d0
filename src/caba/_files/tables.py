"""The one reader of users' tables: CSV, TSV, JSON Lines, Parquet and xlsx.

It finds the separator, the decimal mark and the header, and refuses a file whose shape is in doubt. What
the columns mean, and which values may be missing, is left to the caller.
"""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from caba._errors import InputError, some, unreadable
from caba._files import limits
from caba._files.records import bounded_lines, parse_record, text_lines

LINE = "__line__"
"""The added column that holds each row's line or row number in the file, from 1."""

# A tie goes to the earlier one, since commas also turn up inside numbers and text.
_SEPARATORS = "\t;|,"
_HEAD_ROWS = 100
# Not 1,234, whose comma may group thousands.
_COMMA_DECIMAL = r"[-+]?(?:(?:0|\d{4,}),\d+|\d+,(?:\d{1,2}|\d{4,})|\d+,\d+[eE][-+]?\d+)"
_DOT_GROUPED = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A table with its header found and its empty rows removed.

    Attributes:
        path: The file.
        rows: Its columns, and `LINE`. Delimited text is read as strings, so that an id like 007 survives.
            CSV and Parquet can be streamed with `collect_batches`.
        separator: The separator of delimited text, otherwise None.
        decimal: The decimal mark of numbers stored as text.
        headed: False if the first row is all numbers. The columns are then named "0", "1", ...
    """

    path: Path
    rows: pl.LazyFrame
    separator: str | None = None
    decimal: str = "."
    headed: bool = True

    @property
    def columns(self) -> list[str]:
        """The file's own columns. One with no name, such as an exported index, is named "(column N)"."""
        return [name for name in self.rows.collect_schema().names() if name != LINE]

    def find(self, name: str) -> str | None:
        """The column of that name in any letter case."""
        return next((column for column in self.columns if column.casefold() == name.casefold()), None)

    def number(self, column: str) -> pl.Expr:
        """A column as Float64, null where a value is not a number."""
        values, kind = pl.selectors.by_name(column).as_expr(), self.rows.collect_schema()[column]
        if kind.is_numeric() or kind == pl.Boolean:
            return values.cast(pl.Float64)
        if kind.is_nested() or kind == pl.Binary:
            return pl.when(values.is_null()).then(pl.lit(None, pl.Float64)).alias(column)
        text = values.cast(pl.String).str.strip_chars()
        if self.decimal == ",":
            # Beside decimal commas, 1.234 may be a thousand or so.
            text = pl.when(~text.str.contains(_DOT_GROUPED)).then(text.str.replace(",", ".", literal=True))
        return text.cast(pl.Float64, strict=False)


def scan_table(path: Path) -> Table:
    """Open a table, by its suffix.

    Raises:
        InputError: The file is missing, empty, damaged or not UTF-8, or has ragged rows or repeated names.
    """
    scan = _SCANNERS.get(path.suffix.lower())
    if scan is None:
        raise InputError(f"{path}: not a kind of table that caba reads. Save it as {', '.join(_SCANNERS)}.")
    try:
        if (size := path.stat().st_size) == 0:
            raise _empty(path)
        limits.require_size(path, size, limits.MOST_FEATURE_BYTES)
        with collecting(path):
            return scan(path)
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").') from error


@contextmanager
def collecting(source: object) -> Iterator[None]:
    """Report what polars finds wrong with a table. Rows are read lazily, so that can come late."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, UnicodeEncodeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{source}: not a readable table ({cause}). Export it again.") from error


def _empty(path: Path) -> InputError:
    return InputError(f"{path}: the table has no rows. Check that the export finished.")


def _require_narrow(path: Path, columns: int) -> None:
    if columns > limits.MOST_COLUMNS:
        raise InputError(
            f"{path}: it has more than {limits.MOST_COLUMNS:,} columns, the limit. Save features as .npy."
        )


def _extent(cells: Sequence[str]) -> int:
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _all_numbers(cells: Sequence[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in _filled(cells))


def _find_header(head: Sequence[Sequence[str]]) -> tuple[int, list[str], bool]:
    """Where the table starts below any titles, its column names, and whether that row is a header."""
    usual = Counter(_extent(row) for row in reversed(head)).most_common(1)[0][0]

    def is_title(row: Sequence[str], below: Sequence[str]) -> bool:
        # Two words above rows of numbers are more likely a header that lacks a name.
        words = 1 if _all_numbers(below) else 2
        comment = row[0].startswith("#") and _extent(row) != usual
        return comment or (_extent(row) < usual and len(_filled(row)) <= words and not _all_numbers(row))

    start = next((n for n in range(len(head) - 1) if not is_title(head[n], head[n + 1])), len(head) - 1)
    first = head[start][: _extent(head[start])]
    counting = [str(n) for n in range(len(first))]
    # pandas heads unnamed columns with 0, 1, 2, ...
    from_pandas = len(first) > 2 and _filled(first) == counting[: len(_filled(first))]
    headed = from_pandas or not _all_numbers(first)
    return start, (list(first) if headed else counting), headed


def _named(path: Path, rows: pl.LazyFrame, header: Sequence[str], place: str) -> pl.LazyFrame:
    """Name the leading columns after the header, and drop those with neither a name nor a value."""
    _require_narrow(path, len(header))
    names = [name.strip() for name in header]
    counts = Counter(name.casefold() for name in [*names, LINE] if name)
    if repeated := [name for name in names if counts[name.casefold()] > 1]:
        raise InputError(f"{path}{place}: column names repeat: {some(repeated)}. Give each its own name.")
    kept = [
        pl.nth(n).alias(name or f"(column {n + 1})")
        for n, name in enumerate(names)
        if name or rows.select(pl.nth(n).is_not_null().any()).collect().item()
    ]
    return rows.select(*kept, pl.col(LINE).cast(pl.Int64))


def _records(path: Path, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with the line it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_LINE))
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(
            bounded_lines(file, path), delimiter=separator, skipinitialspace=True, strict=strict
        )
        line = 1
        try:
            for cells in reader:
                _require_narrow(path, len(cells))
                if _extent(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quotation is not closed properly ({error}). "
                'Write a quotation mark inside a quoted value as "".'
            ) from error


def _find_separator(path: Path) -> str:
    def regular_rows(separator: str) -> int:
        widths = Counter(len(cells) for _, cells in islice(_records(path, separator), _HEAD_ROWS))
        return next((count for width, count in widths.most_common(1) if width > 1), 0)

    scores = {separator: regular_rows(separator) for separator in _SEPARATORS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _scan_delimited(path: Path) -> Table:
    separator = _find_separator(path)
    head = list(islice(_records(path, separator), _HEAD_ROWS))
    if not head:
        raise _empty(path)
    start, header, headed = _find_header([cells for _, cells in head])
    if start + headed == len(head):
        raise _empty(path)
    first_line = head[start + headed][0]
    rows, decimal = _scan_plain(path, separator, len(header), first_line) or _read_irregular(
        path, separator, len(header), first_line
    )
    return Table(path, _named(path, rows, header, f", line {head[start][0]}"), separator, decimal, headed)


def _scan_plain(path: Path, separator: str, width: int, first_line: int) -> tuple[pl.LazyFrame, str] | None:
    """Scan lazily, if a streaming pass shows that every line is empty or one whole row.

    The pass is needed because polars pads short rows in silence.
    """
    mark, line = re.escape(separator).replace("\\\t", "\t"), pl.col("line")
    # Only the row reader can tell a space after a separator from one inside quotation marks.
    spaced = rf"(?:^|{mark}) [^{mark}]*[^\s\d.,eE+\-{mark}]"
    irregular = f'["\r]|\x01[^{mark}]|{spaced}'
    bare = line.str.replace_all(rf'(^|{mark})"(?:[^"]|"")*"', "${1}\x01")
    blank = ~line.str.contains(rf'[^\s"{mark}]')
    whole = (
        (bare.str.count_matches(separator, literal=True) == width - 1) & ~bare.str.contains(irregular)
    ) | blank
    opens, closes = ('"', '"') if separator == "," else (f'(?:^|{mark})[ "]*', f'[ "]*(?:$|{mark})')
    try:
        survey = (
            pl.scan_lines(path, name="line", glob=False)
            .slice(first_line - 1)
            .select(whole=whole, blank=blank, comma=line.str.contains(opens + _COMMA_DECIMAL + closes))
            .collect(engine="streaming")
        )
    except pl.exceptions.ComputeError:
        return None
    if survey.is_empty() or not survey["whole"].all():
        return None
    rows = pl.scan_csv(
        path,
        has_header=False,
        separator=separator,
        skip_lines=first_line - 1,
        schema={str(n): pl.String for n in range(width)},
        truncate_ragged_lines=True,
        glob=False,
    ).with_row_index(LINE, offset=first_line)
    if survey["blank"].any():
        rows = rows.filter(~pl.col(LINE).is_in((survey["blank"].arg_true() + first_line).implode()))
    return rows.select(pl.exclude(LINE), LINE), "," if survey["comma"].any() else "."


def _read_irregular(path: Path, separator: str, width: int, first_line: int) -> tuple[pl.LazyFrame, str]:
    """Read row by row: for values that span lines, loose quotation marks, and to name a ragged row."""
    limits.require_size(path, path.stat().st_size, limits.MOST_TEXT_BYTES)
    lines, rows = [], []
    for line, cells in _records(path, separator, strict=True):
        if line < first_line:
            continue
        if not _extent(cells) <= width <= len(cells):
            raise InputError(
                f"{path}, line {line}: the table has {width} columns and this row has {len(cells)}. "
                f"Mend that row, and quote any value that holds {separator!r}."
            )
        lines.append(line)
        rows.append([cell or None for cell in cells[:width]])
    frame = pl.DataFrame(rows, schema={str(n): pl.String for n in range(width)}, orient="row")
    return frame.with_columns(pl.Series(LINE, lines)).lazy(), _decimal_mark(frame)


def _decimal_mark(frame: pl.DataFrame) -> str:
    commas = frame.select(pl.col(pl.String).str.contains(rf"^\s*{_COMMA_DECIMAL}\s*$").any())
    return "," if any(column.item() for column in commas) else "."


def _without_empty_rows(path: Path, rows: pl.LazyFrame) -> pl.LazyFrame:
    if rows.collect_schema().names() == [LINE]:
        raise _empty(path)
    rows = rows.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    if rows.head(1).collect(engine="streaming").is_empty():
        raise _empty(path)
    return rows


def _scan_parquet(path: Path) -> Table:
    rows = pl.scan_parquet(path, glob=False)
    if rows.select(pl.len()).collect().item() > limits.MOST_TABLE_ROWS:
        raise limits.too_many(path, limits.MOST_TABLE_ROWS)
    header = rows.collect_schema().names()
    rows = rows.with_row_index(LINE, offset=1).select(pl.exclude(LINE), LINE)
    return Table(path, _without_empty_rows(path, _named(path, rows, header, "")))


def _read_json_lines(path: Path) -> Table:
    if not (numbered := list(text_lines(path))):
        raise _empty(path)
    numbers, lines = map(pl.Series, zip(*numbered, strict=True))
    lines = lines.str.strip_chars()
    # polars recurses on the stack.
    for row in (lines.str.count_matches(r"[\[{]") > limits.DEEPEST).arg_true():
        parse_record(lines[row], f"{path}, line {numbers[row]}")
    try:
        frame = pl.read_ndjson(lines.str.join("\n").item().encode(), infer_schema_length=None)
    except pl.exceptions.PolarsError:
        for number, line in zip(numbers, lines, strict=True):
            _check_json_object(line, f"{path}, line {number}")
        raise
    rows = frame.with_columns(numbers.alias(LINE)).lazy()
    return Table(path, _without_empty_rows(path, _named(path, rows, frame.columns, "")))


def _check_json_object(line: str, place: str) -> None:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        cause = None if isinstance(json.loads(line, parse_constant=refuse), dict) else "not an object"
    except ValueError as error:
        cause = getattr(error, "msg", str(error))
    if cause:
        raise InputError(f"{place}: {cause}. Each line must be one whole JSON object.")


def _read_workbook(path: Path) -> Table:
    import fastexcel

    from caba._files.workbooks import require_small_workbook

    require_small_workbook(path)
    # It would print a line for each empty column.
    logging.getLogger("fastexcel.types.dtype").setLevel(logging.ERROR)
    try:
        book = fastexcel.read_excel(path)
        sheets = [book.load_sheet(n, header_row=None, skip_rows=0, dtypes="string") for n in book.sheet_names]
        sheets = [sheet for sheet in sheets if sheet.height and sheet.visible == "visible"]
        # A single column beside a real table is a note.
        sheets = [sheet for sheet in sheets if sheet.width > 1] or sheets
        if len(sheets) > 1:
            raise InputError(
                f"{path}: several sheets hold tables: {some(sheet.name for sheet in sheets)}. "
                "Save the one you mean as its own file."
            )
        if not sheets:
            raise _empty(path)
        text = (tuple(cell or "" for cell in row) for row in sheets[0].to_polars().iter_rows())
        head = list(islice(((n, row) for n, row in enumerate(text) if _extent(row)), _HEAD_ROWS))
        if not head:
            raise _empty(path)
        start, header, headed = _find_header([cells for _, cells in head])
        skip = head[start][0] + headed
        # Read again with types, since text keeps only nine decimals of a number.
        frame = book.load_sheet(
            sheets[0].name, header_row=None, skip_rows=skip, schema_sample_rows=None, whitespace_as_null=True
        ).to_polars()
    except fastexcel.FastExcelError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: not a readable workbook ({cause}). Save it again as .xlsx.") from error
    header += [""] * (frame.width - len(header))
    rows = frame.with_row_index(LINE, offset=skip + 1).select(pl.exclude(LINE), LINE).lazy()
    rows = _without_empty_rows(path, rows)
    return Table(path, _named(path, rows, header, f", row {skip}"), None, _decimal_mark(frame), headed)


_SCANNERS = {
    ".csv": _scan_delimited,
    ".tsv": _scan_delimited,
    ".txt": _scan_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _scan_parquet,
    ".xlsx": _read_workbook,
}
