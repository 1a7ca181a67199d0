import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="these trials fork")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CABA_")}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-B", "-m", "tests.store.crashes"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=tmp_path_factory.mktemp("crashes"),
    ) as process:
        yield process


@pytest.fixture
def scenario(program, storage):
    def run(name):
        job = {"scenario": name, "storage": storage, "folder": str(Path.cwd()), "environment": {**os.environ}}
        print(json.dumps(job), file=program.stdin, flush=True)
        result = json.loads(program.stdout.readline())
        assert "failed with" not in result
        return result

    return run


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_a_fault_at_each_write_leaves_the_old_state_or_the_new(scenario, fault):
    trials = scenario(fault)
    assert min(trials.values()) > 4
    assert trials["propose"] > 15


@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_so_does_ctrl_c_with_a_store_and_without(scenario):
    assert min(scenario("ctrl-c").values()) > 3
    assert scenario("interrupt")["propose"] > 15


def test_so_does_a_full_disk(scenario):
    assert scenario("full")["propose"] > 3


@pytest.mark.parametrize(("name", "attempts"), [("race", 0), ("race to stage", 1)])
def test_of_eight_racing_proposals_one_commits(scenario, name, attempts):
    assert scenario(name) == {"statuses": [0] + [2] * 7, "entries": 3, "attempts": attempts}


def test_eight_that_keep_trying_make_a_single_chain(scenario):
    assert scenario("retrying") == {"statuses": [0] * 8, "parents": list(range(8))}
