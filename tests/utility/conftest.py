from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("../shared, with the specification's values and the public samples, is absent")
    return SHARED


@pytest.fixture
def fixtures():
    return Path(__file__).parent / "fixtures"
