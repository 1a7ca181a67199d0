"""A finite path: a list of candidates of any one kind, most preferred first.

As files, a list is one folder. `list.json` names its entries, and those of entry N have names that start with
`N.`. An entry is loaded only once those before it have failed, and is compared with the current model's
outputs from the first.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caba._errors import InputError
from caba._files.folders import Scratch
from caba._files.manifest import file_digest
from caba._models.kind import Kind, ModelFiles
from caba._models.kinds import LIST_FILE, kind_of
from caba._models.update import Identity, Provenance, Settings, Stored, Update
from caba._progress import Progress
from caba._retention.allowance import Rounding
from caba._retention.seam import Policy
from caba._retention.steps import Steps

_FORMAT = 1
_MOST_ENTRIES = 1000
# Room in the allowance for later entries, whose own rounding is known only once they are loaded.
_HEADROOM = 2


@dataclass(frozen=True)
class Listed:
    """A list's entries, and its files.

    Attributes:
        own: Each entry's files.
    """

    kind: Kind
    entries: Sequence[Any]
    own: Sequence[ModelFiles]
    files: ModelFiles


def listed(given: Any, settings: Settings) -> Listed:
    """Find the files of every entry of a Python list, or of a list's folder.

    Raises:
        InputError: An entry cannot be read, or they differ in kind or in their base.
    """
    entries = given if isinstance(given, list) else list(_unfolded(given, unfolded := Scratch()))
    if not 0 < len(entries) <= _MOST_ENTRIES:
        raise InputError(f"The list has {len(entries):,} candidates. Give from 1 to {_MOST_ENTRIES:,}.")
    kinds = list(map(kind_of, entries))
    own = [kind.files(entry, settings) for kind, entry in zip(kinds, entries, strict=True)]
    names = [
        files.name if isinstance(entry, str | os.PathLike) else f"candidates[{n}]"
        for n, (entry, files) in enumerate(zip(entries, own, strict=True))
    ]
    for name, kind, files in zip(names, kinds, own, strict=True):
        if kind.name != kinds[0].name or _base(files) != _base(own[0]):
            raise InputError(
                f"{name} and {names[0]} differ in kind, or in the model that they stand on. List candidates "
                "of one form."
            )
    scratch = Scratch()
    record = {"format": _FORMAT, "kind": kinds[0].name, "entries": names}
    (scratch.path / LIST_FILE).write_text(json.dumps(record) + "\n", encoding="utf-8")
    digests = {LIST_FILE: file_digest(scratch.path / LIST_FILE)}
    for n, files in enumerate(own):
        for file, digest in files.files.items():
            (scratch.path / f"{n}.{file}").symlink_to((files.folder / file).absolute())
            digests[f"{n}.{file}"] = digest
    whole = ModelFiles(
        kinds[0].name,
        ", ".join(names),
        scratch.path,
        dict(sorted(digests.items())),
        base=own[0].base,
        keeps_alive=(scratch, own, None if isinstance(given, list) else unfolded),
    )
    return Listed(kinds[0], entries, own, whole)


def open_list(current: Any, offered: Listed, anchors: Any, settings: Settings) -> Update:
    """Load the current model and the first entry."""
    scratch = Scratch()
    if settings.kept is None:
        # Each entry must be scored on the same generated replies, which are written once.
        settings = replace(settings, kept=scratch.path, kept_secret=os.urandom(32))
    names = json.loads((offered.files.folder / LIST_FILE).read_bytes())["entries"]
    load = offered.kind.open_each(current, offered.entries, anchors, settings)
    path = _ListPath(load, offered, Steps(entries=tuple(names)), scratch)
    audited = {"audited": settings.audit} if settings.audit else {}
    steps = replace(path.steps, facts=lambda _: audited)
    return replace(path.first, path=path, arithmetic=path, provenance=path.provenance, steps=steps)


@dataclass(frozen=True)
class _Allowing:
    """Enough for each of these entries' rounding."""

    roundings: tuple[Rounding, ...]

    @property
    def precision(self) -> Any:
        return min(each.precision for each in self.roundings)

    @property
    def proved(self) -> bool:
        return all(each.proved for each in self.roundings)

    def allowance(self, *, budget: float, temperature: float) -> float:
        return _HEADROOM * sum(
            each.allowance(budget=budget, temperature=temperature) for each in self.roundings
        )

    def covers(self, other: Rounding) -> bool:
        return (other.proved or not self.proved) and all(
            other.allowance(budget=b, temperature=t) <= self.allowance(budget=b, temperature=t)
            for b in (0, 1e-3, 1)
            for t in (0.1, 1)
        )


