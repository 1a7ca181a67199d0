"""The one tokenizer that both models must share."""

from pathlib import Path
from typing import Any

import transformers

from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._models.language.encoding import Encoded
from caba._models.language.engine import Engine
from caba._models.language.sources import Source, blaming, find_folder
from caba._models.update import Settings

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
_READ_ALIKE = "Both models must read text alike: train with the current model's tokenizer."
_FIX = "Save the tokenizer beside the model, or name it with --tokenizer."


def has_tokenizer(source: Source) -> bool:
    """Whether the folder brings its own."""
    return any((source.folder / name).is_file() for name in _FILES)


def ships_tokenizer(current: Source, candidate: Source) -> bool:
    """Whether what ships needs its own: an adapter's can be left to its base."""
    return any(source.is_adapter and has_tokenizer(source) for source in (current, candidate)) or (
        not candidate.is_adapter
    )


def own_tokenizer(source: Source) -> Any:
    """The tokenizer beside a model, or None."""
    return load_tokenizer(source) if has_tokenizer(source) else None


def serving_tokenizer(model: Source, base: Source | None, settings: Settings) -> Any:
    """The tokenizer that the user gave, or else the model's, or else its base's.

    Raises:
        InputError: There is none.
    """
    if (given := settings.tokenizer) is not None:
        return given if callable(given) else load_tokenizer(_named(given))
    own = _owner(model, base)
    # A model in memory remembers where it came from.
    return load_tokenizer(_named(own.address) if own.address and not has_tokenizer(own) else own)


def encode_for_both(
    anchors: TextAnchors,
    engine: Engine,
    current: Source,
    candidate: Source,
    base: Source | None,
    settings: Settings,
) -> tuple[Any, list[Encoded]]:
    """The serving tokenizer, and the anchors as it encodes them.

    Raises:
        InputError: There is none, or a model's own tokenizer reads the anchors differently.
    """
    own = _owner(current, base)
    others = [
        source for source in (candidate, *[own] * (settings.tokenizer is not None)) if has_tokenizer(source)
    ]
    tokenizer, template = serving_tokenizer(current, base, settings), read_template(settings)
    encoded = [engine.encode(anchor, tokenizer, template) for anchor in anchors.items]
    for source in others:
        other = load_tokenizer(source)
        if other.get_vocab() != tokenizer.get_vocab():
            raise InputError(
                f"{source.name}: its tokenizer has another vocabulary ({len(other):,} tokens against "
                f"{len(tokenizer):,}). {_READ_ALIKE}"
            )
        # A tokenizer that the user names is the server's, whatever else lies beside the models.
        if settings.tokenizer is not None:
            continue
        other.chat_template = other.chat_template or tokenizer.chat_template
        for anchor, expected in zip(anchors.items, encoded, strict=True):
            if engine.encode(anchor, other, template).key() != expected.key():
                raise InputError(
                    f"{source.name}: its tokenizer or chat template encodes anchor {anchor.id!r} "
                    f"differently. {_READ_ALIKE} If your server sets the template, give --chat-template."
                )
    return tokenizer, encoded


def _owner(model: Source, base: Source | None) -> Source:
    return model if has_tokenizer(model) or base is None else base


def _named(name: str | Path) -> Source:
    return Source(str(name), str(name), find_folder(name, weights=False))


def load_tokenizer(source: Source) -> Any:
    """The tokenizer in a folder.

    Raises:
        InputError: There is none, or it is damaged.
    """
    # Given a config.json alone, transformers makes an empty tokenizer in silence.
    if not has_tokenizer(source):
        raise InputError(f"{source.name}: it has no tokenizer. {_FIX}")
    with blaming(f"{source.name}: its tokenizer cannot be loaded", _FIX):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name}: its tokenizer's vocabulary file is missing. {_FIX}")
    return tokenizer


def read_template(settings: Settings) -> str | None:
    """The chat template that the user gave, if any."""
    given = settings.chat_template
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given
    with blaming(str(given), "Give a Jinja chat template, or its file."):
        return Path(given).read_text(encoding="utf-8-sig")
