"""Where a network's float32 weights lie, when that is not simply the host's memory.

Its blocks fill the devices in turn, and all else stays on the first. A block in the host's memory or on disk
is copied to the first device for each call. Unlike accelerate's offloading, this leaves every weight an
ordinary tensor between calls, which adapters and interpolation can read and write.
"""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from torch import Tensor, nn

from caba._errors import InputError
from caba._models.modules.devices import free_bytes

_DEVICE = "caba_device"
# A share of the host's memory that others count on, and a least amount that lets small models remember much.
_REMEMBERED_SHARE, _LEAST_REMEMBERED = 4, 128 << 20


def first_device(model: Any) -> torch.device:
    """Where a network takes its inputs."""
    device: torch.device = getattr(model, _DEVICE, None) or model.device
    return device


def spare_bytes(model: Any) -> int:
    """How much a reader may spend on remembering tokens."""
    weights = sum(weight.nbytes for weight in model.parameters())
    return min(max(weights // _REMEMBERED_SHARE, _LEAST_REMEMBERED), free_bytes(first_device(model)) // 8)


def widen(model: Any, rooms: Mapping[torch.device, float]) -> Any:
    """Turn a default load to float32 a tensor at a time, each in its place, within these bytes a device.

    Raises:
        InputError: There is no room.
    """
    first, left = next(iter(rooms)), dict(rooms)
    _renew_constants(model)
    blocks = list(_blocks(model, set(model._no_split_modules or ())))
    inside = {id(tensor) for block in blocks for tensor in _tensors(block)}
    outside = [tensor for tensor in _tensors(model) if id(tensor) not in inside]
    left[first] -= _size(outside)
    try:
        _move(outside, first)
        for block in blocks:
            tensors = _tensors(block)
            home = next((device for device, room in left.items() if room >= _size(tensors)), None)
            if home is None:
                _move_to_disk(tensors)
            else:
                left[home] -= _size(tensors)
                _move(tensors, home)
            if home != first:
                away = home is None or home.type == "cpu"
                _run_on(block, first if home is None or away else home, first, fetch=away)
    except (torch.OutOfMemoryError, OSError) as error:
        raise InputError(
            f"{model.name_or_path}: its weights, {_size(_tensors(model)) / 2**30:.1f} GiB, do not fit "
            f"in float32 ({type(error).__name__}). Give --device auto, which spreads them over the GPUs, the "
            "host's memory and the temporary folder; or set TMPDIR to a larger disk."
        ) from error
    setattr(model, _DEVICE, first)
    return model


def _renew_constants(model: Any) -> None:
    """Buffers that are computed and not stored, such as Gemma's scale, as a float32 load computes them."""
    with init_empty_weights(include_buffers=False):
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    stored, fresh = model.state_dict(), dict(twin.named_buffers(remove_duplicate=False))
    for name, buffer in model.named_buffers():
        if name not in stored and buffer.is_floating_point():
            buffer.data = fresh[name]
    for config in (model.config, model.config.get_text_config()):
        config.dtype = torch.float32


def _blocks(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        listed = isinstance(module, nn.ModuleList) and type(child).__name__ in names
        yield from [child] if listed else _blocks(child, names)


def _tensors(module: nn.Module) -> list[Tensor]:
    return list(chain(module.parameters(), module.buffers()))


def _size(tensors: list[Tensor]) -> int:
    return sum(4 * tensor.numel() for tensor in tensors)


def _move(tensors: list[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        tensor.data = tensor.data.to(device).to(torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _move_to_disk(tensors: list[Tensor]) -> None:
    tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
    with tempfile.TemporaryFile() as file:
        # Written, not stored through the map, where a full disk would kill the process.
        for tensor in tensors:
            file.write(tensor.detach().cpu().float().contiguous().numpy().tobytes())
        file.flush()
        mapped = torch.from_numpy(np.memmap(file, np.float32, "r+"))
    for tensor, end in zip(tensors, accumulate(tensor.numel() for tensor in tensors), strict=True):
        tensor.data = mapped[end - tensor.numel() : end].view(tensor.shape)


def _run_on(block: nn.Module, device: torch.device, first: torch.device, *, fetch: bool) -> None:
    homes: list[tuple[Tensor, Tensor]] = []

    def arrive(module: nn.Module, arguments: Any, keywords: Any) -> Any:
        for tensor in _tensors(module):
            if fetch or tensor.device != device:
                homes.append((tensor, tensor.data))
                tensor.data = tensor.data.to(device, copy=True)
        return send_to_device((arguments, keywords), device)

    def leave(_module: nn.Module, _arguments: Any, output: Any) -> Any:
        while homes:
            tensor, home = homes.pop()
            tensor.data = home
        return send_to_device(output, first)

    block.register_forward_pre_hook(arrive, with_kwargs=True)
    block.register_forward_hook(leave, always_call=True)
