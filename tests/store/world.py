"""A small classifier's life, and ways into its store that go round caba.

The task `old` uses the first four features, and `new` the last four, on which version 0 knows nothing.
"""

import base64
import itertools
import json
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import sqlalchemy as sa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from scipy.special import log_softmax

import caba
from caba._receipts.signing import SigningKey

TRUTH = np.random.default_rng(0).normal(size=(3, 8))
OLD = np.arange(8) < 4
_batches = itertools.count(1000)


def head(*, skill=0.0, drift=0.0, **names):
    """`skill` of the new task, with the old task's weights moved by `drift`."""
    moved = drift * np.random.default_rng(1).normal(size=TRUTH.shape)
    return caba.Head(np.where(OLD, TRUTH + moved, skill * TRUTH), np.zeros(3), **names)


def saved(model, name):
    np.savez(name, weight=model.weight, bias=model.bias)
    return name


def rows(task, count, seed):
    return np.random.default_rng(seed).normal(size=(count, 8)) * ((task == "old") == OLD)


def frame(features, **columns):
    return pl.DataFrame(features, schema=[f"x{n}" for n in range(8)], orient="row").with_columns(
        pl.Series(name, values) for name, values in columns.items()
    )


def anchors(task="old", count=60, seed=1):
    return frame(rows(task, count, seed), tag=["even", "odd"] * (count // 2))


def examples(count=150, tasks=("old", "new"), seed=None):
    """Labelled examples, unused ones unless a seed is given."""
    features = np.concatenate([rows(task, count, seed or next(_batches)) for task in tasks])
    return frame(features, label=(features @ TRUTH.T).argmax(1), task=np.repeat(tasks, count))


def scores(count=200, batch=None, **rates):
    """Results in which each task's first items are right. Use one `batch` for all the models compared."""
    return pl.DataFrame(
        [
            (task, f"{batch}-{n}", float(n < round(rate * count)))
            for task, rate in rates.items()
            for n in range(count)
        ],
        schema=["task", "item", "score"],
        orient="row",
    )


def evidence(count=200, batch=None, **models):
    batch = batch or next(_batches)
    return {name: scores(count, batch, **rates) for name, rates in models.items()}


def served(store, model="serving"):
    store.export("served", model)
    with np.load("served/model.npz") as arrays:
        return caba.Head(arrays["weight"], arrays["bias"])


def kl(before, after, features):
    p, q = (log_softmax(features @ model.weight.T + model.bias, axis=1) for model in (before, after))
    return (np.exp(p) * (p - q)).sum(1)


def edit_contract(old, new):
    text = Path("caba.toml").read_text()
    assert old in text
    Path("caba.toml").write_text(text.replace(old, new, 1))


def sql(url, statement, **values):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        result = connection.execute(sa.text(statement), values)
        return result.all() if result.returns_rows else None


def _storage():
    return tomllib.loads(Path("caba.toml").read_text())["storage"]


def ledger(statement, **values):
    """Run SQL on the working folder's ledger."""
    return sql(_storage().get("database", "sqlite:///.caba/ledger.sqlite"), statement, **values)


def artifact(digest=""):
    if shared := _storage().get("artifacts"):
        return Path(shared.removeprefix("bucket://"), statement(0)["predicate"]["store"], "sha256", digest)
    return Path(".caba/artifacts/sha256", digest)


def key_file():
    return next(Path.home().rglob("signing-key.pem"))


def statement(number):
    ((envelope,),) = ledger("SELECT envelope FROM entries WHERE number = :n", n=number)
    return json.loads(base64.b64decode(json.loads(envelope)["payload"]))


def rewrite(number, change, key=None):
    """Edit an entry's predicate, and sign it again if given a key."""
    ((envelope,),) = ledger("SELECT envelope FROM entries WHERE number = :n", n=number)
    document = statement(number)
    change(document["predicate"])
    if key:
        document["predicate"]["signer"] = SigningKey(key).public
    payload = json.dumps(document).encode()
    unsigned = json.dumps(json.loads(envelope) | {"payload": base64.b64encode(payload).decode()})
    envelope = SigningKey(key).envelope(payload).decode() if key else unsigned
    ledger("UPDATE entries SET envelope = :e WHERE number = :n", e=envelope, n=number)


class Bucket(AbstractFileSystem):
    """An object store, as far as fsspec can tell: no paths to link to, and a move is a copy and a delete."""

    protocol, root_marker = "bucket", "/"
    disk = LocalFileSystem(auto_mkdir=True)

    def ls(self, path, detail=True, **_):
        return self.disk.ls(self._strip_protocol(path), detail)

    def info(self, path, **_):
        return self.disk.info(self._strip_protocol(path))

    def _open(self, path, mode="rb", **_):
        return self.disk.open(path, mode)

    def cp_file(self, source, target, **_):
        # An object appears whole or not at all.
        self.disk.cp_file(source, f"{source}.copy")
        self.disk.mv(f"{source}.copy", target)

    def _rm(self, path):
        self.disk.rm_file(path)
