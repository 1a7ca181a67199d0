"""The demo's data, and the plain training loop that stands for the user's own."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._models.linear.head import Head
from caba._retention.divergence import softmax

CLASSES, WIDTH = 10, 400


@dataclass(frozen=True)
class Digits:
    """Features of the same digits from two scanners, and their labels."""

    scans: NDArray[np.float64]
    negatives: NDArray[np.float64]
    labels: NDArray[np.intp]

    @classmethod
    def load(cls) -> "Digits":
        """All of them, shuffled, through a frozen backbone of random features."""
        with files(__package__).joinpath("digits.npz").open("rb") as file, np.load(file) as data:
            pixels, labels = data["images"].reshape(-1, 64) / 16, data["labels"].astype(np.intp)
        rng = np.random.default_rng(0)
        backbone, order = rng.normal(size=(64, WIDTH)) / 16, rng.permutation(len(labels))
        scans, negatives = (np.maximum((image - 0.3) @ backbone, 0) for image in (pixels, 1 - pixels))
        return cls(scans, negatives, labels)[order]

    def __getitem__(self, rows: Any) -> "Digits":
        return Digits(self.scans[rows], self.negatives[rows], self.labels[rows])

    def accuracy(self, head: Head) -> dict[str, float]:
        """On each scanner."""
        return {
            task: float(np.mean(head.predict(getattr(self, task)) == self.labels))
            for task in ("scans", "negatives")
        }

    def examples(self) -> dict[str, Any]:
        """Both scanners' images as labelled examples of two tasks."""
        return {
            "features": np.concatenate([self.scans, self.negatives]),
            "label": np.tile(self.labels, 2),
            "task": np.repeat(["scans", "negatives"], len(self.labels)),
        }


def train(
    head: Head,
    features: NDArray[np.float64],
    labels: NDArray[np.intp],
    *,
    rehearse: NDArray[np.float64] | None = None,
) -> Head:
    """Gradient descent with momentum. On the rows to `rehearse`, the targets are the head's own outputs."""
    targets, emphasis = np.eye(CLASSES)[labels], np.ones(len(labels))
    if rehearse is not None:
        features = np.concatenate([features, rehearse])
        targets = np.concatenate([targets, head.predict_proba(rehearse)])
        emphasis = np.concatenate([emphasis, np.full(len(rehearse), 4.0)])
    inputs = np.column_stack([features, np.ones(len(features))])
    weights, velocity = np.column_stack([head.weight, head.bias]), np.zeros(1)
    for _ in range(300):
        errors = (softmax(inputs @ weights.T) - targets) * emphasis[:, None] / emphasis.sum()
        velocity = 0.9 * velocity + errors.T @ inputs
        weights = weights - 0.4 * velocity
    return Head(weights[:, :-1], weights[:, -1])
