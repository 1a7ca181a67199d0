"""The path between two networks whose outputs are not one row of named classes: policies, above all.

It runs along their weights or, where they have no such line, offers the candidate alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, some
from caba._models.blame import blaming
from caba._models.modules.predictions import Predictions
from caba._models.rows.reading import RowLayout
from caba._models.rows.sources import Source, inside, read_model
from caba._models.update import Comparator, Provenance, Settings, Stored, Update
from caba._progress import Progress
from caba._retention.allowance import DistanceRounding, MeasuredRounding, Rounding
from caba._retention.labels import class_labels
from caba._retention.outputs import Actions, Categorical, Gaussian
from caba._retention.scores import Indices
from caba._retention.seam import Policy
from caba._retention.steps import Steps

Predict = Callable[[Any, Any], Predictions]

NOISE_FLOOR = 1e-9
"""KL between two float32 evaluations of one network, if less was observed."""
_RELATIVE_ERROR = 2e-6
_MOST_NOISE = {"categorical": 1e-6, "gaussian": 1e-4, "actions": 1e-3}
_READ_TOGETHER, _READ_ALONE, _CHECKED_AFTER_SAVING = 8, 2, 256
_FIRST_BATCH, _BATCHES, _LARGEST_BATCH = 32, 16, 16384
# A call of fewer multiplications is mostly Python. A copy of more values costs a page fault for each page.
_WORTH_A_CALL, _VALUES_IN_A_BATCH = 1 << 23, 1 << 19


@dataclass(frozen=True)
class Bound:
    """A way to run models on the anchors."""

    predict: Predict
    anchors: Any
    weights: int = _WORTH_A_CALL

    @cached_property
    def batch_sizes(self) -> tuple[int, int]:
        """The first and the largest batch, such that a refuted step wastes little of a pass."""
        count = len(self.anchors)
        size = max(1, sum(values[:1].size for values in self.anchors.columns.values()))
        # A large input, such as an image, meets each weight many times.
        least = _WORTH_A_CALL // (max(self.weights, 1) * max(1, size // 16))
        most = min(_LARGEST_BATCH, max(_FIRST_BATCH, _VALUES_IN_A_BATCH // size))
        first = min(max(_FIRST_BATCH, least, count // 256), most)
        return first, min(max(first, count // _BATCHES), most)

    def __call__(self, model: Any, name: str, rows: Indices) -> Predictions:
        fix = "Give inputs as the model takes them in service."
        with blaming(f"{name} fails on {self.anchors.source}", fix):
            found = self.predict(model, self.anchors.inputs(rows))
        if len(found.values) != len(rows):
            raise InputError(f"{name}: it gives {len(found.values):,} outputs for {len(rows):,} inputs.")
        return found

    def sample(self, model: Any, name: str) -> tuple[Predictions, float]:
        """Outputs on a few anchors, and how far they are from those of the same anchors read alone.

        Raises:
            InputError: That is more than rounding.
        """
        rows = np.unique(np.linspace(0, len(self.anchors) - 1, _READ_TOGETHER).astype(np.intp))
        together = self(model, name, rows)
        alone = Predictions.join(self(model, name, row[None]) for row in rows[:_READ_ALONE])
        output = together.output
        gaps, _ = output.compare(
            output.divergences[0], _flat(together.values[:_READ_ALONE]), _flat(alone.values)
        )
        noise = float(gaps.max(where=~np.isnan(gaps), initial=0))
        if noise > _MOST_NOISE[output.name]:
            raise InputError(
                f"{name}: its answer for one anchor changes by {noise:.2g} from one call to the next, or "
                "with the rest of the batch, so no measurement would hold. Return a distribution and not a "
                "sample, turn off dropout in eval mode, and let batch normalisation track its statistics."
            )
        return together, noise


@dataclass(frozen=True)
class _Outputs:
    values: Callable[[Indices], NDArray[Any]]

    def predict(self, anchors: Indices) -> Iterator[NDArray[Any]]:
        yield _flat(self.values(anchors))

    def predict_at(self, anchor: int, position: int) -> NDArray[Any]:
        return _flat(self.values(np.array([anchor])))[position : position + 1]


@dataclass(frozen=True)
class _Policy(_Outputs):
    build: Callable[[], Any]
    path: "_Path"

    def model(self) -> Any:
        return self.path.new.kind.pack(self.build())

    def save(self, folder: Path) -> None:
        path, new = self.path, self.path.new
        if self is path.candidate and new.path:
            new.copy_to(folder)
            return
        new.kind.save_like(self.build(), folder, new.path)
        # These files are caba's own, made from models that the caller has already trusted.
        again = read_model(new.kind, folder, replace(path.settings, trust_pickle=True))
        count = len(path.run.anchors)
        rows = np.arange(0, count, max(1, count // _CHECKED_AFTER_SAVING))
        if count and not np.allclose(path.run(again, new.name, rows).values, self.values(rows), 1e-5, 1e-6):
            raise InputError(
                "Saved and loaded again, the model predicts otherwise than the one measured, so it cannot "
                f"ship. Check that saving keeps all of {new.name}'s state."
            )


@dataclass(frozen=True)
class _Layout(RowLayout):
    positions: int = 1

    def counts(self, anchors: Indices) -> Indices:
        return np.full(len(anchors), self.positions, np.intp)


class _Path:
    """Both the path of policies and the arithmetic behind them."""

    def __init__(self, old: Source, new: Source, run: Bound, settings: Settings) -> None:
        self.old, self.new, self.run, self.settings = old, new, run, settings
        self.line = None if settings.path == "whole" else new.kind.line(old.model, new.model)
        self.name = "weights" if self.line else "whole"
        if settings.path not in (None, self.name):
            raise InputError(
                f"{old.name} and {new.name} have no path {settings.path!r}. Leave the path out, or choose "
                f"among {some(dict.fromkeys([self.name, 'whole']))}."
            )
        self.form, self._noise = Predictions(Categorical(), np.empty((0, 1, 0))), 0.0
        if len(run.anchors):
            self.form, self._noise = run.sample(old.model, old.name)
            self._require_comparable(new)
        self._before = self.form.values[:0]
        self.current = _Policy(lambda rows: self._before[rows], lambda: old.model, self)
        self.candidate = self._policy(lambda: new.model)

    def at(self, step: float) -> Policy | None:
        line = self.line
        if line is None:
            return self.candidate if self.old.files.files != self.new.files.files else None
        if line.moves and not line.moves(step):
            return None
        return self.candidate if step == 1 else self._policy(cache(lambda: line.at(step)))

    @property
    def rounding(self) -> Rounding:
        noise, values = 10 * self._noise, _flat(self._before)
        if isinstance(self.form.output, Actions):
            reach = np.linalg.norm(np.nan_to_num(values), axis=1).max(initial=0)
            return DistanceRounding(max(noise, _RELATIVE_ERROR * (1 + float(reach))))
        if isinstance(self.form.output, Gaussian):
            # A narrow distribution makes much of a small error in its mean.
            mean, spread = np.hsplit(values, 2)
            errors = np.square(_RELATIVE_ERROR * (1 + np.abs(mean)) * np.exp(-spread)).sum(axis=1) / 2
            noise = float(errors.max(where=~np.isnan(errors), initial=noise))
        return MeasuredRounding(max(noise, NOISE_FLOOR))

    def prepare(self, progress: Progress) -> None:
        if not len(self._before):
            self._before = self._read(self.old, np.arange(len(self.run.anchors)), progress, "Current model")

    def confirm(self, policy: Policy, anchor: int) -> bool:  # noqa: ARG002
        return True  # Each model ran its own code, and saving checks the files.

    def reference(self, model: Any, rows: Indices, progress: Progress) -> Comparator:
        if isinstance(model, Stored) and self.old.path == inside(model.folder):
            return Comparator(self.current, self.old.identity(), self.rounding)
        source = Source(self.new.kind, model, "reference", self.settings)
        self._require_comparable(source)
        values = self._read(source, rows, progress, "Reference")
        outputs = _Outputs(lambda wanted: values[np.searchsorted(rows, wanted)])
        return Comparator(outputs, source.identity(), self.rounding)

    def _read(self, source: Source, rows: Indices, progress: Progress, stage: str) -> NDArray[Any]:
        size, parts = self.run.batch_sizes[1], [self.form.values[:0]]
        for start in range(0, len(rows), size):
            progress(stage, start, len(rows))
            parts.append(self.run(source.model, source.name, rows[start : start + size]).values)
        return np.concatenate(parts)

    def _policy(self, build: Callable[[], Any]) -> _Policy:
        def values(rows: Indices) -> NDArray[Any]:
            return self._comparable(self.run(build(), self.new.name, rows), self.new.name).values

        return _Policy(values, build, self)

    def _require_comparable(self, source: Source) -> None:
        found, noise = self.run.sample(source.model, source.name)
        self._comparable(found, source.name)
        self._noise = max(self._noise, noise)

    def _comparable(self, found: Predictions, name: str) -> Predictions:
        wanted = self.form
        if (found.output, found.values.shape[1:]) != (wanted.output, wanted.values.shape[1:]):
            raise InputError(
                f"{name} gives {found.output.name} outputs of {found.values[0].size} numbers, and "
                f"{self.old.name} {wanted.output.name} ones of {wanted.values[0].size}. They need the same "
                "form or, to compare the actions that they execute, --audit actions."
            )
        if found.frame != wanted.frame:
            raise InputError(
                f"{name} and {self.old.name} bound or scale their actions differently, so their "
                "distributions cannot be compared. Compare the actions that they execute: --audit actions."
            )
        return found


def open_acting(old: Source, new: Source, run: Bound, settings: Settings, device: str) -> Update:
    """Bind two loaded models to the anchors.

    Raises:
        InputError: They fail on the anchors, or their outputs differ in form.
    """
    path, anchors = _Path(old, new, run, settings), run.anchors
    output, (_, positions, width) = path.form.output, path.form.values.shape
    factors = output.factors if isinstance(output, Categorical) else ()
    names = [f"{n}:{choice}" for n, size in enumerate(factors) for choice in range(size)] or range(width)
    layout = _Layout(list(names), *run.batch_sizes, positions)

    def provenance() -> Provenance:
        return Provenance(old.identity(), new.identity(), path.name, new.kind.libraries_of(new.model), device)

    chooses = output == Categorical() and positions == 1 and anchors.has_labels
    return Update(
        path,
        anchors,
        layout,
        path,
        provenance,
        path.reference,
        Steps() if path.line else Steps(entries=("candidate",), phrase=lambda _: "the whole candidate"),
        output,
        class_labels(lambda: anchors.labels, range(width)) if chooses else None,
    )


def _flat(values: NDArray[Any]) -> NDArray[np.float64]:
    # Columns come first in memory: NumPy reduces slowly along a short last axis.
    return np.asfortranarray(values.reshape(len(values) * values.shape[1], values.shape[2]), np.float64)
