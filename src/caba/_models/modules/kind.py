"""Telling a torch module, with no torch. The work is in `networks.py`."""

import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from caba._errors import import_extra
from caba._models.kind import Kind, ModelFiles
from caba._models.rows.kind import InputKind
from caba._models.update import Settings, Update

DESCRIPTION_KEY = "caba.module"
PICKLE_SUFFIXES = (".pt", ".pth")
_LARGEST_HEADER = 10**8


class Deferred(InputKind):
    """A kind that recognises its models by itself, and has a worker for all that needs its framework.

    Attributes:
        worker: Where the worker's class is. It is a `Kind` of the same name, made from the settings.
        extra: What installs its framework.
    """

    worker: ClassVar[str]
    extra: ClassVar[str]
    checks_anchors = True

    def open(self, current: Any, candidate: Any, anchors: Any, settings: Settings) -> Update:
        return self._worker(settings).open(current, candidate, anchors, settings)

    def files(self, model: Any, settings: Settings) -> ModelFiles:
        return self._worker(settings).files(model, settings)

    def load(self, model: Any, settings: Settings) -> Any:
        return self._worker(settings).load(model, settings)

    def score(self, model: Any, examples: Any, settings: Settings) -> NDArray[np.float64]:
        return self._worker(settings).score(model, examples, settings)

    def check_anchors(self, model: Any, anchors: Any, settings: Settings) -> None:
        self._worker(settings).check_anchors(model, anchors, settings)

    def _worker(self, settings: Settings) -> Kind:
        module, _, name = self.worker.partition(":")
        purpose = f"A model of the kind {self.name!r}"
        worker: Kind = getattr(import_extra(module, extra=self.extra, purpose=purpose), name)(settings)
        return worker


class Modules(Deferred):
    """Any `torch.nn.Module` that no library's own kind takes."""

    name = "torch"
    description = (
        "torch modules: a torch.nn.Module, its weights as .safetensors with --architecture, or a .pt file"
    )
    audits = ("actions",)
    worker, extra = "caba._models.modules.networks:ModuleKind", "torch"

    def recognises(self, model: Any) -> bool:
        if not isinstance(model, Path):
            return (
                "torch" in (made_by := libraries(model))
                and not made_by & {"transformers", "peft"}
                and (hasattr(model, "state_dict") and callable(model))
            )
        if model.suffix.lower() != ".safetensors":
            return model.suffix.lower() in PICKLE_SUFFIXES and not model.is_dir()
        entries = header(model)
        return DESCRIPTION_KEY in entries.get("__metadata__", {}) or any("." in name for name in entries)


def libraries(model: Any) -> set[str]:
    """The packages that define an object's class and its bases."""
    return {sort.__module__.partition(".")[0] for sort in type(model).__mro__}


def header(path: Path) -> dict[str, Any]:
    """The entries of a safetensors file's header; none if it has no whole one."""
    try:
        with path.open("rb") as stream:
            size = min(int.from_bytes(stream.read(8), "little"), _LARGEST_HEADER)
            return {name: entry for name, entry in json.loads(stream.read(size)).items() if entry}
    except (OSError, ValueError, AttributeError):
        return {}
