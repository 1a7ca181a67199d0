"""From the results that a user names to the evidence for each claim."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from caba._admission.contract import Contract
from caba._admission.evidence import Evidence, Pairs, gather
from caba._admission.sample import Floats
from caba._errors import InputError, some

if TYPE_CHECKING:
    from caba._results.results import Results

_Comparator = Literal["baseline", "reference"]


@dataclass(frozen=True)
class PairedResults:
    """Each candidate's evidence, and what the readers had to say."""

    evidence: list[list[Evidence]]
    notes: tuple[str, ...] = ()
    sources: tuple[Mapping[str, Any], ...] = ()


def pair_results(
    baseline: Any,
    candidates: Sequence[Any],
    contract: Contract,
    *,
    references: Any = None,
    tasks: str | Collection[str] = (),
    metric: str | Collection[str] = (),
    cluster: str | None = None,
    slice_by: str | None = None,
) -> PairedResults:
    """Read, check and pair results. See `caba.compare`.

    Raises:
        InputError: They cannot be read or paired, or do not fit the contract.
    """
    references = {} if references is None else references
    if not (tasks or metric or cluster or slice_by) and (
        plain := _pair_arrays(baseline, references, candidates, contract)
    ):
        return plain

    from caba._results.pairing import pair
    from caba._results.reading import read_results
    from caba._results.results import Selection

    selection = Selection(tasks=_names(tasks), metrics=_names(metric), cluster=cluster, slice=slice_by)
    comparators: dict[_Comparator, Results] = {}
    if not (isinstance(references, Mapping) and not references):
        comparators["reference"] = read_results(references, selection, name="references")
    comparators["baseline"] = read_results(baseline, selection, name="baseline")
    pool = [read_results(candidate, selection, name="candidate") for candidate in candidates]
    everything = [*comparators.values(), *pool]
    known = set().union(*(results.tasks for results in everything))
    if unknown := [task for task in selection.tasks if task not in known]:
        raise InputError(
            f"Unknown among the results: {len(unknown):,} of the tasks named, {some(unknown)} (--task)."
        )
    contract.check_tasks(known)

    shares = _shares(known, comparators["reference"].tasks if "reference" in comparators else (), contract)
    paired = [
        [
            pairs
            for against, share in shares.items()
            for pairs in pair(_only(comparators[against], share), _only(candidate, share), contract, against)
        ]
        for candidate in pool
    ]
    for option, field, labels in (("cluster", cluster, "clusters"), ("slice", slice_by, "slices")):
        if field and all(getattr(pairs, labels) is None for pairs in paired[0]):
            raise InputError(
                f"No item has a field {field!r} to {option} by. Check its spelling (--{option})."
            )
    metrics = {
        name for pairs in paired[0] if pairs.metric for name in (pairs.metric, *pairs.metric.split(","))
    }
    if unknown := [name for name in selection.metrics if name not in metrics]:
        raise InputError(f"No task has the metric {some(unknown)}. Check its spelling (--metric).")

    notes = [note for results in everything for note in results.notes]
    if isinstance(baseline, str | os.PathLike) and any(comparators["baseline"].name == r.name for r in pool):
        notes.append("The baseline and the candidate are the same file, which is usually a mistake.")
    sources = tuple(source for results in everything for source in results.sources)
    return PairedResults([gather(contract, pairs) for pairs in paired], tuple(dict.fromkeys(notes)), sources)


def _shares(
    tasks: Iterable[str], referenced: Collection[str], contract: Contract
) -> dict[_Comparator, set[str]]:
    """Which tasks each comparator answers for. A new task that has a reference faces both."""
    own = {task for task in tasks if task not in referenced or task == contract.new_task}
    shares: dict[_Comparator, set[str]] = {"baseline": own, "reference": set(referenced)}
    return {against: share for against, share in shares.items() if share}


def _only(results: "Results", tasks: set[str]) -> "Results":
    if results.tasks <= tasks:
        return results
    return replace(results, rows=results.rows.filter(results.rows["task"].is_in(list(tasks))))


def _names(names: str | Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


def _pair_arrays(
    baseline: Any, references: Any, candidates: Sequence[Any], contract: Contract
) -> PairedResults | None:
    """A shortcut for faultless arrays, which simulations pass by the thousand. Faults take the long way."""
    arrays = [_arrays(source, contract) for source in (baseline, references, *candidates)]
    sides = [side for side in arrays if side is not None]
    if len(sides) < len(arrays) or not (known := set().union(*sides)):
        return None
    contract.check_tasks(known)
    comparators = {"baseline": sides[0], "reference": sides[1]}
    evidence = []
    for candidate in sides[2:]:
        tasks = []
        for against, share in _shares(known, sides[1], contract).items():
            for task in sorted(share):
                before, after = comparators[against].get(task), candidate.get(task)
                if before is None or after is None or len(before) != len(after):
                    return None
                tasks.append(Pairs(task, before, after, np.arange(len(after)), against=against))
        evidence.append(gather(contract, tasks))
    return PairedResults(evidence)


def _arrays(source: Any, contract: Contract) -> dict[str, Floats] | None:
    if not isinstance(source, Mapping):
        return None
    arrays = {}
    for task, scores in source.items():
        if not isinstance(task, str) or type(scores) not in (np.ndarray, list, tuple):
            return None
        try:
            # A copy, since bounds are worked out later and the caller may reuse the array.
            arrays[task] = values = np.array(scores, dtype=np.float64)
        except (TypeError, ValueError):
            return None
        if values.ndim != 1 or not values.size or not contract.scale(task).holds(values):
            return None
    return arrays
