"""Telling a transformers classifier, with no torch. The work is in `networks.py`."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from caba._models.modules.kind import Deferred, libraries


class _Classifiers(Deferred):
    head: ClassVar[str]
    extra = "llm"

    def recognises(self, model: Any) -> bool:
        if isinstance(model, Path):
            return any(self.head in name for name in _architectures(model))
        if "transformers" not in libraries(model):
            return False
        return any(self.head in sort.__name__ for sort in type(network_of(model)).__mro__)


class TextClassifiers(_Classifiers):
    """A sequence classifier with its tokenizer."""

    name, head = "text-classifier", "ForSequenceClassification"
    description = "transformers text classifiers: a hub name, a folder, a model or a pipeline"
    worker = "caba._models.classifiers.text:TextKind"


class ImageClassifiers(_Classifiers):
    """An image classifier with its processor."""

    name, head = "image-classifier", "ForImageClassification"
    description = "transformers image classifiers, likewise"
    worker = "caba._models.classifiers.images:ImageKind"

    def read_anchors(self, source: Any) -> Any:
        from caba._anchors.images import read_images

        return read_images(source)


def network_of(model: Any) -> Any:
    """A pipeline's model, or the model itself."""
    return model if hasattr(model, "state_dict") else getattr(model, "model", model)


def _architectures(path: Path) -> list[str]:
    # As for a language model, a name is the hub's only if it cannot be a path here.
    named = not path.exists() and not (path.parent != Path() and path.parent.is_dir())
    file = _hub_config(path.as_posix()) if named else path / "config.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(map(str, json.loads(Path(file).read_bytes())["architectures"]))
    return []


@cache
def _hub_config(name: str) -> Any:
    with suppress(Exception):  # The language kind takes whatever this cannot find, and says why.
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, "config.json")
    return None
