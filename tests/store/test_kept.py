"""Stores of every released format. `python -m tests.store.keep` writes today's."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import caba
from caba._receipts.signing import new_key_pair
from tests.store.keep import KEPT
from tests.store.world import evidence


@pytest.mark.parametrize("kept", sorted(KEPT.iterdir()), ids=lambda folder: folder.name)
def test_a_kept_store_verifies_and_goes_on(kept, monkeypatch):
    shutil.copytree(kept / "artifacts", ".caba/artifacts")
    shutil.copy(kept / "caba.toml", ".")
    with closing(sqlite3.connect(".caba/ledger.sqlite")) as ledger:
        ledger.executescript((kept / "ledger.sql").read_text())
    monkeypatch.setenv("CABA_SIGNING_KEY", new_key_pair()[0].decode())
    store, trust = caba.Store(), kept / "key.pub"

    found = store.verify(trust=trust, checkpoint=kept / "checkpoint.json", recompute=True)
    assert (found.signer, found.checkpoint, found.recomputed) == ("trusted", 15, [8, 9, 10, 15])
    assert len({entry.change.kind for entry in store.log()}) == 12
    assert caba.verify(kept / "export", trust=trust).verdict == "accept"
    assert "awaits evidence" in store.report()
    results = evidence(staged={"old": 1, "new": 1}, v0={"old": 1}, v2={"new": 1})
    assert store.admit(results, attempt=4).version == 3
    assert len(store.verify(trust=trust).signers) == 2
