"""The pushing tasks, and the four candidates of a round. Nothing here decides an admission.

A policy is a tuple: a shared gain, then one offset a task. It pushes with (shared + offset) × distance.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

Policy = tuple[float, ...]
CANDIDATES = ("ridge-0.01", "ridge-0.1", "replay", "local")


@dataclass(frozen=True)
class Settings:
    """Every setting of the study. Those after `min_gain` are our choices, which the paper does not give."""

    seeds: range = range(100, 132)
    budgets: tuple[int, ...] = (200, 2000, 20_000)
    tasks: int = 10
    warm_up: int = 2
    mobilities: tuple[float, float] = (0.55, 1.6)
    distances: tuple[float, float] = (0.5, 1.0)
    slip: float = 0.04
    tolerance: float = 0.06
    strongest_push: float = 3.0
    resets: int = 4096
    demonstrations: int = 32
    probes: int = 32
    ridges: tuple[float, float] = (0.01, 0.1)
    margin: float = 0.05
    min_gain: float = 0.05
    replay_ridge: float = 1e-4
    probe_range: tuple[float, float] = (0.2, 1.6)
    probe_noise: float = 0.01
    proxy_targets: int = 128


class World:
    """One seed's tasks: a bank of resets for each, demonstrations, and a proxy's estimate of its mobility."""

    def __init__(self, seed: int, settings: Settings):
        self.seed, self.settings = seed, settings
        random, tasks = np.random.default_rng(seed), settings.tasks

        def distances(count):
            return random.uniform(*settings.distances, (tasks, count))

        def mobilities(count):
            return self.mobility[:, None] * (
                1 + random.uniform(-settings.slip, settings.slip, (tasks, count))
            )

        self.mobility = random.permutation(np.linspace(*settings.mobilities, tasks))
        self.bank_distances, self.bank_mobilities = distances(settings.resets), mobilities(settings.resets)
        self.shown = distances(settings.demonstrations)
        pushes = random.uniform(*settings.probe_range, (tasks, settings.probes))
        moves = mobilities(settings.probes) * pushes + random.normal(0, settings.probe_noise, pushes.shape)
        self._estimated = (pushes * moves).sum(axis=1) / (pushes**2).sum(axis=1)
        self._targets = distances(settings.proxy_targets)
        # The methods of a seed meet the same policies again and again.
        self._play, self._imagine, self.candidates = map(cache, (self._play, self._imagine, self.candidates))

    def first_policy(self) -> Policy:
        """Exact on the warm-up tasks, and untrained on the rest."""
        warm = np.arange(self.settings.tasks) < self.settings.warm_up
        return (1.0, *np.where(warm, 1 / self.mobility - 1, 0.0).tolist())

    def outcomes(self, policy: Policy, task: int) -> np.ndarray:
        """Success or failure from each of the task's resets."""
        return self._play(task, policy[0] + policy[1 + task])[0]

    def success(self, policy: Policy, task: int) -> float:
        """The true success rate, over the whole bank."""
        return self._play(task, policy[0] + policy[1 + task])[1]

    def proxy_success(self, policy: Policy, task: int) -> float:
        """The success rate that the proxy predicts. It knows nothing of slip."""
        return self._imagine(task, policy[0] + policy[1 + task])

    def candidates(self, parent: Policy, task: int) -> tuple[Policy, ...]:
        """The round's pool, in the order of `CANDIDATES`."""
        current = np.eye(self.settings.tasks)[task]
        earlier = (np.arange(self.settings.tasks) < task) / task
        local = list(parent)
        local[1 + task] = float(1 / self.mobility[task] - parent[0])
        return (
            *(self._imitate(parent, current, ridge) for ridge in self.settings.ridges),
            self._imitate(parent, (current + earlier) / 2, self.settings.replay_ridge),
            tuple(local),
        )

    def _imitate(self, parent: Policy, weights: np.ndarray, ridge: float) -> Policy:
        """Minimise Σ weight × a task's mean squared imitation error + ridge × ‖policy − parent‖²."""
        design = np.hstack([np.ones((len(weights), 1)), np.eye(len(weights))])
        weighted = design.T * weights * (self.shown**2).mean(axis=1)
        errors = 1 / self.mobility - design @ parent
        change = np.linalg.solve(weighted @ design + ridge * np.eye(len(parent)), weighted @ errors)
        return tuple((parent + change).tolist())

    def _play(self, task: int, gain: float) -> tuple[np.ndarray, float]:
        outcomes = self._lands(gain, self.bank_mobilities[task], self.bank_distances[task])
        return outcomes, np.count_nonzero(outcomes) / len(outcomes)

    def _imagine(self, task: int, gain: float) -> float:
        return float(self._lands(gain, self._estimated[task], self._targets[task]).mean())

    def _lands(self, gain, mobility, distance) -> np.ndarray:
        push = np.clip(gain * distance, 0, self.settings.strongest_push)
        return np.abs(mobility * push - distance) <= self.settings.tolerance
