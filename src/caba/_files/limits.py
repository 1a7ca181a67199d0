"""How large a user's file may be."""

from caba._errors import InputError

MOST_ROWS = 10_000_000
MOST_FEATURE_BYTES = 32 << 30
"""On disk, or unpacked from an archive."""

MOST_TEXTS = 1_000_000
MOST_TEXT_BYTES = 1 << 30
LONGEST_LINE = 16_000_000
"""In characters."""

MOST_TABLE_ROWS = 100_000_000
"""In Parquet, where a few bytes can stand for any number."""

MOST_COLUMNS = 100_000
MOST_CELLS = 50_000_000
"""In a sheet of a workbook."""

MOST_RESULT_BYTES = 4 << 30
MOST_CONTRACT_BYTES = 1 << 20
DEEPEST = 200
"""Levels of JSON. This is pydantic's own limit."""


def require_size(source: object, size: int, limit: int) -> None:
    """Refuse a file before reading it.

    Raises:
        InputError: It has more bytes than the limit.
    """
    if size > limit:
        unit, name = (2**30, "GiB") if limit >= 2**30 else (2**20, "MiB")
        raise InputError(
            f"{source}: it holds {size / unit:,.1f} {name}, and the limit is {limit / unit:g} {name}. "
            "Check that it is the right file, or divide it."
        )


def too_many(source: object, limit: int) -> InputError:
    """The error for more records than the limit."""
    return InputError(f"{source}: it has more than {limit:,} rows, the limit. Divide it into smaller files.")
