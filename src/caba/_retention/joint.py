"""Several comparisons of one step, shown to the search as one.

Each pairs a probe with some of the anchors. The search sees them laid end to end, so a witness against a
pinned reference refutes a step as cheaply as one against the current model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from caba._retention.scores import Indices, Peak, Scores
from caba._retention.search import Probe


class Joint:
    """The probe of all parts. An item is one part's view of one anchor; a part's anchors ascend.

    Attributes:
        part: Each item's part.
        anchor: And its anchor.
    """

    def __init__(self, parts: Sequence[tuple[Probe, Indices]]) -> None:
        self._probes = [probe for probe, _ in parts]
        self.part = np.repeat(np.arange(len(parts)), [len(anchors) for _, anchors in parts])
        self.anchor = np.concatenate([anchors for _, anchors in parts])

    def __call__(self, step: float, items: Indices) -> Iterator[Scores]:
        for run in np.split(items, np.flatnonzero(np.diff(self.part[items])) + 1) if len(items) else []:
            # A probe may answer in any order.
            own = np.flatnonzero(self.part == self.part[run[0]])
            for scores in self._probes[self.part[run[0]]](step, self.anchor[run]):
                yield replace(scores, anchors=own[np.searchsorted(self.anchor[own], scores.anchors)])

    def revisit(self, step: float, peak: Peak) -> Peak:
        own = Peak(int(self.anchor[peak.anchor]), peak.position, peak.kl)
        return replace(self._probes[int(self.part[peak.anchor])].revisit(step, own), anchor=peak.anchor)
