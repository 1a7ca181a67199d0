"""Scoring one witness at many steps in one pass gives the figures of the files that would ship."""

import pytest
import torch

import caba
from caba._models.language.engine import Engine
from tests.retention.language import load, make_adapter, make_model, plain_drift, save_model
from tests.scale.test_openings import anchors_of

PAIRS = [(f"Q{n}", f"Reply {n} goes on for a while") for n in range(24)]
EVERYWHERE = {"target_modules": "all-linear"}


@pytest.fixture
def batches(monkeypatch):
    """The number of steps in each sweep."""
    sizes, read = [], Engine.batched_feature_at

    def counting(self, tokens, last, copies):
        sizes.append(copies)
        return read(self, tokens, last, copies)

    monkeypatch.setattr(Engine, "batched_feature_at", counting)
    return sizes


def assert_witnesses_are_stock(base, current, candidate, tmp_path):
    anchors, options = anchors_of(PAIRS), {"grid": 0.125}
    curve = {w.step: w.kl for w in caba.gate(current, candidate, anchors, trace=True, **options).trace}
    result = caba.gate(current, candidate, anchors, budget=1.1 * curve[0.125], **options)
    assert result.step == 0.125
    decision, update, _ = result._evidence
    before = load(current, base) if current != base else load(base)
    for step in (0.75, 0.375):
        witness, folder = decision.outcome.witnesses[step], tmp_path / f"step-{step}"
        folder.mkdir()
        update.path.at(step).save(folder)
        (drift,) = plain_drift(before, load(folder, base), [PAIRS[witness.anchor]])
        assert witness.kl == pytest.approx(float(drift[witness.position]), rel=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_from_the_base(kind, batches, tmp_path):
    base = save_model(make_model(kind), tmp_path / "base")
    candidate = make_adapter(base, tmp_path / "new", use_rslora=True, **EVERYWHERE)
    assert_witnesses_are_stock(base, base, candidate, tmp_path)
    assert max(batches) > 2


def test_between_adapters_whose_blend_is_cut_and_rounded(base, batches, tmp_path):
    current = make_adapter(base, tmp_path / "old", seed=2, r=2, scale=0.005)
    candidate = make_adapter(base, tmp_path / "new", dtype=torch.bfloat16, **EVERYWHERE)
    assert_witnesses_are_stock(base, current, candidate, tmp_path)
    assert max(batches) > 2


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["norm"]}],
    ids=str,
)
def test_an_adapter_that_is_more_than_two_factors_is_read_step_by_step(base, batches, settings, tmp_path):
    assert_witnesses_are_stock(base, base, make_adapter(base, tmp_path / "new", **settings), tmp_path)
    assert batches == []


def test_a_sweep_that_runs_out_of_memory_gives_way(base, monkeypatch, tmp_path):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Engine, "batched_feature_at", exhausted)
    assert_witnesses_are_stock(base, base, make_adapter(base, tmp_path / "new"), tmp_path)
