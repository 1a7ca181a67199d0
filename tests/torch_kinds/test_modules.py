"""Plain torch modules, and lists of checkpoints."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributions, nn

import caba
from tests.retention.language import jitter, plain_kl
from tests.torch_kinds.checks import contract, gates, keeps

ROWS = np.float32(np.random.default_rng(0).normal(size=(60, 4)))
CODE = """from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.outer(self.inner(x).tanh())
"""


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.memory, self.head = (
            nn.Embedding(9, 6),
            nn.GRU(6, 6, batch_first=True),
            nn.Linear(6, 9),
        )
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return distributions.Categorical(logits=self.head(self.memory(self.embed(tokens))[0]))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Linear(4, 2), nn.Parameter(torch.zeros(2))
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        return distributions.Independent(
            distributions.Normal(self.mean(x - self.centre), self.spread.exp()), 1
        )


def perceptron(*more):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3), *more)


def images():
    return nn.Sequential(nn.Conv2d(1, 3, 2), nn.Flatten(), nn.Linear(3, 4))


def pair(build, change=0.3):
    torch.manual_seed(0)
    old = build()
    new = jitter(copy.deepcopy(old), change)
    for buffer in new.buffers():
        buffer += 0.3 if buffer.is_floating_point() else 7
    return old, new


def reloaded(build, folder):
    module = build()
    module.load_state_dict(load_file(Path(folder, "model.safetensors")))
    return module


def drift(old, new, rows=ROWS, read=lambda found: found):
    with torch.no_grad():
        before, after = (read(copy.deepcopy(m).float().eval()(torch.tensor(rows))) for m in (old, new))
    if isinstance(before, distributions.Distribution):
        return float(distributions.kl_divergence(before, after).max())
    return float(plain_kl(before.double(), after.double()).max())


CASES = {
    "batch norm and dropout": (perceptron, ROWS, lambda x: x),
    "bfloat16": (lambda: perceptron().bfloat16(), ROWS, lambda x: x),
    "a softmax at the end": (lambda: perceptron(nn.Softmax(1)), ROWS, torch.log),
    "one logit": (lambda: perceptron(nn.Linear(3, 1)), ROWS, lambda x: torch.cat([0 * x, x], 1)),
    "several labels": (
        lambda: perceptron(nn.Sigmoid()),
        ROWS,
        lambda x: distributions.Independent(distributions.Bernoulli(x.double()), 1),
    ),
    "images": (images, ROWS.reshape(-1, 1, 2, 2), lambda x: x),
    "tied and recurrent": (Recurrent, np.int64(abs(ROWS) * 2), lambda x: x),
    "a Gaussian policy": (Actor, ROWS, lambda x: x),
}


@pytest.mark.parametrize("case", CASES)
def test_what_ships_has_the_receipts_drift(case):
    build, rows, read = CASES[case]
    old, new = pair(build)
    untouched = copy.deepcopy(new.state_dict())

    result = gates(old, new, rows, lambda out: drift(old, reloaded(build, out), rows, read))

    assert (0 < result.step < 1, result.path) == (True, "weights")
    for model in (result.model, caba.load("shipped")):
        assert drift(old, model, rows, read) == pytest.approx(result.worst_kl, rel=2e-3)
    assert caba.drift(old, new, rows).worst_kl == pytest.approx(drift(old, new, rows, read), rel=2e-3)
    assert new.training
    torch.testing.assert_close(new.state_dict(), untouched, rtol=0, atol=0)


@pytest.mark.parametrize("build", [perceptron, Actor])
def test_in_a_store(build):
    old, new = pair(build)
    store = caba.Store.init(old, retention_only=True)
    keeps(
        store,
        ROWS,
        [new, [jitter(copy.deepcopy(old), 2), old]],
        lambda *out: drift(*(reloaded(build, o) for o in out)),
    )


def test_checkpoints_on_the_command_line(cli):
    Path("tiny_net.py").write_text(CODE)
    exec(CODE, space := {})
    build, names = space["Net"], {0: "old", 1: "late", 0.3: "middle", 0.03: "early", 0.01: "first"}
    for change, name in names.items():
        save_file(pair(build, change)[1].state_dict(), f"{name}.safetensors")
    np.save("a.npy", ROWS)
    files, old = [f"{name}.safetensors" for name in names.values()], pair(build)[0]
    command = ["gate", *files, "--anchors", "a.npy", "--out", "out", "--json"]

    assert "--architecture" in cli(*command).err
    found = cli(*command, "--architecture", "tiny_net.py:Net").json

    assert found["entry"] == "early.safetensors"
    assert found["worst_kl"] == pytest.approx(drift(old, reloaded(build, "out")), rel=1e-3)
    assert drift(*pair(build, 0.3)) > 0.05
    assert cli("init", files[0], "--retention-only").status == 0
    contract(architecture="tiny_net.py:Net")
    assert "--trust-pickle" in cli("anchors", "add", "a.npy").err
    assert cli("anchors", "add", "a.npy", "--trust-pickle").status == 0
    assert cli("propose", *files[1:], "--trust-pickle", "--json").json["worst_kl"] == found["worst_kl"]


def test_a_pickle_needs_trust():
    old, new = pair(perceptron)
    torch.save(old, "old.pt")
    torch.save(new, "new.pt")
    with pytest.raises(caba.InputError, match="--trust-pickle"):
        caba.gate("old.pt", "new.pt", ROWS)
    gates(
        "old.pt",
        "new.pt",
        ROWS,
        lambda out: drift(old, torch.load(f"{out}/model.pt", weights_only=False)),
        trust_pickle=True,
    )


def test_equal_shapes_with_another_activation_are_mixed_and_not_interpolated():
    old, new = pair(perceptron)
    new[2] = nn.Tanh()

    def measure(out):
        with torch.no_grad():
            before = old.eval()(torch.tensor(ROWS)).double()
        return float(plain_kl(before, torch.tensor(caba.load(out).predict_proba(ROWS)).log()).max())

    assert gates(old, new, ROWS, measure).path == "mixture"


def test_flattened_logits_pass_only_at_the_wrong_temperature():
    old, new = pair(perceptron, 1)
    served, flat = (caba.drift(old, new, ROWS, temperature=t) for t in (1, 1000))
    assert flat.worst_kl < 0.05 < served.worst_kl
    assert flat.flips == served.flips > 0


class Wrapped(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(4, 3), ending

    def forward(self, x):
        return self.ending(self.layer(x))


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda x: x + torch.randn_like(x), "changes by"),
        (lambda x: x - x.mean(0), "rest of the batch"),
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), "look like probabilities"),
        (lambda x: (x, x.exp()), "cannot tell what it predicts"),
        (lambda x: x.argmax(1), "returns logits"),
    ],
)
def test_outputs_that_would_hide_drift_are_refused(ending, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.gate(*pair(lambda: Wrapped(ending)), ROWS)
