"""`status`: the state, for a person or a script. It reads one row, however long the history."""

from typing import Any

from caba._receipts.parts import Group, Task
from caba._store.contract_file import differences
from caba._store.history import History
from caba._store.state import State


def status(history: History) -> dict[str, Any]:
    """See `Store.status`."""
    head = history.head()
    state, model = head.state, head.state.current.model
    return {
        "version": state.serving,
        "model": {"name": model.name, "kind": model.kind, "digest": model.digest},
        "latest_version": state.latest,
        "entries": head.number + 1,
        "head": head.hash,
        "store": head.store,
        "contract": state.contract.model_dump(),
        "anchors": [group_facts(name, group) for name, group in state.groups.items()],
        "tasks": [task_facts(name, task, state) for name, task in state.tasks.items()],
        "account": {"delta": state.contract.utility.delta, **state.account.model_dump()},
        "staged": _staged(state),
        "warnings": _warnings(history, state),
    }


def group_facts(name: str, group: Group) -> dict[str, Any]:
    """A group, without the ids of its anchors."""
    counts = {"quarantined": len(group.quarantined), "pinned": len(group.pinned)}
    return {"group": name, **group.model_dump(exclude={"suffix", "lineage"}), **counts}


def task_facts(name: str, task: Task, state: State) -> dict[str, Any]:
    """A task, with the contract's settings where it has none."""
    standing = "retired" if task.retired else "pending" if task.reference is None else "protected"
    settings = task.resolved(state.contract.utility).model_dump(exclude={"retired"})
    return {"task": name, "status": standing, **settings}


def _staged(state: State) -> dict[str, Any] | None:
    if (attempt := state.attempt) is None:
        return None
    from caba._workflow.store.request_document import request_document

    return {
        "entry": attempt.proposal,
        "name": attempt.staged.name,
        "stale": attempt.counter != state.counter,
        "request": request_document(attempt.request),
    }


def _warnings(history: History, state: State) -> list[str]:
    warnings = []
    if newer := sorted(version for version in state.references if version > state.serving):
        warnings.append(
            f"The serving version, v{state.serving}, is older than the reference "
            f"{', '.join(f'v{n}' for n in newer)}: it may lack what that was accepted for, and the next "
            "update still answers to it."
        )
    if stale := state.stale_groups:
        warnings.append(
            f"The anchors of {', '.join(stale)} are stale: the backbone, tokenizer or template changed."
        )
    if not any(g.reference is not None and g.count > len(g.quarantined) for g in state.groups.values()):
        warnings.append("No anchor protects yet. Add some with caba anchors add FILE.")
    if state.attempt and state.attempt.counter != state.counter:
        warnings.append("The staged model is stale, since the store changed after it. Propose it again.")
    if edits := differences(state.contract, history.written_contract()):
        warnings.append(f"caba.toml has an edit that will be logged when next used: {'; '.join(edits)}.")
    return warnings
