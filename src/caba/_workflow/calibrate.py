"""`caba.calibrate`: what each step costs and gains on development data, to help choose a budget."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from caba._display import card
from caba._errors import InputError
from caba._models.kinds import open_update
from caba._models.update import Settings, Update
from caba._progress import Progress, silent
from caba._repair.trial import NewInputs, OldInputs, Sample, Skill
from caba._repair.yardsticks import yardsticks
from caba._retention.grid import grid_steps
from caba._retention.outputs import Categorical
from caba._retention.scores import Scores

# Drift grows with the square of the step, so the steps that fit a usual budget are small ones.
_STEPS = (1.0, 0.8, 0.6, 0.4, 0.2, 0.1, 0.05, 0.02)


@dataclass(frozen=True)
class Change:
    """One change to the current model.

    Attributes:
        name: The step, or what the yardstick is.
        worst_kl: The largest forward KL on the development inputs: the least budget that would pass it there.
        mean_kl: The mean over their scored positions.
        flipped: The share of those at which the top choice changed.
        step: The share of the update; None for a yardstick.
        agreement: The share of the task's scored positions at which its top choice is the candidate's.
        accuracy: The share of labelled task inputs that it gets right at every position.
    """

    name: str
    worst_kl: float
    mean_kl: float
    flipped: float
    step: float | None = None
    agreement: float | None = None
    accuracy: float | None = None


@dataclass(frozen=True)
class Calibration:
    """Drift and task gain along the path. It is no verdict.

    Attributes:
        steps: From 0 up to 1.
        yardsticks: Changes that teams often accept without a thought.
        inputs: The number of development inputs. The worst KL grows with it.
    """

    steps: tuple[Change, ...]
    yardsticks: tuple[Change, ...]
    inputs: int
    seconds: float

    def _repr_html_(self) -> str:
        rows = [{k: v for k, v in vars(c).items() if k != "step"} for c in (*self.steps, *self.yardsticks)]
        return card("calibration", "Drift and task gain along the path.", {"Inputs": self.inputs}, rows)


def calibrate(
    current: Any,
    candidate: Any,
    development: Any,
    *,
    task: Any = None,
    grid: float | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Calibration:
    """Measure drift, flipped choices and task gain at several steps, beside some yardsticks.

    Args:
        current: The model in service, as `caba.gate` takes it.
        candidate: A typical update.
        development: Old inputs in the form of anchors, but not the anchors: a budget chosen on those would
            be chosen to pass.
        task: Inputs of the new task, with labels or replies if you have them.
        grid: The spacing of the steps. By default there are eight, closer together near 0.
        progress: Called with a stage's name, the units done and their total.
        options: As for `caba.gate`.

    Raises:
        InputError: A model, the data or a setting cannot be used.

    Example:
        >>> import caba
        >>> current, candidate = caba.Head([[1.0], [0.0]], [0.0, 0.0]), caba.Head([[2.0], [0.0]], [0.0, 0.0])
        >>> found = caba.calibrate(current, candidate, [[0.5], [1.0]], grid=0.5)
        >>> [(change.step, round(change.worst_kl, 3)) for change in found.steps]
        [(0.0, 0.0), (0.5, 0.023), (1.0, 0.083)]
    """
    settings = Settings.of(options, progress, gating=True)
    offered = _STEPS if grid is None else grid_steps(grid=grid, min_step=0.0)
    start, skills = time.perf_counter(), dict[float, Skill]()

    def opened(data: Any, role: str) -> tuple[Update, Sample, list[float]]:
        update = open_update(current, candidate, data, settings, allow_empty=True)
        if not len(update.anchors):
            raise InputError(f"{update.anchors.source}: the {role} data is empty. Check the file.")
        if not isinstance(update.output, Categorical) or len(update.output.factors) > 1:
            raise InputError(
                "Calibration is for models that choose one class or token. Use caba gate --trace."
            )
        update.arithmetic.prepare(progress)
        rows = np.arange(len(update.anchors))
        steps = update.steps.offered(grid=1.0, min_step=0.0) if update.steps.entries else offered
        return (
            update,
            Sample(update.layout, rows, lambda own: own, update.anchors.id, update.labels),
            sorted(steps),
        )

    if task is not None:
        update, sample, steps = opened(task, "task")
        new = NewInputs(sample, update.path.candidate)
        for done, step in enumerate([0.0, *steps]):
            progress("Task gain", done, len(steps) + 1)
            skills[step] = new.skill(_at(update, step))
        del update, sample, new  # One network at a time.
    update, sample, steps = opened(development, "development")
    old, changes = OldInputs(sample, update.path.current), []
    for done, step in enumerate([0.0, *steps]):
        progress("Drift", done, len(steps) + 1)
        name = (step and update.steps.entry(step)) or f"{step:g}"
        changes.append(_change(name, old.drift(_at(update, step)), step, skills.get(step)))
    progress("Yardsticks", 0, 1)
    marks = tuple(_change(name, old.drift(model)) for name, model in yardsticks(update))
    return Calibration(tuple(changes), marks, len(sample.rows), time.perf_counter() - start)


def _at(update: Update, step: float) -> Any:
    return (update.path.at(step) if step else None) or update.path.current


def _change(name: str, scores: Scores, step: float | None = None, skill: Skill | None = None) -> Change:
    figures = float(scores.kl.max()), float(scores.kl.mean()), float(scores.flipped.mean())
    return Change(name, *figures, step, **(vars(skill) if skill else {}))
