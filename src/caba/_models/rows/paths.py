"""The paths between two models of one row an anchor. On every one, step 1 is the candidate by itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from caba._errors import InputError
from caba._models.rows.blends import Blend, Graft, Mixture, leaves
from caba._models.rows.classes import places, spread, union
from caba._models.rows.kind import Line
from caba._models.rows.reading import Logits, Reader, log
from caba._models.rows.sources import Source, read_model, write_model
from caba._models.update import Settings
from caba._progress import Progress
from caba._retention.allowance import MeasuredRounding
from caba._retention.divergence import softmax
from caba._retention.scores import Indices
from caba._retention.seam import Policy
from caba._retention.steps import Fact, Steps

_CHECKED_AFTER_SAVING = 256


@dataclass(frozen=True)
class Outputs:
    """A model's logits for any anchors, in the path's order of classes."""

    logits: Callable[[Indices], Logits]

    def predict(self, anchors: Indices) -> Iterator[Logits]:
        yield self.logits(anchors)

    def predict_at(self, anchor: int, position: int) -> Logits:  # noqa: ARG002
        return self.logits(np.array([anchor]))


@dataclass(frozen=True)
class RowPolicy(Outputs):
    """What would ship at a step. The model itself is built only when it is asked for."""

    build: Callable[[], Any]
    path: "RowPath"
    step: float

    def model(self) -> Any:
        return self.path.kind.pack(self.build())

    def save(self, folder: Path) -> None:
        path, new = self.path, self.path.new
        if self.step == 1 and (new.path or "files" in vars(new)):
            new.copy_to(folder)
            if new.path:
                return
        else:
            write_model(path.kind, self.build(), folder, new.path)
        # These files are caba's own, made from models that the caller has already trusted.
        again = read_model(path.kind, folder, replace(path.settings, trust_pickle=True))
        rows = np.arange(0, len(path.anchors), max(1, len(path.anchors) // _CHECKED_AFTER_SAVING))
        found = path.outputs_of(again, "The saved model")
        if len(rows) and not np.allclose(softmax(found(rows)), softmax(self.logits(rows)), 1e-3, 1e-6):
            raise InputError(
                "Saved and loaded again, the model predicts otherwise than the one measured, so it cannot "
                f"ship. Check that saving keeps all of {new.name}'s state."
            )


class RowPath:
    """The candidate or nothing. It is also the arithmetic of its policies."""

    name = "whole"

    def __init__(self, old: Source, new: Source, readers: tuple[Reader, Reader], settings: Settings) -> None:
        self.old, self.new, self.settings, self.kind = old, new, settings, new.kind
        self.before, self.after = readers
        self.anchors = self.before.anchors
        self.classes = union(self.before.classes, self.after.classes)
        self.columns = [places(reader.classes, self.classes) for reader in readers]
        self.current = RowPolicy(lambda rows: take(self._old, rows), lambda: old.model, self, 0.0)
        self.candidate = RowPolicy(lambda rows: take(self._new, rows), lambda: new.model, self, 1.0)

    @property
    def steps(self) -> Steps:
        return Steps(entries=("candidate",))

    def at(self, step: float) -> Policy | None:
        if self._unchanged:
            return None
        return self.candidate if step == 1 else self._below_one(step)

    @property
    def rounding(self) -> MeasuredRounding:
        return MeasuredRounding(max(self.before.noise, self.after.noise, self.kind.least_noise))

    def prepare(self, progress: Progress) -> None:  # noqa: ARG002
        self._old, self._new  # noqa: B018

    def confirm(self, policy: Any, anchor: int) -> bool:  # noqa: ARG002
        return True  # Each model ran its own code, and saving checks the files.

    def outputs_of(self, model: Any, name: str) -> Callable[[Indices], Logits]:
        """Run any model that has no classes but the path's."""
        reader = Reader(self.kind, model, name, self.anchors)
        columns = places(reader.classes, self.classes) if reader.names else list(range(len(reader.classes)))
        return lambda rows: self._widened(reader.some(rows), columns)

    def _below_one(self, step: float) -> Policy | None:  # noqa: ARG002
        return None

    def _widened(self, logits: Logits, columns: list[int]) -> Logits:
        return spread(logits, columns, len(self.classes), -np.inf)

    @cached_property
    def _old(self) -> Logits:
        return self._widened(self.before.everything(self.settings.progress, "Current model"), self.columns[0])

    @cached_property
    def _new(self) -> Logits:
        return self._widened(self.after.everything(self.settings.progress, "Candidate"), self.columns[1])

    @cached_property
    def _unchanged(self) -> bool:
        # Two models may agree on every anchor and still differ, as trees often do.
        rows = np.arange(min(len(self.anchors), 8))
        alike = not len(rows) or np.allclose(self.current.logits(rows), self.candidate.logits(rows), 1e-9, 0)
        return bool(alike) and self.old.files.files == self.new.files.files


