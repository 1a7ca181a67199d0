"""Live episodes on a Dask cluster of two processes on loopback."""

import os
import time

import pytest

import caba

distributed = pytest.importorskip("distributed")
OLD, NEW = {"walk": 90, "climb": 10}, {"walk": 90, "climb": 90}


def play(policy, task, seed):
    if (mark := policy.get("dies once")) and not mark.exists():
        mark.touch()
        os._exit(1)
    time.sleep(policy.get("takes", 0))
    return seed % 100 < policy[task]


def live(candidate, **options):
    return caba.LiveTest(play, OLD, candidate, new_task="climb", seed=0, **options)


@pytest.fixture(scope="module")
def executor():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client.get_executor()


def test_the_verdict_is_that_of_one_process(executor):
    here, there = live(NEW), live(NEW)
    assert here.run(budget=200, parallel=4).verdict == "accept"
    assert there.run(budget=200, parallel=4, executor=executor).verdict == "accept"
    assert there.state() == here.state()


def test_an_episode_that_hangs_is_late(executor):
    (failure,) = live(NEW | {"takes": 60}, timeout=0.5).run(budget=2, executor=executor).failures
    assert "the candidate" in failure
    assert "no result after 0.5 s" in failure


def test_an_episode_that_kills_its_worker_is_not_given_a_second_try(executor, tmp_path):
    failures = live(NEW | {"dies once": tmp_path / "died"}).run(budget=2, executor=executor).failures
    assert any("the candidate" in failure and "its worker died" in failure for failure in failures)
