from decimal import Decimal, getcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from torch.distributions import Normal, kl_divergence

import caba
from caba._progress import silent
from caba._retention.allowance import DistanceRounding, MeasuredRounding, allowance_for
from caba._retention.outputs import Actions, Categorical, Gaussian
from caba._retention.probe import Meter
from caba._retention.rules import Rule
from caba._retention.steps import Steps
from caba._workflow.gate import gate_result
from caba._workflow.retention import decide
from caba._workflow.terms import Terms
from tests.contracts.plain import DIVERGENCES
from tests.contracts.tables import table_update


def gated(update, terms):
    return gate_result(decide(update, terms, silent), update, terms)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_divergences_agree_with_scipy(divergence, array):
    before, after = 3 * np.random.default_rng(0).normal(size=(2, 30, 5))
    before[:8, 0] = after[4:12, 0] = -np.inf
    expected = [DIVERGENCES[divergence](softmax(a), softmax(b)) for a, b in zip(before, after, strict=True)]

    values, flipped = Categorical().compare(divergence, array(before), array(after))

    assert values == pytest.approx(expected)
    assert flipped.tolist() == (before.argmax(1) != after.argmax(1)).tolist()


@pytest.mark.parametrize("contract", ["exact-match", "bits", "free-corrections"])
def test_labels_give_the_same_in_torch_and_across_blocks(contract):
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=(2, 12, 100_000)).astype(np.float32)
    labels, meter = np.where(np.arange(12) % 3, after.argmax(1), -1), Meter(rule=Rule(contract))
    rows = [meter.columns(before[[n]], after[[n]], labels[[n]]) for n in range(12)]

    found = meter.columns(torch.tensor(before), torch.tensor(after), labels)

    for column, expected in zip(found, zip(*rows, strict=True), strict=True):
        np.testing.assert_allclose(column, np.concatenate(expected), rtol=1e-5)


def test_independent_choices_have_the_kl_of_their_joint_distribution():
    before, after = np.random.default_rng(0).normal(size=(2, 1, 5))
    joint = [np.outer(softmax(row[0, :2]), softmax(row[0, 2:])).ravel() for row in (before, after)]
    output = Categorical((2, 3))
    for name in output.divergences:
        assert output.compare(name, before, after)[0] == pytest.approx([DIVERGENCES[name](*joint)])


def test_gaussians_agree_with_torch():
    before, after = torch.randn(2, 20, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    p, q = (Normal(side[:, :3], side[:, 3:].exp()) for side in (before, after))
    forward, reverse = kl_divergence(p, q).sum(1).numpy(), kl_divergence(q, p).sum(1).numpy()
    for name, expected in zip(Gaussian.divergences, (forward, reverse, forward + reverse), strict=True):
        assert Gaussian().compare(name, before, after)[0] == pytest.approx(expected)


def exact(divergence, logits):
    getcontext().prec = 80
    p, q = ([(x - max(row)).exp() / sum((y - max(row)).exp() for y in row) for x in row] for row in logits)

    def kl(one, other):
        return sum(a * (a / b).ln() for a, b in zip(one, other, strict=True))

    middle = [(a + b) / 2 for a, b in zip(p, q, strict=True)]
    return {
        "forward-kl": kl(p, q),
        "reverse-kl": kl(q, p),
        "symmetric-kl": kl(p, q) + kl(q, p),
        "jensen-shannon": (kl(p, middle) + kl(q, middle)) / 2,
        "total-variation": sum(abs(a - b) for a, b in zip(p, q, strict=True)) / 2,
    }[divergence]


@pytest.mark.parametrize("divergence", DIVERGENCES)
@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([1, 1e3, 1e7]))
def test_the_proved_allowance_covers_the_error_against_exact_arithmetic(divergence, seed, offset):
    rng = np.random.default_rng(seed)
    old = rng.normal(size=(3, 4)) + offset * rng.normal(size=4)  # Large terms that cancel in the softmax.
    new, row = old + 0.1 * rng.normal(size=old.shape), rng.normal(size=4)
    logits = [
        [sum(Decimal(w) * Decimal(x) for w, x in zip(own, row, strict=True)) for own in weight]
        for weight in (old, new)
    ]
    heads = caba.Head(old, np.zeros(3)), caba.Head(new, np.zeros(3))
    truth = exact(divergence, logits)

    result = caba.gate(*heads, [row], budget=float(truth), grid=1, divergence=divergence)

    assert abs(Decimal(result.worst_kl) - truth) <= result.allowance < 0.01
    assert not result


