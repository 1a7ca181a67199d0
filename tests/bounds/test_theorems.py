"""Each inequality against a search for a counterexample, and against a case in which it is nearly met."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import binom

from caba._retention import lipschitz
from caba._retention.domain import Domain, covering_radius, log_anchors_needed
from caba._retention.lipschitz import Layer, logits
from caba._retention.share import share_bound
from tests.bounds import plain
from tests.bounds.plain import generators, largest, some_domain, two_networks

widths = st.integers(1, 3)
ROUNDING = 1e-12


@pytest.mark.parametrize("activation", plain.ACTIVATIONS, ids=lambda each: each.name)
def test_an_activation_is_as_steep_as_declared_and_no_steeper(activation):
    points = np.linspace(-12, 12, 240_001)
    steepest = np.abs(np.diff(activation.function(points)) / np.diff(points)).max()
    assert 0.999 * activation.slope < steepest <= activation.slope * (1 + 1e-9)


@given(generators, widths)
def test_the_affine_constant_is_equation_9(rng, width):
    (old,), (new,) = (plain.network(rng, width, 3, 0) for _ in range(2))
    norms = [np.linalg.svd(w, compute_uv=False)[0] for w in (old.weight, new.weight, old.weight - new.weight)]
    expected = (norms[0] + norms[1]) * (norms[2] * 1.5 + np.linalg.norm(old.bias - new.bias)) / 2
    assert lipschitz.kl_lipschitz([old], [new], np.zeros(width), 1.5) == pytest.approx(expected)


@given(generators, widths)
def test_no_input_has_a_larger_logit_gap_or_kl(rng, width):
    (old, new), domain = two_networks(rng, width), some_domain(rng, width)

    def moved(rows):
        return logits(new, rows) - logits(old, rows)

    gap = largest(lambda rows: np.linalg.norm(moved(rows), axis=1), domain, rng)
    assert gap <= lipschitz.logit_gap(old, new, domain.centre, domain.radius) + ROUNDING
    found = largest(lambda rows: np.ptp(moved(rows), axis=1), domain, rng)
    assert found <= (spread := lipschitz.logit_spread(old, new, domain)) + ROUNDING
    assert len(old) + len(new) > 2 or found > 0.98 * spread
    assert largest(plain.drift(old, new), domain, rng) <= lipschitz.kl_from_spread(spread) + ROUNDING


@pytest.mark.parametrize(("spread", "start"), [(0.1, 0.0), (400.0, -8.0)])
def test_the_bound_from_a_spread_is_nearly_met(spread, start):
    found = plain.kl(np.array([start, 0.0]), np.array([start + spread, 0.0]))
    assert 0.97 < found / lipschitz.kl_from_spread(spread) <= 1


@given(generators, widths)
def test_kl_is_nowhere_steeper_than_its_constant(rng, width):
    (old, new), domain = two_networks(rng, width), some_domain(rng, width)
    drift, nudges = plain.drift(old, new), 1e-6 * np.eye(width)

    def slope(rows):
        return np.linalg.norm([drift(rows + h) - drift(rows - h) for h in nudges], axis=0) / 2e-6

    constant = lipschitz.kl_lipschitz(old, new, domain.centre, domain.radius + 1e-6)
    assert largest(slope, domain, rng) <= constant + 1e-6


def test_the_constant_is_nearly_met_by_opposite_heads():
    weight = np.array([[0.1], [-0.1]])
    old, new = [Layer(weight, np.zeros(2))], [Layer(-weight, np.zeros(2))]
    slope = np.diff(plain.drift(old, new)(np.array([[0.999], [1.0]])))[0] / 0.001
    assert 0.97 < slope / lipschitz.kl_lipschitz(old, new, np.zeros(1), 1.0) <= 1


@given(generators, st.sampled_from([1, 2, 3, 12]), st.integers(1, 40))
def test_no_input_is_further_from_an_anchor_than_the_covering_radius(rng, width, count):
    domain = some_domain(rng, width)
    anchors = plain.uniform(rng, domain, count)
    found, proved = (
        largest(lambda rows: cdist(rows, anchors).min(axis=1), domain, rng),
        covering_radius(anchors, domain),
    )
    assert found <= proved
    assert width > 2 or proved < 1.1 * found


@pytest.mark.parametrize("density", [1.0, 0.3])
@pytest.mark.parametrize("domain", [Domain.box(np.zeros(1), np.ones(1)), Domain(np.full(1, 0.5), 0.5)])
def test_theorem_2s_count_covers_as_often_as_it_says(domain, density):
    count = math.ceil(math.exp(log_anchors_needed(domain, coverage=0.05, density=density, delta=0.1)))

    def misses(count):
        rng = np.random.default_rng(0)
        # The upper half has the least density that is allowed.
        drawn = np.sort((rng.random((1000, count)) + (rng.random((1000, count)) < density / 2)) / 2)
        radii = np.max([drawn[:, 0], 1 - drawn[:, -1], np.diff(drawn).max(axis=1) / 2], axis=0)
        return (radii > 0.05).mean()

    assert misses(count) <= 0.1 < misses(count // 12)


def test_theorem_2s_count_on_a_square():
    # Cells of side 1/15 have a diagonal below 0.1.
    found = log_anchors_needed(Domain.box(np.zeros(2), np.ones(2)), coverage=0.1, density=1, delta=0.05)
    assert math.exp(found) == pytest.approx(225 * math.log(225 / 0.05))


@given(st.integers(1, 200), st.floats(0.001, 0.999), st.sampled_from([0.01, 0.05, 0.5]))
def test_the_share_is_understated_with_no_more_than_the_chance_stated(count, share, delta):
    wrong = [over for over in range(count + 1) if share_bound(over, count, delta=delta) < share]
    assert binom.pmf(wrong, count, share).sum() <= delta * (1 + 1e-9)
    assert share_bound(0, count, delta=delta) == pytest.approx(1 - delta ** (1 / count))


def mean_reward(policy, moves, rewards, horizon):
    states, total = np.eye(len(policy))[0], 0.0
    for _ in range(horizon):
        choices = states[:, None] * softmax(policy, axis=1)
        total, states = total + (choices * rewards).sum(), np.einsum("sa,sat->t", choices, moves)
    return total / horizon


@given(generators, st.integers(1, 12), st.integers(1, 3))
def test_no_world_changes_the_return_by_more_than_the_bound(rng, horizon, updates):
    policies = np.cumsum([rng.normal(size=(2, 2)), *rng.normal(0, rng.random(), (updates, 2, 2))], axis=0)
    bound = lipschitz.return_bound([plain.kl(*pair).max() for pair in itertools.pairwise(policies)], horizon)
    # Every world of two states and two actions whose moves are certain, and whose rewards are 0 or 1.
    tables = np.array(list(itertools.product([0, 1], repeat=4))).reshape(-1, 2, 2)
    for moves, rewards in itertools.product(np.eye(2)[tables[rng.choice(16, 3)]], tables):
        first, last = (mean_reward(policies[n], moves, rewards, horizon) for n in (0, -1))
        assert abs(last - first) <= bound + ROUNDING


def test_returns_add_up_over_updates_where_kls_do_not():
    policies = [np.array([[0.02 * n, 0.0]]) for n in range(6)]
    kls = [plain.kl(*pair)[0] for pair in itertools.pairwise(policies)]
    first, last = (mean_reward(policies[n], np.ones((1, 2, 1)), np.array([[1, 0]]), 1) for n in (0, -1))
    assert lipschitz.return_bound([sum(kls)], 1) < 0.99 * lipschitz.return_bound(kls, 1) < last - first
    assert last - first <= lipschitz.return_bound(kls, 1)
