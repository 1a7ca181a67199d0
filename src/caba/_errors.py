"""Exceptions, divided by who must act.

Accept, reject and defer are results. An exception means that no verdict could be reached. Messages
name the input, what was found and the fix, and hold no terminal markup.
"""

import importlib
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class CabaError(Exception):
    """The base of every error that caba raises on purpose."""


class InputError(CabaError):
    """A file, model or setting cannot be used. The caller must change it."""


class VerificationError(CabaError):
    """A receipt, or something that it describes, is not what it claims to be."""


def some(names: Iterable[object], most: int = 3) -> str:
    """List the first few names for a message, and count the rest."""
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def counted(number: int, noun: str) -> str:
    """A number with its noun."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def unusable(error: OSError) -> InputError:
    """A full disk, or a path that cannot be used, as the caller's to mend."""
    place = f"{error.filename}: " if error.filename else ""
    return InputError(
        f"{place}{error.strerror or error}. Check the path, its permissions and the free space."
    )


def unreadable(path: object, error: OSError) -> InputError:
    """The error for a user's file that cannot be opened."""
    return InputError(f"{path}: cannot be read ({error.strerror or error}). Check the path.")


def printable(text: object) -> str:
    """Spell out the characters that a terminal would obey, or that would hide or reorder others."""
    if (shown := str(text)).isprintable():
        return shown
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in shown)


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency.

    Raises:
        InputError: It is not installed.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. Run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """What adds an extra to this very installation, whether it came from a folder, a wheel or git.

    It names the interpreter, since an installer elsewhere would look for caba in an index.
    """
    from importlib.metadata import distribution

    python = shlex.quote(sys.executable)
    if (distribution("caba").read_text("INSTALLER") or "").strip() == "uv":
        return f'uv pip install --python {python} "caba[{extra}]"'
    return f'{python} -m pip install "caba[{extra}]"'
