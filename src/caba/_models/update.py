"""What the verbs need to know about a pair of models and their anchors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from caba._models.settings import Settings as Settings
from caba._progress import Progress
from caba._retention.allowance import Rounding
from caba._retention.labels import Labels
from caba._retention.outputs import Categorical, Output
from caba._retention.scores import Indices
from caba._retention.seam import Layout, Policy, Predictor, UpdatePath
from caba._retention.steps import Steps


@dataclass(frozen=True)
class Stored:
    """A model whose files lie somewhere other than where users know it from.

    Attributes:
        base: Where an adapter's base is, whatever its configuration names.
        address: What an adapter that ships on this model names as its base.
        revision: And at which hub revision.
        kind: Its kind, as it was recorded.
    """

    folder: Path
    name: str
    base: "Stored | None" = None
    address: str = ""
    revision: str | None = None
    kind: str | None = None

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
        path: The name of the path between the models, such as "weights".
        libraries: The distributions whose versions could change a measurement.
        base: The model under an adapter.
        max_rank: The cap on an adapter's rank.
        tokens: A digest of the token ids and scored positions.
        replies: For each model that wrote replies to bare prompts, by digest, how many.
    """

    current: Identity
    candidate: Identity
    path: str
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
        steps: Which steps the path offers, and what they mean.
        output: What a row of predictions is.
        labels: The right answers, if the anchors have any.
        takes_temperature: A categorical row is what a server divides by its temperature.
        in_bfloat16: Predicts as the current model would with bfloat16 products, if the kind can. It is a
            yardstick for choosing a budget, and decides nothing.
    """

    path: UpdatePath
    anchors: Anchors
    layout: Layout
    arithmetic: Arithmetic
    provenance: Callable[[], Provenance]
    reference: Callable[[Any, Indices, Progress], Comparator]
    steps: Steps = field(default_factory=Steps)
    output: Output = field(default_factory=Categorical)
    labels: Labels | None = None
    takes_temperature: bool = True
    in_bfloat16: Callable[[Indices], Iterator[Any]] | None = None
