"""Measuring a model on held-out inputs: its drift on old ones, and its skill on new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from caba._progress import silent
from caba._retention.divergence import on_host
from caba._retention.labels import NO_LABEL, Labels
from caba._retention.probe import DriftProbe, Meter
from caba._retention.scores import Indices, Scores
from caba._retention.seam import Layout


@dataclass(frozen=True)
class Sample:
    """Some inputs, and how a model reads them.

    Attributes:
        read: Binds a model, in whatever form its kind likes, to the layout as a `Predictor`.
        name: A row's id.
    """

    layout: Layout
    rows: Indices
    read: Callable[[Any], Any]
    name: Callable[[int], str]
    labels: Labels | None = None


@dataclass(frozen=True)
class Skill:
    """How a model does on the task's inputs.

    Attributes:
        agreement: The share of scored positions at which its top choice is the candidate's.
        accuracy: The share of labelled inputs that it gets right at every position; None without labels.
    """

    agreement: float
    accuracy: float | None

    @property
    def level(self) -> float:
        """Accuracy if there are labels, else agreement."""
        return self.agreement if self.accuracy is None else self.accuracy


@dataclass(frozen=True)
class Figures(Skill):
    """Skill, and drift from the current model on old inputs.

    Attributes:
        worst_kl: The largest forward KL over their scored positions.
        mean_kl: The mean.
        over_budget: The share of them with a position over budget.
        hardest: The ids of those that drift most.
    """

    worst_kl: float
    mean_kl: float
    over_budget: float
    hardest: tuple[str, ...]


class OldInputs:
    """Inputs on which a model should behave as the current one does."""

    def __init__(self, sample: Sample, current: Any) -> None:
        self.sample, self._current = sample, sample.read(current)

    def drift(self, model: Any) -> Scores:
        """Forward KL at every scored position."""
        predictor = self.sample.read(model)
        probe = DriftProbe(self._current, lambda _: predictor, self.sample.layout, Meter(), silent)
        return Scores.join(list(probe(1.0, self.sample.rows)))


class NewInputs:
    """Inputs on which a model should behave as the candidate does."""

    def __init__(self, sample: Sample, candidate: Any) -> None:
        self.sample, self._candidate = sample, candidate
        counts = sample.layout.counts(sample.rows)
        self._starts = counts.cumsum() - counts

    @cached_property
    def _wanted(self) -> Indices:
        return self._choices(self._candidate)

    def skill(self, model: Any) -> Skill:
        choices = self._wanted if model is self._candidate else self._choices(model)
        agreement = float(np.mean(choices == self._wanted))
        if self.sample.labels is None:
            return Skill(agreement, None)
        labels = self.sample.labels(self.sample.rows)
        labelled = np.logical_or.reduceat(labels != NO_LABEL, self._starts)
        right = np.logical_and.reduceat((choices == labels) | (labels == NO_LABEL), self._starts)
        return Skill(agreement, float(right[labelled].mean()) if labelled.any() else None)

    def _choices(self, model: Any) -> Indices:
        predictor, batches = self.sample.read(model), self.sample.layout.batches(self.sample.rows)
        return np.concatenate([on_host(c.argmax(1)) for batch in batches for c in predictor.predict(batch)])


@dataclass(frozen=True)
class Trial:
    """Both sorts of input, and the budget."""

    old: OldInputs
    new: NewInputs
    budget: float

    def figures(self, model: Any) -> Figures:
        scores, skill = self.old.drift(model), self.new.skill(model)
        return Figures(
            skill.agreement,
            skill.accuracy,
            float(scores.kl.max()),
            float(scores.kl.mean()),
            float(np.mean(~(scores.by_anchor <= self.budget))),
            tuple(self.old.sample.name(peak.anchor) for peak in scores.peaks(3)),
        )
