"""transformers classifiers, measured again through stock pipelines."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import caba
from tests.retention.language import PAIRS, SIZES, jitter, make_tokenizer, plain_kl, stock
from tests.torch_kinds.checks import gates, keeps

TEXTS = [text for pair in PAIRS for text in pair]
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 10, 14, 3), np.uint8)
LABELS = ("cat", "dog", "eel")


def save(folder, kind, change=0.0, labels=LABELS, **processing):
    torch.manual_seed(0)
    seeing = kind == "vit"
    auto = (
        transformers.AutoModelForImageClassification
        if seeing
        else transformers.AutoModelForSequenceClassification
    )
    with stock():
        sizes = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        model = auto.from_config(
            transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(labels)), **sizes)
        )
        jitter(jitter(model, 0.15, seed=0), change).save_pretrained(folder)
        processor = (
            transformers.ViTImageProcessorPil(size=8, **processing)
            if seeing
            else make_tokenizer(**processing)
        )
        processor.save_pretrained(folder)
    return folder


def served(folder, inputs):
    with stock():
        task = "text-classification" if isinstance(inputs[0], str) else "image-classification"
        pipeline = transformers.pipeline(task, str(folder), top_k=len(LABELS))
        scores = [{each["label"]: each["score"] for each in row} for row in pipeline(inputs)]
    return torch.tensor([[row[label] for label in LABELS] for row in scores], dtype=torch.float64).log()


def drift(old, new, inputs):
    inputs = inputs if inputs is TEXTS else list(map(Image.fromarray, inputs))
    return float(plain_kl(served(old, inputs), served(new, inputs)).max())


@pytest.mark.parametrize(("kind", "inputs"), [("bert", TEXTS), ("llama", TEXTS), ("vit", PIXELS)])
def test_what_ships_has_the_receipts_drift(kind, inputs):
    old, new = save("old", kind), save("new", kind, 0.2)
    result = gates(old, new, inputs, lambda out: drift(old, out, inputs))
    assert (0 < result.step < 1, result.path) == (True, "weights")
    assert caba.drift(old, new, inputs).worst_kl == pytest.approx(drift(old, new, inputs), rel=2e-3)


@pytest.mark.parametrize(("kind", "inputs"), [("bert", TEXTS), ("vit", PIXELS)])
def test_in_a_store(kind, inputs):
    store = caba.Store.init(save("old", kind), retention_only=True)
    keeps(store, inputs, [save("new", kind, 0.2)] * 2, lambda *out: drift(*out, inputs))


def test_a_folder_of_images_and_pipelines_in_memory(cli):
    old, new = save("old", "vit"), save("new", "vit", 0.2)
    for n, pixels in enumerate(PIXELS):
        Path("photos", LABELS[n % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{LABELS[n % 3]}/{n}.PNG")
    found = cli("drift", old, new, "--anchors", "photos", "--json").json
    assert found["worst_kl"] == pytest.approx(drift(old, new, PIXELS), rel=2e-3)
    assert found["fixed"] is not None
    with stock():
        pipelines = [transformers.pipeline("image-classification", folder) for folder in (old, new)]
    assert caba.drift(*pipelines, list(map(Image.fromarray, PIXELS))).worst_kl == pytest.approx(
        found["worst_kl"]
    )


def test_classes_are_matched_by_name():
    old, new = save("old", "bert"), save("new", "bert", labels=LABELS[::-1])
    assert caba.drift(old, new, TEXTS).worst_kl == pytest.approx(drift(old, new, TEXTS), rel=2e-3)
    assert gates(old, new, TEXTS, lambda out: drift(old, out, TEXTS), budget=0.001).step < 1


@pytest.mark.parametrize(
    ("kind", "inputs", "processing"),
    [("bert", TEXTS, {"first": 31}), ("vit", PIXELS, {"image_mean": [0.1] * 3})],
)
def test_the_processor_is_part_of_the_model(kind, inputs, processing):
    old, new = save("old", kind), save("new", kind, **processing)
    expected = drift(old, new, inputs)
    assert caba.drift(old, new, inputs).worst_kl == pytest.approx(expected, rel=2e-3)
    result = caba.gate(old, new, inputs, budget=expected / 2, out="out")
    assert (result.path, 0 < result.step < 1) == ("mixture", True)
    assert caba.drift(old, "out", inputs).worst_kl == pytest.approx(result.worst_kl, rel=1e-3)


def test_a_new_class_is_grafted():
    old, new = save("old", "bert"), save("new", "bert", labels=(*LABELS, "fox"))
    result = caba.gate(old, new, TEXTS, out="out")
    after = torch.tensor(caba.load("out").predict_proba(TEXTS)).log()
    assert (result.path, list(result.model.classes_)) == ("graft", [*LABELS, "fox"])
    before = served(old, TEXTS)
    assert float((before.exp() * (before - after[:, :3])).sum(1).max()) == pytest.approx(
        result.worst_kl, abs=1e-5
    )


@pytest.mark.parametrize(
    ("kind", "inputs", "cause"), [("bert", ["x" * 200], "never cuts"), ("vit", PIXELS / 255, "before any")]
)
def test_inputs_that_do_not_fit_are_refused(kind, inputs, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.drift(save("old", kind), "old", inputs)
