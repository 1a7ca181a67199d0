"""One float32 network that takes each policy's weights in turn, and the shortcuts that it may use.

There are three: tuned products, the head on scored positions only, and packing. Each set is tried on
made-up tokens against the model's own forward pass, and the first that agrees is kept.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from caba._anchors.texts import TextAnchor
from caba._models.language.encoding import Encoded, encode
from caba._models.language.packing import Row
from caba._models.language.products import float32_arithmetic
from caba._models.language.readout import find_tail, frozen_head, head_inputs
from caba._models.language.sources import blaming
from caba._models.language.tokens import Passage, shared_length
from caba._retention.divergence import forward_kl

# KL between two float32 evaluations of one model. Sound shortcuts stay about a thousand times below it.
NOISE_FLOOR = 1e-7
_CHECKED_POSITIONS = 64
_CHECKED_OPENING = 3
_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class Weights(Protocol):
    """The weights of one policy."""

    def wear(self) -> None:
        """Put them in the network. The current model's tensors may be replaced there, never overwritten."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> Any:
        """Load what `save` wrote with stock libraries, in float32."""


@dataclass(frozen=True)
class Shortcuts:
    """Those in use."""

    tuned: bool = False
    tail: Callable[[Tensor], Tensor] | None = None
    pack: int = 0
    by_sequence: bool = False


