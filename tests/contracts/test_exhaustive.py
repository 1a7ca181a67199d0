import json
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from caba._progress import silent
from caba._receipts.checks import open_receipt
from caba._retention.rules import Rule
from caba._workflow.gate import gate_result
from caba._workflow.retention import Reference, decide
from caba._workflow.terms import Terms
from tests.contracts.plain import CONTRACTS, DIVERGENCES, figure
from tests.contracts.tables import table_update

STEPS = [1.0, 0.8, 0.6, 0.4, 0.2]


def moved(rng, rows, size, faults=0.0):
    """Logits with noise, and here and there a choice ruled out or a NaN."""
    after = [own + size * rng.exponential() * rng.normal(size=own.shape) for own in rows]
    for own in after:
        if rng.random() < faults:
            own[-1, rng.integers(3)] = rng.choice([-np.inf, np.nan])
    return after


@pytest.mark.parametrize("contract", CONTRACTS)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    divergence=st.sampled_from(list(DIVERGENCES)),
    tagged=st.booleans(),
    pinned=st.sampled_from([None, "current", "older"]),
)
def test_every_contract_keeps_the_step_that_exhaustive_search_does(
    contract, seed, divergence, tagged, pinned
):
    rng = np.random.default_rng(seed)
    count, numbers = int(rng.integers(7, 13)), CONTRACTS[contract]
    current = [rng.normal(size=(rng.integers(1, 4), 3)) for _ in range(count)]
    labels = [
        np.where(rng.random(len(own)) < 0.7, own.argmax(1), rng.integers(-1, 3, len(own))) for own in current
    ]
    tags = ["a" if tagged and n % 2 else "b" for n in range(count)]
    by_step = {step: moved(rng, current, rng.choice([0.03, 0.15, 0.4, 1.5]), 0.03) for step in STEPS}
    older, some = current if pinned == "current" else moved(rng, current, 0.1), list(range(2, count))
    budgets = {"b": 0.047, "a": 0.021}
    groups = [(current, range(count), 1), *([(older, some, 2)] if pinned else [])]

    def excess(step):
        return [
            figure(contract, divergence, own, **numbers) - scale * budget
            for start, anchors, scale in groups
            for tag, budget in budgets.items()
            if (
                own := [
                    list(zip(start[n], by_step[step][n], labels[n], strict=True))
                    for n in anchors
                    if tags[n] == tag
                ]
            )
        ]

    figures = {step: excess(step) for step in STEPS}
    assume(not any(abs(each) < 1e-5 for own in figures.values() for each in own))
    expected = max((step for step, own in figures.items() if all(each <= 0 for each in own)), default=0)
    update = table_update(current, by_step, batch=int(rng.integers(1, 6)), tags=tags, labels=labels)
    rule = Rule(contract, divergence, **numbers)
    terms = Terms(0.047, 0.2, trace=not seed % 3, rule=rule, tag_budgets={"a": 0.021} if tagged else {})

    decision = decide(
        update, terms, silent, [Reference("v0", older, np.array(some), 0.094)] if pinned else []
    )

    assert decision.outcome.step == expected
    found = [each.score - each.limit.budget for each in decision.standings]
    assert found == pytest.approx(figures[expected or 1.0], abs=1e-7, nan_ok=True)
    assert list(decision.outcome.witnesses) == [step for step in STEPS if step > expected]
    for step, witness in decision.outcome.witnesses.items():
        assert not witness.fits
        assert not witness.score - witness.limit.budget > np.max(figures[step]) + 1e-7
    for step, point in decision.curve.items():
        assert point.fits == all(each <= 0 for each in figures[step][: 1 + tagged])
    assert_checks_out(gate_result(decision, update, terms).receipt)


def assert_checks_out(statement):
    assert open_receipt(json.dumps(statement).encode()).record.step == statement["predicate"]["step"]


@pytest.mark.parametrize("contract", CONTRACTS)
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_one_nan_refutes_a_step_under_any_contract(contract, divergence):
    current = [np.array([[2.0, 0.0, 1.0], [0.0, 1.0, 3.0]]) for _ in range(20)]
    broken = [own + 1e-3 for own in current]
    broken[13][1, 0] = math.nan
    update = table_update(current, {1.0: broken}, labels=[np.array([1, 1])] * 20)
    terms = Terms(0.6, grid=1, rule=Rule(contract, divergence, **CONTRACTS[contract]))

    outcome = decide(update, terms, silent).outcome

    assert (outcome.step, outcome.witnesses[1.0].anchor, outcome.witnesses[1.0].position) == (0, 13, 1)


@pytest.mark.parametrize(
    ("rule", "most"),
    [
        (Rule("anchor-mean"), 0.2),
        (Rule("anchor-sum"), 0.2),
        (Rule("violations", violations=5), 0.3),
        (Rule("quantile", quantile=0.98), 0.3),
        (Rule("free-corrections"), 0.2),
        (Rule("mean"), 0.5),
    ],
)
def test_a_refuted_step_costs_a_part_of_a_pass(rule, most):
    rng = np.random.default_rng(0)
    current, move = rng.normal(size=(2, 400, 1, 3))
    by_step = {k / 10: list(current + 0.3 * k * move) for k in range(10, 0, -1)}
    update = table_update(list(current), by_step, batch=8, labels=[np.array([0])] * 400)

    outcome = decide(update, Terms(0.3, 0.1, rule=rule), silent).outcome

    assert len(outcome.witnesses) >= 4
    assert np.mean([update.path.tables[step].read for step in outcome.witnesses]) < most * 400


def test_an_infinite_gain_on_one_anchor_does_not_pay_for_the_others():
    current = [np.array([[0.0, -np.inf]]), np.array([[0.0, 5.0]])]
    update = table_update(
        current, {1.0: [np.zeros((1, 2)), np.array([[5.0, 0.0]])]}, labels=[np.array([1])] * 2
    )
    assert decide(update, Terms(1, grid=1, rule=Rule("bits")), silent).outcome.step == 0


def test_a_tie_with_the_label_is_not_counted_as_a_match():
    update = table_update([np.array([[1.0, 0.0]])], {1.0: [np.array([[1e-14, 0.0]])]}, labels=[np.array([0])])
    assert decide(update, Terms(0.5, grid=1, rule=Rule("exact-match")), silent).outcome.step == 0


def test_a_rise_in_the_label_does_not_excuse_a_broken_answer():
    before, after = np.log([[0.4, 0.3, 0.3]]), np.log([[0.41, 0.58, 0.01]])
    update = table_update([before], {1.0: [after]}, labels=[np.array([0])])
    decision = decide(update, Terms(grid=1, rule=Rule("free-corrections")), silent)
    assert (decision.outcome.step, decision.drift.broken) == (0, 1)
