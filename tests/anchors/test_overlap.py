import json

import numpy as np
import polars as pl
import pytest

import caba
from caba._anchors import feature_files, features

ROWS = np.random.default_rng(0).normal(size=(300, 12))
NAMES = [f"f{n}" for n in range(12)]
ANCHORS, TRAINING = ROWS[:50], np.vstack([ROWS[50:], ROWS[[7, 31]]])
QUESTION = "What is the capital of France?"


def chat(*turns, system="You are helpful."):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return {"messages": [{"role": "system", "content": system}, *messages]}


def with_extras(rows):
    return pl.DataFrame(rows[:, ::-1], schema=NAMES[::-1]).with_columns(subject=3, note=pl.lit("ok"), id=1)


@pytest.mark.parametrize(
    ("name", "write", "how"),
    [
        ("t.npy", lambda path: np.save(path, np.float32(TRAINING)), "identical"),
        ("t.npz", lambda path: np.savez(path, X=TRAINING, y=np.zeros(252)), "identical"),
        (
            "t.csv",
            lambda path: with_extras(np.float32(TRAINING)).write_csv(path, separator=";", decimal_comma=True),
            "identical",
        ),
        (
            "t.parquet",
            lambda path: pl.DataFrame({"z": TRAINING.tolist(), "n": 1}).write_parquet(path),
            "identical",
        ),
        ("t.jsonl", lambda path: with_extras(TRAINING).write_ndjson(path), "identical"),
        ("t.tsv", lambda path: np.savetxt(path, TRAINING, "%.4f", "\t"), "rounded"),
    ],
)
def test_features_are_found_however_they_are_stored(tmp_path, name, write, how):
    write(tmp_path / name)
    result = caba.overlap(tmp_path / name, pl.DataFrame(ANCHORS, schema=NAMES))
    assert [(m.anchor, m.row, m.how) for m in result.matches] == [("7", 250, how), ("31", 251, how)]
    assert (result.rows, result.rows_checked) == ((250, 251), 252)


def test_close_is_not_a_copy():
    assert not caba.overlap(np.vstack([ROWS[50:], ANCHORS + np.eye(12)[3] / 100]), ANCHORS)
    dense = np.zeros((20_000, 12))
    dense[:, 0] = np.linspace(0, 1, len(dense))
    assert not caba.overlap(dense[::2], dense[1::2])


@pytest.mark.parametrize(
    ("record", "how"),
    [
        ({**chat(QUESTION, "Paris."), "id": "other"}, "identical"),
        (chat(QUESTION, "Lyon.", system="Be brief."), "same prompt"),
        (chat(QUESTION, "Paris.", "And of Spain?", "Madrid."), "same prompt"),
        ({"prompt": "what is  the capital of ＦＲＡＮＣＥ\n", "completion": "Paris"}, "same prompt"),
        ({"text": f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\nParis"}, "quoted"),
        ({"text": f"[INST] {QUESTION} [/INST] Paris"}, "quoted"),
        ({"prompt": "Q: What is the capital of France A:"}, "quoted"),
        ({"instruction": QUESTION, "input": "", "output": "Paris"}, "quoted"),
        ({"prompt": QUESTION, "chosen": "Paris", "rejected": "Lyon"}, "quoted"),
        ({"conversations": [{"from": "human", "value": QUESTION}]}, "same prompt"),
        (chat("Hello there", "Hello", QUESTION, "Paris."), "quoted"),
        (chat("What is the capital of Spain?", "Paris."), None),
        (chat("What is the capital of France known for?", "Art."), None),
    ],
)
def test_a_prompt_is_found_in_any_form(record, how):
    result = caba.overlap(
        [chat("Name a colour.", "Red."), record], [chat("2 - 2", "0"), chat(QUESTION, "Paris.")]
    )
    assert [(m.anchor, m.row, m.how) for m in result.matches] == ([("1", 1, how)] if how else [])


def test_a_training_prompt_is_found_inside_an_anchor():
    assert caba.overlap([chat("法国的首都是哪里？", "巴黎")], ["问：法国的首都是哪里？答：巴黎"]).rows == (0,)


def test_a_stock_opening_is_not_a_shared_prompt():
    greetings = [chat("Hi", "Hello", f"Spell {n}", "No") for n in range(6)]
    documents = [chat("Summarise this.", "No", system=f"Document {n}") for n in range(6)]
    result = caba.overlap(greetings[:4] + documents[:4], greetings[3:] + documents[3:])
    assert result.rows == (3, 7)


def test_one_question_under_many_personas_is_one_prompt():
    rows = [chat(question, "Yes", system=f"Persona {n}") for n in range(6) for question in (QUESTION, "Why?")]
    assert caba.overlap(rows[2:], rows[:1]).rows == (0, 2, 4, 6, 8)


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("t.txt", f"Other\n\n{QUESTION}\n", "line 3"),
        ("t.csv", f"question,answer\nOther,no\n{QUESTION},Paris\n", "line 3"),
        ("t.json", json.dumps([chat("Other"), chat(QUESTION)], indent=2), "item 1"),
        ("lines.json", f"{json.dumps(chat('Other'))}\n{json.dumps(chat(QUESTION))}\n", "line 2"),
    ],
)
def test_training_text_in_other_files(tmp_path, name, content, place):
    (tmp_path / name).write_text(content)
    assert [m.place for m in caba.overlap(tmp_path / name, [chat(QUESTION)]).matches] == [
        f"{tmp_path / name}, {place}"
    ]


@pytest.mark.parametrize(
    ("training", "anchors", "cause"),
    [
        (ROWS[:, :5], ANCHORS, "it has 5 features"),
        (ROWS, [QUESTION], "anchors are text"),
        ([{"x": 1}], [QUESTION], "holds no text"),
        ([], [QUESTION], "has no rows"),
        (ROWS, [], "no anchors"),
    ],
)
def test_what_cannot_be_compared_is_never_called_clean(training, anchors, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.overlap(training, anchors)


def test_limits_on_features(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "zeros.npz", features=np.zeros((1000, 100)))
    monkeypatch.setattr(feature_files, "MOST_FEATURE_BYTES", 100_000)
    with pytest.raises(caba.InputError, match="the limit is"):
        caba.overlap(tmp_path / "zeros.npz", ANCHORS)
    monkeypatch.setattr(features, "MOST_ROWS", 100)
    with pytest.raises(caba.InputError, match="more than 100 rows"):
        caba.overlap(ROWS, ANCHORS)


def test_the_command_checks_a_store_or_a_file(cli, tmp_path):
    for name, rows in {"clean": ROWS[50:], "leaky": TRAINING}.items():
        np.save(tmp_path / name, rows)
    np.savez(tmp_path / "a.npz", X=ANCHORS, id=[f"\x1b[2J{n}" for n in range(50)])
    store = caba.Store.init(caba.Head(np.eye(12), np.zeros(12)), tmp_path, key=tmp_path / "key.pem")
    store.add_anchors(ANCHORS, group="old")

    assert cli("anchors", "overlap", tmp_path / "clean.npy", "--store", tmp_path).status == 0
    run = cli("anchors", "overlap", tmp_path / "leaky.npy", "--store", tmp_path, "--json")
    assert (run.status, [match["anchor"] for match in run.json["matches"]]) == (3, ["old/7", "old/31"])
    run = cli("anchors", "overlap", tmp_path / "leaky.npy", "--anchors", tmp_path / "a.npz")
    assert (run.status, "\x1b" in run.out, "\\x1b[2J31" in run.out) == (3, False, True)
