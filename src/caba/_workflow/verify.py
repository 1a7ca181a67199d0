"""`caba.verify`: check a receipt, its signer and the files beside it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from caba._errors import CabaError, InputError, VerificationError
from caba._files.manifest import RECEIPT_NAME, files_beside_receipt, manifest
from caba._receipts.checks import file_faults, open_receipt
from caba._receipts.signing import public_key

_LARGEST_RECEIPT = 64 << 20


@dataclass(frozen=True)
class Verification:
    """A receipt that is whole, and whose files are those it shipped.

    Attributes:
        verdict: The decision that it records, which may be a rejection.
        step: The step that it kept.
        files: How many shipped files were checked.
        signer: "trusted" if one of the given keys signed it; "unchecked" if it is signed and no key was given.
        public_key: The signer's key in hex.
        receipt: The statement, as JSON data.
    """

    verdict: Literal["accept", "reject"]
    step: float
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
        receipt: `receipt.json`, or the folder that holds it.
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
        opened = open_receipt(path.read_bytes())
        record = opened.record
        names = [name for name in files_beside_receipt(folder) if _could_load(folder / name, path, folder)]
        # A rejection kept among other files makes no claim about them.
        found = manifest(folder, names) if record.models.shipped else {}
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}). Check the path.") from error
    except CabaError as error:
        raise type(error)(f"{path}: {error}.") from error
    if trusted and record.signer not in trusted:
        cause = (
            f"it is signed by {record.signer}, which is not a trusted key"
            if record.signer
            else "it is not signed"
        )
        raise VerificationError(f"{path}: {cause}.")
    if faults := file_faults(record, found):
        raise VerificationError(
            f"{folder}: these are not the files that {path.name} shipped ({'; '.join(faults)}). "
            "If the model is in another folder, name it with --model."
        )
    signer: Any = "trusted" if trusted else "unchecked" if record.signer else "unsigned"
    return Verification(record.verdict, record.step, len(found), signer, record.signer, opened.statement)


def _could_load(file: Path, receipt: Path, folder: Path) -> bool:
    """Loaders ignore a model card and hidden files, which hubs and version control add."""
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return not (hidden or file.suffix == ".md" or file.resolve() == receipt.resolve())
