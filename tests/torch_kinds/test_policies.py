"""Stable-Baselines3 models, measured again from the files that the library itself loads."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions

import caba
from tests.retention.language import jitter, stock
from tests.torch_kinds.checks import contract, gates, keeps

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402

SEEN = np.float32(np.random.default_rng(0).normal(size=(50, 4)))
TRUST = {"trust_pickle": True}


def agent(name="PPO", task="Pendulum-v1", change=0.0, *, shift=None):
    environment = make_vec_env(task)
    if shift is not None:
        environment = VecNormalize(environment)
        environment.obs_rms.mean += shift
        environment.obs_rms.var *= 1 + shift
    options = {"buffer_size": 100} if name in ("SAC", "TD3", "DQN") else {}
    with stock():
        model = getattr(sb3, name)(
            "MlpPolicy", environment, seed=0, policy_kwargs={"net_arch": [8]}, **options
        )
    jitter(jitter(model.policy, 0.3, seed=0), change)
    return model


def seen(model):
    return SEEN[:, : model.observation_space.shape[0]]


def reloaded(folder, name="PPO"):
    with stock():
        model = getattr(sb3, name).load(Path(folder, "model.zip"))
    if (file := Path(folder, "vecnormalize.pkl")).exists():
        model._vec_normalize_env = VecNormalize.load(file, make_vec_env("Pendulum-v1"))
    return model


def normalised(model):
    normaliser = model.get_vec_normalize_env()
    return normaliser.normalize_obs(seen(model)) if normaliser else seen(model)


def kls(old, new):
    def law(model):
        tensor = torch.tensor(normalised(model))
        if isinstance(model, sb3.SAC):
            mean, spread, _ = model.actor.get_action_dist_params(tensor)
            return distributions.Normal(mean, spread.exp())
        return model.policy.get_distribution(tensor).distribution

    with torch.no_grad():
        return distributions.kl_divergence(law(old), law(new)).reshape(len(SEEN), -1).sum(1).numpy()


def distances(old, new):
    before, after = (model.predict(normalised(model), deterministic=True)[0] for model in (old, new))
    return np.linalg.norm(before - after, axis=1) if before.ndim > 1 else np.sqrt(2) * (before != after)


@pytest.mark.parametrize(
    ("name", "task", "audit", "measure", "output"),
    [
        ("PPO", "Pendulum-v1", None, kls, "gaussian"),
        ("A2C", "CartPole-v1", None, kls, "categorical"),
        ("SAC", "Pendulum-v1", None, kls, "gaussian"),
        ("PPO", "Pendulum-v1", "actions", distances, "actions"),
        ("TD3", "Pendulum-v1", None, distances, "actions"),
    ],
)
def test_what_ships_has_the_receipts_drift(name, task, audit, measure, output):
    old, new = agent(name, task), agent(name, task, 0.3)
    options = {"audit": audit, "grid": 0.01}
    result = gates(old, new, seen(old), lambda out: measure(old, reloaded(out, name)).max(), **options)
    assert (0 < result.step < 1, result.drift.output) == (True, output)
    assert measure(old, result.model).max() == pytest.approx(result.worst_kl, rel=2e-3)


def test_a_greedy_policy_may_change_no_action():
    old, new = agent("DQN", "CartPole-v1"), agent("DQN", "CartPole-v1", 0.5)
    assert caba.drift(old, new, SEEN).worst_kl == pytest.approx(np.sqrt(2))
    gates(old, new, SEEN, lambda out: distances(old, reloaded(out, "DQN")).max(), grid=0.002)


def test_the_normaliser_alone_can_break_the_budget():
    old, new = agent(shift=0), agent(shift=1)
    assert caba.drift(old, new, seen(old)).worst_kl == pytest.approx(kls(old, new).max(), rel=1e-3)
    result = gates(old, new, seen(old), lambda out: kls(old, reloaded(out)).max())
    assert result.step < 1
    assert pickle.loads(Path("shipped/vecnormalize.pkl").read_bytes()).obs_rms.mean == pytest.approx(
        [result.step] * 3
    )


def test_clipped_actions_hide_what_kl_finds():
    old, new = agent(), agent()
    with torch.no_grad():
        old.policy.action_net.bias += 20
        new.policy.action_net.bias += 30
    assert caba.drift(old, new, seen(old)).worst_kl > 5
    assert caba.drift(old, new, seen(old), audit="actions").worst_kl == 0


def test_files_need_trust_and_their_normaliser(cli):
    for name, model in (("old", agent(shift=0)), ("new", agent(change=0.1, shift=0.1))):
        Path(name).mkdir()
        model._setup_learn(1)
        model.save(f"{name}/agent")
        model.get_vec_normalize_env().save(f"{name}/vec_normalize.pkl")
    np.savez("a.npz", obs=SEEN[:, :3])
    command = ["gate", "old/agent.zip", "new", "--anchors", "a.npz", "--out", "out", "--json"]
    assert "--trust-pickle" in cli(*command).err
    assert cli(*command, "--trust-pickle").status == 0
    Path("new/vec_normalize.pkl").unlink()
    assert "trained behind VecNormalize" in cli(*command, "--trust-pickle").err


@pytest.mark.parametrize("audit", [None, "actions"])
def test_in_a_store(audit):
    old, new = agent(shift=0), agent(change=0.1, shift=0.2)
    store = caba.Store.init(old, retention_only=True, **TRUST)
    contract(**{"audit": audit} if audit else {})
    measure = distances if audit else kls
    keeps(store, seen(old), [new, new], lambda *out: measure(*map(reloaded, out)).max())


def test_gating_leaves_training_as_it_was():
    old, new = agent(), agent(change=0.1)
    state, weights = torch.get_rng_state(), new.policy.parameters_to_vector()
    assert caba.gate(old, new, seen(old)).model is not None
    assert torch.equal(state, torch.get_rng_state())
    assert np.array_equal(weights, new.policy.parameters_to_vector())
