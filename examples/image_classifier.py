"""Fine-tune a small convolutional network on off-centre digits, and keep what it does on centred ones.

    python examples/image_classifier.py

Needs the extras `torch` and `sklearn`, which brings the images.
"""

import copy
import tempfile

import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import caba

STEPS = 300


def network():
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))


def train(model, images, labels, rehearse=None):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for rows in torch.randint(len(images), (STEPS, 64)):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        (loss + rehearse(model, rows) if rehearse else loss).backward()
        optimiser.step()
        schedule.step()
    return model


def as_before(model, rows):
    """KL from the current model on blends of training scans, which are harder than any one of them."""
    blends = scans[seen[rows]].lerp(scans[seen[rows.roll(1)]], torch.rand(len(rows), 1, 1, 1))
    before, after = current(blends).softmax(1).detach(), model(blends).log_softmax(1)
    return 10 * nn.functional.kl_div(after, before, reduction="batchmean")


torch.manual_seed(0)
digits = load_digits()
scans, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
seen, held_out, unseen = torch.randperm(len(scans)).split([1200, 200, 397])
shifted = scans.roll(1, dims=3)

current = train(network(), scans[seen], labels[seen])
careless = train(copy.deepcopy(current), shifted[seen], labels[seen])
careful = train(copy.deepcopy(current), shifted[seen], labels[seen], as_before)

models = {"current": current}
for name, candidate in {"careless": careless, "careful": careful}.items():
    with tempfile.TemporaryDirectory() as out:
        result = caba.gate(current, candidate, scans[held_out].numpy(), budget=0.25, out=out)
        print(f"{name}: {result.reason}")
        models[name] = candidate
        if result:
            models[f"{name}, gated"] = shipped = network()
            shipped.load_state_dict(load_file(f"{out}/model.safetensors"))

accuracies = {
    name: [(model(x[unseen]).argmax(1) == labels[unseen]).float().mean() for x in (scans, shifted)]
    for name, model in models.items()
}
for name, (old, new) in accuracies.items():
    print(f"{name:16} centred {old:4.0%}   shifted {new:4.0%}")
