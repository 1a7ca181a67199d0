"""Modules as files.

caba writes `model.safetensors`: the `state_dict` under every one of its names, so that `load_state_dict`
takes it as it is, and in the file's metadata a description of the layers.
"""

import importlib
import importlib.util
import json
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from caba._errors import InputError, some
from caba._models.blame import blaming
from caba._models.modules.description import IndescribableError, MissingCodeError, describe, rebuild
from caba._models.modules.kind import DESCRIPTION_KEY, PICKLE_SUFFIXES, header
from caba._models.modules.weights import private_copy, same_values, state, with_values
from caba._models.update import Settings

_FORMAT = 1
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPERS = ("module.", "_orig_mod.")


def read_module(path: Path, settings: Settings) -> nn.Module:
    """Load a module, or its weights into the architecture that the settings name.

    Raises:
        InputError: It is an untrusted pickle, its architecture is not known, or the weights do not fit it.
    """
    with torch.random.fork_rng(devices=[]):
        namespace, factory = _architecture(settings.architecture)
        if path.suffix.lower() in PICKLE_SUFFIXES:
            content = _unpickled(path, settings, namespace)
            if isinstance(content, nn.Module):
                return private_copy(content)
            return _fitted(content, factory, path)
        # Not mapped: a trainer may still be writing to this file.
        tensors = load(path.read_bytes())
        record = json.loads(header(path).get("__metadata__", {}).get(DESCRIPTION_KEY, "{}"))
        if record.get("format", _FORMAT) != _FORMAT:
            raise InputError(f"{path}: a newer caba wrote it. Upgrade caba.")
        if record.get("layers") is None:
            return _fitted(tensors, factory, path)
        module = rebuild(record["layers"], tensors, namespace).eval()
        _require_loaded(module, tensors, path)
        return module


def write_module(module: nn.Module, folder: Path, like: Path | None, settings: Settings) -> None:
    """Write a module in the form of the file `like`; by default, as safetensors."""
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in state(module).items()
    }
    if like is None or like.suffix.lower() not in PICKLE_SUFFIXES:
        layers = None
        with suppress(IndescribableError):
            layers = describe(module)
        record = json.dumps({"format": _FORMAT, "layers": layers}, separators=(",", ":"))
        save_file(tensors, folder / "model.safetensors", {DESCRIPTION_KEY: record})
        return
    file = folder / f"model{like.suffix.lower()}"
    if isinstance(module, torch.jit.ScriptModule):
        module.save(str(file))
        return
    whole = isinstance(_unpickled(like, settings, _architecture(settings.architecture)[0]), nn.Module)
    torch.save(module if whole else tensors, file)


def _unpickled(path: Path, settings: Settings, namespace: Any) -> Any:
    if not settings.trust_pickle:
        raise InputError(
            f"{path}: torch.save writes pickles, which can run code as they load. If you trust this one, "
            "give --trust-pickle; or save the weights with safetensors.torch.save_file."
        )
    main = sys.modules["__main__"]
    try:
        # A training script's classes are pickled as those of whatever program is running.
        sys.modules["__main__"] = namespace or main
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=False)
    except (AttributeError, ImportError) as error:
        raise MissingCodeError(
            f"{path}: its code is not loaded ({error}). Name the file that defines it: "
            "--architecture FILE.py."
        ) from error
    finally:
        sys.modules["__main__"] = main
    if isinstance(content, Mapping):
        return next(
            (content[k] for k in _USUAL_KEYS if isinstance(content.get(k), Mapping | nn.Module)), content
        )
    return content


def _fitted(tensors: Any, factory: Any, path: Path) -> nn.Module:
    if not isinstance(tensors, Mapping) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise InputError(f"{path}: it holds neither a module nor a state_dict. Save one of those.")
    if factory is None:
        raise MissingCodeError(
            f"{path}: it holds weights alone. Name the class or function that builds the module with no "
            "arguments: --architecture FILE.py:NAME, or architecture in a store's caba.toml."
        )
    with blaming("The architecture cannot be built", "Name a class or function that takes no arguments."):
        blank = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(blank, nn.Module):
        raise InputError(f"The architecture gives a {type(blank).__name__}. It must give a torch.nn.Module.")
    module = private_copy(blank)
    for prefix in _WRAPPERS:
        if all(name.startswith(prefix) for name in tensors) and tensors.keys() != state(module).keys():
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    slots = state(module)
    # Tied weights may be stored under just one of their names.
    given = {id(slots[name]): tensor for name, tensor in tensors.items() if name in slots}
    faults = {
        "are missing": [name for name, slot in slots.items() if id(slot) not in given],
        "match no layer": [name for name in tensors if name not in slots],
        "have the wrong shape": [n for n, t in tensors.items() if n in slots and t.shape != slots[n].shape],
    }
    if found := [f"{some(names)} {fault}" for fault, names in faults.items() if names]:
        raise InputError(f"{path}: its weights do not fit a {type(module).__name__}: {'; '.join(found)}.")
    for slot in slots.values():
        slot.data = given[id(slot)].detach()
    _require_loaded(module, tensors, path)
    # Recurrent layers keep their own list of their weights, which a copy renews.
    renewed: nn.Module = with_values(module, {})
    return renewed


def _require_loaded(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """What is measured must be what `load_state_dict` would give."""
    slots = state(module)
    if other := [
        name
        for name, tensor in tensors.items()
        if name not in slots
        or not (slots[name].data_ptr() == tensor.data_ptr() or same_values(slots[name], tensor))
    ]:
        raise InputError(
            f"{path}: {some(other)} has no place of its own in a {type(module).__name__}. Check for weights "
            "that the architecture ties and the file does not."
        )


def _architecture(given: Any) -> tuple[Any, Any]:
    """The module that holds the user's classes, and what builds a blank model."""
    if not isinstance(given, str | Path):
        return None, given
    place, _, name = str(given).rpartition(":")
    if not place or not name.replace(".", "").isidentifier():
        place, name = str(given), ""
    with blaming(f"The architecture {given} cannot be loaded", "Give FILE.py:NAME or package.module:NAME."):
        file = Path(place).resolve()
        home = (
            _run(file, file.stat().st_mtime_ns) if place.endswith(".py") else importlib.import_module(place)
        )
        return home, getattr(home, name) if name else None


@cache
def _run(file: Path, _changed: int) -> Any:
    """Import a file under its own name, with its neighbours in reach, as running it would have them."""
    known = sys.modules.get(file.stem)
    if getattr(known, "__file__", None) == str(file):
        return known
    name = file.stem if known is None else f"{file.stem}_{len(sys.modules)}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    sys.modules[name] = home = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        spec.loader.exec_module(home)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(file.parent))
    return home
