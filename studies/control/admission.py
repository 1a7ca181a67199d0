"""Streams of updates to the controller, under either key, both or neither.

Only `Lab.truth` plays the audit's episodes, and no decision reads it.
"""

from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np

import caba
from studies._study import averaged, over_seeds
from studies.control.poles import (
    TASKS,
    Settings,
    act,
    expert,
    features,
    gains,
    imitate,
    live_run,
    roll,
    untrained,
)

ARMS = (
    ("plain", "none"),
    ("plain", "retention"),
    ("plain", "utility"),
    ("plain", "both"),
    ("replay", "none"),
    ("replay", "utility"),
    ("replay", "both"),
    ("repaired", "both"),
)
_USES = ("demonstrations", "rehearsal", "anchors", "audit")


class Lab:
    """One seed's episodes. Each use of them has seeds of its own."""

    def __init__(self, seed: int, settings: Settings):
        self.seed, self.settings, self.run = seed, settings, live_run(settings)
        self.demonstrations, self._rates = cache(self.demonstrations), cache(self._rates)
        self.first = imitate(untrained(), *self.demonstrations(next(iter(TASKS))), settings)

    def demonstrations(self, task: str) -> tuple[np.ndarray, np.ndarray]:
        """Features of states that a shaky expert visits, and the expert's own actions there."""
        own = expert(task, self.settings)
        states = self._visit(
            own, task, "demonstrations", self.settings.demonstrations, self.settings.exploration
        )
        return features(states, task), act(own, states)

    def visited(self, head: caba.Head, task: str, use: str, count: int) -> np.ndarray:
        """Features of states that a head visits."""
        return features(self._visit(gains(head, task), task, use, count, 0.0), task)

    def truth(self, head: caba.Head, task: str) -> tuple[float, float]:
        """The shares of the audit's episodes that succeed, and that leave the track."""
        return self._rates(gains(head, task), task)

    def _rates(self, own, task):
        found = roll(
            own, task, self.settings, episodes=self.settings.audit_episodes, seed=self._seed(task, "audit")
        )
        return float(found.succeeded.mean()), float(found.off_track.mean())

    def _visit(self, own, task, use, count, exploration):
        seed = self._seed(task, use)
        states = roll(own, task, self.settings, episodes=count, seed=seed, exploration=exploration).states
        return np.random.default_rng(seed).choice(states, count, replace=False)

    def _seed(self, task: str, use: str) -> int:
        # Live episodes have seeds below 2³¹.
        return 2**31 + (self.seed * len(TASKS) + list(TASKS).index(task)) * len(_USES) + _USES.index(use)


def propose(lab: Lab, kind: str, current: caba.Head, task: str, references: dict) -> caba.Head:
    """A candidate for the new task. None of them sees an anchor."""
    shown = [lab.demonstrations(name) for name in (task, *(references if kind == "replay" else ()))]
    inputs, actions = map(np.concatenate, zip(*shown, strict=True))
    candidate = imitate(current, inputs, actions, lab.settings)
    if kind != "repaired":
        return candidate
    rehearsal = np.concatenate([lab.visited(current, old, "rehearsal", len(inputs)) for old in references])
    options = {"task_labels": actions, "budget": lab.settings.budget, "seed": lab.seed}
    return caba.repair(current, candidate, task=inputs, rehearsal=rehearsal, **options).model


@dataclass(frozen=True, eq=False)
class Decision:
    """One update. `staged` is the candidate after any retention gate, or `current` if that rejected it."""

    task: str
    current: caba.Head
    staged: caba.Head
    step: float
    references: dict[str, caba.Head]
    anchors: dict[str, np.ndarray]
    test: caba.Comparison | None

    @property
    def adopted(self) -> bool:
        return self.step > 0 and (self.test is None or bool(self.test))

    @property
    def shipped(self) -> caba.Head:
        return self.staged if self.adopted else self.current


