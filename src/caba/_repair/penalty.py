"""What a language model's drift costs in training, and which inputs it should rehearse."""

import math

from torch import Tensor


def penalty(kl: Tensor, budget: float) -> Tensor:
    """The cost of each position: its KL up to the budget, and past that its square root, joined smoothly.

    KL is a square, so past the budget every position pulls equally hard. Otherwise one rare token would take
    a whole step for itself, and be thrown further the other way.
    """
    return kl.clamp(max=budget) + 2 * ((budget * kl.clamp(min=budget)).sqrt() - budget)


def hardness(worst_kl: float, budget: float) -> float:
    """In proportion to how often a rehearsal input is drawn, by its last drift. One not yet seen has 1."""
    return math.sqrt(0.01 + min(4, abs(worst_kl) / budget))
