"""The devices that users name, and their memory."""

import math

import torch

from caba._models.blame import blaming

_FIX = "Choose cpu, cuda, cuda:N or auto, or give limits as in cuda:0=20GiB,cpu=60GiB."
# The rest is for activations, logits and other programs.
_FOR_WEIGHTS = 0.7

Named = str | torch.device | None


def choose_device(name: Named) -> torch.device:
    """The named device, or the first of several, or else CUDA where there is one.

    Raises:
        InputError: It does not exist here.
    """
    first = str(name or "auto").split(",")[0].partition("=")[0].strip()
    if first == "auto":
        first = "cuda" if torch.cuda.is_available() else "cpu"
    with blaming(f"Device {first!r} cannot be used", _FIX):
        probe = torch.zeros(1, device=first, dtype=torch.float64)
        probe.item()
    return probe.device


def rooms(name: Named) -> dict[torch.device, float]:
    """The bytes of weights that each device may take, in the order that they fill.

    Raises:
        InputError: A device does not exist, or a size cannot be read.
    """
    if name == "auto":
        gpus = [torch.device("cuda", n) for n in range(torch.cuda.device_count())]
        return {device: _FOR_WEIGHTS * free_bytes(device) for device in (*gpus, torch.device("cpu"))}
    from accelerate.utils import convert_file_size_to_int

    found: dict[torch.device, float] = {}
    for part in str(name or "auto").split(","):
        device, limited, size = choose_device(part), "=" in part, part.partition("=")[2].strip()
        with blaming(f"The size in {part!r} cannot be read", _FIX):
            found[device] = 0 if size == "0" else convert_file_size_to_int(size) if limited else math.inf
        if "," in str(name) and not limited:
            found[device] = _FOR_WEIGHTS * free_bytes(device)
    return found


def free_bytes(device: torch.device) -> int:
    """What could be allocated on a device now."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    return int(psutil.virtual_memory().available)


def ran_out_of_memory(error: BaseException) -> bool:
    """Whether an error says so. On the CPU, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
