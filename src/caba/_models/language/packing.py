"""Several sequences in one row, with no padding, and with the opening that they share read once.

Everything but attention works token by token, so only attention must know where a sequence lies. It runs on
each sequence alone, under the corner of the model's own mask that the sequence would have had, so sliding
windows hold. A model whose attention cannot be replaced may still keep sequences apart by their positions.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from caba._models.language.tokens import shared_length

_NAME = "caba_by_sequence"


@dataclass(frozen=True)
class _Span:
    shared: int
    own: slice
    causal: Tensor | None


class Row:
    """Sequences laid end to end. With `by_sequence`, each leaves out the opening it shares with the first.

    Attributes:
        places: For each sequence, where in the row each of its tokens is.
    """

    def __init__(
        self, sequences: Sequence[NDArray[np.int64]], device: torch.device, *, by_sequence: bool
    ) -> None:
        self._by_sequence = by_sequence
        self._spans: list[_Span] = []
        self.places: list[NDArray[np.intp]] = []
        tokens, positions, start = [], [], 0
        for sequence in sequences:
            shared = shared_length(sequence[:-1], sequences[0]) if by_sequence and start else 0
            end = start + len(sequence) - shared
            causal = (
                torch.ones(1, 1, end - start, len(sequence), dtype=torch.bool, device=device).tril(shared)
                if shared
                else None
            )
            self._spans.append(_Span(shared, slice(start, end), causal))
            self.places.append(np.r_[:shared, start:end])
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            start = end
        self._tokens, self._positions = (
            torch.as_tensor(np.concatenate(parts), dtype=torch.long, device=device)[None]
            for parts in (tokens, positions)
        )

    def run(self, model: Any) -> Any:
        """The model's forward pass on the row."""
        if len(self._spans) == 1:
            return model(input_ids=self._tokens, use_cache=False)
        if not self._by_sequence:
            return model(input_ids=self._tokens, position_ids=self._positions, use_cache=False)
        with _attending_by(self._spans, model.config.get_text_config()):
            # Given a padding mask, transformers builds the mask of one long sequence.
            whole = torch.ones_like(self._tokens)
            return model(
                input_ids=self._tokens, position_ids=self._positions, attention_mask=whole, use_cache=False
            )


_spans: ContextVar[list[_Span]] = ContextVar("spans")


@contextmanager
def _attending_by(spans: list[_Span], config: Any) -> Iterator[None]:
    if config._attn_implementation != "sdpa":
        raise ValueError("this model has an attention of its own")
    token, config._attn_implementation = _spans.set(spans), _NAME
    try:
        yield
    finally:
        config._attn_implementation = "sdpa"
        _spans.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    outputs = []
    for span in _spans.get():
        keys, values = (
            torch.cat([t[:, :, : span.shared], t[:, :, span.own]], 2) if span.shared else t[:, :, span.own]
            for t in (key, value)
        )
        length = keys.shape[2]
        mask = span.causal if attention_mask is None else attention_mask[..., span.shared : length, :length]
        outputs.append(
            sdpa_attention_forward(module, query[:, :, span.own], keys, values, mask, **options)[0]
        )
    return torch.cat(outputs, dim=1), None


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
