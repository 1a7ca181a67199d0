import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import caba
from tests.retention.language import (
    ANCHORS,
    jitter,
    load,
    make_adapter,
    make_model,
    merged_weights,
    plain_drift,
    save_model,
    stock,
    worst,
)

KINDS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "patterns": {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 20}},
    "DoRA": {"use_dora": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding and norms": {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "trained biases": {"bias": "all"},
    "LoRA bias": {"lora_bias": True, "target_modules": ["q_proj"]},
    "head and embedding": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied embedding": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "DoRA embedding": {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True},
    "other layers": {"target_modules": ["v_proj", "down_proj"], "r": 2, "layers_to_transform": [1]},
}


def gate_partly(current, candidate, base, out, **options):
    """Gate at a budget that the whole candidate misses, and check the figures with stock PEFT."""
    serving = load(current, None if current == base else base)
    whole = worst(plain_drift(serving, load(candidate, base)))

    result = caba.gate(current, candidate, ANCHORS, budget=whole / 3, grid=0.1, out=out, **options)

    assert 0 < result.step < 1
    drifts = plain_drift(serving, load(out, base))
    assert result.worst_kl == pytest.approx(worst(drifts), rel=1e-3)
    assert result.drift.mean_kl == pytest.approx(float(torch.cat(drifts).mean()), rel=1e-3)
    assert whole / 3.1 < result.candidate_kl <= whole * 1.001
    return result


def assert_on_the_path(current, candidate, base, out, step):
    start = load(base).state_dict() if current == base else merged_weights(current, base)
    end = merged_weights(candidate, base)
    for name, weight in merged_weights(out, base).items():
        torch.testing.assert_close(
            weight, torch.lerp(start[name], end[name], step), atol=2e-6, rtol=1e-5, msg=name
        )