class LinePath(RowPath):
    """Interpolated weights. Each step runs as a model of its own, on the anchors that the search asks for."""

    def __init__(
        self, old: Source, new: Source, readers: tuple[Reader, Reader], settings: Settings, line: Line
    ) -> None:
        super().__init__(old, new, readers, settings)
        self.name, self._line = self.kind.line_name, line
        self.candidate = self._policy(lambda: new.model, 1.0)

    @property
    def steps(self) -> Steps:
        return Steps(monotone=self._line.monotone)

    def at(self, step: float) -> Policy | None:
        if self._line.moves is None:
            return super().at(step)
        return None if not self._line.moves(step) else self.candidate if step == 1 else self._below_one(step)

    def prepare(self, progress: Progress) -> None:  # noqa: ARG002
        self._old  # noqa: B018

    def _below_one(self, step: float) -> Policy:
        return self._policy(cache(lambda: self._line.at(step)), step)

    def _policy(self, build: Callable[[], Any], step: float) -> RowPolicy:
        def logits(rows: Indices) -> Logits:
            reader = replace(self.after, model=build())
            reader.names = self.after.names
            found = self._from_stem(reader, rows) if self._line.stem else reader.some(rows)
            return self._widened(found, self.columns[1])

        return RowPolicy(logits, build, self, step)

    def _from_stem(self, reader: Reader, rows: Indices | None) -> Logits:
        found = reader.guarded(self._line.tip, reader.model, self._stem, rows)
        return reader.checked(found, len(self.anchors if rows is None else rows))

    @cached_property
    def _stem(self) -> Any:
        self.settings.progress("Current model", 0, len(self.anchors))
        return self.before.guarded(self._line.stem, self.anchors)

    @cached_property
    def _old(self) -> Logits:
        if self._line.stem and len(self.anchors):
            return self._widened(self._from_stem(self.before, None), self.columns[0])
        return super()._old


class BlendPath(RowPath, ABC):
    """Both models run once, and every step is arithmetic on their outputs.

    A blend of too many models never ships. Once the search has chosen one, that step and all below it become
    a single model distilled from the blend, and the search runs again.
    """

    blend_name: ClassVar[str]
    _distil_from = 0.0

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"distilled-{self.blend_name}" if self._distil_from else self.blend_name

    @abstractmethod
    def blend(self, step: float) -> Blend:
        """The current model and the candidate, blended."""

    def confirm(self, policy: Any, anchor: int) -> bool:  # noqa: ARG002
        if policy.step in (0, 1) or self._distil_from or self._parts <= self.settings.max_parts:
            return True
        if self.settings.distil is None:
            raise InputError(
                f"Step {policy.step:g} fits, but as a {self.blend_name} of {self._parts} models, and at most "
                f"{self.settings.max_parts} may ship. Give --distil FILE, with inputs that are not anchors, "
                "to distil them into one and gate that; or raise --max-parts."
            )
        self._distil_from = policy.step
        return False

    def facts(self, step: float) -> dict[str, Fact]:
        if self._distil_from:
            return {"models": 1, "training_data_digest": self._lessons.digest}
        return {"models": len(leaves(self.new.model)) if step == 1 else self._parts}

    def advice(self) -> str | None:
        if not self._distil_from:
            return None
        return (
            f"That is after distilling; as a {self.blend_name} of {self._parts} models, step "
            f"{self._distil_from:g} fits. Distil on more inputs like those in service, or raise --max-parts."
        )

    def _below_one(self, step: float) -> Policy:
        blend = self.blend(step)
        if step <= self._distil_from:
            student = self._student(blend)
            return RowPolicy(self.outputs_of(student, "The distilled model"), lambda: student, self, step)

        def logits(rows: Indices) -> Logits:
            return log(blend.combine([take(each, rows) for each in self._probabilities]))

        return RowPolicy(
            logits, lambda: blend.flattened() if isinstance(blend, Mixture) else blend, self, step
        )

    def _student(self, blend: Blend) -> Any:
        self.settings.progress("Distilling", 0, 1)
        teacher = Reader(self.kind, blend, "The model to distil", self._lessons)
        inputs = self._lessons.inputs(slice(None))
        return teacher.guarded(self.kind.distil, blend, inputs, blend.combine(self._taught))

    @cached_property
    def _parts(self) -> int:
        return len(leaves(self.old.model)) + len(leaves(self.new.model))

    @cached_property
    def _probabilities(self) -> list[Logits]:
        return [softmax(self._old), softmax(self._new)]

    @cached_property
    def _lessons(self) -> Any:
        return read_lessons(self.kind, self.settings.distil, self.anchors)

    @cached_property
    def _taught(self) -> list[Logits]:
        readers = (replace(reader, anchors=self._lessons) for reader in (self.before, self.after))
        return [
            softmax(self._widened(reader.everything(self.settings.progress, "Distilling"), columns))
            for reader, columns in zip(readers, self.columns, strict=True)
        ]

    def _fields(self) -> tuple[Any, ...]:
        return self.kind, (self.old.model, self.new.model), self.classes, self.columns


