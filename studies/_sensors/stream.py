"""One seed's stream: its anchors, the ways to train a candidate, and what is measured of a commit.

Test rows are read only by `Update.measure` and `summarise`, after a decision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import log_softmax

import caba
from studies._sensors.data import ACTIVITIES, Rows
from studies._study import averaged


@dataclass(frozen=True)
class Settings:
    """The stream's settings. Those after `most_anchors` are our choices, which the paper does not give."""

    budget: float = 0.05
    most_anchors: int = 256
    anchor_share: float = 0.2
    learning_rate: float = 1e-3
    epochs: int = 10
    batch: int = 64
    split: Literal["row", "block"] = "row"
    block_size: int = 16
    kl_weight: float = 10.0


@dataclass(frozen=True, eq=False)
class Group:
    """A range of subjects. Its test rows come from other people than its training rows and anchors."""

    train: Rows
    anchors: Rows
    test: Rows


class Stream:
    """The groups under one seed, and the head trained on the first, from which every method starts."""

    def __init__(self, data: Sequence[tuple[Rows, Rows]], seed: int, settings: Settings):
        self.seed, self.settings = seed, settings
        self.groups = [Group(*self._split(rows), test) for rows, test in data]
        width = self.groups[0].train.features.shape[1]
        start = np.random.default_rng(seed).uniform(-1, 1, (ACTIVITIES, width + 1)) / np.sqrt(width)
        self.first = plain(Update(self, 0, caba.Head(start[:, :-1], start[:, -1])))

    def run(self, propose: "Propose", commit: "Commit") -> list["Decision"]:
        """Offer each later group's candidate to `commit`, and go on from what it ships."""
        decisions, current = [], self.first
        for index in range(1, len(self.groups)):
            update = Update(self, index, current)
            candidate = propose(update)
            current, step = commit(update, candidate)
            decisions.append(Decision(update, candidate, current, step))
        return decisions

    def _split(self, rows: Rows) -> tuple[Rows, Rows]:
        settings = self.settings
        count = min(settings.most_anchors, int(settings.anchor_share * len(rows)))
        # Windows overlap by half, so a gap of one row keeps an anchor's samples out of training.
        blocks = {"block_size": settings.block_size, "gap": 1} if settings.split == "block" else {}
        parts = caba.split(rows.features, count=count, seed=self.seed, **blocks)
        return rows[parts.train_rows], rows[parts.anchor_rows[: settings.most_anchors]]


@dataclass(frozen=True, eq=False)
class Update:
    """The arrival of one group, while `current` serves."""

    stream: Stream
    index: int
    current: caba.Head

    @property
    def new(self) -> Group:
        return self.stream.groups[self.index]

    @cached_property
    def old(self) -> Group:
        """All the earlier groups as one."""
        groups = self.stream.groups[: self.index]
        return Group(
            *(Rows.join(getattr(each, part) for each in groups) for part in ("train", "anchors", "test"))
        )

    def measure(self, shipped: caba.Head, step: float, budget: float | None = None) -> dict[str, float]:
        """A commit's drift on the anchors and on unseen old inputs, and its changes of accuracy in points."""
        held, unseen = (kl(self.current, shipped, rows) for rows in (self.old.anchors, self.old.test))
        return {
            "step": step,
            "rejected": 100.0 * (step == 0),
            "worst_kl": held.max(),
            "mean_kl": held.mean(),
            "unseen_over_budget": 100 * np.mean(unseen > (budget or self.stream.settings.budget)),
            "new_gain": accuracy(shipped, self.new.test) - accuracy(self.current, self.new.test),
            "old_gain": accuracy(shipped, self.old.test) - accuracy(self.current, self.old.test),
        }


@dataclass(frozen=True, eq=False)
class Decision:
    """What was offered at an update, and what shipped."""

    update: Update
    candidate: caba.Head
    shipped: caba.Head
    step: float


Propose = Callable[[Update], caba.Head]
Commit = Callable[[Update, caba.Head], tuple[caba.Head, float]]


def train(update: Update, rows: Rows, rehearsed=None, targets=None, weight: float = 1.0) -> caba.Head:
    """Adam on cross-entropy, from the current head.

    Each batch is joined by as many `rehearsed` features, whose loss against the distributions in `targets`
    has that weight. Against the current head's distributions, it is forward KL plus a constant.
    """
    settings, current = update.stream.settings, update.current
    order, draws = (np.random.default_rng([update.stream.seed, update.index, use]) for use in (1, 2))
    parameters = np.column_stack([current.weight, current.bias]).astype(np.float32)
    labels, first, second, steps = one_hot(rows), np.zeros_like(parameters), np.zeros_like(parameters), 0
    for _ in range(settings.epochs):
        for batch in np.split(order.permutation(len(rows)), range(settings.batch, len(rows), settings.batch)):
            gradient = _gradient(parameters, rows.features[batch], labels[batch])
            if rehearsed is not None:
                drawn = draws.integers(len(rehearsed), size=len(batch))
                gradient += weight * _gradient(parameters, rehearsed[drawn], targets[drawn])
            steps += 1
            first += 0.1 * (gradient - first)
            second += 0.001 * (gradient**2 - second)
            spread = np.sqrt(second / (1 - 0.999**steps)) + 1e-8
            parameters -= settings.learning_rate / (1 - 0.9**steps) * first / spread
    return caba.Head(parameters[:, :-1], parameters[:, -1])


