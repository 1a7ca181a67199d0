"""Checking that a workbook is within the limits, before a library holds all of its cells."""

import re
import zipfile
import zlib
from pathlib import Path

from caba._errors import InputError
from caba._files.limits import MOST_CELLS, MOST_TEXT_BYTES, require_size

# A cell that is only formatted closes itself, and takes no room.
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c (?:[^<>]*? )?r="([A-Za-z]{1,7})(\d{1,10})"[^<>]*(?<!/)>')
_BLOCK, _OVERLAP = 1 << 22, 256


def require_small_workbook(path: Path) -> None:
    """A sheet is read as a rectangle, so one stray value far from the table can ask for terabytes.

    Raises:
        InputError: It is not a workbook, or is past a limit.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(each.file_size for each in archive.infolist()), MOST_TEXT_BYTES)
            for name in archive.namelist():
                if "worksheets/" in name:
                    _require_small_sheet(path, archive, name)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"{path}: not a readable workbook ({error}). Save it again as .xlsx.") from error


def _require_small_sheet(path: Path, archive: zipfile.ZipFile, name: str) -> None:
    column, row, carried = b"A", 1, b""
    with archive.open(name) as sheet:
        while block := sheet.read(_BLOCK):
            if cells := _FILLED_CELL.findall(carried + block):
                letters, numbers = map(set, zip(*cells, strict=True))
                column = max({column, *map(bytes.upper, letters)}, key=_column_number)
                row = max(row, *map(int, numbers))
            carried = block[-_OVERLAP:]
            if _column_number(column) * row > MOST_CELLS:
                raise InputError(
                    f"{path}: a sheet reaches to {column.decode()}{row}, past the limit of {MOST_CELLS:,} "
                    "cells. Delete any stray value outside the table, or save it as CSV UTF-8."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
