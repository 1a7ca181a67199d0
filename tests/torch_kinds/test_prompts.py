"""Prompts, lists of them, and the choice among tools."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import caba
from tests.retention import language
from tests.retention.language import ANCHORS, PAIRS, load, plain_kl, scored_logits, stock
from tests.torch_kinds.checks import contract, gates, keeps, receipt

TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}<{{ c.function.name }}>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# One name starts another.
NAMES = ["get", "get2", "set"]
REQUESTS = {"read it": "<get>", "again": "<get2>", "write": "<set>", "hello": "Hi"}
READ = language.make_tokenizer(TEMPLATE)


def tools(names):
    return [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]


def shown(request, system="", names=()):
    opening = "".join(f"[{name}]" for name in names) + (system and f"s:{system}</s>")
    return f"{opening}u:{request}</s>a:"


def asked(names=()):
    return [{"messages": [{"role": "user", "content": text}], "tools": tools(names)} for text in REQUESTS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model that has half learnt to call tools."""
    network = language.make_model().requires_grad_(True)
    texts = [f"{shown(q, s, NAMES)}{a}</s>" for q, a in REQUESTS.items() for s in ("", "Be kind")]
    batch, optimiser = (
        READ(texts, padding=True, return_tensors="pt"),
        torch.optim.Adam(network.parameters(), 0.01),
    )
    for _ in range(25):
        network(batch["input_ids"], labels=batch["input_ids"]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    folder = language.save_model(network, tmp_path_factory.mktemp("model"))
    READ.save_pretrained(folder)
    return str(folder)


def prompt_in(folder):
    return json.loads(Path(folder, "prompt.json").read_bytes())


def token_drift(*prompts, pairs=PAIRS):
    def logits(prompt):
        network = load(prompt["model"])
        for request, reply in pairs:
            opening = READ.encode(shown(request, prompt.get("system", "")))
            ending = READ.encode(f"{reply}</s>")[1:] if isinstance(reply, str) else reply
            yield scored_logits(network, opening + ending, len(opening))

    return max(float(plain_kl(*both).max()) for both in zip(*map(logits, prompts), strict=True))


def choices(network, system, offered):
    """Each request's probabilities of no tool, another, and each tool: by subtraction, from whole texts."""

    def opens_with(request, text):
        opening, ending = READ.encode(shown(request, system, offered)), READ.encode(text)[1:]
        logs = scored_logits(network, opening + ending, len(opening)).log_softmax(-1)
        return math.exp(sum(logs[n, token] for n, token in enumerate(ending)))

    rows = [[opens_with(request, f"<{name}") for name in ("", *NAMES)] for request in REQUESTS]
    rows = [[1 - call, call - get - put, get - get2, get2, put] for call, get, get2, put in rows]
    return torch.tensor(rows, dtype=torch.float64).log()


def tool_drift(*prompts):
    offers = [[tool["function"]["name"] for tool in prompt["tools"]] for prompt in prompts]
    both = (
        choices(load(p["model"]), p.get("system", ""), own) for p, own in zip(prompts, offers, strict=True)
    )
    return float(plain_kl(*both).max())


def test_the_first_prompt_that_fits_ships(model):
    old = {"model": model, "system": "Be kind"}
    offered = [old | {"system": text} for text in ("", "Be kins", "Be kind!")]
    drifts = [token_drift(old, prompt) for prompt in offered]
    budget = 1.1 * drifts[1]
    assert drifts[0] > budget

    result = gates(old, offered, ANCHORS, lambda out: token_drift(old, prompt_in(out)), budget=budget)

    assert (result.entry, result.path, result.model["system"]) == ("candidates[1]", "list", "Be kins")
    assert not caba.gate(old, offered, ANCHORS, budget=0.9 * min(drifts))
    assert "changes no" in caba.gate(old, dict(old), ANCHORS).reason


def test_a_logged_system_message_gives_way_and_bare_requests_share_one_reply(model):
    old, new = ({"model": model, "system": text} for text in ("Be kind", "Be short"))
    logged = [{"messages": [{"role": "system", "content": "Old"}, *a["messages"]]} for a in asked()]
    with stock():
        inputs = [torch.tensor([READ.encode(shown(text, "Be kind"))]) for text in REQUESTS]
        replies = [load(model).generate(ids, max_new_tokens=4)[0, ids.shape[1] :].tolist() for ids in inputs]
    expected = token_drift(old, new, pairs=list(zip(REQUESTS, replies, strict=True)))
    assert caba.drift(old, new, logged, max_new_tokens=4).worst_kl == pytest.approx(expected, rel=1e-3)


def test_tool_lists_from_files_on_the_command_line(model, cli):
    old = {"model": model, "system": "Be kind", "tools": tools(NAMES)}
    offered = [old | {"tools": tools(["set"])}, old | {"system": "Be kins"}]
    for name, prompt in zip(("old", "fewer", "typo"), (old, *offered), strict=True):
        Path(f"{name}.json").write_text(json.dumps(prompt), "utf-8-sig")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, asked())))
    far, near = (tool_drift(old, prompt) for prompt in offered)
    assert far > 1.1 * near
    options = ["--anchors", "a.jsonl", "--audit", "tools", "--json"]

    run = cli("gate", "old.json", "fewer.json", "typo.json", "--budget", 1.1 * near, "--out", "out", *options)

    assert (run.status, run.json["entry"]) == (0, "typo.json")
    assert run.json["worst_kl"] == pytest.approx(tool_drift(old, prompt_in("out")), rel=1e-3)
    assert '"audited": "tools"' in json.dumps(receipt("out"))
    assert cli("verify", "out").status == 0
    assert cli("drift", "out", "fewer.json", *options).json["worst_kl"] == pytest.approx(
        tool_drift(*offered[::-1]), rel=1e-3
    )


