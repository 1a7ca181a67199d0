"""A store as the verbs see it: read the head, look up entries, commit a change.

Files are made durable first. One transaction then adds the signed entry and moves the head, so a crash
leaves the whole old state or the whole new one. Reading the state loads no cryptography or numeric library.
"""

import base64
import getpass
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from caba._errors import CabaError, InputError, VerificationError
from caba._receipts.parts import StoreContract, Version
from caba._store.contract_file import CONTRACT_NAME, contract_of, differences, read_sections
from caba._store.ledger import HeadRow, Ledger, Row, Writer
from caba._store.state import State

if TYPE_CHECKING:
    from caba._receipts.entries import Change, Entry
    from caba._receipts.entry_checks import Link
    from caba._receipts.signing import SigningKey
    from caba._store.artifacts import Artifacts

FOLDER_NAME = ".caba"


class Head(NamedTuple):
    """The last entry's number and hash, the store's id, and the state."""

    number: int
    hash: str
    store: str
    state: State


class History:
    """The store of the contract in `root`, which need not exist yet."""

    def __init__(self, root: Path, key: Path | None, storage: dict[str, str]) -> None:
        self.root, self.folder, self.named_key = root, root / FOLDER_NAME, key
        self.trust_pickle = False
        self.cache = self.folder / "cache"
        where = {
            name: os.environ.get(f"CABA_{name.upper()}") or storage.get(name)
            for name in ("database", "artifacts")
        }
        self.ledger = Ledger(where["database"] or self.folder / "ledger.sqlite")
        self._files = where["artifacts"]

    @classmethod
    def open(cls, root: Path | None, key: Path | None) -> "History":
        """The store in `root`, or in the working folder or one above it.

        Raises:
            InputError: There is none, or it has a newer format.
        """
        places = [Path.cwd(), *Path.cwd().parents] if root is None else [root.absolute()]
        places = [place.parent if place.name in (FOLDER_NAME, CONTRACT_NAME) else place for place in places]
        found = next((place for place in places if (place / CONTRACT_NAME).is_file()), None)
        if found is None:
            raise InputError(
                f"{places[0]}: there is no {CONTRACT_NAME} here{' or above' * (root is None)}. "
                "Start a store with caba init MODEL, or name one with --store."
            )
        history = cls(found, key, read_sections(found / CONTRACT_NAME).get("storage", {}))
        if not history.ledger.exists():
            raise InputError(
                f"{history.ledger.name}: there is no ledger here. Restore {FOLDER_NAME}/, check [storage] in "
                f"{CONTRACT_NAME}, or start a history with caba init MODEL."
            )
        return history

    @cached_property
    def artifacts(self) -> "Artifacts":
        from caba._store.artifacts import Artifacts

        place = str(self.folder / "artifacts")
        if files := self._files:
            # Stores may share a place, and one's `gc` must never see another's files.
            shared = files if "://" in files else str(self.root / Path(files).expanduser())
            place = f"{shared.rstrip('/')}/{self.store}"
        return Artifacts(place, self.cache / "downloads")

    @cached_property
    def store(self) -> str:
        """The store's id."""
        return self.head().store

    @cached_property
    def key(self) -> "SigningKey":
        from caba._store.keys import own_key

        return own_key(self.named_key, self.folder)

    def make_folder(self) -> None:
        """Make `.caba/`, for its owner alone and out of version control, since it holds anchors."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if not (ignore := self.folder / ".gitignore").exists() or not ignore.stat().st_size:
            ignore.write_text("*\n")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder that lasts for one verb."""
        with tempfile.TemporaryDirectory(prefix="caba-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def written_contract(self) -> StoreContract:
        """What `caba.toml` says now, which may not be logged yet."""
        return contract_of(read_sections(self.root / CONTRACT_NAME), self.root / CONTRACT_NAME)

    def head(self) -> Head:
        """The state, checked against the digest in the last entry.

        Raises:
            VerificationError: They disagree.
        """
        return _checked(self.ledger.head())

    def ready(self) -> State:
        """The state that a change starts from, with any edit of the contract logged."""
        from caba._receipts.entries import ContractEdit
        from caba._retention.grid import grid_steps

        self.key  # noqa: B018 - Fail before any long work.
        self.make_folder()
        state, written = self.head().state, self.written_contract()
        if state.contract == written:
            return state
        grid_steps(grid=written.retention.grid, min_step=written.retention.min_step)
        return self.commit(
            lambda now: ContractEdit(contract=written, changed=differences(now.contract, written))
        )[1]

    def start(self, change: "Change") -> "Entry":
        """Make the ledger, with its first entry."""
        entry, row, state = self._sign(None, change, self.store)
        self.ledger.create(row, state.canonical())
        return entry

    def commit(self, build: Callable[[State], "Change"]) -> tuple["Entry", State]:
        """Append what `build` makes of the state, while no one else can change it."""
        with self.ledger.writing() as writer:
            return self.append(writer, build)

    def append(self, writer: Writer, build: Callable[[State], "Change"]) -> tuple["Entry", State]:
        """`commit`, within a transaction that is already open."""
        head = _checked(row := writer.head())
        # Never extend, and so vouch for, an entry that was changed after signing.
        read_row(row.number, row.envelope or "")
        change = build(head.state)
        if self.artifacts.missing(change.artifacts()):
            raise InputError("A file that this change needs is not in the store: caba gc has freed it.")
        entry, new, state = self._sign(head, change, head.store)
        writer.append(new, state.canonical())
        return entry, state

    def _sign(self, head: Head | None, change: "Change", store: str) -> tuple["Entry", Row, State]:
        from caba._receipts.entries import ENTRY_FORMAT, Entry, entry_bytes
        from caba._store.replay import apply

        number = head.number + 1 if head else 0
        state = apply(head.state if head else None, change, number)
        entry = Entry(
            format_version=ENTRY_FORMAT,
            store=store,
            number=number,
            previous=head.hash if head else None,
            created=datetime.now(UTC),
            actor=actor(),
            signer=self.key.public,
            state=state.fingerprint(),
            change=change,
        )
        envelope = self.key.envelope(entry_bytes(entry)).decode()
        # An entry that would not verify must never be committed, since it could not be taken back.
        read_row(number, envelope)
        return entry, row_of(entry, envelope), state

    def entries(self, *, last: int | None = None, **equal: object) -> list["Entry"]:
        """The entries with these values of `number`, `kind`, `version` or `candidate`, oldest first."""
        return [read_row(row.number, row.envelope).entry for row in self.ledger.find(last=last, **equal)]

    def row(self, number: int) -> Row:
        """An entry as it is stored.

        Raises:
            InputError: There is none of that number.
        """
        if not 0 <= number < 2**31 or not (rows := self.ledger.find(number=number)):
            raise InputError(
                f"There is no entry {number}. The entries are 0 to {self.head().number}: see caba log."
            )
        return rows[0]

    def entry(self, number: int) -> "Entry":
        return read_row(number, self.row(number).envelope).entry

    def version(self, number: int) -> tuple[Version, "Entry"]:
        """A version, and the entry that made it.

        Raises:
            InputError: There is none of that number.
            VerificationError: Its entry is gone, or is not the one that the state remembers.
        """
        state = self.head().state
        if not 0 <= number <= state.latest:
            raise InputError(f"There is no version {number}. The versions are 0 to {state.latest}.")
        for entry in self.entries(version=number):
            version = entry.change.shipped
            if version and version.number == number and state.versions.get(number, version) == version:
                return version, entry
        raise VerificationError(f"The entry that made v{number} is missing or has changed. Run caba verify.")


def actor() -> str:
    """Who is running caba."""
    try:
        return os.environ.get("CABA_ACTOR") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"


def row_of(entry: "Entry", envelope: str) -> Row:
    """An entry's row."""
    change = entry.change
    version = change.shipped.number if change.shipped else None
    candidate = change.candidate.digest if change.kind == "proposal" else None
    return Row(entry.number, change.kind, version, candidate, change.seen_items, envelope)


def read_row(number: int, envelope: str) -> "Link":
    """Open a stored entry.

    Raises:
        VerificationError: It has been changed, or stands in another's place.
        InputError: It has a newer format.
    """
    from caba._receipts.entry_checks import open_entry

    try:
        link = open_entry(envelope)
    except CabaError as error:
        raise type(error)(f"Entry {number}: {error}.") from error
    if link.entry.number != number:
        raise VerificationError(
            f"Entry {number}: its place holds entry {link.entry.number}, so entries were moved."
        )
    return link


def _checked(row: HeadRow) -> Head:
    try:
        payload = base64.b64decode(json.loads(row.envelope or "")["payload"])
        entry: Any = json.loads(payload)["predicate"]
        if entry["format_version"] != 1:
            read_row(row.number, row.envelope or "")
        if row.number == row.last and entry["state"] == hashlib.sha256(row.state.encode()).hexdigest():
            state = State.model_validate_json(row.state)
            return Head(row.number, hashlib.sha256(payload).hexdigest(), entry["store"], state)
    except (ValueError, KeyError, TypeError):
        pass
    raise VerificationError(
        "The store's state is not what its last entry signed. Run caba verify to see why."
    )
