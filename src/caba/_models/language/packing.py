"""Several sequences in one row, with no padding.

Positions restart at each sequence, from which transformers builds a mask that keeps them apart and still
honours sliding windows. Attention then runs on each sequence's own block of that mask.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "caba_blocks"


@dataclass
class _Pack:
    spans: list[slice]
    # Layers share their masks. Each mask is kept too, so that its id is not reused.
    blocks: dict[int, tuple[Tensor, list[Tensor | None]]] = field(default_factory=dict)

    def masks(self, mask: Tensor) -> list[Tensor | None]:
        if id(mask) not in self.blocks:
            blocks = [mask[..., span, span] for span in self.spans]
            # No mask at all selects the faster causal kernel.
            self.blocks[id(mask)] = mask, [None if _is_causal(block) else block for block in blocks]
        return self.blocks[id(mask)][1]


_pack: ContextVar[_Pack] = ContextVar("pack")


def _is_causal(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and torch.equal(mask, torch.ones_like(mask).tril())


def _block_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> Any:
    pack = _pack.get()
    outputs = [
        sdpa_attention_forward(
            module, query[:, :, span], key[:, :, span], value[:, :, span], mask, **options
        )[0]
        for span, mask in zip(pack.spans, pack.masks(attention_mask), strict=True)
    ]
    return torch.cat(outputs, dim=1), None


transformers.AttentionInterface.register(_NAME, _block_attention)
transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)


@contextmanager
def packed(model: Any, lengths: Sequence[int]) -> Iterator[dict[str, Tensor]]:
    """Yield the extra arguments with which the model reads one row as sequences of these lengths."""
    if len(lengths) == 1:
        yield {}
        return
    config = model.config.get_text_config()
    stock = config._attn_implementation
    token = _pack.set(_Pack([slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]))
    try:
        if stock == "sdpa":
            config._attn_implementation = _NAME
        yield {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None].to(model.device)}
    finally:
        config._attn_implementation = stock
        _pack.reset(token)
