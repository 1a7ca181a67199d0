import gc
import itertools
import secrets
import subprocess

import fsspec
import pytest

import caba
from tests.store import postgres, world


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty working folder, and a user who has no key yet."""
    for name in ("SIGNING_KEY", "KEY_FILE", "STORE", "DATABASE", "ARTIFACTS", "TRUST"):
        monkeypatch.delenv(f"CABA_{name}", raising=False)
    for name in ("HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("CABA_ACTOR", "ci")
    # So that a test's examples do not depend on which tests ran before it.
    monkeypatch.setattr(world, "_batches", itertools.count(1000))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(scope="session")
def postgres_server():
    pytest.importorskip("psycopg", reason="PostgreSQL is not tested: psycopg is not installed")
    if (folder := postgres.programs()) is None:
        pytest.skip("PostgreSQL is not tested: no server is installed, and `make test` could not install one")
    try:
        with postgres.server(folder) as url:
            yield url
    except (PermissionError, subprocess.CalledProcessError) as error:
        pytest.skip(f"PostgreSQL is not tested: its server did not start ({error})")


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request, tmp_path):
    """Arguments for `init`. With PostgreSQL, files go to an fsspec file system that is not the local one."""
    if request.param == "sqlite":
        yield {}
        return
    server, schema = request.getfixturevalue("postgres_server"), f"s{secrets.token_hex(6)}"
    world.sql(f"{server}/postgres", f"CREATE SCHEMA {schema}")
    fsspec.register_implementation("bucket", world.Bucket, clobber=True)
    url = f"{server}/postgres?options=-csearch_path={schema}"
    yield {"database": url, "artifacts": f"bucket://{tmp_path / 'bucket'}"}
    gc.collect(1)


@pytest.fixture
def store(storage):
    """Both keys, 60 anchors, and the task `old` protected."""
    store = caba.Store.init(world.head(), **storage)
    store.add_anchors(world.anchors(), group="first")
    store.add_task("old")
    return store


@pytest.fixture
def plain(storage):
    """Retention only."""
    store = caba.Store.init(world.head(), retention_only=True, **storage)
    store.add_anchors(world.anchors(), group="first")
    return store
