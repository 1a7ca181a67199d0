import json

import numpy as np
import pytest

import caba
from studies.language import data
from studies.language.__main__ import draw, run, tables
from studies.language.stock import Model
from tests.repair.chat import accuracy, records
from tests.repair.conftest import chat as chat
from tests.repair.conftest import recipe as recipe
from tests.retention.language import load, plain_drift

SIZES = data.Sizes(train=16, rehearsed=6, anchors=3, evidence=40, test=6, unseen=4)


@pytest.fixture
def folder(chat, tmp_path):
    rng = np.random.default_rng(0)
    for name, pairs in (("anchors", chat.anchors), ("rehearsal", chat.old[:20])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records(pairs))))
    splits = {
        split: [["".join(rng.choice(list("QRSTUV"), 12)), intent] for intent in "#$" * count]
        for split, count in (("train", 100), ("val", 5), ("test", 6))
    }
    splits["val"] += splits["train"]
    (tmp_path / "data_full.json").write_text(json.dumps(splits))
    (tmp_path / "domains.json").write_text(json.dumps({"one": ["#"], "two": ["$"]}))
    return tmp_path


def test_no_request_has_two_uses(folder):
    for task in data.tasks(folder, folder, ["one", "two"], SIZES, 0):
        parts = [task.train, task.anchors, *task.evidence, task.test]
        requests = [record["messages"][1]["content"] for part in parts for record in part]
        assert list(map(len, parts)) == [16, 3, 40, 40, 6]
        assert len(set(requests)) == len(requests)


def test_batched_measures_are_those_of_one_input_at_a_time(chat):
    base, tuned, pairs = Model(chat.base), Model(chat.base, chat.lora), chat.test[:3] + chat.old[:5]
    assert tuned.accuracy(records(pairs)) == 100 * accuracy(load(chat.lora, chat.base), pairs) == 37.5
    plain = [float(kl.max()) for kl in plain_drift(load(chat.base), load(chat.lora, chat.base), pairs)]
    assert base.drift(tuned, records(pairs)) == pytest.approx(plain, rel=1e-3)


@pytest.mark.usefixtures("recipe")
def test_only_the_ungated_arm_ships_an_update_with_no_gain(chat, folder):
    from matplotlib.figure import Figure

    arguments = str(chat.base), folder, folder, ["one", "two"], SIZES, folder / "work"
    result = run(*arguments)
    for arm, updates in result["arms"].items():
        for update in updates:
            assert (update["unseen_worst_kl"] > 0) == (arm == "ungated")
            assert update["verdict"] == ("none" if arm == "ungated" else "defer")
    assert len(next(tables(result)).rows) == 6
    draw(result, Figure())
    assert run(*arguments) == result
    with pytest.raises(caba.InputError, match="another --work"):
        run(*arguments[:3], ["two"], *arguments[4:])
