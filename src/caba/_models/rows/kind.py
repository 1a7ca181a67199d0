"""The base of kinds that predict one distribution an anchor."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError
from caba._models.kind import Kind, ModelFiles
from caba._models.rows.blends import RECIPE, Blend, read_recipe
from caba._models.rows.classes import label_places
from caba._models.rows.reading import Reader
from caba._models.rows.sources import Source, inside
from caba._models.update import Settings, Update


@dataclass(frozen=True)
class Line:
    """Models between two of one shape.

    Attributes:
        at: The model at a step below 1, with its weights rounded as they would be saved. It has the
            candidate's classes in the candidate's order.
        stem: Work on the anchors that every model on the line does alike, and that is done once.
        tip: A model's logits from what `stem` returned, for some of its rows or, given None, all.
        moves: Whether any weight at a step, once rounded, differs from the current model's.
        monotone: The logits are affine in the step, so drift cannot fall as it grows.
    """

    at: Callable[[float], Any]
    stem: Callable[[Any], Any] | None = None
    tip: Callable[[Any, Any, Any], Any] | None = None
    moves: Callable[[float], bool] | None = None
    monotone: bool = False


class InputKind(Kind):
    """A kind whose anchors are raw inputs, and whose models may ship as blends."""

    def claims(self, model: Any) -> bool:
        if isinstance(model, Blend):
            return model.kind.name == self.name
        if isinstance(model, Path) and (model / RECIPE).is_file():
            return bool(read_recipe(model)[1]["kind"] == self.name)
        return self.recognises(inside(model) if isinstance(model, Path) else model)

    def read_anchors(self, source: Any) -> Any:
        from caba._anchors.input_files import read_inputs

        return read_inputs(source)


class RowKind(InputKind):
    """Subclass this to add a kind of classifier, and call `register()` on an instance.

    Give it a `name`, and write `recognises`, `read`, `save` and `logits`. It then works in `drift`, `gate`
    and a store, by a mixture or, for a candidate with new classes, a graft. Write `interpolate` too, and
    one model ships in place of two.

    Attributes:
        line_name: What receipts call the path of `interpolate`.
        libraries: The distributions whose versions could change a measurement, for receipts.
        default_path: The path to take unless the user names one; None for the first that fits.
        batch_size: The most inputs that `logits` gets at once.
        least_noise: The KL to assume between two evaluations of one model, if less is observed.
    """

    checks_anchors = True
    line_name: ClassVar[str] = "weights"
    libraries: ClassVar[tuple[str, ...]] = ()
    default_path: ClassVar[str | None] = None
    batch_size: ClassVar[int] = 16384
    least_noise: ClassVar[float] = 0.0

    @abstractmethod
    def read(self, path: Path) -> Any:
        """Load a model from its file or, if it has several, their folder."""

    @abstractmethod
    def save(self, model: Any, folder: Path) -> None:
        """Write a model to files directly in an empty folder. Name a single file `model.SUFFIX`."""

    @abstractmethod
    def logits(self, model: Any, inputs: Any) -> Any:
        """Logits or log-probabilities, inputs × classes. −∞ rules a class out.

        Anchors come as an array, with text as objects; or, if they have named columns, as a dict of arrays.
        """

    def classes(self, model: Any) -> Sequence[Any] | None:
        """The names of the columns of `logits`, by which models are matched; None to number them."""
        return getattr(model, "classes_", None)

    def interpolate(self, current: Any, candidate: Any, step: float) -> Any:  # noqa: ARG002
        """A new model `step` of the way between two with the same classes; None if there is none."""
        return None

    def distil(self, blend: Blend, inputs: Any, probabilities: NDArray[np.float64]) -> Any:  # noqa: ARG002
        """One model with the blend's classes, fitted to its probabilities on these inputs."""
        raise InputError(f"Models of the kind {self.name!r} cannot be distilled. Raise --max-parts.")

    # What follows serves caba's own kinds, and may be left as it is.

    def line(self, current: Any, candidate: Any) -> Line | None:
        """The path of `interpolate`, if these two have one."""
        if self.interpolate(current, candidate, 0.5) is None:
            return None
        return Line(lambda step: self.interpolate(current, candidate, step))

    def copy(self, model: Any) -> Any:
        """A model that does not change when the caller's does."""
        return deepcopy(model)

    def read_with(self, path: Path, settings: Settings) -> Any:  # noqa: ARG002
        """`read`, for a kind that has options."""
        return self.read(path)

    def save_like(self, model: Any, folder: Path, like: Path | None) -> None:  # noqa: ARG002
        """`save`, for a kind that has several formats. `like` is the candidate's file."""
        self.save(model, folder)

    def pack(self, model: Any) -> Any:
        """A blend as one model of the kind's own library, if that has such a thing."""
        return model

    def unpack(self, model: Any) -> Any:
        """Undo `pack`."""
        return model

    def bind(self, model: Any, anchors: Any) -> None:
        """Check examples or anchors against a model, before it is run on them alone."""

    def libraries_of(self, model: Any) -> tuple[str, ...]:  # noqa: ARG002
        return self.libraries

    def open(self, current: Any, candidate: Any, anchors: Any, settings: Settings) -> Update:
        from caba._models.rows.update import open_rows

        old, new = Source(self, current, "current", settings), Source(self, candidate, "candidate", settings)
        return open_rows(old, new, anchors, settings)

    def files(self, model: Any, settings: Settings) -> ModelFiles:
        return Source(self, model, "model", settings).files

    def load(self, model: Any, settings: Settings) -> Any:
        return self.pack(Source(self, model, "model", settings).model)

    def score(self, model: Any, examples: Any, settings: Settings) -> NDArray[np.float64]:
        source = Source(self, model, "model", settings)
        self.bind(source.model, examples)
        reader = Reader(self, source.model, source.name, examples)
        right = label_places(examples.labels, reader.classes, examples.source, source.name)
        logits = reader.everything(settings.progress, "Examples")
        return np.where(right < 0, np.nan, (logits.argmax(axis=1) == right) & ~np.isnan(logits).any(axis=1))

    def check_anchors(self, model: Any, anchors: Any, settings: Settings) -> None:
        source = Source(self, model, "model", settings)
        self.bind(source.model, anchors)
        Reader(self, source.model, source.name, anchors).everything(settings.progress, "Anchors")
