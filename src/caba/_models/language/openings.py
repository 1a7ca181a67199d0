"""Finding what a sequence of tokens opens with, among others. The best match is a neighbour when sorted."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tokens = NDArray[np.int64]


def shared_length(one: ArrayLike, other: ArrayLike) -> int:
    """How many tokens two sequences open with in common."""
    one, other = np.asarray(one), np.asarray(other)
    length = min(len(one), len(other))
    return int(np.argmax(np.append(one[:length] != other[:length], True)))


class Openings:
    """Sequences, each with a number for every token."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._numbers: dict[bytes, Tokens] = {}

    @classmethod
    def repeated(cls, sequences: Iterable[Tokens]) -> "Openings":
        """Those that two or more of the sequences have."""
        found = cls()
        for one, other in pairwise(sorted(sequences, key=_key)):
            opening = one[: shared_length(one, other)]
            found.add(opening, opening)
        return found

    def add(self, tokens: Tokens, numbers: Tokens) -> None:
        if (key := _key(tokens)) not in self._numbers:
            insort(self._keys, key)
            self._numbers[key] = numbers

    def longest(self, tokens: Tokens) -> Tokens:
        """The numbers of as many of these tokens, from the first, as any one sequence has."""
        at = bisect_left(self._keys, _key(tokens))
        matches = [
            self._numbers[key][: shared_length(tokens, np.frombuffer(key, np.int64))]
            for key in self._keys[max(at - 1, 0) : at + 1]
        ]
        return max(matches, key=len, default=np.empty(0, np.int64))


def _key(tokens: Tokens) -> bytes:
    return tokens.astype(np.int64, copy=False).tobytes()
