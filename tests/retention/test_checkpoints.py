import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import caba
from caba._models.language import engine
from tests.retention.architectures import tiny
from tests.retention.language import (
    ANCHORS,
    jitter,
    load,
    make_model,
    make_tokenizer,
    plain_drift,
    save_model,
    stock,
    worst,
)

# One of each peculiarity. CABA_ALL_ARCHITECTURES=1 tries every one that transformers has.
ARCHITECTURES = [
    "bert", "bloom", "cohere", "deepseek_v3", "falcon", "gemma2", "gemma3", "gpt2", "gpt_neo", "gpt_oss",
    "gptj", "granite", "jamba", "lfm2", "llama4_text", "mamba", "mistral", "mixtral", "opt", "phi",
    "prophetnet", "qwen3_next", "recurrent_gemma", "rwkv", "xlnet",
]  # fmt: skip
EVERY = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def check_gate(current, candidate, out):
    """Gate, then measure the whole candidate and what was written with stock transformers."""
    serving = load(current)
    whole = plain_drift(serving, load(candidate))
    options = {"budget": worst(whole) / 2, "grid": 0.25, "tokenizer": make_tokenizer()}

    result = caba.gate(current, candidate, ANCHORS, out=out, **options)

    drifts = plain_drift(serving, load(out)) if result.step else whole
    assert result.worst_kl == pytest.approx(worst(drifts), rel=1e-3, abs=1e-6)
    assert result.drift.mean_kl == pytest.approx(float(torch.cat(drifts).mean()), rel=1e-3, abs=1e-6)
    return result


@pytest.mark.parametrize("kind", EVERY if os.environ.get("CABA_ALL_ARCHITECTURES") else ARCHITECTURES)
def test_every_architecture_measures_as_stock_transformers_does(tmp_path, kind):
    try:
        model = tiny(kind)
        load(save_model(model, tmp_path / "old"))
    except Exception as error:
        if kind in ARCHITECTURES:
            raise
        pytest.skip(f"no tiny {kind} runs in stock transformers: {type(error).__name__}")
    check_gate(tmp_path / "old", save_model(jitter(model, 0.02), tmp_path / "new"), tmp_path / "out")


def test_positions_whose_rotation_depends_on_the_length(tmp_path):
    rotation = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
        "rope_theta": 1e4,
    }
    model = make_model("phi3", rope_parameters=rotation, original_max_position_embeddings=22)
    check_gate(
        save_model(model, tmp_path / "old"),
        save_model(jitter(model, 0.02), tmp_path / "new"),
        tmp_path / "out",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_shards_and_storage_type_are_kept_and_rounding_is_measured(tmp_path, dtype):
    model = make_model(tie_word_embeddings=True).to(dtype)
    old = save_model(model, tmp_path / "old", max_shard_size="20KB")
    new = save_model(jitter(model, 0.02), tmp_path / "new", max_shard_size="20KB")
    files = {path: path.read_bytes() for folder in (old, new) for path in folder.iterdir()}

    result = check_gate(old, new, tmp_path / "out")

    assert 0 < result.step < 1
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    start, end, shipped = (
        transformers.AutoModelForCausalLM.from_pretrained(f) for f in (old, new, tmp_path / "out")
    )
    assert shipped.lm_head.weight is shipped.model.embed_tokens.weight
    for name, weight in shipped.state_dict().items():
        exact = torch.lerp(start.state_dict()[name].double(), end.state_dict()[name].double(), result.step)
        torch.testing.assert_close(weight, exact.to(dtype))
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
        == make_tokenizer().chat_template
    )
    assert all(path.read_bytes() == content for path, content in files.items())
    assert caba.verify(tmp_path / "out").files == len(list((tmp_path / "out").iterdir())) - 1


