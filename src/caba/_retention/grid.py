"""The steps that a gate tries."""

from fractions import Fraction
from math import ceil

from caba._errors import InputError

FINEST_GRID = 0.0001


def grid_steps(*, grid: float, min_step: float = 0.0) -> list[float]:
    """1, then every positive multiple of `grid` below it and down to `min_step`, largest first.

    Steps are ratios of integers, so a grid of 0.05 gives 0.15 and never 0.15000000000000002.

    Raises:
        InputError: A setting is out of range.
    """
    if not FINEST_GRID <= grid <= 1:
        raise InputError(f"The grid is {grid}; give a spacing from {FINEST_GRID} to 1, such as 0.05.")
    if not 0 <= min_step <= 1:
        raise InputError(f"The smallest step is {min_step}; give a share of the update from 0 to 1.")
    spacing = Fraction(grid).limit_denominator(10**6)
    above, below = spacing.as_integer_ratio()
    multiples = (k * above / below for k in range(ceil(1 / spacing) - 1, 0, -1))
    return [1.0, *(step for step in multiples if step >= min_step)]
