"""Repair of a linear head: a convex fit under each of several penalties, of which held-out rows choose one.

The loss is cross-entropy on the task, a penalty on the rehearsal rows' KL, cross-entropy on those of them
that have labels, and a quadratic term. That last holds the update back in directions in which no rehearsal
row happens to be near a boundary, though an anchor may be.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize
from threadpoolctl import threadpool_limits

from caba._anchors.features import FeatureAnchors
from caba._anchors.sets import content_digests
from caba._errors import InputError
from caba._models.linear.files import HeadFile, head_bytes
from caba._models.linear.head import Head, affine_logits
from caba._models.linear.update import aligned, open_heads
from caba._models.update import Update
from caba._progress import Progress, silent
from caba._repair.job import Job, Repaired
from caba._repair.trial import NewInputs, OldInputs, Sample, Trial
from caba._retention.divergence import log_softmax, softmax
from caba._retention.labels import NO_LABEL, UNKNOWN_LABEL
from caba._retention.scores import Indices

_ROOM = 0.9
_WEIGHTS, _ITERATIONS = (3.0, 1.0, 0.3, 0.1, 0.03), 30
_QUADRATIC, _RIDGE, _EXTRA_WEIGHT_AT_BUDGET = 3.0, 0.01, 5
_MOST_HELD_OUT, _MOST_VALUES, _WIDEST_WHITENED = 2000, 1 << 25, 4096
# A class that only the candidate allows starts this many nats below its bias there.
_NEW_CLASS_HANDICAP = 10


@dataclass(frozen=True)
class _Rows:
    features: NDArray[np.float64]
    labels: Indices


class _Lessons:
    """Task rows and then rehearsal rows, with what a head should say on them.

    Attributes:
        targets: A label or, on the task, the candidate's probabilities. Each set's rows weigh 1 together.
    """

    def __init__(self, candidate: Head, task: _Rows, old: _Rows) -> None:
        self.features, self.old = np.concatenate([task.features, old.features]), slice(len(task.labels), None)
        logits = _logits(candidate, self.features)
        self.targets = softmax(logits)
        self.targets[self.old] = 0
        labels = np.concatenate([task.labels, old.labels])
        (rows,) = np.nonzero((labels >= 0) & (logits[np.arange(len(labels)), labels] > -np.inf))
        self.targets[rows] = labels[rows, None] == np.arange(candidate.choices)
        self.targets[: len(task.labels)] /= len(task.labels)
        self.targets[self.old] /= len(old.labels)

    def cross_entropy(self, head: Head) -> float:
        return float(-(self.targets * _logs(_logits(head, self.features))).sum())


class _Problem:
    """The loss, in coordinates in which the quadratic term is a plain sum of squares."""

    def __init__(self, current: Head, candidate: Head, lessons: _Lessons, budget: float) -> None:
        self._like, self._budget, self._targets, self._old = candidate, budget, lessons.targets, lessons.old
        self._weight, bias = current.weight.astype(np.float64), current.bias.astype(np.float64)
        self._bias = np.where(bias == -np.inf, candidate.bias.astype(np.float64) - _NEW_CLASS_HANDICAP, bias)
        self._start = affine_logits(self._weight, self._bias, [lessons.features])
        self._kept = _logs(_logits(current, lessons.features[self._old]))
        self._whiten(lessons.features)

    def _whiten(self, features: NDArray[np.float64]) -> None:
        self._centre, spread = features[self._old].mean(0), features.std(0)
        self._spread = np.where(spread > 1e-9 * np.abs(self._centre), spread, np.inf)
        scaled = ((features - self._centre) / self._spread).astype(np.float32)
        self._mixing = None
        if scaled.shape[1] <= _WIDEST_WHITENED:
            old, identity = scaled[self._old], np.eye(scaled.shape[1], dtype=np.float32)
            root = linalg.cholesky(old.T @ old / len(old) + _RIDGE * identity, lower=True)
            self._mixing = linalg.solve_triangular(root, identity, lower=True)
            scaled = scaled @ self._mixing.T
        self._inputs = np.column_stack([scaled, np.ones(len(scaled), np.float32)])

    def nothing(self) -> NDArray[np.float64]:
        """The update that changes nothing."""
        return np.zeros(len(self._bias) * self._inputs.shape[1])

    def fit(self, weight: float, start: NDArray[np.float64]) -> NDArray[np.float64]:
        """The best update under a penalty of this weight."""
        found = optimize.minimize(
            self._loss, start, (weight,), "L-BFGS-B", jac=True, options={"maxiter": _ITERATIONS}
        )
        return np.asarray(found.x)

    def head(self, update: NDArray[np.float64]) -> Head:
        """The head that an update gives, in the candidate's types."""
        rows, like = update.reshape(len(self._bias), -1), self._like
        move = (rows[:, :-1] if self._mixing is None else rows[:, :-1] @ self._mixing) / self._spread
        weight, bias = self._weight + move, self._bias + rows[:, -1] - move @ self._centre
        return Head(
            weight.astype(like.weight.dtype),
            bias.astype(like.bias.dtype),
            classes=like.classes,
            features=like.features,
        )

    def _loss(self, update: NDArray[np.float64], weight: float) -> tuple[float, NDArray[np.float64]]:
        # A logistic head has one row of weights for its two columns of logits.
        free, old = slice(-len(self._bias), None), self._old
        logits = self._start.copy(order="F")
        logits[:, free] += self._inputs @ update.reshape(len(self._bias), -1).T.astype(np.float32)
        logs = _logs(logits)
        chances, kept = np.exp(logs), np.exp(self._kept)
        kl = (kept * (self._kept - logs[old])).sum(1)
        # The gate judges the worst row, so a row weighs more as it nears the budget, up to twice that.
        capped, growth = kl.clip(max=2 * self._budget), _EXTRA_WEIGHT_AT_BUDGET / self._budget
        penalty = (kl + growth * capped * (kl - capped / 2)).mean() + _QUADRATIC / 2 * update @ update
        loss = weight * penalty - (self._targets * logs).sum()
        slopes = self._targets.sum(1, keepdims=True) * chances - self._targets
        slopes[old] += weight / len(kl) * (1 + growth * capped[:, None]) * (chances[old] - kept)
        gradient = slopes[:, free].T.astype(np.float32) @ self._inputs
        return float(loss), gradient.ravel() + weight * _QUADRATIC * update


