"""Heads as `.npz` and `.safetensors` files."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.matrix import DAMAGE
from caba._errors import InputError, some, unreadable
from caba._models.linear.head import Head
from caba._models.update import Identity, Stored

SUFFIXES = (".npz", ".safetensors")
_NAMES = ("classes", "features")


@dataclass(frozen=True)
class HeadFile:
    """A head, and the file that it was read from or would be written as."""

    head: Head
    name: str
    suffix: str
    stored: bytes | None = None

    @classmethod
    def read(cls, model: Any, role: str) -> "HeadFile":
        """Read a file, or a folder that a gate wrote, or take a head in memory.

        Raises:
            InputError: The file is missing or damaged, or holds something other than one head.
        """
        if isinstance(model, Head):
            return cls(model, role, ".npz" if model.weight.dtype.kind == "f" else ".safetensors")
        path = head_in(Path(model)) or Path(model)
        head, content = _read_head(path)
        return cls(head, model.name if isinstance(model, Stored) else str(path), path.suffix.lower(), content)

    def content(self) -> bytes:
        """The file's bytes."""
        return self.stored or head_bytes(self.head, self.suffix)

    def identity(self) -> Identity:
        """Its digest, under the name that a gate would give it."""
        return Identity(self.name, {f"model{self.suffix}": hashlib.sha256(self.content()).hexdigest()})


def head_in(folder: Path) -> Path | None:
    """The head that a gate wrote to a folder, if that is what the folder holds."""
    if (folder / "config.json").exists():
        return None
    return next((file for suffix in SUFFIXES if (file := folder / f"model{suffix}").is_file()), None)


def _read_head(path: Path) -> tuple[Head, bytes]:
    try:
        content = path.read_bytes()
        arrays = _from_npz(content) if path.suffix.lower() == ".npz" else _from_safetensors(content)
    except OSError as error:
        raise unreadable(path, error) from error
    except DAMAGE as error:
        raise InputError(
            f"{path}: not a whole {path.suffix} file of numbers and strings ({error}). Save it again."
        ) from error
    if set(arrays) - set(_NAMES) != {"weight", "bias"}:
        raise InputError(
            f"{path}: holds [{some(arrays, 5)}]. A linear head has 'weight' and 'bias', and may have "
            "'classes' and 'features'. For a language model, give its folder."
        )
    try:
        return Head(**arrays), content
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def head_bytes(head: Head, suffix: str) -> bytes:
    """The content of a head's file."""
    names: dict[str, Any] = {name: getattr(head, name) for name in _NAMES if getattr(head, name) is not None}
    if suffix == ".npz":
        content = io.BytesIO()
        np.savez(content, weight=head.weight, bias=head.bias, **names)
        return content.getvalue()
    from safetensors.numpy import save

    metadata = {name: value if isinstance(value, str) else json.dumps(value) for name, value in names.items()}
    return save({"weight": head.weight, "bias": head.bias}, metadata or None)


def _from_npz(content: bytes) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
        arrays = {name: np.asarray(archive[name]) for name in archive}
    return {name: array.tolist() if name in _NAMES else array for name, array in arrays.items()}


def _from_safetensors(content: bytes) -> dict[str, Any]:
    import ml_dtypes
    from safetensors import SafetensorError, deserialize

    types = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
    try:
        tensors = deserialize(content)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise ValueError(error) from error
    if other := {tensor["dtype"] for _, tensor in tensors} - set(types):
        raise ValueError(f"it holds {some(other)} values, not floating-point ones")
    arrays = {name: np.frombuffer(t["data"], types[t["dtype"]]).reshape(t["shape"]) for name, t in tensors}
    # The library gives a file's metadata only by opening it again, when it may have changed.
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    names = {name: metadata[name] for name in _NAMES if name in metadata}
    return arrays | {name: json.loads(text) if text.startswith("[") else text for name, text in names.items()}
