"""The current model's greedy replies, for prompts that came without one."""

import json
from collections import Counter
from itertools import groupby
from typing import Any

import transformers

from caba._models.kept import Shelf
from caba._models.language.encoding import Encoded, extended
from caba._models.language.engine import Engine
from caba._models.language.tokens import Passage
from caba._models.update import Settings
from caba._progress import Progress

_BATCH_TOKENS = 4096


def with_replies(
    encoded: list[Encoded], engine: Engine, tokenizer: Any, settings: Settings, author: str
) -> tuple[list[list[Passage]], dict[str, int]]:
    """Each anchor's passages, and how many replies each model wrote. A kept reply is not written again."""
    shelf = settings.kept and Shelf(settings.kept, settings.kept_secret)
    prompts = {n: anchor.open_prompt for n, anchor in enumerate(encoded) if anchor.open_prompt}
    room = engine.context
    limits = {n: int(min(settings.max_new_tokens, room - len(prompt))) for n, prompt in prompts.items()}
    replies = {
        n: json.loads(kept) for n in prompts if shelf and (kept := shelf.get("reply", prompts[n], limits[n]))
    }
    if new := [n for n in prompts if n not in replies]:
        written = write_replies(
            [prompts[n] for n in new], [limits[n] for n in new], engine, tokenizer, settings.progress
        )
        for n, reply in zip(new, written, strict=True):
            replies[n] = author, reply
            if shelf:
                shelf.put(json.dumps(replies[n]).encode(), "reply", prompts[n], limits[n])
    passages = [
        extended(anchor.passages, prompts[n] + replies[n][1], len(prompts[n]))
        if n in prompts
        else anchor.passages
        for n, anchor in enumerate(encoded)
    ]
    return passages, dict(Counter(writer for writer, _ in replies.values()))


def end_tokens(engine: Engine, tokenizer: Any) -> list[int]:
    """The tokens that end a reply."""
    declared = engine.model.generation_config.eos_token_id
    return sorted(
        {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    )


def through_end(reply: list[int], ends: list[int]) -> list[int]:
    """The reply through its first end token."""
    return reply[: next((n + 1 for n, token in enumerate(reply) if token in ends), None)]


def write_replies(
    prompts: list[list[int]],
    limits: list[int],
    engine: Engine,
    tokenizer: Any,
    progress: Progress,
    *,
    sample: bool = False,
) -> list[list[int]]:
    """Continue each prompt through its end token or to its limit of tokens: greedily, or by sampling."""
    model, ends = engine.model, end_tokens(engine, tokenizer)
    replies: dict[int, list[int]] = {}
    # The checkpoint's own settings may sample or penalise, and would fill in for any left unset.
    stock, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        for batch in _batches(prompts, limits, pads=engine.packs):
            progress("Writing replies", len(replies), len(prompts))
            inputs, width = engine.generation_inputs([prompts[n] for n in batch], limits[batch[0]])
            with engine.arithmetic(rough=sample):
                outputs = model.generate(
                    **inputs,
                    do_sample=sample,
                    eos_token_id=ends or None,
                    pad_token_id=ends[0] if ends else None,
                )
            for n, reply in zip(batch, outputs[:, width:].tolist(), strict=True):
                replies[n] = through_end(reply, ends)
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
