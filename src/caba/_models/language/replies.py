"""The current model's greedy replies, for prompts that came without one."""

from itertools import groupby
from typing import Any

import torch
import transformers

from caba._models.language.engine import Engine
from caba._progress import Progress

_BATCH_TOKENS = 4096


def greedy_replies(
    prompts: list[list[int]], limits: list[int], engine: Engine, tokenizer: Any, progress: Progress
) -> list[list[int]]:
    """Continue each prompt through its end token, or for at most its limit of tokens."""
    model = engine.model
    declared = model.generation_config.eos_token_id
    ends = sorted(
        {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    )
    replies: dict[int, list[int]] = {}
    # The checkpoint's own settings may sample or penalise, and would fill in for any left unset.
    stock, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        for batch in _batches(prompts, limits, pads=engine.packs):
            progress("Writing replies", len(replies), len(prompts))
            width = max(len(prompts[n]) for n in batch)
            padded = [[prompts[n][0]] * (width - len(prompts[n])) + prompts[n] for n in batch]
            mask = [[0] * (width - len(prompts[n])) + [1] * len(prompts[n]) for n in batch]
            with engine.arithmetic():
                outputs = model.generate(
                    input_ids=torch.tensor(padded, device=engine.device),
                    attention_mask=torch.tensor(mask, device=engine.device),
                    do_sample=False,
                    max_new_tokens=limits[batch[0]],
                    eos_token_id=ends or None,
                    pad_token_id=ends[0] if ends else None,
                )
            for n, reply in zip(batch, outputs[:, width:].tolist(), strict=True):
                replies[n] = reply[: next((i + 1 for i, token in enumerate(reply) if token in ends), None)]
    finally:
        model.generation_config = stock
    return [replies[n] for n in range(len(prompts))]


def _batches(prompts: list[list[int]], limits: list[int], *, pads: bool) -> list[list[int]]:
    # Padding can leak into a recurrent layer's state, so such a model gets prompts of one length.
    def kind(n: int) -> tuple[int, int]:
        return limits[n], 0 if pads else len(prompts[n])

    batches: list[list[int]] = []
    for _, alike in groupby(sorted(range(len(prompts)), key=lambda n: (limits[n], len(prompts[n]))), kind):
        batches.append([])
        for n in alike:
            if batches[-1] and (len(batches[-1]) + 1) * (len(prompts[n]) + limits[n]) > _BATCH_TOKENS:
                batches.append([])
            batches[-1].append(n)
    return batches
