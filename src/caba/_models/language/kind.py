"""Language models as a kind. This module needs no torch."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.texts import TextAnchors, read_texts
from caba._errors import InputError, import_extra
from caba._files.manifest import json_digest
from caba._models.kind import Kind, ModelFiles
from caba._models.update import Settings, Update


def language_support(module: str) -> ModuleType:
    """A module of this package, which needs torch.

    Raises:
        InputError: The extra is not installed.
    """
    return import_extra(f"caba._models.language.{module}", extra="llm", purpose="A language model")


class LanguageModels(Kind):
    """Checkpoints and adapters, scored on examples by exact match."""

    name = "language"
    description = (
        "causal and encoder-decoder language models: a hub name, a transformers or PEFT folder, or a model"
    )
    audits = ("tools",)

    def recognises(self, model: Any) -> bool:
        return not model.is_file() if isinstance(model, Path) else hasattr(model, "save_pretrained")

    def read_anchors(self, source: Any) -> TextAnchors:
        return read_texts(source)

    def open(self, current: Any, candidate: Any, anchors: TextAnchors, settings: Settings) -> Update:
        opener = (
            language_support("tool_update").open_tool_choices
            if settings.audit
            else language_support("update").open_language_models
        )
        update: Update = opener(current, candidate, anchors, settings)
        return update

    def files(self, model: Any, settings: Settings) -> ModelFiles:
        serving = settings.serving
        known = (serving.base or serving) if serving and serving.kind == self.name else None
        return self._files(language_support("files").locate(model, "model"), known)

    def load(self, model: Any, settings: Settings) -> Any:  # noqa: ARG002
        """Its folder: how to run a language model is for whoever serves it to say."""
        return language_support("files").locate(model, "model").folder

    def score(self, model: Any, examples: TextAnchors, settings: Settings) -> NDArray[np.float64]:
        scores: NDArray[np.float64] = language_support("scoring").exact_matches(model, examples, settings)
        return scores

    def check_examples(self, examples: TextAnchors) -> None:
        for item in examples.items:
            roles = [message["role"] for message in item.messages]
            if not (item.prompt and item.completion) and not (
                roles[-1:] == ["assistant"] and roles[-2:-1] not in ([], ["assistant"])
            ):
                raise InputError(
                    f"{item.place}: there is no reply to match. End 'messages' with the assistant's "
                    "answer to the turn before, or give 'prompt' and 'completion'."
                )

    def _files(self, source: Any, known: Any = None) -> ModelFiles:
        base_source, presentation = language_support("files").inspect(source, known)
        base = self._files(base_source) if base_source else None
        return ModelFiles(
            self.name,
            source.name,
            source.folder,
            source.identity().files,
            source.hub,
            base,
            json_digest(presentation) if presentation else base.representation if base else None,
            source.address,
            source,
        )
