"""Blends over several updates: they stay small, and what replaces them is gated too."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import caba
from caba._models.estimators import distilling
from tests.kinds import zoo
from tests.kinds.zoo import NAMES, by_class, divergences, points, served

ANCHORS, LESSONS = points(100, 100)[0], points(300, 101)[0]


def retrained(seed, classes=3):
    features, labels = points(60, seed, classes, spread=1.5)
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(
        features, labels % 2 if classes == 2 else NAMES[labels]
    )


def test_a_store_distils_a_mixture_before_it_passes_the_limit(monkeypatch):
    store = caba.Store.init(retrained(0), retention_only=True, budget=0.01)
    contract = Path("caba.toml")
    contract.write_text(contract.read_text().replace("[retention]", "[retention]\nmax_parts = 3"))
    store.add_anchors(ANCHORS)
    store.add_anchors(LESSONS[:1] + 1, group="odd")
    store.mark_anchors("quarantine", "odd", reason="odd")
    for seed in (1, 2):
        assert 0 < store.propose(retrained(seed)).step < 1
    store.export("three")
    assert len(caba.load("three").estimators_) == 3

    with pytest.raises(caba.InputError, match="mixture of 4 models, and at most 3"):
        store.propose(retrained(3))
    for anchor in (ANCHORS[7:8], LESSONS[:1] + 1):
        with pytest.raises(caba.InputError, match="are anchors, the first in row 300"):
            store.propose(retrained(3), distil=np.vstack([LESSONS, anchor]))

    seen, fit = [], distilling.distil
    monkeypatch.setattr(distilling, "distil", lambda *given: seen.append(given[1]) or fit(*given))
    outcome = store.propose(retrained(3), distil=LESSONS)
    store.export("one")
    assert seen
    assert all(np.array_equal(inputs, LESSONS) for inputs in seen)
    assert type(caba.load("one")) is Pipeline
    assert store.show(outcome.entry).change.gate.contract.path == "distilled-mixture"
    found = divergences(served(Path("three"), ANCHORS), served(Path("one"), ANCHORS)).max()
    assert outcome.worst_kl == pytest.approx(found)
    assert outcome.entry in store.verify(recompute=True).recomputed


def test_a_distilled_binary_model_follows_the_mixture():
    current, candidate = retrained(0, 2), retrained(1, 2)
    result = caba.gate(current, candidate, ANCHORS, budget=0.005, max_parts=1, distil=LESSONS)
    mixture = (1 - result.step) * by_class(current, ANCHORS) + result.step * by_class(candidate, ANCHORS)
    assert (0 < result.step < 1, result.model[-1].coef_.shape) == (True, (1, 4))
    apart = [divergences(mixture, by_class(model, ANCHORS)).mean() for model in (result.model, current)]
    assert apart[0] < apart[1] / 5


@pytest.mark.parametrize("sort", ["forest", "xgboost", "lightgbm"])
def test_distilled_trees_ship_only_as_measured(sort):
    models = zoo.pair(sort)
    inputs, lessons = models.rows(30, 3)[0], models.rows(200, 5)[0]
    options = {"divergence": "total-variation", "budget": 0.3, "grid": 0.25}
    result = caba.gate(
        models.current, models.candidate, inputs, max_parts=1, distil=lessons, out="out", **options
    )
    found = (served(models.files()[0], inputs) - served(Path("out"), inputs)).abs().sum(axis=1).max() / 2
    assert (result.verdict, result.path_facts["models"]) == ("accept", 1)
    assert "distilled" in result.reason
    assert result.score == pytest.approx(found, abs=1e-6)


def test_a_poor_student_is_rejected_though_its_mixture_fits():
    models = zoo.pair("forest")
    assert caba.gate(models.current, models.candidate, ANCHORS, budget=0.3, grid=0.25)
    result = caba.gate(
        models.current, models.candidate, ANCHORS, budget=0.3, grid=0.25, max_parts=1, distil=LESSONS[:3]
    )
    assert (result.verdict, result.model) == ("reject", None)
    assert "after distilling" in result.reason


def test_a_graft_is_updated_again_and_held_to_a_reference_with_fewer_classes():
    store = caba.Store.init(retrained(0), retention_only=True)
    store.add_anchors(pd.DataFrame(ANCHORS))
    assert store.propose(retrained(1, classes=4)).verdict == "accept"
    second = store.propose(retrained(2, classes=4))
    store.export("first", "v0")
    store.export("last")
    (reference,) = store.show(second.entry).change.gate.references
    found = divergences(served(Path("first"), ANCHORS), served(Path("last"), ANCHORS)).max()
    assert (second.verdict, reference.worst_kl) == ("accept", pytest.approx(found))
    assert sorted(path.name for path in Path("last").iterdir())[:3] == [
        "0.0.model.skops",
        "0.1.model.skops",
        "0.blend.json",
    ]


def test_a_protected_task_with_labels_that_no_model_knows_is_refused():
    models = zoo.pair("one-versus-rest")
    store = caba.Store.init(models.current)
    store.add_anchors(models.rows(50, 3)[1])
    store.add_task("old")
    examples = models.rows(300, 4)[1]
    with pytest.raises(caba.InputError, match=r"labels 'BILL'.* are not among the classes of v0"):
        store.propose(models.candidate, utility=examples.assign(label=examples["label"].str.upper()))
    assert store.state().account.attempts == 0
