"""Moving the pointer other than by the keys: `init`, `rollback` and `override`. Also `withdraw`."""

import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from caba._errors import InputError
from caba._files.folders import sync
from caba._models.kinds import LIST_FILE, kind_named
from caba._models.settings import Settings
from caba._models.stored import model_files
from caba._receipts.entries import Entry, Init, Override, Proposal, Rollback, Withdrawal
from caba._receipts.parts import StoredModel, Version
from caba._retention.grid import grid_steps
from caba._store.contract_file import CONTRACT_NAME, contract_of, contract_text, read_sections
from caba._store.history import History, actor
from caba._store.keys import own_key
from caba._store.ledger import has_password
from caba._store.state import State
from caba._workflow.store.models import described, keep, model_paths, named_model, next_version, require_held


def init(
    model: Any,
    root: Path,
    key: Path | None,
    *,
    retention_only: bool,
    budget: float | None,
    database: str | None,
    artifacts: str | None,
    trust_pickle: bool,
) -> History:
    """See `Store.init`."""
    if database and has_password(database):
        raise InputError(
            f"{CONTRACT_NAME} must hold no password. Leave it out, and set PGPASSWORD or CABA_DATABASE."
        )
    if artifacts and urlsplit(artifacts).password:
        raise InputError(f"{CONTRACT_NAME} must hold no password. Give that URL as CABA_ARTIFACTS.")
    path = root / CONTRACT_NAME
    text = contract_text(
        budget=0.05 if budget is None else budget,
        retention_only=retention_only,
        database=database,
        artifacts=artifacts,
    )
    sections = read_sections(path, None if path.exists() else text)
    contract, storage = contract_of(sections, path), sections.get("storage", {})
    grid_steps(grid=contract.retention.grid, min_step=contract.retention.min_step)
    history = History(root, key, storage)
    if history.ledger.exists():
        raise InputError(
            f"{history.ledger.name} already holds a history. See caba status, or use another folder."
        )
    asked: list[tuple[object, object]] = [
        (retention_only or None, not contract.utility.required),
        (budget, contract.retention.budget),
    ]
    asked += [(database, storage.get("database")), (artifacts, storage.get("artifacts"))]
    if any(wanted not in (None, written) for wanted, written in asked):
        raise InputError(f"{path} exists, and says otherwise than these options. Edit it, or leave them out.")
    files = model_files(model, Settings(trust_pickle=trust_pickle))
    history.key, history.store = own_key(key, history.folder, create=True), secrets.token_hex(16)
    root.mkdir(parents=True, exist_ok=True)
    history.make_folder()
    keep(history, files)
    if not path.exists():
        (draft := history.folder / CONTRACT_NAME).write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
        sync(root)
    first = Version(number=0, model=described(files), lineage=0)
    history.start(Init(version=first, contract=contract))
    return history


def withdraw(history: History, reason: str | None) -> Entry:
    """See `Store.withdraw`."""
    history.ready()

    def withdrawal(state: State) -> Withdrawal:
        if state.attempt is None:
            raise InputError("No model is staged, so there is nothing to withdraw.")
        return Withdrawal(proposal=state.attempt.proposal, reason=reason)

    return history.commit(withdrawal)[0]


def rollback(history: History, version: str | int | None, reason: str | None) -> Entry:
    """See `Store.rollback`."""
    seen = history.ready()
    if version is None and seen.current.parent is None:
        raise InputError("v0 is serving, and nothing came before it.")
    name, model, entry = named_model(history, f"v{seen.current.parent}" if version is None else version)
    target = entry.change.shipped
    if not name.startswith("v") or target is None:
        raise InputError(
            f"{name} has never served. Name a version, such as v0; caba override ships other models."
        )
    if target.number == seen.serving:
        raise InputError(f"{name} is already serving.")
    _require_whole(history, model, name)

    def change(state: State) -> Rollback:
        _require_unmoved(state, seen)
        return Rollback(parent=state.serving, to=target, reason=reason)

    return history.commit(change)[0]


def override(
    history: History, candidate: Any, *, reason: str, who: str | None, proposal: int | None
) -> Entry:
    """See `Store.override`."""
    if not reason.strip():
        raise InputError("Give a reason, for the record.")
    if candidate is not None and proposal is not None:
        raise InputError("Give a candidate or --entry, not both.")
    seen = history.ready()
    source = None
    if candidate is None:
        proposal, source = _proposal(history, seen, proposal)
        model = source.staged or source.candidate
        if LIST_FILE in model.files:
            raise InputError(
                f"Entry {proposal} rejected a list of candidates. Give the one that is to serve."
            )
        require_held(history, model, f"the model of entry {proposal}")
        _require_whole(history, model, f"entry {proposal}")
    else:
        files = model_files(candidate, Settings(trust_pickle=history.trust_pickle))
        model = described(files)
        if not kind_named(model.kind).follows(kind_named(seen.current.model.kind)):
            raise InputError(
                f"{model.name} is another kind of model than this store's. Start a store for it."
            )
        keep(history, files)
    if model.digest == seen.current.model.digest:
        raise InputError(f"That model is already serving, as v{seen.serving}.")
    gated = (
        source is not None
        and source.staged is not None
        and _still_holds(history, source, proposal or 0, seen)
    )

    def change(state: State) -> Override:
        _require_unmoved(state, seen)
        version = next_version(state, model)
        if not gated and model.representation != state.current.model.representation:
            version = version.model_copy(update={"lineage": version.number})
        waived: Any = ["retention"] * (not gated) + ["utility"] * (gated or state.contract.utility.required)
        return Override(
            version=version,
            who=who or actor(),
            reason=reason,
            waived=waived,
            proposal=proposal,
            charged=source is None or source.request is None,
        )

    return history.commit(change)[0]


def _proposal(history: History, state: State, number: int | None) -> tuple[int, Proposal]:
    """The proposal named or, by default, the last one since the pointer moved."""
    entries = history.entries(kind="proposal", last=1) if number is None else [history.entry(number)]
    for entry in entries:
        if isinstance(entry.change, Proposal) and (number is not None or entry.number > state.pointer_entry):
            return entry.number, entry.change
    raise InputError("There is no such proposal to ship. Name a candidate, or a proposal with --entry.")


def _still_holds(history: History, proposal: Proposal, number: int, state: State) -> bool:
    """Whether nothing but its own attempt has changed the store since the gate passed it."""
    later = history.entries(kind="admission", last=1)
    closed = (
        any(e.change.kind == "admission" and e.change.proposal == number for e in later) and not state.attempt
    )
    return state.serving == proposal.parent and state.counter == proposal.counter + 1 + closed


def _require_whole(history: History, model: StoredModel, name: str) -> None:
    if not model.hub:
        model_paths(history, model, name)
    if model.base:
        _require_whole(history, model.base, f"the base of {name}")


def _require_unmoved(state: State, seen: State) -> None:
    if state.counter != seen.counter:
        raise InputError("The store changed meanwhile, and nothing was done. See caba status, and try again.")