class MixturePath(BlendPath):
    """(1 − step)·current + step·candidate, in probabilities."""

    blend_name = "mixture"

    @property
    def steps(self) -> Steps:
        return Steps(
            mixture=self._parts <= self.settings.max_parts,  # Nothing is proved of a distilled one.
            phrase=self._phrase,
            facts=self.facts,
            caveat=self._caveat,
            advice=self.advice,
        )

    def blend(self, step: float) -> Mixture:
        return Mixture(*self._fields(), (1 - step, step))  # type: ignore[call-arg]

    def _phrase(self, step: float) -> str:
        form = "distilled into one model" if self._distil_from else f"as a mixture of {self._parts} models"
        return "" if step == 1 else f"{100 * step:g}% of the update, {form}"

    def _caveat(self, step: float, budget: float) -> str | None:
        if self._distil_from or step > -math.expm1(-budget):
            return None
        return (
            f"Mixed in at step {step:g}, any model at all stays within {budget:g} nats of forward KL, so "
            "this is no evidence about the candidate."
        )


class GraftPath(BlendPath):
    """The current model, but for inputs that the candidate gives to its new classes.

    The threshold is −20·ln(step): the graft takes over where their mass passes 1/(1 + step²).
    """

    blend_name = "graft"

    @property
    def steps(self) -> Steps:
        return Steps(facts=self.facts, phrase=self._phrase, advice=self.advice)

    def blend(self, step: float) -> Graft:
        return Graft(*self._fields(), -20 * math.log(step))  # type: ignore[call-arg]

    def facts(self, step: float) -> dict[str, Fact]:
        added: dict[str, Fact] = {"new_classes": len(self.classes) - len(self.columns[0])}
        return (
            super().facts(step) | added | ({"threshold": self.blend(step).threshold} if 0 < step < 1 else {})
        )

    def _phrase(self, step: float) -> str:
        added = len(self.classes) - len(self.columns[0])
        return (
            ""
            if step == 1
            else f"a graft of {added:,} new class{'es' * (added > 1)} where they have over "
            f"{1 / (1 + step**2):.1%} of the candidate's probability"
            + ", distilled into one model"
            * bool(self._distil_from)
        )


def take(values: Logits, rows: Indices) -> Logits:
    """Some rows, with classes still first in memory."""
    return values.T.take(rows, axis=1).T


def read_lessons(kind: Any, source: Any, anchors: Any) -> Any:
    """Read inputs to distil on.

    Raises:
        InputError: There are none, or some are anchors.
    """
    from caba._anchors.overlap import overlap

    lessons = kind.read_anchors(source)
    if not len(lessons):
        raise InputError(f"{lessons.source}: there are no inputs to distil on.")
    if len(anchors) and (shared := overlap(lessons, anchors)):
        raise InputError(
            f"{len(shared.rows):,} of the inputs to distil on are anchors, the first in row {shared.rows[0]} "
            "(counting from 0). A model trained on anchors cannot be gated on them. Take those rows out."
        )
    return lessons
