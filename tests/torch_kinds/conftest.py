import pytest

from tests.store.conftest import home  # noqa: F401 - Every test works in an empty folder.

pytest.importorskip("torch")
