import math

import numpy as np
import pytest

import caba
from tests.utility.scores import at_most, tasks


def test_levels():
    levels = caba.ErrorAccount(attempts=4, unaccepted=1).levels(comparisons=10, protected=8)
    assert levels.accept == pytest.approx(0.045 * 6 / (math.pi**2 * 4))
    assert levels.promote == pytest.approx(0.005 * 6 / (math.pi**2 * 25) / 8)
    assert levels.reject == pytest.approx(0.005)


def test_an_endless_stream_spends_delta():
    account, spent = caba.ErrorAccount(), 0.0
    for _ in range(5000):
        levels = account.levels(comparisons=4, protected=3)
        spent += levels.accept + 3 * levels.promote
        account = account.opened()
    assert 0.0499 < spent <= 0.05


def test_only_a_lone_acceptance_is_free():
    good, bad, unsure = tasks(a=(0, 200, 0)), tasks(a=(0, 100, 100)), tasks(a=(0, 5, 0))
    account, seen = caba.ErrorAccount(), []
    for results in (good, bad, unsure, good, (*good, good[1])):
        account = caba.compare(*results, account=account).account
        seen.append((account.attempts, account.unaccepted))
    assert seen == [(1, 0), (2, 1), (3, 2), (4, 2), (5, 3)]


def test_schedules_cannot_mix():
    results = tasks(a=(0, 200, 0))
    with pytest.raises(caba.InputError, match="spend delta twice"):
        caba.compare(*results, rule="hoeffding", account=caba.compare(*results).account)


@pytest.mark.parametrize("fields", [{"delta": 0}, {"delta": 0.9}, {"delta": math.nan}, {"unaccepted": 1}])
def test_impossible_accounts(fields):
    with pytest.raises(caba.InputError):
        caba.ErrorAccount(**fields)


def test_a_long_adaptive_stream_stays_within_delta():
    """Bad candidates come with just enough pairs, and good ones between them earn free acceptances."""
    random, streams, delta, margin = np.random.default_rng(0), 300, 0.2, 0.2

    def errs(*, keeps_account):
        account = caba.ErrorAccount(delta=delta)
        for attempt in range(40):
            level = account.levels(comparisons=1, protected=1).accept
            pairs, bad = math.ceil(math.log(level) / math.log(1 - margin)), attempt % 3 != 2
            scores = random.random(pairs) >= (margin + 1e-9) * bad
            result = caba.compare({"a": np.ones(pairs)}, {"a": scores}, margin=margin, account=account)
            if bad and result.verdict == "accept":
                return True
            account = result.account if keeps_account else account
        return False

    assert 20 < sum(errs(keeps_account=True) for _ in range(streams)) <= at_most(0.9 * delta, streams)
    assert sum(errs(keeps_account=False) for _ in range(streams)) > streams / 2


def test_false_promotions_stay_within_their_level():
    random, trials = np.random.default_rng(1), 2000
    before, promoted = np.tile([0, 1], 100), 0
    for _ in range(trials):
        result = caba.compare({"a": before}, {"a": random.random(200) < 0.5}, margin=0.5, delta=0.5)
        promoted += len(result.promoted)
    assert 0 < promoted <= at_most(result.levels.promote, trials)


def test_references_move_only_when_certified():
    references = {"same": "v0", "better": "v0"}
    results = tasks(same=(0, 200, 0), better=(30, 170, 0), new=(50, 150, 0))
    accepted = caba.compare(*results, new_task="new")
    assert accepted.next_references(references, "v1") == {"same": "v0", "better": "v1", "new": "v1"}
    refused = caba.compare(*results, new_task="new", min_gain=0.5)
    assert (refused.promoted, refused.next_references(references, "v1")) == ((), references)


def test_losing_a_little_at_every_update_is_stopped_by_the_reference():
    versions = [{"a": np.arange(5000) >= 200 * step} for step in range(3)]
    assert caba.compare(versions[1], versions[2]).verdict == "accept"
    assert caba.compare(versions[1], versions[2], references=versions[0]).verdict == "reject"


@pytest.mark.parametrize("form", [dict, lambda scores: {t: dict(enumerate(s)) for t, s in scores.items()}])
def test_a_new_task_with_a_reference_faces_both(form):
    reference, serving, candidate = (form({"a": np.arange(1000) < solved}) for solved in (900, 300, 600))
    result = caba.compare(serving, candidate, references=reference, new_task="a")
    found = [(task.role, task.claim.against, task.status) for task in result.tasks]
    assert found == [("new", "baseline", "pass"), ("protected", "reference", "fail")]
