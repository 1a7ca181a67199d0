"""Encoder-decoder models, measured again one anchor at a time through `labels`."""

import peft
import pytest
import torch
import transformers
from tokenizers import processors

import caba
from tests.retention.language import PAIRS, jitter, make_tokenizer, plain_kl, stock
from tests.torch_kinds.checks import gates, keeps

ANCHORS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "eos_token_id": 2, "d_model": 16}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
} | {"max_position_embeddings": 64, "forced_eos_token_id": None}
T5 = {"d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
SETTINGS = {"t5": T5, "umt5": T5, "bart": BART, "marian": BART | {"decoder_start_token_id": 0}}


def tokenizer():
    found = make_tokenizer(None)
    found.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 2)]
    )
    return found


def save(folder, kind="t5", change=0.0, dtype=torch.float32):
    torch.manual_seed(0)
    with stock():
        config = transformers.AutoConfig.for_model(kind, **TOKENS | SETTINGS[kind])
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        learnt = {name for name, weight in model.named_parameters() if weight.requires_grad}.__contains__
        jitter(jitter(model, 0.2, seed=0, only=learnt), change, only=learnt)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias += (0.5 + 5 * change) * torch.linspace(-1, 1, 100)
        model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder, base=None):
    with stock():
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base or folder)
        return (peft.PeftModel.from_pretrained(model, folder) if base else model).float().eval()


def drift(before, after, replies=None):
    read, worst = tokenizer(), 0
    for n, (prompt, reply) in enumerate(PAIRS):
        inputs = read(prompt, return_tensors="pt")["input_ids"]
        labels = replies[n] if replies else read(text_target=reply, return_tensors="pt")["input_ids"]
        with stock():
            logits = [model(input_ids=inputs, labels=labels).logits[0].double() for model in (before, after)]
        worst = max(worst, float(plain_kl(*logits).max()))
    return worst


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in SETTINGS), ("bart", torch.bfloat16)]
)
def test_what_ships_has_the_receipts_drift(kind, dtype):
    old, new = save("old", kind, 0, dtype), save("new", kind, 0.1, dtype)
    result = gates(old, new, ANCHORS, lambda out: drift(load(old), load(out)))
    assert 0 < result.step < 1
    assert result._evidence[1].path.weights.engine.splits
    assert caba.drift(old, new, ANCHORS).worst_kl == pytest.approx(drift(load(old), load(new)), rel=1e-3)


def test_a_bare_input_gets_the_reply_that_generate_gives():
    old, new = save("old", "bart"), save("new", "bart", 0.05)
    transformers.GenerationConfig(
        decoder_start_token_id=2, forced_bos_token_id=1, eos_token_id=2, pad_token_id=0
    ).save_pretrained(old)
    with stock():
        inputs = [tokenizer()(prompt, return_tensors="pt")["input_ids"] for prompt, _ in PAIRS]
        replies = [load(old).generate(ids, max_new_tokens=5)[:, 1:] for ids in inputs]
    found = caba.drift(old, new, [prompt for prompt, _ in PAIRS], max_new_tokens=5)
    assert found.positions == sum(reply.numel() for reply in replies)
    assert found.worst_kl == pytest.approx(drift(load(old), load(new), replies), rel=1e-3)


def test_adapters_in_a_store():
    for seed in (1, 2):
        with stock():
            config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2)
            model = peft.get_peft_model(load(save("base")), config)
            jitter(model, 0.04, seed=seed, only=lambda name: "lora_" in name).save_pretrained(f"lora{seed}")

    def exported(*folders):
        return drift(*(load(name, None if name == "v0" else "base") for name in folders))

    keeps(caba.Store.init("base", retention_only=True), ANCHORS, ["lora1", "lora2"], exported)


@pytest.mark.parametrize(
    ("anchor", "cause"),
    [
        ({"messages": [{"role": "user", "content": "Hi"}]}, "reads no 'messages'"),
        ({"prompt": "x" * 64}, "input takes 65 tokens"),
        ({"prompt": "x", "completion": "y" * 70}, "reply takes"),
    ],
)
def test_an_anchor_that_does_not_fit_is_refused(anchor, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.drift(save("old", "bart"), "old", [anchor])
