"""Anchors' ids, and the other names that describe an anchor without being its content."""

from collections import Counter
from collections.abc import Sequence

from caba._errors import InputError, some

KEPT_DESCRIPTIONS = ("id", "label", "tag", "task")
DESCRIPTIONS = (*KEPT_DESCRIPTIONS, "group", "episode")
"""Columns and arrays that are never features. The last two serve only to split a file."""


def require_distinct(ids: Sequence[str], source: str) -> None:
    """Refuse ids that would make a receipt ambiguous.

    Raises:
        InputError: An id repeats.
    """
    if len(set(ids)) != len(ids):
        repeated = [name for name, count in Counter(ids).items() if count > 1]
        raise InputError(f"{source}: these ids name several anchors: {some(repeated)}. Give each its own id.")
