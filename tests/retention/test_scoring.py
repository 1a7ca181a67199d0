import numpy as np
import pytest
import torch

import caba
from caba._models.scoring import correctness, read_examples
from caba._models.stored import Stored, model_files
from caba._models.update import Settings
from tests.retention.language import ANCHORS, load, make_tokenizer, save_model


def test_a_head_is_scored_by_class_name():
    head = caba.Head(np.eye(2), np.zeros(2), classes=["cat", "dog"])
    rows = {"features": [[1, 0], [1, 0], [0, 1]], "label": ["cat", "dog", "dog"], "tag": ["a", "a", "b"]}
    examples = read_examples(rows, "head")
    assert correctness(head, examples, Settings()).tolist() == [1, 0, 1]
    assert examples.tasks == ["a", "a", "b"]
    with pytest.raises(caba.InputError, match="labels 'cat', 'dog' are not among"):
        correctness(caba.Head(np.eye(2), np.zeros(2)), examples, Settings())


@pytest.mark.parametrize(
    ("examples", "kind"),
    [
        ([[1.0, 2.0]], "head"),
        ([{"text": "abc"}], "language"),
        ([{"messages": ANCHORS[0]["messages"][:1]}], "language"),
    ],
)
def test_examples_without_answers_are_refused(examples, kind):
    with pytest.raises(caba.InputError, match=r"no (label|reply)"):
        read_examples(examples, kind)


def test_a_language_model_is_scored_by_its_whole_greedy_reply(base, tmp_path):
    model, tokenizer = load(base).requires_grad_(True), make_tokenizer()
    taught = torch.tensor([tokenizer.encode(text) for text in ("u:A</s>a:yes</s>", "u:B</s>a:not</s>")])
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        model(taught, labels=taught).loss.backward()
        optimiser.step()
    pairs = [("A", "yes"), ("B", "not"), ("B", "no"), ("A", "yes!"), ("A", " yes ")]
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs
    ]
    examples = read_examples([*chats, {"prompt": "u:A</s>a:", "completion": "yes"}], "language")

    assert correctness(save_model(model, tmp_path), examples, Settings()).tolist() == [1, 1, 0, 0, 1, 1]


def test_a_models_files_are_those_of_its_receipt_wherever_they_are_kept(base, lora, tmp_path):
    files = model_files(lora)
    models = caba.gate(base, lora, ANCHORS).receipt["predicate"]["models"]
    assert (files.kind, files.files, files.base.files) == (
        "language",
        models["candidate"]["files"],
        models["base"]["files"],
    )
    assert files.representation == files.base.representation

    moved = Stored(base, "v0", address="team/base", revision="abc")
    result = caba.gate(moved, Stored(lora, "new", base=moved), ANCHORS, out=tmp_path / "out")
    assert result.receipt["predicate"]["models"]["current"]["name"] == "v0"
    assert '"base_model_name_or_path": "team/base"' in (tmp_path / "out" / "adapter_config.json").read_text()
