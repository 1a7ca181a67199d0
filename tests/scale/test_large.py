"""What large models need, tried on small ones."""

import json
import platform
import shutil

import numpy as np
import psutil
import pytest
import torch
import transformers

import caba
from caba._models.kinds import open_update
from caba._models.language import checkpoints, reading
from caba._models.language.heap import Heap
from caba._models.modules import arithmetic
from caba._models.update import Settings
from caba._progress import silent
from caba._workflow.retention import Reference, Terms, decide
from tests.retention.architectures import tiny
from tests.retention.language import (
    ANCHORS,
    jitter,
    load,
    make_adapter,
    make_model,
    make_tokenizer,
    plain_drift,
    save_model,
    worst,
)


def assert_alike(one, other):
    assert 0 < one.step == other.step < 1
    assert one.drift.mean_kl == pytest.approx(other.drift.mean_kl, rel=1e-4)


def test_an_adapter_on_a_base_that_lies_partly_on_disk(base, tmp_path):
    lora = make_adapter(base, tmp_path / "lora", scale=0.1, use_dora=True)
    # Room for the embedding and one block of the two.
    spread = caba.gate(base, lora, ANCHORS, device="cpu=50KB")

    blocks = spread._evidence[1].path.current.engine.model.model.layers
    mapped = [not block.mlp.up_proj.weight.untyped_storage().resizable() for block in blocks]
    assert [bool(block._forward_pre_hooks) for block in blocks] == [False, True]
    assert mapped[1]
    assert_alike(spread, caba.gate(base, lora, ANCHORS))
    assert_alike(spread, caba.gate(base, lora, ANCHORS, device="auto"))


@pytest.mark.parametrize("kind", ["gemma3_text", "mixtral"])
def test_bfloat16_checkpoints_on_disk_write_the_same_files(tmp_path, kind):
    model = tiny(kind).bfloat16()
    old, new = save_model(model, tmp_path / "old"), save_model(jitter(model, 0.02), tmp_path / "new")
    options = {"budget": caba.drift(old, new, ANCHORS).worst_kl / 2, "tokenizer": make_tokenizer()}

    results = [caba.gate(old, new, ANCHORS, device=d, out=tmp_path / d, **options) for d in ("cpu", "cpu=0")]

    assert_alike(*results)
    assert results[0].receipt["subject"] == results[1].receipt["subject"]


@pytest.mark.parametrize(("device", "cause"), [("cpu=lots", "cpu=lots"), ("cpu=1GiB,gpu", "'gpu'")])
def test_a_bad_list_of_devices_is_named(base, lora, device, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.drift(base, lora, ANCHORS, device=device)


def test_a_pinned_checkpoint_takes_its_turn_in_the_one_network(base, tmp_path, monkeypatch):
    pinned = save_model(jitter(load(base), 0.01), tmp_path / "pinned")
    new = save_model(jitter(load(base), 0.1, only=lambda name: "mlp" in name), tmp_path / "new")
    update = open_update(base, new, ANCHORS, Settings(), allow_empty=False)
    with monkeypatch.context() as patch:
        for module in (checkpoints, reading):
            patch.delattr(module, "load_in_float32")
        decision = decide(update, Terms(), silent, [Reference("old", pinned, np.arange(7), 1.0)])

    shipped = decision.policy.model()
    assert torch.equal(shipped.lm_head.weight, load(base).lm_head.weight)
    assert decision.drift.worst_kl == pytest.approx(worst(plain_drift(load(base), shipped)), rel=1e-3)
    assert decision.references[0].worst_kl == pytest.approx(
        worst(plain_drift(load(pinned), shipped)), rel=1e-3
    )


def limit_rows(monkeypatch, most, error):
    forward, failures = transformers.LlamaModel.forward, []

    def limited(self, input_ids, **options):
        if input_ids.numel() > most and self.config._attn_implementation != "sdpa":
            failures.append(input_ids.numel())
            raise error
        return forward(self, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", limited)
    return failures


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory: you tried")]
)
def test_rows_shrink_until_they_fit_and_stay_so(base, lora, monkeypatch, error):
    anchors = [{"prompt": f"{n:03} is the number", "completion": f" that comes after {n}"} for n in range(60)]
    expected = caba.gate(base, lora, anchors)
    failures = limit_rows(monkeypatch, 120, error)
    assert_alike(caba.gate(base, lora, anchors), expected)
    assert 0 < len(failures) < 4


def test_an_anchor_that_cannot_fit_says_what_to_do(base, lora, monkeypatch):
    limit_rows(monkeypatch, 70, torch.OutOfMemoryError())
    with pytest.raises(caba.InputError, match=r"ran out of memory on a sequence of 9\d tokens.*--device"):
        caba.drift(base, lora, ANCHORS)


@pytest.mark.parametrize(
    "setting",
    [{"quantization_config": {"quant_method": "bitsandbytes"}}, {"quantization": {"bits": 4}}],
)
def test_a_quantised_base_under_an_adapter_is_refused_by_name(base, tmp_path, setting):
    folder = shutil.copytree(base, tmp_path / "base")
    lora = make_adapter(folder, tmp_path / "lora")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | setting)
    )
    with pytest.raises(caba.InputError, match=r"base: it is quantised \((bitsandbytes|quantization)\)"):
        caba.gate(folder, lora, ANCHORS)


DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_split_products_are_as_accurate_as_float32(device, stored):
    inputs, weight = torch.randn(2, 300, 64, generator=torch.Generator().manual_seed(0)).to(device)
    weight, bias = weight.to(stored).float(), inputs[:, 0]
    exact = inputs.double() @ weight.double().T + bias

    def error(product):
        return float((product(inputs[None], weight, bias) - exact).square().mean().sqrt())

    assert error(arithmetic.split_product) < 2 * error(torch.nn.functional.linear)


def test_a_gate_on_split_products(tmp_path, monkeypatch):
    base = save_model(make_model().bfloat16(), tmp_path / "base")
    lora = make_adapter(base, tmp_path / "lora", scale=0.1)
    expected, widely, calls = caba.gate(base, lora, ANCHORS), arithmetic._widely, []
    monkeypatch.setattr(arithmetic, "_fastest", lambda _: arithmetic.split_product)
    monkeypatch.setattr(arithmetic, "_FEWEST_SPLIT_ROWS", 1)
    monkeypatch.setattr(arithmetic, "_widely", lambda *factors: calls.append(1) or widely(*factors))

    result = caba.gate(base, lora, ANCHORS)

    assert_alike(result, expected)
    assert (result.allowance, len(calls) > 100) == (expected.allowance, True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_a_long_read_gives_back_the_holes_in_the_heap():
    def resident():
        return psutil.Process().memory_info().rss

    blocks = [bytearray(b"x") * 50_000 for _ in range(2000)]
    pins = blocks[::20]
    del blocks
    before, heap = resident(), Heap()
    heap.before_reading(1000)
    assert resident() > before - 10e6
    heap.before_reading(100_000)
    assert resident() < before - 50e6
    del pins
