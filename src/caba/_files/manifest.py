"""A model's identity: the SHA-256 of each of its files."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RECEIPT_NAME = "receipt.json"


def file_digest(path: Path) -> str:
    """SHA-256 of a file, or of what a link points to."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def manifest(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Hash files in parallel, sorted by name."""
    ordered = sorted(names)
    with ThreadPoolExecutor() as pool:
        return dict(zip(ordered, pool.map(file_digest, (folder / name for name in ordered)), strict=True))


def manifest_digest(files: Mapping[str, str]) -> str:
    """SHA-256 of the manifest as `sha256sum` prints it, sorted by name."""
    return hashlib.sha256("".join(f"{files[name]}  {name}\n" for name in sorted(files)).encode()).hexdigest()


def files_beside(folder: Path, record: str = RECEIPT_NAME) -> list[str]:
    """Every file in or below a folder but the record that describes them, by relative name."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(name for name in names if name != record)


def json_digest(value: object) -> str:
    """SHA-256 of a value as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
