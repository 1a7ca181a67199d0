"""Loading two language models and their anchors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._models.language.adapters import AdapterPath
from caba._models.language.checkpoints import CheckpointPath
from caba._models.language.encoding import Encoded, extended
from caba._models.language.engine import Engine, Weights
from caba._models.language.loading import choose_device, load_config, quietly
from caba._models.language.policy import LanguagePolicy
from caba._models.language.replies import greedy_replies
from caba._models.language.sources import locate_pair
from caba._models.language.tokenizers import encode_for_both, has_tokenizer
from caba._models.language.tokens import Passage, TokenLayout, tokens_digest
from caba._models.update import Provenance, Settings, Update
from caba._progress import Progress
from caba._retention.allowance import MeasuredRounding
from caba._retention.seam import Policy

_LIBRARIES = ("numpy", "peft", "tokenizers", "torch", "transformers")
_ROW_ON_CPU, _ROW_ON_ACCELERATOR, _SHORTEST_ROW = 768, 8192, 64
_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass
class _LanguagePath:
    """Both the path of policies and the arithmetic behind them."""

    weights: AdapterPath | CheckpointPath
    layout: TokenLayout
    save_tokenizer: Callable[[Path], object]

    def __post_init__(self) -> None:
        self.current, self.candidate = (
            self._policy(self.weights.current),
            self._policy(self.weights.candidate),
        )

    def at(self, step: float) -> Policy | None:
        weights = self.weights.at(step)
        if weights is None:
            return None
        return self.candidate if weights is self.weights.candidate else self._policy(weights)

    @property
    def rounding(self) -> MeasuredRounding:
        return MeasuredRounding(self.weights.engine.noise)

    def prepare(self, progress: Progress) -> None:
        # All at once, since changing weights between batches would cost more than the batches.
        count = len(self.layout.passages)
        for batch in self.layout.batches(np.arange(count)):
            progress("Current model", int(batch[0]), count)
            self.current.keep(batch)

    def confirm(self, policy: Any, anchor: int) -> bool:
        logits = next(policy.predict(np.array([anchor])))
        self.weights.engine.wear(policy.weights)
        return self.weights.engine.confirm(self.layout.passages[anchor][0], logits)

    def _policy(self, weights: Weights) -> LanguagePolicy:
        return LanguagePolicy(weights, self.weights.engine, self.layout, self.save_tokenizer)


def open_language_models(current: Any, candidate: Any, anchors: TextAnchors, settings: Settings) -> Update:
    """Load the models, tokenise the anchors and choose the shortcuts.

    Raises:
        InputError: The models cannot be loaded or compared, or an anchor does not fit them.
    """
    with quietly():
        device = choose_device(settings.device)
        old, new = locate_pair(current, candidate)
        if old.is_adapter and not new.is_adapter:
            raise InputError(
                f"{old.name} is an adapter and {new.name} a full checkpoint. Merge the adapter into its base, "
                "or give the candidate as an adapter."
            )
        weights = (
            AdapterPath(old, new, device, settings.max_rank)
            if new.is_adapter
            else CheckpointPath(old, new, device)
        )
        engine, base = weights.engine, weights.base
        tokenizer, encoded = encode_for_both(anchors, old, new, base, settings)
        config = load_config(base or old).get_text_config()
        context = next(
            (n for name in _CONTEXT_SETTINGS if (n := getattr(config, name, None) or 0) > 0), np.inf
        )
        vocabulary = engine.model.get_input_embeddings().weight.shape[0]
        lengths = [
            _checked_length(e, a.place, context, vocabulary)
            for e, a in zip(encoded, anchors.items, strict=True)
        ]
        # The check of packing reads a row and a half, which should stay small beside the anchors.
        widest = _ROW_ON_CPU if device.type == "cpu" else _ROW_ON_ACCELERATOR
        row = int(min(widest, max(_SHORTEST_ROW, sum(lengths) // 6), context))
        ordinary = np.setdiff1d(
            np.arange(min(vocabulary, len(tokenizer))), list(tokenizer.added_tokens_decoder)
        )
        engine.wear(weights.current)
        engine.choose_shortcuts(ordinary.tolist(), pack=row, name=old.name)
        passages = _with_replies(encoded, engine, tokenizer, context, settings)
    layout = TokenLayout(passages, tokenizer, row)
    ships_tokenizer = base is None or has_tokenizer(new) or (old.is_adapter and has_tokenizer(old))
    path = _LanguagePath(weights, layout, tokenizer.save_pretrained if ships_tokenizer else lambda _: None)
    start = old.identity()
    provenance = Provenance(
        start,
        new.identity(),
        weights.kind,
        _LIBRARIES,
        device.type,
        base and (start if base is old else base.identity()),
        weights.max_rank,
        tokens_digest(passages),
        sum(anchor.open_prompt is not None for anchor in encoded),
    )
    return Update(path, anchors, layout, path, lambda: provenance)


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


def _with_replies(
    encoded: list[Encoded], engine: Engine, tokenizer: Any, context: float, settings: Settings
) -> list[list[Passage]]:
    passages = [anchor.passages for anchor in encoded]
    prompts = {n: anchor.open_prompt for n, anchor in enumerate(encoded) if anchor.open_prompt}
    if prompts:
        limits = [int(min(settings.max_new_tokens, context - len(prompt))) for prompt in prompts.values()]
        replies = greedy_replies(list(prompts.values()), limits, engine, tokenizer, settings.progress)
        for (n, prompt), reply in zip(prompts.items(), replies, strict=True):
            passages[n] = extended(passages[n], prompt + reply, len(prompt))
    return passages
