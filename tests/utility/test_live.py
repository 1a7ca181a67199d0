import json
import os
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import gymnasium
import numpy as np
import pytest

import caba
from tests.utility.scores import at_most

OLD, NEW = {"walk": 0.9, "climb": 0.2}, {"walk": 0.9, "climb": 0.6}


def run(policy, task, seed):
    return seed / 2**31 < policy[task]


def live(run=run, candidate=NEW, **settings):
    return caba.LiveTest(
        run, OLD, candidate, **{"protected": ["walk"], "new_task": "climb", "seed": 0} | settings
    )


def plain_stop(differences, q, level):
    """The first pair at which the mixture, multiplied out, reaches 1/level."""
    bets = np.array([0.02, 0.05, *np.arange(1, 11) / 10])
    wealth = np.cumprod(1 - bets + bets * (1 + differences[:, None]) / (1 + q), axis=0)
    return int(np.argmax(wealth @ [0.02, 0.02, *[0.08] * 9, 0.24] >= 1 / level)) + 1


def test_each_task_stops_where_the_plain_formula_does():
    calls = []
    result = live(lambda *call: calls.append(call) or run(*call)).run(budget=10_000)
    assert (result.verdict, result["walk"].pairs, result.episodes) == ("accept", 90, len(calls))
    climbs = np.array([run(*call) for call in calls if call[1] == "climb"], dtype=float)
    assert result["climb"].pairs == plain_stop(climbs[1::2] - climbs[::2], 0.0, result.levels.accept) < 90
    assert [call[1:] for call in calls[::2]] == [call[1:] for call in calls[1::2]]
    assert result["climb"].lower >= 0


def test_a_harmful_candidate_is_rejected_early():
    result = live(candidate={"walk": 0.3, "climb": 0.6}).run(budget=10_000)
    assert (result.verdict, result["walk"].status, result.account.unaccepted) == ("reject", "fail", 1)
    assert result.episodes < 200


@pytest.mark.parametrize(
    "difference",
    [lambda u: -(u < 0.05), lambda u: (u > 0.85) - (u < 0.2), lambda u: 1.5 * u - 0.8],
    ids=["rare losses", "noisy", "real"],
)
def test_false_accepts_at_the_margin(difference):
    def score(side, _task, seed):
        return max(side * difference(seed / 2**31), 0)

    trials = 300
    tests = (caba.LiveTest(score, -1, 1, protected=["a"], delta=0.3, seed=seed) for seed in range(trials))
    results = [test.run(budget=500) for test in tests]
    assert 0 < sum(map(bool, results)) <= at_most(results[0].levels.accept, trials)


def test_the_budget_is_kept_and_a_defer_resumes_for_free():
    whole, test = live().run(budget=10_000), live()
    first = test.run(budget=61)
    assert (first.verdict, first.episodes, first.account.unaccepted) == ("defer", 60, 1)
    assert "resume with a budget" in first.reason
    restored = live(resume=json.loads(json.dumps(test.state(), allow_nan=False)), seed=None)
    for resumed in (test, restored):
        assert resumed.run(budget=10_000).to_dict() == whole.to_dict()
    assert test.run(budget=10_000).episodes == whole.episodes
    with pytest.raises(caba.InputError, match="fixed before the first episode"):
        live(resume=test.state(), margin=0.2)


def test_no_budget_defers():
    result = live().run(budget=1)
    assert (result.verdict, result.to_dict()["tasks"][0]["lower"]) == ("defer", -1)


def test_pausing_and_interrupting():
    test = live()
    assert test.run(budget=1000, progress=lambda _, done, __: done == 20 and test.pause()).episodes == 20

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        test.run(budget=1000, parallel=3, progress=interrupt)
    assert test.run(budget=1000).to_dict() == live().run(budget=1000).to_dict()


def test_retries_draw_fresh_seeds():
    seeds = [
        live(**settings).run(budget=100)["climb"].won for settings in ({}, {"attempt": 2}, {"seed": None})
    ]
    assert len(set().union(*seeds)) == sum(map(len, seeds)) > 0


class LastFirst(Executor):
    """Finishes each batch of episodes in reverse."""

    def __init__(self):
        self.queue = []

    def submit(self, function, *arguments):
        future = Future()
        self.queue.append((future, partial(function, *arguments)))
        future.result = partial(self.finish, future)
        return future

    def finish(self, wanted):
        while self.queue:
            future, work = self.queue.pop()
            future.set_result(work())
        return Future.result(wanted)


@pytest.mark.parametrize("executor", [LastFirst, partial(ThreadPoolExecutor, 4)])
def test_pairs_count_in_launch_order(executor):
    serial, parallel = live(), live()
    serial.run(budget=1000)
    with executor() as pool:
        assert parallel.run(budget=1000, executor=pool, parallel=8).verdict == "accept"
    for alone, together in zip(serial.state()["scores"], parallel.state()["scores"], strict=True):
        assert together[: len(alone)] == alone
        assert len(together) < len(alone) + 8


def crashing(side):
    def play(policy, task, seed):
        if policy is side:
            raise OSError("no robot")
        return run(policy, task, seed)

    return play


