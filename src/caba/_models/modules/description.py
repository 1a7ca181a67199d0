"""A module's layers and settings as JSON, from which it is rebuilt without a pickle.

Reading one imports nothing and calls no constructor. It can name only subclasses of `torch.nn.Module` that
are already imported, and torch's own activation functions. Tensors in the `state_dict` go by their names.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caba._errors import InputError
from caba._models.modules.weights import state

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict}
_CONTAINERS: dict[type, str] = {sort: name for name, sort in (_SEQUENCES | _MAPPINGS).items()}
_MOST_LOOSE_VALUES = 1 << 20


class IndescribableError(Exception):
    """The module holds something that only code could make again, such as a lambda or a hook."""


class MissingCodeError(InputError):
    """A file cannot be made a module without code that is not loaded."""


def describe(module: nn.Module) -> Any:
    """The module as JSON data.

    Raises:
        IndescribableError: It holds more than modules, tensors, plain values and torch's activations.
    """
    return _Writer(module).value(module)


def rebuild(description: Any, tensors: Mapping[str, Tensor], namespace: Any) -> nn.Module:
    """The module again. `namespace` is the Python module that the user named for its classes, if any.

    Raises:
        MissingCodeError: A class is not imported.
    """
    module: nn.Module = _Reader(tensors, namespace).value(description)
    return module


@cache
def _functions() -> dict[str, Any]:
    names = (
        "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid mish relu relu6 selu "
        "sigmoid silu softmax softplus softsign tanh"
    )
    homes = {"torch.nn.functional": nn.functional, "torch": torch}
    return {
        f"{h}.{n}": getattr(home, n) for h, home in homes.items() for n in names.split() if n in vars(home)
    }


class _Writer:
    def __init__(self, module: nn.Module) -> None:
        self._names = {id(tensor): name for name, tensor in reversed(state(module).items())}
        self._numbers: dict[int, int] = {}
        self._blank = vars(nn.Module())

    def value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return {"float": repr(float(value))}
        if isinstance(value, nn.Module):
            return self._module(value)
        if sort := _CONTAINERS.get(type(value)):
            items = sorted(value, key=repr) if sort == "set" else value
            return {sort: list(map(self.value, map(list, value.items()) if sort in _MAPPINGS else items))}
        return self._leaf(value)

    def _leaf(self, value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter) and id(value) in self._names:
            return {"state": [self._names[id(value)], isinstance(value, nn.Parameter)]}
        if type(value) is Tensor and not value.is_complex() and value.numel() <= _MOST_LOOSE_VALUES:
            return {"tensor": [value.flatten().tolist(), str(value.dtype)[6:], list(value.shape)]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubU":
            return {"array": [value.tolist(), value.dtype.str]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)[6:]}
        if isinstance(value, torch.device):
            return {"device": None}
        if name := next((name for name, function in _functions().items() if function is value), None):
            return {"function": name}
        raise IndescribableError(type(value).__name__)

    def _module(self, module: nn.Module) -> Any:
        if id(module) in self._numbers:
            return {"same": self._numbers[id(module)]}
        self._numbers[id(module)] = len(self._numbers)
        sort = type(module)
        if _find(sort.__module__, sort.__qualname__, None) is not sort or hasattr(module, "_c"):
            raise IndescribableError(sort.__qualname__)
        fields = {
            name: self.value(value)
            for name, value in module.__getstate__().items()  # type: ignore[no-untyped-call]
            if name != "training" and not (name in self._blank and not value)
        }
        return {"module": [sort.__module__, sort.__qualname__, fields]}


class _Reader:
    def __init__(self, tensors: Mapping[str, Tensor], namespace: Any) -> None:
        self._tensors, self._namespace = tensors, namespace
        self._modules: list[nn.Module] = []
        self._parameters: dict[str, Tensor] = {}

    def value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        ((sort, content),) = data.items()
        if container := (_SEQUENCES | _MAPPINGS).get(sort):
            return container(list(map(self.value, content)))
        readers: dict[str, Any] = {
            "float": float,
            "module": lambda parts: self._module(*parts),
            "same": self._modules.__getitem__,
            "state": lambda parts: self._state(*parts),
            "tensor": lambda parts: torch.tensor(parts[0], dtype=_dtype(parts[1])).reshape(parts[2]),
            "array": lambda parts: np.array(*parts)[()],
            "dtype": _dtype,
            "device": lambda _: torch.device("cpu"),
            "function": _functions().__getitem__,
        }
        return readers[sort](content)

    def _state(self, name: str, trained: bool) -> Tensor:
        tensor = self._tensors[name]
        if not trained:
            return tensor
        return self._parameters.setdefault(name, nn.Parameter(tensor, tensor.is_floating_point()))

    def _module(self, home: str, name: str, fields: dict[str, Any]) -> nn.Module:
        sort = _find(home, name, self._namespace)
        if sort is None:
            raise MissingCodeError(
                f"The model is made of {home}.{name}, whose code is not loaded. Import it first, or name the "
                "file that defines it: --architecture FILE.py, or architecture in a store's caba.toml."
            )
        module: nn.Module = object.__new__(sort)
        self._modules.append(module)
        values = {key: self.value(value) for key, value in fields.items()}
        module.__setstate__(vars(nn.Module()) | values)  # type: ignore[no-untyped-call]
        return module


def _find(home: str, name: str, namespace: Any) -> type[nn.Module] | None:
    # A class of the same name from elsewhere may compute something else.
    is_home = home == "__main__" or Path(getattr(namespace, "__file__", "")).stem == home.rpartition(".")[2]
    for place in (namespace if is_home else None, sys.modules.get(home)):
        # Not getattr, with which a lazy module would import more.
        found = reduce(lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), place)
        if isinstance(found, type) and issubclass(found, nn.Module):
            return found
    return None


def _dtype(name: str) -> torch.dtype:
    if not isinstance(found := vars(torch).get(name), torch.dtype):
        raise TypeError(f"{name} is not a type of tensor")
    return found
