"""`gc`: delete the files that nothing refers to and, if asked, those that only the past does."""

from typing import Any

from caba._errors import InputError
from caba._models.kept import prune_kept
from caba._receipts.entries import Freeing
from caba._store.chain import Survey, survey
from caba._store.history import History


def free(history: History, keep: int | None, *, dry_run: bool) -> dict[str, Any]:
    """See `Store.gc`."""
    if keep is not None and keep < 0:
        raise InputError(f"--keep is {keep}. Give a number of versions from 0.")
    if not dry_run:
        history.ready()
    head = history.ledger.head()
    found = survey(history.ledger.rows(through=head.number), head)
    past = set() if keep is None else _past(history, found, keep)
    needed, number = found.files.keys() - past, head.number
    if past and not dry_run:
        # Logged first: after a crash, the files are merely left for the next run.
        with history.ledger.writing() as writer:
            _require_same(writer.head().number, number)
            number = history.append(writer, lambda _: Freeing(files=sorted(past)))[0].number
    doomed = {name: size for name, size in history.artifacts.sizes().items() if name not in needed}
    cached = 0
    if not dry_run:
        # Under the lock, since a commit checks there that its files exist.
        with history.ledger.writing() as writer:
            _require_same(writer.head().number, number)
            history.artifacts.delete(doomed)
        cached = prune_kept(history.cache / "kept", {model.digest for model in found.state.models})
    return {"files": len(doomed), "bytes": sum(doomed.values()) + cached, "dry_run": dry_run}


def _past(history: History, found: Survey, keep: int) -> set[str]:
    """The files that neither the state nor the last `keep` versions need."""
    needed = found.state.artifacts() | set(history.ledger.item_files())
    for number in range(max(0, found.state.latest + 1 - keep), found.state.latest + 1):
        needed |= history.version(number)[0].model.artifacts().keys()
    return found.files.keys() - needed


def _require_same(found: int, expected: int) -> None:
    if found != expected:
        raise InputError("The store changed meanwhile, and nothing was deleted. Run caba gc again.")
