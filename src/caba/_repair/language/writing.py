"""More rehearsal: short prompts that the current model writes, and sentences of the rehearsal set as prompts.

An update leaks mostly at the first tokens of a reply, where the model decides what sort of request it has. A
rehearsal set has one such place a conversation, so these add thousands more, each with a few tokens of reply.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from caba._anchors.texts import TextAnchor
from caba._models.language.engine import Engine
from caba._models.language.replies import end_tokens, write_replies
from caba._models.language.tokens import Passage, shared_length
from caba._progress import Progress
from caba._repair.language.lessons import Lessons

_SENTENCE = re.compile(r"[^\s.!?][^\n.!?]{8,160}[.!?]?")
_MOST_FRAMES, _PROMPT_TOKENS, _REPLY_TOKENS = 16, 20, 5


@dataclass(frozen=True)
class _Frame:
    """The tokens before and after a user's first message."""

    before: list[int]
    after: list[int]


class Writer:
    """Makes prompts in the manner of the rehearsal set: with its system prompts and tools."""

    def __init__(self, old: Lessons, engine: Engine, tokenizer: Any, template: str | None, seed: int) -> None:
        self._engine, self._tokenizer, self._template, self._seed = engine, tokenizer, template, seed
        self._old, self._passages = old, old.flat()[0]
        texts = (text for item in old.items for text in item.passages())
        self._sentences = list(dict.fromkeys(found for text in texts for found in _SENTENCE.findall(text)))

    def write(self, count: int, progress: Progress) -> list[list[int]]:
        """Prompts that the network writes as it is now, each from one word of the rehearsal set."""
        if not self._sentences or not count:
            return []
        rng, engine, first = np.random.default_rng(self._seed), self._engine, self._old.items[0]
        # A long system prompt would cost more to read than the prompts do to write.
        bare = replace(first, messages=[{"role": "system", "content": "Chat."}] * bool(first.turns("system")))
        frame = self._frame(replace(bare, tools=[]), chat=bool(first.messages))
        words = [self._tokens(self._sentences[n].split()[0])[:3] for n in self._some_sentences(rng, count)]
        limit = int(min(_PROMPT_TOKENS, engine.context - len(frame.before) - 3))
        with torch.random.fork_rng():
            torch.manual_seed(self._seed)
            endings = write_replies(
                [frame.before + word for word in words],
                [limit] * count,
                engine,
                self._tokenizer,
                lambda _, done, total: progress("Writing more rehearsal", done, total),
                sample=True,
            )
        ends = end_tokens(engine, self._tokenizer)
        return [word + [t for t in rest if t not in ends] for word, rest in zip(words, endings, strict=True)]

    def passages(self, written: Sequence[list[int]], borrowed: int) -> list[Passage]:
        """Those prompts and up to `borrowed` sentences, each with the start of some reply."""
        rng = np.random.default_rng([self._seed, 1])
        frames = [self._frame(item, chat=bool(item.messages)) for item in self._old.items[:_MOST_FRAMES]]
        sentences = rng.permutation(len(self._sentences))[:borrowed]
        passages = []
        for prompt in [*written, *(self._tokens(self._sentences[n]) for n in sentences)]:
            frame, lender = (
                frames[rng.integers(len(frames))],
                self._passages[rng.integers(len(self._passages))],
            )
            question = frame.before + prompt + frame.after
            reply = lender.tokens[lender.scored[: rng.integers(1, _REPLY_TOKENS + 1)] + 1]
            tokens = np.concatenate([question, reply]).astype(np.int64)
            if len(tokens) <= self._engine.context:
                passages.append(Passage(tokens, np.arange(len(question) - 1, len(tokens))))
        return passages

    def _some_sentences(self, rng: np.random.Generator, count: int) -> list[int]:
        return list(rng.integers(len(self._sentences), size=count).tolist())

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _frame(self, like: TextAnchor, *, chat: bool) -> _Frame:
        system = [message for message in like.messages[:1] if message["role"] in {"system", "developer"}]

        def asking(text: str) -> list[int]:
            messages = [*system, {"role": "user", "content": text}] if chat else []
            anchor = replace(like, messages=messages, prompt="" if chat else text, completion="")
            return self._engine.encode(anchor, self._tokenizer, self._template).open_prompt or []

        one, other = asking("the"), asking("and")
        start, end = shared_length(one, other), shared_length(one[::-1], other[::-1])
        return _Frame(one[:start], one[max(start, len(one) - end) :])
