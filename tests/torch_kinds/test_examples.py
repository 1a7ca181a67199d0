"""The scripts in examples/, and plain modules in live episodes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import caba
from tests.retention.language import make_model, save_model, stock
from tests.torch_kinds.test_modules import Actor


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))

    return run


def test_the_gated_image_classifier_learns_and_keeps_the_old_digits(example):
    found = example("image_classifier")
    old, new = (found["accuracies"][name] for name in ("current", "careful, gated"))
    assert new[0] > old[0] - 0.02
    assert new[1] > old[1] + 0.1


def test_the_gymnasium_policy_reaches_live_episodes(example):
    pytest.importorskip("stable_baselines3")
    assert example("gymnasium_policy", 256)["outcome"].utility.episodes > 0


def test_the_prompt_change_measures_every_wording(example):
    with stock():
        result = example("prompt_change", save_model(make_model(), "tiny"))["result"]
    assert len({found.kl for found in result.trace}) == 3


def test_a_module_executes_its_clipped_mean():
    pytest.importorskip("gymnasium")
    torch.manual_seed(0)
    actor, run = Actor(), caba.GymnasiumRun(max_steps=20)
    actor.mean, actor.spread, actor.centre = (
        torch.nn.Linear(3, 1),
        torch.nn.Parameter(torch.zeros(1)),
        torch.ones(3),
    )

    def by_hand(seen):
        return np.clip(actor.mean(torch.tensor(seen) - 1).detach().numpy(), -2, 2)

    assert run(actor, "Pendulum-v1", 1) == pytest.approx(run(by_hand, "Pendulum-v1", 1))
