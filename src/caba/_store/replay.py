"""The rules of a history: what each entry does to the state, and what it may not do.

The same rules run before a commit and in `verify`. They see values only.
"""

from collections.abc import Callable, Collection
from typing import Any

from caba._errors import VerificationError
from caba._receipts import entries as form
from caba._receipts.parts import Account, Group, Task, Version
from caba._store.state import Attempt, State


def apply(state: State | None, change: form.Change, number: int) -> State:
    """The state after entry `number`.

    Raises:
        VerificationError: The entry does not follow from the state before it.
    """
    if state is None or isinstance(change, form.Init):
        if state is not None or not isinstance(change, form.Init) or change.version.number:
            raise VerificationError("a history has one first entry, which makes version 0")
        return State(
            counter=0,
            serving=0,
            latest=0,
            pointer_entry=0,
            versions={0: change.version},
            contract=change.contract,
            groups={},
            tasks={},
            account=Account(attempts=0, unaccepted=0),
        )
    after = _RULES[change.kind](state, change, number)
    if after.counter == state.counter:
        return after
    needed = after.references | {after.serving}
    _require(needed <= after.versions.keys(), "it names a reference that the store does not hold")
    return _with(after, versions={n: version for n, version in after.versions.items() if n in needed})


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise VerificationError(otherwise)


def _with(state: State, **fields: Any) -> State:
    return state.model_copy(update=fields)


def _moved(state: State, **fields: Any) -> State:
    """A change that makes proposals in flight, and any staged model, stale."""
    return _with(state, counter=state.counter + 1, **fields)


def _charged(account: Account) -> Account:
    return Account(attempts=account.attempts + 1, unaccepted=account.unaccepted + 1)


def _contract(state: State, change: form.ContractEdit, _: int) -> State:
    return _moved(state, contract=change.contract)


def _anchors(state: State, change: form.AnchorEdit, _: int) -> State:
    groups = {name: group for name, group in (state.groups | change.groups).items() if group}
    touched = [*change.groups.values(), *map(state.groups.get, change.groups)]
    # No decision so far has depended on a group that is still waiting.
    protecting = any(group and group.reference is not None for group in touched)
    return (_moved if protecting else _with)(state, groups=groups)


def _task(state: State, change: form.TaskEdit, _: int) -> State:
    versions = state.versions | ({change.reference.number: change.reference} if change.reference else {})
    return _moved(state, tasks=state.tasks | {change.name: change.task}, versions=versions)


def _proposal(state: State, change: form.Proposal, number: int) -> State:
    gate, terms, request = change.gate, state.contract.retention, change.request
    _require(
        (change.parent, change.counter, gate.models.current.digest)
        == (state.serving, state.counter, state.current.model.digest),
        "it was decided against another state than the one before it",
    )
    _require(
        change.contract == state.contract and terms.governs(gate),
        "it was decided under another contract than the one in force",
    )
    _require(set(change.groups) <= state.groups.keys(), "it names anchors that the store did not hold")
    _require(_covers(state, change), "it was not measured on every protecting anchor, from its reference")
    queried = {
        name: state.groups[name].model_copy(
            update={"queries": state.groups[name].queries + gate.anchors.queries}
        )
        for name in change.groups
    }
    state = _with(state, groups=state.groups | queried)
    intends = change.intent.tags if change.intent else []
    if change.version:
        _require(
            not state.contract.utility.required, "it ships without the utility key that the contract requires"
        )
        return _ship(state, change.version, number, intends)
    if request is None or change.staged is None:
        return state
    _require(request.account == state.account, "its request misstates the error account")
    _require(
        {d.task: d.comparator for d in request.demands if d.role == "protected"} == state.protected,
        "its request does not compare every protected task with its reference",
    )
    attempt = Attempt(
        proposal=number, counter=state.counter + 1, staged=change.staged, request=request, intends=intends
    )
    return _moved(state, attempt=attempt, account=_charged(state.account))


