"""The probe that compares a path's policies with the current one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from caba._progress import Progress
from caba._retention.divergence import Array, forward_kl, softmax
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.seam import Layout, Policy, Predictor


@dataclass(frozen=True)
class Shift:
    """The choice whose probability moved most at one position."""

    choice: int
    before: float
    after: float


class DriftProbe:
    """Scores `policy_at(step)` against `current`, holding one step's policy at a time."""

    def __init__(
        self,
        current: Predictor,
        policy_at: Callable[[float], Policy | None],
        layout: Layout,
        *,
        temperature: float,
        progress: Progress,
    ) -> None:
        self._current = self._unmoved = current
        self._policy_at = policy_at
        self._layout = layout
        self._temperature = temperature
        self._progress = progress
        self._held: dict[float, Policy | None] = {}

    def policy(self, step: float) -> Policy | None:
        """What would ship at the step, or None if it changes no weight."""
        if step not in self._held:
            self._held = {step: self._policy_at(step)}
        return self._held[step]

    def against(self, reference: Predictor) -> "DriftProbe":
        """A probe of the same policies, measured from another model."""
        probe = DriftProbe(
            reference, self.policy, self._layout, temperature=self._temperature, progress=self._progress
        )
        probe._unmoved = self._unmoved
        return probe

    def __call__(self, step: float, anchors: Indices) -> Iterator[Scores]:
        done = 0
        for batch in self._layout.batches(anchors):
            self._progress(f"Step {step:g}", done, len(anchors))
            # Unlike a loop, `map` lets go of each chunk before it asks for the next.
            parts = list(map(forward_kl, *self._logits(step, batch)))
            kl, flipped = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
            done += len(batch)
            yield Scores(batch, self._layout.counts(batch), kl, flipped)

    def revisit(self, step: float, peak: Peak) -> Peak:
        self._progress(f"Step {step:g}", 0, 1)
        logits = (p.predict_at(peak.anchor, peak.position) for p in (self._current, self._at(step)))
        (kl,), _ = forward_kl(*map(self._served, logits))
        return Peak(peak.anchor, peak.position, float(kl))

    def shifts(self, step: float, peaks: list[Peak]) -> list[Shift]:
        """What moved at each peak."""
        if not peaks:
            return []
        anchors = np.array([peak.anchor for peak in peaks])
        counts = self._layout.counts(anchors)
        wanted = counts.cumsum() - counts + [peak.position for peak in peaks]
        shifts = []
        for before, after in zip(*self._logits(step, anchors), strict=True):
            rows = wanted[(wanted >= 0) & (wanted < len(before))].tolist()
            wanted = wanted - len(before)
            for old, new in zip(softmax(before[rows]), softmax(after[rows]), strict=True):
                choice = int(np.abs(new - old).argmax())
                shifts.append(Shift(choice, float(old[choice]), float(new[choice])))
        return shifts

    def _logits(self, step: float, anchors: Indices) -> list[Iterator[Array]]:
        return [map(self._served, side.predict(anchors)) for side in (self._current, self._at(step))]

    def _at(self, step: float) -> Predictor:
        return self.policy(step) or self._unmoved

    def _served(self, logits: Array) -> Array:
        return logits if self._temperature == 1 else logits / self._temperature
