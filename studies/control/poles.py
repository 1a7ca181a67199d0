"""Gymnasium's cart and pole under five kinds of physics, an expert for each, and the learner.

A policy is a logistic `caba.Head` over a copy of the state that all tasks share, and a copy for each task
that is zero elsewhere. It executes its likelier action.
"""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from scipy.linalg import solve_continuous_are
from scipy.optimize import minimize
from scipy.special import expit

import caba


@dataclass(frozen=True)
class Physics:
    """The pole's half length, the motor's force, and the angular acceleration that wind gives the pole."""

    length: float = 0.5
    force: float = 10.0
    wind: float = 0.0


@dataclass(frozen=True)
class Settings:
    """Every setting of the study."""

    steps: int = 100
    track: float = 0.5
    demonstrations: int = 1000
    exploration: float = 0.3
    ridge: float = 1e-3
    anchors: int = 256
    budget: float = 0.05
    margin: float = 0.05
    min_gain: float = 0.05
    episodes: int = 2000
    audit_episodes: int = 1000


TASKS = {
    "calm": Physics(),
    "tailwind": Physics(wind=1.2),
    "reversed motor": Physics(force=-10.0),
    "long pole, headwind": Physics(length=1.0, wind=-0.6),
}
# About the size of the position, speed, angle and spin of a pole that is kept up.
_SCALES = np.array([0.2, 0.4, 0.05, 0.4])
_TERMS = len(_SCALES) + 1


class _Changed:
    def __init__(self, task: str, settings: Settings, **options):
        super().__init__(**options)
        physics = TASKS[task]
        self.length, self.force_mag, self.wind = physics.length, physics.force, physics.wind
        self.polemass_length, self.x_threshold = self.masspole * self.length, settings.track

    def step(self, action):
        self.state[3] += self.tau * self.wind
        return super().step(action)


class Pole(_Changed, CartPoleEnv):
    """One cart, for live episodes."""


class Poles(_Changed, CartPoleVectorEnv):
    """Many at once, for training data and the audit."""


def features(states: np.ndarray, task: str) -> np.ndarray:
    """The head's inputs for rows of states."""
    copies = [1.0, *(task == name for name in TASKS)]
    return np.kron(copies, np.column_stack([states / _SCALES, np.ones(len(states))]))


def gains(head: caba.Head, task: str) -> tuple[float, ...]:
    """A head on one task: it pushes right where state · gains[:4] + gains[4] is positive."""
    copies = head.weight.reshape(-1, _TERMS)
    folded = copies[0] + copies[1 + list(TASKS).index(task)]
    return (*(folded[:-1] / _SCALES).tolist(), float(folded[-1] + head.bias[0]))


def expert(task: str, settings: Settings) -> tuple[float, ...]:
    """The sign of a linear-quadratic regulator about the angle at which gravity balances the wind."""
    pole = Pole(task, settings)
    inertia = pole.length * (4 / 3 - pole.masspole / pole.total_mass)
    fall, push = pole.gravity / inertia, pole.force_mag / pole.total_mass
    dynamics = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, fall, 0]])
    motor = np.array([[0], [push], [0], [-push / inertia]])
    feedback = -(motor.T @ solve_continuous_are(dynamics, motor, np.diag(_SCALES**-2), np.eye(1)))[0]
    return (*feedback.tolist(), float(feedback[2] * pole.wind / fall))


def act(own: tuple[float, ...], states: np.ndarray) -> np.ndarray:
    return (states @ own[:-1] + own[-1] > 0).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Rollouts:
    """The states visited, and for each episode whether it lasted and whether the cart left the track."""

    states: np.ndarray
    succeeded: np.ndarray
    off_track: np.ndarray


def roll(own, task: str, settings: Settings, *, episodes: int, seed: int, exploration: float = 0) -> Rollouts:
    """Play episodes side by side, taking the other action with probability `exploration`."""
    poles, random = Poles(task, settings, num_envs=episodes), np.random.default_rng([seed, 1])
    states, visited = poles.reset(seed=seed)[0], []
    running, off_track = np.ones(episodes, bool), np.zeros(episodes, bool)
    # As in a live episode, the state after the last step is not judged.
    for _ in range(settings.steps - 1):
        visited.append(states[running])
        states, _, ended, _, _ = poles.step(act(own, states) ^ (random.random(episodes) < exploration))
        off_track |= running & (np.abs(states[:, 0]) > settings.track)
        running &= ~ended
    return Rollouts(np.concatenate(visited), running, off_track)


def live_run(settings: Settings):
    """`run(head, task, seed)` for `caba.LiveTest`. Arms that meet the same episode play it once."""
    run = caba.GymnasiumRun(
        {task: partial(Pole, task, settings) for task in TASKS},
        score=lambda total, _: total == settings.steps,
        max_steps=settings.steps,
    )

    @cache
    def play(own, task, seed):
        slopes = np.array(own[:-1])
        return run(lambda state: int(state @ slopes + own[-1] > 0), task, seed)

    return lambda head, task, seed: play(gains(head, task), task, seed)


def untrained() -> caba.Head:
    return caba.Head(np.zeros((1, _TERMS * (1 + len(TASKS)))), [0.0])


def imitate(current: caba.Head, inputs: np.ndarray, actions: np.ndarray, settings: Settings) -> caba.Head:
    """Logistic regression on the expert's actions, with a ridge toward the current head."""
    start = current.weight[0]

    def loss(weight):
        logits = inputs @ weight + current.bias[0]
        fit = np.mean(np.logaddexp(0, logits) - actions * logits)
        slope = (expit(logits) - actions) @ inputs / len(inputs)
        return fit + settings.ridge / 2 * ((weight - start) ** 2).sum(), slope + settings.ridge * (
            weight - start
        )

    return caba.Head(minimize(loss, start, jac=True, method="L-BFGS-B").x[None], current.bias)