@pytest.mark.parametrize("kind", KINDS)
def test_from_the_base_the_path_is_exact_at_the_same_rank(base, tmp_path, kind):
    candidate = make_adapter(base, tmp_path / "new", **KINDS[kind])

    result = gate_partly(base, candidate, base, tmp_path / "out")

    assert_on_the_path(base, candidate, base, tmp_path / "out", result.step)
    shipped, given = (
        json.loads((f / "adapter_config.json").read_text()) for f in (tmp_path / "out", candidate)
    )
    assert (shipped["r"], shipped["rank_pattern"]) == (given["r"], given["rank_pattern"])
    assert shipped.keys() <= given.keys()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((kind, kind) for kind in KINDS),
        ("plain", "DoRA"),
        ("DoRA", "patterns"),
        ("rsLoRA", "other layers"),
        ("saved head", "plain"),
        ("trained biases", "plain"),
        ("head and embedding", "saved head"),
        ("saved and tied", "head and embedding"),
        ("saved head", "saved and tied"),
    ],
)
def test_between_adapters_the_path_is_exact_given_the_rank(base, tmp_path, old, new):
    current = make_adapter(base, tmp_path / "old", seed=2, **KINDS[old])
    candidate = make_adapter(base, tmp_path / "new", **KINDS[new])

    result = gate_partly(current, candidate, base, tmp_path / "out", max_rank=8)

    assert_on_the_path(current, candidate, base, tmp_path / "out", result.step)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
        (
            "mixtral",
            {
                "target_modules": ["q_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
        ("mamba", {"target_modules": ["in_proj", "x_proj"]}),
    ],
)
@pytest.mark.parametrize("from_base", [True, False])
def test_other_layers_than_linear(tmp_path, kind, settings, from_base):
    base = save_model(make_model(kind, head_dim=8, num_local_experts=3), tmp_path / "base")
    current = base if from_base else make_adapter(base, tmp_path / "old", seed=2, **settings)
    candidate = make_adapter(base, tmp_path / "new", **settings)

    result = gate_partly(current, candidate, base, tmp_path / "out", max_rank=8)

    assert_on_the_path(current, candidate, base, tmp_path / "out", result.step)


def test_by_default_the_rank_does_not_grow_and_the_nearest_update_is_measured(base, tmp_path):
    current, candidate = (
        make_adapter(base, tmp_path / "old", seed=2, r=2),
        make_adapter(base, tmp_path / "new"),
    )

    result = gate_partly(current, candidate, base, tmp_path / "out")

    name = "model.layers.0.self_attn.q_proj.weight"
    start, end, shipped = (
        merged_weights(f, base)[name] - load(base).state_dict()[name]
        for f in (current, candidate, tmp_path / "out")
    )
    u, singular, vh = torch.linalg.svd(torch.lerp(start, end, result.step))
    torch.testing.assert_close(shipped, u[:, :4] * singular[:4] @ vh[:4], atol=1e-5, rtol=0)
    assert (
        result.receipt["predicate"]["contract"]["max_rank"]
        == load(tmp_path / "out", base).peft_config["default"].r
        == 4
    )


def test_a_cap_below_the_candidate_applies_at_step_1_too(base, lora, tmp_path):
    result = caba.gate(base, lora, ANCHORS, budget=100, max_rank=1, out=tmp_path / "out")
    shipped = load(tmp_path / "out", base)
    assert (result.step, shipped.peft_config["default"].r) == (1, 1)
    assert result.worst_kl == pytest.approx(worst(plain_drift(load(base), shipped)), rel=1e-3)


def test_the_whole_candidate_ships_unchanged(base, lora, tmp_path):
    caba.gate(base, lora, ANCHORS, budget=100, out=tmp_path / "out")
    torch.testing.assert_close(
        *(load_file(f / "adapter_model.safetensors") for f in (lora, tmp_path / "out")), atol=0, rtol=0
    )


def test_half_precision_is_measured_after_rounding(tmp_path):
    base = save_model(make_model().bfloat16(), tmp_path / "base")
    candidate = make_adapter(
        base, tmp_path / "new", dtype=torch.bfloat16, modules_to_save=["lm_head"], use_dora=True
    )
    gate_partly(base, candidate, base, tmp_path / "out")
    assert {t.dtype for t in load_file(tmp_path / "out" / "adapter_model.safetensors").values()} == {
        torch.bfloat16
    }


def test_a_float32_head_on_a_bfloat16_base_is_measured_as_it_loads(tmp_path):
    base = save_model(make_model().bfloat16(), tmp_path / "base")
    candidate = make_adapter(base, tmp_path / "new", modules_to_save=["lm_head"])
    edit_weights(candidate, lambda tensors: tensors["base_model.model.lm_head.weight"].mul_(1.003))
    gate_partly(base, candidate, base, tmp_path / "out")


@pytest.mark.parametrize("kind", ["plain", "DoRA", "saved head"])
def test_an_adapter_that_changes_nothing_is_rejected(base, tmp_path, kind):
    untrained = make_adapter(base, tmp_path / "zero", scale=0, **KINDS[kind])
    trained = make_adapter(base, tmp_path / "new", **KINDS[kind])
    for result in (caba.gate(base, untrained, ANCHORS), caba.gate(trained, trained, ANCHORS)):
        assert result.verdict == "reject"
        assert "changes no weight" in result.reason


def test_models_in_memory_are_gated_and_left_as_they_were(base, lora):
    model = load(lora, base).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    state = torch.get_rng_state()

    # PEFT wraps its base in place, and users pass that same object as the current model.
    result = caba.gate(model.get_base_model(), model, ANCHORS)

    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert result.step == caba.gate(base, lora, ANCHORS).step > 0
    assert worst(plain_drift(load(base), result.model)) == pytest.approx(result.worst_kl, rel=1e-3)
    assert result.model.peft_config["default"].base_model_name_or_path == str(base)
    assert caba.drift(result.model, model, ANCHORS).worst_kl == pytest.approx(
        worst(plain_drift(result.model, model.eval())), rel=1e-3
    )


def edit_weights(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
FAULTS = {
    "a stray key": (
        lambda f: edit_weights(f, lambda t: t.update({KEY.replace("1", "7"): t[KEY].clone()})),
        "1 match no layer",
    ),
    "a missing key": (lambda f: edit_weights(f, lambda t: t.pop(KEY)), "1 are missing"),
    "a wrong shape": (
        lambda f: edit_weights(f, lambda t: t.update({KEY: torch.ones(3, 3)})),
        "size mismatch",
    ),
    "NaN": (lambda f: edit_weights(f, lambda t: t[KEY].fill_(torch.nan)), "NaN"),
    "other targets": (lambda f: edit_config(f, target_modules=["q_proj"]), "4 match no layer"),
    "no such target": (lambda f: edit_config(f, target_modules=["query"]), "does not fit its base"),
    "a missing saved module": (lambda f: edit_config(f, modules_to_save=["lm_head"]), "lm_head"),
    "another method": (lambda f: edit_config(f, peft_type="IA3"), "IA3"),
    "a start that rewrites the base": (lambda f: edit_config(f, init_lora_weights="pissa"), "pissa"),
    "an unknown setting": (lambda f: edit_config(f, use_novelty=True), "use_novelty"),
    "a classifier": (lambda f: edit_config(f, task_type="SEQ_CLS"), "SEQ_CLS"),
    "a cut file": (
        lambda f: (f / "adapter_model.safetensors").write_bytes(b"\x10\0\0"),
        "adapter_model.safetensors",
    ),
    "a cut configuration": (lambda f: (f / "adapter_config.json").write_text("{"), "adapter_config.json"),
    "a pickle": (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "pickles"),
    "another base": (
        lambda f: edit_config(
            f, base_model_name_or_path=str(save_model(jitter(make_model(), 0.1), f.parent / "other"))
        ),
        "whose weights are not those",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_adapter_exits_2_with_its_cause(cli, base, lora, tmp_path, fault):
    spoil, cause = FAULTS[fault]
    spoil(shutil.copytree(lora, tmp_path / "new"))
    (tmp_path / "a.jsonl").write_text(json.dumps(ANCHORS[0]))

    run = cli("gate", base, tmp_path / "new", "--anchors", tmp_path / "a.jsonl", "--out", tmp_path / "out")

    assert run.status == 2
    assert cause in run.err
    assert not (tmp_path / "out").exists()


def test_what_ships_names_the_base_that_it_was_measured_on(base, lora, tmp_path):
    import peft

    edit_config(
        shutil.copytree(lora, tmp_path / "new"), base_model_name_or_path=str(tmp_path / "training-box")
    )
    result = caba.gate(base, tmp_path / "new", ANCHORS, out=tmp_path / "out")
    with stock():
        shipped = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert worst(plain_drift(load(base), shipped)) == pytest.approx(result.worst_kl, rel=1e-3)
