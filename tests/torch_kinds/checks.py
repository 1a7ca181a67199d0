"""What every kind must do, judged by a plain measurement of the files that shipped."""

import json
from pathlib import Path

import pytest

import caba


def receipt(folder):
    return json.loads(Path(folder, "receipt.json").read_bytes())["predicate"]


def gates(current, candidate, anchors, measure, *, out="shipped", **options):
    """`measure` takes a folder, and gives its model's worst drift by stock libraries alone."""
    result = caba.gate(current, candidate, anchors, out=out, **options)
    assert result, result.reason
    found = measure(out)
    assert result.worst_kl == pytest.approx(found, rel=2e-3, abs=1e-7)
    assert receipt(out)["measurement"]["worst_kl"] == result.worst_kl
    assert found <= result.budget
    return result


def contract(**keys):
    """Add keys to [retention]."""
    file, lines = Path("caba.toml"), "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    file.write_text(
        file.read_text(encoding="utf-8").replace("[retention]\n", f"[retention]\n{lines}"), "utf-8"
    )


def keeps(store, anchors, candidates, drift):
    """Ship each in turn. `drift` takes two exported folders, and measures them with stock libraries."""
    store.add_anchors(anchors)
    store.export("v0")
    for n, candidate in enumerate(candidates, 1):
        outcome = store.propose(candidate)
        assert outcome.verdict == "accept", outcome.reason
        store.export(f"v{n}")
        assert outcome.worst_kl == pytest.approx(drift(f"v{n - 1}", f"v{n}"), rel=2e-3, abs=1e-7)
        assert outcome.references[0].worst_kl == pytest.approx(drift("v0", f"v{n}"), rel=2e-3, abs=1e-7)
    assert len(store.verify(recompute=True).recomputed) == len(candidates)
    return outcome
