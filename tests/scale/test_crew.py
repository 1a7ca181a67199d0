"""Two processes give the answer of one, or none."""

import json
import os
import subprocess
import sys

import pytest

import caba
from tests.retention.language import ANCHORS, make_adapter, make_model, save_model
from tests.scale import crew
from tests.store import world


def write(path, anchors):
    path.write_text("".join(json.dumps(anchor) + "\n" for anchor in anchors))


@pytest.fixture
def inputs(base, lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "anchors.jsonl", ANCHORS)
    return base, lora, "--anchors", "anchors.jsonl"


def test_torchrun_keeps_the_step_that_one_process_keeps(inputs, tmp_path):
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={crew.free_port()}", "-m", "caba", "gate", *inputs]
    run = subprocess.run(
        [sys.executable, "-m", *command, "--out", "out", "--json"],
        env=os.environ | crew.LOOPBACK,
        stdout=subprocess.PIPE,
        check=True,
    )

    found, alone = json.loads(run.stdout), caba.gate(*inputs[:2], ANCHORS)
    assert 0 < alone.step < 1
    assert (found["step"], found["worst_anchor"]) == (alone.step, alone.worst_anchor)
    assert found["drift"]["mean_kl"] == pytest.approx(alone.drift.mean_kl, rel=1e-4)
    assert caba.verify(tmp_path / "out").files


def test_drift_under_a_contract_that_reads_labels(inputs, tmp_path):
    run = crew.run(tmp_path, "drift", *inputs, "--contract", "bits")

    alone = caba.drift(*inputs[:2], ANCHORS, contract="bits")
    assert (run.statuses, run.json["positions"]) == ([0, 0], alone.positions)
    assert run.json["score"] == pytest.approx(alone.score, rel=1e-4)


def test_proposals_are_held_to_a_pinned_reference_and_a_killed_worker_commits_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = save_model(make_model(), tmp_path / "base")
    lora = make_adapter(base, tmp_path / "lora", scale=0.1)
    store = caba.Store.init(base, retention_only=True)
    store.add_anchors(ANCHORS, group="chat")
    world.edit_contract("# reference_budget = 0.5", "reference_budget = 0.12")
    assert store.propose(lora)
    entries = len(store.log())

    killed = crew.run(tmp_path, "propose", lora, fault=crew.dies_while_scoring)
    assert killed.statuses == [2, -9]
    assert "lost contact" in killed.json["error"]
    assert len(store.log()) == entries

    run = crew.run(tmp_path, "propose", lora)
    assert run.statuses == [0, 0]
    assert "too far from the reference" in run.json["reason"]
    assert len(store.log()) == entries + 1
    assert len(store.verify(recompute=True).recomputed) == 2


def test_a_worker_that_measures_another_model_is_caught(inputs, tmp_path):
    run = crew.run(tmp_path, "gate", *inputs, "--out", "out", fault=crew.builds_another_step)
    assert "disagree" in run.json["error"]
    assert not (tmp_path / "out").exists()


def test_an_anchor_that_nobody_scored_stops_the_run(inputs, tmp_path):
    with pytest.raises(json.JSONDecodeError):  # A crash, which prints no verdict.
        crew.run(tmp_path, "gate", *inputs, "--out", "out", "--budget", 100, fault=crew.skips_an_anchor)
    assert not (tmp_path / "out").exists()


def test_machines_with_different_files_are_refused(base, inputs, tmp_path):
    make_adapter(base, tmp_path / "lora")
    make_adapter(base, tmp_path / "elsewhere" / "lora", seed=2)
    write(tmp_path / "elsewhere" / "anchors.jsonl", ANCHORS)
    run = crew.run(tmp_path, "drift", base, "lora", *inputs[2:], fault=crew.has_other_files)
    assert "Process 1 differs from the first in 'the candidate'." in run.json["error"]
