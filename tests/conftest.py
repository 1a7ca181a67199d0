import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from caba._cli import main

# Test workers share the cores, and numeric libraries' threads spin while they wait for each other.
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Run:
    def __init__(self, result):
        self.status, self.out, self.err = result.exit_code, result.stdout, result.stderr

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse_constant)


@pytest.fixture
def cli():
    return lambda *arguments: Run(CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False))


@pytest.fixture(scope="session")
def chat_data():
    folder = Path(__file__).parents[2] / "shared" / "data" / "chat"
    if not folder.is_dir():
        pytest.skip("the chat data is not in ../shared/data/chat")
    return folder
