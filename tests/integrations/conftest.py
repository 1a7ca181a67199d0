import os
import re
from pathlib import Path

from tests.report.conftest import browser, hostile, store  # noqa: F401
from tests.store.conftest import home  # noqa: F401

# Set before MLflow is imported: the tests speak to nothing but their own files.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
ROOT = Path(__file__).parents[2]


def example(containing):
    """The block of Python in the integrations' page that holds these words."""
    page = (ROOT / "docs" / "integrations.md").read_text(encoding="utf-8")
    (block,) = [each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if containing in each]
    return block
