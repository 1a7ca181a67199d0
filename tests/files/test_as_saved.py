"""Files as people save them give the clean file's result, or a message that names the cause."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import caba
from caba._anchors.sets import read_anchors
from tests.store import world
from tests.store.world import head

WEATHER = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
SHAREGPT = {
    "id": "007",
    "system": "Be brief.",
    "tools": json.dumps([WEATHER]),
    "conversations": [
        {"from": "human", "value": "Rain in Oslo?"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "rain"},
        {"From": "GPT", "Value": "Yes."},
    ],
}
CHAT = {
    "id": "007",
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "Yes."},
    ],
}


def saved(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps(SHAREGPT)),
        ("a.json", json.dumps([SHAREGPT])),
        ("a.jsonl", "\ufeff" + json.dumps([SHAREGPT], indent=2).replace("\n", "\r\n")),
        ("a.jsonl", json.dumps(CHAT | {"system": "Be brief.", "messages": CHAT["messages"][1:]})),
        ("a.jsonl", json.dumps(CHAT | {"messages": None, "conversation": CHAT["messages"]})),
    ],
    ids=["lines", "list", "indented", "system apart", "conversation"],
)
def test_sharegpt_and_its_kin_are_the_same_conversation(name, text):
    assert [item.record() for item in read_anchors(saved(name, text)).items] == [CHAT]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"conversations": [{"from": "narrator", "value": "a"}]},
            "item 1, message 1: its 'role' is 'narrator'",
        ),
        ({"conversations": [{"from": "function_call", "value": "[]"}]}, "must be an object with 'name'"),
        ({"conversations": [{"from": "system", "value": "Be long."}]}, "different system prompts"),
        ({"messages": CHAT["messages"]}, "exactly one of"),
    ],
)
def test_a_bad_conversation_names_its_item(change, cause):
    with pytest.raises(caba.InputError, match=cause):
        read_anchors(saved("a.json", json.dumps([CHAT, SHAREGPT | change])))


def test_a_sharegpt_list_is_split_into_lists_and_checked_for_overlap():
    records = [
        {"turns": 1, "conversations": [{"from": "human", "value": f"Is {n} prime?"}]} for n in range(9)
    ]
    caba.split(saved("all.json", json.dumps(records)), count=3, out="parts")
    train, held = (json.loads(Path(f"parts/{name}.json").read_bytes()) for name in ("train", "anchors"))
    assert (len(held), sorted(train + held, key=str)) == (3, records)
    assert not caba.overlap("parts/train.json", "parts/anchors.json")
    assert len(caba.overlap("all.json", "parts/anchors.json").matches) == 3


def test_a_space_after_each_separator_is_not_part_of_a_category():
    anchors = read_anchors(saved("a.csv", 'age, city\n31, Paris\n45," Rome"\n'), "inputs")
    assert [values.tolist() for values in anchors.columns.values()] == [[31, 45], ["Paris", " Rome"]]


@pytest.mark.parametrize("kind", ["features", "inputs"])
def test_a_row_of_totals_is_not_an_anchor_but_a_row_named_total_is(kind):
    with pytest.raises(caba.InputError, match="line 4: this row holds totals"):
        read_anchors(saved("a.csv", "id;x;y\na;1,5;2\nb;2;5\nTotal;3,5;7\n"), kind)
    assert len(read_anchors(saved("a.csv", "id,x,y\na,1.5,2\nb,2,5\nTotal,9,1\n"), kind)) == 3


def test_examples_follow_the_order_of_the_anchors_columns():
    store = caba.Store.init(head())
    store.add_anchors(world.anchors())
    store.add_task("old")
    examples = world.examples(200, seed=4)
    examples.select(reversed(examples.columns)).write_csv("examples.csv")
    outcome = store.propose(head(skill=1), utility="examples.csv")
    assert [claim.candidate_score for claim in outcome.utility.claims] == [1, 1]


def test_a_tag_in_another_case_never_escapes_its_budget():
    anchors = world.frame(world.rows("old", 2, 1), tag=["safety", "Safety"])
    with pytest.raises(caba.InputError, match="'Safety' would miss the budget for 'safety'"):
        caba.gate(head(), head(drift=0.1), anchors, tag_budgets={"safety": 0.01})
    assert caba.gate(head(), head(drift=0.1), anchors, tag_budgets={"safety": 0.01, "Safety": 1})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[retention]\nbugdet = 0.01", "has no key 'bugdet'. Did you mean 'budget'?"),
        ("[retention]\nmin-step = 0.5", "Did you mean 'min_step'?"),
        ("[retention]\nmargin = 0.01", "Did you mean 'margin' under [utility]?"),
        ("[Retention]\nbudget = 0.01", "Did you mean 'retention'?"),
        ("budget = 0.01", "Did you mean 'budget' under [retention]?"),
        ("[retention]\nbudget = 0,01", "line 2"),
        ("# All else was lost.\n", "it is empty"),
    ],
)
def test_a_mistake_in_the_contract_stops_every_command(cli, text, cause):
    caba.Store.init(head())
    saved("caba.toml", text)
    run = cli("status")
    assert (run.status, cause in run.err) == (2, True)


def test_a_terminal_that_knows_only_ascii():
    world.scores(batch=1, **{"café ✅": 0.5}).write_csv("r.csv")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    run = subprocess.run(
        [sys.executable, "-m", "caba", "compare", "r.csv", "r.csv"], env=environment, capture_output=True
    )
    assert (run.returncode, rb"caf\xe9" in run.stdout) == (0, True), run.stderr


@pytest.mark.parametrize(
    "words", [["show", "9" * 5000], ["rollback", "9" * 5000], ["tasks", "add", "caf\udce9"]]
)
def test_arguments_that_python_itself_cannot_take(cli, words):
    caba.Store.init(head())
    assert cli(*words).status == 2
