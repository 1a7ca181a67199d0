"""What this copy of `.caba/` remembers about the attempt being evaluated.

Results do not say which model they came from. If a colleague's proposal supersedes yours while you evaluate,
these notes keep your results from being taken as evidence for their model. The ledger does not rely on them.
"""

import json
from contextlib import suppress
from typing import Any, Literal

from caba._errors import InputError
from caba._receipts.parts import Request
from caba._store.history import History
from caba._workflow.store.request_document import request_document

_FILES = {"proposed": "request.json", "exported": "exported.json"}


def note(history: History, event: Literal["proposed", "exported"], request: Request) -> None:
    """Write down a request. The attempt stands even if that fails."""
    with suppress(OSError):
        history.make_folder()
        (history.folder / _FILES[event]).write_text(json.dumps(request_document(request), indent=2) + "\n")


def forget(history: History) -> None:
    """Drop the notes of an attempt that has been judged."""
    for name in _FILES.values():
        with suppress(OSError):
            (history.folder / name).unlink()


def require_meant(history: History, request: Request, attempt: int | None) -> None:
    """Check that the open attempt is the one named or, if none is, the one last worked on here.

    Raises:
        InputError: It is another, or there is no telling.
    """
    if attempt not in (None, request.attempt):
        raise InputError(f"Attempt {attempt} is not open: attempt {request.attempt} is. See caba log.")
    noted = _read(history, "exported") or _read(history, "proposed")
    if attempt is None and not noted:
        raise InputError(
            f"Attempt {request.attempt} was neither proposed nor exported in this folder, so these results "
            f"could be another model's. If they answer its request, add --attempt {request.attempt}."
        )
    if attempt is None and noted["models"]["staged"]["digest"] != request.staged_digest:
        raise InputError(
            f"The model last handed out here is that of attempt {noted['attempt']}, but attempt "
            f"{request.attempt} has staged another. Evaluate that one (caba export DIR --staged) or, if "
            f"these results are its own, add --attempt {request.attempt}."
        )


def _read(history: History, event: str) -> Any:
    try:
        return json.loads((history.folder / _FILES[event]).read_bytes())
    except (OSError, ValueError):
        return None
