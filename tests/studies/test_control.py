import gymnasium
import numpy as np
import pytest

import caba
from studies.control import __main__ as control
from studies.control import admission, poles

SMALL = poles.Settings(steps=60, demonstrations=200, anchors=50, margin=0.2, episodes=300, audit_episodes=100)


def test_calm_physics_is_stock_cartpole():
    ours, stock = poles.Pole("calm", SMALL), gymnasium.make("CartPole-v1")
    assert np.array_equal(ours.reset(seed=3)[0], stock.reset(seed=3)[0])
    assert all(np.array_equal(ours.step(action)[0], stock.step(action)[0]) for action in (0, 1, 1, 0))


@pytest.mark.parametrize("task", poles.TASKS)
def test_each_physics_needs_its_own_expert(task):
    def success(name):
        settings = poles.Settings()
        return poles.roll(poles.expert(name, settings), task, settings, episodes=50, seed=0).succeeded.mean()

    assert success(task) == 1
    assert task == "calm" or success("calm") < 0.1


@pytest.mark.parametrize("task", poles.TASKS)
def test_the_action_executed_is_the_heads_likelier_one(task):
    random = np.random.default_rng(0)
    head, states = caba.Head(random.normal(size=(1, 25)), [0.3]), random.normal(0, 0.1, (200, 4))
    assert np.array_equal(
        poles.act(poles.gains(head, task), states), head.predict(poles.features(states, task))
    )


def test_the_audit_scores_an_episode_as_the_live_test_does():
    short = poles.Settings(steps=40)
    head, run = caba.Head(np.eye(1, 25, 2), [0.0]), poles.live_run(short)
    live = [run(head, "calm", seed) for seed in range(30)]
    own = poles.gains(head, "calm")
    assert live == [poles.roll(own, "calm", short, episodes=1, seed=seed).succeeded[0] for seed in range(30)]
    assert 0 < sum(live) < 30


def test_live_admission_stops_forgetting_and_lets_replay_through(command, monkeypatch):
    monkeypatch.setattr(control, "Settings", lambda: SMALL)
    arms = {(arm["candidate"], arm["keys"]): arm for arm in command(control, "--seeds", 1)["arms"]}
    assert tuple(arms) == admission.ARMS
    assert arms["plain", "none"]["audit"]["retention_violations"]["count"] > 0
    assert arms["replay", "utility"]["success"]["value"] > 95
    for (_, keys), arm in arms.items():
        if keys in ("utility", "both"):
            assert arm["audit"]["violations"]["count"] == 0
            assert 0 < arm["audit"]["episodes"]["value"] <= SMALL.episodes
        if keys in ("retention", "both"):
            assert max(point["worst_kl"] for point in arm["staged"]) <= SMALL.budget
