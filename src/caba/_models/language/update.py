"""Loading two language models and their anchors."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._files.manifest import manifest_digest
from caba._models.language.adapters import AdapterPath
from caba._models.language.checkpoints import CheckpointPath
from caba._models.language.encoding import Encoded
from caba._models.language.engine import Weights
from caba._models.language.loading import quietly
from caba._models.language.policy import LanguagePolicy, Reader
from caba._models.language.reading import LIBRARIES, Keeper, choose_shortcuts, load_beside, row_length
from caba._models.language.replies import with_replies
from caba._models.language.sources import Source, locate_one, locate_pair
from caba._models.language.tokenizers import encode_for_both, ships_tokenizer
from caba._models.language.tokens import Passage, TokenLayout, tokens_digest
from caba._models.update import Comparator, Provenance, Settings, Update
from caba._progress import Progress
from caba._retention.allowance import MeasuredRounding
from caba._retention.scores import Indices
from caba._retention.seam import Policy


@dataclass
class _LanguagePath:
    """Both the path of policies and the arithmetic behind them."""

    weights: AdapterPath | CheckpointPath
    layout: TokenLayout
    origin: Provenance
    settings: Settings
    keeper: Keeper | None
    ships_tokenizer: bool
    serves_adapter: bool

    def __post_init__(self) -> None:
        self.current = self._policy(self.weights.current)
        self.candidate = self._policy(self.weights.candidate)
        self._sweeps = True
        rank, processes = self.settings.share
        self._share = np.arange(rank, len(self.layout.passages), processes)

    def at(self, step: float) -> Policy | None:
        weights = self.weights.at(step)
        if weights is None:
            return None
        return self.candidate if weights is self.weights.candidate else self._policy(weights)

    def sweep(self, steps: Sequence[float], anchor: int, position: int) -> tuple[list[float], Tensor] | None:
        path, engine = self.weights, self.weights.engine
        if not (self._sweeps and isinstance(path, AdapterPath) and engine.is_plain_causal):
            return None
        passage, last = self.layout.place(anchor, position)
        tokens = engine.needed(Passage(passage.tokens, np.array([last])))
        if len(steps := steps[: self.layout.row // len(tokens)]) < 2:
            return None
        # Memory may run out, or a model may pass its layers something other than a batch of sequences.
        with suppress(RuntimeError):
            if worn := path.wear_together(steps):
                return worn, engine.readout()(engine.batched_feature_at(tokens, last, len(worn)))
        self._sweeps = False  # Later ones would fail alike.
        return None

    @property
    def rounding(self) -> MeasuredRounding:
        return MeasuredRounding(self.weights.engine.noise)

    def prepare(self, progress: Progress) -> None:
        base = self.origin.base if self.serves_adapter else None
        keeper = self.keeper and self.keeper.of(self.origin.current, base)
        self.current.read_all(self._share, keeper, progress, "Current model")

    def confirm(self, policy: Any, anchor: int) -> bool:
        return bool(policy.confirm(anchor))

    def reference(self, model: Any, anchors: Indices, progress: Progress) -> Comparator:
        """Read anchors with another model: on this network if it has the same base, else on its own."""
        engine, origin = self.weights.engine, self.origin
        with quietly():
            source = locate_one(model, "reference")
            identity = source.identity()
            if identity.files == origin.current.files and not self.serves_adapter:
                return Comparator(self.current, identity, self.rounding)
            weights = self.weights.sibling(source)
            base = origin.base if source.is_adapter else None
            if weights is None:
                engine, own_base = load_beside(source, engine)
                base = own_base.identity() if own_base else None
                keeper = Keeper.open(self.settings, base or identity, engine.device)
                choose_shortcuts(engine, self.layout.tokenizer, self.layout.row, source.name, keeper)
            elif identity.files == origin.current.files:
                return Comparator(self.current, identity, self.rounding)
        reader = Reader(weights, engine, self.layout)
        if weights is None:
            reader.confirm(int(anchors[0]))
        outputs = reader.read_all(
            anchors, self.keeper and self.keeper.of(identity, base), progress, "Reference"
        )
        if outputs.predict_at(anchors[0], 0).shape != self.current.predict_at(anchors[0], 0).shape:
            raise InputError(f"{source.name}: this reference has another vocabulary. Pin the anchors anew.")
        return Comparator(outputs, identity, MeasuredRounding(max(engine.noise, self.rounding.noise)))

    def _policy(self, weights: Weights) -> LanguagePolicy:
        return LanguagePolicy(weights, self.weights.engine, self.layout, self._finish)

    def _finish(self, policy: LanguagePolicy, folder: Path) -> None:
        if self.ships_tokenizer:
            self.layout.tokenizer.save_pretrained(folder)
        if self.keeper:  # What ships is the next decision's current model.
            shipped = Source("shipped", "", folder).identity()
            policy.keep(self._share.tolist(), self.keeper.of(shipped, self.origin.base))


def path_between(old: Source, new: Source, settings: Settings) -> AdapterPath | CheckpointPath:
    """Load two models' weights.

    Raises:
        InputError: There is no path between them.
    """
    if new.is_adapter:
        return AdapterPath(old, new, settings.device, settings.max_rank)
    if old.is_adapter:
        raise InputError(
            f"{old.name} is an adapter and {new.name} a full checkpoint. Merge the adapter into its "
            "base, or give the candidate as an adapter."
        )
    return CheckpointPath(old, new, settings.device)


def make_ready(
    path: AdapterPath | CheckpointPath,
    sources: tuple[Source, Source],
    texts: TextAnchors,
    settings: Settings,
    keeper: Keeper | None = None,
) -> tuple[Any, list[Encoded], int]:
    """Wear the current model and choose the shortcuts. Returns the tokenizer, the tokens and a row's length.

    Raises:
        InputError: A text does not fit the models.
    """
    tokenizer, encoded = encode_for_both(texts, path.engine, *sources, path.base, settings)
    row = row_length(path.engine, encoded, texts.items)
    path.engine.wear(path.current)
    choose_shortcuts(path.engine, tokenizer, row, sources[0].name, keeper)
    return tokenizer, encoded, row


def open_language_models(current: Any, candidate: Any, anchors: TextAnchors, settings: Settings) -> Update:
    """Load the models, tokenise the anchors and choose the shortcuts.

    Raises:
        InputError: The models cannot be loaded or compared, or an anchor does not fit them.
    """
    with quietly():
        old, new = locate_pair(current, candidate)
        # Loading keeps one core busy, so the others hash. An error here is met again below.
        hashing = ThreadPoolExecutor()
        hashing.map(Source.identity, (old, new))
        hashing.shutdown(wait=False)
        weights = path_between(old, new, settings)
        engine, base, start = weights.engine, weights.base, old.identity()
        foundation = base.identity() if base else None
        keeper = Keeper.open(settings, foundation or start, engine.device)
        tokenizer, encoded, row = make_ready(weights, (old, new), anchors, settings, keeper)
        passages, authors = with_replies(encoded, engine, tokenizer, settings, manifest_digest(start.files))
    origin = Provenance(
        start,
        new.identity(),
        weights.kind,
        LIBRARIES,
        engine.device.type,
        foundation,
        weights.max_rank,
        tokens_digest(passages),
        authors,
    )
    layout = TokenLayout(passages, tokenizer, row)
    path = _LanguagePath(weights, layout, origin, settings, keeper, ships_tokenizer(old, new), old.is_adapter)
    labels = partial(layout.labels, unanswered={n for n, own in enumerate(encoded) if own.open_prompt})
    halved = path.current.predict_in_bfloat16 if engine.is_plain_causal else None
    return Update(
        path, anchors, layout, path, lambda: origin, path.reference, labels=labels, in_bfloat16=halved
    )
