"""A language model as a policy, which computes each anchor's final hidden states once."""

import io
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caba._files.folders import Scratch
from caba._models.language.engine import Engine, Weights, disagreement
from caba._models.language.loading import quietly
from caba._models.language.reading import Keeper
from caba._models.language.readout import head_inputs
from caba._models.language.tokens import Passage, TokenLayout, tokens_digest
from caba._progress import Progress
from caba._retention.scores import Indices

# Logits at a time. Fewer rows would spend their time reading the head's weights.
_LOGITS_ON_CPU, _LOGITS_ON_ACCELERATOR, _FEWEST_ROWS = 6 << 20, 1 << 27, 64
# A comparison holds about eight float32 arrays of that size, and may take a twentieth of an accelerator.
_BYTES_A_LOGIT = 8 * 4 * 20
# The scored positions of each anchor that a glance reads.
_GLANCED = 4
# A step that fails mostly does so at once, so a glance starts with this share of a row.
_FIRST_GLANCE = 0.25


def _logits_at_a_time(device: torch.device) -> int:
    if device.type != "cuda":
        return _LOGITS_ON_CPU
    # Not by what is free: both sides of a comparison must cut their chunks alike.
    return min(_LOGITS_ON_ACCELERATOR, torch.cuda.mem_get_info(device)[1] // _BYTES_A_LOGIT)


class Outputs:
    """One model's features and its head, which together give its logits without its network.

    The features lie in an unnamed temporary file, so that memory stays flat as anchors grow.
    """

    def __init__(self, readout: Callable[[Tensor], Tensor], device: torch.device, vocabulary: int) -> None:
        self.readout, self._device = readout, device
        self._rows = max(_FEWEST_ROWS, _logits_at_a_time(device) // vocabulary)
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
        return self.logits(torch.cat([self.get(anchor) for anchor in anchors.tolist()]))

    def logits(self, features: Tensor) -> Iterator[Tensor]:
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
            self._memory, self._lengthened = engine.memory(self.layout.repeated), False
            self._generation = engine.generation
        if missing := [anchor for anchor in anchors.tolist() if anchor not in self._outputs.places]:
            for anchor, features in zip(missing, self._features(missing), strict=True):
                self._outputs.put(anchor, features.cpu().contiguous().numpy())
            if len(self._outputs.places) == len(self.layout.passages):
                self._memory.clear()
        return self._outputs

    def predict(self, anchors: Indices) -> Iterator[Tensor]:
        return self.outputs(anchors).predict(anchors)

    def predict_at(self, anchor: int, position: int) -> Tensor:
        outputs = self.outputs(np.empty(0, np.intp))
        if anchor in outputs.places:
            return outputs.predict_at(anchor, position)
        self.engine.wear(self.weights)
        return outputs.readout(self.engine.feature_at(*self.layout.place(anchor, position)))

    def cheapest_first(self) -> Indices:
        return np.argsort([own[0].scored[0] for own in self.layout.passages], kind="stable")

    def batches(self, anchors: Indices) -> Iterator[Indices]:
        self.outputs(np.empty(0, np.intp))
        known, firsts = self._memory.known, (self.layout.passages[anchor][0] for anchor in anchors.tolist())
        read = [len(known.longest(first.tokens[: first.scored[0] + _GLANCED])) for first in firsts]
        return self.layout.batches(anchors, (np.array(read, np.intp) - self.layout.opening).clip(0))

    def glance(self, anchors: Indices) -> Iterator[tuple[Indices, Indices, Iterator[Tensor]]]:
        """Read the start of each reply, for as many anchors as can later be resumed from there."""
        outputs, passages = self.outputs(np.empty(0, np.intp)), self.layout.passages
        starts = {
            anchor: Passage(first.tokens, first.scored[:_GLANCED])
            for anchor in anchors.tolist()
            if anchor not in outputs.places and self.engine.resumes(first := passages[anchor][0])
        }
        unread = [sum(len(p.tokens) for p in passages[a]) - own.scored[-1] - 1 for a, own in starts.items()]
        for batch in self.layout.batches(
            np.array(list(starts), np.intp), np.array(unread, np.intp), _FIRST_GLANCE
        ):
            if self._memory.full:
                return
            self.engine.wear(self.weights)
            features = self.engine.features([starts[a] for a in batch.tolist()], self._memory, remember=True)
            yield batch, np.array(list(map(len, features))), outputs.logits(torch.cat(features))

    def predict_first(self, anchors: Indices, counts: Indices) -> Iterator[Tensor]:
        outputs = self.outputs(anchors)
        return outputs.logits(torch.cat([outputs.get(a)[:n] for a, n in zip(anchors, counts, strict=True)]))

    def predict_in_bfloat16(self, anchors: Indices) -> Iterator[Tensor]:
        """Like `predict`, with the inputs and outputs of every matrix product rounded."""
        outputs, model, device = self.outputs(np.empty(0, np.intp)), self.engine.model, self.engine.device
        self.engine.wear(self.weights)
        features = []
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            for passage in chain.from_iterable(self.layout.passages[anchor] for anchor in anchors.tolist()):
                tokens = torch.as_tensor(passage.tokens, device=device)[None]
                features.append(head_inputs(model, partial(model, input_ids=tokens))[passage.scored])
        return (
            logits.bfloat16().float() for logits in outputs.logits(torch.cat(features).bfloat16().float())
        )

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
        self._memory.clear()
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
        if not self._lengthened:
            self.engine.lengthen(chain.from_iterable(passages), self._memory)
            self._lengthened = True
        features = iter(self.engine.features([p for a in anchors for p in passages[a]], self._memory))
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
            model = self.weights.load(scratch.path)  # On the CPU: the device has its one copy.
        weakref.finalize(model, lambda _: None, scratch)  # Its weights may be mapped from those files.
        return model
