import json

import pytest
import torch
from tokenizers import Tokenizer, models

import caba
from caba._anchors.texts import read_texts
from caba._models.language.encoding import encode
from tests.retention.language import (
    ANCHORS,
    TEMPLATE,
    load,
    make_tokenizer,
    plain_drift,
    plain_kl,
    scored_logits,
    stock,
)


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def scored(record, template=None, tokenizer=None):
    """Each passage as text, with the scored tokens apart."""
    tokenizer = tokenizer or make_tokenizer()
    passages = encode(read_texts([record]).items[0], tokenizer, template).passages
    return [
        (tokenizer.decode(p.tokens.tolist()), tokenizer.decode(p.tokens[p.scored + 1].tolist()))
        for p in passages
    ]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "abc"}, [("<s>abc", "abc")]),
        ({"text": "<s>abc"}, [("<s>abc", "abc")]),
        ({"prompt": "ab", "completion": "cd"}, [("<s>abcd", "cd")]),
        ({"messages": turns("a", "B", "c", "D")}, [("<s>u:a</s>a:B</s>u:c</s>a:D</s>", "B</s>D</s>")]),
        ({"prompt": turns("a"), "completion": turns("", "B")[1:]}, [("<s>u:a</s>a:B</s>", "B</s>")]),
    ],
)
def test_what_is_scored(record, expected):
    assert scored(record) == expected


def test_each_turn_is_scored_as_it_was_served_when_the_template_rewrites_history():
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    assert scored({"messages": turns("a", "hm|B", "c", "so|D")}, forgetful) == [
        ("<s>u:a</s>a:hm|B</s>", "hm|B</s>"),
        ("<s>u:a</s>a:B</s>u:c</s>a:so|D</s>", "so|D</s>"),
    ]


def test_a_token_that_spans_the_boundary_is_scored():
    merging = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "bc": 3}, [("b", "c")]))
    tokenizer = type(make_tokenizer())(tokenizer_object=merging)
    assert scored({"prompt": "ab", "completion": "c"}, tokenizer=tokenizer) == [("a bc", "bc")]


TOOL = {"type": "function", "function": {"name": "clock", "parameters": {}}}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}]}
WITH_TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}({{ c.function.arguments.zone }}){% endfor %}",
)


def test_tool_calls_are_scored_under_a_template_that_keeps_them():
    record = {
        "messages": [*turns("time?"), CALL, {"role": "tool", "content": "9"}, turns("", "Nine")[1]],
        "tools": [TOOL],
    }
    assert scored(record, WITH_TOOLS)[0][1] == "clock(UTC)</s>Nine</s>"


@pytest.mark.parametrize(
    ("record", "template", "cause"),
    [
        ({"messages": turns("use the clock", "B"), "tools": [TOOL]}, None, "drops this anchor's 'tools'"),
        ({"messages": [*turns("use the clock"), CALL]}, None, "drops this anchor's 'tool calls'"),
        (
            {"messages": [*turns("a"), CALL, {"role": "tool", "content": "9"}]},
            WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'"),
            "drops this anchor's 'tool results'",
        ),
        ({"messages": turns("a", "B")}, "{{ raise_exception('no users') }}", "no users"),
        ({"text": "x" * 128}, None, "129 tokens, but the model's context holds 128"),
        ({"text": "<s>"}, None, "no token to predict"),
    ],
)
def test_an_anchor_that_the_model_would_not_see_whole_is_refused(base, lora, record, template, cause):
    with pytest.raises(caba.InputError, match=rf"anchors\[1\].*{cause}"):
        caba.drift(base, lora, [{"text": "Fine"}, record], chat_template=template)


def test_a_prompt_without_a_reply_gets_the_current_models_greedy_one(base, lora):
    current, candidate, tokenizer = load(base), load(lora, base), make_tokenizer()
    prompts, expected = ["Once", "Twice upon a time", "u:Hi</s>a:"], []
    for prompt in prompts:
        tokens = tokenizer.encode(prompt)
        start = len(tokens)
        while len(tokens) < start + 6 and (len(tokens) == start or tokens[-1] != tokenizer.eos_token_id):
            with stock():
                tokens.append(int(current(torch.tensor([tokens])).logits[0, -1].argmax()))
        expected.append(
            plain_kl(scored_logits(current, tokens, start), scored_logits(candidate, tokens, start))
        )
    current.generation_config.update(do_sample=True, repetition_penalty=5.0)
    anchors = [{"prompt": prompts[0]}, {"prompt": prompts[1]}, {"messages": turns("Hi")}]

    result = caba.gate(current, lora, anchors, budget=100, max_new_tokens=6)

    assert result.drift.positions == len(torch.cat(expected))
    assert result.drift.mean_kl == pytest.approx(float(torch.cat(expected).mean()), rel=1e-3)
    assert result.receipt["predicate"]["anchors"]["generated_replies"] == {
        result.receipt["predicate"]["models"]["current"]["digest"]: 3
    }


def test_the_verdict_shows_the_token_that_moved_and_the_receipt_no_text(cli, base, lora, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(anchor) + "\n" for anchor in ANCHORS))
    command = ["gate", base, lora, "--anchors", tmp_path / "a.jsonl", "--out", tmp_path / "out"]

    text, top = cli(*command).out, cli(*command, "--json").json["drift"]["worst"][0]

    drifts = plain_drift(load(base), load(tmp_path / "out", base))
    anchor = max(range(len(drifts)), key=lambda n: drifts[n].max())
    assert (top["id"], top["position"]) == (f"a{anchor}", int(drifts[anchor].argmax()))
    assert repr(top["choice"]) in text
    assert f"{top['before']:.1%} → {top['after']:.1%}" in text
    receipt = (tmp_path / "out" / "receipt.json").read_text()
    assert not any(m["content"] in receipt for a in ANCHORS for m in a["messages"] if len(m["content"]) > 4)
    assert top["context"] not in receipt


def test_no_anchors_pass_only_by_explicit_choice(base, lora, tmp_path):
    (tmp_path / "none.jsonl").write_text("\n")
    with pytest.raises(caba.InputError, match="no anchors"):
        caba.gate(base, lora, tmp_path / "none.jsonl")
    assert caba.gate(base, lora, [], allow_empty_anchors=True, out=tmp_path / "out").step == 1


def test_an_anchor_of_several_passages_is_scored_in_order(base, lora):
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    current, candidate, tokenizer = load(base), load(lora, base), make_tokenizer()
    expected = []
    for prompt, reply in [("u:a</s>a:", "hm|B</s>"), ("u:a</s>a:B</s>u:c</s>a:", "so|D</s>")]:
        place = tokenizer.encode(prompt + reply), len(tokenizer.encode(prompt))
        expected += plain_kl(scored_logits(current, *place), scored_logits(candidate, *place)).tolist()

    result = caba.drift(base, lora, [{"messages": turns("a", "hm|B", "c", "so|D")}], chat_template=forgetful)

    assert result.worst_kl == pytest.approx(max(expected), rel=1e-3)
    assert (result.positions, result.worst[0].position) == (10, expected.index(max(expected)))
