"""Whatever is changed, `verify` exits 5 and names it."""

import json
import shutil
from pathlib import Path

import pytest

import caba
from caba._receipts.signing import new_key_pair
from tests.store import world
from tests.store.world import artifact, head, ledger, rewrite


@pytest.fixture
def history(store):
    """Entries 0 to 2 set up; 3 and 4 ship v1; 5 is a rejection."""
    store.propose(head(skill=1, drift=0.02), utility=world.examples())
    store.propose(head(drift=50))
    return store


@pytest.fixture
def stranger():
    Path("stranger.pem").write_bytes(new_key_pair()[0])
    Path("stranger.pem").chmod(0o600)
    return "stranger.pem"


def fault(cli, *options):
    run = cli("verify", *options)
    assert run.status == 5, run.out + run.err
    return run.err


def test_three_things_are_reported_apart(history, cli, stranger, monkeypatch):
    result = cli("verify", "--json").json
    assert (result["integrity"], result["signer"], result["checkpoint"]) == ("intact", "trusted", None)
    assert (result["entries"], result["files"]) == (6, len(list(artifact().iterdir())))
    public = world.key_file().with_suffix(".pub")
    world.key_file().unlink()
    assert "NOT CHECKED" in cli("verify").out
    monkeypatch.setenv("CABA_TRUST", str(public))
    assert cli("verify", ".", "--json").json["signer"] == "trusted"
    assert "Entry 0, and 5 more, is signed by" in fault(cli, "--trust", stranger)
    assert history.status()["version"] == 1


@pytest.mark.usefixtures("history")
def test_editing_dropping_or_reordering_any_entry_is_named(cli):
    original = ledger("SELECT * FROM entries ORDER BY number")

    def restore():
        ledger("DELETE FROM entries")
        for row in original:
            ledger(
                "INSERT INTO entries VALUES (:number, :kind, :version, :candidate, :items, :envelope)",
                **row._asdict(),
            )

    for number in range(6):
        rewrite(number, lambda entry: entry.update(actor="someone else"))
        assert f"Entry {number}: its signature" in fault(cli)
        ledger("UPDATE entries SET envelope = '[]' WHERE number = :n", n=number)
        assert f"Entry {number}: " in fault(cli)
        ledger("DELETE FROM entries WHERE number = :n", n=number)
        assert f"Entry {number} is missing" in fault(cli)
        restore()
        if number < 5:
            for old, new in ((number, 99), (number + 1, number), (99, number + 1)):
                ledger("UPDATE entries SET number = :new WHERE number = :old", old=old, new=new)
            assert f"Entry {number}: its place holds entry {number + 1}" in fault(cli)
            restore()
    assert cli("verify").status == 0


@pytest.mark.usefixtures("history")
def test_signing_again_does_not_hide_an_edit(cli, stranger):
    rewrite(5, lambda entry: entry.update(actor="someone else"), stranger)
    assert "Entry 5 is signed by" in fault(cli)
    rewrite(2, lambda entry: entry.update(actor="someone else"), world.key_file())
    assert "Entry 2 is not the one that entry 3 follows" in fault(cli)


@pytest.mark.parametrize(
    ("lie", "found"),
    [
        (lambda change: change["gate"]["measurement"].update(worst_kl=0.06), "does not fit the budget"),
        (lambda change: change["gate"]["references"][0].update(worst_kl=0.6), "does not fit the budget"),
        (lambda change: change["utility"]["claims"][1].update(status="open"), "comparisons or version deny"),
        (lambda change: change["utility"]["claims"].pop(), "not those that its request fixed"),
        (lambda change: change["request"].update(accept_level=0.5), "another request"),
        (lambda change: change["utility"].update(promoted=["old"]), "state that it signed"),
    ],
)
def test_a_signature_does_not_excuse_a_broken_rule(store, cli, lie, found):
    store.propose(head(skill=1), utility=world.examples())
    rewrite(4, lambda entry: lie(entry["change"]), world.key_file())
    assert found in fault(cli)


def test_recompute_finds_a_measurement_that_was_signed_and_false(plain, cli):
    plain.propose(head(drift=1))

    def understate(entry):
        gate = entry["change"]["gate"]
        gate["measurement"]["worst_kl"] = gate["budgets"][0]["score"] = 0.001

    rewrite(2, understate, world.key_file())
    assert cli("verify").status == 0
    assert "Entry 2: measured again" in fault(cli, "--recompute")


