"""Folders and files that appear whole or not at all."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from caba._errors import InputError

NEW_FOLDER = "Choose a new or empty folder for --out."


class Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="caba-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes `target`'s place, synced to disk, if the block succeeds.

    Whatever `target` held is deleted: the caller has checked that it may be.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        # safetensors writes for its owner alone, and a server often runs as another user.
        mode = new.stat().st_mode & 0o666
        for path in new.rglob("*"):
            if path.is_file():
                path.chmod(mode)
            sync(path)
        sync(new)
        try:
            if not (target.exists() and _exchanged(new, target)):
                if target.exists():
                    target.rename(old)
                new.rename(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise
        sync(target.parent)


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yield a path in an empty folder. If the block succeeds, the file there takes `target`'s place."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        yield (draft := Path(scratch, target.name))
        sync(draft)
        draft.replace(target)
    sync(target.parent)


@contextmanager
def written(out: Path) -> Iterator[Path]:
    """`replacing`, for a model's folder that the user named.

    Raises:
        InputError: It cannot be written.
    """
    from safetensors import SafetensorError

    try:
        with replacing(out) as folder:
            yield folder
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{out}: cannot be written ({error}). Check its permissions and the free space."
        ) from error


def entries_to_replace(out: Path) -> list[str]:
    """The names that writing a folder here would delete.

    Raises:
        InputError: No folder can take its place.
    """
    if not out.is_dir():
        if (blocker := next(path for path in (out, *out.resolve().parents) if path.exists())).is_file():
            raise InputError(f"{blocker}: this is a file, and caba writes a folder. {NEW_FOLDER}")
        return []
    if out.samefile(Path.cwd()) or out.resolve().is_mount():
        raise InputError(
            f"{out}: the working folder or a mount point cannot be replaced whole. Name a folder in it."
        )
    return sorted(path.name for path in out.iterdir())


def sync(path: Path) -> None:
    """Make a file, or the names in a folder, durable."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchanged(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can, so that neither name is ever missing."""
    if sys.platform != "linux":
        return False
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    working_folder, exchange = -100, 2
    return bool(rename and rename(working_folder, bytes(first), working_folder, bytes(second), exchange) == 0)
