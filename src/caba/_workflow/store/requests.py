"""From the protected tasks to a request: which comparisons, on how many items, at which levels."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from caba._admission.account import ErrorAccount, Levels
from caba._admission.contract import EVERY_TASK, Contract, Role
from caba._admission.power import least_pairs
from caba._admission.rules import GAFFKE
from caba._errors import InputError, some
from caba._receipts.parts import Account, Demand, Request, Task
from caba._store.state import State

Method = Literal["results", "examples", "live"]


def utility_settings(tasks: Mapping[str, Task], new_task: str | None) -> dict[str, Any]:
    """The arguments of a `Contract` or a `LiveTest` for resolved tasks."""

    def by_task(setting: str) -> dict[str, Any]:
        return {name: value for name, task in tasks.items() if (value := getattr(task, setting)) is not None}

    return {
        "new_task": new_task,
        "min_gain": 0.0 if new_task is None else tasks[new_task].min_gain,
        "lower_is_better": [name for name, task in tasks.items() if task.lower_is_better],
        **{setting: by_task(setting) for setting in ("margin", "score_range", "clip")},
    }


def settings_of(demands: Sequence[Demand]) -> dict[str, Any]:
    """`utility_settings`, as a request fixed them."""
    new_task = next((demand.task for demand in demands if demand.role == "new"), None)
    return utility_settings({demand.task: demand.settings for demand in demands}, new_task)


def error_account(account: Account, delta: float) -> ErrorAccount:
    """The store's account, for the utility key's arithmetic."""
    return ErrorAccount(delta=delta, attempts=account.attempts, unaccepted=account.unaccepted)


def next_levels(state: State) -> Levels:
    """The levels of the next attempt. That of rejection is still to be shared among its comparisons."""
    account = error_account(state.account, state.contract.utility.delta)
    return account.levels(comparisons=1, protected=len(state.protected))


def demands_for(
    state: State, new_task: str | None, items: int | Mapping[str, int] | None, method: Method
) -> list[Demand]:
    """Every comparison that a candidate must pass.

    Raises:
        InputError: There is none, or one could not pass on so few items.
    """
    roles: list[tuple[str, Role, int]] = [] if new_task is None else [(new_task, "new", state.serving)]
    roles += [(name, "protected", reference) for name, reference in sorted(state.protected.items())]
    if not roles:
        raise InputError(
            "The utility key has nothing to test. Name the task that must gain with --new-task, protect one "
            "with caba tasks add, or set required = false under [utility] in caba.toml."
        )
    tasks = {name: state.tasks.get(name, Task()).resolved(state.contract.utility) for name, _, _ in roles}
    counts = items if isinstance(items, Mapping) else {} if items is None else {EVERY_TASK: items}
    if unknown := counts.keys() - {*tasks, EVERY_TASK}:
        raise InputError(f"--items names {some(sorted(unknown))}, but the tasks are {some(tasks, 10)}.")
    if not all(isinstance(count, int) and 1 <= count <= 10**7 for count in counts.values()):
        raise InputError("--items takes whole numbers from 1 to ten million.")
    contract = Contract(**utility_settings(tasks, new_task))
    demands = []
    for name, role, comparator in roles:
        task = tasks[name]
        evidence = task.evidence or "fresh"
        # caba's own scoring is deterministic, and live episodes are always drawn anew.
        evidence = "fresh" if method == "live" else evidence
        evidence = "benchmark" if (method, evidence) == ("examples", "sampled") else evidence
        asked = counts.get(name, None if task.benchmark else counts.get(EVERY_TASK)) or task.items
        if evidence != "benchmark" and method != "live":
            own_roles = [other for other_name, other, _ in roles if other_name == name]
            asked = _feasible(
                name, asked, max(fewest_pairs(state, contract, name, r) for r in own_roles), state
            )
        demands.append(
            Demand(
                task=name,
                role=role,
                comparator=comparator,
                comparator_digest=state.versions[comparator].model.digest,
                threshold=contract.threshold(name, role, contract.scale(name)),
                evidence=evidence,
                items=None if method == "live" else asked,
                settings=task,
            )
        )
    return demands


def fewest_pairs(state: State, contract: Contract, task: str, role: Role) -> int:
    """The pairs that the next attempt needs on a task, if no pair ever goes against it.

    Raises:
        InputError: No practical number would do.
    """
    scale = contract.scale(task)
    least = least_pairs(
        GAFFKE, contract.threshold(task, role, scale) / scale.width, next_levels(state).accept
    )
    if least is None:
        raise InputError(
            f"No practical number of items could pass {task!r}. Widen its margin: caba tasks add."
        )
    return least


def _feasible(task: str, asked: int | None, least: int, state: State) -> int:
    if asked is None:
        return max(state.contract.utility.items, least)
    require_pairs(task, asked, least)
    return asked


def require_pairs(name: str, pairs: int, least: int) -> None:
    """Refuse an attempt that could only cost error.

    Raises:
        InputError: There are too few pairs.
    """
    if pairs < least:
        raise InputError(
            f"{name} cannot pass on {pairs:,} items: this attempt needs at least {least:,}, and more if the "
            "models ever disagree (see caba plan). Nothing was recorded, and no error was spent."
        )


def request_for(state: State, demands: list[Demand], staged: str, method: Method) -> Request:
    """The next attempt's request."""
    levels = next_levels(state)
    return Request(
        attempt=state.account.attempts + 1,
        method=method,
        staged_digest=staged,
        demands=demands,
        account=state.account,
        delta=state.contract.utility.delta,
        accept_level=levels.accept,
        promote_level=levels.promote,
        seed=secrets.randbits(53),
    )
