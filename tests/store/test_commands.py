"""The store through the command line: anchors, tasks, undoing, keys and storage."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest

import caba
from caba._receipts.signing import new_key_pair
from tests.store import world
from tests.store.world import evidence, head, saved


def refusal(cli, *arguments):
    run = cli(*arguments, "--json")
    assert run.status == 2, run.out + run.err
    return run.json["error"]


def test_every_command_prints_for_a_person_and_for_a_script(cli):
    world.anchors().write_csv("first.csv")
    saved(head(), "v0.npz")
    saved(head(skill=1), "good.npz")
    saved(head(drift=50), "far.npz")
    world.examples().write_csv("examples.csv")
    world.examples().write_csv("audit.csv")
    steps = [
        ("init v0.npz", 0, "now serves as v0"),
        ("anchors add first.csv", 0, "added 60 anchors (first)"),
        ("tasks add old", 0, "reference v0"),
        ("propose good.npz --new-task new", 0, "Evidence for attempt 1"),
        ("status", 0, "Evidence for attempt 1"),
        ("show", 0, "STAGED"),
        ("withdraw --reason busy", 0, "busy"),
        ("propose good.npz --utility examples.csv", 0, "Both keys pass"),
        ("propose far.npz", 3, "No step fits"),
        ("show", 0, "REJECT"),
        ("override --reason launch", 0, "waiving retention and utility"),
        ("rollback", 0, "from v2 to v1"),
        ("tasks list", 0, "protected"),
        ("anchors list --all", 0, "first/59"),
        ("opportunities --utility audit.csv", 0, "Missed 1 of 2"),
        ("log", 0, "shipped v1"),
        ("export out", 0, "Wrote v1"),
        ("report", 0, "report.html"),
        ("verify --recompute", 0, "4 decisions came out the same"),
        ("gc --keep 0", 0, "Freed"),
    ]
    for line, status, words in steps:
        run = cli(*line.split())
        assert (run.status, words in " ".join(run.out.split())) == (status, True), (line, run.out, run.err)
    shutil.rmtree(".caba")
    for line, status, _ in steps:
        run = cli(*line.split(), "--json")
        assert (run.status, type(run.json)) == (status, dict), line


@pytest.mark.usefixtures("plain")
def test_status_loads_no_numeric_library():
    script = "import sys, caba; caba.Store().status(); print({'numpy', 'polars', 'alembic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_quarantined_anchors_do_not_protect_and_pinned_ones_stay(plain, cli):
    worst = plain.propose(head(drift=50)).worst_anchor
    assert cli("anchors", "quarantine", worst, "--reason", "mislabelled").status == 0
    assert plain.propose(head(drift=50)).worst_anchor != worst
    assert plain.show().change.gate.anchors.count == 59
    cli("anchors", "release", "first")
    assert plain.propose(head(drift=50)).worst_anchor == worst
    cli("anchors", "pin", "first/0", "first/1")
    assert "is pinned" in refusal(cli, "anchors", "remove", "--tag", "odd")
    cli("anchors", "unpin", "first/1")
    assert cli("anchors", "remove", "--tag", "odd", "--json").json["count"] == 30
    assert cli("anchors", "select", "--keep", 1).status == 0
    assert [anchor["id"] for anchor in plain.anchors()] == ["first/0"]
    assert plain.verify(recompute=True).recomputed == [2, 4, 6]


def test_a_capacity_and_duplicates(plain, cli):
    world.edit_contract("# capacity = 10000", "capacity = 70")
    world.anchors(count=80).write_csv("more.csv")
    assert "That makes 80 anchors" in refusal(cli, "anchors", "add", "more.csv")
    assert "left out 60" in cli("anchors", "add", "more.csv", "--select", "reservoir").out
    assert len(plain.anchors()) == 70


def test_coverage_reports_the_true_radius(plain, cli):
    radius = cli("anchors", "select", "--keep", 10, "--by", "coverage", "--json").json["radius"]
    rows = world.rows("old", 60, 1)
    kept = rows[[int(anchor["id"].removeprefix("first/")) for anchor in plain.anchors()]]
    assert radius == pytest.approx(np.linalg.norm(rows[:, None] - kept, axis=2).min(1).max(), rel=1e-5)


def test_conflict_keeps_what_the_last_candidate_moved_most(plain):
    plain.propose(head(drift=50))
    plain.select_anchors(5, by="conflict")
    worst = np.argsort(-world.kl(head(), head(drift=50), world.rows("old", 60, 1)))[:5]
    assert {anchor["id"] for anchor in plain.anchors()} == {f"first/{row}" for row in worst}


def test_an_override_is_charged_and_moves_no_reference(store, cli):
    store.propose(head(skill=1), new_task="new")
    assert cli("override", "--reason", "demo day", "--who", "ops", "--json").json["waived"] == ["utility"]
    store.override(head(drift=50), reason="outage")
    state = store.state()
    assert (state.serving, state.protected, state.references) == (2, {"old": 0}, {0})
    assert (state.account.attempts, state.account.unaccepted) == (2, 2)
    assert "from its reference, v0" in store.propose(head(drift=50.01)).reason


def test_a_rollback_keeps_references_and_warns(store, cli):
    store.propose(head(skill=1), utility=world.examples())
    (warning,) = cli("rollback", "--json").json["warnings"]
    assert "older than the reference v1" in warning
    assert store.state().protected == {"old": 0, "new": 1}
    assert np.array_equal(world.served(store).weight, head().weight)
    assert "nothing came before" in refusal(cli, "rollback")
    assert "no version 7" in refusal(cli, "rollback", "v7")


def test_results_on_a_runner_that_saw_no_request_must_name_their_attempt(store, cli):
    store.propose(head(skill=1))
    Path(".caba/request.json").unlink()
    results = evidence(staged={"old": 1}, v0={"old": 1})
    with pytest.raises(caba.InputError, match="add --attempt 1"):
        store.admit(results)
    request = cli("export", "models", "--requested", "--json").json["request"]
    assert request == json.loads(Path("models/request.json").read_text())
    assert [caba.verify(f"models/{name}").files for name in request["models"]] == [1, 1]
    assert "not empty" in refusal(cli, "export", "models", "--requested")
    assert store.admit(results)
    assert "nothing is requested" in refusal(cli, "export", "again", "--requested")


def test_export_replaces_only_an_untouched_export(plain, cli):
    plain.export("out")
    plain.propose(head(skill=1))
    assert plain.export("out")["model"] == "v1"
    Path("out/notes.txt").write_text("mine")
    assert "would be lost" in refusal(cli, "export", "out")
    assert "did not write" in refusal(cli, "export", Path.home())
    assert "inside the store" in refusal(cli, "export", ".caba/out")
    assert Path("out/notes.txt").read_text() == "mine"


def test_gc_frees_the_past_and_keeps_references(plain, cli):
    for skill in (1, 2, 3):
        plain.propose(head(skill=skill))
    world.artifact("partial-left-by-a-crash").write_bytes(b"12345")
    assert plain.gc(dry_run=True) == {"files": 1, "bytes": 5, "dry_run": True}
    assert plain.gc()["files"] == 1
    plain.export("out", "v1")
    plain.gc(keep=2)
    assert "freed by caba gc" in refusal(cli, "rollback", "v1")
    assert [plain.export("out", version)["model"] for version in (0, 2, 3)] == ["v0", "v2", "v3"]
    assert plain.verify().files == len(list(world.artifact().iterdir()))


def test_stores_that_share_a_url_never_free_each_others_files(tmp_path):
    url = f"memory://{tmp_path.name}"
    first, second = (caba.Store.init(head(skill=n), f"model{n}", artifacts=url) for n in (1, 2))
    assert second.gc(keep=0)["files"] == 0
    assert np.array_equal(world.served(first).weight, head(skill=1).weight)
    assert len(fsspec.filesystem("memory").find(url)) == 2


def test_a_runner_needs_only_the_contract_and_the_secret(store, storage, cli, monkeypatch):
    Path("runner").mkdir()
    shutil.copy("caba.toml", "runner")
    if not storage:
        monkeypatch.setenv("CABA_DATABASE", f"sqlite:///{store.root}/.caba/ledger.sqlite")
        shutil.copytree(world.artifact().parent, f"shared/{store.status()['store']}")
        monkeypatch.setenv("CABA_ARTIFACTS", str(store.root / "shared"))
    monkeypatch.setenv("CABA_SIGNING_KEY", world.key_file().read_text())
    world.key_file().unlink()
    monkeypatch.chdir("runner")
    assert caba.Store().propose(head(skill=1), utility=world.examples())
    assert (store.status()["version"], cli("verify", "--json").json["signer"]) == (1, "trusted")
    # A history that someone else signed from its first entry.
    monkeypatch.setenv("CABA_SIGNING_KEY", new_key_pair()[0].decode())
    assert cli("verify").status == 5


def test_the_key_is_private_and_outside_the_store(cli):
    caba.Store.init(head())
    key = world.key_file()
    assert (key.stat().st_mode & 0o777, Path(".caba").stat().st_mode & 0o777) == (0o600, 0o700)
    shutil.copy(key, ".caba/key.pem")
    assert "Keep it elsewhere" in refusal(cli, "tasks", "add", "old", "--key", ".caba/key.pem")
    key.chmod(0o644)
    assert "chmod 600" in refusal(cli, "tasks", "add", "old")


def test_mistakes_in_starting(cli):
    model = saved(head(), "v0.npz")
    assert "caba init MODEL" in refusal(cli, "status")
    for option, url in (
        ("--database", "postgresql://u:hunter2@/db"),
        ("--artifacts", "memory://u:hunter2@x"),
    ):
        error = refusal(cli, "init", model, option, url)
        assert ("no password" in error, "hunter2" in error) == (True, False)
    assert "must be a URL" in refusal(cli, "init", model, "--database", "ledger.db")
    assert "cannot be opened" in refusal(cli, "init", model, "--artifacts", "nowhere://models")
    assert not Path("caba.toml").exists()
    cli("init", model)
    assert "already holds a history" in refusal(cli, "init", model)
    world.edit_contract("budget = 0.05", "budgit = 0.05")
    assert "Did you mean 'budget'" in refusal(cli, "status")


def test_a_version_is_never_taken_from_an_entry_that_the_state_denies(plain, cli):
    plain.propose(head(skill=1))
    plain.add_task("old")
    other = plain.show(0).change.version.model.model_dump()
    world.rewrite(
        0, lambda entry: entry["change"]["version"]["model"].update(other, name="x"), world.key_file()
    )
    assert (cli("export", "out", "--model", "v0").status, cli("report").status) == (5, 5)
