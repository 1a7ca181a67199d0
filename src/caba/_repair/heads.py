"""Repair of a linear head: a convex fit, with the lightest penalty under which held-out drift fits.

The loss is cross-entropy on the task, the penalty on the rehearsal rows' KL, cross-entropy on those of them
that have labels, and a quadratic term. That last holds the update back in directions in which no rehearsal
row happens to be near a boundary, though an anchor may be.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize

from caba._anchors.features import FeatureAnchors
from caba._anchors.sets import content_digests
from caba._errors import InputError
from caba._models.linear.files import HeadFile, head_bytes
from caba._models.linear.head import Head, affine_logits
from caba._models.linear.update import aligned, open_heads
from caba._models.update import Update
from caba._progress import Progress, silent
from caba._repair.job import Ending, Job, Repaired, fitting_step
from caba._repair.penalty import penalty, penalty_slope
from caba._repair.trial import NewInputs, OldInputs, Sample, Trial
from caba._retention.divergence import log_softmax, softmax
from caba._retention.labels import NO_LABEL, UNKNOWN_LABEL
from caba._retention.scores import Indices

_ROOM = 0.9
_LIGHTEST, _HEAVIEST, _ROUNDS, _ITERATIONS = 0.01, 300.0, 6, 30
_QUADRATIC, _RIDGE = 0.1, 0.1
_MOST_HELD_OUT, _MOST_VALUES, _WIDEST_WHITENED = 2000, 1 << 25, 4096
# A class that only the candidate allows starts this many nats below its bias there.
_NEW_CLASS_HANDICAP = 10


@dataclass(frozen=True)
class _Rows:
    features: NDArray[np.float64]
    labels: Indices


class _Problem:
    """The loss, in coordinates in which the quadratic term is a plain sum of squares."""

    def __init__(self, current: Head, candidate: Head, task: _Rows, old: _Rows, budget: float) -> None:
        self._like, self._budget, self._count = candidate, budget, len(task.labels)
        self._weight, bias = current.weight.astype(np.float64), current.bias.astype(np.float64)
        self._bias = np.where(bias == -np.inf, candidate.bias.astype(np.float64) - _NEW_CLASS_HANDICAP, bias)
        features = np.concatenate([task.features, old.features])
        self._start = affine_logits(self._weight, self._bias, [features])
        self._kept = log_softmax(np, affine_logits(current.weight, current.bias, [old.features]))
        # Cross-entropy's targets, each row's weight included.
        wanted = softmax(affine_logits(candidate.weight, candidate.bias, [task.features]))
        self._targets = np.concatenate([wanted, np.zeros_like(self._kept)])
        labels = np.concatenate([task.labels, old.labels])
        (rows,) = np.nonzero((labels >= 0) & (self._start[np.arange(len(labels)), labels] > -np.inf))
        self._targets[rows] = labels[rows, None] == np.arange(candidate.choices)
        self._targets[: self._count] /= self._count
        self._targets[self._count :] /= len(old.labels)
        self._whiten(features)

    def _whiten(self, features: NDArray[np.float64]) -> None:
        self._centre, spread = features[self._count :].mean(0), features.std(0)
        self._spread = np.where(spread > 1e-9 * np.abs(self._centre), spread, np.inf)
        scaled = ((features - self._centre) / self._spread).astype(np.float32)
        self._mixing = None
        if scaled.shape[1] <= _WIDEST_WHITENED:
            old, identity = scaled[self._count :], np.eye(scaled.shape[1], dtype=np.float32)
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
        free, old = slice(-len(self._bias), None), slice(self._count, None)
        logits = self._start.copy(order="F")
        logits[:, free] += self._inputs @ update.reshape(len(self._bias), -1).T.astype(np.float32)
        logs = log_softmax(np, logits).clip(min=-1e4)
        chances, kept = np.exp(logs), np.exp(self._kept)
        kl = (kept * (self._kept.clip(min=-1e4) - logs[old])).sum(1)
        loss = -(self._targets * logs).sum() + weight * (
            penalty(kl, self._budget).mean() + _QUADRATIC / 2 * update @ update
        )
        slopes = self._targets.sum(1, keepdims=True) * chances - self._targets
        slopes[old] += weight / len(kl) * penalty_slope(kl, self._budget)[:, None] * (chances[old] - kept)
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
    (task_rows, new_sample), (old_rows, old_sample) = (
        _split(open_heads(start, replace(end, head=whole), data), data, job) for data in (task, old)
    )
    trial = Trial(OldInputs(old_sample, start.head), NewInputs(new_sample, whole), job.budget)
    problem = _Problem(start.head, whole, task_rows, old_rows, job.budget)
    update, weight, rounds, ending = _lightest(problem, trial, job, progress)
    head = problem.head(update)
    after = trial.figures(head)
    return Repaired(
        lambda folder: (folder / f"model{end.suffix}").write_bytes(head_bytes(head, end.suffix)),
        lambda: head,
        start.identity(),
        end.identity(),
        trial.new.skill(start.head),
        trial.figures(whole),
        after,
        trial.new.skill(problem.head(fitting_step(after.worst_kl, job.budget) * update)),
        weight,
        rounds,
        ending,
        (len(new_sample.rows), len(old_sample.rows)),
    )


def _lightest(
    problem: _Problem, trial: Trial, job: Job, progress: Progress
) -> tuple[NDArray[np.float64], float, int, Ending]:
    """Bisect the logarithm of the penalty's weight. A smaller budget needs a heavier one."""
    low, high = _LIGHTEST, _HEAVIEST * max(1.0, (0.05 / job.budget) ** 0.5)
    update, best = problem.nothing(), None
    for rounds in range(1, _ROUNDS + 1):
        progress("Fitting", rounds - 1, _ROUNDS)
        weight = math.sqrt(low * high)
        update = problem.fit(weight, update)
        if trial.old.drift(problem.head(update)).kl.max() <= _ROOM * job.budget:
            best, high = (update, weight), weight
        else:
            low = weight
        if job.out_of_time:
            break
    if best:
        return *best, rounds, "fits"
    return update, weight, rounds, "rounds" if rounds == _ROUNDS else "time"


def _split(update: Update, data: FeatureAnchors, job: Job) -> tuple[_Rows, Sample]:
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
    return _Rows(data.inputs(trained), labels[trained]), sample
