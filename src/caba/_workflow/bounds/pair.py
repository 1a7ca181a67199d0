"""Two models as networks over rows of features, checked against the models' own predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from caba._anchors.features import FeatureAnchors
from caba._anchors.inputs import UNNAMED, InputAnchors
from caba._anchors.matrix import BLOCK_VALUES
from caba._errors import CabaError
from caba._models.networks import UnknownLayerError, layers_of
from caba._models.update import Update
from caba._retention.allowance import AffineRounding
from caba._retention.divergence import forward_kl, on_host, softmax
from caba._retention.labels import plain_label
from caba._retention.lipschitz import Floats, Layer, Network, jacobian_bound, logits
from caba._retention.outputs import Categorical

_MOST_HELD_VALUES = 1 << 24
_SPOT_CHECKS, _AGREEMENT = 64, 1e-3


class NoCertificateError(CabaError):
    """Nothing can be proved of these models over a domain. The message says why."""


@dataclass(frozen=True)
class Pair:
    """The current model and the shipped one, at the serving temperature, with their classes in one order."""

    old: Network
    new: Network
    anchors: Any
    names: list[str] | None

    @classmethod
    def of(cls, update: Update, temperature: float) -> "Pair":
        """Take an update's models apart.

        Raises:
            NoCertificateError: One has an unknown layer, or the anchors are not rows of numbers.
        """
        require_features(update.anchors)
        if update.output != Categorical():
            raise NoCertificateError("the bounds are for models that make one choice from logits")
        policies, anchors = (update.path.current, update.path.candidate), update.anchors
        models = [policy.model() for policy in policies]
        names = [getattr(model, "feature_names_in_", None) for model in models]
        names = [None if own is None else list(map(str, own)) for own in names]
        try:
            networks = [_in_order(layers_of(model), model, update) for model in models]
        except UnknownLayerError as error:
            raise NoCertificateError(
                f"a model has {error}, whose slope caba cannot bound. It bounds linear heads, logistic "
                "regression and plain multi-layer perceptrons"
            ) from error
        spots = np.unique(np.linspace(0, len(anchors) - 1, _SPOT_CHECKS).astype(np.intp))
        rows = _features(anchors, spots, names[0])
        for network, policy, own in zip(networks, policies, names, strict=True):
            predicted = softmax(np.concatenate([on_host(part) for part in policy.predict(spots)]))
            fits = own == names[0] and (rows.shape[1], predicted.shape[1]) == _shape(network)
            if not fits or not np.abs(softmax(logits(network, rows)) - predicted).max() < _AGREEMENT:
                raise NoCertificateError("a model's layers alone do not give its predictions")
        return cls(*_served(networks[0], networks[1], temperature), anchors, names[0])

    @property
    def width(self) -> int:
        return _shape(self.old)[0]

    def rows(self) -> Iterator[Floats]:
        """The anchors, in bounded pieces."""
        count, height = len(self.anchors), max(1, BLOCK_VALUES // self.width)
        for start in range(0, count, height):
            yield _features(self.anchors, np.arange(start, min(count, start + height)), self.names)

    def some_rows(self) -> Floats:
        """All of the anchors or, if they would fill memory, the first."""
        count = min(len(self.anchors), max(2, _MOST_HELD_VALUES // self.width))
        return _features(self.anchors, np.arange(count), self.names)

    def worst_kl(self, reach: float) -> float:
        """The largest forward KL on the anchors, none further than `reach` from the origin, rounded up."""
        worst = float(
            np.max([forward_kl(logits(self.old, r), logits(self.new, r))[0].max() for r in self.rows()])
        )
        terms = sum(sum(layer.weight.shape) for layer in (*self.old, *self.new))
        # What an affine head's terms add up to, with each layer's absolute values in its place.
        magnitude = max(
            jacobian_bound([_absolute(layer) for layer in network]) * (reach + len(network))
            for network in (self.old, self.new)
        )
        return worst + AffineRounding(terms, magnitude).allowance(budget=worst, temperature=1)


def require_features(anchors: Any) -> None:
    """Refuse anchors between which there is no distance.

    Raises:
        NoCertificateError: They are not rows of numbers.
    """
    if not len(anchors):
        raise NoCertificateError("there are no anchors")
    numeric = isinstance(anchors, InputAnchors) and all(
        values.dtype.kind in "fiub" and values.ndim <= 2 for values in anchors.columns.values()
    )
    if not (numeric or isinstance(anchors, FeatureAnchors)):
        raise NoCertificateError("the inputs are not rows of numbers, so there is no distance between them")


def _features(anchors: Any, chosen: Any, names: list[str] | None) -> Floats:
    if isinstance(anchors, FeatureAnchors):
        return np.concatenate(anchors.rows(chosen))
    columns = {name.casefold(): values for name, values in anchors.columns.items()}
    wanted = [name.casefold() for name in names or ()]
    if UNNAMED in columns or not wanted or not columns.keys() >= set(wanted):
        wanted = list(columns)
    return np.column_stack([columns[name][chosen] for name in wanted]).astype(np.float64)


def _shape(network: Network) -> tuple[int, int]:
    return network[0].weight.shape[1], len(network[-1].bias)


def _in_order(layers: list[Layer], model: Any, update: Update) -> list[Layer]:
    own = [plain_label(name) for name in getattr(model, "classes_", ())]
    wanted = [plain_label(update.layout.choice(n)) for n in range(len(own))]
    if not own or sorted(own) != sorted(wanted) or len(own) != len(layers[-1].bias):
        return layers
    order = [own.index(name) for name in wanted]
    return [*layers[:-1], Layer(layers[-1].weight[order], layers[-1].bias[order])]


def _served(old: Network, new: Network, temperature: float) -> tuple[Network, Network]:
    possible = old[-1].bias > -np.inf
    if (possible != (new[-1].bias > -np.inf)).any():
        raise NoCertificateError("one model rules out a class that the other allows")
    before, after = (
        [*hidden, Layer(last.weight[possible] / temperature, last.bias[possible] / temperature)]
        for *hidden, last in (old, new)
    )
    return before, after


def _absolute(layer: Layer) -> Layer:
    size = float(np.linalg.norm(layer.weight) + np.linalg.norm(layer.bias))
    return Layer(np.array([[max(1.0, size)]]), np.zeros(1), layer.activation)
