"""What kinds built on torch do alike, and the plain module's own part."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from caba._errors import InputError
from caba._models.kind import ModelFiles
from caba._models.modules.acting import NOISE_FLOOR, Bound, open_acting
from caba._models.modules.description import MissingCodeError
from caba._models.modules.files import read_module, write_module
from caba._models.modules.kind import Modules, libraries
from caba._models.modules.predictions import Predictions, could_be_probabilities, predictions
from caba._models.modules.running import Runner
from caba._models.modules.weights import WeightLine, private_copy, require_finite, same_layers, state
from caba._models.rows.blends import Blend, leaves
from caba._models.rows.kind import Line, RowKind
from caba._models.rows.reading import RowLayout
from caba._models.rows.sources import Source
from caba._models.rows.update import open_rows
from caba._models.update import Settings, Update
from caba._retention.outputs import Categorical

_CHECKED_ANCHORS = 64


class NetworkKind(RowKind):
    """A classifier takes any path of `RowKind`; any other network, the path in `acting.py`."""

    least_noise = NOISE_FLOOR
    batch_size = 4096

    def __init__(self, settings: Settings) -> None:
        self.settings, self.runner = settings, Runner(settings.device)

    @abstractmethod
    def predict(self, model: Any, inputs: Any) -> Predictions:
        """The model's outputs."""

    def located(self, given: Any, role: str) -> Source:
        """Load a model from whatever stands for it."""
        return Source(self, given, role, self.settings)

    def classifies(self, model: Any, name: str, run: Bound) -> bool:
        """Try a model on a few anchors, and tell whether it gives one row of classes for each."""
        return run.sample(model, name)[0].classifies

    def recognises(self, model: Any) -> bool:  # noqa: ARG002
        return False  # Its `Deferred` does.

    def read(self, path: Path) -> Any:
        return self.read_with(path, self.settings)

    def save(self, model: Any, folder: Path) -> None:
        self.save_like(model, folder, None)

    def logits(self, model: Any, inputs: Any) -> NDArray[Any]:
        found = self.predict(model, inputs)
        if found.output != Categorical() or found.values.shape[1] != 1:
            raise InputError(
                "This model does not choose one class for each input, so it has no accuracy and cannot be "
                "mixed with a classifier. Judge it by episodes, or by results of your own."
            )
        return found.values[:, 0]

    def pack(self, model: Any) -> Any:
        """A copy, so that nothing the caller does to it reaches what is saved later."""
        if isinstance(model, Blend):
            return replace(model, parts=list(map(self.pack, model.parts)))
        return self.copy(model)

    def open(self, current: Any, candidate: Any, anchors: Any, settings: Settings) -> Update:  # noqa: ARG002
        old, new = self.located(current, "current"), self.located(candidate, "candidate")
        weights = sum(weight.numel() for leaf in leaves(new.model) for weight in leaf.parameters())
        run, device = Bound(self.predict, anchors, weights), self.runner.device.type
        plain = [(leaf, side.name) for side in (old, new) for leaf in leaves(side.model)]
        classify = [self.classifies(*each, run) for each in plain if len(anchors)]
        if len(plain) == 2 and not (classify and all(classify)):
            return open_acting(old, new, run, self.settings, device)
        self.batch_size = run.batch_sizes[1]  # type: ignore[misc]  # This worker serves one update.
        update = open_rows(old, new, anchors, self.settings)
        layout: Any = update.layout
        return replace(
            update,
            layout=RowLayout(layout.classes, *run.batch_sizes),
            provenance=lambda: replace(update.provenance(), device=device),
        )

    def files(self, model: Any, settings: Settings) -> ModelFiles:  # noqa: ARG002
        return self.located(model, "model").files

    def load(self, model: Any, settings: Settings) -> Any:  # noqa: ARG002
        return self.located(model, "model").model

    def check_anchors(self, model: Any, anchors: Any, settings: Settings) -> None:  # noqa: ARG002
        source, rows = self.located(model, "model"), np.arange(min(len(anchors), _CHECKED_ANCHORS))
        for leaf in leaves(source.model):
            Bound(self.predict, anchors)(leaf, source.name, rows)


class ModuleKind(NetworkKind):
    """Plain modules, whose output says whether they are classifiers or policies."""

    name = Modules.name
    libraries = ("numpy", "torch")

    def predict(self, model: Any, inputs: Any) -> Predictions:
        actions = self.settings.audit == "actions"
        return Predictions.join(
            predictions(each, actions=actions) for each in self.runner.outputs(model, inputs)
        )

    def classes(self, model: Any) -> Any:
        names = getattr(model, "classes_", getattr(model, "classes", None))
        return names if isinstance(names, list | tuple | np.ndarray) else None

    def line(self, current: Any, candidate: Any) -> Line | None:
        names = [None if each is None else list(each) for each in map(self.classes, (current, candidate))]
        line = WeightLine(state(current), candidate)
        fits = line.exists and same_layers(current, candidate) and names[0] == names[1]
        return Line(line.at, moves=line.moves) if fits else None

    def copy(self, model: Any) -> Any:
        if "stable_baselines3" in libraries(model):
            raise InputError("Give the Stable-Baselines3 model, such as the PPO object, and not its policy.")
        return private_copy(model)

    def read_with(self, path: Path, settings: Settings) -> Any:
        return read_module(path, settings)

    def save_like(self, model: Any, folder: Path, like: Path | None) -> None:
        write_module(model, folder, like, self.settings)

    def located(self, given: Any, role: str) -> Source:
        source = super().located(given, role)
        for leaf in leaves(source.model):
            require_finite(dict(leaf.named_parameters()), source.name)
        return source

    def open(self, current: Any, candidate: Any, anchors: Any, settings: Settings) -> Update:
        if settings.architecture is None:
            # A module in memory is the architecture of weights in a file, and of what ships.
            given = (each for each in (candidate, current) if hasattr(each, "state_dict"))
            self.settings = replace(settings, architecture=next(map(self.copy, given), None))
        return super().open(current, candidate, anchors, self.settings)

    def classifies(self, model: Any, name: str, run: Bound) -> bool:
        if not super().classifies(model, name, run):
            return False
        # Read as logits, probabilities would hide nearly all drift. A few anchors clear most modules.
        samples = (run.anchors.inputs(slice(count)) for count in (_CHECKED_ANCHORS // 8, _CHECKED_ANCHORS))
        if all(could_be_probabilities(self.runner.outputs(model, inputs)) for inputs in samples):
            raise InputError(
                f"{name}: its outputs look like probabilities, and caba cannot see the logits behind them. "
                "Return the logits, or one softmax or sigmoid of them untouched and outside TorchScript."
            )
        return True

    def files(self, model: Any, settings: Settings) -> ModelFiles:  # noqa: ARG002
        return _Unbuilt(self.settings).located(model, "model").files


class _Unbuilt(ModuleKind):
    """A store starts before its contract can name an architecture, and needs only the files until then."""

    def read_with(self, path: Path, settings: Settings) -> Any:
        try:
            return super().read_with(path, settings)
        except MissingCodeError:
            return nn.Module()
