"""Add a kind of model: a nearest-centroid classifier that is saved as JSON.

    python examples/own_kind.py

Needs only caba itself. For the command line to know the kind, name it in your package's pyproject.toml:

    [project.entry-points."caba.kinds"]
    centroids = "your_package:CentroidKind"
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import caba


@dataclass
class Centroids:
    """Your model: one centre for each class."""

    centres: dict[str, list[float]]


class CentroidKind(caba.RowKind):
    """What caba needs to know about it. The first four methods are required."""

    name = "centroids"
    description = "nearest-centroid classifiers: .centroids files"

    def recognises(self, model):
        return model.suffix == ".centroids" if isinstance(model, Path) else isinstance(model, Centroids)

    def read(self, path):
        return Centroids(json.loads(path.read_bytes()))

    def save(self, model, folder):
        (folder / "model.centroids").write_text(json.dumps(model.centres))

    def logits(self, model, inputs):
        centres = np.array(list(model.centres.values()))
        return -((inputs[:, None] - centres) ** 2).sum(axis=2) / 2

    def classes(self, model):
        """With names, classes may come in any order, and new ones are grafted."""
        return list(model.centres)

    def interpolate(self, current, candidate, step):
        """With this, one model ships in place of a mixture of two."""
        return Centroids(
            {
                name: ((1 - step) * np.array(current.centres[name]) + step * np.array(end)).tolist()
                for name, end in candidate.centres.items()
            }
        )


if __name__ == "__main__":
    CentroidKind().register()
    current = Centroids({"cat": [-2.0, 0.0], "dog": [2.0, 0.0]})
    candidate = Centroids({"dog": [2.0, 0.6], "cat": [-2.0, -0.2]})
    anchors = np.random.default_rng(0).normal(scale=1.5, size=(200, 2))

    result = caba.gate(current, candidate, anchors)
    print(result.reason, result.model, sep="\n")

    with tempfile.TemporaryDirectory() as folder:
        store = caba.Store.init(current, folder, retention_only=True, key=Path(folder, "key.pem"))
        store.add_anchors(anchors)
        print(store.propose(candidate).reason)
        print("Recomputed entries:", store.verify(recompute=True).recomputed)
