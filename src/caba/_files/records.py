"""Lines of text and JSON records, read within the limits. What a record means is left to the caller."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from caba._errors import InputError, unreadable
from caba._files.limits import DEEPEST, LONGEST_LINE, MOST_TEXT_BYTES, require_size

# A line that is a list of numbers is a row of JSON Lines.
_ARRAY_OF_RECORDS = re.compile(r'\s*\[\s*[{"]')


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    """A file's lines, with no more than the limit ever in memory.

    Raises:
        InputError: A line is longer.
    """
    for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise InputError(
                f"{path}, line {number}: it is longer than {LONGEST_LINE:,} characters, the limit. "
                "Write one record on each line."
            )
        yield line


@contextmanager
def open_text(path: Path, limit: int | None = None) -> Iterator[IO[str]]:
    """Open a file of at most `limit` bytes, by default the limit on text.

    Raises:
        InputError: It cannot be read, is not UTF-8 or is larger.
    """
    try:
        require_size(path, path.stat().st_size, limit or MOST_TEXT_BYTES)
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number.

    Raises:
        InputError: The file cannot be read, is not UTF-8 or is past a limit.
    """
    with open_text(path) as file:
        yield from ((n, line) for n, line in enumerate(bounded_lines(file, path), 1) if line.strip())


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record of a JSON Lines file, with its line number.

    Raises:
        InputError: The file cannot be read, or a line is not JSON.
    """
    return ((number, parse_record(line, f"{path}, line {number}")) for number, line in text_lines(path))


def json_array(path: Path) -> list[Any] | None:
    """The records of a file that is one JSON list, or None if it does not begin as one.

    Raises:
        InputError: The file cannot be read, or is not whole.
    """
    with open_text(path) as file:
        if not _ARRAY_OF_RECORDS.match(start := file.read(4096)):
            return None
        text = start + file.read()
    try:
        return list(from_json(text))
    except ValueError as error:
        raise InputError(
            f"{path}: not JSON ({_cause(error)}). Save one list of records, or one object on each line."
        ) from error


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of one JSON list, with its place.

    Raises:
        InputError: The file cannot be read, or is not JSON.
    """
    if (records := json_array(path)) is not None:
        return ((f"{path}, item {number}", record) for number, record in enumerate(records))
    return ((f"{path}, line {line}", record) for line, record in json_lines(path))


def parse_record(line: str, place: str) -> Any:
    """One JSON value.

    Raises:
        InputError: It is not one, or is nested too deeply.
    """
    try:
        return from_json(line.strip())
    except ValueError as error:
        cause = _cause(error).replace("line 1 ", "")
        raise InputError(f"{place}: not JSON ({cause}). Write one whole object on each line.") from error


def _cause(error: ValueError) -> str:
    return str(error).replace("recursion limit exceeded", f"it nests past the limit of {DEEPEST} levels")
