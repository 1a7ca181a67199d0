"""Outputs from a system that caba never runs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import rel_entr, softmax

import caba

CLASSES, IDS = ["no", "yes", "unsure"], [f"q{n}" for n in range(400)]
_RNG = np.random.default_rng(0)
LOGITS = 2 * _RNG.normal(size=(400, 3))
OLD, NEW = softmax(LOGITS, axis=1), softmax(LOGITS + 0.3 * _RNG.normal(size=(400, 3)), axis=1)
WORST = rel_entr(OLD, NEW).sum(axis=1).max()


def table(values):
    return pd.DataFrame(values, columns=CLASSES).assign(id=IDS)


def lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def shuffled_csv(values):
    table(values)[::-1][["unsure", "id", "no", "yes"]].to_csv("new.csv", index=False)
    return "new.csv"


def archive(values):
    np.savez("new.npz", logits=np.log(values[:, ::-1]) + 7, classes=CLASSES[::-1], id=IDS)
    return "new.npz"


def by_name(values):
    rows = table(np.log(values)).set_index("id").to_dict("index")
    return lines("new.jsonl", ({"id": name, "logprobs": row} for name, row in rows.items()))


def as_a_chat_api_lists_them(values, most=3):
    ranked = (sorted(zip(row, CLASSES, strict=True), reverse=True)[:most] for row in np.log(values))
    return lines(
        "new.jsonl", ({"top_logprobs": [{"token": t, "logprob": p} for p, t in row]} for row in ranked)
    )


@pytest.mark.parametrize(
    "form", [np.array, np.log, np.float32, shuffled_csv, archive, by_name, as_a_chat_api_lists_them]
)
def test_rows_are_matched_by_id_and_classes_by_name(form):
    assert caba.drift(table(OLD), form(NEW), {"id": IDS}).worst_kl == pytest.approx(WORST, abs=1e-6)


def test_the_candidate_passes_whole_or_not_at_all(cli):
    np.save("old.npy", OLD)
    np.save("new.npy", NEW)
    chats = lines(
        "anchors.jsonl", ({"id": name, "messages": [{"role": "user", "content": "?"}]} for name in IDS)
    )
    arguments = ["gate", "old.npy", "new.npy", "--anchors", chats, "--out", "out", "--json", "--budget"]
    refused, passed = cli(*arguments, WORST - 1e-4), cli(*arguments, WORST + 1e-4)
    assert (refused.status, passed.status, passed.json["step"]) == (3, 0, 1)
    assert passed.json["worst_anchor"] == IDS[rel_entr(OLD, NEW).sum(axis=1).argmax()]
    assert Path("out/model.npy").read_bytes() == Path("new.npy").read_bytes()
    assert cli("verify", "out").status == 0


def test_a_mixture_is_there_for_the_asking():
    result = caba.gate(OLD, table(NEW), {"id": IDS}, path="mixture", out="out")
    with np.load("out/model.npz") as shipped:
        mixed = softmax(shipped["logits"], axis=1)
    assert 0 < result.step < 1
    assert np.allclose(mixed, (1 - result.step) * OLD + result.step * NEW)
    assert result.worst_kl == pytest.approx(rel_entr(OLD, mixed).sum(axis=1).max())
    assert result.model.predict(IDS).tolist() == result.model.classes_[mixed.argmax(axis=1)].tolist()


CERTAIN = softmax(30 * np.eye(3)[np.arange(400) % 3], axis=1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: as_a_chat_api_lists_them(NEW, 2), "truncated top-k"),
        (lambda: as_a_chat_api_lists_them(softmax(LOGITS * 40, axis=1) + 1e-300, 2), "truncated top-k"),
        (lambda: np.log(np.sort(NEW)[:, :0:-1]), "truncated top-k"),
        (lambda: np.where(NEW.min(axis=1, keepdims=True) < NEW, NEW, 0), "truncated top-k"),
        (lambda: np.sort(CERTAIN)[:, :0:-1], "falling order"),
        (lambda: NEW.round(2), "sum to"),
        (lambda: LOGITS, "under the name 'logits'"),
        (lambda: np.where(NEW > 0.99, np.nan, NEW), "NaN"),
        (lambda: NEW[:, 0], "even if there are only two"),
        (lambda: NEW[1:], "399 rows"),
        (lambda: table(NEW)[1:], "no outputs for the ids 'q0'"),
        (lambda: table(NEW).assign(id="same"), "name several"),
        (lambda: table(NEW).assign(note="text"), "not a table of probabilities"),
    ],
)
def test_anything_but_whole_distributions_is_refused(make, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.gate(table(OLD), make(), {"id": IDS}, budget=99)


def test_a_store_keeps_tables_and_scores_them_by_id(cli):
    labels = pd.DataFrame({"id": IDS, "label": np.array(CLASSES)[OLD.argmax(axis=1)]})
    table(OLD).to_csv("old.csv", index=False)
    labels[:50].to_csv("anchors.csv", index=False)
    labels[50:].to_csv("examples.csv", index=False)
    candidate = shuffled_csv(NEW)
    for arguments in (["init", "old.csv", "--budget", 0.5], ["anchors", "add", "anchors.csv"]):
        assert cli(*arguments).status == 0
    cli("tasks", "add", "old", "--margin", 0.2)
    assert "also anchors" in cli("propose", candidate, "--utility", "anchors.csv").err

    outcome = cli("propose", candidate, "--utility", "examples.csv", "--json").json
    assert (outcome["verdict"], outcome["worst_kl"]) == (
        "accept",
        pytest.approx(rel_entr(OLD, NEW).sum(1)[:50].max()),
    )
    (claim,) = caba.Store().show(4).change.utility.claims
    assert claim.candidate_score == pytest.approx((OLD.argmax(1) == NEW.argmax(1))[50:].mean())
    assert cli("export", "out").status == 0
    assert Path("out/model.csv").read_bytes() == Path(candidate).read_bytes()
    assert cli("verify", "--recompute", "--json").json["recomputed"] == [3, 4]
