import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from studies._sensors.data import load
from studies._sensors.stream import Settings, Stream

TEST_SUBJECTS = [2, 4, 9, 10, 12, 13, 18, 20, 24]


@pytest.fixture(scope="session")
def arrays():
    """UCI-HAR in miniature: each person shifts the same six clusters."""
    random = np.random.default_rng(0)
    subjects, labels = np.repeat(np.arange(1, 31), 48), np.tile(np.arange(6), 240)
    centres, people = random.normal(size=(6, 8)), random.normal(0, 0.6, (31, 8))
    features = (centres[labels] + people[subjects] + random.normal(0, 0.5, (len(labels), 8))).astype(
        np.float32
    )
    test = np.isin(subjects, TEST_SUBJECTS)
    fields = {"X": features, "y": labels + 1, "subject": subjects}
    return {
        f"{name}_{part}": values[rows]
        for part, rows in (("train", ~test), ("test", test))
        for name, values in fields.items()
    }


@pytest.fixture(scope="session")
def toy_file(arrays, tmp_path_factory):
    path = tmp_path_factory.mktemp("har") / "toy.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def toy(toy_file):
    return load(toy_file)


@pytest.fixture(scope="session")
def brisk():
    """With so few rows and features, the paper's learning rate would hardly move a head."""
    return Settings(learning_rate=0.05, epochs=5)


@pytest.fixture(scope="session")
def stream(toy, brisk):
    return Stream(toy, 0, brisk)


@pytest.fixture(scope="session")
def real_file():
    path = Path(__file__).parents[3] / "shared" / "data" / "uci-har" / "uci_har.npz"
    if not path.is_file():
        pytest.skip("UCI-HAR is not in ../shared/data/uci-har")
    return path


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run a study's command for its JSON, and check that its tables and figure come from that alone."""
    monkeypatch.chdir(tmp_path)

    def run(module, *arguments):
        outcome = CliRunner().invoke(module.main, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        assert "</text>" in (tmp_path / "build" / "studies" / f"{module.main.name}.svg").read_text("utf-8")
        result = json.loads(outcome.stdout)
        assert all(table.rows and str(table) for table in module.tables(result))
        return result

    return run
