"""Train a Stable-Baselines3 policy further, gate the update, and test what ships on live episodes.

    python examples/gymnasium_policy.py [STEPS]

Needs the extra `sb3`.
"""

import sys
import tempfile

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import caba

TASK, STEPS = "CartPole-v1", int(sys.argv[1]) if sys.argv[1:] else 8192


def observations(model, seeds):
    """What the policy sees in episodes that no training uses, before it is normalised."""
    environment, seen = gymnasium.make(TASK), []
    for seed in seeds:
        observation, over = environment.reset(seed=seed)[0], False
        while not over:
            seen.append(observation)
            action, _ = model.predict(model.get_vec_normalize_env().normalize_obs(observation))
            observation, _, fell, timed_out, _ = environment.step(action)
            over = fell or timed_out
    return np.array(seen)


model = PPO("MlpPolicy", VecNormalize(make_vec_env(TASK, 8)), n_steps=32, batch_size=256, seed=0).learn(256)

with tempfile.TemporaryDirectory() as folder:
    # The store copies the model and its normaliser, so this object is free to go on learning.
    store = caba.Store.init(model, folder, budget=0.2, key=f"{folder}/key.pem", trust_pickle=True)
    store.add_anchors(observations(model, range(1000, 1020)))
    store.add_task("balance", pending=True, score_range=(0, 500), margin=25)

    model.learn(STEPS, reset_num_timesteps=False)

    outcome = store.propose(model, new_task="balance", live=True)
    print(f"{outcome.verdict}: {outcome.reason}")
    if outcome.verdict == "staged":
        outcome = store.admit_live(caba.GymnasiumRun({"balance": TASK}), budget=200)
        print(f"{outcome.verdict}: {outcome.reason}")
    print("Serving version", store.status()["version"])
