"""An update whose predictions at each step come from a table, so that a test can give them any shape."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from caba._models.update import Comparator, Identity, Provenance, Update
from caba._retention.allowance import MeasuredRounding


@dataclass
class Table:
    """`rows[anchor]` is a matrix of positions × columns."""

    rows: list
    read: int = 0

    def predict(self, anchors):
        self.read += len(anchors)
        whole = np.concatenate([self.rows[anchor] for anchor in anchors])
        return (whole[start : start + 3] for start in range(0, len(whole), 3))

    def predict_at(self, anchor, position):
        return self.rows[anchor][position][None]

    def save(self, folder):
        np.save(folder / "model.npy", np.concatenate(self.rows))

    def model(self):
        return self.rows


@dataclass
class Anchors:
    tags: list
    source = "anchors"
    digest = "0" * 64

    def __len__(self):
        return len(self.tags)

    def id(self, anchor):
        return str(anchor)

    def tag(self, anchor):
        return self.tags[anchor]


def table_update(current, by_step, *, batch=4, tags=None, labels=None, rounding=None, **fields):
    rounding = rounding or MeasuredRounding(0, "float64")
    current, by_step = Table(current), {step: Table(rows) for step, rows in by_step.items()}
    counts, identity = np.array([len(own) for own in current.rows]), Identity("table", {"table": "0" * 64})
    return Update(
        SimpleNamespace(current=current, candidate=by_step[1.0], at=by_step.get, tables=by_step),
        Anchors(tags or [None] * len(counts)),
        SimpleNamespace(
            batches=lambda anchors: (anchors[n : n + batch] for n in range(0, len(anchors), batch)),
            counts=counts.__getitem__,
            context=lambda *_: None,
            choice=str,
        ),
        SimpleNamespace(rounding=rounding, prepare=lambda _: None, confirm=lambda *_: True),
        lambda: Provenance(identity, identity, "table", ()),
        lambda rows, *_: Comparator(current if rows is current.rows else Table(rows), identity, rounding),
        labels=labels and (lambda anchors: np.concatenate([labels[anchor] for anchor in anchors])),
        **fields,
    )
