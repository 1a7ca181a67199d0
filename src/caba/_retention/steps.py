"""The steps that a path offers. A step is a number up to 1, and a larger one is preferred."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from caba._retention.grid import grid_steps

Fact: TypeAlias = bool | int | float | str

# A continuous step is a whole number of these parts.
CONTINUOUS_PARTS = 10**6


def _no_facts(_step: float) -> Mapping[str, Fact]:
    return {}


@dataclass(frozen=True)
class Steps:
    """What a path says about its steps. By default they are the user's grid, as shares of the update.

    Attributes:
        entries: The names in a finite list, most preferred first. Of n, the one at index k is step (n − k)/n.
        monotone: No position's divergence from the current model can fall as the step grows, before
            rounding. That is proved where logits are affine in the step.
        mixture: The steps mix two models' probabilities, which is monotone at temperature 1.
        phrase: Says what a step is, where it is not a share of the update.
        facts: What a receipt should record about a step, such as the threshold that it stands for.
        caveat: From the step kept and the budget, a sentence on what that accept does not show, or None.
        advice: After a rejection, what to do if that is not to train another candidate; or None.
    """

    entries: tuple[str, ...] = ()
    monotone: bool = False
    mixture: bool = False
    phrase: Callable[[float], str] | None = None
    facts: Callable[[float], Mapping[str, Fact]] = _no_facts
    caveat: Callable[[float, float], str | None] | None = None
    advice: Callable[[], str | None] = lambda: None

    def offered(self, *, grid: float, min_step: float = 0.0) -> list[float]:
        """The steps to try, largest first."""
        if not self.entries:
            return grid_steps(grid=grid, min_step=min_step)
        count = len(self.entries)
        return [k / count for k in range(count, 0, -1) if k / count >= min_step]

    def grows_at(self, temperature: float) -> bool:
        """Whether drift is proved to be monotone in the step."""
        return not self.entries and (self.monotone or (self.mixture and temperature == 1))

    def index(self, step: float) -> int:
        """Which entry of the list a step stands for."""
        return len(self.entries) - round(step * len(self.entries))

    def entry(self, step: float) -> str | None:
        """That entry's name, if the path is a list."""
        return self.entries[self.index(step)] if self.entries and step else None
