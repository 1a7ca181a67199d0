"""Prompts as a kind of model. This module needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.texts import TextAnchors
from caba._errors import InputError, import_extra
from caba._models.kind import ModelFiles
from caba._models.language.kind import LanguageModels
from caba._models.prompts.prompt import FILE, KIND, parse, read_prompt
from caba._models.update import Settings, Update


class Prompts(LanguageModels):
    """Nothing lies between two prompts, so a candidate ships whole or not at all."""

    name = KIND
    description = "prompts: a .json or .toml file, or a dict, with a language 'model', 'system' and 'tools'"

    def recognises(self, model: Any) -> bool:
        if not isinstance(model, Path):
            keys = {str(key).strip().lower() for key in model} if isinstance(model, Mapping) else set()
            return bool(keys & {"model", "system", "tools"})
        if model.is_dir():
            return (model / FILE).is_file() and not any(model.glob("*.safetensors"))
        if model.suffix.lower() == ".json" and "prompt" not in model.name.lower():
            with suppress(InputError):
                return self.recognises(parse(model))
            return False
        return model.suffix.lower() in (".json", ".toml")

    def open(self, current: Any, candidate: Any, anchors: TextAnchors, settings: Settings) -> Update:
        return self.open_each(current, [candidate], anchors, settings)(0)

    def open_each(
        self, current: Any, candidates: Sequence[Any], anchors: TextAnchors, settings: Settings
    ) -> Callable[[int], Update]:
        if settings.path not in (None, "whole", "list"):
            raise InputError(f"Prompts have no path {settings.path!r}. Leave the path out.")
        old, new = (
            read_prompt(current, "current", settings),
            [read_prompt(c, "candidate", settings) for c in candidates],
        )
        support = import_extra("caba._models.prompts.update", extra="llm", purpose="A prompt")
        opener: Callable[[int], Update] = support.Rivals(old, new, anchors, settings).open
        return opener

    def files(self, model: Any, settings: Settings) -> ModelFiles:
        return read_prompt(model, "prompt", settings).files

    def load(self, model: Any, settings: Settings) -> Any:
        """The content of its file, with `model` saying where that is now."""
        prompt = read_prompt(model, "prompt", settings)
        return {**prompt.fields, "model": str(super().load(prompt.model, settings))}

    def score(self, model: Any, examples: TextAnchors, settings: Settings) -> NDArray[np.float64]:
        prompt = read_prompt(model, "prompt", settings)
        shown = TextAnchors(examples.source, list(map(prompt.shown, examples.items)))
        return super().score(prompt.model, shown, settings)
