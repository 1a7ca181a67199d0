"""Labelled examples, on which caba scores models itself."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from caba._admission.contract import Contract
from caba._anchors.sets import content_digests, in_order_of, subset
from caba._errors import InputError, some
from caba._models.scoring import Examples, correctness, read_examples
from caba._models.update import Settings, Stored
from caba._receipts.parts import Demand, Task
from caba._results.results import COLUMNS, Results
from caba._store.state import State
from caba._workflow.store.anchor_sets import Held, comparable
from caba._workflow.store.freshness import Item
from caba._workflow.store.requests import fewest_pairs, require_pairs, settings_of

UNNAMED_TASK = "default"


@dataclass(frozen=True)
class Labelled:
    """Examples, with each one's task and content, and the tasks among them that are not yet protected."""

    examples: Examples
    items: list[Item]
    unlearnt: set[str]

    @classmethod
    def read(cls, source: Any, state: State, new_task: str | None, held: Held) -> "Labelled":
        """Read examples. Those that name no task belong to the new task, or else to the only protected one.

        Raises:
            InputError: They cannot be read, or it is not clear which task one belongs to.
        """
        examples = read_examples(source, state.current.model.kind)
        # A head with no names for its features reads them by position, as it does the anchors'.
        if held.kind.takes_features:
            examples = replace(
                examples, anchors=in_order_of(examples.anchors, comparable(held, state).anchors)
            )
        anchors, protected = examples.anchors, list(state.protected)
        if new_task is None and len(protected) > 1 and None in examples.tasks:
            raise InputError(f"{anchors.source}: give each example a 'task': one of {some(protected, 10)}.")
        fallback = new_task or next(iter(protected), UNNAMED_TASK)
        contents = content_digests(anchors)
        tasks = [task or fallback for task in examples.tasks]
        items = [Item(task, anchors.id(n), contents[n], own_id=False) for n, task in enumerate(tasks)]
        return cls(examples, items, set(tasks) - set(protected))

    @property
    def source(self) -> str:
        return self.examples.anchors.source

    @property
    def counts(self) -> Counter[str]:
        return Counter(item.task for item in self.items)

    def new_task(self, state: State, named: str | None) -> str | None:
        """The task that must gain: the one named, or else the only one here that is not yet protected.

        Raises:
            InputError: A task that must be judged has no examples, or one that has is unknown.
        """
        retired = {name for name, task in state.tasks.items() if task.retired}
        unknown = sorted(self.counts.keys() - state.protected.keys() - retired - {named})
        if named is None and len(unknown) == 1:
            named = unknown.pop()
        if unknown:
            raise InputError(
                f"{self.source}: {some(unknown)} is not protected. Name the one that must gain with "
                "--new-task, and protect the others with caba tasks add."
            )
        if missing := [task for task in (named, *state.protected) if task and task not in self.counts]:
            raise InputError(
                f"{self.source}: there are no examples of {some(missing)}. Every protected task, and the new "
                "one, needs some: mark them with a 'task' column or field."
            )
        return named

    def require_feasible(self, state: State, demands: Sequence[Demand]) -> None:
        """Count copies and clusters once, and each slice by itself.

        Raises:
            InputError: Some comparison has too few pairs to pass.
        """
        contract = Contract(**settings_of(demands))
        for demand in demands:
            task = demand.task
            rows = self._rows(
                [n for n, item in enumerate(self.items) if item.task == task], {task: demand.settings}
            )
            if demand.evidence != "fresh":
                continue
            pairs = pl.coalesce("cluster", "content").n_unique()
            require_pairs(task, rows.select(pairs).item(), fewest_pairs(state, contract, task, demand.role))
            for name, size in sorted(rows.drop_nulls("slice").group_by("slice").agg(pairs).rows()):
                require_pairs(f"{task} [{name}]", size, fewest_pairs(state, contract, task, "protected"))

    def score(self, model: Stored, tasks: Mapping[str, Task], settings: Settings) -> Results:
        """A model's results on these tasks."""
        chosen = [n for n, item in enumerate(self.items) if item.task in tasks]
        anchors = subset(self.examples.anchors, chosen)
        examples = Examples(anchors, [self.items[n].task for n in chosen])
        scores = correctness(model, examples, settings, self.unlearnt)
        return Results(
            model.name, self._rows(chosen, tasks).with_columns(score=pl.Series(scores, dtype=pl.Float64))
        )

    def of(self, tasks: Collection[str]) -> list[Item]:
        return [item for item in self.items if item.task in tasks]

    def _rows(self, chosen: Sequence[int], tasks: Mapping[str, Task]) -> pl.DataFrame:
        items = [self.items[n] for n in chosen]
        for name, task in tasks.items():
            if task.lower_is_better or task.score_range not in (None, (0.0, 1.0)):
                raise InputError(
                    f"caba scores 1 for right and 0 for wrong, but {name!r} has a scale of its own."
                )
        columns: dict[str, Any] = {
            "task": [item.task for item in items],
            "metric": [""] * len(items),
            "item": [item.id for item in items],
            "content": [item.content for item in items],
            "cluster": [self._field(n, tasks[self.items[n].task].cluster) for n in chosen],
            "slice": [self._field(n, tasks[self.items[n].task].slice_by) for n in chosen],
        }
        return pl.DataFrame(
            {name: columns.get(name, [None] * len(items)) for name in COLUMNS}, schema=COLUMNS
        )

    def _field(self, n: int, field: str | None) -> str | None:
        if field is None:
            return None
        anchors = self.examples.anchors
        labels = getattr(anchors, "labels", None)
        value = anchors.tag(n) if field == "tag" else labels[n] if field == "label" and labels else None
        if value is None:
            raise InputError(
                f"{self.source}: example {anchors.id(n)!r} has no {field!r} for its task to be sliced or "
                "clustered by. Examples offer 'tag' and, for a classifier, 'label'."
            )
        return str(value)
