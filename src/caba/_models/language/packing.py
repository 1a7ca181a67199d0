"""Several sequences in one row, with no padding, and with no opening read twice.

Everything but attention works token by token, so only attention must know where a sequence lies. A model
whose attention cannot be replaced may still keep sequences apart by their positions.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caba._models.language.attention import Layers, Reading, Runs, Span, attending, joined
from caba._models.language.openings import Openings, Tokens

# A token's place is its source's number times this, plus its index there.
_SOURCE = 1 << 32


class Memory:
    """Keys, values and outputs of tokens that one set of weights has read, and that later rows open with.

    Attributes:
        repeated: The openings that are worth remembering.
        room: The bytes past which it takes no more.
        known: The place of each token that it holds. Its sources are `layers` and `outputs`.
    """

    def __init__(self, repeated: Openings | None = None, room: int = 0) -> None:
        self.repeated, self.room = repeated or Openings(), room
        self.clear()

    def clear(self) -> None:
        self.known, self._bytes = Openings(), 0
        self.layers: list[Layers] = []
        self.outputs: list[Tensor] = []

    @property
    def full(self) -> bool:
        return self._bytes >= self.room

    def lacks(self, tokens: Tokens) -> int:
        """How many of these tokens are worth remembering, and are not held."""
        return len(self.repeated.longest(tokens)) - len(self.known.longest(tokens))

    def take(self, layers: Layers, outputs: Tensor) -> None:
        self.layers.append(layers)
        self.outputs.append(outputs)
        self._bytes += outputs.nbytes + sum(keys.nbytes + values.nbytes for keys, values in layers)


class Row:
    """Sequences laid end to end. With `by_sequence`, each leaves out whatever it opens with that is known.

    Attributes:
        places: For each sequence, where each of its tokens is. With no memory, it is an index in the row.
        length: The tokens to read.
    """

    def __init__(self, device: torch.device, memory: Memory, *, by_sequence: bool) -> None:
        self._device, self._memory, self._by_sequence = device, memory, by_sequence
        self._first = _SOURCE * len(self._memory.layers)
        self._known, self._recorded = Openings(), Layers()
        self._spans: list[Span] = []
        self._tokens: list[Tokens] = []
        self._wanted: list[tuple[Tokens, Tokens]] = []
        self.places: list[Tokens] = []
        self.length = 0

    def needs(self, tokens: Tokens) -> int:
        """By how much this sequence would lengthen the row."""
        return len(tokens) - len(self._opening(tokens))

    def add(self, tokens: Tokens, *, remember: bool = False) -> None:
        """Add a sequence. The memory gets its repeated opening or, if told to, all of it."""
        opening = self._opening(tokens)
        own = slice(self.length, self.length + len(tokens) - len(opening))
        places = np.concatenate([opening, self._first + np.arange(own.start, own.stop)])
        self.places.append(places)
        if own.stop > own.start:
            self._spans.append(Span(_runs(places), len(opening), own))
            self._tokens.append(tokens[len(opening) :])
            self._known.add(tokens, places)
            self.length = own.stop
        wanted = len(tokens) if remember else len(self._memory.repeated.longest(tokens))
        if wanted and places[wanted - 1] >= self._first and not self._memory.full:
            self._wanted.append((tokens[:wanted], places[:wanted]))

    def run(self, model: Any) -> Any:
        """The model's forward pass on the row."""
        tokens = self._tensor(np.concatenate(self._tokens))[None]
        if not self._by_sequence and len(self._spans) == 1:
            return model(input_ids=tokens, use_cache=False)
        ranges = [span.shared + np.arange(span.own.stop - span.own.start) for span in self._spans]
        inputs = {"input_ids": tokens, "position_ids": self._tensor(np.concatenate(ranges))[None]}
        if not self._by_sequence:
            return model(**inputs, use_cache=False)
        kept = self._tensor(self._kept() - self._first) if self._wanted else None
        reading = Reading(self._spans, self._memory.layers, kept)
        self._recorded = reading.recorded
        with attending(reading, model.config.get_text_config()):
            # Given a padding mask, transformers describes the mask of one long sequence.
            return model(**inputs, attention_mask=torch.ones_like(tokens), use_cache=False)

    def finish(self, outputs: Tensor | None, positions: list[Tokens]) -> list[Tensor]:
        """Each sequence's outputs at some positions, from those of the row, which is None if it is empty."""
        memory = self._memory
        sources = memory.outputs if outputs is None else [*memory.outputs, outputs]
        found = [
            joined(_runs(places[own]), sources) for places, own in zip(self.places, positions, strict=True)
        ]
        if self._wanted and outputs is not None:
            kept = self._kept()
            memory.take(self._recorded, outputs[self._tensor(kept - self._first)])
            for tokens, places in self._wanted:
                moved = self._first + np.searchsorted(kept, places)
                memory.known.add(tokens, np.where(places < self._first, places, moved))
        return found

    def _opening(self, tokens: Tokens) -> Tokens:
        known = (self._memory.known, self._known) if self._by_sequence else (Openings(),)
        return max((each.longest(tokens) for each in known), key=len)

    def _kept(self) -> Tokens:
        places = np.unique(np.concatenate([places for _, places in self._wanted]))
        return places[places >= self._first]

    def _tensor(self, values: Tokens) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def _runs(places: Tokens) -> Runs:
    cuts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
    starts = ((divmod(int(places[start]), _SOURCE), end - start) for start, end in pairwise(cuts))
    return [(source, slice(index, index + length)) for (source, index), length in starts]
