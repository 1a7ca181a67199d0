"""Sharing a language model's anchors among a crew. Process r of n has those whose number is r modulo n.

The leader searches as ever, through a probe that gathers each process's next batch. A witness found by any
refutes the step for all, and the search itself checks that every anchor came back exactly once.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caba._errors import InputError, some
from caba._models.kinds import is_list, kind_of, open_update
from caba._models.update import Comparator, Settings, Update
from caba._progress import Progress, silent
from caba._retention.allowance import Rounding
from caba._retention.probe import DriftProbe, Meter
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.seam import Policy, Predictor
from caba._workflow.crew import Crew, leading


def open_shared(
    current: Any, candidate: Any, anchors: Any, settings: Settings, *, allow_empty: bool
) -> Update:
    """`open_update`, in every process of the crew if this one leads one.

    Raises:
        InputError: A model or the anchors cannot be used, or differ between the processes.
    """
    crew = leading.get()
    # Other kinds are quick, and some have paths that two processes would not build alike.
    if crew is None or is_list(candidate) or kind_of(candidate).name != "language":
        return open_update(current, candidate, anchors, settings, allow_empty=allow_empty)
    shared = _Shared(crew, Hand(crew, settings.progress))
    own, *others = shared.ask(
        "open", current, candidate, anchors, replace(settings, progress=silent), allow_empty
    )
    for rank, facts in enumerate(others, 1):
        if differing := [name for name in own if facts[name] != own[name]]:
            raise InputError(
                f"Process {rank} differs from the first in {some(differing)}. Give every machine the same "
                "files, libraries and kind of device, and give bare prompts their replies."
            )
    return replace(shared.hand.update, arithmetic=shared, reference=shared.reference)


def probe_for(update: Update, meter: Meter, progress: Progress, *, whole: bool = False) -> DriftProbe:
    """The probe of an update's steps or, with `whole`, of its candidate as it is."""
    if isinstance(update.arithmetic, _Shared):
        return _SharedProbe(update.arithmetic, _View(meter, whole), progress)
    path = update.path
    return DriftProbe(
        path.current, (lambda _: path.candidate) if whole else path.at, update.layout, meter, progress
    )


@dataclass(frozen=True)
class _View:
    """A probe, in terms that can be sent. `reference` numbers the model that it measures from, if any."""

    meter: Meter
    whole: bool
    reference: int | None = None


class Hand:
    """One process's share of the work. The leader calls its public methods."""

    def __init__(self, crew: Crew, progress: Progress = silent) -> None:
        self._rank, self._size, self._progress = crew.rank, crew.size, progress
        self.comparators: list[Comparator] = []
        self._probes: dict[bool, DriftProbe] = {}
        self._worst: dict[float, Peak] = {}

    def open(
        self, current: Any, candidate: Any, anchors: Any, settings: Settings, allow_empty: bool
    ) -> dict[str, object]:
        from importlib.metadata import version

        import torch

        device = settings.device
        if device in {None, "cuda"} and torch.cuda.is_available():
            device = f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % torch.cuda.device_count()}"
        own = replace(settings, device=device, share=(self._rank, self._size), progress=self._progress)
        self.update = open_update(current, candidate, anchors, own, allow_empty=allow_empty)
        self._probes = {w: probe_for(self.update, Meter(), self._progress, whole=w) for w in (False, True)}
        origin = self.update.provenance()
        return {
            "the current model": origin.current.files,
            "the candidate": origin.candidate.files,
            "the base": origin.base and origin.base.files,
            "the anchors": self.update.anchors.digest,
            "their tokens": origin.tokens,
            "the kind of device": origin.device,
        } | {name: version(name) for name in ("caba", *origin.libraries)}

    def prepare(self) -> Rounding:
        self.update.arithmetic.prepare(self._progress)
        return self.update.arithmetic.rounding

    def reference(self, model: Any, anchors: Indices) -> Rounding:
        own = self._own(anchors)
        self.comparators.append(
            self.update.reference(model, own if len(own) else anchors[:1], self._progress)
        )
        return self.comparators[-1].rounding

    def policy(self, whole: bool, step: float) -> Policy | None:
        return self._probes[whole].policy(step)

    def start(self, view: _View, step: float, anchors: Indices, glance: bool) -> Scores | None:
        probe = self._probe(view)
        self._step, self._batches = step, (probe.glance if glance else probe)(step, self._own(anchors))
        return self.go_on()

    def go_on(self) -> Scores | None:
        scores = next(self._batches, None)
        for peak in scores.peaks(1) if scores else ():
            self._worst[self._step] = max(self._worst.get(self._step, peak), peak, key=lambda each: each.kl)
        return scores

    def revisit(self, view: _View, step: float, peak: Peak) -> Peak | None:
        return self._probe(view).revisit(step, peak) if len(self._own(np.array([peak.anchor]))) else None

    def confirm(self, whole: bool, step: float, anchor: int) -> Scores | None:
        """Check its own worst anchor, and the worst of all. Returns the latter's scores, or None if void."""
        policy = self.policy(whole, step) or self.update.path.current
        checked = {anchor, self._worst[step].anchor} if step in self._worst else {anchor}
        if not all(self.update.arithmetic.confirm(policy, each) for each in checked):
            return None
        return next(self._probes[whole](step, np.array([anchor])))

    def _own(self, anchors: Indices) -> Indices:
        own: Indices = anchors[anchors % self._size == self._rank]
        return own

    def _probe(self, view: _View) -> DriftProbe:
        origin = (
            self.update.path.current if view.reference is None else self.comparators[view.reference].predictor
        )
        return self._probes[view.whole].against(origin, replace(view.meter, labels=self.update.labels))


