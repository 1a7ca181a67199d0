"""A model as files, for whoever keeps it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from caba._files.folders import Scratch
from caba._models.kinds import is_head, language_support
from caba._models.linear.files import HeadFile
from caba._models.update import Stored

__all__ = ["ModelFiles", "Stored", "fetch", "model_files"]


@dataclass(frozen=True)
class ModelFiles:
    """The files that decide how a model behaves.

    Attributes:
        folder: Where they are, for as long as this object lives.
        files: The SHA-256 of each, by name.
        hub: The repository and commit, if they came from the hub.
        base: The checkpoint under an adapter.
        representation: A digest of how inputs are presented to it: a head's features, or a tokenizer's
            vocabulary and chat template. None for a language model that has no tokenizer.
        address: What an adapter on it names as its base.
    """

    kind: Literal["head", "checkpoint", "adapter"]
    name: str
    folder: Path
    files: Mapping[str, str]
    hub: tuple[str, str] | None = None
    base: "ModelFiles | None" = None
    representation: str | None = None
    address: str = ""
    keeps_alive: Any = None


def model_files(model: Any) -> ModelFiles:
    """Find, fetch or write the files of a model of any kind.

    Raises:
        InputError: It is not a model that caba reads.
    """
    if not is_head(model):
        language = language_support("files")
        return _language_files(language.locate(model, "model"), language)
    file, scratch = HeadFile.read(model, "model"), Scratch()
    identity = file.identity()
    (scratch.path / f"model{file.suffix}").write_bytes(file.content())
    features = _digest([file.head.weight.shape[1], file.head.features])
    return ModelFiles(
        "head", identity.name, scratch.path, identity.files, None, None, features, keeps_alive=scratch
    )


def fetch(repository: str, commit: str) -> Path:
    """The folder of a hub model at a pinned commit.

    Raises:
        InputError: The hub does not supply it.
    """
    folder: Path = language_support("sources").find_folder(repository, revision=commit)
    return folder


def _language_files(source: Any, language: Any) -> ModelFiles:
    base_source, presentation = language.inspect(source)
    base = _language_files(base_source, language) if base_source else None
    return ModelFiles(
        "adapter" if base else "checkpoint",
        source.name,
        source.folder,
        source.identity().files,
        source.hub,
        base,
        _digest(presentation) if presentation else base.representation if base else None,
        source.address,
        source,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
