"""What the user declares about the inputs. caba takes it on trust, and repeats it beside each bound."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from caba._errors import InputError
from caba._retention.domain import Domain


@dataclass(frozen=True, kw_only=True)
class Premises:
    """See `caba.bounds`.

    Raises:
        InputError: A value is out of range.
    """

    box: tuple[Any, Any] | None = None
    radius: float | None = None
    coverage: float | None = None
    density: float = 1.0
    horizon: int = 1
    delta: float = 0.05

    def __post_init__(self) -> None:
        for name, value in (("radius", self.radius), ("coverage", self.coverage)):
            if value is not None and not 0 < value < 1e100:
                raise InputError(f"The {name} is {value}; give a positive distance, in the features' units.")
        if self.box is not None and self.radius is not None:
            raise InputError("Give a box or a radius, not both.")
        if self.coverage and not self.declared:
            raise InputError("Coverage needs the inputs' domain: give --box or --radius too.")
        if not 0 < self.density <= 1:
            raise InputError(f"The density is {self.density}; give a share of the uniform one, up to 1.")
        if not 0 < self.delta <= 0.5:
            raise InputError(f"delta is {self.delta}; give a chance of error up to 0.5, such as 0.05.")
        if not (isinstance(self.horizon, Integral) and 1 <= self.horizon < 1e15):
            raise InputError(f"The horizon is {self.horizon}; give a whole number of steps from 1.")

    @property
    def declared(self) -> bool:
        return self.box is not None or self.radius is not None

    @property
    def where(self) -> str:
        """The domain, as an assumption."""
        place = "in the declared box" if self.radius is None else f"within {self.radius:g} of the origin"
        return f"Every input lies {place}."

    def domain(self, width: int) -> Domain | None:
        """The declared domain, for inputs of this many features."""
        if self.box is None:
            return None if self.radius is None else Domain(np.zeros(width), float(self.radius))
        try:
            low, high = (np.broadcast_to(np.asarray(end, np.float64), width) for end in self.box)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The box is a low and a high end: each a number, or one for each of {width:,} features."
            ) from error
        if not ((low > -1e100) & (low <= high) & (high < 1e100)).all() or (low == high).all():
            raise InputError("The box's ends must be finite, and its low end below its high one.")
        return Domain.box(low, high)
