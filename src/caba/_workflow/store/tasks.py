"""Declaring, changing and retiring tasks."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from caba._admission.contract import EVERY_TASK, Contract
from caba._errors import InputError
from caba._receipts.entries import Entry, TaskEdit
from caba._receipts.parts import Task
from caba._store.contract_file import did_you_mean
from caba._store.history import History
from caba._store.state import State
from caba._workflow.store.models import named_model
from caba._workflow.store.requests import utility_settings


def task_name(name: str) -> str:
    """The name as readers of results spell it.

    Raises:
        InputError: It is empty.
    """
    name = unicodedata.normalize("NFC", name).strip()
    if name in ("", EVERY_TASK):
        raise InputError(f"{name!r} cannot name a task. Use the name that its results have.")
    return name


def add_task(
    history: History, name: str, settings: Mapping[str, Any], *, reference: str | int | None, pending: bool
) -> Entry:
    """See `Store.add_task`."""
    name = task_name(name)
    history.ready()
    chosen = None if reference is None else named_model(history, reference)
    if chosen and (pending or not chosen[0].startswith("v")):
        raise InputError("A reference is a version, such as v3, and a pending task has none yet.")
    version = chosen[2].change.shipped if chosen else None
    given = {key: value for key, value in settings.items() if value is not None}

    def edit(state: State) -> TaskEdit:
        old = state.tasks.get(name, Task())
        if pending and old.reference is not None:
            raise InputError(f"{name!r} is already protected. To end that, use caba tasks retire.")
        kept = state.serving if old.reference is None and not pending else old.reference
        # To name the kind of evidence again is to declare a new benchmark.
        unpinned = {"benchmark": None, "items": None} if "evidence" in given and old.benchmark else {}
        fields = (
            dict(old)
            | unpinned
            | given
            | {"reference": version.number if version else kept, "retired": False}
        )
        action = "change" if name in state.tasks and not old.retired else "add"
        return TaskEdit(action=action, name=name, task=_checked(name, fields, state), reference=version)  # type: ignore[arg-type]

    return history.commit(edit)[0]


def _checked(name: str, fields: Mapping[str, Any], state: State) -> Task:
    try:
        task = Task.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"The {fault['loc'][0]} of {name!r} is {fault['input']!r}. {fault['msg']}."
        ) from error
    if task.evidence == "sampled" and task.pool is None:
        raise InputError("A sampled benchmark needs --pool, the number of items to draw from.")
    contract = Contract(**utility_settings({name: task.resolved(state.contract.utility)}, name))
    for role in ("new", "protected"):
        contract.threshold(name, role, contract.scale(name))
    return task


def retire_task(history: History, name: str, reason: str | None) -> Entry:
    """See `Store.retire_task`."""
    name = task_name(name)
    history.ready()

    def edit(state: State) -> TaskEdit:
        active = {other: task for other, task in state.tasks.items() if not task.retired}
        if name not in active:
            raise InputError(f"There is no task {name!r} to retire.{did_you_mean(name, active)}")
        retired = active[name].model_copy(update={"reference": None, "retired": True})
        return TaskEdit(action="retire", name=name, task=retired, reason=reason)

    return history.commit(edit)[0]