class Engine:
    """Runs passages through the network.

    Attributes:
        noise: The KL that the allowance assumes between two evaluations of one model.
        steady_length: Past this length, a sequence's length changes all its predictions (Phi-3's LongRoPE).
        generation: Counts changes of shortcut, which void all features computed before.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self.noise, self.generation = NOISE_FLOOR, 0
        config = model.config.get_text_config()
        rotation = getattr(config, "rope_parameters", None) or {}
        original = rotation.get("original_max_position_embeddings") or getattr(
            config, "original_max_position_embeddings", 0
        )
        self.steady_length: float = original if "longrope" in str(rotation) else np.inf
        self._shortcuts = Shortcuts()
        self._wearing: Weights | None = None

    @property
    def packs(self) -> bool:
        """Whether sequences in one batch are known not to disturb each other."""
        return self._shortcuts.pack > 0

    @property
    def splits(self) -> bool:
        """Whether features are hidden states, which are small, and not whole logits."""
        return self._shortcuts.tail is not None

    @property
    def context(self) -> float:
        """The most tokens that the model reads at once."""
        config = self.model.config.get_text_config()
        return next((n for name in _CONTEXT_SETTINGS if (n := getattr(config, name, None) or 0) > 0), np.inf)

    def encode(self, anchor: TextAnchor, tokenizer: Any, template: str | None) -> Encoded:
        """An anchor as this network reads it."""
        return encode(anchor, tokenizer, template)

    def generation_inputs(self, prompts: Sequence[list[int]], limit: int) -> tuple[dict[str, Any], int]:
        """The arguments of `generate` for open prompts, and the column at which its replies start."""
        width = max(map(len, prompts))
        padded = [[prompt[0]] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        inputs = {"input_ids": self._ids(padded)[0], "attention_mask": self._ids(mask)[0]}
        return inputs | {"max_new_tokens": limit}, width

    def wear(self, weights: Weights | None) -> None:
        """Put a policy's weights in the network; None says that something else has changed it."""
        if weights is not self._wearing:
            self._wearing = None
            if weights is not None:
                with self.arithmetic():
                    weights.wear()
            self._wearing = weights

    def arithmetic(self) -> Any:
        """The context in which the network runs."""
        return float32_arithmetic(self.device, tuned=self._shortcuts.tuned)

    def choose_shortcuts(self, vocabulary: Sequence[int], *, pack: int, name: str) -> bool:
        """Keep the fastest shortcuts that agree with the model, for rows of up to `pack` tokens.

        Returns:
            Whether that is all of them.

        Raises:
            InputError: The model's own forward pass fails.
        """
        pack = self._steady(pack)
        # The checked half ends a full row, so whatever depends on a token's place in the row shows.
        tokens = np.random.default_rng(0).choice(vocabulary, (2, pack // 2))
        scored = np.linspace(0, pack // 2 - 2, min(_CHECKED_POSITIONS, pack // 2 - 1)).astype(np.intp)
        tokens[0, 1 : 1 + _CHECKED_OPENING] = tokens[1, :_CHECKED_OPENING]
        filler, checked = Passage(tokens[0, 1:], scored[:1]), Passage(tokens[1], scored)
        with blaming(f"{name} cannot run on text alone", "caba needs a causal model that takes token ids."):
            own = self._own_logits(checked, len(scored))
        for split, packing, by_sequence in (
            (True, pack, True),
            (True, pack, False),
            (True, 0, False),
            (False, 0, False),
        ):
            try:
                self._shortcuts = Shortcuts(
                    True, self._tail(tokens[0, 0]) if split else None, packing, by_sequence
                )
                features = self.features([filler, checked] if packing else [checked])[-1]
                noise = disagreement(own, self.readout()(features))
            except Exception:  # noqa: BLE001, S112 - However a shortcut fails, it gives way.
                continue
            if noise <= NOISE_FLOOR:
                self.noise = max(NOISE_FLOOR, 10 * noise)
                return by_sequence
        self._shortcuts = Shortcuts()
        return False

    def take_all_shortcuts(self, token: int, *, pack: int, noise: float) -> None:
        """Take them on the strength of an earlier check. `token` is any ordinary one."""
        self._shortcuts, self.noise = Shortcuts(True, self._tail(token), self._steady(pack), True), noise

    def confirm(self, passage: Passage, logits: Tensor) -> bool:
        """Compare a passage's first logits with the model's own; if they differ, drop every shortcut."""
        logits = logits[: min(_CHECKED_POSITIONS, len(passage.scored))]
        if (
            not self._shortcuts.tuned
            or disagreement(self._own_logits(passage, len(logits)), logits) <= self.noise
        ):
            return True
        self._shortcuts = Shortcuts()
        self.generation += 1
        return False

    def features(self, passages: Sequence[Passage]) -> list[Tensor]:
        """For each passage, what `readout` turns into logits, at its scored positions."""
        features: dict[int, Tensor] = {}
        for group, row in self.rows(passages):
            outputs = self._outputs(row)
            for n, places in zip(group, row.places, strict=True):
                features[n] = outputs[torch.as_tensor(places[passages[n].scored], device=outputs.device)]
        return [features[n] for n in range(len(passages))]

    def rows(self, passages: Sequence[Passage]) -> Iterator[tuple[list[int], Row]]:
        """The rows that read these passages, each with the numbers of those in it."""
        for group in self._groups(passages):
            tokens = [passages[n].tokens for n in group]
            yield group, Row(tokens, self.device, by_sequence=self._shortcuts.by_sequence)

    def feature_at(self, passage: Passage, last: int) -> Tensor:
        """One position's feature, reading no further than it where later tokens are known not to matter."""
        cuts = self._shortcuts.by_sequence and len(passage.tokens) <= self.steady_length
        return self.features([Passage(passage.tokens[: last + 1 if cuts else None], np.array([last]))])[0]

    def readout(self, *, gradients: bool = False) -> Callable[[Tensor], Tensor]:
        """Features to logits, for the weights that the network wears now, whatever it wears later."""
        tail = self._shortcuts.tail
        if tail is None:
            return lambda logits: logits
        # Nothing here refers to the engine, so that a reference's network can be let go.
        head, device, tuned = frozen_head(self.model), self.device, self._shortcuts.tuned

        def read(features: Tensor) -> Tensor:
            with float32_arithmetic(device, tuned=tuned), torch.set_grad_enabled(gradients):
                return tail(head(features[None])[0]).float()

        return read

    def _groups(self, passages: Sequence[Passage]) -> Iterator[list[int]]:
        group: list[int] = []
        room = pack = self._shortcuts.pack
        for n, passage in enumerate(passages):
            length = needed = len(passage.tokens)
            # A long passage gains little from company, and the check covered none longer.
            if 2 * length > pack:
                yield [n]
                continue
            if group and self._shortcuts.by_sequence:
                needed -= shared_length(passage.tokens[:-1], passages[group[0]].tokens)
            if needed > room:
                yield group
                group, room, needed = [], pack, length
            group.append(n)
            room -= needed
        if group:
            yield group

    def _steady(self, pack: int) -> int:
        return int(max(8, min(pack, self.steady_length)))

    def _tail(self, token: int) -> Callable[[Tensor], Tensor]:
        with float32_arithmetic(self.device, tuned=True):
            return find_tail(self.model, self._ids([token]))

    def _ids(self, tokens: Any) -> Tensor:
        return torch.as_tensor(tokens, dtype=torch.long, device=self.device)[None]

    def _outputs(self, row: Row) -> Tensor:
        with self.arithmetic():
            if self._shortcuts.tail:
                return head_inputs(self.model, lambda: row.run(self.model))
            logits: Tensor = row.run(self.model).logits[0].float()
            return logits

    def _own_logits(self, passage: Passage, count: int) -> Tensor:
        scored = torch.as_tensor(passage.scored[:count], device=self.device)
        # Only for a long passage is it worth trusting the model to leave out the other positions.
        selects = (
            len(passage.tokens) > 256 and "logits_to_keep" in inspect.signature(self.model.forward).parameters
        )
        with float32_arithmetic(self.device, tuned=False):
            options = {"logits_to_keep": scored} if selects else {}
            logits: Tensor = self.model(
                input_ids=self._ids(passage.tokens), use_cache=False, **options
            ).logits[0]
        return (logits if len(logits) < len(passage.tokens) else logits[scored]).float()


def disagreement(own: Tensor, fast: Tensor) -> float:
    """The worst KL between two evaluations; infinite if their logits differ by more than rounding."""
    finite = own.isfinite()
    # KL alone would excuse a wrong shortcut on a model whose distributions are nearly flat.
    if not torch.allclose(own, fast, rtol=1e-4, atol=1e-3 * float(own[finite].std())):
        return np.inf
    return max(
        float(forward_kl(*(t.double() for t in rows))[0].max())
        for rows in zip(torch.split(own, 16), torch.split(fast, 16), strict=True)
    )
