"""What drift costs in training, for NumPy and torch alike.

The gate judges the worst position, so a position weighs more the nearer it is to the budget. The weight stops
growing at twice the budget: a few inputs that truly conflict with the task must not outweigh all the rest.
"""

from caba._retention.divergence import Array

_EXTRA_WEIGHT_AT_BUDGET = 5


def penalty(kl: Array, budget: float) -> Array:
    """The cost of each position's KL."""
    capped = kl.clip(max=2 * budget)
    return kl + _EXTRA_WEIGHT_AT_BUDGET / budget * capped * (kl - capped / 2)


def penalty_slope(kl: Array, budget: float) -> Array:
    """The derivative of `penalty`."""
    return 1 + _EXTRA_WEIGHT_AT_BUDGET / budget * kl.clip(max=2 * budget)
