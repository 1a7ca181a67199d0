"""A language model as a policy, which computes each anchor's final hidden states once."""

import io
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caba._models.language.engine import Engine, Weights
from caba._models.language.loading import quietly
from caba._models.language.sources import Scratch
from caba._models.language.tokens import TokenLayout
from caba._retention.scores import Indices

# Logits at a time. Fewer rows would spend their time reading the head's weights.
_LOGITS_ON_CPU, _LOGITS_ON_ACCELERATOR, _FEWEST_ROWS = 6 << 20, 1 << 27, 64


class _KeptFeatures:
    """Each anchor's features in an unnamed temporary file, so that memory stays flat as anchors grow."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - Closed with this object.
        weakref.finalize(self, self._file.close)
        self.places: dict[int, tuple[int, torch.Size]] = {}

    def put(self, anchor: int, features: Tensor) -> None:
        self.places[anchor] = self._file.seek(0, io.SEEK_END), features.shape
        self._file.write(features.cpu().numpy().data)

    def get(self, anchor: int) -> Tensor:
        offset, shape = self.places[anchor]
        features = np.empty(shape, np.float32)
        self._file.seek(offset)
        self._file.readinto(features.data)
        return torch.from_numpy(features)


class LanguagePolicy:
    """One set of weights on the shared network."""

    def __init__(
        self, weights: Weights, engine: Engine, layout: TokenLayout, save_tokenizer: Callable[[Path], object]
    ) -> None:
        self.weights, self._engine, self._layout, self._save_tokenizer = (
            weights,
            engine,
            layout,
            save_tokenizer,
        )
        self._generation = -1

    def keep(self, anchors: Indices) -> None:
        """Compute the features of those anchors that have none yet."""
        engine = self._engine
        if self._generation != engine.generation:
            engine.wear(self.weights)
            self._kept, self._readout, self._generation = _KeptFeatures(), engine.readout(), engine.generation
        if missing := [anchor for anchor in anchors.tolist() if anchor not in self._kept.places]:
            engine.wear(self.weights)
            passages = self._layout.passages
            features = iter(engine.features([passage for anchor in missing for passage in passages[anchor]]))
            for anchor in missing:
                self._kept.put(anchor, torch.cat([next(features) for _ in passages[anchor]]))

    def predict(self, anchors: Indices) -> Iterator[Tensor]:
        self.keep(anchors)
        device = self._engine.device
        features = torch.cat([self._kept.get(anchor) for anchor in anchors.tolist()])
        limit = _LOGITS_ON_CPU if device.type == "cpu" else _LOGITS_ON_ACCELERATOR
        rows = max(_FEWEST_ROWS, limit // self._layout.vocabulary_size)
        for chunk in features.tensor_split(-(-len(features) // rows)):
            yield self._readout(chunk.to(device))

    def predict_at(self, anchor: int, position: int) -> Tensor:
        self.keep(np.empty(0, np.intp))
        if anchor in self._kept.places:
            return self._readout(self._kept.get(anchor)[position][None].to(self._engine.device))
        self._engine.wear(self.weights)
        return self._readout(self._engine.feature_at(*self._layout.place(anchor, position)))

    def save(self, folder: Path) -> None:
        with quietly():
            self.weights.save(folder)
            self._save_tokenizer(folder)

    def model(self) -> Any:
        scratch = Scratch()
        self.save(scratch.path)
        with quietly():
            model = self.weights.load(scratch.path).to(self._engine.device)
        weakref.finalize(model, lambda _: None, scratch)  # Its weights may be mapped from those files.
        return model
