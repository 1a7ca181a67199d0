"""Running a module as it serves: in eval mode, in float32 or better, on the chosen device."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from caba._errors import InputError, some
from caba._models.modules.arithmetic import choose_device, float32_arithmetic, tuned_product
from caba._models.modules.weights import like, with_values

# Values that go into one call. A token id grows into a whole vector.
_NUMBERS_IN_A_CALL, _TOKENS_IN_A_CALL, _FEWEST_ROWS, _MORE_ON_ACCELERATOR = 1 << 17, 1 << 12, 8, 16
# Below this many multiplications, finding oneDNN's code for a shape costs more than it saves.
_WORTH_TUNING = 1 << 24
_SQUASHING = ("softmax", "sigmoid")


class Runner:
    """Runs modules on one device, through a float32 twin where a module is stored otherwise."""

    def __init__(self, device: str | None) -> None:
        self.device = choose_device(device)
        self._twins: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def network(self, module: nn.Module) -> Any:
        """The module's values, held where and how they are computed."""
        if module not in self._twins:
            moved = {
                id(t): like(t, t.detach().to(self.device, _computed_as(t.dtype)))
                for t in (*module.parameters(), *module.buffers())
                if t.device != self.device or t.dtype != _computed_as(t.dtype)
            }
            self._twins[module] = with_values(module, moved) if moved else None
        twin = self._twins[module]
        return module if twin is None else twin

    @contextmanager
    def arithmetic(self) -> Iterator["Watcher"]:
        """The context in which networks run."""
        with float32_arithmetic(self.device, tuned=True), Watcher() as watcher:
            yield watcher

    def slices(self, count: int, size: int, *, tokens: bool = False) -> list[slice]:
        """Cut inputs of `size` values each into calls."""
        most = _TOKENS_IN_A_CALL if tokens else _NUMBERS_IN_A_CALL
        rows = max(_FEWEST_ROWS, most // max(size, 1))
        rows *= 1 if self.device.type == "cpu" else _MORE_ON_ACCELERATOR
        return [slice(start, start + rows) for start in range(0, count, rows)]

    def outputs(self, module: nn.Module, inputs: Any) -> Iterator[Any]:
        """For each bounded part of the inputs, a tensor of logits or actions, or a torch distribution.

        Raises:
            InputError: The inputs are not numbers, or the module returns neither.
        """
        network = self.network(module)
        tokens = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in network.modules())
        columns, call = _arranged(network, inputs)
        precision = next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.float32)
        tensors = {name: _tensor(values, name, precision, tokens=tokens) for name, values in columns.items()}
        count, size = len(next(iter(tensors.values()))), sum(t[0].numel() for t in tensors.values())
        for rows in self.slices(count, size, tokens=tokens):
            with self.arithmetic() as watcher:
                found = call({name: t[rows].to(self.device, copy=True) for name, t in tensors.items()})
            yield watcher.traced(_first(found))


class Traced:
    """A module's output that a softmax, a sigmoid or a linear layer made, so that its logits are known."""

    def __init__(self, function: str, logits: Tensor, values: Tensor) -> None:
        self.function, self.logits, self.values = function, logits, values
        # In inference mode, torch does not count the changes made in place.
        self._version = None if values.is_inference() else values._version

    def is_all_of(self, output: Tensor) -> bool:
        """Whether the output is these values untouched and, after a softmax, one distribution a row."""
        return (
            self._version is not None
            and (output.data_ptr(), output.numel()) == (self.values.data_ptr(), self.values.numel())
            and output._version == self._version
            and output.is_contiguous()
            and self.values.is_contiguous()
            and not (self.function == "softmax" and ((output.sum(dim=-1) - 1).abs() > 1e-3).any())
        )


class Watcher(TorchFunctionMode):
    """Tunes large linear layers. Remembers the last one, and the last softmax or sigmoid."""

    _linear: Traced | None = None
    _squashing: Traced | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        linear = func is nn.functional.linear
        if linear and len(args) == 3 and _is_large(*args[:2]):
            func = tuned_product(args[0]) or func
        result = func(*args, **kwargs or {})
        if linear:
            self._linear = Traced("linear", result, result)
        elif args and (name := getattr(func, "__name__", "")) in _SQUASHING:
            self._squashing = Traced(name, args[0], result)
        return result

    def traced(self, output: Any) -> Any:
        """The output or, if it is one of those results untouched, what made it."""
        for last in (self._squashing, self._linear):
            if last is not None and isinstance(output, Tensor) and last.is_all_of(output):
                return Traced(last.function, last.logits.reshape(output.shape), output)
        return output


def _is_large(inputs: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.dim() == 2 and inputs.layout == torch.strided
    return plain and not inputs.is_nested and inputs.numel() * len(weight) >= _WORTH_TUNING


def _computed_as(stored: torch.dtype) -> torch.dtype:
    return torch.float32 if stored.is_floating_point and stored.itemsize < 4 else stored


def _arranged(network: Any, inputs: Any) -> tuple[Mapping[str, Any], Callable[[dict[str, Tensor]], Any]]:
    """Columns go by keyword if `forward` names them all, or else as one matrix, or else as one dict."""
    if not isinstance(inputs, Mapping):
        return {"": inputs}, lambda tensors: network(tensors[""])
    scripted = isinstance(network, torch.jit.ScriptModule)
    if not scripted and inputs.keys() <= inspect.signature(network.forward).parameters.keys():
        return inputs, lambda tensors: network(**tensors)
    if all(np.ndim(values) == 1 for values in inputs.values()):
        if texts := [name for name, values in inputs.items() if np.asarray(values).dtype.kind not in "fiub"]:
            raise InputError(
                f"The columns {some(texts)} are not numbers, and a torch module takes nothing else. Mend "
                "them, or leave them out."
            )
        return _arranged(network, np.column_stack(list(inputs.values())))
    if len(inputs) == 1:
        return _arranged(network, *inputs.values())
    return inputs, network


def _tensor(values: Any, name: str, precision: torch.dtype, *, tokens: bool) -> Tensor:
    if not isinstance(values, Tensor):
        values = np.asarray(values)
        if values.dtype.kind not in "fiub":
            raise InputError(
                f"{f'The column {name!r} is' if name else 'The inputs are'} not numbers of one shape, and a "
                "torch module takes nothing else. Give arrays, as they go into the module."
            )
    tensor = torch.as_tensor(values)
    # A table's whole numbers are features, unless the module looks them up. Bytes are pixels, or a mask.
    whole = tensor.dtype in (torch.uint8, torch.bool) or (tokens and not tensor.is_floating_point())
    return tensor if whole else tensor.to(precision)


def _first(output: Any) -> Any:
    """What a module predicts, where it returns a value or a hidden state beside it."""
    if isinstance(output, Tensor | torch.distributions.Distribution):
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if logits is not None:
        return logits
    if isinstance(output, tuple | list) and output:
        laws = [part for part in output if isinstance(part, torch.distributions.Distribution)]
        tensors = [part for part in output if isinstance(part, Tensor) and part.dim()]
        wide = [part for part in tensors if part.shape[:1] != tensors[0].shape[:1] or part[:1].numel() > 1]
        # Two wide tensors could be a mean and a spread, or two heads: one alone would hide drift.
        if len(laws or wide) == 1 and (laws or wide[0] is output[0]):
            return (laws or wide)[0]
    raise InputError(
        f"The module returns a {type(output).__name__} in which caba cannot tell what it predicts. Have it "
        "return logits, a dict with 'logits', or a torch.distributions object."
    )
