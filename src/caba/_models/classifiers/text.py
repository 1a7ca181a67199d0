"""Sequence classifiers. Texts of like length are read together, so that little is padding."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from caba._errors import InputError, some
from caba._models.classifiers.kind import TextClassifiers
from caba._models.classifiers.networks import ClassifierKind
from caba._models.language.sources import Source as Folder
from caba._models.language.tokenizers import has_tokenizer, load_tokenizer

_TOKENS_ON_CPU, _TOKENS_ON_ACCELERATOR = 1024, 32768


class TextKind(ClassifierKind):
    """Inputs are strings, or the columns `text` and `text_pair`."""

    name, part, auto = TextClassifiers.name, "tokenizer", transformers.AutoModelForSequenceClassification
    libraries = ("numpy", "tokenizers", "torch", "transformers")

    def has_processor(self, folder: Folder) -> bool:
        return has_tokenizer(folder)

    def read_processor(self, folder: Folder) -> Any:
        return load_tokenizer(folder)

    def processing(self, processor: Any) -> Any:
        core = getattr(processor, "backend_tokenizer", None)
        # These two are whatever the last call before saving asked for.
        rules = json.loads(core.to_str()) | {"padding": None, "truncation": None} if core else None
        return type(processor), rules or processor.get_vocab()

    def batches(self, model: Any, processor: Any, inputs: Any) -> Iterator[tuple[Any, Mapping[str, Tensor]]]:
        texts = _texts(inputs)
        encoded = processor(*texts, verbose=False)
        lengths = np.array(list(map(len, encoded["input_ids"])))
        context = min(
            processor.model_max_length, getattr(model.config, "max_position_embeddings", 0) or np.inf
        )
        if lengths.max() > context > 0:
            raise InputError(
                f"The text that starts {texts[0][int(lengths.argmax())][:40]!r} takes {lengths.max():,} "
                f"tokens, but the model reads {context:,}. Cut it as your server does; caba never "
                "cuts an anchor."
            )
        padding = model.config.get_text_config().pad_token_id
        # A causal model finds a text's end by its padding, and cannot read a batch without any.
        room = _TOKENS_ON_CPU if self.runner.device.type == "cpu" else _TOKENS_ON_ACCELERATOR
        room *= padding is not None and "attention_mask" in encoded
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            width = int(lengths[order[0]])
            rows, order = np.split(order, [max(1, room // max(width, 1))])
            # On the right, whatever the tokenizer prefers, so that no position shifts.
            yield (
                rows,
                {
                    name: torch.tensor(
                        [
                            values[n] + [padding if name == "input_ids" else 0] * (width - lengths[n])
                            for n in rows
                        ]
                    )
                    for name, values in encoded.items()
                },
            )


def _texts(inputs: Any) -> list[list[str]]:
    columns = (
        {name.casefold(): v for name, v in inputs.items()} if isinstance(inputs, Mapping) else {"": inputs}
    )
    chosen = [name for name in ("text", "text_pair") if name in columns] if "text" in columns else [*columns]
    if len(chosen) > 1 and "text" not in columns:
        raise InputError(
            f"The anchors have the columns {some(columns, 5)}. Name the one that the model reads 'text', and "
            "the second of a pair 'text_pair'."
        )
    texts = [list(columns[name]) for name in chosen]
    if other := [cell for column in texts for cell in column if not isinstance(cell, str)]:
        found = "an empty cell" if other[0] is None else f"a value of type {type(other[0]).__name__}"
        raise InputError(
            f"A text classifier's anchors are strings, and these have {found}. Mend or remove it."
        )
    return texts
