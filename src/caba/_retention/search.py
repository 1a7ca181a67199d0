"""The largest step that a contract lets through.

The answer is exhaustive search's, whatever the shape of the curve: a step is refused only with a witness,
and kept only once every anchor is scored. The order of the anchors affects the cost alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from caba._retention.contracts import Contract
from caba._retention.scores import Indices, Peak, Scores

_SUSPECTS_FROM_A_BATCH = 3
_MOST_SUSPECTS = 12


class Probe(Protocol):
    """All that the search sees of the models."""

    def __call__(self, step: float, anchors: Indices, /) -> Iterator[Scores]:
        """Score the anchors at a step, in their order, one batch at a time and only when asked."""

    def revisit(self, step: float, peak: Peak) -> Peak:
        """Score one position again, at another step."""


@dataclass
class Outcome:
    """What a search found.

    Attributes:
        step: The step kept, or 0.
        scores: Every anchor's scores at that step, or None.
        witnesses: For each larger step, an anchor that refutes it.
        curve: For each step, its worst anchor, if the caller has traced them.
    """

    step: float = 0.0
    scores: Scores | None = None
    witnesses: dict[float, Peak] = field(default_factory=dict)
    curve: dict[float, Peak] = field(default_factory=dict)


def search(steps: Iterable[float], probe: Probe, contract: Contract, count: int) -> Outcome:
    """Walk down `steps`, trying first the anchors that refuted earlier ones."""
    outcome = Outcome()
    suspects: list[int] = []
    resume, witness = 0, None
    for step in steps:
        # The last witness refutes most steps, at the cost of one position.
        if witness and contract.broken_by(witness := probe.revisit(step, witness)):
            outcome.witnesses[step] = witness
            continue
        seen: list[Scores] = []
        for scores in (s for group in _order(suspects, resume, count) for s in probe(step, group)):
            seen.append(scores)
            if scores.anchors[-1] not in suspects:
                resume = int(scores.anchors[-1]) + 1
            if witness := contract.refute(seen):
                break
        else:
            outcome.step, outcome.scores = step, _whole(seen, count)
            break
        outcome.witnesses[step] = witness
        worst = [peak.anchor for peak in seen[-1].peaks(_SUSPECTS_FROM_A_BATCH)]
        suspects = list(dict.fromkeys([*worst, *suspects]))[:_MOST_SUSPECTS]
    return outcome


def measure(step: float, probe: Probe, count: int) -> Scores:
    """Score every anchor at one step."""
    return _whole(list(probe(step, np.arange(count))), count)


def _order(suspects: list[int], resume: int, count: int) -> Iterator[Indices]:
    if suspects:
        yield np.array(suspects)
    # Carry on where the last scan stopped: the anchors before that point passed a larger step.
    others = np.delete(np.arange(count), suspects)
    yield np.roll(others, -np.searchsorted(others, resume))


def _whole(seen: list[Scores], count: int) -> Scores:
    scores = Scores.join(seen)
    if not np.array_equal(scores.anchors, np.arange(count)) or scores.counts.sum() != len(scores.kl):
        raise RuntimeError("The probe did not score every position of every anchor exactly once.")
    return scores
