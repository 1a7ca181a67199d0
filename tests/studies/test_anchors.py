import numpy as np
import pytest
from scipy.spatial.distance import cdist

from studies import anchors
from studies._sensors.stream import gated, kl, plain

DESIGN = anchors.Design(capacities=(8,), faulty=(3,), violations=(0, 3), budgets=(0.01, 0.05, 5.0))


@pytest.fixture(scope="module")
def decision(stream):
    return stream.run(plain, gated)[2]


def test_each_selection_keeps_what_it_is_named_for(decision):
    pool, random = decision.update.old.anchors, np.random.default_rng(0)
    kept = {name: anchors.select(pool.features, 8, name, decision, random) for name in anchors.SELECTIONS}
    assert {own.shape for own in kept.values()} == {(8, 8)}
    most_moved = np.argsort(kl(decision.update.current, decision.candidate, pool))[-8:]
    assert np.array_equal(kept["conflict"], pool.features[np.sort(most_moved)])
    radii = {name: cdist(pool.features, own).min(axis=1).max() for name, own in kept.items()}
    assert min(radii, key=radii.get) == "coverage"


def test_a_fault_changes_as_many_anchors_as_it_says(decision):
    found = anchors.faulty_anchors(decision, DESIGN)
    changed = {
        name: (own != found["clean"]).any(axis=1).sum() for name, own in found.items() if name[0] == "3"
    }
    assert list(changed.values()) == [3, 3, 3]
    assert np.array_equal(found["stale"], found["clean"][: len(found["stale"])])
    assert len(found["stale"]) < len(found["clean"])


def test_faults_leaks_and_budgets_move_the_step_as_they_must(command, toy_file, brisk, monkeypatch):
    monkeypatch.setattr(anchors, "Settings", lambda: brisk)
    monkeypatch.setattr(anchors, "Design", lambda: DESIGN)
    result = command(anchors, "--data", toy_file, "--seeds", 1)
    step = {(row["anchors"], row["violations"]): row["step"]["value"] for row in result["faults"]}
    assert step["3 planted to block", "0"] < step["clean", "0"] <= step["3 planted to block", "3"]
    # Sparing the three worst anchors is the same as having them swapped out.
    assert step["clean", "0"] < step["3 swapped to pass", "0"] == step["clean", "3"]
    assert all(row["step"]["value"] >= step["clean", "0"] for row in result["selection"])
    assert [row["overlap_found"]["value"] for row in result["leaks"]] == [0, 100]
    strict, usual, loose = (row["step"]["value"] for row in result["sweep"])
    assert strict < usual == step["clean", "0"] < loose
