"""What drift costs in training, for NumPy and torch alike.

The gate judges the worst position, so a position weighs more the nearer it is to the budget. The weight stops
growing at twice the budget: a few inputs that truly conflict with the task must not outweigh all the rest.
"""

import math

from caba._retention.divergence import Array

_EXTRA_WEIGHT_AT_BUDGET = 5


def penalty(kl: Array, budget: float) -> Array:
    """The cost of each position's KL."""
    capped = kl.clip(max=2 * budget)
    return kl + _EXTRA_WEIGHT_AT_BUDGET / budget * capped * (kl - capped / 2)


def hardness(worst_kl: float, budget: float) -> float:
    """In proportion to how often a rehearsal input is drawn, by its last drift. One not yet seen has 1."""
    return math.sqrt(0.01 + min(4, abs(worst_kl) / budget))


def penalty_slope(kl: Array, budget: float) -> Array:
    """The derivative of `penalty`."""
    return 1 + _EXTRA_WEIGHT_AT_BUDGET / budget * kl.clip(max=2 * budget)
