"""What the verbs need to know about a pair of models and their anchors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from caba._errors import InputError
from caba._progress import Progress, silent
from caba._retention.allowance import Rounding
from caba._retention.scores import Indices
from caba._retention.seam import Layout, Policy, Predictor, UpdatePath


@dataclass(frozen=True)
class Settings:
    """Choices that only some kinds of model use.

    Attributes:
        kept: A folder in which outputs are kept from one decision to the next.
        kept_secret: The key that authenticates them.
    """

    max_rank: int | None = None
    device: str | None = None
    tokenizer: Any = None
    chat_template: str | Path | None = None
    max_new_tokens: int = 64
    progress: Progress = silent
    kept: Path | None = None
    kept_secret: bytes = b""

    def __post_init__(self) -> None:
        for name, value in (("largest rank", self.max_rank), ("number of new tokens", self.max_new_tokens)):
            if value is not None and value < 1:
                raise InputError(f"The {name} is {value}; give a whole number from 1.")


@dataclass(frozen=True)
class Stored:
    """A model whose files lie somewhere other than where users know it from.

    Attributes:
        base: Where an adapter's base is, whatever its configuration names.
        address: What an adapter that ships on this model names as its base.
        revision: And at which hub revision.
    """

    folder: Path
    name: str
    base: "Stored | None" = None
    address: str = ""
    revision: str | None = None

    def __fspath__(self) -> str:
        return str(self.folder)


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
        replies: For each model that wrote replies to bare prompts, by digest, how many.
    """

    current: Identity
    candidate: Identity
    path: Literal["weights", "adapter-updates"]
    libraries: tuple[str, ...]
    device: str = "cpu"
    base: Identity | None = None
    max_rank: int | None = None
    tokens: str | None = None
    replies: Mapping[str, int] = field(default_factory=dict)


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
class Comparator:
    """A model that steps are compared with, and the rounding error of that comparison."""

    predictor: Predictor
    identity: Identity
    rounding: Rounding


@dataclass(frozen=True)
class Update:
    """Two loaded models, the path between them and the anchors to compare them on.

    Attributes:
        reference: Loads a further model, ready to predict the given anchors.
    """

    path: UpdatePath
    anchors: Anchors
    layout: Layout
    arithmetic: Arithmetic
    provenance: Callable[[], Provenance]
    reference: Callable[[Any, Indices, Progress], Comparator]