def test_no_failure_helps_the_candidate():
    for side in (OLD, NEW):
        result = live(crashing(side), min_gain=0.05).run(budget=1000)
        assert result.verdict == "reject"
        assert len(result.failures) == result.episodes // 2
        assert "OSError: no robot" in result.reason
    for settings in ({"lower_is_better": True}, {"clip": 0.5, "margin": 0.05}):
        result = live(crashing(OLD), **settings).run(budget=100)
        assert not any(
            task["wins"] for task in json.loads(json.dumps(result.to_dict(), allow_nan=False))["tasks"]
        )


@pytest.mark.parametrize(("rule", "score"), [("worst", 0.0), (0.25, 0.25)])
def test_a_declared_failure_score(rule, score):
    assert live(crashing(OLD), on_failure=rule).run(budget=20)["walk"].mean_scores[0] == score


@pytest.mark.parametrize("workers", [0, 3])
def test_a_hung_episode_is_scored(workers):
    release = threading.Event()

    def play(policy, *_):
        return release.wait() if policy is NEW else 1

    with ThreadPoolExecutor(workers or 1) as pool:
        result = live(play, timeout=0.2).run(budget=2, executor=pool if workers else None)
        release.set()
    assert (result["climb"].losses, len(result.failures)) == (1, 1)
    assert "no result after 0.2 s" in result.reason


def test_stuck_workers_stop_the_test_without_scoring_what_never_ran():
    release, test = threading.Event(), live(timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait)
        with pytest.raises(caba.InputError, match="stuck or busy"):
            test.run(budget=2, executor=pool)
        release.set()
    assert test.result.episodes == 0


def test_a_hang_that_blocks_the_only_worker_is_still_counted():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = live(lambda *_: release.wait(), timeout=0.05).run(budget=2, executor=pool)
        release.set()
    assert (result["climb"].losses, len(result.failures)) == (1, 2)


def dying(policy, task, seed):
    return os._exit(1) if policy == NEW else run(policy, task, seed)


def test_processes():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert live().run(budget=1000, executor=pool).verdict == "accept"
        with pytest.raises(caba.InputError, match="picklable"):
            live(lambda *_: 1).run(budget=2, executor=pool)
        test = live(dying)
        with pytest.raises(caba.InputError, match="Resume with a new one"):
            test.run(budget=1000, executor=pool, parallel=1)
    assert "its worker died" in test.result.failures[0]


@pytest.mark.parametrize("score", [2, float("nan"), None, "1"])
def test_a_score_out_of_range_voids_the_attempt(score):
    scores = iter([score, *[1] * 1000])
    test = live(lambda *_: next(scores))
    for attempt in (lambda: test, lambda: test, lambda: live(resume=test.state())):
        with pytest.raises(caba.InputError, match="must give a number from 0 to 1"):
            attempt().run(budget=1000)


def test_leftover_budget_promotes():
    test = live(candidate={"walk": 0.95, "climb": 0.6}, protected={"walk": OLD})
    assert test.run(budget=5000).promoted == ()
    result = test.run(budget=5000, promote=True)
    assert result.next_references({"walk": "v0"}, "v1") == {"walk": "v1", "climb": "v1"}
    assert result.episodes < 5000


def test_protected_tasks_face_their_references():
    assert (
        live(protected={"walk": {"walk": 1.0}}, candidate={"walk": 0.8, "climb": 0.6})
        .run(budget=5000)
        .verdict
        == "reject"
    )
    assert (
        live(protected={"walk": {"walk": 0.8}}, candidate={"walk": 0.8, "climb": 0.6})
        .run(budget=5000)
        .verdict
        == "accept"
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"protected": [], "new_task": None},
        {"on_failure": "drop"},
        {"on_failure": 2},
        {"on_failure": "worst", "clip": 1, "margin": 0.1},
        {"timeout": 0},
        {"seed": -1},
        {"margin": {"swim": 0.1}},
    ],
)
def test_impossible_settings(settings):
    with pytest.raises(caba.InputError):
        live(**settings)


class Balancer:
    def predict(self, observation, deterministic):
        return int(observation[2] + observation[3] > 0 and deterministic), None


def test_gymnasium_returns():
    play = caba.GymnasiumRun({"pole": "CartPole-v1"}, max_steps=50)
    environment = gymnasium.make("CartPole-v1")
    environment.reset(seed=7)
    steps = next(n for n in range(1, 50) if environment.step(0)[2])
    assert (play(lambda _: 0, "pole", 7), play(Balancer(), "CartPole-v1", 7)) == (steps, 50)
    result = caba.LiveTest(play, lambda _: 0, Balancer(), new_task="pole", score_range=(0, 50)).run(
        budget=100
    )
    assert result.verdict == "accept"


def test_gymnasium_success_and_misuse():
    class Upright(gymnasium.Wrapper):
        def step(self, action):
            *step, _ = self.env.step(action)
            return *step, {"is_success": step[3]}

    play = caba.GymnasiumRun(
        {"a": lambda: Upright(gymnasium.make("CartPole-v1", max_episode_steps=30))}, "success"
    )
    assert (play(lambda _: 0, "a", 1), play(Balancer(), "a", 1)) == (0, 1)
    assert (
        caba.GymnasiumRun(score=lambda total, _: total / 100, max_steps=20)(Balancer(), "CartPole-v1", 1)
        == 0.2
    )
    for task, message in (("CartPole-v1", "neither is_success"), ("Nothing-v0", "cannot make")):
        with pytest.raises(caba.InputError, match=message):
            caba.LiveTest(play, lambda _: 0, lambda _: 0, protected=[task]).run(budget=2)
