"""The current model with a trainable correction on its upper layers.

The lower half of the layers never changes, so each token's state there is computed once and kept. That halves
the cost of a training step, and upper layers can tell a task from old inputs better than lower ones can.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caba._errors import InputError
from caba._models.language.engine import Engine, Weights
from caba._models.language.packing import Row
from caba._models.language.readout import answering, head_inputs
from caba._models.language.tokens import Passage
from caba._progress import Progress
from caba._retention.scores import Indices

Hook = Callable[[Tensor, Tensor], Tensor | None]
"""From a layer's input and output to its new output, if any."""


@dataclass(frozen=True)
class Exercise:
    """A passage, and the number under which each of its tokens' states is kept."""

    passage: Passage
    slots: Indices

    def first(self, positions: int) -> "Exercise":
        """The exercise up to this many scored positions."""
        scored = self.passage.scored[:positions]
        end = scored[-1] + 1
        return Exercise(Passage(self.passage.tokens[:end], scored), self.slots[:end])


@dataclass(frozen=True)
class Reading:
    """One row, read.

    Attributes:
        outputs: What the head gets, at every token.
        before: The same from the current model.
        members: The numbers of the exercises in the row.
        scored: For each of them, its scored places in the row.
    """

    outputs: Tensor
    before: Tensor
    members: list[int]
    scored: list[Indices]


class Student:
    """Reads exercises with hooks on the layers that may change.

    Attributes:
        targets: The names of those layers' weights.

    Raises:
        InputError: The update has no layer that a low-rank correction fits.
    """

    def __init__(self, engine: Engine, current: Weights, changed: Collection[str]) -> None:
        self.engine, self._current = engine, current
        engine.wear(current)
        linear = [name for name in changed if _is_linear(engine.model, name)]
        self._stack, depth = _blocks(engine.model, linear)
        if not depth:
            raise InputError(
                "The candidate changes no linear layer in the blocks, and a repair trains only those. "
                "Gate it as it is, or train a LoRA on its attention or MLP layers."
            )
        self._first = min(len(engine.model.get_submodule(self._stack)) // 2, max(depth.values()))
        self.targets = [name for name, block in depth.items() if block >= self._first]
        self._lower: Tensor | None = None

    def study(self, passages: Sequence[Passage], progress: Progress) -> list[Exercise]:
        """Read the passages with the current model, and keep its states. A shared opening is kept once."""
        known: dict[tuple[int, int], int] = {}
        exercises = []
        for passage in passages:
            slots = [-1]
            for token in passage.tokens.tolist():
                slots.append(known.setdefault((slots[-1], token), len(known)))
            exercises.append(Exercise(passage, np.array(slots[1:])))
        self.engine.wear(self._current)
        tables, done = dict[str, Tensor](), 0
        for members, row in self.engine.rows(passages):
            progress("Reading the data", done, len(passages))
            done += len(members)
            slots_here = _slots(row, [exercises[n] for n in members])
            for name, states in self._states(row).items():
                if name not in tables:
                    tables[name] = torch.empty(len(known), states.shape[-1])
                tables[name][slots_here] = states.cpu()
        self._before, self._lower = tables["outputs"], tables.get("lower")
        if not self._skips_soundly(exercises[:4]):
            self._lower = None
        return exercises

    def read(
        self, exercises: Sequence[Exercise], hooks: Mapping[str, Hook], *, rough: bool = True
    ) -> Iterator[Reading]:
        """Read with gradients. Use each reading before asking for the next."""
        engine = self.engine
        engine.wear(self._current)
        for members, row in engine.rows([exercise.passage for exercise in exercises]):
            slots = _slots(row, [exercises[n] for n in members])
            with engine.arithmetic(rough=rough), torch.enable_grad():
                with self._skipping(slots), _hooked(engine.model, hooks):
                    outputs = self._outputs(row)
                scored = [p[exercises[n].passage.scored] for n, p in zip(members, row.places, strict=True)]
            yield Reading(outputs, self._before[slots].to(engine.device), members, scored)

    def _outputs(self, row: Row) -> Tensor:
        return head_inputs(self.engine.model, lambda: row.run(self.engine.model))

    def _lower_blocks(self) -> list[nn.Module]:
        return list(self.engine.model.get_submodule(self._stack))[: self._first]

    def _states(self, row: Row) -> dict[str, Tensor]:
        seen: list[Any] = []
        with ExitStack() as stack, self.engine.arithmetic():
            for block in self._lower_blocks()[-1:]:
                stack.enter_context(block.register_forward_hook(lambda *call: seen.append(_copied(call[2]))))
            outputs = self._outputs(row)
        plain = len(seen) == 1 and seen[0] is not None and seen[0].shape[:-1] == (1, len(outputs))
        return {"outputs": outputs} | ({"lower": seen[0][0]} if plain else {})

    @contextmanager
    def _skipping(self, slots: Tensor) -> Iterator[None]:
        with ExitStack() as stack:
            if self._lower is not None:
                states = self._lower[slots][None].to(self.engine.device)
                for block in self._lower_blocks():
                    stack.enter_context(answering(block, states))
            yield

    def _skips_soundly(self, exercises: Sequence[Exercise]) -> bool:
        """Some models pass more than a hidden state from one block to the next."""
        with suppress(Exception):
            return all(
                torch.dist(reading.outputs, reading.before) <= 1e-3 * reading.before.norm()
                for reading in self.read(exercises, {}, rough=False)
            )
        return False


def _copied(output: object) -> Tensor | None:
    return output.clone() if isinstance(output, Tensor) else None


def _slots(row: Row, exercises: Sequence[Exercise]) -> Tensor:
    slots = np.empty(1 + max(places.max() for places in row.places), np.intp)
    for places, exercise in zip(row.places, exercises, strict=True):
        slots[places] = exercise.slots
    return torch.from_numpy(slots)


def _is_linear(model: Any, name: str) -> bool:
    module, _, tensor = name.rpartition(".")
    with suppress(AttributeError):
        return tensor == "weight" and isinstance(
            model.get_submodule(module), nn.Linear | Conv1D | lora.Linear
        )
    return False


def _blocks(model: Any, weights: Sequence[str]) -> tuple[str, dict[str, int]]:
    """The list of blocks that holds most of these weights, and the block of each one in it."""
    stacks = {
        stack: {w: int(w[len(stack) + 1 :].partition(".")[0]) for w in weights if w.startswith(f"{stack}.")}
        for stack, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
    }
    return max(stacks.items(), key=lambda pair: len(pair[1]), default=("", {}))


@contextmanager
def _hooked(model: Any, hooks: Mapping[str, Hook]) -> Iterator[None]:
    def calling(hook: Hook) -> Callable[..., Tensor | None]:
        return lambda _, inputs, output: hook(inputs[0], output)

    with ExitStack() as stack:
        for name, hook in hooks.items():
            layer = model.get_submodule(name.rpartition(".")[0])
            stack.enter_context(layer.register_forward_hook(calling(hook)))
        yield
