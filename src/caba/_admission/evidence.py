"""From paired scores to the claims that they must support: one for each task, metric and slice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from caba._admission.contract import Claim, Contract, Role
from caba._admission.sample import Floats, Sample
from caba._errors import InputError

MOST_COMPARISONS = 10_000


@dataclass(frozen=True, eq=False)
class Pairs:
    """One task's scores under one metric. All the arrays have shape (items,) and are aligned.

    Attributes:
        items: Anything that an array of positions can index and that has `to_list` or `tolist`.
        clusters: A label shared by items that are not independent.
        slices: A label for each part of the task that is protected by itself.
        lower_is_better: What the results themselves say of the metric.
    """

    task: str
    comparator: Floats
    candidate: Floats
    items: Any
    metric: str | None = None
    clusters: NDArray[np.str_] | None = None
    slices: NDArray[np.str_] | None = None
    lower_is_better: bool = False
    against: Literal["baseline", "reference"] = "baseline"


@dataclass(frozen=True, eq=False)
class Evidence:
    """A claim with its independent pairs, where a cluster is one pair.

    Attributes:
        differences: In [−1, 1].
        labels: The item, cluster or seed of each difference.
        scores: The comparator's and the candidate's scores, in their own units.
    """

    claim: Claim
    differences: Floats
    labels: Any
    scores: tuple[Floats, Floats]

    @cached_property
    def sample(self) -> Sample:
        return Sample.of(self.differences)

    def flipped(self, sign: int) -> tuple[str, ...]:
        """The labels of the pairs that moved that way: furthest first, then by name."""
        positions = np.flatnonzero(sign * self.differences > 0)
        chosen = self.labels[positions]
        names = [str(name) for name in (chosen.tolist() if hasattr(chosen, "tolist") else chosen.to_list())]
        distances = -sign * self.differences[positions]
        return tuple(name for _, name in sorted(zip(distances.tolist(), names, strict=True)))


def gather(contract: Contract, tasks: Iterable[Pairs]) -> list[Evidence]:
    """The evidence for every claim, with the new task first.

    Against the baseline, the new task must gain as a whole. Everything else, its slices too, is protected.

    Raises:
        InputError: A threshold is impossible, or there are too many claims.
    """
    evidence = list(
        islice((part for pairs in tasks for part in _evidence(contract, pairs)), MOST_COMPARISONS + 1)
    )
    if len(evidence) > MOST_COMPARISONS:
        raise InputError(
            f"The tasks, metrics and slices make over {MOST_COMPARISONS:,} comparisons, which is the limit. "
            "Check that the task and slice fields name groups of items, not single ones."
        )
    return sorted(evidence, key=lambda part: part.claim.task != contract.new_task)


def protected_tasks(claims: Sequence[Claim]) -> list[str]:
    """The tasks that have a reference to promote."""
    return list(dict.fromkeys(c.task for c in claims if c.role == "protected" and c.slice is None))


def _evidence(contract: Contract, pairs: Pairs) -> Iterator[Evidence]:
    scale = contract.scale(pairs.task, lower_is_better=pairs.lower_is_better)
    differences = scale.differences(pairs.comparator, pairs.candidate)

    def part(role: Role, name: str | None, rows: NDArray[np.intp] | slice) -> Evidence:
        threshold = contract.threshold(pairs.task, role, scale)
        claim = Claim(pairs.task, role, threshold, scale, pairs.metric, name, pairs.against)
        columns = [differences[rows], pairs.comparator[rows], pairs.candidate[rows]]
        if pairs.clusters is None:
            labels = pairs.items[rows]
        else:
            labels, groups = np.unique(pairs.clusters[rows], return_inverse=True)
            columns = [_group_means(column, groups) for column in columns]
        return Evidence(claim, columns[0], labels, (columns[1], columns[2]))

    is_new = pairs.task == contract.new_task and pairs.against == "baseline"
    yield part("new" if is_new else "protected", None, slice(None))
    if pairs.slices is not None:
        order = np.argsort(pairs.slices)
        names, starts = np.unique(pairs.slices[order], return_index=True)
        for name, rows in zip(names.tolist(), np.split(order, starts[1:]), strict=True):
            yield part("protected", name, rows)


def _group_means(values: Floats, groups: NDArray[np.intp]) -> Floats:
    # Summed in sorted order, so that row order cannot change even the last bit.
    order = np.argsort(values)
    return np.asarray(np.bincount(groups[order], values[order]) / np.bincount(groups))
