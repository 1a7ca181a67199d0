"""Crashes, full disks and races. A program of its own, since each trial is a fork and needs no threads.

It starts once, in an empty folder. Each line of its input is a job for `serve`, and gets a line of output.
"""

import gc
import importlib
import io
import json
import os
import resource
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import fsspec
import numpy as np
import sqlalchemy as sa

import caba
from caba._cli import main
from caba._receipts import entries, parts
from tests.store import faults, world
from tests.store.world import head

STORAGE = {}
fsspec.register_implementation("bucket", world.Bucket)
ANCHORS = world.rows("old", 20, 1)


def fork(work):
    """Start work in a child, which exits 0 if it is done and 2 if caba refuses."""
    gc.collect()
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    except caba.InputError:
        os._exit(2)
    except KeyboardInterrupt:
        os._exit(130)
    except SystemExit as exit_:
        os._exit(exit_.code)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def standing():
    """The whole state, once the store has been checked from its first entry."""
    try:
        store = caba.Store()
    except caba.InputError:
        return None
    store.verify()
    exported = caba.verify("out").receipt["predicate"]["number"] if Path("out").exists() else None
    return store.status()["entries"], store.state().serving, exported


def sweep(name, verb, hinder):
    """Hinder the verb later and later, until it gets through. Each time the store is whole: old or new."""
    before = standing()
    for trial in range(1, 200):
        status = wait(fork(lambda trial=trial: (hinder(trial), verb())))
        now = standing()
        assert status in (0, 2, 130, -signal.SIGKILL), (name, trial, status)
        if now != before:
            assert before is None or now[0] - before[0] == (name != "export"), (name, trial, before, now)
            return trial
        assert status != 0, (name, trial)
    raise AssertionError(name)


def life(hinder):
    def results():
        return {name: {"old": np.ones(200)} for name in ("staged", "v0")}

    verbs = {
        "init": lambda: caba.Store.init(head(), **STORAGE),
        "anchors": lambda: caba.Store().add_anchors(ANCHORS),
        "task": lambda: caba.Store().add_task("old"),
        "first export": lambda: caba.Store().export("out"),
        "propose": lambda: caba.Store().propose(head(skill=1)),
        "admit": lambda: caba.Store().admit(results(), attempt=1),
        "export": lambda: caba.Store().export("out"),
        "override": lambda: caba.Store().override(head(drift=9), reason="test"),
        "rollback": lambda: caba.Store().rollback(),
        "gc": lambda: caba.Store().gc(keep=0),
    }
    trials = {name: sweep(name.split()[-1], verb, hinder) for name, verb in verbs.items()}
    store = caba.Store()
    store.gc()
    assert len(list(world.artifact().iterdir())) == store.verify().files
    assert standing() == (8, 1, 4)
    return trials


def ctrl_c():
    """Interrupt each write of the commands that need no store. A folder then holds all of it, or no trace."""
    world.saved(head(), "a.npz"), world.saved(head(skill=1), "b.npz"), np.save("anchors.npy", ANCHORS)
    commands = {
        "shipped": "gate a.npz b.npz --anchors anchors.npy --out shipped",
        "parts": "anchors split anchors.npy --out parts",
        "report.md": "report shipped --out report.md",
    }

    def run(command, nth):
        sys.stdout = sys.stderr = io.StringIO()
        faults.arm(nth, interrupt=True)
        main(command.split())

    def files():
        return set(Path().rglob("*"))

    trials = {}
    for name, command in commands.items():
        before, seen = files(), []
        while status := wait(fork(lambda command=command, seen=seen: run(command, len(seen) + 1))):
            assert status == 130
            seen.append(files())
            shutil.rmtree(name, ignore_errors=True) if Path(name).is_dir() else Path(name).unlink(True)
        assert all(each in (before, files()) for each in seen), (name, seen)
        trials[name] = len(seen)
    return trials


def full_disk(trial):
    """The kernel itself refuses to let any file grow past a size, which rises until the verb fits."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(30 * 2**trial),) * 2)


def race(*, retention_only):
    store = caba.Store.init(head(), retention_only=retention_only, **STORAGE)
    store.add_anchors(ANCHORS)
    del store
    (ready, is_ready), (go, start) = os.pipe(), os.pipe()

    def proposer(n):
        from caba._store.history import History

        commit = History.commit

        # All eight have measured against version 0 before any may commit.
        def together(*arguments):
            os.write(is_ready, b".")
            os.read(go, 1)
            return commit(*arguments)

        History.commit = together
        caba.Store().propose(head(skill=1 + n), new_task=None if retention_only else "new")

    children = [fork(lambda n=n: proposer(n)) for n in range(8)]
    for _ in children:
        os.read(ready, 1)
    os.write(start, b"." * 8)
    statuses = sorted(map(wait, children))
    store = caba.Store()
    return {
        "statuses": statuses,
        "entries": store.verify().entries,
        "attempts": store.state().account.attempts,
    }


def retrying():
    """Eight processes, each proposing until it ships."""
    caba.Store.init(head(), retention_only=True, **STORAGE).add_anchors(ANCHORS)

    def proposer(n):
        for _ in range(50):
            try:
                return caba.Store().propose(head(skill=1 + n))
            except caba.InputError as error:
                assert "changed while" in str(error)  # noqa: PT017
        raise AssertionError

    statuses = [wait(child) for child in [fork(lambda n=n: proposer(n)) for n in range(8)]]
    store = caba.Store()
    store.verify()
    return {"statuses": statuses, "parents": [entry.change.parent for entry in store.log(kind="proposal")]}


def warm_up():
    """Load every module before the forks, in a store of its own."""
    store = caba.Store.init(head(), "warm", key="warm/key.pem")
    store.add_anchors(ANCHORS)
    store.add_task("old")
    store.propose(head(skill=1))
    store.override(reason="warm")
    store.rollback()
    store.export("warm/out")
    store.gc(keep=0)
    store.verify()
    caba.verify("warm/out")
    for module in ("_workflow.store.admit", "_workflow.gate_report", "_anchors.splitting", "_cli.gate"):
        importlib.import_module(f"caba.{module}")
    importlib.import_module("rich.progress")
    for part in (*vars(entries).values(), *vars(parts).values()):
        if isinstance(part, type) and issubclass(part, parts.Part):
            part.model_rebuild()
    with suppress(ImportError):
        sa.create_engine("postgresql+psycopg://")
    shutil.rmtree("warm")
    del store
    gc.collect()
    gc.freeze()


SCENARIOS = {
    "fail": lambda: life(lambda nth: faults.arm(nth, kill=False)),
    "kill": lambda: life(lambda nth: faults.arm(nth, kill=True)),
    "interrupt": lambda: life(lambda nth: faults.arm(nth, interrupt=True)),
    "ctrl-c": ctrl_c,
    "full": lambda: life(full_disk),
    "race": lambda: race(retention_only=True),
    "race to stage": lambda: race(retention_only=False),
    "retrying": retrying,
}


def serve(scenario, storage, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    STORAGE.update(storage)
    signal.alarm(300)
    print(json.dumps(SCENARIOS[scenario]()), flush=True)  # noqa: T201


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warm_up()
    for line in sys.stdin:
        if status := wait(fork(lambda line=line: serve(**json.loads(line)))):
            print(json.dumps({"failed with": status}), flush=True)  # noqa: T201
