"""A language model as a policy, which computes each anchor's final hidden states once."""

import io
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caba._files.folders import Scratch
from caba._models.language.engine import Engine, Weights, disagreement
from caba._models.language.loading import quietly
from caba._models.language.reading import Keeper
from caba._models.language.tokens import TokenLayout, tokens_digest
from caba._progress import Progress
from caba._retention.scores import Indices

# Logits at a time. Fewer rows would spend their time reading the head's weights.
_LOGITS_ON_CPU, _LOGITS_ON_ACCELERATOR, _FEWEST_ROWS = 6 << 20, 1 << 27, 64


class Outputs:
    """One model's features and its head, which together give its logits without its network.

    The features lie in an unnamed temporary file, so that memory stays flat as anchors grow.
    """

    def __init__(self, readout: Callable[[Tensor], Tensor], device: torch.device, vocabulary: int) -> None:
        self.readout, self._device = readout, device
        self._rows = max(
            _FEWEST_ROWS, (_LOGITS_ON_CPU if device.type == "cpu" else _LOGITS_ON_ACCELERATOR) // vocabulary
        )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - Closed with this object.
        weakref.finalize(self, self._file.close)
        self.places: dict[int, tuple[int, tuple[int, ...]]] = {}

    def put(self, anchor: int, features: Any) -> None:
        """Add an anchor's features: a NumPy array of float32, positions × width."""
        self.places[anchor] = self._file.seek(0, io.SEEK_END), features.shape
        self._file.write(features.data)

    def get(self, anchor: int) -> Tensor:
        offset, shape = self.places[anchor]
        features = np.empty(shape, np.float32)
        self._file.seek(offset)
        self._file.readinto(features.data)
        return torch.from_numpy(features)

    def predict(self, anchors: Indices) -> Iterator[Tensor]:
        features = torch.cat([self.get(anchor) for anchor in anchors.tolist()])
        for chunk in features.tensor_split(-(-len(features) // self._rows)):
            yield self.readout(chunk.to(self._device))

    def predict_at(self, anchor: int, position: int) -> Tensor:
        return self.readout(self.get(anchor)[position][None].to(self._device))


@dataclass
class Reader:
    """Reads anchors with one set of weights on a shared network; None stands for those it has now."""

    weights: Weights | None
    engine: Engine
    layout: TokenLayout

    def __post_init__(self) -> None:
        self._generation = -1

    def outputs(self, anchors: Indices) -> Outputs:
        """The outputs so far, with those of these anchors among them."""
        engine = self.engine
        if self._generation != engine.generation:
            engine.wear(self.weights)
            self._outputs = Outputs(engine.readout(), engine.device, self.layout.vocabulary_size)
            self._generation = engine.generation
        if missing := [anchor for anchor in anchors.tolist() if anchor not in self._outputs.places]:
            for anchor, features in zip(missing, self._features(missing), strict=True):
                self._outputs.put(anchor, features.cpu().numpy())
        return self._outputs

    def predict(self, anchors: Indices) -> Iterator[Tensor]:
        return self.outputs(anchors).predict(anchors)

    def predict_at(self, anchor: int, position: int) -> Tensor:
        outputs = self.outputs(np.empty(0, np.intp))
        if anchor in outputs.places:
            return outputs.predict_at(anchor, position)
        self.engine.wear(self.weights)
        return outputs.readout(self.engine.feature_at(*self.layout.place(anchor, position)))

    def read_all(self, anchors: Indices, keeper: Keeper | None, progress: Progress, stage: str) -> Outputs:
        """Read anchors at one go, since changing weights between batches would cost more than the batches."""
        outputs = self.outputs(np.empty(0, np.intp))
        if keeper and self.engine.splits:
            self._recall(anchors, outputs, keeper)
        fresh, done = anchors[~np.isin(anchors, list(outputs.places))], 0
        for batch in self.layout.batches(fresh):
            progress(stage, done, len(fresh))
            self.outputs(batch)
            done += len(batch)
        self.keep(fresh.tolist(), keeper)
        return outputs

    def keep(self, anchors: list[int], keeper: Keeper | None) -> None:
        """Hand these anchors' features to a keeper."""
        if keeper and self.engine.splits:
            outputs = self.outputs(np.array(anchors, np.intp))
            for anchor in anchors:
                keeper.put(outputs.get(anchor).numpy().tobytes(), self._key(anchor))

    def confirm(self, anchor: int) -> bool:
        """Check an anchor against the model's own forward pass; a failure ends all shortcuts."""
        logits = next(self.predict(np.array([anchor])))
        self.engine.wear(self.weights)
        return self.engine.confirm(self.layout.passages[anchor][0], logits)

    def _recall(self, anchors: Indices, outputs: Outputs, keeper: Keeper) -> None:
        for anchor, count in zip(anchors.tolist(), self.layout.counts(anchors), strict=True):
            if content := keeper.get(self._key(anchor)):
                outputs.put(anchor, np.frombuffer(content, np.float32).reshape(count, -1))
        if outputs.places:
            # A spot check, at a place that cannot be foreseen.
            anchor = secrets.choice(list(outputs.places))
            kept, (fresh,) = outputs.get(anchor).to(self.engine.device), self._features([anchor])
            ends = (outputs.readout(features[-_FEWEST_ROWS:]) for features in (fresh, kept))
            if kept.shape != fresh.shape or not disagreement(*ends) <= self.engine.noise:
                outputs.places.clear()

    def _key(self, anchor: int) -> str:
        return tokens_digest([self.layout.passages[anchor]])

    def _features(self, anchors: list[int]) -> list[Tensor]:
        self.engine.wear(self.weights)
        passages = self.layout.passages
        features = iter(self.engine.features([passage for anchor in anchors for passage in passages[anchor]]))
        return [torch.cat([next(features) for _ in passages[anchor]]) for anchor in anchors]


@dataclass
class LanguagePolicy(Reader):
    """A reader that can ship. `finish` completes a folder once its weights are written."""

    weights: Weights
    finish: Callable[["LanguagePolicy", Path], None]

    def save(self, folder: Path) -> None:
        with quietly():
            self.weights.save(folder)
            self.finish(self, folder)

    def model(self) -> Any:
        scratch = Scratch()
        self.save(scratch.path)
        with quietly():
            model = self.weights.load(scratch.path).to(self.engine.device)
        weakref.finalize(model, lambda _: None, scratch)  # Its weights may be mapped from those files.
        return model
