"""Low-rank corrections, and their optimiser."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from caba._models.language.low_rank import LowRank, blend, compact
from caba._repair.language.curvature import Geometry
from caba._repair.language.student import Hook

_POWER_ITERATIONS, _MOMENTUM = 2, 0.8
# The share of an adapter's rank that one repair takes, so that three fit without disturbing each other.
_RANK_SHARE = 1 / 3
# The size that `up` counts as having while it is still near zero.
_LEAST_UP = 0.001


class Correction:
    """One layer's correction, as two factors in whitened coordinates, each with a row for each rank.

    Where the current adapter leaves ranks unused, the correction takes some and leaves the rest for later
    updates. Otherwise it starts as the adapter's own factors, and takes their place.
    """

    def __init__(self, geometry: Geometry, rank: int, current: LowRank | None, rng: torch.Generator) -> None:
        self._geometry, self._rank = geometry, rank
        self._current = current and compact(current)
        self._replaced: LowRank | None = None
        if fresh := min(math.ceil(_RANK_SHARE * rank), rank - (self._current.rank if self._current else 0)):
            down = self._task_directions(fresh, rng)
            up = down.new_zeros(fresh, sum(map(len, geometry.outputs.parts)))
        else:
            assert self._current  # noqa: S101
            own = self._current
            self._replaced = LowRank(own.up if own.gain is None else own.up * own.gain[:, None], own.down)
            down = geometry.inputs.solve(own.down)
            lengths = down.norm(dim=1, keepdim=True)
            up, down = geometry.outputs.solve(self._replaced.up.T) * lengths, down / lengths
        self.state = {"up": up, "down": down, "up_speed": 0 * up, "down_speed": 0 * down}
        self.unwhiten()

    def unwhiten(self) -> None:
        """Make the factors that the layer applies from `state`."""
        self._up = self._geometry.outputs(self.state["up"]).requires_grad_()
        self._down = self._geometry.inputs(self.state["down"]).requires_grad_()

    @property
    def factors(self) -> list[Tensor]:
        return [self._up, self._down]

    def apply(self, scale: float, inputs: Tensor, outputs: Tensor) -> Tensor:
        """A layer's outputs with a share of the correction."""
        rows, corrected = inputs.flatten(end_dim=-2), outputs.flatten(end_dim=-2)
        corrected = torch.addmm(corrected, rows @ self._down.T, self._up, alpha=scale)
        if old := self._replaced:
            corrected = torch.addmm(corrected, rows @ old.down.T, old.up.T, alpha=-scale)
        return corrected.view(outputs.shape)

    def update(self, scale: float) -> LowRank:
        """The layer's whole update from its base, with a share of the correction."""
        own = LowRank(self._up.detach().T, self._down.detach())
        return blend([(1.0, self._current), (scale, own), (-scale, self._replaced)], self._rank)

    def gradients(self) -> list[Tensor]:
        """The factors' gradients, in whitened coordinates."""
        whiteners = self._geometry.outputs, self._geometry.inputs
        return [
            torch.zeros_like(factor) if factor.grad is None else whitener.transposed()(factor.grad)
            for factor, whitener in zip(self.factors, whiteners, strict=True)
        ]

    def step(self, gradients: list[Tensor], length: float) -> None:
        """A step with Nesterov's momentum that changes the whitened product by `length`."""
        state = self.state
        up, down = state["up"], state["down"]
        ahead = [
            gradient + _MOMENTUM * state[speed].mul_(_MOMENTUM).add_(gradient)
            for gradient, speed in zip(gradients, ("up_speed", "down_speed"), strict=True)
        ]
        # Each factor's step is divided by the other's size, so that it is the product that moves evenly.
        identity, ups, downs = torch.eye(len(up), device=up.device), up @ up.T, down @ down.T
        for_up = torch.linalg.solve(downs + 1e-3 * identity, ahead[0])
        for_down = torch.linalg.solve(ups + _LEAST_UP**2 * identity, ahead[1])
        size = ((for_up @ for_up.T * downs).sum() + (for_down @ for_down.T * ups).sum()).sqrt()
        if size > 0:
            up -= length / size * for_up
            down -= length / size * for_down
        self.unwhiten()

    def _task_directions(self, count: int, rng: torch.Generator) -> Tensor:
        """Directions in which the task's inputs are large beside the old ones."""
        inputs, task = self._geometry.inputs, self._geometry.task
        rows = torch.randn(count, sum(map(len, inputs.parts)), generator=rng).to(inputs.parts[0].device)
        for _ in range(_POWER_ITERATIONS):
            rows = torch.linalg.qr(inputs.transposed()(task(inputs(rows))).T).Q.T
        return rows.contiguous()


def hooks(corrections: Mapping[str, Correction], scale: float) -> dict[str, Hook]:
    """Hooks that apply a share of each correction."""
    return {name: partial(correction.apply, scale) for name, correction in corrections.items()}