def _covers(state: State, change: form.Proposal) -> bool:
    protecting = sum(g.count - len(g.quarantined) for g in state.groups.values() if g.reference is not None)
    gate, exempt = change.gate, len(change.intent.anchors) if change.intent else 0
    pinned = {f"v{n}": version.model.digest for n, version in state.versions.items()}
    budget = state.contract.retention.reference_budget
    return protecting - exempt == gate.anchors.count == sum(r.anchors for r in gate.references) and all(
        (r.digest, r.budget) == (pinned.get(r.name), budget) for r in gate.references
    )


def _open_attempt(state: State, proposal: int) -> Attempt:
    if state.attempt is None or state.attempt.proposal != proposal:
        raise VerificationError(f"the attempt of entry {proposal} was not open")
    return state.attempt


def _live(state: State, change: form.LiveStart, _: int) -> State:
    attempt = _open_attempt(state, change.proposal)
    _require(not attempt.running, "it starts a live evaluation again")
    return _with(state, attempt=attempt.model_copy(update={"running": True}))


def _admission(state: State, change: form.Admission, number: int) -> State:
    attempt = _open_attempt(state, change.proposal)
    _require(attempt.counter == state.counter, "it judges a stale attempt")
    _require(change.request == attempt.request, "it answers another request than the one recorded")
    if change.verdict == "defer" and attempt.request.method == "live":
        paused = attempt.model_copy(update={"running": False, "paused": change.utility.scores})
        return _with(state, attempt=paused)
    tasks = dict(state.tasks)
    for name, (digest, size) in change.benchmarks.items():
        tasks[name] = tasks.get(name, Task()).model_copy(update={"benchmark": digest, "items": size})
    if change.version is None:
        return _moved(state, attempt=None, tasks=tasks)
    _require(change.version.model == attempt.staged, "it ships another model than the one staged")
    # A new task that was already protected keeps its reference, unless it was promoted.
    learnt = [d.task for d in attempt.request.demands if d.task not in state.protected]
    for name in (*learnt, *change.utility.promoted):
        update = {"reference": change.version.number, "retired": False}
        tasks[name] = tasks.get(name, Task()).model_copy(update=update)
    account = state.account.model_copy(update={"unaccepted": state.account.unaccepted - 1})
    return _ship(_with(state, tasks=tasks, account=account), change.version, number, attempt.intends)


def _ship(state: State, version: Version, number: int, intends: Collection[str] = ()) -> State:
    _require(
        (version.number, version.parent) == (state.latest + 1, state.serving),
        "its version is not the next one",
    )

    def after(group: Group) -> Group:
        if group.reference is None:
            return group.model_copy(update={"reference": version.number})
        repinned = {tag: version.number for tag in intends if tag in group.tags}
        return group.model_copy(update={"repinned": group.repinned | repinned}) if repinned else group

    return _moved(
        state,
        serving=version.number,
        latest=version.number,
        pointer_entry=number,
        versions=state.versions | {version.number: version},
        groups={name: after(group) for name, group in state.groups.items()},
        attempt=None,
    )


def _withdrawal(state: State, change: form.Withdrawal, _: int) -> State:
    _open_attempt(state, change.proposal)
    return _with(state, attempt=None)


def _rollback(state: State, change: form.Rollback, number: int) -> State:
    target = change.to.number
    _require(change.parent == state.serving and target <= state.latest, "it names the wrong versions")
    return _moved(state, serving=target, pointer_entry=number, versions=state.versions | {target: change.to})


def _override(state: State, change: form.Override, number: int) -> State:
    account = _charged(state.account) if change.charged else state.account
    return _ship(_with(state, account=account), change.version, number)


def _free(state: State, change: form.Freeing, _: int) -> State:
    _require(state.artifacts().isdisjoint(change.files), "it frees a file that is still needed")
    return state


_RULES: dict[str, Callable[[State, Any, int], State]] = {
    "contract": _contract,
    "anchors": _anchors,
    "task": _task,
    "proposal": _proposal,
    "live": _live,
    "admission": _admission,
    "withdrawal": _withdrawal,
    "rollback": _rollback,
    "override": _override,
    "audit": lambda state, *_: state,
    "sample": lambda state, *_: state,
    "free": _free,
}
