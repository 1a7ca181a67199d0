"""What the verbs need to know about a pair of models and their anchors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from caba._errors import InputError
from caba._progress import Progress, silent
from caba._retention.allowance import Rounding
from caba._retention.seam import Layout, Policy, UpdatePath


@dataclass(frozen=True)
class Settings:
    """Choices that only some kinds of model use."""

    max_rank: int | None = None
    device: str | None = None
    tokenizer: Any = None
    chat_template: str | Path | None = None
    max_new_tokens: int = 64
    progress: Progress = silent

    def __post_init__(self) -> None:
        for name, value in (("largest rank", self.max_rank), ("number of new tokens", self.max_new_tokens)):
            if value is not None and value < 1:
                raise InputError(f"The {name} is {value}; give a whole number from 1.")


@dataclass(frozen=True)
class Identity:
    """A model's name, and the SHA-256 of each of its files."""

    name: str
    files: Mapping[str, str]


@dataclass(frozen=True)
class Provenance:
    """What a receipt says about the inputs, beyond the anchors' own digest.

    Attributes:
        path: The kind of path between the models.
        libraries: The distributions whose versions could change a measurement.
        base: The model under an adapter.
        max_rank: The cap on an adapter's rank.
        tokens: A digest of the token ids and scored positions.
        generated: How many anchors were given a reply by the current model.
    """

    current: Identity
    candidate: Identity
    path: Literal["weights", "adapter-updates"]
    libraries: tuple[str, ...]
    device: str = "cpu"
    base: Identity | None = None
    max_rank: int | None = None
    tokens: str | None = None
    generated: int = 0


class Anchors(Protocol):
    """An anchor set, without its content."""

    @property
    def source(self) -> str: ...

    @property
    def digest(self) -> str: ...

    def __len__(self) -> int: ...

    def id(self, anchor: int) -> str: ...

    def tag(self, anchor: int) -> str | None: ...


class Arithmetic(Protocol):
    """How a kind of model is evaluated."""

    @property
    def rounding(self) -> Rounding: ...

    def prepare(self, progress: Progress) -> None:
        """Do the work that every step shares."""

    def confirm(self, policy: Policy, anchor: int) -> bool:
        """Check a policy's predictions on one anchor against the plainest way to compute them.

        False means that all measurements so far are void, and that later ones will be made the plain way.
        """


@dataclass(frozen=True)
class Update:
    """Two loaded models, the path between them and the anchors to compare them on."""

    path: UpdatePath
    anchors: Anchors
    layout: Layout
    arithmetic: Arithmetic
    provenance: Callable[[], Provenance]