def test_an_adapter_is_judged_by_the_tools_that_it_chooses(model):
    before = choices(load(model), "", NAMES)

    def measure(out):
        return float(plain_kl(before, choices(load(out, model), "", NAMES)).max())

    lora = language.make_adapter(model, "lora", scale=0.2)
    result = gates(model, lora, asked(NAMES), measure, audit="tools", budget=0.01)
    assert 0 < result.step < 1
    assert result._evidence[1].path.engine.branches
    assert result.drift.worst[0].choice in ("(no tool)", "(another tool)", *NAMES)


@pytest.mark.parametrize(
    ("kind", "settings"), [("mistral", {"sliding_window": 8}), ("bloom", {}), ("gpt2", {})]
)
def test_a_model_that_cannot_read_a_tree_is_read_plainly(kind, settings, monkeypatch):
    monkeypatch.setattr("caba._models.language.tool_reading._LEAST_CALLED", 0)
    old = language.save_model(language.make_model(kind, **settings), "old")
    new = language.save_model(language.jitter(load(old), 0.1), "new")
    expected = plain_kl(*(choices(load(folder), "", NAMES) for folder in (old, new))).max()
    found = caba.drift(old, new, asked(NAMES), audit="tools", chat_template=TEMPLATE)
    assert found.worst_kl == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("audit", [None, "tools"])
def test_prompts_in_a_store_outlive_their_model(model, audit):
    shutil.copytree(model, "model")
    old = {"model": "model", "system": "Be kind"} | ({"tools": tools(NAMES)} if audit else {})
    store = caba.Store.init(old, retention_only=True, budget=20)
    contract(**{"audit": audit} if audit else {})
    candidates = [[old, old | {"system": "Be kins"}], old | {"system": "Be good"}]
    measure = tool_drift if audit else token_drift
    keeps(store, asked() if audit else ANCHORS, candidates, lambda *out: measure(*map(prompt_in, out)))
    shutil.rmtree("model")
    last = store.show().number
    assert store.verify(recompute=[last]).recomputed == [last]


def test_a_shipped_prompt_notices_another_model(model):
    shutil.copytree(model, "model")
    Path("old.toml").write_text('Model = "model"\nsystem = "Be kind"\n')
    assert caba.gate("old.toml", {"model": "model"}, ANCHORS, budget=50, out="out")
    language.jitter(load("model"), 0.01).save_pretrained("model")
    with pytest.raises(caba.InputError, match="has changed since this prompt shipped"):
        caba.drift("out", "old.toml", ANCHORS)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"sytem": "Hi"}, {}, "'sytem' is unknown"),
        ({"tools": "get"}, {}, "not a list of objects"),
        ({"model": None}, {}, "names no model"),
        ({}, {"audit": "tools"}, "no tool to choose"),
        ({"tools": tools(NAMES)}, {"chat_template": language.TEMPLATE}, "drops this anchor's 'tools'"),
        (
            {"system": "Hi"},
            {"chat_template": TEMPLATE.replace("in messages", "in messages if m.role != 'system'")},
            "drops the system prompt",
        ),
        # The model never writes a call like this, so every update would look harmless.
        (
            {"tools": tools(NAMES)},
            {"audit": "tools", "chat_template": TEMPLATE.replace("<", "~~~")},
            "would see nothing",
        ),
    ],
)
def test_what_would_measure_nothing_is_refused(model, change, options, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.drift({"model": model}, {"model": model} | change, ANCHORS, **options)


def test_a_choice_among_tools_has_no_temperature(model):
    # A server tempers each token, which the tools' summed probabilities no longer show.
    prompts = [{"model": model, "system": system} for system in ("", "Be kind")]
    for pair in (prompts, (model, language.make_adapter(model, Path("adapter")))):
        with pytest.raises(caba.InputError, match="no temperature"):
            caba.gate(*pair, asked(NAMES), audit="tools", temperature=0.3, budget=9)
