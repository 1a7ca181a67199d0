"""Where a language model's files are.

A model given in memory is saved to a temporary folder first. So it is measured as a default load of its
files gives it, it has a digest, and the caller's object is never changed.
"""

import json
import os
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import peft
from huggingface_hub.errors import HFValidationError

from caba._errors import InputError
from caba._files.folders import Scratch
from caba._files.manifest import RECEIPT_NAME, manifest
from caba._models.blame import blaming as blaming
from caba._models.update import Identity, Stored

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_MODEL_FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_OTHER_FILES = ["*/*", "consolidated*", RECEIPT_NAME]
_PEFT_WRAPPING = re.compile(r"\.(base_layer|original_module)(?=\.|$)")


@dataclass(frozen=True)
class Source:
    """A folder that holds a checkpoint or an adapter.

    Attributes:
        name: What the user called it.
        address: What stock libraries can load it by.
        revision: The hub revision that was asked for.
        base: Where an adapter's base is, whatever its configuration names.
        scratch: Keeps a temporary folder alive.
    """

    name: str
    address: str
    folder: Path
    revision: str | None = None
    base: "Source | None" = None
    scratch: Any = None

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def hub(self) -> tuple[str, str] | None:
        """The repository and commit, if the folder is the hub's cached copy."""
        fetched = self.folder.parent.name == "snapshots" and not Path(self.address).is_dir()
        return (self.address, self.folder.name) if fetched else None

    def identity(self) -> Identity:
        """The digests of the files that decide how it behaves."""
        return self._identity

    @cached_property
    def _identity(self) -> Identity:
        names = [
            path.name
            for path in self.folder.iterdir()
            if path.is_file()
            and any(fnmatch(path.name, pattern) for pattern in _MODEL_FILES)
            and not any(fnmatch(path.name, pattern) for pattern in _OTHER_FILES)
        ]
        return Identity(self.name, manifest(self.folder, names))

    def settings(self, file: str) -> dict[str, Any]:
        """One of its JSON files."""
        with blaming(f"{self.name}/{file}", "Save or copy the model again."):
            return dict(json.loads((self.folder / file).read_bytes()))


def without_peft_wrapping(name: str) -> str:
    """A module's or tensor's name as the base model has it."""
    return _PEFT_WRAPPING.sub("", name.removeprefix("base_model.model."))


def locate_pair(current: Any, candidate: Any) -> tuple[Source, Source]:
    """Find, fetch or save both models.

    Raises:
        InputError: One is neither a model's folder nor on the hub.
    """
    if current is candidate:
        return (both := locate_one(current, "current")), both
    new = locate_one(candidate, "candidate")
    # PEFT wraps a base in place, so the base object stands for the model with the adapter off.
    if isinstance(candidate, peft.PeftModel) and new.base and candidate.get_base_model() is current:
        return new.base, new
    return locate_one(current, "current"), new


def locate_named(
    name: str | os.PathLike[str], *, revision: str | None = None, offline: bool = False
) -> Source:
    """A local folder, or else a hub model.

    Raises:
        InputError: It is neither, or holds no model in safetensors.
    """
    address = str(Path(name).resolve() if Path(name).is_dir() else name)
    return _checked(
        Source(str(name), address, find_folder(name, revision=revision, offline=offline), revision)
    )


class _LateBar(huggingface_hub.utils.tqdm):  # type: ignore[misc]
    """Shows a download, but not the moment that it takes to find a model in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options, delay=3)


def find_folder(
    name: str | os.PathLike[str], *, revision: str | None = None, offline: bool = False, weights: bool = True
) -> Path:
    """A local folder, or else the cached copy of a hub repository.

    Raises:
        InputError: It is neither.
    """
    path = Path(name)
    if path.is_dir():
        return path
    if not isinstance(name, str) or (path.parent != Path() and path.parent.is_dir()):
        raise InputError(f"{name}: no such folder. Check the path.")
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=_MODEL_FILES,
            ignore_patterns=_OTHER_FILES if weights else [*_OTHER_FILES, "*.safetensors"],
            local_files_only=offline,
            tqdm_class=_LateBar,
        )
    except HFValidationError as error:
        raise InputError(f"{name}: no such folder, and not a hub name. Check the path.") from error
    except Exception as error:
        raise InputError(
            f"{name}: no such folder, and the hub did not supply a model of that name "
            f"({type(error).__name__}). Check the name; for a private model, set HF_TOKEN."
        ) from error
    return Path(folder)


def _checked(source: Source) -> Source:
    weights = {path.name for path in source.folder.glob("*.safetensors")}
    if not source.is_adapter and not (source.folder / "config.json").is_file():
        rejected = (
            " It holds a receipt alone, as after a rejection." * (source.folder / RECEIPT_NAME).exists()
        )
        raise InputError(
            f"{source.name}: has neither config.json nor {ADAPTER_CONFIG}.{rejected} "
            "Give a folder written by save_pretrained."
        )
    if not weights or (source.is_adapter and ADAPTER_WEIGHTS not in weights):
        raise InputError(
            f"{source.name}: its .safetensors weights are missing. caba does not load pickles (.bin), "
            "which can "
            "run code: load the model yourself and write it again with save_pretrained."
        )
    if source.is_adapter and any(name.startswith("model") for name in weights):
        raise InputError(
            f"{source.name}: holds both a checkpoint and an adapter. Keep each in its own folder."
        )
    return source


def locate_one(model: Any, role: str) -> Source:
    """Find, fetch or save one model. `role` names it in messages if it has no name of its own."""
    if isinstance(model, Stored):
        base = locate_one(model.base, "base") if model.base else None
        return _checked(
            Source(model.name, model.address or str(model.folder), model.folder, model.revision, base)
        )
    if isinstance(model, str | os.PathLike):
        return locate_named(model)
    if not isinstance(model, peft.PeftModel):
        if getattr(model, "peft_config", None):
            raise InputError(
                f"The {role} model has adapter layers inside it. Pass the PeftModel, or the adapter's folder."
            )
        return _saved(model, role)
    if len(model.active_adapters) != 1 or any(
        getattr(layer, "merged", False) is True for layer in model.modules()
    ):
        raise InputError(f"The {role} model needs exactly one active adapter, not merged. Use set_adapter.")
    if model.get_model_status().enabled is not True:
        raise InputError(f"The {role} model's adapter is switched off. Switch it on, or pass the base model.")
    active, scratch = model.active_adapters[0], Scratch()
    model.save_pretrained(scratch.path, selected_adapters=[active])
    folder = scratch.path if active == "default" else scratch.path / active
    wrapped = model.get_base_model()
    own = re.compile(r"\.(lora_\w+|modules_to_save|token_adapter)\.")
    state = {
        without_peft_wrapping(name): value
        for name, value in wrapped.state_dict().items()
        if not own.search(name)
    }
    return Source(role, role, folder, base=_saved(wrapped, "base", state), scratch=scratch)


def _saved(model: Any, role: str, state: dict[str, Any] | None = None) -> Source:
    scratch = Scratch()
    with blaming(f"The {role} model cannot be saved", "Give a transformers model, or its folder."):
        model.save_pretrained(scratch.path, state_dict=state)
    source = Source(role, getattr(model, "name_or_path", ""), scratch.path, scratch=scratch)
    return _checked(replace(source, name=source.address or role))
