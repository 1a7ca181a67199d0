"""One float32 network that takes each policy's weights in turn, and the shortcuts that it may use.

There are four: tuned products, the head on scored positions only, packing, and attention by sequence, which
reads no opening twice. Each set is tried on made-up tokens against the model's own forward pass, and the
first that agrees is kept.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from caba._anchors.texts import TextAnchor
from caba._errors import InputError
from caba._models.language.encoding import Encoded, encode
from caba._models.language.heap import Heap
from caba._models.language.openings import Openings, Tokens
from caba._models.language.packing import Memory, Row
from caba._models.language.placement import first_device, spare_bytes
from caba._models.language.products import float32_arithmetic
from caba._models.language.readout import find_tail, frozen_head, head_inputs
from caba._models.language.sources import blaming
from caba._models.language.tokens import Passage
from caba._models.modules.arithmetic import training_arithmetic
from caba._models.modules.devices import ran_out_of_memory
from caba._retention.divergence import forward_kl

# KL between two float32 evaluations of one model. Sound shortcuts stay about a thousand times below it.
NOISE_FLOOR = 1e-7
_CHECKED_POSITIONS = 64
_CHECKED_OPENING = 3
# An opening this long is worth a place in a full memory, and a check at its own length.
_LONG_OPENING = 64
_OWN_PIECE = 2048
_UNLIMITED = 1 << 62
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
    """Those in use.

    Attributes:
        pack: The most tokens in a row of several passages.
        longest: The longest passage that may have company, or be read in parts.
    """

    tuned: bool = False
    tail: Callable[[Tensor], Tensor] | None = None
    pack: int = 0
    by_sequence: bool = False
    longest: int = 0


class Engine:
    """Runs passages through the network.

    Attributes:
        noise: The KL that the allowance assumes between two evaluations of one model.
        steady_length: Past this length, a sequence's length changes all its predictions (Phi-3's LongRoPE).
        generation: Counts changes of shortcut, which void all features computed before.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, first_device(model)
        self.noise, self.generation = NOISE_FLOOR, 0
        config = model.config.get_text_config()
        rotation = getattr(config, "rope_parameters", None) or {}
        original = rotation.get("original_max_position_embeddings") or getattr(
            config, "original_max_position_embeddings", 0
        )
        self.steady_length: float = original if "longrope" in str(rotation) else np.inf
        self._shortcuts = Shortcuts()
        self._wearing: Weights | None = None
        self._longest_tried, self._heap = 0, Heap()

    @property
    def packs(self) -> bool:
        """Whether sequences in one batch are known not to disturb each other."""
        return self._shortcuts.pack > 0

    @property
    def splits(self) -> bool:
        """Whether features are hidden states, which are small, and not whole logits."""
        return self._shortcuts.tail is not None

    @property
    def is_plain_causal(self) -> bool:
        """Whether it reads one sequence of tokens, and its head can be run apart."""
        return self.splits and not self.model.config.is_encoder_decoder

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

    def arithmetic(self, *, rough: bool = False) -> Any:
        """The context in which the network runs. `rough` is for training, and never for a measurement."""
        if rough and self._shortcuts.tuned:
            return training_arithmetic(self.device)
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
        filler, checked = Passage(tokens[0, 1:], scored[-1:]), Passage(tokens[1], scored)
        with blaming(f"{name} cannot run on text alone", "caba needs a causal model that takes token ids."):
            own = self._own_logits(checked, len(scored))
        for split, packing, by_sequence in (
            (True, pack, True),
            (True, pack, False),
            (True, 0, False),
            (False, 0, False),
        ):
            try:
                tail = self._tail(tokens[0, 0]) if split else None
                self._shortcuts = Shortcuts(True, tail, packing, by_sequence, packing // 2)
                memory = Memory(Openings.repeated([checked.tokens[: pack // 4]] * 2), _UNLIMITED)
                readings = [self.features([filler, checked] if packing else [checked], memory)[-1]]
                if by_sequence:  # This time its first half comes from the memory.
                    readings += self.features([checked], memory)
                noise = max(disagreement(own, self.readout()(features)) for features in readings)
            except Exception:  # noqa: BLE001, S112 - However a shortcut fails, it gives way.
                continue
            if noise <= NOISE_FLOOR:
                self.noise = max(NOISE_FLOOR, 10 * noise)
                return by_sequence
        self._shortcuts = Shortcuts()
        return False

    def take_all_shortcuts(self, token: int, *, pack: int, noise: float) -> None:
        """Take them on the strength of an earlier check. `token` is any ordinary one."""
        pack = self._steady(pack)
        self._shortcuts, self.noise = Shortcuts(True, self._tail(token), pack, True, pack // 2), noise

    def memory(self, repeated: Openings) -> Memory:
        """An empty memory, for use with one set of weights."""
        return Memory(repeated, spare_bytes(self.model) if self._shortcuts.by_sequence else 0)

    def resumes(self, passage: Passage) -> bool:
        """Whether a passage may be read in parts."""
        return self._shortcuts.by_sequence and len(passage.tokens) <= self._shortcuts.longest

    def lengthen(self, passages: Iterable[Passage], memory: Memory) -> None:
        """Where long passages share enough to repay it, check that the longest can be read in parts."""
        before, most = self._shortcuts, self.steady_length
        least = max(before.longest, self._longest_tried)
        long = [p for p in passages if least < len(p.tokens) <= most] if before.by_sequence else []
        shared = [(n, p) for p in long if (n := len(memory.repeated.longest(p.tokens))) >= _LONG_OPENING]
        longest = max((p for _, p in shared), key=lambda p: len(p.tokens), default=None)
        if longest is None or sum(n for n, _ in shared) < 3 * len(longest.tokens):
            return
        self._longest_tried = len(longest.tokens)
        self._shortcuts = replace(before, longest=self._longest_tried)
        end = Passage(longest.tokens, longest.scored[-_CHECKED_POSITIONS:])
        try:
            opening = np.array([max(end.scored[0], _LONG_OPENING) - 1])
            self.features([Passage(end.tokens, opening)], memory, remember=True)
            logits = self.readout()(self.features([end], memory)[0])
            sound = disagreement(self._own_logits(end, len(end.scored)), logits) <= NOISE_FLOOR
        except Exception:  # noqa: BLE001 - However a shortcut fails, it gives way.
            sound = False
        if not sound:
            self._shortcuts = before
            memory.clear()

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

    def features(
        self, passages: Sequence[Passage], memory: Memory | None = None, *, remember: bool = False
    ) -> list[Tensor]:
        """For each passage, what `readout` turns into logits, at its scored positions.

        The memory gives what it knows. It takes repeated openings or, with `remember`, all that is read.

        Raises:
            InputError: One passage alone does not fit in the device's memory.
        """
        try:
            if self._shortcuts.by_sequence:
                return self._read_by_sequence(passages, memory or Memory(), remember=remember)
            return self._read(passages)
        except (RuntimeError, MemoryError) as error:
            if not ran_out_of_memory(error):
                raise
        # Out here, the failed pass's activations have gone with its traceback.
        if memory is not None and memory.room:
            memory.room = 0 if len(passages) == 1 else memory.room // 2
            memory.clear()
        elif len(passages) == 1:
            raise InputError(
                f"{self.device} ran out of memory on a sequence of {len(passages[0].tokens):,} tokens. Leave "
                f"it more room, as with --device {self.device}=10GiB,cpu, which keeps only that much of the "
                "weights there; or shorten the anchor."
            )
        if len(passages) > 1:
            pack = self._shortcuts.pack
            self._shortcuts = replace(self._shortcuts, pack=pack - pack // 2)
        halves = passages[: len(passages) // 2], passages[len(passages) // 2 :]
        return [each for half in halves for each in self.features(half, memory, remember=remember)]

    def rows(self, passages: Sequence[Passage]) -> Iterator[tuple[list[int], Row]]:
        """The rows that read every token of these passages, each with the numbers of those in it."""
        return self._rows(passages, [passage.tokens for passage in passages], Memory())

    def feature_at(self, passage: Passage, last: int) -> Tensor:
        """One position's feature."""
        return self.features([Passage(passage.tokens, np.array([last]))])[0]

    def batched_feature_at(self, tokens: Tokens, last: int, copies: int) -> Tensor:
        """One position's feature, for each copy of the tokens in one batch."""
        batch = self._ids(tokens).expand(copies, -1)
        with self.arithmetic():
            outputs = head_inputs(self.model, lambda: self.model(input_ids=batch, use_cache=False))
        return outputs.view(copies, len(tokens), -1)[:, last]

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

    def _rows(
        self, passages: Sequence[Passage], needed: list[Tokens], memory: Memory, *, remember: bool = False
    ) -> Iterator[tuple[list[int], Row]]:
        """Each row must be finished before the next is asked for, which may open with what it remembered."""
        shortcuts, group = self._shortcuts, list[int]()
        start = partial(Row, self.device, by_sequence=shortcuts.by_sequence)
        row = start(memory)
        for n, (passage, tokens) in enumerate(zip(passages, needed, strict=True)):
            # A long passage gains little from company, and no check covered it.
            if len(passage.tokens) > shortcuts.longest:
                (alone := start(Memory())).add(tokens)
                yield [n], alone
                continue
            stale = memory.room and memory.full and not remember and memory.lacks(tokens) >= _LONG_OPENING
            if group and (stale or row.length + row.needs(tokens) > shortcuts.pack):
                yield group, row
                group = []
            if stale:
                memory.clear()
            if not group:
                row = start(memory)
            group.append(n)
            row.add(tokens, remember=remember)
        if group:
            yield group, row

    def _read(self, passages: Sequence[Passage]) -> list[Tensor]:
        features: dict[int, Tensor] = {}
        for group, row in self.rows(passages):
            outputs = self._outputs(row)
            for n, places in zip(group, row.places, strict=True):
                features[n] = outputs[torch.as_tensor(places[passages[n].scored], device=outputs.device)]
        return [features[n] for n in range(len(passages))]

    def _read_by_sequence(
        self, passages: Sequence[Passage], memory: Memory, *, remember: bool
    ) -> list[Tensor]:
        features: dict[int, Tensor] = {}
        for group, row in self._rows(passages, list(map(self.needed, passages)), memory, remember=remember):
            found = row.finish(
                self._outputs(row) if row.length else None, [passages[n].scored for n in group]
            )
            features.update(zip(group, found, strict=True))
        return [features[n] for n in range(len(passages))]

    def needed(self, passage: Passage) -> Tokens:
        """Its tokens, up to the last that is scored where later ones are known not to matter."""
        cuts = self._shortcuts.by_sequence and len(passage.tokens) <= self.steady_length
        return passage.tokens[: passage.scored[-1] + 1] if cuts else passage.tokens

    def _steady(self, pack: int) -> int:
        return int(max(8, min(pack, self.steady_length)))

    def _tail(self, token: int) -> Callable[[Tensor], Tensor]:
        with float32_arithmetic(self.device, tuned=True):
            return find_tail(self.model, self._ids([token]))

    def _ids(self, tokens: Any) -> Tensor:
        return torch.as_tensor(tokens, dtype=torch.long, device=self.device)[None]

    def _outputs(self, row: Row) -> Tensor:
        self._heap.before_reading(row.length)
        with self.arithmetic():
            if self._shortcuts.tail:
                return head_inputs(self.model, lambda: row.run(self.model))
            logits: Tensor = row.run(self.model).logits[0].float()
            return logits

    def _own_logits(self, passage: Passage, count: int) -> Tensor:
        scored = torch.as_tensor(passage.scored[:count], device=self.device)
        needed = self.needed(Passage(passage.tokens, passage.scored[:count]))
        if len(passage.tokens) > _OWN_PIECE and len(needed) < len(passage.tokens):
            with suppress(Exception):  # A few models cannot read several tokens on top of their cache.
                return self._own_logits_in_pieces(needed, scored)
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

    def _own_logits_in_pieces(self, tokens: Tokens, scored: Tensor) -> Tensor:
        """Through the model's own cache, since its mask or its attention may be a square of the length."""
        cache, found = transformers.DynamicCache(config=self.model.config), []
        parameters = inspect.signature(self.model.forward).parameters
        name = "cache" if "cache" in parameters else "past_key_values"
        with float32_arithmetic(self.device, tuned=False):
            for start in range(0, len(tokens), _OWN_PIECE):
                own = scored[(scored >= start) & (scored < start + _OWN_PIECE)] - start
                options = {name: cache} | ({"logits_to_keep": own} if "logits_to_keep" in parameters else {})
                ids = self._ids(tokens[start : start + _OWN_PIECE])
                logits = self.model(input_ids=ids, use_cache=True, **options).logits[0]
                found.append(logits if "logits_to_keep" in parameters else logits[own])
        return torch.cat(found).float()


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
