"""Kinds that users add, and the examples."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import caba
from caba._models import kinds
from examples.own_kind import CentroidKind, Centroids

ROOT = Path(__file__).parents[2]
CURRENT = Centroids({"cat": [-2.0, 0.0], "dog": [2.0, 0.0]})
CANDIDATE = Centroids({"dog": [2.0, 0.6], "cat": [-2.0, -0.2]})
ANCHORS = np.random.default_rng(0).normal(size=(50, 2))


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(kinds, "REGISTERED", {})
    yield
    kinds._installed.cache_clear()


def probabilities(model):
    centres = np.array([model.centres[name] for name in ("cat", "dog")])
    return softmax(-((ANCHORS[:, None] - centres) ** 2).sum(axis=2) / 2, axis=1)


def test_the_router_example_learns_the_new_intent(capsys):
    runpy.run_path(ROOT / "examples" / "router.py")
    printed = capsys.readouterr().out
    assert "Path: graft" in printed
    assert re.search(r"shipped +old intents 100% +travel +(100|9\d)%", printed)


def test_the_own_kind_example_gates_and_recomputes(capsys):
    runpy.run_path(ROOT / "examples" / "own_kind.py", run_name="__main__")
    assert "Recomputed entries: [2]" in capsys.readouterr().out


def test_an_installed_package_adds_its_kind_to_the_command_line(cli, tmp_path, monkeypatch):
    for name, model in (("current", CURRENT), ("candidate", CANDIDATE)):
        Path(name).mkdir()
        CentroidKind().save(model, Path(name))
    np.save("anchors.npy", ANCHORS)
    arguments = ["gate", "current/model.centroids", "candidate", "--anchors", "anchors.npy", "--out", "out"]
    assert cli(*arguments).status == 2

    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[caba.kinds]\ncentroids = examples.own_kind:CentroidKind\n")
    monkeypatch.syspath_prepend(tmp_path)
    kinds._installed.cache_clear()
    result = cli(*arguments, "--json").json

    expected = rel_entr(probabilities(CURRENT), probabilities(caba.load("out"))).sum(axis=1).max()
    assert (0 < result["step"] < 1, result["worst_kl"]) == (True, pytest.approx(expected))


def test_without_interpolate_a_kind_is_mixed_and_with_new_classes_grafted():
    class Plain(CentroidKind):
        interpolate = caba.RowKind.interpolate

    Plain().register()
    result = caba.gate(CURRENT, CANDIDATE, ANCHORS, out="mixed")
    expected = (1 - result.step) * probabilities(CURRENT) + result.step * probabilities(CANDIDATE)
    assert np.allclose(caba.load("mixed").predict_proba(ANCHORS), expected)
    assert result.worst_kl == pytest.approx(rel_entr(probabilities(CURRENT), expected).sum(axis=1).max())

    grafted = caba.gate(CURRENT, Centroids(CANDIDATE.centres | {"owl": [0.0, 9.0]}), ANCHORS)
    assert grafted.model.predict(np.array([[0.0, 9.0], [2.0, 0.0]])).tolist() == ["owl", "dog"]


def test_a_model_that_saving_changes_does_not_ship():
    class Lossy(CentroidKind):
        def save(self, model, folder):
            super().save(
                Centroids({name: np.round(at).tolist() for name, at in model.centres.items()}), folder
            )

    Lossy().register()
    for budget in (0.05, 100):
        with pytest.raises(caba.InputError, match="Saved and loaded again"):
            caba.gate(CURRENT, CANDIDATE, ANCHORS, budget=budget, out="out")
    assert not Path("out").exists()


def test_a_store_names_the_kind_that_is_not_registered():
    CentroidKind().register()
    store = caba.Store.init(CURRENT, retention_only=True)
    kinds.REGISTERED.clear()
    assert store.verify().entries == 1
    with pytest.raises(caba.InputError, match="'centroids', which is not registered"):
        store.add_anchors(ANCHORS)
