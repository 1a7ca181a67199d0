"""Small changes to the current model that put a budget in proportion."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from caba._models.update import Update
from caba._retention.divergence import Array
from caba._retention.scores import Indices

_TEMPERATURE = 1.1


@dataclass(frozen=True)
class _Predicting:
    predict: Callable[[Indices], Iterator[Array]]


def yardsticks(update: Update) -> Iterator[tuple[str, Any]]:
    """Each one's name, and what predicts under it."""
    current = update.path.current
    yield (
        f"Temperature {_TEMPERATURE:g}",
        _Predicting(lambda rows: (logits / _TEMPERATURE for logits in current.predict(rows))),
    )
    if update.in_bfloat16:
        yield "Products in bfloat16", _Predicting(update.in_bfloat16)
