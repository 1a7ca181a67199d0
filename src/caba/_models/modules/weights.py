"""Copies of a module with other weights, and the line between two modules."""

import copy
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from caba._errors import InputError, some
from caba._models.blame import blaming

# Batch normalisation counts its batches, and only training reads the count.
_COUNTER = "num_batches_tracked"
_SETTINGS = (bool, int, float, str, types.BuiltinFunctionType, type(None))


def same_values(one: Tensor, other: Tensor) -> bool:
    """Equality whatever the types."""
    common = torch.promote_types(one.dtype, other.dtype)
    pairs = [(one[:1], other[:1])] if one.dim() > 1 and other.dim() > 1 else []
    # Tensors that differ mostly do so in their first row, which spares widening the rest.
    return all(torch.equal(a.to(common), b.to(a.device, common)) for a, b in [*pairs, (one, other)])


def require_finite(tensors: Mapping[str, Tensor], name: str) -> None:
    """Refuse NaN and infinity, even in weights that no anchor reaches.

    Raises:
        InputError: A tensor holds one.
    """
    floating = ((key, t.detach()) for key, t in tensors.items() if t.is_floating_point() and t.numel())
    if broken := [key for key, tensor in floating if not torch.stack(tensor.aminmax()).isfinite().all()]:
        raise InputError(f"{name}: NaN or infinity in {some(broken)}. Check whether training diverged.")


def state(module: nn.Module) -> dict[str, Tensor]:
    """The module's own tensors, by the names in its `state_dict`. Tied weights are one object.

    Raises:
        InputError: That holds anything else.
    """
    found = module.state_dict(keep_vars=True)
    if other := [key for key, value in found.items() if not isinstance(value, Tensor) or value.is_quantized]:
        raise InputError(
            f"The {type(module).__name__} keeps {some(other)} in a form other than plain tensors, as "
            "quantised layers do. Give the model before quantisation, with its state in buffers."
        )
    return found


def private_copy(module: nn.Module) -> nn.Module:
    """A copy in eval mode that shares nothing with the caller's, less any wrapper for speed.

    Raises:
        InputError: It cannot be copied whole.
    """
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        module, "_orig_mod"
    ):
        module = getattr(module, "_orig_mod", None) or module.module  # type: ignore[assignment]
    own = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    if bound := [name for name, value in _attributes(module) if own.intersection(map(id, _captured(value)))]:
        raise InputError(
            f"The {type(module).__name__}'s {some(bound)} is a function that refers to the module's own "
            "layers, so a copy with other weights would still run the old ones. Make it a method."
        )
    with blaming(f"The {type(module).__name__} cannot be copied", "It must work with copy.deepcopy."):
        values = {id(t): t.clone() for _, t in _attributes(module) if _is_computed(t)}
        twin: nn.Module = with_values(
            module, {key: value.detach() for key, value in values.items()}, share=False
        )
    twin.zero_grad()
    return twin.eval()


def with_values(module: nn.Module, values: Mapping[int, Any], *, share: bool = True) -> Any:
    """A copy in which the objects with these ids are replaced. Other weights are shared, unless told not."""
    memo = {id(t): t for t in (*module.parameters(), *module.buffers())} if share else {}
    return copy.deepcopy(module, memo | dict(values))


def like(slot: Tensor, value: Tensor) -> Tensor:
    """The value, as a parameter if it stands in for one."""
    return nn.Parameter(value, slot.requires_grad) if isinstance(slot, nn.Parameter) else value


def same_layers(current: nn.Module, candidate: nn.Module) -> bool:
    """Whether two modules have the same layers with the same settings, as far as serving goes."""
    return _layers(current) == _layers(candidate)


class WeightLine:
    """Weights and floating buffers between two modules, rounded to the candidate's types.

    Attributes:
        exists: Their tensors have the same names and shapes, and differ in no integer that serving reads.
    """

    def __init__(self, start: Mapping[str, Tensor], candidate: nn.Module) -> None:
        self._candidate, end = candidate, state(candidate)
        self.exists = {k: t.shape for k, t in start.items()} == {k: t.shape for k, t in end.items()}
        # Tied weights go by one of their names.
        self._ends = {
            id(slot): (start[name].detach(), slot)
            for name, slot in end.items()
            if self.exists and not name.endswith(_COUNTER) and not same_values(start[name], slot)
        }
        self.exists &= all(t.is_floating_point() or t.is_complex() for _, t in self._ends.values())

    def at(self, step: float) -> Any:
        """The module at a step. It shares the weights that did not change with the candidate."""
        values = {key: like(end, _between(start, end, step)) for key, (start, end) in self._ends.items()}
        return with_values(self._candidate, values)

    def moves(self, step: float) -> bool:
        """Whether any weight is still different from the current one after rounding."""
        return any(not same_values(start, _between(start, end, step)) for start, end in self._ends.values())


def _between(start: Tensor, end: Tensor, step: float) -> Tensor:
    wide = torch.promote_types(torch.promote_types(start.dtype, end.dtype), torch.float32)
    return torch.lerp(start.to(end.device, wide), end.detach().to(wide), step).to(end.dtype)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for layer in module.modules():
        for name, value in vars(layer).items():
            if isinstance(value, dict | list | tuple):
                yield from ((name, each) for each in (value.values() if isinstance(value, dict) else value))
            else:
                yield name, value


def _captured(value: Any) -> list[Any]:
    """What a function keeps hold of. Copying a module leaves its functions as they are."""
    if isinstance(value, functools.partial):
        return _captured(value.func)
    if not isinstance(value, types.FunctionType):
        return []
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    held = [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    return [getattr(each, "__self__", each) for each in held]


def _is_computed(value: Any) -> bool:
    """A tensor that is left over from a training pass, which `deepcopy` refuses."""
    return isinstance(value, Tensor) and not value.is_leaf


def _layers(module: nn.Module) -> list[Any]:
    def setting(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(setting, value))
        return value if isinstance(value, _SETTINGS) else getattr(value, "__name__", None)

    return [
        (name, type(layer).__name__, {k: setting(v) for k, v in vars(layer).items() if _serves(layer, k)})
        for name, layer in module.named_modules()
    ]


def _serves(layer: nn.Module, name: str) -> bool:
    trains = name in ("training", "momentum", "inplace") or "drop" in (name + type(layer).__name__).lower()
    return not trains and not name.startswith("_")
