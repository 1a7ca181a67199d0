"""Bounds on forward KL over a whole domain, for softmax heads and small multi-layer ones.

They are about the weights in exact arithmetic. Matrix norms are spectral, and every figure is rounded up.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from scipy.special import expit, ndtr

from caba._retention.domain import Domain

Floats: TypeAlias = NDArray[np.float64]

_ROUND_UP = 1 + 1e-9
_MOST_PAIRED_VALUES = 1 << 31


@dataclass(frozen=True)
class Activation:
    """An elementwise function, and the steepest that it is anywhere."""

    name: str
    function: Callable[[Floats], Floats]
    slope: float


IDENTITY = Activation("identity", lambda x: x, 1.0)
RELU = Activation("relu", lambda x: np.maximum(x, 0), 1.0)
TANH = Activation("tanh", np.tanh, 1.0)
SIGMOID = Activation("sigmoid", expit, 0.25)
GELU = Activation("gelu", lambda x: x * ndtr(x), 1.129)
SILU = Activation("silu", lambda x: x * expit(x), 1.1)


def leaky_relu(slope: float) -> Activation:
    """The rectifier with this slope below zero."""
    return Activation(f"leaky relu {slope!r}", lambda x: np.where(x > 0, x, slope * x), max(1.0, abs(slope)))


@dataclass(frozen=True)
class Layer:
    """activation(weight · input + bias), with a weight of shape (outputs, inputs)."""

    weight: Floats
    bias: Floats
    activation: Activation = IDENTITY

    def __call__(self, rows: Floats) -> Floats:
        return self.activation.function(rows @ self.weight.T + self.bias)

    @cached_property
    def gain(self) -> float:
        """The most by which it stretches a distance."""
        return _norm(self.weight) * self.activation.slope


Network: TypeAlias = Sequence[Layer]
"""Layers whose last gives the logits, already divided by the temperature."""


def logits(network: Network, rows: Floats) -> Floats:
    """The network's output."""
    for layer in network:
        rows = layer(rows)
    return rows


def jacobian_bound(network: Network) -> float:
    """A bound on the norm of the logits' Jacobian, everywhere: the product of the layers' gains."""
    return math.prod(layer.gain for layer in network)


def logit_gap(old: Network, new: Network, centre: Floats, radius: float) -> float:
    """A bound on the distance between two networks' logits, within `radius` of `centre`.

    For one layer it is ‖ΔW‖·radius + ‖ΔW·centre + Δb‖. For more, the gap is carried from layer to layer.
    """
    at_centre = float(np.linalg.norm(logits(new, centre) - logits(old, centre)))
    apart = at_centre + (jacobian_bound(old) + jacobian_bound(new)) * radius
    if [_form(layer) for layer in old] != [_form(layer) for layer in new]:
        return apart * _ROUND_UP
    gap = 0.0
    for before, after in zip(old, new, strict=True):
        moved = after.weight - before.weight
        own = _norm(moved) * radius + float(np.linalg.norm(moved @ centre + after.bias - before.bias))
        gap = after.gain * gap + after.activation.slope * own
        centre, radius = before(centre), before.gain * radius
    return min(gap, apart) * _ROUND_UP


def kl_lipschitz(old: Network, new: Network, centre: Floats, radius: float) -> float:
    """L = (J₀ + J₁)·B/2, in nats for a unit of distance, within `radius` of `centre`.

    This is equation 9 for affine heads, and appendix A.1 otherwise, of Shahid's "Certified Behavioral
    Retention for Continual Adaptation with Held-Out Anchors".
    """
    return (jacobian_bound(old) + jacobian_bound(new)) * logit_gap(old, new, centre, radius) / 2


def logit_spread(old: Network, new: Network, domain: Domain) -> float:
    """The most by which one logit can gain on another in the domain: at most √2 times the logit gap."""
    spread = math.sqrt(2) * logit_gap(old, new, domain.centre, domain.radius)
    if len(old) > 1 or len(new) > 1 or old[0].activation != IDENTITY or new[0].activation != IDENTITY:
        return spread
    moved = new[0].weight - old[0].weight
    if not 1 < len(moved) <= _MOST_PAIRED_VALUES / moved.size:
        return spread
    # For affine heads each pair of classes has an exact maximum.
    offsets = pdist((moved @ domain.centre + new[0].bias - old[0].bias)[:, None], "cityblock")
    reach = pdist(moved) * domain.radius if domain.half is None else pdist(moved * domain.half, "cityblock")
    return min(spread, float((offsets + reach).max()) * _ROUND_UP)


def kl_from_spread(spread: float) -> float:
    """KL between two softmaxes is at most the spread of their logits' difference, and its square over 8.

    KL is log E[e^Δ] − E[Δ], so the second is Hoeffding's lemma.
    """
    return min(spread, spread * spread / 8)


def return_bound(kls: Sequence[float], horizon: int) -> float:
    """How far the mean reward can move over `horizon` steps, for rewards in [0, 1].

    Each KL, in nats, is one update's bound at every state that the policy before it can reach. This is
    Proposition 2 for one update and Corollary 2 for several: returns add up, where KLs do not.
    """
    return min(1.0, math.fsum(math.sqrt(horizon * kl / 2) for kl in kls))


def _form(layer: Layer) -> object:
    return layer.weight.shape, layer.activation.name


def _norm(matrix: Floats) -> float:
    return float(np.linalg.norm(matrix, 2)) * _ROUND_UP
