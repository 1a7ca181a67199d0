"""Recognising one prompt in different records: in another form, with another reply, or inside a template.

Letter case, spacing, Unicode form and closing punctuation do not count. Paraphrases are not recognised.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from caba._anchors.texts import TextAnchor

# Chinese and Japanese put no spaces between words.
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")
_CLOSING = " .?!。"
_MOST_CONTEXTS = 3
_SHORTEST = 3
_UNMISTAKABLE = 16
_OPENERS, _CLOSERS = frozenset(':>]"'), frozenset('.?!。<["')


@dataclass(frozen=True)
class Wording:
    """A record's text.

    Attributes:
        opening: The first user turn, the prompt or the whole text, normalised.
        system: Its system prompt, normalised.
        later: Its later user turns, normalised.
        body: All but the system prompt, as written.
    """

    opening: str
    system: str
    later: str
    body: str

    @classmethod
    def of(cls, anchor: TextAnchor) -> "Wording":
        body = "\n".join(anchor.passages())
        first, *later = anchor.turns("user") or [anchor.prompt or body]
        system = "\n".join(anchor.turns("system", "developer"))
        return cls(_normal(first), _normal(system), _normal("\n".join(later)), body)

    @classmethod
    def of_unknown(cls, record: object) -> "Wording":
        """A record in some other layout: any string in it may be a prompt."""
        return cls("", "", "", "\n".join(_strings(record)))


def prompts_of(wordings: Sequence[Wording]) -> list[str]:
    """What identifies each record's prompt among these, or "" where that is not known.

    It is the opening, unless that is a greeting or a stock instruction: one that comes with many different
    later turns, or with many system prompts of its own. Then those count too.
    """
    openings = Counter(system for system, _ in {(w.system, w.opening) for w in wordings})
    contexts = [(w.opening, w.system if openings[w.system] == 1 else "", w.later) for w in wordings]
    uses = Counter(opening for opening, _, _ in set(contexts))
    return [" ".join(filter(None, c)) if uses[c[0]] > _MOST_CONTEXTS else c[0] for c in contexts]


def quotations(prompts: Iterable[str], wordings: Iterable[Wording]) -> Iterator[set[str]]:
    """For each record, the prompts that stand inside it.

    A short prompt must stand by itself, as a line, a quotation or a template's slot: "what is my balance" is
    not found in "what is my balance in euros".
    """
    index = _index(prompts)
    for wording in wordings:
        tokens: list[str] = []
        breaks = {0}
        for line in _folded(wording.body).splitlines():
            tokens += _TOKEN.findall(line)
            breaks.add(len(tokens))
        found = set()
        for position, triple in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
            for prompt, offset, length in index.get(triple, ()):
                start, end = position - offset, position - offset + length
                if (
                    start >= 0
                    and " ".join(tokens[start:end]) == prompt
                    and (length >= _UNMISTAKABLE or _stands_alone(tokens, breaks, start, end))
                ):
                    found.add(prompt)
        yield found


def _stands_alone(tokens: list[str], breaks: set[int], start: int, end: int) -> bool:
    opens = start in breaks or tokens[start - 1] in _OPENERS
    return opens and (end in breaks or tokens[end] in _CLOSERS or tokens[end + 1 : end + 2] == [":"])


def _index(prompts: Iterable[str]) -> dict[tuple[str, ...], list[tuple[str, int, int]]]:
    """Each prompt under a rare triple of its tokens, since many prompts share their first ones."""

    def triples(prompt: str) -> dict[tuple[str, ...], int]:
        tokens = prompt.split(" ")
        return {tuple(tokens[n : n + 3]): n for n in range(0, len(tokens) - 2, 1 + len(tokens) // 32)}

    long = [prompt for prompt in set(prompts) if prompt.count(" ") >= _SHORTEST - 1]
    counts = Counter(triple for prompt in long for triple in triples(prompt))
    index = defaultdict(list)
    for prompt in long:
        offsets = triples(prompt)
        rarest = min(offsets, key=counts.__getitem__)
        index[rarest].append((prompt, offsets[rarest], prompt.count(" ") + 1))
    return index


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _normal(text: str) -> str:
    spaced = " ".join(_TOKEN.findall(_folded(text)))
    return spaced.rstrip(_CLOSING) or spaced


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
