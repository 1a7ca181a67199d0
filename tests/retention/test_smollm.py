"""A real model and a real fine-tune. The figures are those of a plain loop over stock PEFT."""

import json

import pytest
import torch
import transformers

import caba
from tests.retention.language import load, plain_kl, scored_logits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")


def test_the_banking_adapter_keeps_a_fiftieth(cli, chat_data, tokenizer, tmp_path):
    anchors = chat_data / "anchors.jsonl"
    run = cli(
        "gate",
        MODEL,
        chat_data / "banking-lora",
        "--anchors",
        anchors,
        "--out",
        tmp_path,
        "--grid",
        0.01,
        "--json",
    )

    assert (run.status, run.json["step"], run.json["worst_anchor"]) == (0, 0.02, "seed_task_90")
    assert run.json["worst_kl"] == pytest.approx(0.03024, abs=1e-5)
    assert run.json["drift"]["positions"] == 3768
    assert [witness["step"] for witness in run.json["witnesses"]] == [k / 100 for k in range(100, 2, -1)]

    (messages,) = (
        row["messages"]
        for row in map(json.loads, anchors.read_text().splitlines())
        if row["id"] == "seed_task_90"
    )
    tokens = tokenizer.apply_chat_template(messages)["input_ids"]
    start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    shipped = load(tmp_path, MODEL)
    after = scored_logits(shipped, tokens, start)
    with shipped.disable_adapter():
        before = scored_logits(shipped, tokens, start)
    assert float(torch.max(plain_kl(before, after))) == pytest.approx(run.json["worst_kl"], abs=1e-5)


@pytest.mark.usefixtures("tokenizer")
def test_its_template_drops_tools(chat_data):
    anchor = {"messages": [{"role": "user", "content": "Time?"}], "tools": [{"function": {"name": "clock"}}]}
    with pytest.raises(caba.InputError, match="drops this anchor's 'tools'"):
        caba.drift(MODEL, chat_data / "banking-lora", [anchor])