def repair_head(
    current: Any, candidate: Any, task: FeatureAnchors, old: FeatureAnchors, job: Job, progress: Progress
) -> Repaired:
    """See `caba.repair`.

    Raises:
        InputError: The heads or the rows do not fit each other.
    """
    start, end = HeadFile.read(current, "current"), HeadFile.read(candidate, "candidate")
    whole = aligned(end, start)
    whole = Head(
        whole.weight,
        whole.bias,
        classes=whole.classes or start.head.classes,
        features=whole.features or start.head.features,
    )
    trained, held_out, (new_sample, old_sample) = zip(
        *(_split(open_heads(start, replace(end, head=whole), data), data, job) for data in (task, old)),
        strict=True,
    )
    trial = Trial(OldInputs(old_sample, start.head), NewInputs(new_sample, whole), job.budget)
    # SciPy and NumPy each bring a BLAS, whose threads spin while the other's work.
    with threadpool_limits(1):
        problem = _Problem(start.head, whole, _Lessons(whole, *trained), job.budget)
        head, weight, rounds = _best(problem, _Lessons(whole, *held_out), trial, job, progress)
    after = trial.figures(head)
    return Repaired(
        lambda folder: (folder / f"model{end.suffix}").write_bytes(head_bytes(head, end.suffix)),
        lambda: head,
        start.identity(),
        end.identity(),
        trial.new.skill(start.head),
        trial.figures(whole),
        after,
        after,
        weight,
        rounds,
        "time" if rounds < len(_WEIGHTS) else "fits" if after.worst_kl <= job.budget else "rounds",
        (len(new_sample.rows), len(old_sample.rows)),
    )


def _best(
    problem: _Problem, held_out: _Lessons, trial: Trial, job: Job, progress: Progress
) -> tuple[Head, float, int]:
    """Under each weight, scale the fit until held-out drift fits. Keep the one with the least held-out loss.

    A light penalty scaled far down often beats a heavy one kept whole: it points nearer the best head.
    """
    update, found = problem.nothing(), list[tuple[float, float, Head]]()
    for weight in _WEIGHTS:
        progress("Fitting", len(found), len(_WEIGHTS))
        update = problem.fit(weight, update)

        def excess(step: float, update: NDArray[np.float64] = update) -> float:
            return float(trial.old.drift(problem.head(step * update)).kl.max()) - _ROOM * job.budget

        step = 1.0 if excess(1) <= 0 else 0.0 if excess(0) >= 0 else optimize.brentq(excess, 0, 1, rtol=1e-3)
        head = problem.head(step * update)
        found.append((held_out.cross_entropy(head), weight, head))
        if job.out_of_time:
            break
    _, weight, head = min(found, key=lambda each: each[0])
    return head, weight, len(found)


def _split(update: Update, data: FeatureAnchors, job: Job) -> tuple[_Rows, _Rows, Sample]:
    everything = np.arange(len(data))
    labels = update.labels(everything) if update.labels else np.full(len(data), NO_LABEL)
    if len(unknown := np.flatnonzero(labels == UNKNOWN_LABEL)):
        raise InputError(
            f"{data.source}: row {data.id(int(unknown[0]))!r} has the label {data.labels[unknown[0]]!r}, "
            f"which is not one of the head's classes, such as {update.layout.choice(0)!r}. Use those, give "
            "the heads their class names, or leave the labels out."
        )
    trained, held_out = job.split(content_digests(data), most_held_out=_MOST_HELD_OUT)
    trained, held_out = np.sort(trained[: _MOST_VALUES // data.width]), np.sort(held_out)
    sample = Sample(
        update.layout,
        held_out,
        lambda head: update.reference(head, held_out, silent).predictor,
        data.id,
        update.labels,
    )
    return (
        _Rows(data.inputs(trained), labels[trained]),
        _Rows(data.inputs(held_out), labels[held_out]),
        sample,
    )


def _logits(head: Head, features: NDArray[np.float64]) -> NDArray[np.float64]:
    return affine_logits(head.weight, head.bias, [features])


def _logs(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Log-probabilities, finite even for a class that is ruled out."""
    return np.asarray(log_softmax(np, logits).clip(min=-1e4))
