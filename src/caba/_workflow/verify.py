"""`caba.verify`: check a receipt, its signer and the files beside it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from caba._errors import CabaError, InputError, VerificationError, unreadable
from caba._files.manifest import RECEIPT_NAME, files_beside, manifest
from caba._receipts.checks import differing_files, open_receipt
from caba._receipts.entries import Admission, Proposal
from caba._receipts.entry_checks import is_entry, open_entry
from caba._receipts.signing import public_key

_LARGEST_RECEIPT = 64 << 20


@dataclass(frozen=True)
class Verification:
    """A receipt that is whole, and whose files are those it shipped.

    Attributes:
        verdict: The decision that it records, which may be a rejection. From a store it may also
            be "staged", or the kind of an entry that no key decided, such as "init" or "override".
        step: The step that it kept, if the gate ran.
        files: How many shipped files were checked.
        signer: "trusted" if a given key signed it; "unchecked" if it is signed and no key was given.
        public_key: The signer's key in hex.
        receipt: The statement, as JSON data.
    """

    verdict: str
    step: float | None
    files: int
    signer: Literal["trusted", "unchecked", "unsigned"]
    public_key: str | None
    receipt: dict[str, Any] = field(repr=False)


def verify(
    receipt: str | os.PathLike[str],
    *,
    trust: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    model: str | os.PathLike[str] | None = None,
) -> Verification:
    """Check that a receipt is whole and consistent, and that the model is the one it shipped.

    Nothing is measured again. Without `trust`, anyone could have written the receipt.

    Args:
        receipt: `receipt.json`, or the folder that holds it, from a gate or a store's export.
        trust: PEM files of keys, one of which must have signed it.
        model: The shipped model's folder, if it is not the receipt's.

    Raises:
        VerificationError: The receipt or a file has changed, or no trusted key signed it.
        InputError: The receipt or a key cannot be read.
    """
    path = Path(receipt, RECEIPT_NAME) if Path(receipt).is_dir() else Path(receipt)
    trusted = [public_key(key) for key in ([trust] if isinstance(trust, str | os.PathLike) else trust)]
    folder = path.parent if model is None else Path(model)
    try:
        if path.stat().st_size > _LARGEST_RECEIPT:
            raise InputError(f"it is larger than {_LARGEST_RECEIPT >> 20} MiB, which no receipt is")
        content = path.read_bytes()
        claimed, shipped = _store_entry(content) if is_entry(content) else _gate_receipt(content)
        names = [name for name in files_beside(folder) if _could_load(folder / name, path, folder)]
        # A rejection kept among other files makes no claim about them.
        found = manifest(folder, names) if shipped else {}
    except OSError as error:
        raise unreadable(error.filename, error) from error
    except CabaError as error:
        raise type(error)(f"{path}: {error}.") from error
    key = claimed.public_key
    if trusted and key not in trusted:
        cause = f"it is signed by {key}, which is not a trusted key" if key else "it is not signed"
        raise VerificationError(f"{path}: {cause}.")
    if faults := differing_files(shipped, found):
        raise VerificationError(
            f"{folder}: these are not the files that {path.name} shipped ({'; '.join(faults)}). "
            "If the model is in another folder, name it with --model."
        )
    return replace(claimed, signer="trusted") if trusted else claimed


def _gate_receipt(content: bytes) -> tuple[Verification, dict[str, str]]:
    opened = open_receipt(content)
    record = opened.record
    files = record.models.shipped.files if record.models.shipped else {}
    signer: Any = "unchecked" if record.signer else "unsigned"
    return Verification(
        record.verdict, record.step, len(files), signer, record.signer, opened.statement
    ), files


def _store_entry(content: bytes) -> tuple[Verification, dict[str, str]]:
    entry, _, payload = open_entry(content)
    change = entry.change
    files = change.model.files if change.model else {}
    verdict, step = (
        (change.verdict, change.gate.step)
        if isinstance(change, Proposal | Admission)
        else (change.kind, None)
    )
    return Verification(verdict, step, len(files), "unchecked", entry.signer, json.loads(payload)), files


def _could_load(file: Path, receipt: Path, folder: Path) -> bool:
    """Loaders ignore a model card and hidden files, which hubs and version control add."""
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return not (hidden or file.suffix == ".md" or file.resolve() == receipt.resolve())
