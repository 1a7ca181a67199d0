"""How long work reports itself, without knowing who listens."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done so far and the stage's total."""


def silent(stage: str, done: int, total: int) -> None:
    """Ignore a report."""
