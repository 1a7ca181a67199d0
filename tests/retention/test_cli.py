import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caba


def test_an_accept_is_readable_and_exits_0(cli, heads):
    run, result = cli(*heads.gate), caba.gate(heads.current, heads.candidate, heads.anchors)
    worst = result.drift.worst[0]

    assert run.status == 0
    assert run.out.startswith(f"ACCEPT  Step {result.step}")
    for part in (
        "Whole candidate",
        f"{result.candidate_kl:.4g}",
        f"{worst.before:.1%} → {worst.after:.1%}",
        "retention key",
    ):
        assert part in run.out
    assert sorted(path.name for path in heads.out.iterdir()) == ["model.npz", "receipt.json"]


def test_a_rejection_exits_3_writes_no_model_and_suggests_a_grid_that_works(cli, heads):
    run = cli(*heads.gate, "--budget", 0.0002, "--json")

    assert run.status == 3
    assert run.json.items() >= {"verdict": "reject", "step": 0, "budget": 0.0002, "model": None}.items()
    assert sorted(path.name for path in heads.out.iterdir()) == ["receipt.json"]
    grid = run.json["reason"].split("--grid ")[1].split()[0]
    assert cli(*heads.gate, "--budget", 0.0002, "--grid", grid).status == 0


def test_json_has_the_fields_of_python(cli, heads):
    gate, drift = cli(*heads.gate, "--json", "--trace").json, cli("drift", *heads.gate[1:5], "--json").json
    result = caba.gate(heads.current, heads.candidate, heads.anchors, trace=True)

    for name in ("verdict", "reason", "step", "worst_kl", "worst_anchor", "budget"):
        assert gate[name] == getattr(result, name)
    assert gate["seconds"] > 0
    assert gate["trace"][0] == {
        "step": 1,
        "anchor": drift["worst_anchor"],
        "kl": drift["worst_kl"],
        "score": drift["worst_kl"],
        "tag": None,
        "fits": False,
    }
    assert 0 < drift["mean_kl"] < drift["worst_kl"]


def test_infinity_is_valid_json(cli, heads):
    np.savez(heads.candidate, weight=heads.old["weight"], bias=[0, 0, 0, -np.inf])
    assert cli(*heads.gate, "--json").json["worst_kl"] == "Infinity"


def test_ids_stay_text_in_a_terminal(cli, heads, tmp_path):
    np.savez(tmp_path / "a.npz", features=heads.rows, id=[f"\x1b[2J[bold]{n}" for n in range(40)])
    run = cli(*heads.gate, "--anchors", tmp_path / "a.npz", "--trace", "--budget", 1e-9)
    assert "\x1b" not in run.out
    assert r"\x1b[2J[bold]" in run.out


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


FAULTS = {
    "another shape": (lambda h: np.savez(h.candidate, weight=np.ones((5, 6)), bias=np.ones(5)), "(5, 6)"),
    "transposed": (
        lambda h: np.savez(h.current, weight=h.old["weight"].T, bias=h.old["bias"]),
        "classes × features",
    ),
    "no bias": (lambda h: np.savez(h.candidate, weight=h.new["weight"]), "'weight' and 'bias'"),
    "NaN weight": (
        lambda h: np.savez(h.candidate, weight=h.new["weight"] * np.nan, bias=h.new["bias"]),
        "NaN",
    ),
    "pickled": (lambda h: np.savez(h.candidate, weight=np.array([{}]), bias=h.new["bias"]), "candidate.npz"),
    "cut head": (lambda h: cut(h.candidate), "candidate.npz: not a whole"),
    "empty head": (lambda h: h.current.write_bytes(b""), "current.npz: not a whole"),
    "missing head": (lambda h: h.current.unlink(), "current.npz: cannot be read"),
    "narrow anchors": (lambda h: np.save(h.anchors, h.rows[:, :5]), "5 features"),
    "flat anchors": (lambda h: np.save(h.anchors, h.rows[0]), "shape (6,)"),
    "NaN anchor": (
        lambda h: np.save(h.anchors, [*h.rows[:7], [0, 0, np.nan, 0, 0, 0]]),
        "anchor '7' has nan in feature 2",
    ),
    "no anchors": (lambda h: np.save(h.anchors, h.rows[:0]), "no anchors"),
    "cut anchors": (lambda h: cut(h.anchors), "ends before its last row"),
    "empty anchors": (lambda h: h.anchors.write_bytes(b""), "anchors.npy: not a whole"),
    "out is a file": (lambda h: h.out.write_text("mine"), "this is a file"),
    "out holds other things": (
        lambda h: h.out.mkdir() or (h.out / "notes.txt").write_text("mine"),
        "'notes.txt'",
    ),
    "budget": (lambda h: h.gate.extend(["--budget", "nan"]), "budget"),
    "temperature": (lambda h: h.gate.extend(["--temperature", "0"]), "temperature"),
    "key": (lambda h: h.gate.extend(["--key", h.anchors]), "not a PEM key"),
    "usage": (lambda h: h.gate.extend(["--grid", "fine"]), "--grid"),
    "unknown kind": (lambda h: h.gate.__setitem__(2, Path(__file__)), "not a kind of model"),
    "two kinds": (lambda h: h.gate.__setitem__(2, h.anchors), "two models of one kind"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(cli, heads, tmp_path, fault):
    spoil, cause = FAULTS[fault]
    spoil(heads)
    before = sorted(tmp_path.rglob("*"))

    run = cli(*heads.gate, "--json")

    assert run.status == 2
    assert cause in run.err
    assert cause in run.json["error"]
    assert sorted(tmp_path.rglob("*")) == before


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "caba", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "scipy", "torch", "polars", "pydantic", "rich", "sqlalchemy"}
    assert "gate" in done.stdout


def test_every_public_name_loads():
    assert all(getattr(caba, name).__doc__ for name in caba.__all__)