def test_recompute_finds_counts_that_the_scores_do_not_give(store, cli):
    store.propose(head(skill=1), utility=world.examples())
    rewrite(4, lambda entry: entry["change"]["utility"]["claims"][0].update(wins=149), world.key_file())
    assert "Entry 4: judged again" in fault(cli, "--entry", 4)


def test_a_swapped_model_or_anchor_file_is_named_and_never_used(history, cli):
    state = history.state()
    model, anchors = artifact(state.current.model.files["model.npz"]), artifact(state.groups["first"].file)
    shutil.rmtree(".caba/cache", ignore_errors=True)
    whole = model.read_bytes()
    shutil.copy(world.saved(head(drift=9), "other.npz"), model)
    assert "model.npz of the " in fault(cli)
    assert (cli("export", "out").status, cli("propose", "other.npz").status) == (5, 5)
    assert not Path("out").exists()
    model.write_bytes(whole)
    shutil.rmtree(".caba/cache", ignore_errors=True)
    shutil.copy("other.npz", anchors)
    assert "Entry 1: the anchors of group first has changed" in fault(cli)
    assert cli("propose", "other.npz").status == 5
    anchors.unlink()
    assert "first is missing" in fault(cli)


@pytest.mark.usefixtures("history")
def test_the_cached_state_and_the_index_columns_are_checked(cli):
    ledger("UPDATE head SET state = replace(state, :a, :b)", a='"attempts":1', b='"attempts":0')
    assert "head row" in fault(cli)
    assert (cli("status").status, cli("rollback").status) == (5, 5)
    ledger("UPDATE entries SET items = NULL")
    assert "Entry 3: its row's columns" in fault(cli)


def test_a_removed_tail_or_a_fork_shows_only_against_a_checkpoint(history, cli):
    ((state,),) = ledger("SELECT state FROM head")
    history.rollback()
    assert cli("verify", "--save-checkpoint", "kept.json").status == 0
    assert cli("verify", "--checkpoint", "kept.json", "--json").json["checkpoint"] == 6
    ledger("UPDATE head SET number = 5, state = :state", state=state)
    assert "moved back" in fault(cli)
    ledger("DELETE FROM entries WHERE number = 6")
    assert cli("verify").status == 0
    assert "Entry 6 is in the checkpoint" in fault(cli, "--checkpoint", "kept.json")
    assert "its tail is gone" in fault(cli, "--save-checkpoint", "kept.json")
    history.add_task("other")
    assert "Entry 6 is not the one" in fault(cli, "--checkpoint", "kept.json")


def test_an_export_is_a_receipt_and_a_checkpoint(history, cli, stranger):
    history.export("out")
    result = caba.verify("out", trust=world.key_file())
    assert (result.verdict, result.step, result.files, result.signer) == ("accept", 1, 1, "trusted")
    assert history.verify(checkpoint="out").checkpoint == 4
    assert "not a trusted key" in fault(cli, "out", "--trust", stranger)
    world.saved(head(), "out/model.npz")
    assert "changed: 'model.npz'" in fault(cli, "out")
    history.export("first", "v0")
    assert "init" in cli("verify", "first").out


@pytest.mark.usefixtures("plain")
def test_a_newer_format_is_refused_by_name(cli):
    rewrite(1, lambda entry: entry.update(format_version=7, novelty=1), world.key_file())
    for command in ("status", "verify", "log"):
        run = cli(command, "--json")
        assert (run.status, "its format is version 7" in run.json["error"]) == (2, True)
    ledger("UPDATE caba_schema SET version_num = '0042'")
    run = cli("status")
    assert (run.status, "has format 0042" in run.err, "Upgrade caba" in run.err) == (2, True, True)


def test_entries_follow_the_published_schema(history):
    jsonschema = pytest.importorskip("jsonschema")
    from caba._receipts.entries import entry_schema

    schema = json.loads((Path(__file__).parents[2] / "docs/entry.schema.json").read_text())
    assert schema == entry_schema(), "run: make schema"
    for entry in history.log():
        jsonschema.Draft202012Validator(schema).validate(world.statement(entry.number))
