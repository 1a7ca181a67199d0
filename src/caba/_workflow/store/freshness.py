"""Which items have been scored before.

An item is known by its content where that can be seen, and otherwise by its task and id. Each decision
stores 64-bit hashes of its items. A collision can only refuse a fresh item, never admit a used one.
"""

import hashlib
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, some
from caba._receipts.parts import Demand
from caba._store.history import History


class Item(NamedTuple):
    """One item of a task. `own_id` is False where the id may be no more than a row number."""

    task: str
    id: str
    content: str | None
    own_id: bool = True


def _hashes(keys: Iterable[str]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(hashlib.sha256(key.encode()).digest()[:8] for key in keys), "<u8")


def _keys(item: Item, *, looking: bool) -> list[str]:
    # An id is enough to condemn an item if either use of it came with no content.
    name = f"{item.task}\0{item.id}"
    if item.content is None:
        return [f"id\0{name}"] if looking else [f"id\0{name}", f"bare\0{name}"]
    return [f"content\0{item.content}", *[f"{'bare' if looking else 'id'}\0{name}"] * item.own_id]


def record_items(history: History, items: Iterable[Item]) -> str:
    """Store the items' hashes, and return the file's digest."""
    hashes = np.unique(_hashes(key for item in items for key in _keys(item, looking=False)))
    return history.artifacts.put_bytes(hashes.tobytes())


def used_before(history: History, items: Sequence[Item]) -> list[Item]:
    """Those that an earlier entry scored."""
    if not items:
        return []
    keyed = [(item, key) for item in items for key in _keys(item, looking=True)]
    files = [history.artifacts.read(file, "A record of used items") for file in history.ledger.item_files()]
    used = np.isin(_hashes(key for _, key in keyed), np.frombuffer(b"".join(files), "<u8"))
    return list(dict.fromkeys(keyed[n][0] for n in np.flatnonzero(used)))


def check_items(
    history: History, demands: Sequence[Demand], items: Sequence[Item]
) -> dict[str, tuple[str, int]]:
    """Require fresh items to be unused, and a benchmark to be the same as before.

    Returns:
        The digest and size of each benchmark that is used for the first time.

    Raises:
        InputError: They are not.
    """
    kinds = {demand.task: demand for demand in demands}
    if used := used_before(history, [item for item in items if kinds[item.task].evidence == "fresh"]):
        task = used[0].task
        by_id = " If they are new items under old ids, add an item_hash column." * (used[0].content is None)
        raise InputError(
            f"{len(used):,} of these items were scored before, so they are not fresh: "
            f"{some(f'{item.task} {item.id}' for item in used)}. Use unused items.{by_id} To rerun one "
            f"fixed set, for a claim about that set alone: caba tasks add {shlex.quote(task)} --evidence "
            "benchmark"
        )
    first_uses = {}
    for task, demand in kinds.items():
        if demand.evidence != "benchmark":
            continue
        keys = sorted(item.content or item.id for item in items if item.task == task)
        digest = hashlib.sha256("\0".join(keys).encode()).hexdigest()
        if demand.settings.benchmark is None:
            first_uses[task] = (digest, len(keys))
        elif demand.settings.benchmark != digest:
            raise InputError(
                f"These are not the items of the benchmark {task!r}, as it was first used. Run all of "
                f"those, or declare a new set: caba tasks add {shlex.quote(task)} --evidence benchmark"
            )
    return first_uses
