"""The registry of kinds of model, and the verbs that choose one."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from caba._errors import InputError
from caba._models.kind import Kind
from caba._models.update import Anchors, Settings, Stored, Update

ENTRY_POINTS = "caba.kinds"
LIST_FILE = "list.json"
REGISTERED: dict[str, Kind] = {}

# The first to recognise a model takes it.
_BUILT_IN = (
    "caba._models.policies.kind:Agents",
    "caba._models.modules.kind:Modules",
    "caba._models.prompts.kind:Prompts",
    "caba._models.precomputed.kind:Precomputed",
    "caba._models.linear.kind:Heads",
    "caba._models.estimators.kind:Estimators",
    "caba._models.classifiers.kind:TextClassifiers",
    "caba._models.classifiers.kind:ImageClassifiers",
)
# Any other folder or name may be a language model's, so installed packages are asked before it.
_LAST = "caba._models.language.kind:LanguageModels"


def kinds() -> Iterator[Kind]:
    """Every kind, each imported only when it is reached."""
    yield from reversed(list(REGISTERED.values()))
    yield from map(_instance, _BUILT_IN)
    yield from map(_instance, _installed())
    yield _instance(_LAST)


def kind_named(name: str) -> Kind:
    """The kind that a store or a file names.

    Raises:
        InputError: There is none.
    """
    if found := next((kind for kind in kinds() if kind.name == name), None):
        return found
    raise InputError(
        f"The model is of the kind {name!r}, which is not registered. Install the package that adds it, or "
        "call its register() first."
    )


def kind_of(model: Any) -> Kind:
    """The kind of an object, a path or a hub name.

    Raises:
        InputError: No kind recognises it.
    """
    if is_list(model):
        raise InputError(
            "A list of models can only be the candidate of a gate or a proposal. Give one model."
        )
    if isinstance(model, Stored) and model.kind:
        return kind_named(model.kind)
    given = Path(model) if _is_path(model) else model
    if found := next((kind for kind in kinds() if kind.claims(given)), None):
        return found
    subject = f"{model}:" if _is_path(model) else f"A {type(model).__name__} is"
    supported = "".join(f"\n- {kind.description or kind.name}" for kind in kinds())
    raise InputError(
        f"{subject} not a kind of model that caba knows. It reads:{supported}\n"
        "To add a kind, subclass caba.RowKind."
    )


def common_kind(current: Any, candidate: Any, known: Kind | None = None) -> Kind:
    """The candidate's kind, which may be `known` already.

    Raises:
        InputError: It cannot update the current model.
    """
    serving, kind = kind_of(current), known or kind_of(candidate)
    if not kind.follows(serving):
        missing = [str(m) for m in (current, candidate) if _is_path(m) and not Path(m).exists()]
        cause = (
            f"{missing[0]}: no such file."
            if missing
            else f"The current model is of the kind {serving.name!r}, the candidate {kind.name!r}."
        )
        raise InputError(f"{cause} Give two models of one kind.")
    return kind


def open_update(
    current: Any, candidate: Any, anchors: Any, settings: Settings, *, allow_empty: bool
) -> Update:
    """Load two models of one kind, and their anchors.

    Raises:
        InputError: A model or the anchors cannot be used, or there are no anchors.
    """
    offered = None
    if is_list(candidate):
        from caba._models import lists

        offered = lists.listed(candidate, settings)
    kind = common_kind(current, candidate, offered.kind if offered else None)
    if settings.audit not in (None, *kind.audits):
        other = f", or give {kind.audits[0]!r}" if kind.audits else ""
        raise InputError(
            f"Models of the kind {kind.name!r} have no audit {settings.audit!r}. Leave it out{other}."
        )
    held = kind.read_anchors(anchors)
    _require_some(held, allow_empty=allow_empty)
    if offered:
        return lists.open_list(current, offered, held, settings)
    return kind.open(current, candidate, held, settings)


def is_list(candidate: Any) -> bool:
    """Whether it is several candidates: a Python list, or the folder that a store keeps one in."""
    return isinstance(candidate, list) or (_is_path(candidate) and Path(candidate, LIST_FILE).is_file())


def load(model: str | os.PathLike[str], *, trust_pickle: bool = False) -> Any:
    """Load a model's file, or a folder that a gate or a store wrote, as `GateResult.model` gives it.

    For a language model it gives the folder, which transformers or PEFT loads.

    Args:
        model: The file or folder.
        trust_pickle: Allow files that can run code as they load.

    Raises:
        InputError: It is not a model that caba reads.
    """
    return kind_of(model).load(model, Settings(trust_pickle=trust_pickle))


@cache
def _instance(reference: str) -> Kind:
    try:
        kind: Kind = resolve_name(reference)()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The kind {reference} cannot be loaded ({error}). Mend or remove its package."
        ) from error
    return kind


@cache
def _installed() -> list[str]:
    from importlib.metadata import entry_points

    return sorted(point.value for point in entry_points(group=ENTRY_POINTS))


def _is_path(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


def _require_some(anchors: Anchors, *, allow_empty: bool) -> None:
    if not len(anchors) and not allow_empty:
        raise InputError(
            f"{anchors.source}: there are no anchors, so nothing would be protected. Add some; "
            "to let a first update through unchecked, give caba gate --allow-empty-anchors."
        )
