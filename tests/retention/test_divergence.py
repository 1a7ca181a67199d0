from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax

import caba
from caba._retention.allowance import MeasuredRounding
from caba._retention.divergence import forward_kl

LIBRARIES = pytest.mark.parametrize("array", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


@LIBRARIES
@given(st.integers(0, 2**32), st.sampled_from([1e-4, 0.1, 10]), st.integers(2, 40))
def test_it_agrees_with_scipy(array, seed, distance, choices):
    rng = np.random.default_rng(seed)
    before = 4 * rng.normal(size=(9, choices))
    after = before + distance * rng.normal(size=before.shape) + 100

    kl, flipped = forward_kl(array(before), array(after))

    np.testing.assert_allclose(kl, rel_entr(softmax(before, 1), softmax(after, 1)).sum(1), atol=1e-12)
    assert flipped.tolist() == (before.argmax(1) != after.argmax(1)).tolist()


@LIBRARIES
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([0, 0, -np.inf], [0, 0, -np.inf], 0),
        ([0, 0, -np.inf], [0, 0, 0], np.log(1.5)),
        ([0, 0, 0], [0, 0, -np.inf], np.inf),
        ([0, 0, -5000], [0, 0, -np.inf], np.inf),
        ([0, 0, 0], [0, 0, -3000], 1000 + np.log(2 / 3)),
        ([0, 0, -np.inf], [0, 0, np.nan], np.nan),
        ([0, 0, np.nan], [0, 0, -np.inf], np.nan),
        ([0, 0, 0], [0, 0, np.inf], np.nan),
    ],
)
def test_zero_infinity_and_nan(array, before, after, expected):
    kl, _ = forward_kl(array(np.float32([before])), array(np.float32([after])))
    np.testing.assert_allclose(kl, [expected], rtol=1e-6)


@pytest.mark.parametrize("spread", [0.01, 3, 12])
def test_float32_evaluation_over_a_large_vocabulary_stays_inside_the_allowance(spread):
    generator = torch.Generator().manual_seed(0)
    before = 20 + spread * torch.randn(8, 260_000, generator=generator)
    after = before + 0.3 * torch.randn(before.shape, generator=generator)
    exact = rel_entr(softmax(before.double().numpy(), 1), softmax(after.double().numpy(), 1)).sum(1)

    error = np.abs(forward_kl(before, after)[0] - exact).max()

    assert error < MeasuredRounding(0).allowance(budget=0.05, temperature=1)


@given(st.integers(0, 2**32), st.sampled_from([1, 1e4, 1e8]))
def test_the_proved_allowance_covers_cancellation_in_a_head(seed, size):
    rng = np.random.default_rng(seed)
    anchor = size * rng.normal(size=12)
    weights = rng.normal(size=(2, 3, 12))
    biases = -(weights @ anchor) + rng.normal(size=(2, 3))
    result = caba.gate(*map(caba.Head, weights, biases), [anchor], budget=50, grid=1)

    with localcontext(prec=60):
        exact = np.vectorize(Decimal)
        old, new = (np.exp(z) / np.exp(z).sum() for z in exact(weights) @ exact(anchor) + exact(biases))
        kl = float(sum(p * (p / q).ln() for p, q in zip(old, new, strict=True)))
    assert abs(result.worst_kl - kl) <= result.allowance < 0.05
