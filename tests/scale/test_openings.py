"""Reading nothing twice gives the answers of reading everything."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import caba
from caba._models.language import attention, engine
from caba._models.language.openings import Openings
from caba._models.language.packing import Memory
from caba._models.language.products import tune
from caba._models.language.tokens import Passage
from tests.retention.language import (
    jitter,
    load,
    make_adapter,
    make_model,
    plain_drift,
    save_model,
    scored_logits,
    worst,
)

RANDOM = np.random.default_rng(0)


def words(length):
    return "".join(RANDOM.choice(list("abcdefgh "), length))


def anchors_of(pairs):
    return [
        {"messages": [{"role": "user", "content": u}, {"role": "assistant", "content": a}]} for u, a in pairs
    ]


def assert_stock(drift, drifts):
    assert drift.worst_kl == pytest.approx(worst(drifts), rel=1e-3)
    assert drift.mean_kl == pytest.approx(float(torch.cat(drifts).mean()), rel=1e-4)


@pytest.fixture(scope="module")
def windowed():
    model = make_model("mistral", sliding_window=5)
    tune(model.modules())
    ready = engine.Engine(model)
    assert ready.choose_shortcuts(range(5, 100), pack=48, name="model")
    return ready


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(5, 6), min_size=2, max_size=30), min_size=1, max_size=8),
    st.sampled_from([0, 2000, 10**9]),
    st.data(),
)
def test_any_sequences_in_any_parts_with_any_room(windowed, sequences, room, data):
    memory = Memory(Openings.repeated(map(np.array, sequences)), room)
    for remember in (True, False, False):
        scored = [data.draw(st.sets(st.integers(0, len(own) - 2), min_size=1)) for own in sequences]
        passages = [Passage(np.array(t), np.array(sorted(s))) for t, s in zip(sequences, scored, strict=True)]
        found = windowed.features(passages, memory, remember=remember)
        for passage, features in zip(passages, found, strict=True):
            expected = scored_logits(windowed.model, passage.tokens.tolist(), 1)[passage.scored]
            torch.testing.assert_close(windowed.readout()(features), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    base = save_model(make_model(max_position_embeddings=4096), tmp_path_factory.mktemp("roomy"))
    return base, make_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("crowded", [False, True])
def test_prompts_longer_than_a_row_are_read_once(roomy, tokens_read, monkeypatch, crowded):
    if crowded:
        monkeypatch.setattr(engine, "spare_bytes", lambda _: 1)
    pairs = [(prompt + words(5), words(6)) for prompt in (words(900), words(800)) for _ in range(12)]

    drift = caba.drift(*roomy, anchors_of(pairs))

    assert sum(tokens_read) < 0.3 * 2 * 24 * 850
    assert_stock(drift, plain_drift(load(roomy[0]), load(*roomy[::-1]), pairs))


def test_a_model_that_goes_wrong_only_after_a_long_opening_reads_its_anchors_whole(roomy, monkeypatch):
    mask = attention._mask
    monkeypatch.setattr(
        attention, "_mask", lambda rule, first, *rest: mask(rule, first, *rest) - _fault(first, *rest)
    )
    pairs = [(prompt + words(5), words(6)) for prompt in [words(500)] for _ in range(8)]
    monkeypatch.setattr(engine.Engine, "confirm", lambda *_: True)
    assert_stock(
        caba.drift(*roomy, anchors_of(pairs)), plain_drift(load(roomy[0]), load(*roomy[::-1]), pairs)
    )


def _fault(first, last, _device):
    """Hides the opening from a sequence that is resumed late."""
    return 50 * (torch.arange(last) < first) * (first > 450 and first % attention._QUERIES_ON_CPU > 0)


def test_a_long_anchor_under_a_sliding_window_never_has_a_square_mask(tmp_path, monkeypatch):
    model = make_model("mistral", sliding_window=50, max_position_embeddings=4096)
    old, new = save_model(model, tmp_path / "old"), save_model(jitter(model, 0.02), tmp_path / "new")
    pairs, sizes, attend = [(words(1500), words(20))], [], torch.nn.functional.scaled_dot_product_attention
    drifts = plain_drift(load(old), load(new), pairs)

    def watched(query, key, *rest, **options):
        sizes.append(query.shape[2] * key.shape[2])
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(engine, "_OWN_PIECE", 200)
    assert_stock(caba.drift(old, new, anchors_of(pairs)), drifts)
    assert max(sizes) < 201 * 1530


def test_glances_change_no_step_and_read_no_token_twice(roomy, tokens_read):
    pairs = [(words(8), words(40)) for _ in range(24)]
    anchors, options = anchors_of(pairs), {"grid": 0.125}
    curve = {w.step: w.kl for w in caba.gate(*roomy, anchors, trace=True, **options).trace}
    for budget in (1.15 * curve[0.25], 1.15 * curve[0.625], 1.15 * max(curve.values())):
        tokens_read.clear()
        result = caba.gate(*roomy, anchors, budget=budget, **options)
        assert result.step == max(step for step, kl in curve.items() if kl <= budget)
        assert all(budget - result.allowance < w.kl <= curve[w.step] * 1.001 for w in result.witnesses)
    glancing = sum(tokens_read)
    tokens_read.clear()
    caba.drift(*roomy, anchors)
    assert glancing == sum(tokens_read)
