"""`verify` for a store: its integrity, its signers, and its agreement with a checkpoint, reported apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from caba._errors import CabaError, InputError, VerificationError
from caba._files.folders import replacing_file
from caba._files.manifest import RECEIPT_NAME
from caba._progress import Progress
from caba._receipts.entry_checks import open_entry
from caba._receipts.signing import public_key
from caba._store.chain import Survey, survey
from caba._store.history import History
from caba._store.keys import key_file

_FAULTS_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class StoreVerification:
    """A history that is whole, with all its files.

    Attributes:
        signer: "trusted" if trusted keys signed every entry; "unchecked" if no key was named and your
            default one signed none.
        signers: How many entries each public key signed.
        checkpoint: The entry at which it agrees with the checkpoint, without which a removed tail is unseen.
        head: The last entry's hash.
        recomputed: The decisions that were reached again, if that was asked for.
        not_recomputed: Those that could not be, and why.
    """

    entries: int
    files: int
    version: int
    signer: Literal["trusted", "unchecked"]
    signers: dict[str, int]
    checkpoint: int | None
    head: str
    recomputed: list[int] | None
    not_recomputed: dict[int, str]


def verify_store(
    history: History,
    *,
    trust: Sequence[Path],
    checkpoint: Path | None,
    save_checkpoint: Path | None,
    recompute: bool | Sequence[int],
    device: str | None,
    progress: Progress,
) -> StoreVerification:
    """See `Store.verify`."""
    trusted = {public_key(path) for path in trust}
    head = history.ledger.head()
    found = survey(history.ledger.rows(through=head.last or 0), head)
    if faults := history.artifacts.faults(found.files):
        rest = [f"and {len(faults) - _FAULTS_SHOWN:,} more."] * (len(faults) > _FAULTS_SHOWN)
        raise VerificationError("\n".join([*(f"{fault}." for fault in faults[:_FAULTS_SHOWN]), *rest]))
    signer = _signer(history, found, trusted)
    agreed = None if checkpoint is None else _agreement(found, checkpoint)
    done, skipped = None, dict[int, str]()
    if recompute:
        from caba._workflow.store.recompute import recompute_history

        done, skipped = recompute_history(
            history, found, None if recompute is True else recompute, device, progress
        )
    if save_checkpoint is not None:
        _save(found, history.row(head.number).envelope, save_checkpoint)
    return StoreVerification(
        entries=len(found.hashes),
        files=len(found.files),
        version=found.state.serving,
        signer=signer,
        signers=dict(found.signers),
        checkpoint=agreed,
        head=found.last.hash,
        recomputed=done,
        not_recomputed=skipped,
    )


def _signer(history: History, found: Survey, given: set[str]) -> Literal["trusted", "unchecked"]:
    path = key_file(history.named_key)
    # To name a key is to ask for the check. Else a history signed anew from its start would pass in CI.
    named = history.named_key is not None or path is None
    own = {history.key.public} if named or (path and path.exists()) else set()
    if not given and not named and own.isdisjoint(found.signers):
        return "unchecked"
    for signer, count in found.signers.items():
        if signer not in given | own:
            more = f", and {count - 1:,} more," * (count > 1)
            raise VerificationError(
                f"Entry {found.first_signed[signer]}{more} is signed by {signer}, which is not a trusted "
                "key. If it is a colleague's or your CI's, give its public key with --trust."
            )
    return "trusted"


def _agreement(found: Survey, path: Path) -> int:
    path = path / RECEIPT_NAME if path.is_dir() else path
    try:
        link = open_entry(path.read_bytes())
    except CabaError as error:
        raise type(error)(f"{path}: {error}.") from error
    number, last = link.entry.number, len(found.hashes) - 1
    if link.entry.store != found.last.entry.store:
        raise VerificationError(
            f"{path} is a checkpoint of another store, or this history has been replaced."
        )
    if number > last:
        raise VerificationError(
            f"Entry {number} is in the checkpoint {path}, but the history ends at entry {last}: its tail is "
            "gone."
        )
    if found.hashes[number] != link.hash:
        raise VerificationError(
            f"Entry {number} is not the one in the checkpoint {path}: history was rewritten."
        )
    return number


def _save(found: Survey, envelope: str, path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: this is a folder. Name a file for the checkpoint.")
    if path.exists() and path.stat().st_size:
        # The earlier checkpoint may be the only evidence of a removed tail.
        try:
            open_entry(path.read_bytes())
        except CabaError as error:
            raise InputError(f"{path} holds something other than a checkpoint. Name another file.") from error
        _agreement(found, path)
    with replacing_file(path) as draft:
        draft.write_text(envelope, encoding="utf-8")
