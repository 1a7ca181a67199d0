import pytest

from tests.retention.conftest import base, lora  # noqa: F401
from tests.store.conftest import home  # noqa: F401 - Every test works in an empty folder.


@pytest.fixture
def tokens_read(monkeypatch):
    """The length of every row that a Llama reads."""
    import transformers

    rows, forward = [], transformers.LlamaModel.forward

    def counting(self, input_ids, **options):
        rows.append(input_ids.numel())
        return forward(self, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", counting)
    return rows
