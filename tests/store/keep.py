"""Write the kept store of today's format: python -m tests.store.keep

Later releases must open it as it is, so run this only for a format that has not been released.
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import caba
from caba._receipts.entries import ENTRY_FORMAT
from tests.store import world
from tests.store.world import head

KEPT = Path(__file__).parent / "kept"


def live_through(store):
    """An entry of every kind."""
    store.add_anchors(world.anchors(count=20), group="first")
    store.add_task("old")
    store.propose(head(drift=50))
    store.override(reason="an outage")
    store.rollback(reason="over")
    store.gc(keep=0)
    world.edit_contract("grid = 0.05", "grid = 0.25")
    store.propose(head(skill=1), utility=world.examples(100, seed=7), intends="odd", reason="meant")
    store.propose(head(skill=1.1), live=True)
    store.admit_live(lambda *_: 1.0, budget=8)
    store.withdraw(reason="too slow")
    store.opportunities(utility=world.examples(100, seed=8), last=1)
    store.propose(head(skill=1.2))


if __name__ == "__main__":
    os.environ["CABA_ACTOR"] = "ci"
    target = KEPT / f"v{ENTRY_FORMAT}"
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store = caba.Store.init(head(), key="key.pem")
        live_through(store)
        store.export(target / "export")
        store.verify(save_checkpoint=target / "checkpoint.json")
        shutil.copytree(".caba/artifacts", target / "artifacts")
        shutil.copy("caba.toml", target)
        shutil.copy("key.pub", target)
        with closing(sqlite3.connect(".caba/ledger.sqlite")) as ledger:
            (target / "ledger.sql").write_text("\n".join(ledger.iterdump()) + "\n")
