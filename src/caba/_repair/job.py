"""What a repair is asked for, and what each kind's repair returns."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from caba._errors import InputError
from caba._models.update import Identity
from caba._repair.trial import Figures, Skill
from caba._retention.scores import Indices

FEWEST_INPUTS = 5
_HELD_OUT_SHARE = 0.2

Ending = Literal["fits", "time", "rounds"]


@dataclass(frozen=True)
class Job:
    """A repair's aim and means.

    Attributes:
        time_limit: In seconds.
        resume: A file in which long training keeps its progress.
        admit: Called with both models' identities before long training, so that it can refuse them.

    Raises:
        InputError: A value is out of range.
    """

    budget: float
    seed: int
    time_limit: float | None
    resume: Path | None = None
    admit: Callable[[Identity, Identity], None] = lambda *_: None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        require_budget(self.budget)
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 1 << 32):
            raise InputError(f"The seed is {self.seed}; give a whole number from 0 to {(1 << 32) - 1:,}.")
        if self.time_limit is not None and not self.time_limit > 0:
            raise InputError(f"The time limit is {self.time_limit}; give a number of seconds above 0.")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def out_of_time(self) -> bool:
        return self.time_limit is not None and self.seconds >= self.time_limit

    def split(self, contents: Sequence[str], *, most_held_out: int) -> tuple[Indices, Indices]:
        """The rows to train on and those to hold out, both shuffled. Equal rows count once."""
        distinct = np.random.default_rng(self.seed).permutation(np.unique(contents, return_index=True)[1])
        held_out = min(most_held_out, math.ceil(_HELD_OUT_SHARE * len(distinct)))
        return distinct[held_out:], distinct[:held_out]


@dataclass(frozen=True)
class Repaired:
    """A repaired model, and how it did on the inputs that were held out.

    Attributes:
        untouched: The current model's skill.
        before: The candidate's figures.
        after: The repaired model's.
        fitting: Its skill at the step at which its held-out drift would just fit the budget.
        weight: Of the penalty on drift.
        rounds: How many weights were tried.
        held_out: The numbers of task and rehearsal inputs.
        written: How many more rehearsal inputs the current model wrote.
    """

    save: Callable[[Path], object]
    model: Callable[[], Any]
    current: Identity
    candidate: Identity
    untouched: Skill
    before: Figures
    after: Figures
    fitting: Skill
    weight: float
    rounds: int
    ending: Ending
    held_out: tuple[int, int]
    written: int = 0


def require_budget(budget: float) -> None:
    """Refuse a budget that training cannot aim at.

    Raises:
        InputError: It is not a positive number.
    """
    if not (isinstance(budget, Real) and 0 < budget < math.inf):
        raise InputError(f"The budget is {budget}; give a finite number above 0, such as 0.05.")


def fitting_step(worst_kl: float, budget: float) -> float:
    """About the largest step that fits: a small KL grows with the square of the step."""
    return 1.0 if worst_kl <= budget else math.sqrt(budget / worst_kl) if worst_kl < math.inf else 0.0
