"""`caba.overlap`: are any anchors in the training data? The answer holds ids and places, never content."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from caba._anchors.features import FeatureAnchors
from caba._anchors.inputs import InputAnchors, aligned
from caba._anchors.prompts import Wording, prompts_of, quotations
from caba._anchors.rounding import rounded_copies
from caba._anchors.sets import content_digests, form_of, read_anchors, row_digests
from caba._anchors.texts import TextAnchors, text_anchor
from caba._anchors.training import holds_raw_inputs, training_features, training_inputs, training_records
from caba._errors import InputError, some
from caba._files.limits import MOST_TEXTS, too_many

How = Literal["identical", "rounded", "same prompt", "quoted"]


@dataclass(frozen=True)
class Match:
    """An anchor, and the training row that is most like it.

    Attributes:
        anchor: Its id.
        row: Counted from 0.
        place: Where that row is, in words.
        how: "identical"; "rounded" features; the "same prompt" with another reply or in another form; or
            one's prompt "quoted" inside the other.
    """

    anchor: str
    row: int
    place: str
    how: How


@dataclass(frozen=True)
class Overlap:
    """What some training data shares with the anchors. It is true if they share anything.

    Attributes:
        matches: One for each anchor that was found, in the anchors' order.
        rows: Every training row that matches an anchor, counted from 0.
        rows_checked: The size of the training data.
        anchors_checked: The number of anchors.
    """

    matches: tuple[Match, ...]
    rows: tuple[int, ...]
    rows_checked: int
    anchors_checked: int

    def __bool__(self) -> bool:
        return bool(self.matches)

    @property
    def reason(self) -> str:
        """The answer in plain words, and what to do next."""
        rows, anchors = f"{self.rows_checked:,} training rows", f"{self.anchors_checked:,} anchors"
        if not self.matches:
            return f"None of the {anchors} is among the {rows}."
        return (
            f"Found {len(self.matches):,} of the {anchors} in {len(self.rows):,} of the {rows}. Take those "
            "rows out before training or, if a model has been trained on them, replace those anchors."
        )


_Found = tuple[int, str, How, Iterable[int]]
"""A row, its place, how it matches and which anchors."""


def overlap(training: Any, anchors: Any) -> Overlap:
    """Look for anchors in training data, by content: ids, order and file format do not count.

    Features match in float32, or rounded to a few decimals. Text matches on its prompt, whatever the reply,
    the system prompt, the form of the record or the template around it. Paraphrases are not found.

    Args:
        training: A file, an array, a data frame or a list of records. Extra columns and fields are allowed.
        anchors: Anchors as `gate` takes them, or `Store.anchor_set()`.

    Raises:
        InputError: Either cannot be read or is empty, or they differ in kind or features.

    Example:
        >>> import caba
        >>> chat = {"id": "q1", "messages": [{"role": "user", "content": "What is 2 + 2?"}]}
        >>> caba.overlap([{"prompt": "what is 2+2", "completion": "4"}], [chat]).matches
        (Match(anchor='q1', row=0, place='row 0', how='same prompt'),)
    """
    anchors = list(anchors) if isinstance(anchors, Iterator) else anchors
    form = "inputs" if holds_raw_inputs(anchors) else form_of(anchors)
    held = (
        training_features(anchors, described=True)[0] if form == "features" else read_anchors(anchors, form)
    )
    if not len(held):
        raise InputError(f"{held.source}: there are no anchors to look for.")
    search: Any = {"text": _texts, "features": _features, "inputs": _inputs}[form]
    count, found = search(training, held)
    if not count:
        raise InputError(f"{_name(training)}: it has no rows. Check that the export finished.")
    best: dict[int, Match] = {}
    for row, place, how, numbers in sorted(found, key=lambda each: (_CLOSENESS[each[2]], each[0])):
        best.update({n: Match(held.id(n), row, place, how) for n in numbers if n not in best})
    rows = sorted({row for row, *_ in found})
    return Overlap(tuple(best[n] for n in sorted(best)), tuple(rows), count, len(held))


_CLOSENESS = {"identical": 0, "rounded": 1, "same prompt": 1, "quoted": 2}


def _name(training: object) -> str:
    return str(
        training if isinstance(training, str | os.PathLike) else getattr(training, "source", "training")
    )


def _numbered(keys: Iterable[str]) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for number, key in enumerate(keys):
        numbers[key].append(number)
    return dict(numbers)


def _inputs(training: Any, anchors: InputAnchors) -> tuple[int, list[_Found]]:
    data = aligned(training_inputs(training), anchors, extra=True)
    exact, found = _numbered(anchors.content_digests()), list[_Found]()
    loose = _numbered(anchors.wordings())
    for row, (digest, words) in enumerate(zip(data.content_digests(), data.wordings(), strict=True)):
        place = f"{_name(training)}, row {row}"
        if digest in exact:
            found.append((row, place, "identical", exact[digest]))
        elif words and (twins := loose.get(words)):
            found.append((row, place, "same prompt", twins))
    return len(data), found


def _features(training: Any, anchors: FeatureAnchors) -> tuple[int, list[_Found]]:
    data, lines = training_features(training, anchors.columns)
    order, name = _aligned(data, anchors, _name(training)), _name(training)
    digests = content_digests(anchors)
    exact, rounded = _numbered(digests), rounded_copies(anchors)
    found: list[_Found] = []
    first = 0
    for block in data.stored():
        rows = block[:, order]
        for row, (digest, near) in enumerate(
            zip(row_digests(rows), rounded(rows).tolist(), strict=True), first
        ):
            if digest in exact or near >= 0:
                place = f"{name}, line {lines[row]}" if lines else f"{name}, row {row}"
                twins = exact.get(digest) or exact[digests[near]]
                found.append((row, place, "identical" if digest in exact else "rounded", twins))
        first += len(block)
    return len(data), found


def _aligned(data: FeatureAnchors, anchors: FeatureAnchors, name: str) -> list[int] | slice:
    order = {column.casefold(): n for n, column in enumerate(data.columns or ())}
    if anchors.columns and all(column.casefold() in order for column in anchors.columns):
        return [order[column.casefold()] for column in anchors.columns]
    if len(data) and data.width != anchors.width:
        listed = f" ({some(data.columns)})" if data.columns else ""
        raise InputError(
            f"{name}: it has {data.width} features{listed}, and the anchors have {anchors.width}. "
            "Give the same features, under the anchors' column names if there are others beside them."
        )
    return slice(None)


def _texts(training: Any, anchors: TextAnchors) -> tuple[int, list[_Found]]:
    places, digests, wordings = [], [], []
    for place, record in islice(training_records(training), MOST_TEXTS + 1):
        try:
            item = text_anchor(record, 0, place)
            digest, wording = item.content_digest(), Wording.of(item)
        except InputError:
            digest, wording = "", Wording.of_unknown(record)
        places.append(place)
        digests.append(digest)
        wordings.append(wording)
    if len(places) > MOST_TEXTS:
        raise too_many(_name(training), MOST_TEXTS)
    if places and not any(wording.body for wording in wordings):
        raise InputError(f"{_name(training)}: it holds no text, and the anchors are text. Check the file.")
    held = [Wording.of(item) for item in anchors.items]
    prompts = prompts_of([*held, *wordings])
    exact, by_prompt = _numbered(content_digests(anchors)), _numbered(prompts[: len(held)])
    prompts = prompts[len(held) :]
    quoting = defaultdict(list)
    for number, quoted in enumerate(quotations(prompts, held)):
        for prompt in quoted:
            quoting[prompt].append(number)
    found: list[_Found] = []
    for row, quoted in enumerate(quotations(by_prompt, wordings)):
        prompt = prompts[row]
        same = by_prompt.get(prompt, []) if prompt else []
        inside = [*quoting.get(prompt, ()), *(number for each in quoted for number in by_prompt[each])]
        kinds: dict[How, list[int]] = {
            "identical": exact.get(digests[row], []),
            "same prompt": same,
            "quoted": inside,
        }
        found += [(row, places[row], how, numbers) for how, numbers in kinds.items() if numbers]
    return len(places), found
