"""More rehearsal, in the manner of the rehearsal set.

An update leaks in two places. One is the first tokens of a reply, where the model decides what sort of
request it has. A rehearsal set has one such place a conversation, so short prompts add thousands more. The
other is any text on the task's subject, of which a rehearsal set may have none. Decoys supply that.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
# A decoy's prompt takes only a few words of the task, since a whole request is the task.
_DECOY_PROMPT_TOKENS, _PIECE_TOKENS, _SPLICED_TOKENS, _ANSWER_TOKENS = 14, 5, 20, 28

Text = list[int]


@dataclass(frozen=True)
class _Frame:
    """The tokens before and after a user's first message."""

    before: list[int]
    after: list[int]


class Writer:
    """Makes passages with the rehearsal set's system prompts and tools."""

    def __init__(
        self, old: Lessons, task: Lessons, engine: Engine, tokenizer: Any, template: str | None, seed: int
    ) -> None:
        self._engine, self._tokenizer, self._template, self._seed = engine, tokenizer, template, seed
        self._old, self._task, self._passages = old, task, old.flat()[0]
        texts = (text for item in old.items for text in item.passages())
        self._sentences = list(dict.fromkeys(found for text in texts for found in _SENTENCE.findall(text)))

    def write(self, count: int, progress: Progress) -> list[Text]:
        """Prompts that the network writes as it is now, each from one word of the rehearsal set."""
        rng = np.random.default_rng(self._seed)
        words = [self._tokens(sentence.split()[0])[:3] for sentence in _some(self._sentences, count, rng)]
        endings = self._continue(words, [], _PROMPT_TOKENS, partial(progress, "Writing more rehearsal"))
        return [word + rest for word, rest in zip(words, endings, strict=True)]

    def answer(self, count: int, progress: Progress) -> list[Text]:
        """The start of the network's replies, as it is now, to requests of the task."""
        requests = [text for item in self._task.items for text in list(filter(None, item.passages()))[:1]]
        chosen = np.random.default_rng(self._seed).permutation(len(requests))[:count]
        openings = [self._tokens(requests[n])[:_PROMPT_TOKENS] for n in chosen]
        stage = partial(progress, "Writing on the task's subject")
        return list(filter(None, self._continue(openings, self._bare.after, _ANSWER_TOKENS, stage)))

    def prompts(self, written: Sequence[Text], borrowed: int) -> list[Passage]:
        """Those prompts and up to `borrowed` sentences, each with the start of some reply."""
        rng = np.random.default_rng([self._seed, 1])
        sentences = [
            self._tokens(self._sentences[n]) for n in rng.permutation(len(self._sentences))[:borrowed]
        ]
        return self._framed(((p, self._reply(_REPLY_TOKENS, rng)) for p in [*written, *sentences]), rng)

    def decoys(self, answers: Sequence[Text], spliced: int) -> list[Passage]:
        """Old prompts that touch on the task, each with one of those answers or with a spliced reply."""
        rng = np.random.default_rng([self._seed, 2])
        texts = [text for item in self._task.items for text in item.passages() if text]
        # A word has other tokens at the start of a reply than within one.
        task = [self._tokens(space + text) for text in texts for space in ("", " ")]
        old = [self._tokens(f" {sentence}") for sentence in _some(self._sentences, spliced, rng)]

        def prompt(sources: Sequence[Text]) -> Text:
            sentence = self._tokens(*_some(self._sentences, 1, rng))[:_DECOY_PROMPT_TOKENS]
            cut = rng.integers(min(2, len(sentence)), len(sentence) + 1)
            return sentence[:cut] + _piece(sources, rng) + sentence[cut:]

        def pairs() -> Iterator[tuple[Text, Text]]:
            for _ in range(spliced):
                reply = self._reply(3, rng)
                while len(reply) < _SPLICED_TOKENS:
                    reply += _piece(task, rng) + _piece(old, rng)
                yield prompt(task), reply
            yield from ((prompt(answers), answer) for answer in answers)

        return self._framed(pairs(), rng) if any(task) and any(old) else []

    def _continue(
        self, openings: Sequence[Text], after: Text, most: int, progress: Callable[[int, int], None]
    ) -> list[Text]:
        """Sample what follows the start of a first message and then `after`, without its end token."""
        engine, prompts = self._engine, [self._bare.before + opening + after for opening in openings]
        limit = int(min(most, engine.context - max(map(len, prompts), default=0)))
        if limit < 1:
            return [[] for _ in prompts]
        with torch.random.fork_rng():
            torch.manual_seed(self._seed)
            endings = write_replies(
                prompts,
                [limit] * len(prompts),
                engine,
                self._tokenizer,
                lambda _, done, total: progress(done, total),
                sample=True,
            )
        ends = end_tokens(engine, self._tokenizer)
        return [[token for token in ending if token not in ends] for ending in endings]

    def _framed(self, pairs: Iterable[tuple[Text, Text]], rng: np.random.Generator) -> list[Passage]:
        frames = [self._frame(item, chat=bool(item.messages)) for item in self._old.items[:_MOST_FRAMES]]
        passages = []
        for prompt, reply in pairs:
            frame = frames[rng.integers(len(frames))]
            question = frame.before + prompt + frame.after
            tokens = np.array(question + reply, np.int64)
            if len(tokens) <= self._engine.context:
                passages.append(Passage(tokens, np.arange(len(question) - 1, len(tokens))))
        return passages

    def _reply(self, most: int, rng: np.random.Generator) -> Text:
        """The start of some old reply."""
        lender = self._passages[rng.integers(len(self._passages))]
        return list(lender.tokens[lender.scored[: rng.integers(1, most + 1)] + 1].tolist())

    @cached_property
    def _bare(self) -> _Frame:
        """A long system prompt would cost more to read than the text does to write."""
        first = self._old.items[0]
        system = [{"role": "system", "content": "Chat."}] * bool(first.turns("system"))
        return self._frame(replace(first, messages=system, tools=[]), chat=bool(first.messages))

    def _tokens(self, text: str) -> Text:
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


def _some(sentences: Sequence[str], count: int, rng: np.random.Generator) -> list[str]:
    return [sentences[n] for n in rng.integers(len(sentences), size=count)] if sentences else []


def _piece(texts: Sequence[Text], rng: np.random.Generator) -> Text:
    """A few tokens in a row from one of the texts, often its first."""
    text, length = texts[int(rng.integers(len(texts)))], int(rng.integers(1, _PIECE_TOKENS + 1))
    start = max(0, int(rng.integers(len(text) + 1)) - (length + 1) // 2)
    return text[start : start + length]
