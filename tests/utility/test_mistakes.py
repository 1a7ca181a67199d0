"""Tempting ways to get a false pass, each tried on candidates that sit exactly at the margin."""

import numpy as np
import pytest
from scipy import stats

import caba
from caba._admission import betting
from caba._admission.sample import Sample
from tests.utility.scores import at_most, rows, tasks

ALPHA = caba.ErrorAccount().levels(comparisons=1, protected=1).accept
BASELINE = {"a": np.ones(71)}


def at_the_margin(random):
    return {"a": random.random(71) >= 0.05}


@pytest.mark.parametrize(("size", "trials"), [(4, 800), (20, 200)], ids=["candidates", "steps"])
def test_choosing_the_best_on_the_same_evidence(size, trials):
    random = np.random.default_rng(0)
    pools = [[at_the_margin(random) for _ in range(size)] for _ in range(trials)]
    picked = sum(bool(caba.compare(BASELINE, max(pool, key=lambda c: c["a"].sum()))) for pool in pools)
    pooled = sum(bool(caba.compare(BASELINE, *pool)) for pool in pools)
    assert pooled <= at_most(ALPHA, trials) < picked


@pytest.mark.parametrize("top_up", [False, True], ids=["retries", "topping up"])
def test_trying_again(top_up):
    """A union bound needs no independence, so counting each look as an attempt covers both."""
    random, trials = np.random.default_rng(1), 600

    def ever_passes(*, counting):
        scores, account = random.random(2000) >= 0.05, caba.ErrorAccount()
        for look in range(20):
            seen = scores[: 71 + 50 * look] if top_up else scores[100 * look :][:71]
            result = caba.compare({"a": np.ones(len(seen))}, {"a": seen}, account=account)
            if result:
                return True
            account = result.account if counting else account
        return False

    counted, uncounted = (sum(ever_passes(counting=flag) for _ in range(trials)) for flag in (True, False))
    assert counted <= at_most(0.045, trials) < uncounted


def test_a_defer_warns_against_topping_up():
    assert "Rows cannot be added" in caba.compare(*tasks(a=(0, 30, 0))).reason


def test_clusters_counted_as_items():
    # Twenty scenes show no loss a third of the time, when one scene in twenty is lost.
    unchanged = tasks(a=(0, 200, 0))
    assert caba.compare(*unchanged).verdict == "accept"
    for column, settings in (("cluster", {}), ("scene", {"cluster": "scene"})):
        result = caba.compare(*(rows(side, **{column: lambda n: n // 10}) for side in unchanged), **settings)
        assert (result.verdict, result["a"].pairs) == ("defer", 20)


def test_the_live_test_on_a_sorted_file():
    sorted_by_outcome = tasks(a=(100, 780, 120))
    assert betting.log_e_value(Sample.of(np.ones(100)), 0.0) > -np.log(ALPHA)
    assert caba.compare(*sorted_by_outcome, new_task="a").verdict != "accept"
    with pytest.raises(caba.InputError, match="No rule 'betting' for finished results"):
        caba.compare(*sorted_by_outcome, rule="betting")


def test_the_best_bet_in_place_of_the_mixture():
    # The best bet on an unchanged task would pass at 71 pairs.
    test = caba.LiveTest(lambda *_: 1, "old", "new", protected=["a"])
    assert test.run(budget=2 * 89).verdict == "defer"
    assert test.run(budget=2).verdict == "accept"


def test_a_t_test_with_rare_losses():
    random, trials, size = np.random.default_rng(2), 1000, 30
    after = np.where(random.random((trials, size)) < 0.05, 0.0, random.uniform(0.98, 1.0, (trials, size)))
    margin = 0.99 - 0.95 * 0.99
    by_t_test = (
        stats.ttest_1samp(after - 0.99, -margin, axis=1, alternative="greater").pvalue <= ALPHA
    ).sum()
    by_caba = sum(bool(caba.compare({"a": [0.99] * size}, {"a": row}, margin=margin)) for row in after)
    assert by_caba <= at_most(ALPHA, trials) < by_t_test
