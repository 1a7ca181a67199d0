"""Failures of other libraries on users' files."""

from collections.abc import Iterator
from contextlib import contextmanager

from caba._errors import InputError


@contextmanager
def blaming(subject: str, fix: str) -> Iterator[None]:
    """Turn what a library raises on a user's files, which can be of any type, into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(f"{subject}: {cause or type(error).__name__}. {fix}") from error
