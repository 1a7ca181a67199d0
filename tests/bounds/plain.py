"""Random networks, and a search for their worst input that uses nothing of caba's but their layers."""

import numpy as np
from hypothesis import strategies as st
from scipy.special import log_softmax

from caba._retention import lipschitz
from caba._retention.domain import Domain
from caba._retention.lipschitz import Layer

ACTIVATIONS = [
    lipschitz.RELU,
    lipschitz.TANH,
    lipschitz.SIGMOID,
    lipschitz.GELU,
    lipschitz.SILU,
    lipschitz.leaky_relu(-2.0),
]
generators = st.integers(0, 2**32).map(np.random.default_rng)


def kl(before, after):
    before, after = log_softmax(before, axis=-1), log_softmax(after, axis=-1)
    return (np.exp(before) * (before - after)).sum(axis=-1)


def drift(old, new):
    return lambda rows: kl(lipschitz.logits(old, rows), lipschitz.logits(new, rows))


def network(rng, width, classes, depth):
    sizes, scale = [width, *rng.integers(1, 4, depth), classes], rng.choice([0.3, 1, 3])
    activations = [*rng.choice(ACTIVATIONS, depth), lipschitz.IDENTITY]
    return [
        Layer(scale * rng.normal(size=(after, before)), rng.normal(size=after), activation)
        for before, after, activation in zip(sizes, sizes[1:], activations, strict=False)
    ]


def two_networks(rng, width):
    """Narrow, since the bounds are tightest there. The second is near the first, or has another shape."""
    classes, move = rng.integers(2, 5), rng.choice([0.01, 0.3, 2])
    old = network(rng, width, classes, rng.integers(3))
    if rng.random() < 0.2:
        return old, network(rng, width, classes, rng.integers(3))
    return old, [
        Layer(rng.normal(layer.weight, move), rng.normal(layer.bias, move), layer.activation) for layer in old
    ]


def some_domain(rng, width):
    centre = rng.choice([0, 3]) * rng.normal(size=width)
    if rng.random() < 0.5:
        return Domain(centre, rng.uniform(0.1, 2))
    return Domain.box(centre, centre + rng.uniform(0.1, 3, width))


def inside(domain, rows):
    """The nearest points of the domain."""
    offsets = rows - domain.centre
    if domain.half is not None:
        return domain.centre + offsets.clip(-domain.half, domain.half)
    return domain.centre + offsets / np.maximum(1, np.linalg.norm(offsets, axis=1) / domain.radius)[:, None]


def uniform(rng, domain, count):
    width = len(domain.centre)
    if domain.half is not None:
        return domain.centre + domain.half * rng.uniform(-1, 1, (count, width))
    rows = rng.normal(size=(count, width))
    lengths = domain.radius * rng.random((count, 1)) ** (1 / width)
    return domain.centre + lengths * rows / np.linalg.norm(rows, axis=1, keepdims=True)


def largest(function, domain, rng):
    """The most that a function is found to reach: from many points, climb in ever smaller steps."""
    rows = inside(domain, rng.normal(domain.centre, domain.radius, (300, len(domain.centre))))
    values = function(rows)
    for reach in domain.radius * 0.6 ** np.arange(12):
        tried = inside(domain, rng.normal(rows, reach))
        found = function(tried)
        rows, values = np.where((found > values)[:, None], tried, rows), np.maximum(found, values)
    return values.max()
