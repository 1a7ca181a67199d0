"""How much a change to each layer moves the current model on old inputs.

For a change Δ to one layer, mean KL is about ½·tr(G·Δ·C·Δᵀ): C is the second moment of the layer's inputs,
and G that of the gradients at its outputs for tokens drawn from the model (K-FAC). Training takes its steps
where both are the identity, so it finds first the changes that old inputs hardly feel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from caba._models.modules.arithmetic import tuned_product
from caba._progress import Progress
from caba._repair.language.student import Exercise, Student
from caba._retention.scores import Indices

# Wider layers keep only blocks on the diagonal, so that memory grows with the width and not its square.
_WIDEST_BLOCK = 2048
_SAMPLED_PER_ROW = 128
_TASK_MOMENT = 0.1


class Moment:
    """The mean of x·xᵀ over some rows x."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self.count = 0.0

    def add(self, rows: Tensor, count: float | None = None) -> None:
        rows = rows.detach().flatten(end_dim=-2)
        product = tuned_product(rows) or torch.nn.functional.linear
        parts = [part.T.contiguous() for part in rows.tensor_split(-(-rows.shape[1] // _WIDEST_BLOCK), 1)]
        sums = [product(part, part, None) for part in parts]
        self._sums = (
            [old.add_(new) for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums
        )
        self.count += len(rows) if count is None else count

    @property
    def blocks(self) -> list[Tensor]:
        return [block / self.count for block in self._sums]


@dataclass(frozen=True)
class Blocks:
    """A block-diagonal matrix."""

    parts: list[Tensor]

    def __call__(self, rows: Tensor) -> Tensor:
        """The rows times the matrix."""
        pieces = torch.split(rows, [len(part) for part in self.parts], -1)
        return torch.cat([piece @ part for piece, part in zip(pieces, self.parts, strict=True)], -1)

    def transposed(self) -> "Blocks":
        return Blocks([part.T for part in self.parts])

    def solve(self, rows: Tensor) -> Tensor:
        """The rows that a lower-triangular matrix takes to these."""
        pieces = torch.split(rows, [len(part) for part in self.parts], -1)
        solve = partial(torch.linalg.solve_triangular, upper=False, left=False)
        return torch.cat([solve(part, piece) for piece, part in zip(pieces, self.parts, strict=True)], -1)


@dataclass(frozen=True)
class Geometry:
    """One layer's coordinates.

    Attributes:
        inputs: Takes whitened rows to rows of the factor `down`.
        outputs: Likewise, to columns of `up`.
        task: The second moment of its inputs on the task.
    """

    inputs: Blocks
    outputs: Blocks
    task: Blocks


class Survey:
    """Second moments at every target layer, and at the head.

    Attributes:
        head: For a change δ in what the head gets, KL is about ½·δᵀ·head·δ at an average position.
    """

    def __init__(
        self,
        student: Student,
        old: Sequence[Exercise],
        new: Sequence[Exercise],
        seed: int,
        progress: Progress,
    ) -> None:
        self._student, self._rng = student, torch.Generator(student.engine.device).manual_seed(seed)
        self._old, self._new, self._gradients = ({n: Moment() for n in student.targets} for _ in range(3))
        # Layers with one input, such as those for queries and keys, go by the first of them.
        self._first: dict[str, str] = {}
        self._head = Moment()
        self._read(old, self._old, progress, "Surveying old inputs")
        self._read(new, self._new, progress, "Surveying the task")
        self.head = Blocks(self._head.blocks)

    def geometries(self) -> dict[str, Geometry]:
        """The coordinates of each layer that both sorts of input reach."""
        inputs: dict[str, tuple[Blocks, Blocks]] = {}
        found = {}
        for name, first in self._first.items():
            old, new, gradients = self._old[first], self._new[first], self._gradients[name]
            if old.count and new.count and gradients.count and all(g.any() for g in gradients.blocks):
                if first not in inputs:
                    mixed = [a + _TASK_MOMENT * b for a, b in zip(old.blocks, new.blocks, strict=True)]
                    inputs[first] = _whitener(mixed, _input_ridge), Blocks(new.blocks)
                outputs = _whitener(gradients.blocks, _output_ridge)
                found[name] = Geometry(inputs[first][0], outputs, inputs[first][1])
        return found

    def _read(
        self, exercises: Sequence[Exercise], moments: dict[str, Moment], progress: Progress, stage: str
    ) -> None:
        seen: dict[str, tuple[Tensor, Tensor]] = {}

        def watch(name: str, inputs: Tensor, outputs: Tensor) -> Tensor:
            outputs = outputs if outputs.requires_grad else outputs.detach().requires_grad_()
            seen[name] = inputs, outputs
            return outputs.clone()  # The model may change it in place.

        done = 0
        for reading in self._student.read(exercises, {name: partial(watch, name) for name in moments}):
            progress(stage, done, len(exercises))
            done += len(reading.members)
            with self._student.engine.arithmetic():
                owners: dict[int, str] = {}
                for name, (inputs, _) in seen.items():
                    if self._first.setdefault(name, owners.setdefault(id(inputs), name)) == name:
                        moments[name].add(inputs)
                if moments is self._old:
                    self._add_gradients(reading.outputs, np.concatenate(reading.scored), seen)
            seen.clear()

    def _add_gradients(
        self, outputs: Tensor, scored: Indices, seen: dict[str, tuple[Tensor, Tensor]]
    ) -> None:
        device = outputs.device
        order = torch.randperm(len(scored), generator=self._rng, device=device)[:_SAMPLED_PER_ROW]
        with torch.enable_grad():
            features = outputs[torch.as_tensor(scored, device=device)[order]]
            logits = self._student.engine.readout(gradients=True)(features)
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=self._rng)[:, 0]
            loss = torch.nn.functional.cross_entropy(logits, drawn, reduction="sum")
        at_head, *rest = torch.autograd.grad(
            loss, [features, *(output for _, output in seen.values())], allow_unused=True
        )
        self._head.add(at_head)
        for name, gradient in zip(seen, rest, strict=True):
            if gradient is not None:
                self._gradients[name].add(gradient, len(order))


def _input_ridge(diagonal: Tensor) -> Tensor:
    # A neuron that was silent in the survey may fire on a rare word, so none counts as quieter than is usual.
    return 0.003 * diagonal + diagonal.median() + 1e-6 * diagonal.mean()


def _output_ridge(diagonal: Tensor) -> Tensor:
    return 0.1 * diagonal.mean().expand_as(diagonal)


def _whitener(blocks: list[Tensor], ridge: Callable[[Tensor], Tensor]) -> Blocks:
    """The inverse of the Cholesky factor, with a ridge that is made from the diagonal."""
    inverses = []
    for block in blocks:
        root = torch.linalg.cholesky(block + ridge(block.diagonal()).diag())
        identity = torch.eye(len(block), device=block.device)
        inverses.append(torch.linalg.solve_triangular(root, identity, upper=False))
    return Blocks(inverses)
