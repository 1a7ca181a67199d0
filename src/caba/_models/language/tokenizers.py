"""The one tokenizer that both models must share."""

from pathlib import Path
from typing import Any

import transformers

from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._models.language.encoding import Encoded, encode
from caba._models.language.sources import Source, blaming, locate_named
from caba._models.update import Settings

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
_FIX = "Save the tokenizer beside the model, or name it with --tokenizer."


def has_tokenizer(source: Source) -> bool:
    """Whether the folder brings its own."""
    return any((source.folder / name).is_file() for name in _FILES)


def encode_for_both(
    anchors: TextAnchors, current: Source, candidate: Source, base: Source | None, settings: Settings
) -> tuple[Any, list[Encoded]]:
    """The serving tokenizer, and the anchors as it encodes them.

    Raises:
        InputError: There is none, or a model's own tokenizer reads the anchors differently.
    """
    owners = [
        source
        for source in (current if has_tokenizer(current) else base, candidate)
        if source and has_tokenizer(source)
    ]
    given = settings.tokenizer
    if given is None and not (owners and owners[0] is not candidate):
        # A model in memory remembers where it came from.
        given = (base or current).address if (base or current).scratch else None
        if not given and not owners:
            raise InputError(f"{current.name}: it has no tokenizer. {_FIX}")
    if not given:
        tokenizer = _load(owners.pop(0))
    else:
        tokenizer = given if callable(given) else _load(Source(str(given), "", _folder(given)))
    template = _template(settings.chat_template)
    encoded = [encode(anchor, tokenizer, template) for anchor in anchors.items]
    for owner in owners:
        other, fix = (
            _load(owner),
            "Both models must read text alike: train with the current model's tokenizer.",
        )
        if other.get_vocab() != tokenizer.get_vocab():
            raise InputError(
                f"{owner.name}: its tokenizer has another vocabulary ({len(other)} tokens against {len(tokenizer)}). {fix}"
            )
        for anchor, expected in zip(anchors.items, encoded, strict=True):
            if (
                encode(
                    anchor, other, template or (None if other.chat_template else tokenizer.chat_template)
                ).key()
                != expected.key()
            ):
                raise InputError(
                    f"{owner.name}: its tokenizer or chat template encodes anchor {anchor.id!r} differently. {fix} "
                    "If your server sets the template, give it with --chat-template."
                )
    return tokenizer, encoded


def _folder(name: Any) -> Path:
    return Path(name) if Path(name).is_dir() else locate_named(name).folder


def _load(source: Source) -> Any:
    # Given a config.json alone, transformers makes an empty tokenizer in silence.
    if not has_tokenizer(source):
        raise InputError(f"{source.name}: it has no tokenizer. {_FIX}")
    with blaming(f"{source.name}: its tokenizer cannot be loaded", _FIX):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name}: its tokenizer's vocabulary file is missing. {_FIX}")
    return tokenizer


def _template(given: str | Path | None) -> str | None:
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given
    with blaming(str(given), "Give a Jinja chat template, or its file."):
        return Path(given).read_text(encoding="utf-8-sig")
