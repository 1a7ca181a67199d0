"""What there is to know about a language model without loading its weights."""

from dataclasses import replace
from typing import Any

from caba._errors import InputError
from caba._models.language.adapter_files import declared_base
from caba._models.language.loading import load_config, quietly, storage_type
from caba._models.language.sources import ADAPTER_CONFIG, Source, locate_one
from caba._models.language.tokenizers import own_tokenizer
from caba._models.update import Stored


def locate(model: Any, role: str) -> Source:
    """Find, fetch or save a model."""
    with quietly():
        return locate_one(model, role)


def _base(adapter: Source, known: Stored | None) -> Source:
    try:
        return declared_base(adapter)
    except InputError:
        # The folder that it was trained on is often another machine's. What ships is measured on ours.
        if known is None:
            raise
        base, named = locate_one(known, "base"), adapter.settings(ADAPTER_CONFIG)
        return replace(base, address=str(named.get("base_model_name_or_path") or base.address))


def inspect(source: Source, known: Stored | None) -> tuple[Source | None, Any]:
    """An adapter's base, and the vocabulary and chat template of the model's own tokenizer.

    `known` stands in for a base that cannot be found.

    Raises:
        InputError: It is not a causal language model, or its files are damaged.
    """
    with quietly():
        base = _base(source, known) if source.is_adapter else None
        if base is None:
            load_config(source)
            storage_type(source)
        tokenizer = own_tokenizer(source)
    return base, tokenizer and [tokenizer.get_vocab(), tokenizer.chat_template]
