"""Anchors' ids."""

from collections import Counter
from collections.abc import Sequence

from caba._errors import InputError, some


def require_distinct(ids: Sequence[str], source: str) -> None:
    """Refuse ids that would make a receipt ambiguous.

    Raises:
        InputError: An id repeats.
    """
    if len(set(ids)) != len(ids):
        repeated = [name for name, count in Counter(ids).items() if count > 1]
        raise InputError(f"{source}: these ids name several anchors: {some(repeated)}. Give each its own id.")
