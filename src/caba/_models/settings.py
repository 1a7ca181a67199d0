"""Choices that only some kinds of model use. Help imports this, so it needs no NumPy.

A field made with `option` is a keyword of `caba.gate` and `caba.drift`, and a flag of both commands.
"""

# ruff: noqa: RUF009 - `option` returns a field.

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from caba._errors import InputError
from caba._progress import Progress, silent

_T = TypeVar("_T")


@dataclass(frozen=True)
class Option:
    """How users give a setting.

    Attributes:
        type: What the command line and `caba.toml` read it as.
        gate_only: It shapes what ships, so `drift` does not take it.
        contract: It is a key of `[retention]` in `caba.toml`.
    """

    help: str
    type: type
    metavar: str | None
    gate_only: bool
    contract: bool


def option(
    default: _T,
    help: str,  # noqa: A002
    *,
    type: type | None = None,  # noqa: A002
    metavar: str | None = None,
    gate_only: bool = False,
    contract: bool = False,
) -> _T:
    """Declare a setting. Its type is its default's or, if that is None, text."""
    kind = type or (str if default is None else default.__class__)
    return field(default=default, metadata={"option": Option(help, kind, metavar, gate_only, contract)})


@dataclass(frozen=True)
class Settings:
    """Each kind of model reads the fields that concern it.

    Attributes:
        kept: A folder in which outputs are kept from one decision to the next.
        kept_secret: The key that authenticates them.
        share: Of n processes, number r prepares only the anchors whose number is r modulo n.
        serving: A store's serving model, on whose base an adapter stands if its own cannot be found.
    """

    max_rank: int | None = option(
        None,
        "The largest rank of a shipped adapter.  [default: the inputs' larger]",
        type=int,
        gate_only=True,
        contract=True,
    )
    device: str | None = option(
        None,
        "cpu, cuda or cuda:N. To spread a language model: auto, or limits as in cuda:0=20GiB,cpu=60GiB.  "
        "[default: cuda if there is one]",
        metavar="NAME",
    )
    tokenizer: Any = option(
        None, "A folder or hub name, for models saved without one.", metavar="NAME", contract=True
    )
    chat_template: str | Path | None = option(
        None, "Your server's Jinja chat template.", type=Path, metavar="FILE", contract=True
    )
    max_new_tokens: int = option(64, "The longest reply written for a prompt that has none.", contract=True)
    progress: Progress = silent
    kept: Path | None = None
    kept_secret: bytes = b""
    trust_pickle: bool = option(False, "Load pickles, which run whatever code is in them.")
    path: str | None = option(
        None, "The path between the models.  [default: the best that fits]", metavar="NAME", contract=True
    )
    max_parts: int = option(4, "The most models in a shipped mixture.", gate_only=True, contract=True)
    distil: Any = option(None, "Inputs to distil a larger mixture on.", metavar="FILE", gate_only=True)
    architecture: Any = option(
        None, "The Python that builds a torch module from its file.", metavar="FILE.py:NAME", contract=True
    )
    audit: str | None = option(
        None,
        "Compare a policy's executed 'actions', or a language model's choice among 'tools'.",
        metavar="NAME",
        contract=True,
    )
    share: tuple[int, int] = (0, 1)
    serving: Any = None

    @classmethod
    def of(cls, given: Mapping[str, Any], progress: Progress, *, gating: bool) -> "Settings":
        """Settings from a verb's remaining keywords.

        Raises:
            TypeError: One is unknown.
            InputError: A value is out of range.
        """
        known = [own.name for own, how in options() if gating or not how.gate_only]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"Unexpected keyword {unknown[0]!r}. Models take: {', '.join(known)}.")
        return cls(progress=progress, **given)

    def __post_init__(self) -> None:
        for name, value in (("largest rank", self.max_rank), ("number of new tokens", self.max_new_tokens)):
            if value is not None and value < 1:
                raise InputError(f"The {name} is {value}; give a whole number from 1.")


def options() -> list[tuple[Field[Any], Option]]:
    """The settings that users give."""
    return [(own, own.metadata["option"]) for own in fields(Settings) if own.metadata]
