"""Telling which kind of model the user gave. A framework is imported only when its kind is chosen."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from caba._anchors.feature_files import read_features
from caba._errors import InputError, import_extra
from caba._models.linear.files import SUFFIXES, head_in
from caba._models.linear.head import Head
from caba._models.linear.update import open_heads
from caba._models.update import Anchors, Settings, Update

_HEAD, _LANGUAGE_MODEL = "a linear head", "a language model"
_SUPPORTED = (
    "caba reads linear heads (.npz or .safetensors files, or caba.Head) and causal language models "
    "(a hub name, a transformers folder, a PEFT adapter folder, or such a model in memory)."
)


def open_update(
    current: Any, candidate: Any, anchors: Any, settings: Settings, *, allow_empty: bool
) -> Update:
    """Load two models of one kind, and their anchors.

    Raises:
        InputError: A model or the anchors cannot be used, or there are no anchors.
    """
    if (kind := _kind(current)) != (other := _kind(candidate)):
        missing = [str(m) for m in (current, candidate) if _is_path(m) and not Path(m).exists()]
        cause = (
            f"{missing[0]}: no such file."
            if missing
            else f"The current model is {kind}, the candidate {other}."
        )
        raise InputError(f"{cause} Give two models of one kind.")
    if kind == _HEAD:
        features = read_features(anchors)
        _require_some(features, allow_empty=allow_empty)
        return open_heads(current, candidate, features)
    from caba._anchors.texts import read_texts

    texts = read_texts(anchors)
    _require_some(texts, allow_empty=allow_empty)
    update: Update = language_support("update").open_language_models(current, candidate, texts, settings)
    return update


def is_head(model: Any) -> bool:
    """Whether a model is a linear head, and not a language model.

    Raises:
        InputError: It is neither.
    """
    return _kind(model) == _HEAD


def language_support(module: str) -> ModuleType:
    """A module of the `language` package, which needs torch.

    Raises:
        InputError: The extra is not installed.
    """
    return import_extra(f"caba._models.language.{module}", extra="llm", purpose="A language model")


def _is_path(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


def _kind(model: Any) -> str:
    if isinstance(model, Head):
        return _HEAD
    if hasattr(model, "save_pretrained"):
        return _LANGUAGE_MODEL
    if not _is_path(model):
        raise InputError(f"A {type(model).__name__} is not a kind of model that caba knows. {_SUPPORTED}")
    path = Path(model)
    if head_in(path) or (path.suffix.lower() in SUFFIXES and not path.is_dir()):
        return _HEAD
    if path.is_file():
        raise InputError(f"{path}: not a kind of model that caba knows. {_SUPPORTED}")
    return _LANGUAGE_MODEL


def _require_some(anchors: Anchors, *, allow_empty: bool) -> None:
    if not len(anchors) and not allow_empty:
        raise InputError(
            f"{anchors.source}: there are no anchors, so nothing would be protected. Add some; "
            "to let a first update through unchecked, give caba gate --allow-empty-anchors."
        )
