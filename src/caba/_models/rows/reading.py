"""Running one model on anchors, and checking what comes back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, some
from caba._models.rows.blends import Blend
from caba._progress import Progress
from caba._retention.divergence import forward_kl, on_host
from caba._retention.labels import plain_label
from caba._retention.scores import Indices

if TYPE_CHECKING:
    from caba._models.rows.kind import RowKind

Logits = NDArray[np.float64]
_REPEATED = 8
# Float32 at two batch sizes differs by far less; dropout and sampling, by far more.
_MOST_NOISE = 1e-6


@dataclass
class Reader:
    """A model bound to anchors.

    Attributes:
        noise: The largest KL seen between two evaluations of one anchor.
    """

    kind: "RowKind"
    model: Any
    name: str
    anchors: Any
    noise: float = 0.0

    @cached_property
    def names(self) -> list[Any] | None:
        """Its classes, if it names them."""
        model = self.model
        names = model.classes if isinstance(model, Blend) else self.guarded(self.kind.classes, model)
        if names is None:
            return None
        listed = names.tolist() if isinstance(names, np.ndarray) else list(names)
        if any(np.ndim(name) for name in listed[:1]):
            raise InputError(f"{self.name}: it has several outputs. Gate each one's classifier by itself.")
        if len(set(map(plain_label, listed))) < len(listed):
            raise InputError(f"{self.name}: its classes, {some(listed)}, need different names.")
        return [name.item() if isinstance(name, np.generic) else name for name in listed]

    @cached_property
    def classes(self) -> list[Any]:
        """Its classes' names, or else their numbers."""
        if self.names is not None:
            return self.names
        return list(range(self(np.arange(1)).shape[1])) if len(self.anchors) else []

    def __call__(self, rows: Indices) -> Logits:
        """Logits in the order of its own classes.

        Raises:
            InputError: The model fails on these anchors, or does not give one row for each.
        """
        inputs = self.anchors.inputs(rows)
        if isinstance(self.model, Blend):
            return log(self.guarded(self.model.predict_proba, inputs))
        return self.checked(self.guarded(self.kind.logits, self.model, inputs), len(rows))

    def some(self, rows: Indices) -> Logits:
        """Logits for any number of anchors, in batches."""
        size = self.kind.batch_size
        parts = [self(rows[start : start + size]) for start in range(0, len(rows), size)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def checked(self, found: Any, height: int) -> Logits:
        """What the model returned, in float64."""
        # Classes come first in memory: NumPy reduces slowly along a short last axis.
        logits = np.asfortranarray(on_host(found) if hasattr(found, "device") else found, np.float64)
        width = len(self.names) if self.names else logits.shape[-1]
        if logits.shape != (height, width) or width < 2:
            raise InputError(
                f"{self.name}: it gives values of shape {logits.shape} for {height:,} inputs. A classifier "
                f"gives one row an input and one column for each of its classes, of which it has two or more."
            )
        return logits

    def guarded(self, call: Any, *arguments: Any) -> Any:
        """Run the model's own code, whose failures are the caller's to mend."""
        try:
            return call(*arguments)
        except InputError as error:
            raise InputError(f"{self.name}, on {self.anchors.source}: {error}") from error
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.name} fails on {self.anchors.source} ({type(error).__name__}: {error!s:.400}). "
                "Give a trained model, and inputs as it takes them in service."
            ) from error

    def everything(self, progress: Progress, stage: str, rows: Indices | None = None) -> Logits:
        """Logits for all anchors or these. A few are read twice, in the last call, to measure the noise.

        Raises:
            InputError: The model gives other answers the second time.
        """
        rows = np.arange(len(self.anchors)) if rows is None else rows
        if not len(rows):
            return np.empty((0, len(self.classes)))
        again = np.arange(0, len(rows), -(-len(rows) // _REPEATED))
        wanted, parts = np.concatenate([rows, rows[again]]), []
        for start in range(0, len(wanted), self.kind.batch_size):
            progress(stage, min(start, len(rows)), len(rows))
            parts.append(self(wanted[start : start + self.kind.batch_size]))
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        gaps, _ = forward_kl(logits[again], logits[len(rows) :])
        self.noise = float(gaps.max(where=~np.isnan(gaps), initial=self.noise))
        if self.noise > _MOST_NOISE:
            raise InputError(
                f"{self.name}: asked twice about one anchor, its answers differ by {self.noise:.2g} nats, "
                "so no measurement would hold. Turn off dropout and sampling, as in service."
            )
        return logits[: len(rows)]


@dataclass(frozen=True)
class RowLayout:
    """One scored position an anchor. Batches start small, since most steps fail early."""

    classes: Sequence[Any]
    first: int
    most: int

    def batches(self, anchors: Indices) -> Iterator[Indices]:
        start, size = 0, min(self.first, self.most)
        while start < len(anchors):
            yield anchors[start : start + size]
            start, size = start + size, min(8 * size, self.most)

    def counts(self, anchors: Indices) -> Indices:
        return np.ones(len(anchors), np.intp)

    def context(self, anchor: int, position: int) -> None:  # noqa: ARG002
        return None

    def choice(self, index: int) -> str:
        return str(self.classes[index])


def log(probabilities: Any) -> Logits:
    """Log-probabilities in float64, with −∞ for 0."""
    with np.errstate(all="ignore"):
        return np.asarray(np.log(probabilities, dtype=np.float64))
