"""Several comparisons that a step must all pass, shown to the search as one.

Each pairs a probe and a contract with some of the anchors. The search sees them laid end to end, so a
witness against a pinned reference refutes a step as cheaply as one against the current model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from caba._retention.contracts import Contract
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.search import Probe


@dataclass(frozen=True)
class Part:
    """One comparison. Its anchors are ascending."""

    probe: Probe
    contract: Contract
    anchors: Indices


class Joint:
    """Both the probe and the contract of all parts. An item is one part's view of one anchor."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._part = np.repeat(np.arange(len(parts)), [len(part.anchors) for part in parts])
        self._anchor = np.concatenate([part.anchors for part in parts])
        self.count = len(self._anchor)

    def __call__(self, step: float, items: Indices) -> Iterator[Scores]:
        for run in np.split(items, np.flatnonzero(np.diff(self._part[items])) + 1) if len(items) else []:
            done = 0
            for scores in self._parts[self._part[run[0]]].probe(step, self._anchor[run]):
                yield replace(scores, anchors=run[done : (done := done + len(scores.anchors))])

    def revisit(self, step: float, peak: Peak) -> Peak:
        part, own = self.locate(peak)
        return replace(self._parts[part].probe.revisit(step, own), anchor=peak.anchor)

    def refute(self, seen: Sequence[Scores]) -> Peak | None:
        part = int(self._part[seen[-1].anchors[0]])
        return self._parts[part].contract.refute([s for s in seen if self._part[s.anchors[0]] == part])

    def broken_by(self, peak: Peak) -> bool:
        return self._parts[self.locate(peak)[0]].contract.broken_by(peak)

    def locate(self, peak: Peak) -> tuple[int, Peak]:
        """The part that an item's peak belongs to, and the peak by its anchor."""
        return int(self._part[peak.anchor]), replace(peak, anchor=int(self._anchor[peak.anchor]))

    def apart(self, scores: Scores) -> list[Scores]:
        """Each part's scores, by anchor."""
        by_anchor = replace(scores, anchors=self._anchor[scores.anchors])
        return [by_anchor.select(self._part[scores.anchors] == n) for n in range(len(self._parts))]
