"""Anchors as token ids, and which of their predictions are scored."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._models.language.openings import Openings
from caba._models.language.openings import shared_length as shared_length
from caba._retention.labels import NO_LABEL
from caba._retention.scores import Indices

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Passage:
    """One sequence for the model to read. An anchor has several only if its template rewrites earlier turns.

    Attributes:
        scored: The positions whose prediction of the next token is scored, ascending.
    """

    tokens: NDArray[np.int64]
    scored: Indices


def spoken(passage: Passage, tokenizer: Any) -> Passage:
    """Without the line break that some templates put after a reply's end token, which no model writes."""
    tokens, scored = passage.tokens, passage.scored
    lasts = scored[np.diff(scored, append=-1) != 1].tolist()
    unspoken = [
        last
        for last in lasts
        if last - 1 in scored
        and tokenizer.decode([int(tokens[last + 1])]).isspace()
        and int(tokens[last]) in tokenizer.added_tokens_decoder
    ]
    return Passage(tokens, np.setdiff1d(scored, unspoken)) if unspoken else passage


class TokenLayout:
    """Each anchor's passages."""

    def __init__(self, passages: Sequence[Sequence[Passage]], tokenizer: Any, row: int) -> None:
        self.passages, self.tokenizer, self.row = passages, tokenizer, row
        self.vocabulary_size = len(tokenizer)
        # The opening that all anchors share is read once: in the first row or, if it is long, before it.
        self.opening = opening = min(
            (shared_length(own[0].tokens[:-1], passages[0][0].tokens) for own in passages), default=0
        )
        self._batch_tokens = row if 2 * opening > row else row - opening
        self._lengths = [sum(len(passage.tokens) for passage in own) - opening for own in passages]
        self._counts = np.array([sum(len(passage.scored) for passage in own) for own in passages], np.intp)

    @cached_property
    def repeated(self) -> Openings:
        """The openings that several passages have."""
        return Openings.repeated(passage.tokens for own in self.passages for passage in own)

    def batches(self, anchors: Indices, unread: Indices | None = None, first: float = 1) -> Iterator[Indices]:
        """Runs of anchors that fill a row, if so many `unread` tokens are left out of each.

        The first run fills only the share `first`.
        """
        start = tokens = 0
        for end, anchor in enumerate(anchors):
            length = max(self._lengths[anchor] - (0 if unread is None else unread[end]), 1)
            if tokens and tokens + length > self._batch_tokens * (1 if start else first):
                yield anchors[start:end]
                start, tokens = end, 0
            tokens += length
        if tokens:
            yield anchors[start:]

    def counts(self, anchors: Indices) -> Indices:
        return self._counts[anchors]

    def labels(self, anchors: Indices, *, unanswered: Collection[int]) -> Indices:
        """The token that follows each scored position. A reply that a model wrote is no right answer."""
        return np.concatenate(
            [
                np.where(
                    np.isin(
                        passage.scored, [] if anchor in unanswered else spoken(passage, self.tokenizer).scored
                    ),
                    passage.tokens[passage.scored + 1],
                    NO_LABEL,
                )
                for anchor in anchors.tolist()
                for passage in self.passages[anchor]
            ]
        )

    def place(self, anchor: int, position: int) -> tuple[Passage, int]:
        """The passage that holds a scored position, and the last token read before its prediction."""
        return [(passage, last) for passage in self.passages[anchor] for last in passage.scored.tolist()][
            position
        ]

    def context(self, anchor: int, position: int) -> str:
        passage, last = self.place(anchor, position)
        return str(self.tokenizer.decode(passage.tokens[: last + 1][-_CONTEXT_TOKENS:].tolist()))

    def choice(self, index: int) -> str:
        return str(self.tokenizer.decode([index]) if index < self.vocabulary_size else f"<token {index}>")


def tokens_digest(passages: Sequence[Sequence[Passage]]) -> str:
    """SHA-256 of exactly what the models read and what is scored."""
    digest = hashlib.sha256()
    for anchor, own in enumerate(passages):
        for passage in own:
            sizes = [anchor, len(passage.tokens), len(passage.scored)]
            digest.update(np.concatenate([sizes, passage.tokens, passage.scored]).astype("<i8").data)
    return digest.hexdigest()
