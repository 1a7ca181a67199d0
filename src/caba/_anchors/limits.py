"""How large a file of anchors or training data may be."""

from caba._errors import InputError

MOST_ROWS = 10_000_000
MOST_FEATURE_BYTES = 32 << 30
"""On disk, or unpacked from an archive."""

MOST_TEXTS = 1_000_000
MOST_TEXT_BYTES = 1 << 30
LONGEST_LINE = 16_000_000
"""In characters."""


def require_size(source: object, size: int, limit: int) -> None:
    """Refuse a file before reading it.

    Raises:
        InputError: It has more bytes than the limit.
    """
    if size > limit:
        raise InputError(
            f"{source}: it holds {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:g} GiB. "
            "Divide it into smaller files."
        )


def too_many(source: object, limit: int) -> InputError:
    """The error for more records than the limit."""
    return InputError(f"{source}: it has more than {limit:,} rows, the limit. Divide it into smaller files.")
