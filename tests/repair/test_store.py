import numpy as np
import pytest

import caba
from tests.repair.chat import records
from tests.retention.language import load, plain_drift, worst
from tests.store.conftest import home as home


@pytest.fixture
def store(sensor, tmp_path):
    store = caba.Store.init(sensor.current, tmp_path / "store")
    store.add_anchors(sensor.anchors)
    return store


def test_a_repaired_candidate_turns_both_keys_and_the_receipt_says_how(sensor, store):
    data = {"task": sensor.task, "rehearsal": sensor.old}
    utility = {"features": sensor.test, "label": sensor.test_labels}
    outcome = store.propose(sensor.candidate, repair=True, utility=utility, new_task="new", **data)
    assert outcome.verdict == "accept"
    assert outcome.step > 0.7
    record = store.show(outcome.entry - 1).change.repair
    alone = caba.repair(sensor.current, sensor.candidate, **data)
    assert [record.original, record.task, record.rehearsal] == [
        alone.inputs[name] for name in ("candidate", "task", "rehearsal")
    ]
    store.verify(recompute=True)


@pytest.mark.parametrize("role", ["task", "rehearsal"])
def test_data_that_holds_an_anchor_or_an_example_is_refused(sensor, store, role):
    data, entries = {"task": sensor.task, "rehearsal": sensor.old}, len(store.log())
    utility = {"features": sensor.test, "label": sensor.test_labels}
    for leaked, name in ((sensor.anchors, "anchors"), (sensor.test, "utility examples")):
        spoilt = data | {role: np.vstack([data[role], leaked[3]])}
        with pytest.raises(caba.InputError, match=f"1 of the {role} inputs are also {name}: '300'"):
            store.propose(sensor.candidate, repair=True, utility=utility, new_task="new", **spoilt)
    assert len(store.log()) == entries


def test_the_command_needs_the_flag_and_its_data_together(cli, sensor, store, tmp_path):
    propose = ["propose", tmp_path / "candidate.npz", "--store", store.root, "--new-task", "new"]
    assert "needs both --task and --rehearsal" in cli(*propose, "--repair").err
    assert "give --repair too" in cli(*propose, *sensor.data).err
    assert "Repair: The worst held-out KL" in cli(*propose, "--repair", *sensor.data).out
    assert cli(*propose, "--repair", *sensor.data, "--json").json["proposed_before"] == 1


@pytest.mark.usefixtures("recipe")
def test_a_repaired_adapter_ships_from_a_store(chat, tmp_path):
    store = caba.Store.init(chat.base, tmp_path / "chat", retention_only=True)
    store.add_anchors(records(chat.anchors))
    outcome = store.propose(chat.lora, repair=True, **chat.data)
    store.export(tmp_path / "serving")
    drift = worst(plain_drift(load(chat.base), load(tmp_path / "serving", chat.base), chat.anchors))
    assert (outcome.step, outcome.worst_kl) == (1, pytest.approx(drift, rel=0.02, abs=1e-6))
