"""Models made of other models: mixtures and grafts.

In a folder, `blend.json` holds a blend's fields, and the files of its part N have names that start with `N.`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError
from caba._models.rows.classes import spread
from caba._retention.divergence import softmax

if TYPE_CHECKING:
    from caba._models.rows.kind import RowKind

RECIPE = "blend.json"
_FORMAT = 1
Probabilities = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Blend(ABC):
    """A classifier made of others.

    Attributes:
        parts: The models, as their own library's objects.
        columns: For each part, where its classes stand in `classes`.
    """

    kind: "RowKind"
    parts: Sequence[Any]
    classes: Sequence[Any]
    columns: Sequence[list[int]]

    @property
    def classes_(self) -> NDArray[Any]:
        return np.array(self.classes)

    def predict_proba(self, inputs: Any) -> Probabilities:
        """Each input's probabilities, in the order of `classes_`."""
        own = (
            p.predict_proba(inputs) if isinstance(p, Blend) else softmax(self.kind.logits(p, inputs))
            for p in self.parts
        )
        return self.combine(
            [spread(each, at, len(self.classes), 0.0) for each, at in zip(own, self.columns, strict=True)]
        )

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Each input's likeliest class."""
        likeliest: NDArray[Any] = self.classes_[self.predict_proba(inputs).argmax(axis=1)]
        return likeliest

    @abstractmethod
    def combine(self, outputs: Sequence[Probabilities]) -> Probabilities:
        """The blend's probabilities from its parts', all in the order of `classes`."""

    def recipe(self) -> str:
        """The content of `blend.json`."""
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("kind", "parts")}
        return (
            json.dumps({"format": _FORMAT, "kind": self.kind.name, "blend": _name(type(self)), **own}) + "\n"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.classes)} classes, {len(leaves(self))} models)"


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Blend):
    """The weighted mean of the parts' probabilities."""

    weights: Sequence[float]

    def combine(self, outputs: Sequence[Probabilities]) -> Probabilities:
        mean: Any = sum(weight * each for weight, each in zip(self.weights, outputs, strict=True))
        return np.asarray(mean)

    def flattened(self) -> "Mixture":
        """The same model, with the parts of any mixture among its parts as its own."""
        found = []
        for part, at, weight in zip(self.parts, self.columns, self.weights, strict=True):
            if isinstance(part, Mixture):
                inner = zip(part.parts, part.columns, part.weights, strict=True)
                found += [(each, [at[n] for n in own], weight * share) for each, own, share in inner]
            else:
                found.append((part, at, weight))
        parts, columns, weights = zip(*found, strict=True)
        return Mixture(self.kind, parts, self.classes, columns, weights)


@dataclass(frozen=True, eq=False, repr=False)
class Graft(Blend):
    """(1 − g)·first + g·(second, restricted to the classes that the first lacks).

    g = sigmoid(sharpness·logit(m) − threshold), where m is the second part's mass on those classes.
    """

    threshold: float
    sharpness: float = 10.0

    def combine(self, outputs: Sequence[Probabilities]) -> Probabilities:
        (old, offered), new = outputs, np.ones(len(self.classes), bool)
        new[self.columns[0]] = False
        mass, rest = (offered @ np.stack([new, ~new], axis=1)).T[:, :, None]
        with np.errstate(all="ignore"):
            odds = self.sharpness * (np.log(mass) - np.log(rest)) - self.threshold
            grafted = old / (1 + np.exp(odds))
            grafted[:, new] = offered[:, new] * np.where(mass == 0, 0, 1 / (1 + np.exp(-odds)) / mass)
        return np.asarray(grafted)


def leaves(model: Any) -> list[Any]:
    """The plain models in a model."""
    return [leaf for part in model.parts for leaf in leaves(part)] if isinstance(model, Blend) else [model]


def read_recipe(folder: Path) -> tuple[type[Blend], dict[str, Any]]:
    """The sort of blend in a folder, and its fields, with its kind by name.

    Raises:
        InputError: The file is damaged, or has a newer format.
    """
    try:
        recipe = json.loads((folder / RECIPE).read_bytes())
        if recipe.pop("format") != _FORMAT:
            raise InputError(f"{folder / RECIPE}: a newer caba wrote it. Upgrade caba.")
        sort = {_name(each): each for each in (Mixture, Graft)}[recipe.pop("blend")]
        sort(parts=(), **recipe)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / RECIPE}: not as caba wrote it ({error!r}). Copy it again.") from error
    return sort, recipe


def _name(sort: type[Blend]) -> str:
    return sort.__name__.lower()
