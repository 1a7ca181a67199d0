"""What `drift`, `gate` and the store ask of a kind of model. They ask nothing else, of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError
from caba._models.update import Settings, Update


@dataclass(frozen=True)
class ModelFiles:
    """The files that decide how a model behaves.

    Attributes:
        kind: The name of its kind.
        folder: Where they are, for as long as this object lives.
        files: The SHA-256 of each, by name.
        hub: The repository and commit, if they came from the hub.
        base: The checkpoint under an adapter.
        representation: A digest of how inputs are presented to it: a head's features, or a tokenizer's
            vocabulary and chat template. None for a model that takes raw inputs, or has no tokenizer.
        address: What an adapter on it names as its base.
    """

    kind: str
    name: str
    folder: Path
    files: Mapping[str, str]
    hub: tuple[str, str] | None = None
    base: "ModelFiles | None" = None
    representation: str | None = None
    address: str = ""
    keeps_alive: Any = None


class Kind(ABC):
    """A kind of model. Its module is imported to recognise any model, so it loads no framework until used.

    A method's `model` is an object in memory or a path. Each raises `InputError` if it cannot be used.

    Attributes:
        name: What a store records. It never changes.
        description: What the kind reads, for the message about a model that no kind does.
        takes_features: Its anchors were computed by a backbone outside the model, and go stale with it.
        checks_anchors: It loads quickly enough for a store to call `check_anchors` on new anchors.
        audits: What it can compare in place of its usual output, by the names of `Settings.audit`.
    """

    name: ClassVar[str]
    description: ClassVar[str] = ""
    takes_features: ClassVar[bool] = False
    checks_anchors: ClassVar[bool] = False
    audits: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def recognises(self, model: Any) -> bool:
        """Whether an object, or a `Path`, is a model of this kind."""

    @abstractmethod
    def read_anchors(self, source: Any) -> Any:
        """Read a file or object as one of the sets in `_anchors/sets.py`; given such a set, return it."""

    @abstractmethod
    def open(self, current: Any, candidate: Any, anchors: Any, settings: Settings) -> Update:
        """Load two models, bound to anchors from `read_anchors`."""

    @abstractmethod
    def files(self, model: Any, settings: Settings) -> ModelFiles:
        """Find, fetch or write a model's files. Their digests are those of `open`'s provenance."""

    @abstractmethod
    def load(self, model: Any, settings: Settings) -> Any:
        """The model as its own library's object."""

    @abstractmethod
    def score(self, model: Any, examples: Any, settings: Settings) -> NDArray[np.float64]:
        """1 for each example that the model gets right, else 0; NaN if the model lacks its class."""

    def claims(self, model: Any) -> bool:
        """Whether a model is of this kind, counting the forms in which the kind ships it."""
        return self.recognises(model)

    def follows(self, current: "Kind") -> bool:
        """Whether a candidate of this kind can update a model of that one."""
        return current.name == self.name

    def open_each(
        self, current: Any, candidates: Sequence[Any], anchors: Any, settings: Settings
    ) -> Callable[[int], Update]:
        """`open` for any one of a list of candidates, by its index. A kind may share work among them."""
        return lambda n: self.open(current, candidates[n], anchors, settings)

    def check_examples(self, examples: Any) -> None:
        """Refuse examples, from `read_anchors`, that lack their right answers."""
        if bare := [n for n, label in enumerate(examples.labels) if not label]:
            raise InputError(
                f"{examples.source}: example {examples.id(bare[0])!r} has no label. Give each a 'label'."
            )

    def check_anchors(self, model: Any, anchors: Any, settings: Settings) -> None:  # noqa: B027
        """Refuse anchors that do not fit a model, before any candidate comes."""

    def register(self) -> None:
        """Have caba use this kind, before its own."""
        from caba._models.kinds import REGISTERED

        REGISTERED[self.name] = self
