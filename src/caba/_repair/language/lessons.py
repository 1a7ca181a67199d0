"""Task and rehearsal data as tokens, with a reply for every prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from caba._anchors.sets import content_digests
from caba._anchors.texts import TextAnchor, TextAnchors
from caba._models.language.encoding import Encoded
from caba._models.language.engine import Engine, Weights
from caba._models.language.policy import Reader
from caba._models.language.replies import with_replies
from caba._models.language.tokens import Passage, TokenLayout, spoken
from caba._models.update import Settings
from caba._progress import Progress
from caba._repair.job import Job
from caba._repair.trial import Sample

_MOST_HELD_OUT = 128
# Training reads about this many tokens of each set in all, so more would only take memory.
_MOST_TRAINED_TOKENS = 100_000


@dataclass(frozen=True)
class Lessons:
    """Some inputs.

    Attributes:
        passages: Those of each input.
        answered: Whether each came with its replies, which are then its labels.
    """

    items: list[TextAnchor]
    passages: list[list[Passage]]
    answered: list[bool]

    def flat(self) -> tuple[list[Passage], list[bool]]:
        """Every passage, and whether it is labelled."""
        pairs = [(p, own) for each, own in zip(self.passages, self.answered, strict=True) for p in each]
        return [passage for passage, _ in pairs], [own for _, own in pairs]

    def spoken(self, tokenizer: Any) -> "Lessons":
        """Scored only where a model writes."""
        return replace(self, passages=[[spoken(p, tokenizer) for p in own] for own in self.passages])

    def sample(self, engine: Engine, tokenizer: Any, row: int, progress: Progress) -> Sample:
        """These inputs, for any weights to read."""
        layout, rows = TokenLayout(self.passages, tokenizer, row), np.arange(len(self.items))
        return Sample(
            layout,
            rows,
            lambda weights: Reader(weights, engine, layout).read_all(rows, None, progress, "Measuring"),
            lambda n: self.items[n].id,
            partial(layout.labels, unanswered={n for n, own in enumerate(self.answered) if not own}),
        )


def divide(
    data: TextAnchors,
    encoded: Sequence[Encoded],
    author: Weights,
    engine: Engine,
    tokenizer: Any,
    job: Job,
    settings: Settings,
) -> tuple[Lessons, Lessons]:
    """The inputs to train on and those to hold out. `author` replies to prompts that have no reply."""
    trained, held_out = job.split(content_digests(data), most_held_out=_MOST_HELD_OUT)
    scored = np.cumsum(
        [sum(len(p.scored) for p in encoded[n].passages) or settings.max_new_tokens for n in trained]
    )
    trained = trained[: 1 + np.searchsorted(scored, _MOST_TRAINED_TOKENS)]

    def lessons(rows: list[int]) -> Lessons:
        chosen = [encoded[n] for n in rows]
        answered = [own.open_prompt is None for own in chosen]
        if not all(answered):
            engine.wear(author)
        passages, _ = with_replies(chosen, engine, tokenizer, settings, "")
        return Lessons([data.items[n] for n in rows], passages, answered)

    return lessons(trained.tolist()), lessons(held_out.tolist())
