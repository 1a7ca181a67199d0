"""Against MLflow itself, with its tracking and registry in SQLite."""

import secrets
from pathlib import Path

import numpy as np
import pytest

import caba
from caba.integrations.mlflow import log_decision
from tests.integrations.conftest import example
from tests.report.conftest import HOSTILE
from tests.store import world
from tests.store.world import head

pytestmark = pytest.mark.filterwarnings("ignore:::mlflow", "ignore::sqlalchemy.exc.SADeprecationWarning")


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(autouse=True)
def mlflow(database, tmp_path, monkeypatch):
    library = pytest.importorskip("mlflow")
    for name in ("TRACKING_URI", "REGISTRY_URI"):
        monkeypatch.setenv(f"MLFLOW_{name}", database)
    monkeypatch.setenv("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    experiment = library.create_experiment(secrets.token_hex(4), artifact_location=str(tmp_path / "runs"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    yield library
    for model in (client := library.MlflowClient()).search_registered_models():
        client.delete_registered_model(model.name)


def fetch(mlflow, uri):
    return Path(mlflow.artifacts.download_artifacts(uri, dst_path=secrets.token_hex(4)))


def champion(mlflow, name="m"):
    return str(mlflow.MlflowClient().get_model_version_by_alias(name, "champion").version)


def test_the_alias_names_the_step_that_passed_and_never_the_candidate(mlflow, store):
    logged = log_decision(store, register="m", alias="champion")

    folder, step = fetch(mlflow, "models:/m@champion"), store.show().change.gate.step
    assert (logged.verdict, logged.version, logged.alias) == ("accept", "1", "champion")
    assert caba.verify(folder, trust=world.key_file()).signer == "trusted"
    expected = (1 - step) * head().weight + step * head(skill=1, drift=0.4).weight
    np.testing.assert_allclose(caba.load(folder).weight, expected, atol=1e-12)
    data = mlflow.get_run(logged.run_id).data
    assert (data.tags["caba.keys"], data.metrics["caba/step"]) == ("retention, utility", step)
    assert data.metrics["caba/new/new/lower"] > 0 > data.metrics["caba/protected/old/lower"]
    files = fetch(mlflow, f"runs:/{logged.run_id}/caba")
    assert (files / "receipt.json").read_bytes() == (folder / "receipt.json").read_bytes()
    assert "v1 ships" in (files / "report.html").read_text(encoding="utf-8")


def test_nothing_but_an_accept_that_still_serves_moves_it(mlflow, store):
    def log(**which):
        logged = log_decision(store, register="m", alias="champion", **which)
        assert (logged.version, logged.alias, champion(mlflow)) == (None, None, "1")
        return logged.verdict

    log_decision(store, register="m", alias="champion")
    store.propose(head(drift=50))
    assert log() == "reject"
    store.propose(head(skill=1.1), new_task="third")
    assert log() == "staged"
    before = {"v0": {"old": 1}, "v1": {"new": 1, "third": 0.995}}
    store.admit(world.evidence(staged={"old": 1, "new": 1, "third": 1}, **before))
    assert log() == "defer"
    store.override(reason="an outage")
    assert log() == "override"
    assert log(entry=4) == "accept"


def test_a_rollback_during_the_upload_keeps_the_alias_still(mlflow, store):
    def slowly(folder):
        store.rollback()
        return folder.as_uri()

    assert log_decision(store, register="m", alias="champion", log_model=slowly).alias is None
    assert not mlflow.MlflowClient().get_registered_model("m").aliases


def test_a_gate_its_folder_and_a_comparison_in_the_callers_run(mlflow):
    result = caba.gate(head(), head(drift=0.4), world.anchors(), out="out")
    with mlflow.start_run() as run:
        assert log_decision(result, register="m", alias="champion").run_id == run.info.run_id
        assert mlflow.active_run()
    assert log_decision("out", register="m").version == "2"
    assert log_decision(caba.gate(head(), head(drift=50), world.anchors()), register="m").version is None
    world.saved(head(drift=0.4), "out/model.npz")
    with pytest.raises(caba.VerificationError):
        log_decision("out", register="m", alias="champion")
    assert champion(mlflow) == "1"

    scores = {task: [1] * 100 for task in (*HOSTILE, "../a", "..:a")}
    comparison = caba.compare(scores, scores)
    metrics = mlflow.get_run(log_decision(comparison).run_id).data.metrics
    assert (len(metrics), metrics["caba/accepted"]) == (1 + 3 * len(scores), 1)


def test_a_run_holds_no_anchors_text(mlflow, hostile):
    for wanted in (False, True):
        run = log_decision(hostile, **({"anchor_text": True} if wanted else {})).run_id
        page = (fetch(mlflow, f"runs:/{run}/caba") / "report.html").read_text(encoding="utf-8")
        assert ('class="mono context"' in page) == wanted


def test_mistakes(store):
    for arguments, options, words in [
        (store, {"alias": "champion"}, "Name the registered model"),
        (store, {"register": "m", "alias": "v1"}, "MLflow refused"),
        (store.propose(head(drift=50)), {}, "entry=outcome.entry"),
        (caba.compare({"a": [1] * 99}, {"a": [1] * 99}), {"register": "m"}, "no model to register"),
    ]:
        with pytest.raises(caba.InputError, match=words):
            log_decision(arguments, **options, entry=4 if arguments is store else None)


def test_the_pages_example():
    store = caba.Store.init(head(), retention_only=True)
    store.add_anchors(world.anchors())
    exec(example("log_decision"), names := {"store": store, "candidate": head(skill=1)})
    np.testing.assert_array_equal(names["model"].weight, head(skill=1).weight)