def test_a_head_that_left_its_tied_embedding_ships_untied(base, tmp_path):
    model = load(base)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    jitter(model, 0.05, only=lambda name: name.startswith("lm_head"))

    assert check_gate(base, save_model(model, tmp_path / "new"), tmp_path / "out").step > 0

    assert torch.equal(load(tmp_path / "out").model.embed_tokens.weight, load(base).model.embed_tokens.weight)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def edit_weights(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_float32_files_that_load_as_bfloat16_are_measured_as_they_load(tmp_path):
    model = make_model()
    folders = save_model(model, tmp_path / "old"), save_model(jitter(model, 0.003), tmp_path / "new")
    for folder in folders:
        edit_config(folder, dtype="bfloat16")
    check_gate(*folders, tmp_path / "out")


def test_models_in_memory(base):
    current, candidate = load(base), jitter(load(base), 0.03)
    result = caba.gate(current, candidate, ANCHORS)
    assert 0 < result.step < 1
    assert worst(plain_drift(current, result.model)) == pytest.approx(result.worst_kl, rel=1e-3)
    with pytest.raises(caba.InputError, match="no tokenizer"):
        caba.drift(make_model(), jitter(make_model(), 0.1), ANCHORS)


def test_the_callers_low_precision_settings_do_not_reach_the_measurement(base, lora):
    expected = caba.drift(base, lora, ANCHORS).worst_kl
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert caba.drift(base, lora, ANCHORS).worst_kl == pytest.approx(expected, rel=1e-4)


def test_a_shortcut_that_fails_after_its_check_voids_the_search(base, tmp_path, monkeypatch):
    choose = engine.Engine.choose_shortcuts

    def choose_then_break(self, *arguments, **options):
        choose(self, *arguments, **options)
        self._shortcuts = engine.Shortcuts(tuned=True, tail=lambda logits: logits / 10)

    monkeypatch.setattr(engine.Engine, "choose_shortcuts", choose_then_break)
    assert check_gate(base, save_model(jitter(load(base), 0.02), tmp_path / "new"), tmp_path / "out").step < 1


def test_an_ordinary_model_takes_every_shortcut(base, lora, monkeypatch):
    rows, forward = [], transformers.LlamaModel.forward

    def counting(self, input_ids, **options):
        rows.append(input_ids.numel())
        return forward(self, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", counting)
    anchors = [{"prompt": "An opening they all share", "completion": f" {n:03}"} for n in range(200)]
    caba.drift(base, lora, anchors)
    assert len(rows) < 40
    assert sum(rows) < 0.3 * 2 * 200 * 30


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_cuda_agrees_with_the_cpu(base, lora):
    cpu, cuda = (caba.gate(base, lora, ANCHORS, device=device) for device in ("cpu", "cuda"))
    assert (cuda.step, cuda.worst_kl) == (cpu.step, pytest.approx(cpu.worst_kl, abs=cpu.allowance))


NORM = "model.norm.weight"
FAULTS = {
    "NaN that no anchor reaches": (
        lambda f: edit_weights(f, lambda t: t["model.embed_tokens.weight"][99].fill_(torch.nan)),
        "NaN",
    ),
    "a missing weight": (lambda f: edit_weights(f, lambda t: t.pop(NORM)), f"'{NORM}' are missing"),
    "a stray weight": (
        lambda f: edit_weights(f, lambda t: t.update(score=torch.ones(2))),
        "'score' match no layer",
    ),
    "a wrong shape": (lambda f: edit_weights(f, lambda t: t.update({NORM: torch.ones(2)})), "wrong shape"),
    "another vocabulary size": (
        lambda f: save_model(make_model(vocab_size=104), f),
        "vocab_size (100 → 104)",
    ),
    "another setting": (lambda f: edit_config(f, rms_norm_eps=0.1), "rms_norm_eps"),
    "another tokenizer": (lambda f: make_tokenizer(first=33).save_pretrained(f), "another vocabulary"),
    "another template": (
        lambda f: (f / "chat_template.jinja").write_text("x" + make_tokenizer().chat_template),
        "encodes anchor 'a0' differently",
    ),
    "an unknown architecture": (lambda f: edit_config(f, model_type="novel"), "novel"),
    "a classifier": (
        lambda f: edit_config(f, architectures=["LlamaForSequenceClassification"]),
        "two models of one kind",
    ),
    "quantised": (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), "gptq"),
    "a cut file": (
        lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
        "cannot be loaded",
    ),
    "an empty folder": (lambda f: shutil.rmtree(f) or f.mkdir(), "neither config.json"),
    "no folder": (shutil.rmtree, "no such folder"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_checkpoint_exits_2_with_its_cause(cli, base, tmp_path, fault):
    spoil, cause = FAULTS[fault]
    with stock():
        spoil(save_model(jitter(load(base), 0.01), tmp_path / "new"))
    (tmp_path / "a.jsonl").write_text(json.dumps(ANCHORS[0]))

    run = cli("gate", base, tmp_path / "new", "--anchors", tmp_path / "a.jsonl", "--out", tmp_path / "out")

    assert run.status == 2
    assert cause in run.err
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_compared_with_itself_is_rejected(base):
    assert "changes no weight" in caba.gate(base, base, ANCHORS).reason
