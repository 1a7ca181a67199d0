"""What there is to know about a language model without loading its weights."""

from typing import Any

from caba._models.language.adapter_files import declared_base
from caba._models.language.loading import load_config, quietly, storage_type
from caba._models.language.sources import Source, locate_one
from caba._models.language.tokenizers import own_tokenizer


def locate(model: Any, role: str) -> Source:
    """Find, fetch or save a model."""
    with quietly():
        return locate_one(model, role)


def inspect(source: Source) -> tuple[Source | None, Any]:
    """An adapter's base, and the vocabulary and chat template of the model's own tokenizer.

    Raises:
        InputError: It is not a causal language model, or its files are damaged.
    """
    with quietly():
        base = declared_base(source) if source.is_adapter else None
        if base is None:
            load_config(source)
            storage_type(source)
        tokenizer = own_tokenizer(source)
    return base, tokenizer and [tokenizer.get_vocab(), tokenizer.chat_template]