class _ListPath:
    """Both the path of policies and the arithmetic behind them."""

    def __init__(
        self, load: Callable[[int], Update], offered: Listed, steps: Steps, scratch: Scratch
    ) -> None:
        self._load, self._offered, self.steps, self._scratch = load, offered, steps, scratch
        self.first = self._checked(0, load(0))
        self._last = 0, self.first
        # An entry that has given up its shortcuts must not be loaded anew with them.
        self._staying = {0: self.first}
        self._later: tuple[Rounding, ...] = ()

    @property
    def current(self) -> Policy:
        return self.first.path.current

    @property
    def candidate(self) -> Policy:
        if len(self.steps.entries) > 1:
            raise InputError("Drift is measured for one candidate. To see every entry's, use gate --trace.")
        return self.first.path.candidate

    def at(self, step: float) -> Policy | None:
        if (n := self.steps.index(step)) != self._last[0]:
            self._last = 0, self.first  # Let go of one model before loading the next.
            self._last = n, self._staying.get(n) or self._checked(n, self._load(n))
        return self._last[1].path.at(1.0)

    @property
    def rounding(self) -> _Allowing:
        return _Allowing((self.first.arithmetic.rounding, *self._later))

    def prepare(self, progress: Progress) -> None:
        self.first.arithmetic.prepare(progress)

    def confirm(self, policy: Policy, anchor: int) -> bool:
        n, update = self._last
        own = update.arithmetic
        if not self.first.arithmetic.confirm(self.current, anchor):
            return False
        if policy is not self.current and not own.confirm(policy, anchor):
            self._staying[n] = update
            return False
        if not self.rounding.covers(own.rounding):
            self._later += (own.rounding,)
            return False
        return True

    def provenance(self) -> Provenance:
        files = self._offered.files
        return replace(self.first.provenance(), candidate=Identity(files.name, files.files), path="list")

    def _checked(self, n: int, update: Update) -> Update:
        name = self.steps.entries[n]
        if update.provenance().candidate.files != self._offered.own[n].files:
            raise InputError(f"{name} changed while caba was using it. Try again once it is written.")
        if n and _form(update) != _form(self.first):
            raise InputError(
                f"{name} and {self.steps.entries[0]} differ in their classes, or in how they read the "
                "anchors. List candidates of one form."
            )
        return update


def _form(update: Update) -> Any:
    return update.output, update.provenance().tokens, list(getattr(update.layout, "classes", ()))


def _base(files: ModelFiles) -> Any:
    return files.base and (files.base.files, _base(files.base))


def _unfolded(given: Any, scratch: Scratch) -> Iterator[Stored]:
    folder = Path(given)
    try:
        record = json.loads((folder / LIST_FILE).read_bytes())
        if record["format"] != _FORMAT:
            raise InputError(f"{folder / LIST_FILE}: a newer caba wrote it. Upgrade caba.")
        names, kind = list(map(str, record["entries"])), str(record["kind"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / LIST_FILE}: not as caba wrote it ({error!r}). Copy it again.") from error
    for n, name in enumerate(names):
        (own := scratch.path / str(n)).mkdir()
        for file in folder.glob(f"{n}.*"):
            (own / file.name.partition(".")[2]).symlink_to(file.absolute())
        yield Stored(own, name, getattr(given, "base", None), kind=kind)
