"""A transformers classifier, and the tokenizer or image processor that is part of it.

Every model is measured as a default load of its files gives it, on raw inputs through its own processor.
"""

import os
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from caba._errors import InputError
from caba._files.folders import Scratch
from caba._models.blame import blaming
from caba._models.classifiers.kind import network_of
from caba._models.language.loading import config_differences, load_as, quietly
from caba._models.language.sources import Source as Folder
from caba._models.language.sources import find_folder, locate_one
from caba._models.modules.networks import NetworkKind
from caba._models.modules.predictions import Predictions, predictions, switches
from caba._models.modules.weights import WeightLine, private_copy, require_finite, state
from caba._models.rows.blends import RECIPE, Blend
from caba._models.rows.kind import Line
from caba._models.rows.sources import Source
from caba._models.update import Settings, Stored

_PROCESSORS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
_ABOUT_LABELS = ("id2label", "label2id", "problem_type", "finetuning_task")


class ClassifierKind(NetworkKind):
    """Two classifiers have a line of weights if they share an architecture, their labels and a processor.

    Attributes:
        auto: The transformers class that loads the network.
        part: What the processor is called, in messages and on a pipeline.
    """

    auto: ClassVar[Any]
    part: ClassVar[str]

    @abstractmethod
    def has_processor(self, folder: Folder) -> bool:
        """Whether the folder brings its own."""

    @abstractmethod
    def read_processor(self, folder: Folder) -> Any:
        """Load it."""

    @abstractmethod
    def processing(self, processor: Any) -> Any:
        """A value that is equal for processors that do the same."""

    @abstractmethod
    def batches(self, model: Any, processor: Any, inputs: Any) -> Iterator[tuple[Any, Mapping[str, Tensor]]]:
        """The network's arguments for bounded parts of the inputs, each with the rows that it covers."""

    def predict(self, model: Any, inputs: Any) -> Predictions:
        network, places, parts = self.runner.network(model), [], []
        for rows, arguments in self.batches(model, _PROCESSORS[model], inputs):
            with self.runner.arithmetic():
                logits = network(**{n: t.to(self.runner.device) for n, t in arguments.items()}).logits
            several = model.config.problem_type == "multi_label_classification"
            parts.append(switches(logits) if several else predictions(logits, actions=False))
            places.append(rows)
        found = Predictions.join(parts)
        frame = None if found.classifies else self.classes(model)
        return Predictions(
            found.output, found.values[np.argsort(np.concatenate(places))], frame, found.classifies
        )

    def classes(self, model: Any) -> Sequence[str] | None:
        names = [model.config.id2label[n] for n in range(model.config.num_labels)]
        if len(names) == 1 or names == [f"LABEL_{n}" for n in range(len(names))]:
            return None
        # ImageNet has two classes called "crane".
        return [f"{name} #{n}" if name in names[:n] else name for n, name in enumerate(names)]

    def line(self, current: Any, candidate: Any) -> Line | None:
        processor = _PROCESSORS[candidate]
        differences = config_differences(current.config, candidate.config)
        if any(not text.startswith(_ABOUT_LABELS) for text in differences):
            return None
        if self.processing(_PROCESSORS[current]) != self.processing(processor):
            return None
        line = WeightLine(self._in_order_of(current, candidate), candidate)
        return Line(lambda step: _with(line.at(step), processor), moves=line.moves) if line.exists else None

    def copy(self, model: Any) -> Any:
        return _with(private_copy(model), _PROCESSORS[model])

    def read_with(self, path: Path, settings: Settings) -> Any:  # noqa: ARG002
        with quietly():
            folder = locate_one(Stored(path, str(path)), "model")
            model = load_as(self.auto, folder, "auto", whole=True)
            processor = self.read_processor(folder)
        if model.config.problem_type == "regression":
            raise InputError(
                f"{path}: it predicts a number, not a class, so it has no distribution to compare."
            )
        require_finite(dict(model.named_parameters()), str(path))
        return _with(model, processor)

    def save_like(self, model: Any, folder: Path, like: Path | None) -> None:  # noqa: ARG002
        with quietly():
            model.save_pretrained(folder)
            _PROCESSORS[model].save_pretrained(folder)

    def located(self, given: Any, role: str) -> Source:
        """Gather the files that decide how it behaves, without a trainer's state, and load those."""
        on_disk = isinstance(given, str | os.PathLike)
        if isinstance(given, Blend | Stored) or (on_disk and Path(given, RECIPE).is_file()):
            return super().located(given, role)
        scratch = Scratch()
        with quietly():
            folder = locate_one(given if on_disk else network_of(given), role)
            for name in folder.identity().files:
                (scratch.path / name).symlink_to((folder.folder / name).absolute())
            if not self.has_processor(folder):
                self._processor_for(given, folder, on_disk=on_disk).save_pretrained(scratch.path)
        source = super().located(Stored(scratch.path, folder.name), role)
        for keeper in (source.files, source.model):
            weakref.finalize(keeper, lambda _: None, (scratch, folder))
        return source

    def _processor_for(self, given: Any, folder: Folder, *, on_disk: bool) -> Any:
        known = None if on_disk else _PROCESSORS.get(network_of(given), getattr(given, self.part, None))
        named = next((p for p in (known, self.settings.tokenizer) if p is not None), folder.address)
        if callable(named):
            return named
        home = Folder(str(named), str(named), find_folder(named, weights=False)) if named else folder
        if not self.has_processor(home):
            raise InputError(
                f"{folder.name}: it has no {self.part.replace('_', ' ')}, which is part of the model. Save "
                "that beside it, or name it with --tokenizer."
            )
        return self.read_processor(home)

    def _in_order_of(self, current: Any, candidate: Any) -> dict[str, Tensor]:
        """The current weights, with the head's rows in the order of the candidate's labels."""
        tensors, old, new = state(current), self.classes(current), self.classes(candidate)
        if old and new and old != new:
            with blaming("The labels are in another order", "Train both models with one id2label."):
                *_, head = (m for m in current.modules() if getattr(m, "out_features", 0) == len(old))
            order, own = list(map(old.index, new)), set(map(id, head.parameters()))
            tensors = {name: t[order] if id(t) in own else t for name, t in tensors.items()}
        return tensors


def _with(model: Any, processor: Any) -> Any:
    _PROCESSORS[model] = processor
    return model
