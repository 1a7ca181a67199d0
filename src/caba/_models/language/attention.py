"""Attention for each sequence of a row alone, over its own tokens and those read before.

It runs a block of queries at a time, under that block's part of the model's own mask. So sliding windows
hold, and memory grows with a sequence's length and not with its square.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from caba._models.modules.arithmetic import Product, onednn_product, tuned_product

_NAME = "caba_by_sequence"
_QUERIES_ON_CPU, _QUERIES_ON_ACCELERATOR = 192, 1024
# Queries × keys, below which oneDNN costs more to call than it saves.
_WORTH_TUNING = 20_000

Layers = list[tuple[Tensor, Tensor]]
"""Keys and values, for each call of attention in a forward pass."""
Runs = list[tuple[int, slice]]
"""Where a sequence's tokens lie: the number of a source, and a stretch of it."""


@dataclass(frozen=True)
class Span:
    """One sequence. Its last tokens are its `own` part of the row; `shared` tokens come before them."""

    runs: Runs
    shared: int
    own: slice


@dataclass
class Reading:
    """One forward pass.

    Attributes:
        earlier: The sources before the row itself, which is the last.
        kept: The places in the row whose keys and values go to `recorded`.
    """

    spans: Sequence[Span]
    earlier: Sequence[Layers]
    kept: Tensor | None
    recorded: Layers = field(default_factory=list)
    calls: int = 0
    masks: dict[object, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Rule:
    """Stands in for a mask that is not plainly causal: the arguments from which transformers builds it."""

    arguments: dict[str, Any]


_reading: ContextVar[Reading] = ContextVar("reading")


@contextmanager
def attending(reading: Reading, config: Any) -> Iterator[None]:
    """Replace a model's attention for one forward pass."""
    if config._attn_implementation != "sdpa":
        raise ValueError("this model has an attention of its own")
    token, config._attn_implementation = _reading.set(reading), _NAME
    try:
        yield
    finally:
        config._attn_implementation = "sdpa"
        _reading.reset(token)


def joined(runs: Runs, sources: Sequence[Tensor]) -> Tensor:
    """A sequence's part of tensors whose last two axes are tokens and width."""
    parts = [sources[source][..., stretch, :] for source, stretch in runs]
    return torch.cat(parts, -2) if len(parts) > 1 else parts[0]


def _describe_mask(**arguments: Any) -> _Rule | None:
    return None if arguments["mask_function"] is causal_mask_function else _Rule(arguments)


def _mask(rule: _Rule | None, first: int, last: int, device: torch.device) -> Tensor:
    """What to add to the scores of the queries from `first` to `last`, on the keys up to `last`."""
    forbidden = torch.full((1, 1, last - first, last), -torch.inf, device=device)
    if rule is None:
        return forbidden.triu_(first + 1)
    corner = {"q_offset": first, "q_length": last - first, "kv_length": last, "attention_mask": None}
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return forbidden.masked_fill_(sdpa_mask(**rule.arguments | corner | always).to(device), 0)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Rule | None, **options: Any
) -> Any:
    reading, outputs = _reading.get(), []
    sources = list(zip(*(layers[reading.calls] for layers in reading.earlier), (key, value), strict=True))
    reading.calls += 1
    if reading.kept is not None:
        kept = reading.kept.to(key.device)
        reading.recorded.append((key.index_select(2, kept), value.index_select(2, kept)))
    block = _QUERIES_ON_CPU if query.device.type == "cpu" else _QUERIES_ON_ACCELERATOR
    plain = all(options.get(name) is None for name in ("position_bias", "softcap"))
    tuned = plain and tuned_product(query) is onednn_product and not torch.is_grad_enabled()
    # Backward, so that each block's scores fit where those of the one before lay. Otherwise the heap grows.
    for span in reversed(reading.spans):
        keys, values = (joined(span.runs, own) for own in sources)
        blocks, first = torch.split(query[:, :, span.own], block, 2), keys.shape[2]
        for queries in reversed(blocks):
            first, last = first - queries.shape[2], first
            place = attention_mask, first, last, query.device
            mask = reading.masks[place] if place in reading.masks else _mask(*place)
            if len(blocks) == 1:  # A long sequence's masks would add up to its square.
                reading.masks[place] = mask
            arguments = queries, keys[:, :, :last], values[:, :, :last], mask
            if tuned and mask.numel() >= _WORTH_TUNING:
                outputs.append(_by_products(onednn_product, *arguments, options.get("scaling")))
            else:
                outputs.append(sdpa_attention_forward(module, *arguments, **options)[0])
    return torch.cat(outputs[::-1], dim=1), None


def _by_products(
    product: Product, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scaling: float | None
) -> Tensor:
    """The heads that share keys go through one product."""
    query = query[0] * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    heads = [
        product(product(group, key.contiguous(), None).add_(mask[0]).softmax(-1), value.T, None)
        for group, key, value in zip(query.chunk(keys.shape[1]), keys[0], values[0].contiguous(), strict=True)
    ]
    return torch.cat(heads).transpose(0, 1)[None]


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, _describe_mask)
