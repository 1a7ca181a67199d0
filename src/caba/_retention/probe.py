"""The probe that compares a path's policies with the current one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from caba._progress import Progress
from caba._retention import labels as labelled
from caba._retention.divergence import Array
from caba._retention.outputs import Categorical, Compared, Output, Shift
from caba._retention.rules import Rule
from caba._retention.scores import Indices, Peak, Scores, joined
from caba._retention.seam import Glancing, Layout, Policy, Predictor, Sweeping


@dataclass(frozen=True)
class Meter:
    """Turns two models' predictions into scores.

    Attributes:
        tie: Logits this close could have either order.
    """

    output: Output = Categorical()  # noqa: RUF009 - It is frozen.
    rule: Rule = Rule()  # noqa: RUF009 - Likewise.
    temperature: float = 1.0
    labels: labelled.Labels | None = None
    tie: float = 0.0

    @property
    def _divergence(self) -> str:
        return self.rule.divergence or self.output.divergences[0]

    def served(self, predictions: Array) -> Array:
        return predictions if self.temperature == 1 else predictions / self.temperature

    def compare(self, before: Array, after: Array) -> Compared:
        return self.output.compare(self._divergence, before, after)

    def columns(self, before: Array, after: Array, labels: Indices | None) -> tuple[Any, ...]:
        """A chunk's columns of `Scores`."""
        kl, flipped = self.compare(before, after)
        mended = None if labels is None else labelled.mended(before, after, labels, flipped)
        if not self.rule.reads_labels:
            return kl, flipped, mended, None
        labels = np.full(len(kl), labelled.NO_LABEL) if labels is None else labels
        if self.rule.name == "exact-match":
            charged = labelled.matches(before, after, labels, tie=self.tie)
        elif self.rule.name == "bits":
            charged = labelled.extra_bits(before, after, labels)
        else:
            charged = np.minimum(kl, labelled.beyond_corrections(self._divergence, before, after, labels))
        return kl, flipped, mended, charged


class DriftProbe:
    """Scores `policy_at(step)` against `current`, holding one step's policy at a time."""

    def __init__(
        self,
        current: Predictor,
        policy_at: Callable[[float], Policy | None],
        layout: Layout,
        meter: Meter,
        progress: Progress,
    ) -> None:
        self._current = self._unmoved = current
        self._policy_at, self._layout, self._meter, self._progress = policy_at, layout, meter, progress
        self._held: dict[float, Policy | None] = {}

    def policy(self, step: float) -> Policy | None:
        """What would ship at the step, or None if it changes no weight."""
        if step not in self._held:
            self._held = {step: self._policy_at(step)}
        return self._held[step]

    def against(self, reference: Predictor, meter: Meter) -> "DriftProbe":
        """A probe of the same policies, measured from another model."""
        probe = DriftProbe(reference, self.policy, self._layout, meter, self._progress)
        probe._unmoved = self._unmoved
        return probe

    def __call__(self, step: float, anchors: Indices) -> Iterator[Scores]:
        done, policy = 0, self._at(step)
        for batch in (policy if isinstance(policy, Glancing) else self._layout).batches(anchors):
            self._progress(f"Step {step:g}", done, len(anchors))
            done += len(batch)
            yield self._score(step, batch)

    def _score(self, step: float, batch: Indices) -> Scores:
        meter, done = self._meter, 0
        labels = meter.labels and meter.labels(batch)

        def columns(before: Array, after: Array) -> tuple[Any, ...]:
            nonlocal done
            done += len(before)
            return meter.columns(before, after, None if labels is None else labels[done - len(before) : done])

        # Unlike a loop, `map` lets go of each chunk before it asks for the next.
        chunks = list(map(columns, *self._predictions(step, batch)))
        return Scores(batch, self._layout.counts(batch), *joined(chunks))

    def glance(self, step: float, anchors: Indices) -> Iterator[Scores]:
        """Scores of only the first positions of some of the anchors, where that adds no work."""
        meter, current, policy, done = self._meter, self._current, self._at(step), 0
        if isinstance(current, Glancing) and isinstance(policy, Glancing):
            for batch, counts, after in policy.glance(anchors):
                self._progress(f"Step {step:g}, first tokens", done := done + len(batch), len(anchors))
                sides = (map(meter.served, side) for side in (current.predict_first(batch, counts), after))
                yield Scores(batch, counts, *joined(list(map(meter.compare, *sides))))

    def revisit(self, step: float, peak: Peak) -> Peak:
        self._progress(f"Step {step:g}", 0, 1)
        (kl,), _ = self._meter.compare(*self._rows(step, peak))
        return Peak(peak.anchor, peak.position, float(kl))

    def sweep(self, path: Sweeping, steps: Sequence[float], peak: Peak) -> dict[float, float]:
        """`revisit`, at as many of the steps as the path reads at once."""
        self._progress(f"Steps {steps[0]:g} to {steps[-1]:g}", 0, 1)
        if (found := path.sweep(steps, peak.anchor, peak.position)) is None:
            return {}
        (steps, after), before = found, self._current.predict_at(peak.anchor, peak.position)
        rows = array_namespace(after).broadcast_to(before, after.shape), after
        return dict(zip(steps, self._meter.compare(*map(self._meter.served, rows))[0].tolist(), strict=True))

    def shifts(self, step: float, peaks: list[Peak]) -> list[Shift]:
        """What moved at each peak."""
        if not peaks:
            return []
        anchors = np.array([peak.anchor for peak in peaks])
        # A long anchor's other positions would cost more than a call for each peak.
        if self._layout.counts(anchors).max() > 1:
            return [self._meter.output.shift(*(rows[0] for rows in self._rows(step, peak))) for peak in peaks]
        chunks = zip(*self._predictions(step, anchors), strict=True)
        return [self._meter.output.shift(*rows) for chunk in chunks for rows in zip(*chunk, strict=True)]

    def _rows(self, step: float, peak: Peak) -> Iterator[Array]:
        sides = self._current, self._at(step)
        return (self._meter.served(side.predict_at(peak.anchor, peak.position)) for side in sides)

    def _predictions(self, step: float, anchors: Indices) -> list[Iterator[Array]]:
        return [map(self._meter.served, side.predict(anchors)) for side in (self._current, self._at(step))]

    def _at(self, step: float) -> Predictor:
        return self.policy(step) or self._unmoved
