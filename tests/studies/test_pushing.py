from itertools import pairwise

import numpy as np
import pytest
from scipy.optimize import minimize

from studies.pushing import __main__ as pushing
from studies.pushing.admission import METHODS, screen, stream
from studies.pushing.world import Settings, World


@pytest.fixture(scope="module")
def world():
    return World(0, Settings())


def test_success_is_that_of_pushing_from_each_reset(world):
    policy = (1 / world.mobility[3] + 0.05, *[0.0] * 10)
    resets = zip(world.bank_mobilities[3], world.bank_distances[3], strict=True)
    landed = [
        abs(mobility * min(policy[0] * distance, 3) - distance) <= 0.06 for mobility, distance in resets
    ]
    assert 0 < world.success(policy, 3) == np.mean(landed) < 1


@pytest.mark.parametrize(
    ("position", "weights", "ridge"),
    [(0, [0, 0, 1], 0.01), (1, [0, 0, 1], 0.1), (2, [0.25, 0.25, 0.5], 1e-4)],
)
def test_candidates_minimise_their_losses(world, position, weights, ridge):
    parent = np.array(world.first_policy())

    def loss(policy):
        errors = (policy[0] + policy[1:4, None]) * world.shown[:3] - world.shown[:3] / world.mobility[
            :3, None
        ]
        return (errors**2).mean(axis=1) @ weights + ridge * ((policy - parent) ** 2).sum()

    found = world.candidates(world.first_policy(), 2)[position]
    assert loss(np.array(found)) <= minimize(loss, parent, tol=1e-12).fun + 1e-12


def test_every_method_meets_the_same_pools_on_the_common_stream(world):
    pools = {tuple(attempt.pool for attempt, _, _ in stream(world, name, "common", 400)) for name in METHODS}
    assert len(pools) == 1


@pytest.mark.parametrize("method", ["clopper-pearson", "gaffke", "live"])
def test_a_closed_loop_lives_with_its_choices_and_its_account(world, method):
    rounds = stream(world, method, "closed-loop", 1200)
    assert {choice.adopted is None for _, choice, _ in rounds} == {True, False}
    for (attempt, choice, policy), (following, _, _) in pairwise(rounds):
        assert policy == (attempt.pool[screen(attempt)[0]] if choice.test else attempt.incumbent)
        assert following.incumbent == following.references[-1] == policy
        assert following.account.unaccepted == attempt.account.unaccepted + (not choice.test)
        assert choice.test.episodes <= 1200
        assert len(choice.test.tasks) == attempt.task + 1


def test_the_rules_rank_as_in_the_paper(command):
    result = command(pushing, "--seeds", 2, "--budget", 2000)
    common, closed = (
        {m: own["2000"] for m, own in result[mode].items()} for mode in ("common", "closed-loop")
    )
    admitted = {method: record["admissions"]["count"] for method, record in common.items()}
    assert (
        admitted["hoeffding"] == admitted["bernstein"] == 0 < admitted["clopper-pearson"] < admitted["gaffke"]
    )
    assert not any(common[rule]["violations"]["count"] for rule in ("clopper-pearson", "gaffke", "live"))
    assert closed["finetune"]["retention_violations"]["value"] > 0.8
    assert closed["finetune"]["forgetting"]["value"] > 30
    assert closed["hoeffding"]["forgetting"]["value"] == 0
    assert closed["replay"]["final_success"]["value"] == 100
    assert result["decisions"] == 2 * 8 * 2 * len(METHODS)


def test_the_default_rule_admits_200_of_the_papers_256_rounds_with_no_violation():
    admitted = []
    for seed in Settings.seeds:
        for attempt, choice, _ in stream(World(seed, Settings()), "gaffke", "common", 2000):
            if choice.adopted is not None:
                admitted.append(attempt.differences(attempt.world.success)[choice.adopted])
    assert len(admitted) >= 200
    assert all(truth[-1] >= 0.05 and truth.min() >= -0.05 for truth in admitted)
