"""Training in rounds, each under a heavier penalty, until held-out drift fits with room to spare."""

import time
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np
from torch import Tensor

from caba._anchors.texts import TextAnchors
from caba._files.manifest import json_digest
from caba._models.language.engine import Weights
from caba._models.language.loading import quietly
from caba._models.update import Settings
from caba._progress import Progress
from caba._repair.job import Ending, Job, Repaired, fitting_step
from caba._repair.language.recipe import Recipe
from caba._repair.language.saved import Saved
from caba._repair.language.workshop import Workshop
from caba._repair.trial import Figures

RECIPE = Recipe()
_SECONDS_BETWEEN_SAVES = 30
_WARM_UP_STEPS = 4


@dataclass
class _Place:
    """How far training has come.

    Attributes:
        written: The prompts that the current model wrote.
        answers: Its replies to the task's requests.
        merit: That of the best round so far.
    """

    written: list[list[int]]
    answers: list[list[int]]
    round: int = 0
    step: int = 0
    best_round: int = 0
    merit: list[float] = field(default_factory=list)
    fits: bool = False


class _Course:
    def __init__(self, workshop: Workshop, saved: Saved, job: Job, progress: Progress) -> None:
        self._workshop, self._saved, self._job, self._progress = workshop, saved, job, progress
        facts, tensors = saved.read()
        self.place = _Place(**facts) if facts else _Place(*workshop.write(RECIPE))
        if not facts:
            saved.write(asdict(self.place), {})
        workshop.prepare(self.place.written, self.place.answers, RECIPE)
        self._trainer = workshop.trainer()
        self._best = _under("best/", tensors)
        if latest := _under("latest/", tensors):
            self._trainer.restore(latest)
        self._measured: tuple[Weights, Figures] | None = None

    def run(self) -> Ending:
        place = self.place
        while place.round < RECIPE.rounds and not place.fits:
            finished = self._train()
            if not finished:
                self._save()
            self._judge()
            if not finished:
                return "time"
            place.round, place.step = place.round + 1, 0
            self._save()
        return "fits" if place.fits else "rounds"

    def best(self) -> tuple[Weights, Figures]:
        """The best round's model, which the trainer holds from now on."""
        self._trainer.restore(self._best)
        return self._measured or self._measure()

    def scaled(self, step: float) -> Weights:
        return self._workshop.weights(self._trainer.corrections, step)

    def _train(self) -> bool:
        """Finish the round, unless time runs out. At least one step is taken, so that every run gains."""
        place, last_saved = self.place, time.monotonic()
        steps = RECIPE.later_steps if place.round else RECIPE.steps
        # Steps that are short beside the budget keep the optimiser's own noise from counting as drift.
        rate = (RECIPE.later_rate if place.round else RECIPE.rate) * (self._job.budget / 0.05) ** 0.5
        while place.step < steps:
            self._progress(f"Training, round {place.round + 1}", place.step, steps)
            # The skill is learnt first, and then confined.
            ramp = 1 if place.round else min(1, 2 * (place.step + 1) / steps)
            self._trainer.step(
                np.random.default_rng([self._job.seed, place.round, place.step]),
                rate=rate * min(1, (place.step + 1) / _WARM_UP_STEPS) * (1 - place.step / steps),
                weight=ramp * _weight(place.round, self._job.budget),
            )
            place.step += 1
            if self._job.out_of_time and place.step < steps:
                return False
            if time.monotonic() - last_saved > _SECONDS_BETWEEN_SAVES:
                last_saved = time.monotonic()
                self._save()
        return True

    def _judge(self) -> None:
        """Keep the round if it has the most skill at the step that leaves room to spare."""
        place, (weights, figures) = self.place, self._measure()
        step = fitting_step(figures.worst_kl, RECIPE.room * self._job.budget)
        skill = figures if step == 1 else self._workshop.trial.new.skill(self.scaled(step))
        place.fits = step == 1
        if (merit := [skill.level, step]) >= place.merit:
            place.merit, place.best_round = merit, place.round
            self._best, self._measured = self._trainer.state(), (weights, figures)

    def _measure(self) -> tuple[Weights, Figures]:
        weights = self.scaled(1.0)
        return weights, self._workshop.trial.figures(weights)

    def _save(self) -> None:
        states = {"latest/": self._trainer.state(), "best/": self._best}
        tensors = {prefix + name: value for prefix, own in states.items() for name, value in own.items()}
        self._saved.write(asdict(self.place), tensors)


def repair_language_model(
    current: Any, candidate: Any, task: TextAnchors, old: TextAnchors, job: Job, settings: Settings
) -> Repaired:
    """See `caba.repair`.

    Raises:
        InputError: The models cannot be loaded or repaired, or the data does not fit them.
    """
    with quietly():
        workshop = Workshop(current, candidate, task, old, job, settings)
        start, end = (source.identity() for source in workshop.sources)
        job.admit(start, end)
        trial, path = workshop.trial, workshop.path
        inputs = [
            dict(start.files),
            dict(end.files),
            workshop.digest,
            path.max_rank,
            job.budget,
            int(job.seed),
        ]
        saved = Saved(job.resume, json_digest([*inputs, version("caba"), asdict(RECIPE)]))
        untouched, before = trial.new.skill(path.current), trial.figures(path.candidate)
        course = _Course(workshop, saved, job, settings.progress)
        ending, place = course.run(), course.place
        weights, after = course.best()
        step = fitting_step(after.worst_kl, job.budget)
        fitting = after if step == 1 else trial.new.skill(course.scaled(step))
    policy = workshop.policy(weights)
    return Repaired(
        policy.save,
        policy.model,
        start,
        end,
        untouched,
        before,
        after,
        fitting,
        _weight(place.best_round, job.budget),
        place.round + (ending == "time"),
        "rounds" if ending == "fits" and step < 1 else ending,
        (len(trial.new.sample.rows), len(trial.old.sample.rows)),
        len(place.written) + len(place.answers),
    )


def _weight(round_: int, budget: float) -> float:
    return RECIPE.weight * 2.0**round_ * 0.05 / budget


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
