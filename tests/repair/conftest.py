from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import caba


@pytest.fixture
def sensor(tmp_path):
    """Old rows follow the first feature. New rows, far along the last, follow the second."""
    rng = np.random.default_rng(0)

    def rows(count, *, new):
        features = rng.normal(size=(count, 4)) * ([0.4, 1, 1, 0.05] if new else [1, 0.03, 1, 0.05])
        return features + np.array([0, 0, 0, 2 * new]), (features[:, int(new)] > 0).astype(int)

    found = SimpleNamespace(
        current=caba.Head(np.float32([[-2, 0, 0, 0], [2, 0, 0, 0]]), np.float32([0, 0])),
        candidate=caba.Head(np.float32([[0, -3, 1, 0], [0, 3, 0, 0]]), np.float32([0, 0])),
        out=tmp_path / "out",
    )
    (found.task, found.task_labels), (found.old, found.old_labels) = rows(300, new=True), rows(300, new=False)
    (found.test, found.test_labels), (found.anchors, _) = rows(300, new=True), rows(40, new=False)
    for name in ("current", "candidate"):
        head = getattr(found, name)
        np.savez(tmp_path / f"{name}.npz", weight=head.weight, bias=head.bias)
    np.savez(tmp_path / "task.npz", features=found.task, label=found.task_labels)
    np.save(tmp_path / "old.npy", found.old)
    found.data = ["--task", tmp_path / "task.npz", "--rehearsal", tmp_path / "old.npy"]
    found.command = ["repair", tmp_path / "current.npz", tmp_path / "candidate.npz", *found.data]
    found.command += ["--out", found.out]
    return found


@pytest.fixture
def recipe(monkeypatch):
    """Sets how long a language model's repair trains; by default, hardly at all."""
    from caba._repair.language import rounds

    def use(**changes):
        brief = {"written_prompts": 8, "borrowed_prompts": 8, "surveyed_tokens": 400, "rounds": 1, "steps": 3}
        brief |= {"answered_requests": 4, "spliced_decoys": 8}
        monkeypatch.setattr(rounds, "RECIPE", replace(rounds.RECIPE, **brief | changes))

    use()
    return use


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    from tests.repair.chat import Chat

    return Chat(tmp_path_factory.mktemp("chat"))
