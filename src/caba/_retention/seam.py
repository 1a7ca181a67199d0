"""What a kind of model supplies, so that one search serves them all."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from caba._retention.divergence import Array
from caba._retention.scores import Indices


class Predictor(Protocol):
    """One model, bound to the anchors."""

    def predict(self, anchors: Indices) -> Iterator[Array]:
        """One row for each scored position, such as logits, in bounded chunks, anchor after anchor.

        Models bound to one layout cut their chunks at the same places.
        """

    def predict_at(self, anchor: int, position: int) -> Array:
        """One scored position, as a matrix of one row, as cheaply as it can be had."""


@runtime_checkable
class Glancing(Protocol):
    """A predictor that can read the start of each anchor first, and later go on from there at no cost."""

    def cheapest_first(self) -> Indices:
        """Every anchor, by the cost of a glance at it."""

    def glance(self, anchors: Indices) -> Iterator[tuple[Indices, Indices, Iterator[Array]]]:
        """Batches of any of these anchors, how many first positions of each it read, and their rows."""

    def predict_first(self, anchors: Indices, counts: Indices) -> Iterator[Array]:
        """The rows of just so many first positions, in the chunks that `glance` would cut."""

    def batches(self, anchors: Indices) -> Iterator[Indices]:
        """Like the layout's, by what is left to read."""


class Policy(Predictor, Protocol):
    """A model that could ship."""

    def save(self, folder: Path) -> None:
        """Write files whose default load gives exactly the model that `predict` evaluates."""

    def model(self) -> Any:
        """The model as its own library's object."""


class UpdatePath(Protocol):
    """The models between the current one and a candidate."""

    @property
    def current(self) -> Policy: ...

    @property
    def candidate(self) -> Policy: ...

    def at(self, step: float) -> Policy | None:
        """What would ship at a step, or None if that changes no weight."""


@runtime_checkable
class Sweeping(Protocol):
    """A path that can read one position under several of its steps at once."""

    def sweep(
        self, steps: Sequence[float], anchor: int, position: int
    ) -> tuple[Sequence[float], Array] | None:
        """Some of the steps, each of which changes a weight, and a row of predictions for each."""


class Layout(Protocol):
    """How the anchors map to rows of predictions."""

    def batches(self, anchors: Indices) -> Iterator[Indices]:
        """Cut anchors into runs that are worth one call, keeping their order."""

    def counts(self, anchors: Indices) -> Indices:
        """Each anchor's number of scored positions."""

    def context(self, anchor: int, position: int) -> str | None:
        """What comes just before a scored position, for a person to read."""

    def choice(self, index: int) -> str:
        """The name of a column: a token, a class or a dimension of an action."""