def stream(lab: Lab, kind: str, keys: str) -> list[Decision]:
    """Meet each new physics in turn. A finished task is protected whether or not it was learnt."""
    settings, (first, *later) = lab.settings, TASKS
    current, references, anchors = lab.first, {first: lab.first}, {}
    account, decisions = caba.ErrorAccount(), []
    for finished, task in zip(TASKS, later, strict=False):
        anchors = {**anchors, finished: lab.visited(current, finished, "anchors", settings.anchors)}
        staged, step, test = propose(lab, kind, current, task, references), 1.0, None
        if keys in ("retention", "both"):
            result = caba.gate(
                current, staged, np.concatenate(list(anchors.values())), budget=settings.budget
            )
            staged, step = result.model if result else current, result.step
        if keys in ("utility", "both") and step:
            test = caba.LiveTest(
                lab.run, current, staged, protected=references, new_task=task, margin=settings.margin,
                min_gain=settings.min_gain, account=account, seed=lab.seed,
            ).run(budget=settings.episodes)  # fmt: skip
            account = test.account
        decisions.append(Decision(task, current, staged, step, references, anchors, test))
        current = decisions[-1].shipped
        references = {task: current, **(test.next_references(references, current) if test else references)}
    return decisions


def _audited(lab: Lab, decision: Decision) -> caba.Round:
    def change(task, comparator):
        return lab.truth(decision.staged, task)[0] - lab.truth(comparator, task)[0]

    return caba.Round(
        seed=lab.seed,
        gains=[change(decision.task, decision.current)],
        changes=[[change(task, reference) for task, reference in decision.references.items()]],
        adopted=0 if decision.adopted else None,
        episodes=0 if decision.test is None else decision.test.episodes,
    )


def _movement(lab: Lab, decision: Decision, head: caba.Head) -> dict[str, float]:
    """How far a head's actions are from the current ones on old tasks, and how far its success is."""
    drift = caba.drift(decision.current, head, np.concatenate(list(decision.anchors.values())))
    changes = [lab.truth(head, task)[0] - lab.truth(decision.current, task)[0] for task in decision.anchors]
    flips = 100 * drift.flips / drift.positions
    return {"worst_kl": drift.worst_kl, "actions_changed": flips, "worst_change": 100 * min(changes)}


def _summary(lab: Lab, decisions: list[Decision]) -> dict[str, float]:
    heads = [lab.first, *(decision.shipped for decision in decisions)]
    curves = [[lab.truth(head, task)[0] for head in heads[k:]] for k, task in enumerate(TASKS)]
    return {
        "success": 100 * np.mean([curve[-1] for curve in curves]),
        "forgetting": 100 * np.mean([max(curve) - curve[-1] for curve in curves]),
        "off_track": 100 * np.mean([lab.truth(heads[-1], task)[1] for task in TASKS]),
        "step": np.mean([decision.step for decision in decisions]),
        **averaged([_movement(lab, decision, decision.shipped) for decision in decisions]),
    }


def run(seeds: range, settings: Settings) -> dict:
    """Each arm's outcomes and audit, with the drift and the change of success of every staged model."""
    summaries, rounds, staged = defaultdict(list), defaultdict(list), defaultdict(list)
    for seed in seeds:
        lab = Lab(seed, settings)
        for arm in ARMS:
            decisions = stream(lab, *arm)
            summaries[arm].append(_summary(lab, decisions))
            rounds[arm] += [_audited(lab, decision) for decision in decisions]
            staged[arm] += [_movement(lab, each, each.staged) for each in decisions if each.step]
    arms = [
        {
            **dict(zip(("candidate", "keys"), arm, strict=True)),
            **over_seeds(summaries[arm]),
            "audit": caba.audit(rounds[arm], margin=settings.margin, min_gain=settings.min_gain).to_dict(),
            "staged": staged[arm],
        }
        for arm in ARMS
    ]
    tasks = {task: asdict(physics) for task, physics in TASKS.items()}
    return {"arms": arms, "settings": {"seeds": seeds, "tasks": tasks, **asdict(settings)}}
