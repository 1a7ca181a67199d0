"""Matching classes by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, some
from caba._retention.labels import plain_label


def union(current: Sequence[Any], candidate: Sequence[Any]) -> list[Any]:
    """The current classes in their order or, if there are new ones, all of them, sorted if those were."""
    known = set(map(plain_label, current))
    merged = [*current, *(name for name in candidate if plain_label(name) not in known)]
    sortable = len(set(map(type, merged))) == 1 and list(current) == sorted(current)
    return sorted(merged) if sortable else merged


def places(own: Sequence[Any], among: Sequence[Any]) -> list[int]:
    """Where each of a model's classes stands among more."""
    index = {plain_label(name): n for n, name in enumerate(among)}
    return [index[plain_label(name)] for name in own]


def spread(values: NDArray[Any], columns: list[int], width: int, rest: float) -> NDArray[Any]:
    """The values in those columns of a wider matrix."""
    if columns == list(range(width)):
        return values
    wide = np.full((len(values), width), rest, order="F")
    wide[:, columns] = values
    return wide


def label_places(labels: Sequence[Any], classes: Sequence[Any], source: str, model: str) -> NDArray[np.intp]:
    """Each label's class, or −1 for one that the model has yet to learn.

    Raises:
        InputError: No label is one of its classes, and they are not even of the classes' sort.
    """
    index, names = {plain_label(name): n for n, name in enumerate(classes)}, list(map(plain_label, labels))
    if index.keys().isdisjoint(names) and all(map(str.isdigit, index)) != all(map(str.isdigit, names)):
        raise InputError(
            f"{source}: the labels {some(sorted(set(names)))} are not among the classes of {model} "
            f"({some(index)}). Use the model's class names, or their numbers from 0 if it has none."
        )
    return np.array([index.get(name, -1) for name in names], np.intp)
