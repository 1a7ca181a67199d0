import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="these trials fork")


def scenario(name, storage):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-B", "-m", "tests.store.crashes", name, json.dumps(storage)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300, check=False)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_a_fault_at_each_write_leaves_the_old_state_or_the_new(storage, fault):
    trials = scenario(fault, storage)
    assert min(trials.values()) > 4
    assert trials["propose"] > 15


def test_so_does_a_full_disk(storage):
    assert scenario("full", storage)["propose"] > 3


@pytest.mark.parametrize(("name", "attempts"), [("race", 0), ("race to stage", 1)])
def test_of_eight_racing_proposals_one_commits(storage, name, attempts):
    assert scenario(name, storage) == {"statuses": [0] + [2] * 7, "entries": 3, "attempts": attempts}


def test_eight_that_keep_trying_make_a_single_chain(storage):
    assert scenario("retrying", storage) == {"statuses": [0] * 8, "parents": list(range(8))}
