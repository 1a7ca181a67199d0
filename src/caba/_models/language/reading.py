"""Getting a loaded network ready to read a set of anchors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from caba._anchors.texts import TextAnchor
from caba._errors import InputError
from caba._files.manifest import manifest_digest
from caba._models.kept import Shelf
from caba._models.language.adapter_files import declared_base, read_adapter
from caba._models.language.encoding import Encoded
from caba._models.language.engine import Engine
from caba._models.language.loading import load_in_float32, storage_type
from caba._models.language.mount import Mount
from caba._models.language.paired import engine_for
from caba._models.language.sources import Source
from caba._models.modules.devices import Named, free_bytes
from caba._models.update import Identity, Settings

LIBRARIES = ("numpy", "peft", "tokenizers", "torch", "transformers")
_ROW_ON_CPU, _ROW_ON_ACCELERATOR, _SHORTEST_ROW = 768, 8192, 64
# A block holds about twenty float32 values for each at its peak. Twice that leaves room for logits.
_BYTES_A_TOKEN_AND_CHANNEL = 160


@dataclass(frozen=True)
class Keeper:
    """Kept results for one network. Whatever could change them is part of their key."""

    shelf: Shelf
    context: list[object]

    @classmethod
    def open(cls, settings: Settings, base: Identity, device: torch.device) -> "Keeper | None":
        """The keeper for a network loaded from `base`, if the caller keeps anything."""
        if settings.kept is None:
            return None
        versions = [version(name) for name in ("caba", *LIBRARIES)]
        return cls(
            Shelf(settings.kept, settings.kept_secret), [versions, device.type, base.files["config.json"]]
        )

    def of(self, model: Identity, base: Identity | None) -> "Keeper":
        """The keeper of one model's outputs; `base` is given for an adapter."""
        shelf = replace(self.shelf, model=manifest_digest(model.files))
        return Keeper(shelf, [*self.context[:2], base and manifest_digest(base.files)])

    def get(self, *key: object) -> bytes | None:
        return self.shelf.get(self.context, *key)

    def put(self, content: bytes, *key: object) -> None:
        self.shelf.put(content, self.context, *key)


def load_alone(source: Source, device: Named) -> tuple[Engine, Source | None]:
    """One model on a network of its own, and its base if it is an adapter.

    Raises:
        InputError: It cannot be loaded.
    """
    base = declared_base(source) if source.is_adapter else None
    engine = engine_for(load_in_float32(base or source, device))
    with engine.arithmetic():
        Mount(engine.model).wear(read_adapter(source, base, storage_type(base)) if base else None)
    return engine, base


def load_beside(source: Source, engine: Engine) -> tuple[Engine, Source | None]:
    """`load_alone`, while another network holds the device. Its blocks visit an accelerator one at a time."""
    return load_alone(source, engine.device if engine.device.type == "cpu" else f"{engine.device}=0,cpu")


def row_length(engine: Engine, encoded: Sequence[Encoded], anchors: Sequence[TextAnchor]) -> int:
    """How many tokens to read in one call.

    Raises:
        InputError: An anchor does not fit the model's context or vocabulary.
    """
    context, vocabulary = engine.context, _vocabulary(engine)
    total = sum(
        _checked_length(e, a.place, context, vocabulary) for e, a in zip(encoded, anchors, strict=True)
    )
    widest = _ROW_ON_CPU if engine.device.type == "cpu" else _widest_row(engine)
    # The check of packing reads a row and a half, which should stay small beside the anchors.
    return int(min(widest, max(_SHORTEST_ROW, total // 6), context))


def choose_shortcuts(engine: Engine, tokenizer: Any, row: int, name: str, keeper: Keeper | None) -> None:
    """Check the shortcuts, unless this architecture's were checked for such rows before."""
    ordinary = np.setdiff1d(
        np.arange(min(_vocabulary(engine), len(tokenizer))), list(tokenizer.added_tokens_decoder)
    )
    # Anything less than every shortcut is checked anew: it may have been the weights that failed.
    if keeper and (noise := keeper.get("noise of all shortcuts", row)):
        engine.take_all_shortcuts(int(ordinary[0]), pack=row, noise=json.loads(noise))
    elif engine.choose_shortcuts(ordinary.tolist(), pack=row, name=name) and keeper:
        keeper.put(json.dumps(engine.noise).encode(), "noise of all shortcuts", row)


def _widest_row(engine: Engine) -> int:
    """What an accelerator has room for. A power of two, since it is part of the key of a kept check."""
    width = engine.model.get_input_embeddings().weight.shape[1]
    fitting = free_bytes(engine.device) // (_BYTES_A_TOKEN_AND_CHANNEL * width)
    return int(min(_ROW_ON_ACCELERATOR, 2 ** int(np.log2(max(fitting, _SHORTEST_ROW)))))


def _vocabulary(engine: Engine) -> int:
    return int(engine.model.get_input_embeddings().weight.shape[0])


def _checked_length(encoded: Encoded, place: str, context: float, vocabulary: int) -> int:
    sequences = [passage.tokens.tolist() for passage in encoded.passages]
    if encoded.open_prompt:
        sequences.append([*encoded.open_prompt, 0])
    longest, highest = max(map(len, sequences)), max(map(max, sequences))
    if longest > context:
        raise InputError(
            f"{place}: the anchor takes {longest:,} tokens, but the model's context holds {context:,}. "
            "Shorten or split it; caba never cuts an anchor."
        )
    if highest >= vocabulary:
        raise InputError(
            f"{place}: it has token {highest}, but the model's vocabulary ends at {vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
    return longest
