"""What a store's entries add up to. Its size does not grow with the history."""

from caba._receipts.parts import (
    Account,
    Count,
    Group,
    Part,
    Request,
    StoreContract,
    StoredModel,
    Task,
    Version,
)
from caba._receipts.statement import Sha256


class Attempt(Part):
    """A staged model that waits for its evidence.

    Attributes:
        counter: The state's counter just after it was staged. It is stale once that has moved.
        running: Whether a live evaluation has started and not reported.
        paused: The state of a live evaluation that can be resumed.
    """

    proposal: Count
    counter: Count
    staged: StoredModel
    request: Request
    intends: list[str]
    running: bool = False
    paused: Sha256 | None = None


class State(Part):
    """A store after some entry.

    Attributes:
        counter: Counts the changes that a decision depends on.
        latest: The highest version so far.
        pointer_entry: The entry that last moved the pointer.
        versions: The serving version and every reference, by number.
    """

    counter: Count
    serving: Count
    latest: Count
    pointer_entry: Count
    versions: dict[int, Version]
    contract: StoreContract
    groups: dict[str, Group]
    tasks: dict[str, Task]
    account: Account
    attempt: Attempt | None = None

    @property
    def current(self) -> Version:
        return self.versions[self.serving]

    @property
    def protected(self) -> dict[str, int]:
        """Each protected task's reference."""
        return {name: task.reference for name, task in self.tasks.items() if task.reference is not None}

    @property
    def references(self) -> set[int]:
        """The versions that some task or anchor answers to."""
        pinned = {v for group in self.groups.values() for v in (group.reference, *group.repinned.values())}
        return {version for version in (*pinned, *self.protected.values()) if version is not None}

    @property
    def stale_groups(self) -> list[str]:
        """The groups that were made for another backbone, tokenizer or template than the one serving."""
        lineage = self.current.lineage
        return [
            n for n, group in self.groups.items() if group.reference is not None and group.lineage != lineage
        ]

    @property
    def models(self) -> list[StoredModel]:
        """The models that serve, are references or are staged."""
        return [*(v.model for v in self.versions.values()), *([self.attempt.staged] if self.attempt else [])]

    def artifacts(self) -> set[str]:
        """The files that the next decision may need."""
        paused = {self.attempt.paused} if self.attempt and self.attempt.paused else set()
        return paused.union((g.file for g in self.groups.values()), *(m.artifacts() for m in self.models))
