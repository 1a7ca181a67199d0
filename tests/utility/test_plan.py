import numpy as np
import pytest
from scipy import stats

import caba
from caba._admission.power import chance_of_passing
from caba._admission.rules import FILE_RULES
from caba._admission.sample import Sample
from tests.utility.scores import tasks


@pytest.mark.parametrize(
    ("protected", "disagreement", "paired", "gaffke", "live", "floor"),
    [
        (2, 0, 828, 426, 465, 239),
        (2, 0.05, 3564, 1578, 1042, 579),
        (2, 0.2, 12_288, 5076, 3452, 1712),
        (9, 0.05, 17_680, 7540, 4141, 2303),
    ],
)
def test_figures_of_an_independent_prototype(protected, disagreement, paired, gaffke, live, floor):
    plan = caba.plan(protected=protected, disagreement=disagreement, gain=0.2, min_gain=0.05)
    # Power is a sawtooth, and the prototype did not always stop on its first tooth.
    assert 0.97 * paired <= plan.rules["clopper-pearson"].episodes <= paired
    assert 0.97 * gaffke <= plan.rules["gaffke"].episodes <= gaffke
    assert plan.rules["betting"].mean_episodes == pytest.approx(live, rel=0.05)
    assert plan.floor == floor


@pytest.mark.parametrize("rule", FILE_RULES.values(), ids=FILE_RULES)
def test_power_matches_a_sum_over_every_outcome(rule):
    size, law = 60, (0.4, 0.5, 0.1)
    every = [(w, size - w - v, v) for w in range(size + 1) for v in range(size + 1 - w)]
    passing = [
        (w, t, v) for w, t, v in every if rule.passes(Sample.of_outcomes(wins=w, ties=t, losses=v), 0, 0.1)
    ]
    found = chance_of_passing(rule, Sample.of_outcomes(wins=4, ties=5, losses=1), size, 0, 0.1)
    assert found == pytest.approx(stats.multinomial.pmf(passing, size, law).sum(), abs=1e-6)


def test_the_live_plan_matches_live_tests():
    plan = caba.plan(protected=0, disagreement=0.1, gain=0.2).rules["betting"]

    def run(policy, _task, seed):
        return seed % 100 < 25 if policy == "new" else seed % 100 >= 95

    tests = (caba.LiveTest(run, "old", "new", new_task="a", seed=seed) for seed in range(300))
    results = [test.run(budget=plan.episodes) for test in tests]
    assert np.mean([bool(result) for result in results]) == pytest.approx(0.8, abs=0.07)
    assert np.mean([result.episodes for result in results]) == pytest.approx(plan.mean_episodes, rel=0.1)


def test_what_a_budget_can_decide():
    plan = caba.plan(protected=3, disagreement=0, budget=20_000)
    assert {name: rule.power_at_budget for name, rule in plan.rules.items() if not rule.feasible} == {
        "hoeffding": 0
    }
    assert [caba.plan(protected=3, budget=b).rules["gaffke"].feasible for b in (425, 426)] == [False, True]
    assert "too small even with no noise" in caba.plan(protected=3, budget=200).reason


@pytest.mark.parametrize("settings", [{"gain": 0.05, "min_gain": 0.05}, {"margin": 0}, {"gain": 0}])
def test_a_difference_at_its_threshold_cannot_be_certified(settings):
    plan = caba.plan(**settings)
    assert {rule.episodes for rule in plan.rules.values()} == {plan.floor} == {None}
    assert "No budget" in plan.reason


def test_a_pilot_gives_its_rates():
    piloted = caba.plan(
        pilot=tasks(a=(5, 190, 5), b=(1, 38, 1), new=(9, 30, 1)), new_task="new", min_gain=0.05
    )
    assert piloted.rules["gaffke"].episodes == 1578


def test_a_real_valued_pilot_reaches_its_power():
    random = np.random.default_rng(0)
    scores = np.clip(random.normal(0.5, 0.15, 2000), 0, 1)
    plan = caba.plan(pilot=({"a": [0.5] * 2000}, {"a": scores}), margin=0.02)
    pairs = plan.rules["gaffke"].pairs
    retries = [
        caba.compare({"a": [0.5] * pairs}, {"a": random.choice(scores, pairs)}, margin=0.02)
        for _ in range(400)
    ]
    assert np.mean([bool(result) for result in retries]) == pytest.approx(0.8, abs=0.07)
    assert "clopper-pearson" not in plan.rules


def test_an_account_limits_the_rules_to_its_schedule():
    assert list(caba.plan(account=caba.ErrorAccount().opened()).rules) == ["gaffke", "betting"]
    assert "gaffke" not in caba.plan(account=caba.ErrorAccount().opened("paper")).rules


@pytest.mark.parametrize(
    "settings",
    [
        {"protected": 0},
        {"protected": 10**9},
        {"disagreement": 5},
        {"disagreement": float("nan")},
        {"gain": 0.6, "disagreement": 0.6},
        {"min_gain": 0.1},
        {"power": 80},
        {"budget": -1},
        {"new_task": "a"},
        {"margin": {"a": 0.1}},
        {"pilot": tasks(a=(1, 1, 1)), "gain": 0.1},
    ],
)
def test_impossible_settings(settings):
    with pytest.raises(caba.InputError):
        caba.plan(**settings)
