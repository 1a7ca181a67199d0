from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture
def heads(tmp_path):
    """Two heads, and anchors at which about a third of the update fits the default budget."""
    rng = np.random.default_rng(0)
    weight, bias = np.float32(rng.normal(size=(4, 6))), np.float32(rng.normal(size=4))
    found = SimpleNamespace(
        old={"weight": weight, "bias": bias},
        new={"weight": weight + np.float32(0.2 * rng.normal(size=(4, 6))), "bias": bias + np.float32(0.1)},
        rows=rng.normal(size=(40, 6)).round(4),
        current=tmp_path / "current.npz",
        candidate=tmp_path / "candidate.npz",
        anchors=tmp_path / "anchors.npy",
        out=tmp_path / "out",
    )
    np.savez(found.current, **found.old)
    np.savez(found.candidate, **found.new)
    np.save(found.anchors, found.rows)
    found.gate = ["gate", found.current, found.candidate, "--anchors", found.anchors, "--out", found.out]
    return found


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama with tied embeddings and biases in its attention."""
    from tests.retention.language import make_model, save_model

    model = make_model(tie_word_embeddings=True, attention_bias=True)
    return save_model(model, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def lora(base, tmp_path_factory):
    from tests.retention.language import make_adapter

    return make_adapter(base, tmp_path_factory.mktemp("lora"), scale=0.1)
