"""Walking a whole history: every link, every rule, and the state rebuilt from nothing. It sees rows only."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from caba._errors import VerificationError
from caba._receipts.entries import Freeing
from caba._receipts.entry_checks import Link
from caba._store.history import read_row, row_of
from caba._store.ledger import HeadRow, Row
from caba._store.replay import apply
from caba._store.state import State


def walk(rows: Iterable[Row]) -> Iterator[tuple[Link, State | None, State]]:
    """Each entry, with the states before and after it.

    Raises:
        VerificationError: An entry has been changed, dropped or moved, or breaks a rule.
    """
    state, before = None, None
    for number, row in enumerate(rows):
        if row.number != number:
            raise VerificationError(f"Entry {number} is missing: entry {row.number} stands next.")
        link = read_row(number, row.envelope)
        entry = link.entry
        if entry.previous != (before and before.hash) or (before and entry.store != before.entry.store):
            raise VerificationError(
                f"Entry {number - 1} is not the one that entry {number} follows: one of them has been "
                "replaced."
            )
        if row != row_of(entry, row.envelope):
            raise VerificationError(f"Entry {number}: its row's columns do not match what was signed.")
        try:
            after = apply(state, entry.change, number)
        except VerificationError as error:
            raise VerificationError(f"Entry {number}: {error}.") from error
        yield link, state, after
        state, before = after, link


@dataclass
class Survey:
    """What a whole history holds.

    Attributes:
        files: Each file that an entry stored and none has freed, with a description.
        first_signed: The first entry that each key signed.
    """

    last: Link
    state: State
    hashes: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    signers: Counter[str] = field(default_factory=Counter)
    first_signed: dict[str, int] = field(default_factory=dict)


def survey(rows: Iterable[Row], head: HeadRow) -> Survey:
    """Walk the history, and compare its end with the head.

    Raises:
        VerificationError: As for `walk`, or the head is not what the entries add up to.
    """
    found = None
    for link, _, state in walk(rows):
        entry, found = link.entry, found or Survey(link, state)
        found.last, found.state = link, state
        found.hashes.append(link.hash)
        found.signers[entry.signer] += 1
        found.first_signed.setdefault(entry.signer, entry.number)
        for digest, description in entry.change.artifacts().items():
            found.files.setdefault(digest, f"Entry {entry.number}: {description}")
        if isinstance(entry.change, Freeing):
            for digest in entry.change.files:
                found.files.pop(digest, None)
    count = len(found.hashes) if found else 0
    if found is None or count <= head.number:
        raise VerificationError(
            f"Entry {count} is missing: the head says that the history ends at {head.number}."
        )
    if count - 1 != head.number:
        raise VerificationError(f"The head has been moved back to entry {head.number}, from {count - 1}.")
    if found.state.fingerprint() != found.last.entry.state:
        raise VerificationError(
            f"Entry {head.number}: the state that it signed is not what the entries add up to."
        )
    if found.state.canonical() != head.state:
        raise VerificationError("The state in the ledger's head row is not what the entries add up to.")
    return found