class _Shared:
    """The arithmetic of a whole crew."""

    def __init__(self, crew: Crew, hand: Hand) -> None:
        self._crew, self.hand = crew, hand
        self.rounding: Rounding
        self.held = False, 1.0

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return self._crew.ask(self.hand, method, *arguments)

    def prepare(self, _progress: Progress) -> None:
        self.rounding = _coarsest(self.ask("prepare"))

    def reference(self, model: Any, anchors: Indices, _progress: Progress) -> Comparator:
        rounding = _coarsest(self.ask("reference", model, anchors))
        return replace(self.hand.comparators[-1], rounding=rounding)

    def confirm(self, _policy: Policy, anchor: int) -> bool:
        """The policy is the one that the probe gave last."""
        found = self.ask("confirm", *self.held, anchor)
        if any(scores is None for scores in found):
            return False
        own = found[0].kl
        slack = 2 * self.rounding.allowance(budget=own[np.isfinite(own)].max(initial=0), temperature=1)
        # Each process builds a step's weights for itself, and only the leader's are written.
        if not all(np.allclose(scores.kl, own, rtol=0, atol=slack, equal_nan=True) for scores in found):
            raise InputError(
                "The processes disagree on the worst anchor by more than rounding, so nothing was decided. "
                "Check their hardware, or run in one process."
            )
        return True


class _SharedProbe(DriftProbe):
    def __init__(self, shared: _Shared, view: _View, progress: Progress) -> None:
        update = shared.hand.update
        super().__init__(update.path.current, self.policy, update.layout, view.meter, progress)
        self._shared, self._view = shared, replace(view, meter=replace(view.meter, labels=None))

    def policy(self, step: float) -> Policy | None:
        self._shared.held = self._view.whole, step
        return self._shared.hand.policy(self._view.whole, step)

    def against(self, reference: Predictor, meter: Meter) -> DriftProbe:
        number = [each.predictor is reference for each in self._shared.hand.comparators].index(True)
        return _SharedProbe(self._shared, _View(meter, self._view.whole, number), self._progress)

    def __call__(self, step: float, anchors: Indices) -> Iterator[Scores]:
        return self._rounds(step, anchors, glance=False)

    def glance(self, step: float, anchors: Indices) -> Iterator[Scores]:
        return self._rounds(step, anchors, glance=True)

    def revisit(self, step: float, peak: Peak) -> Peak:
        answers = self._shared.ask("revisit", self._view, step, Peak(peak.anchor, peak.position, peak.kl))
        found: Peak = next(filter(None, answers))
        return found

    def _rounds(self, step: float, anchors: Indices, *, glance: bool) -> Iterator[Scores]:
        answers = self._shared.ask("start", self._view, step, anchors, glance)
        while parts := list(filter(None, answers)):
            yield Scores.join(parts)
            answers = self._shared.ask("go_on")


def _coarsest(roundings: list[Rounding]) -> Rounding:
    return max(roundings, key=lambda each: each.allowance(budget=1, temperature=1))
