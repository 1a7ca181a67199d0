"""Repair of a linear head: a fit under each of several penalties, of which held-out rows choose one.

The loss is the error on the task and on labelled rehearsal rows, a penalty on the rehearsal rows' KL, and a
quadratic term. That last holds the update back in directions in which no rehearsal row happens to be near a
boundary, though an anchor may be.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special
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
_WEIGHTS, _ITERATIONS = (10.0, 3.0, 1.0, 0.3, 0.1), 15
_QUADRATIC, _RIDGE, _EXTRA_WEIGHT_AT_BUDGET, _OLD_LABELS_WEIGHT = 1 / 3, 0.005, 5, 3
# The penalty's KL is taken at this temperature, where more rows are near a boundary.
_WARMTH = 2
# A fit may also shrink the current logits by this share. That costs little KL, and brings mistakes in reach.
_SOFTENING = 0.2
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
        targets: A label or, on the task, the candidate's probabilities.
        weights: Of each row. Those with no target have none.
    """

    def __init__(self, candidate: Head, task: _Rows, old: _Rows) -> None:
        self.features, self.old = np.concatenate([task.features, old.features]), slice(len(task.labels), None)
        logits = _logits(candidate, self.features)
        self.targets = softmax(logits)
        self.targets[self.old] = 0
        labels = np.concatenate([task.labels, old.labels])
        (rows,) = np.nonzero((labels >= 0) & (logits[np.arange(len(labels)), labels] > -np.inf))
        self.targets[rows] = labels[rows, None] == np.arange(candidate.choices)
        shares = 1 / len(task.labels), _OLD_LABELS_WEIGHT / len(old.labels)
        self.weights = np.repeat(shares, [len(task.labels), len(old.labels)]) * self.targets.sum(1)
        self._entropy = special.entr(self.targets).sum(1)

    def error(self, logs: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        """The loss of some log-probabilities, and its slope in each row's cross-entropy.

        It is the log of 1 + KL, so that rows which the budget puts out of reach do not take the whole update.
        """
        kl = -(self.targets * logs).sum(1) - self._entropy
        return float(self.weights @ np.log1p(kl)), self.weights / (1 + kl)


class _Problem:
    """The loss, in coordinates in which the quadratic term is a plain sum of squares."""

    def __init__(self, current: Head, candidate: Head, lessons: _Lessons, budget: float) -> None:
        self._like, self._budget, self._lessons, self._old = candidate, budget, lessons, lessons.old
        self._weight, bias = current.weight.astype(np.float64), current.bias.astype(np.float64)
        self._bias = np.where(bias == -np.inf, candidate.bias.astype(np.float64) - _NEW_CLASS_HANDICAP, bias)
        self._start = affine_logits(self._weight, self._bias, [lessons.features])
        self._kept = _logs(_logits(current, lessons.features[self._old]) / _WARMTH)
        self._whiten(lessons.features)

    def _whiten(self, features: NDArray[np.float64]) -> None:
        self._centre, spread = features[self._old].mean(0), features.std(0)
        self._spread = np.where(spread > 1e-9 * np.abs(self._centre), spread, np.inf)
        scaled = ((features - self._centre) / self._spread).astype(np.float32)
        self._mixing = None
        if scaled.shape[1] <= _WIDEST_WHITENED:
            old = scaled[self._old]
            # The worst anchor is mostly an unusual one, so unusual rows count for more.
            oddness = 1 + np.square(old @ _whitener(old).T).sum(1, keepdims=True)
            self._mixing = _whitener(old * np.sqrt(oddness / oddness.mean()))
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

    def head(self, update: NDArray[np.float64], softening: float) -> Head:
        """The head that an update gives, in the candidate's types."""
        rows, like, kept = update.reshape(len(self._bias), -1), self._like, 1 - softening
        move = (rows[:, :-1] if self._mixing is None else rows[:, :-1] @ self._mixing) / self._spread
        weight, bias = kept * self._weight + move, kept * self._bias + rows[:, -1] - move @ self._centre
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
        logs, warm, kept = _logs(logits), _logs(logits[old] / _WARMTH), np.exp(self._kept)
        error, pulls = self._lessons.error(logs)
        kl = _WARMTH**2 * (kept * (self._kept - warm)).sum(1)
        # The gate judges the worst row, so a row weighs more as it nears the budget, up to twice that.
        capped, growth = kl.clip(max=2 * self._budget), _EXTRA_WEIGHT_AT_BUDGET / self._budget
        penalty = (kl + growth * capped * (kl - capped / 2)).mean() + _QUADRATIC / 2 * update @ update
        slopes = pulls[:, None] * (np.exp(logs) - self._lessons.targets)
        slopes[old] += _WARMTH * weight / len(kl) * (1 + growth * capped[:, None]) * (np.exp(warm) - kept)
        gradient = slopes[:, free].T.astype(np.float32) @ self._inputs
        return float(weight * penalty + error), gradient.ravel() + weight * _QUADRATIC * update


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
    for done, weight in enumerate(_WEIGHTS):
        progress("Fitting", done, len(_WEIGHTS))
        update = problem.fit(weight, update)
        for softening in (0, _SOFTENING):
            step = _fitting_step(problem, update, softening, trial)
            head = problem.head(step * update, step * softening)
            # Softening is judged by the choices that it allows, apart from the confidence that it takes.
            logs = _logs(_logits(head, held_out.features) / (1 - step * softening))
            found.append((held_out.error(logs)[0], weight, head))
        if job.out_of_time:
            break
    _, weight, head = min(found, key=lambda each: each[0])
    return head, weight, done + 1


def _fitting_step(problem: _Problem, update: NDArray[np.float64], softening: float, trial: Trial) -> float:
    def excess(step: float) -> float:
        head = problem.head(step * update, step * softening)
        return float(trial.old.drift(head).kl.max()) - _ROOM * trial.budget

    return (
        1.0 if excess(1) <= 0 else 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, 1, rtol=1e-3))
    )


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


def _whitener(rows: NDArray[Any]) -> NDArray[Any]:
    identity = np.eye(rows.shape[1], dtype=np.float32)
    root = linalg.cholesky(rows.T @ rows / len(rows) + _RIDGE * identity, lower=True)
    return np.asarray(linalg.solve_triangular(root, identity, lower=True))


def _logits(head: Head, features: NDArray[np.float64]) -> NDArray[np.float64]:
    return affine_logits(head.weight, head.bias, [features])


def _logs(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Log-probabilities, finite even for a class that is ruled out."""
    return np.asarray(log_softmax(np, logits).clip(min=-1e4))
