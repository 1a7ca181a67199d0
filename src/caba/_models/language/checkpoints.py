"""The path between two full checkpoints: interpolate every weight, and round to the candidate's type."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from caba._errors import InputError, some
from caba._models.language.engine import Weights
from caba._models.language.loading import (
    config_differences,
    load_config,
    load_in_float32,
    load_model,
    require_finite,
    same_values,
    storage_type,
)
from caba._models.language.low_rank import LowRank
from caba._models.language.paired import engine_for
from caba._models.language.products import tune
from caba._models.language.sources import Source
from caba._models.modules.devices import Named

_CORRECTION_RANK = 32


class CheckpointPath:
    """Both checkpoints as a default load gives them, and one float32 network.

    Raises:
        InputError: They differ in architecture, settings or vocabulary size, or a weight is not finite.
    """

    kind: Final = "weights"
    base = max_rank = None

    def __init__(self, current: Source, candidate: Source, device: Named) -> None:
        _require_same_settings(current, candidate)
        self._source = candidate
        self._start, self._end = (
            load_model(source, "auto", whole=True).state_dict() for source in (current, candidate)
        )
        require_finite(self._start, current)
        require_finite(self._end, candidate)
        model = load_in_float32(current, device)
        self._untie(model)
        tune(model.modules())
        self.engine = engine_for(model)
        self._slots: dict[str, Tensor] = model.state_dict(keep_vars=True)
        # Tied weights go by the first of their names.
        first: dict[int, str] = {}
        self._alias = {name: first.setdefault(id(slot), name) for name, slot in self._slots.items()}
        self._changed = [
            name for name in first.values() if not same_values(self._start[name], self._end[name])
        ]
        if discrete := [name for name in self._changed if not self._end[name].is_floating_point()]:
            raise InputError(
                f"{candidate.name}: {some(discrete)} changed, and integers cannot be interpolated."
            )
        self._foreign: list[str] = []
        self.current: Weights = _Step(self, 0.0)
        self.candidate: Weights = _Step(self, 1.0)

    def at(self, step: float) -> Weights | None:
        """What would ship at a step, or None if rounding leaves every weight as it was."""
        moves = any(not same_values(self._start[name], self._value(name, step)) for name in self._changed)
        return _Step(self, step) if moves else None

    def sibling(self, source: Source) -> Weights | None:
        """Another model as weights for this network, if it is a checkpoint of the same architecture."""
        if source.is_adapter or config_differences(load_config(self._source), load_config(source)):
            return None
        values = load_model(source, "auto").state_dict()
        if not all(
            name == first or same_values(values[name], values[first]) for name, first in self._alias.items()
        ):
            return None
        return _Sibling(self, {name: values[name] for name in self._alias.values()})

    def room(self) -> dict[str, tuple[int, LowRank | None]]:
        """For each weight that the candidate changes, the rank of a correction to it."""
        return dict.fromkeys(self._changed, (_CORRECTION_RANK, None))

    def amended(self, updates: dict[str, LowRank]) -> Weights:
        """The current model with these updates merged in, rounded to the candidate's type."""
        return _Step(self, 0.0, updates)

    def wear(self, step: float, updates: dict[str, LowRank] | None) -> None:
        """Put a step's weights in the network."""
        while self._foreign:
            self._put(self._foreign[-1], self._start[self._foreign[-1]])
            self._foreign.pop()
        for name in self._changed:
            self._put(
                name, self._value(name, step) if updates is None else self._merged(name, updates.get(name))
            )

    def wear_foreign(self, values: dict[str, Tensor]) -> None:
        """Put in every weight of another checkpoint. The next step restores those that it does not move."""
        self._foreign = sorted(values.keys() - self._changed)
        for name, value in values.items():
            self._put(name, value)

    def save(self, folder: Path) -> None:
        """Write the network as it was measured, in the candidate's type and shard size."""
        firsts = set(self._alias.values())
        values = {name: self._slots[name].detach().to("cpu", self._end[name].dtype) for name in firsts}
        shards = [path.stat().st_size for path in self._source.folder.glob("model*.safetensors")]
        sharding = {"max_shard_size": max(shards)} if len(shards) > 1 else {}
        model = self.engine.model
        model.save_pretrained(
            folder, state_dict={name: values[first] for name, first in self._alias.items()}, **sharding
        )
        config = copy.deepcopy(model.config)
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = storage_type(self._source)
        config.save_pretrained(folder)

    def _put(self, name: str, value: Tensor) -> None:
        slot, head = self._slots[name], self.engine.model.get_output_embeddings()
        # Policies keep the head that they were read with.
        if head is not None and any(slot is own for own in head.parameters()):
            slot.data = value.to(slot.device, slot.dtype, copy=True)
        else:
            slot.data.copy_(value)

    def _merged(self, name: str, update: LowRank | None) -> Tensor:
        value: Tensor = self._start[name].to(self.engine.device, torch.float32)
        if update is not None:
            transposed = isinstance(self.engine.model.get_submodule(name.rpartition(".")[0]), Conv1D)
            value = update.applied_to(value.T).T if transposed else update.applied_to(value)
        return value.to(self._end[name].dtype)

    def _value(self, name: str, step: float) -> Tensor:
        start: Tensor = self._start[name]
        end: Tensor = self._end[name]
        if step == 0:
            return start
        if step == 1 or not end.is_floating_point():
            return end
        device = self.engine.device
        # Given half types, torch computes in float32 and rounds once, without the widened copies.
        dtype = end.dtype if start.dtype == end.dtype != torch.float64 else torch.float32
        return torch.lerp(start.to(device, dtype), end.to(device, dtype), step).to(end.dtype)

    def _untie(self, model: Any) -> None:
        """Give a weight its own storage if the candidate has moved it away from its twin."""
        first: dict[int, str] = {}
        for name, slot in model.state_dict(keep_vars=True).items():
            twin = first.setdefault(id(slot), name)
            if twin != name and not same_values(self._end[twin], self._end[name]):
                owner, _, attribute = name.rpartition(".")
                setattr(
                    model.get_submodule(owner),
                    attribute,
                    torch.nn.Parameter(slot.clone(), requires_grad=False),
                )
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


@dataclass(frozen=True, eq=False)
class _Step:
    path: CheckpointPath
    step: float
    updates: dict[str, LowRank] | None = None

    def wear(self) -> None:
        self.path.wear(self.step, self.updates)

    def save(self, folder: Path) -> None:
        self.path.engine.wear(self)
        self.path.save(folder)

    def load(self, folder: Path) -> Any:
        return load_in_float32(Source(str(folder), str(folder), folder))


@dataclass(frozen=True, eq=False)
class _Sibling:
    path: CheckpointPath
    values: dict[str, Tensor]

    def wear(self) -> None:
        self.path.wear_foreign(self.values)

    def save(self, folder: Path) -> None:  # noqa: ARG002
        raise RuntimeError("A reference is never shipped.")

    load = save


def _require_same_settings(current: Source, candidate: Source) -> None:
    if differences := config_differences(load_config(current), load_config(candidate)):
        differences.sort(key=lambda text: not text.startswith(("model_type", "vocab_size")))
        raise InputError(
            f"{candidate.name}: its config.json differs from that of {current.name} in {some(differences)}. "
            "Weights can be interpolated only within one architecture, vocabulary and set of settings."
        )
