"""Each sort of classifier, through every verb. What ships is measured again with stock libraries."""

import json
from pathlib import Path

import numpy as np
import pytest

import caba
from tests.kinds.zoo import SORTS, by_class, divergences, pair, served

pytestmark = pytest.mark.parametrize("sort", SORTS)


def near(value):
    return pytest.approx(value, abs=1e-6)


def test_from_files_what_ships_has_the_receipts_figure(sort, cli):
    models = pair(sort)
    (current, candidate), (inputs, frame) = models.files(), models.rows(80, 3)
    frame.to_csv("anchors.csv", index=False)
    arguments = [current, candidate, "--anchors", "anchors.csv", "--json", *models.trust]
    before = served(current, inputs)

    whole = divergences(before, served(candidate, inputs)).max()
    assert float(cli("drift", *arguments).json["worst_kl"]) == pytest.approx(whole, rel=1e-5)

    assert cli("gate", *arguments, "--budget", 0.1, "--out", "out").status == 0
    receipt = json.loads(Path("out/receipt.json").read_text())["predicate"]
    found = divergences(before, served(Path("out"), inputs))
    assert (receipt["contract"]["path"], 0 < receipt["step"] < 1) == (models.path, True)
    assert receipt["measurement"]["worst_kl"] == near(found.max())
    assert receipt["measurement"]["mean_kl"] == near(found.mean())
    assert cli("verify", "out").status == 0


def test_in_memory_the_result_is_a_classifier(sort):
    models = pair(sort)
    inputs, _ = models.rows(80, 3)
    result = caba.gate(models.current, models.candidate, inputs, budget=0.1, out="out")
    model, before = result.model, served(models.files()[0], inputs)

    assert result.worst_kl == near(divergences(before, by_class(model, inputs)).max())
    assert result.worst_kl == near(divergences(before, served(Path("out"), inputs)).max())
    assert (model.predict(inputs) == model.classes_[model.predict_proba(inputs).argmax(axis=1)]).all()
    again = caba.load("out", trust_pickle=bool(models.trust))
    assert type(again) is type(model)
    assert np.allclose(again.predict_proba(inputs), model.predict_proba(inputs))
    with_itself = caba.gate(models.current, models.current, inputs)
    assert (with_itself.verdict, with_itself.witnesses) == ("reject", ())


def test_a_store_scores_ships_exports_and_recomputes(sort, cli):
    models = pair(sort)
    (current, candidate), (inputs, frame) = models.files(), models.rows(80, 3)
    frame.to_csv("anchors.csv", index=False)
    tested, examples = models.rows(400, 4, classes=4 if models.path == "graft" else 3)
    examples["task"] = np.where(examples["label"] == "taxi", "new", "old")
    examples.to_csv("examples.csv", index=False)

    assert cli("init", current, "--budget", 0.1, *models.trust).status == 0
    assert cli("anchors", "add", "anchors.csv", *models.trust).status == 0
    assert cli("tasks", "add", "old", "--margin", 0.1).status == 0
    outcome = cli("propose", candidate, "--utility", "examples.csv", "--json", *models.trust).json
    assert outcome["verdict"] == "accept", outcome["reason"]
    assert cli("export", "serving").status == 0

    found = divergences(served(current, inputs), served(Path("serving"), inputs))
    assert outcome["worst_kl"] == near(found.max())
    right = served(Path("serving"), tested).idxmax(axis=1) == examples["label"]
    claims = caba.Store().show(4).change.utility.claims
    assert {claim.task: near(claim.candidate_score) for claim in claims} == dict(
        right.groupby(examples["task"]).mean()
    )
    assert cli("verify", "--recompute", "--json", *models.trust).json["recomputed"] == [3, 4]