def _gradient(parameters: np.ndarray, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    logits = parameters[:, :-1] @ features.T + parameters[:, -1:]
    odds = np.exp(logits - logits.max(axis=0))
    errors = (odds / odds.sum(axis=0) - targets.T.astype(np.float32)) / len(features)
    return np.column_stack([errors @ features, errors.sum(axis=1)])


def one_hot(rows: Rows) -> np.ndarray:
    return np.eye(ACTIVITIES)[rows.labels]


def plain(update: Update) -> caba.Head:
    """Fine-tune on the new group."""
    return train(update, update.new.train)


def replay(update: Update) -> caba.Head:
    """Rehearse earlier training rows with their labels. The anchors stay held out."""
    return train(update, update.new.train, update.old.train.features, one_hot(update.old.train))


def kl_penalised(update: Update, rehearsed: Rows | None = None) -> caba.Head:
    """Penalise mean KL from the current head on earlier training rows."""
    features = (rehearsed or update.old.train).features
    weight = update.stream.settings.kl_weight
    return train(update, update.new.train, features, update.current.predict_proba(features), weight)


def repaired(update: Update) -> caba.Head:
    """`caba.repair` of the plain candidate, with its default settings, rehearsing earlier training rows."""
    new, old = update.new.train, update.old.train
    return caba.repair(
        update.current,
        plain(update),
        task=new.features,
        task_labels=new.labels,
        rehearsal=old.features,
        rehearsal_labels=old.labels,
        budget=update.stream.settings.budget,
        seed=update.stream.seed,
    ).model


def unrestricted(_update: Update, candidate: caba.Head) -> tuple[caba.Head, float]:
    return candidate, 1.0


def gated(update: Update, candidate: caba.Head, anchors=None, **terms) -> tuple[caba.Head, float]:
    """`caba.gate`, by default on all the earlier groups' anchors at the stream's budget."""
    if anchors is None:
        anchors = update.old.anchors.features
    result = caba.gate(
        update.current, candidate, anchors, **{"budget": update.stream.settings.budget, **terms}
    )
    return result.model if result else update.current, result.step


def kl(before: caba.Head, after: caba.Head, rows: Rows) -> np.ndarray:
    """Each row's forward KL. It does not use caba's arithmetic, so it also checks the gate's."""
    old, new = (log_softmax(_logits(head, rows), axis=0) for head in (before, after))
    return (np.exp(old) * (old - new)).sum(axis=0)


def accuracy(head: caba.Head, rows: Rows) -> float:
    return 100 * float(np.mean(_logits(head, rows).argmax(axis=0) == rows.labels))


def log_loss(head: caba.Head, rows: Rows) -> float:
    return -float(log_softmax(_logits(head, rows), axis=0)[rows.labels, np.arange(len(rows))].mean())


def _logits(head: caba.Head, rows: Rows) -> np.ndarray:
    return (head.weight.astype(np.float32) @ rows.features.T).astype(np.float64) + head.bias[:, None]


def summarise(decisions: Sequence[Decision], budget: float | None = None) -> dict[str, float]:
    """A whole stream: the paper's final accuracy and forgetting, and the mean of each update's measures.

    Reference drift is the worst KL of the last head, on any earlier group's anchors, from the head that
    served when that group had just been learnt.
    """
    stream = decisions[0].update.stream
    heads = [stream.first, *(decision.shipped for decision in decisions)]
    curves = [[accuracy(head, group.test) for head in heads[k:]] for k, group in enumerate(stream.groups)]
    drifts = [
        kl(head, heads[-1], group.anchors).max() for head, group in zip(heads, stream.groups, strict=True)
    ]
    return {
        "accuracy": np.mean([curve[-1] for curve in curves]),
        "forgetting": np.mean([max(curve) - curve[-1] for curve in curves]),
        "log_loss": np.mean([log_loss(heads[-1], group.test) for group in stream.groups]),
        "reference_drift": max(drifts),
        **averaged([each.update.measure(each.shipped, each.step, budget) for each in decisions]),
    }
