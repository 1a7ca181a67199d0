"""Encoder-decoder models, such as T5 and BART.

A passage is the encoder's tokens and then the decoder's, from its start token. Every prediction of the
decoder is scored, so the first scored position is where the two meet.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from caba._anchors.texts import TextAnchor
from caba._errors import InputError
from caba._models.blame import blaming
from caba._models.language.encoding import Encoded, extended
from caba._models.language.engine import NOISE_FLOOR, Engine, Shortcuts, disagreement
from caba._models.language.products import float32_arithmetic
from caba._models.language.readout import head_inputs
from caba._models.language.tokens import Passage

# Encoder and decoder tokens of the made-up passages. The last is checked, and is padded on both sides.
_MADE_UP = ((13, 9), (8, 6))
_MOST_PADDING, _FREE_PADDING = 1.3, 96


def engine_for(model: Any) -> Engine:
    """The engine that suits a network."""
    return PairedEngine(model) if model.config.is_encoder_decoder else Engine(model)


class _Batch:
    """Passages padded on the right, where no position shifts.

    Attributes:
        places: For each passage, where among the flattened outputs each of its decoder's tokens is.
    """

    def __init__(self, passages: Sequence[Passage], device: torch.device) -> None:
        cuts = [int(passage.scored[0]) for passage in passages]
        self._inputs = _encoder_inputs(
            [p.tokens[:cut] for p, cut in zip(passages, cuts, strict=True)], device
        )
        replies = _padded([p.tokens[cut:] for p, cut in zip(passages, cuts, strict=True)], device)
        self._inputs["decoder_input_ids"] = replies
        self.places = [
            np.arange(len(passage.tokens)) - cut + n * replies.shape[1]
            for n, (passage, cut) in enumerate(zip(passages, cuts, strict=True))
        ]

    def run(self, model: Any) -> Any:
        return model(**self._inputs, use_cache=False)


class PairedEngine(Engine):
    """Its shortcuts are tuned products, the head on scored positions only, and padded batches."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config, serving = model.config, model.generation_config
        starts = (serving.decoder_start_token_id, getattr(config, "decoder_start_token_id", None))
        self._start = next((token for token in starts if token is not None), serving.bos_token_id)
        self._forced = serving.forced_bos_token_id
        self._contexts = [
            getattr(config, f"max_{side}_position_embeddings", None)
            or getattr(getattr(config, side, config), "max_position_embeddings", None)
            or np.inf
            for side in ("encoder", "decoder")
        ]

    @property
    def context(self) -> float:
        return np.inf  # Each side has its own, which `encode` checks.

    def encode(self, anchor: TextAnchor, tokenizer: Any, template: str | None) -> Encoded:  # noqa: ARG002
        if anchor.messages:
            raise InputError(
                f"{anchor.place}: an encoder-decoder model reads no 'messages'. Give its input as 'prompt', "
                "with or without a 'completion'."
            )
        if not isinstance(self._start, int):
            raise InputError(
                "The model names no start for its decoder. Set decoder_start_token_id, and save it."
            )
        source = tokenizer(anchor.prompt or anchor.completion, verbose=False)["input_ids"]
        answered = anchor.prompt and anchor.completion
        reply = tokenizer(text_target=anchor.completion, verbose=False)["input_ids"] if answered else []
        if not source or (answered and not reply):
            raise InputError(f"{anchor.place}: it has no tokens. Write more, or remove the anchor.")
        for side, length, most in zip(
            ("input", "reply"), (len(source), len(reply) + 1), self._contexts, strict=True
        ):
            if length > most:
                raise InputError(
                    f"{anchor.place}: its {side} takes {length:,} tokens, but the model's context holds "
                    f"{most:,}. Shorten or split it; caba never cuts an anchor."
                )
        prompt = [*source, self._start]
        return Encoded(extended([], prompt + reply, len(prompt))) if answered else Encoded([], prompt)

    def generation_inputs(self, prompts: Sequence[list[int]], limit: int) -> tuple[dict[str, Any], int]:
        options = {
            "decoder_start_token_id": self._start,
            "forced_bos_token_id": self._forced,
            "max_new_tokens": int(min(limit, self._contexts[1] - 1)),
        }
        return _encoder_inputs([prompt[:-1] for prompt in prompts], self.device) | options, 1

    def choose_shortcuts(self, vocabulary: Sequence[int], *, pack: int, name: str) -> bool:
        random = np.random.default_rng(0)
        passages = [
            Passage(random.choice(vocabulary, cut + count), np.arange(cut, cut + count - 1))
            for cut, count in _MADE_UP
        ]
        with blaming(f"{name} cannot run on text alone", "caba needs a model that takes token ids."):
            own = self._own_logits(passages[-1], len(passages[-1].scored))
        room = max(pack, 2 * sum(_MADE_UP[0]))
        for split, packing in ((True, room), (False, room), (True, 0), (False, 0)):
            try:
                self._shortcuts = Shortcuts(True, (lambda logits: logits) if split else None, packing)
                noise = disagreement(own, self.readout()(self.features(passages)[-1]))
            except Exception:  # noqa: BLE001, S112 - However a shortcut fails, it gives way.
                continue
            if noise <= NOISE_FLOOR:
                self.noise = max(NOISE_FLOOR, 10 * noise)
                break
        else:
            self._shortcuts = Shortcuts()
        return False  # This check is too cheap to be worth keeping.

    def rows(self, passages: Sequence[Passage]) -> Iterator[tuple[list[int], Any]]:
        sizes = np.array([(p.scored[0], len(p.tokens) - p.scored[0]) for p in passages]).reshape(-1, 2)
        groups: list[list[int]] = []
        for n in np.argsort(sizes.sum(axis=1), kind="stable").tolist():
            own = sizes[[*groups[-1], n]] if groups and self.packs else None
            if own is None or len(own) * own.max(axis=0).sum() > _MOST_PADDING * own.sum() + _FREE_PADDING:
                groups.append([])
            groups[-1].append(n)
        for group in groups:
            yield group, _Batch([passages[n] for n in group], self.device)

    def feature_at(self, passage: Passage, last: int) -> Tensor:
        return self.features([passage])[0][last - passage.scored[0]][None]

    def readout(self, *, gradients: bool = False) -> Callable[[Tensor], Tensor]:
        read = super().readout(gradients=gradients)
        # BART and its kin add this after their head, and it may differ from one policy to the next.
        if not self.splits or (bias := getattr(self.model, "final_logits_bias", None)) is None:
            return read
        frozen = bias.clone()
        return lambda features: read(features) + frozen

    def _outputs(self, row: Any) -> Tensor:
        with self.arithmetic():
            if self.splits:
                return head_inputs(self.model, lambda: row.run(self.model)).flatten(end_dim=-2)
            logits: Tensor = row.run(self.model).logits.float()
            return logits.flatten(end_dim=-2)

    def _own_logits(self, passage: Passage, count: int) -> Tensor:
        with float32_arithmetic(self.device, tuned=False):
            logits: Tensor = _Batch([passage], self.device).run(self.model).logits[0, :count]
        return logits.float()


def _padded(sequences: Sequence[Any], device: torch.device) -> Tensor:
    return pad_sequence([torch.as_tensor(own, dtype=torch.long) for own in sequences], True).to(device)


def _encoder_inputs(sequences: Sequence[Any], device: torch.device) -> dict[str, Tensor]:
    mask = _padded([np.ones(len(own)) for own in sequences], device)
    return {"input_ids": _padded(sequences, device), "attention_mask": mask}