@pytest.mark.parametrize("divergence", DIVERGENCES)
@given(st.integers(0, 2**32))
@settings(max_examples=20)
def test_a_measured_allowance_covers_noise_of_the_size_that_was_measured(divergence, seed):
    rng = np.random.default_rng(seed)
    before = rng.normal(size=(300, 4))
    after = before + 0.3 * rng.normal(size=before.shape)
    noisy = [side + 1e-3 * rng.normal(size=side.shape) for side in (before, after)]
    compare = Categorical().compare
    errors = [compare("forward-kl", *pair)[0].max() for pair in zip((before, after), noisy, strict=True)]
    noise = np.sqrt(errors).sum() ** 2
    truth, found = compare(divergence, before, after)[0], compare(divergence, *noisy)[0]
    for true, seen in zip(truth, found, strict=True):
        rule = Rule(divergence=divergence)
        assert true <= seen + allowance_for(
            rule, MeasuredRounding(noise), budget=seen, temperature=1, longest=1
        )


@pytest.mark.parametrize(("divergence", "step", "worst"), [(None, 0.5, 0.25), ("chebyshev", 0.75, 0.3)])
def test_executed_actions_are_held_to_a_distance(divergence, step, worst):
    by_step = {k / 4: [np.array([[0.3, -0.4]]) * k / 4] for k in range(1, 5)}
    update = table_update([np.zeros((1, 2))], by_step, output=Actions(), rounding=DistanceRounding(1e-6))

    result = gated(update, Terms(0.31, 0.25, rule=Rule(divergence=divergence)))

    assert (result.step, result.worst_kl) == (step, pytest.approx(worst))
    assert (result.drift.worst[0].choice, result.drift.worst[0].after) == ("1", pytest.approx(-0.4 * step))
    assert "nats" not in result.reason
    assert result.receipt["predicate"]["contract"]["output"] == "actions"


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (Terms(rule=Rule(divergence="total-variation")), "cannot be compared by total-variation"),
        (Terms(temperature=2), "no temperature"),
        (Terms(rule=Rule("bits")), "one class or token"),
        (Terms(continuous=True), "not proved"),
    ],
)
def test_terms_that_do_not_suit_the_outputs_are_refused(terms, message):
    update = table_update([np.zeros((1, 2))], {1.0: [np.ones((1, 2))]}, output=Gaussian())
    with pytest.raises(caba.InputError, match=message):
        decide(update, terms, silent)


@pytest.mark.parametrize(("budget", "entry"), [(5, "new"), (0.05, "older"), (1e-9, None)])
def test_a_list_keeps_its_most_preferred_entry_that_fits(budget, entry):
    sizes = {"new": 2.0, "older": 0.1, "oldest": 1.0}
    steps = Steps(tuple(sizes), facts=lambda step: {"size": sizes[steps.entry(step)]})
    by_step = {step: [np.array([[0, sizes[steps.entry(step)]]])] for step in steps.offered(grid=0.05)}

    result = gated(table_update([np.zeros((1, 2))], by_step, steps=steps), Terms(budget))
    result.save("out")

    assert (result.entry, result.path_facts) == (entry, {"size": sizes[entry or "new"]})
    assert repr(entry or "oldest") in result.reason
    contract = caba.verify("out").receipt["predicate"]["contract"]
    assert (contract["entries"], contract["grid"], contract["path"]) == (list(sizes), None, "table")
