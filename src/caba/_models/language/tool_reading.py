"""The probability of each tool, from one call for each turn.

The calls form a tree, which is read after the prompt under a mask that shows each token its own branch. What
a prompt shares with the one before, such as the list of tools, stays in the attention cache. That is checked
against reading every call by itself, and gives way to it.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from caba._anchors.texts import TextAnchor
from caba._errors import InputError
from caba._models.language.encoding import Encoded
from caba._models.language.engine import NOISE_FLOOR, Engine, Weights, disagreement
from caba._models.language.products import float32_arithmetic
from caba._models.language.reading import row_length
from caba._models.language.tokens import shared_length
from caba._models.language.tool_calls import NO_TOOL, ToolLayout, Turn
from caba._progress import Progress
from caba._retention.scores import Indices

_LEAST_CALLED = 0.01


class ToolEngine:
    """One network's way of reading turns.

    Attributes:
        noise: The KL that the allowance assumes between two evaluations of one choice.

    Raises:
        InputError: A turn does not fit the model's context or vocabulary.
    """

    def __init__(self, engine: Engine, turns: list[list[Turn]], anchors: Sequence[TextAnchor]) -> None:
        self.engine, self.turns = engine, turns
        longest = [max(([*t.prompt, *call] for t in own for call in t.calls), key=len) for own in turns]
        row_length(engine, [Encoded([], tokens[:-1]) for tokens in longest], anchors)
        # A call's probability is a product over its tokens, each with an error of its own.
        depth = max((len(call) for own in turns for turn in own for call in turn.calls), default=1)
        self.noise = NOISE_FLOOR * depth
        window = getattr(engine.model.config.get_text_config(), "sliding_window", None)
        self._longest_tree = min(window or np.inf, engine.steady_length)
        takes = inspect.signature(engine.model.forward).parameters
        self._selects = "logits_to_keep" in takes
        self._cache_name = "cache" if "cache" in takes else "past_key_values"
        self._cached: tuple[Weights | None, list[int], Any] = None, [], None
        self.branches: bool | None = None

    def logits(self, weights: Weights | None, turn: Turn) -> Tensor:
        """The logits after each of a turn's stems."""
        self.engine.wear(weights)
        if self.branches is None:
            self.branches = True
            self.confirm(weights, max((t for own in self.turns for t in own), key=self._testing))
        if self.branches and turn.length <= self._longest_tree:
            return self._as_tree(weights, turn)
        return self._one_by_one(turn)

    def confirm(self, weights: Weights | None, turn: Turn) -> bool:
        """Compare the tree with the plain way, which takes over if they differ."""
        if not self.branches or turn.length > self._longest_tree:
            return True
        self.engine.wear(weights)
        own = self._one_by_one(turn)
        try:
            # Twice, so that the second reading comes from the cache.
            noise = max(disagreement(own, self._as_tree(weights, turn)) for _ in range(2))
        except Exception:  # noqa: BLE001 - However a shortcut fails, it gives way.
            noise = np.inf
        self.branches = noise <= NOISE_FLOOR
        return self.branches

    def _testing(self, turn: Turn) -> tuple[bool, bool, int]:
        return turn.length <= self._longest_tree, len(turn.calls) > 1, turn.length

    def _as_tree(self, weights: Weights | None, turn: Turn) -> Tensor:
        prompt, branches = turn.prompt, turn.stems[1:]
        (wearer, before, cache), self._cached = self._cached, (None, [], None)
        known = shared_length(prompt[:-1], before) if wearer is weights else 0
        if known:
            cache.crop(known - cache.get_seq_length())
        else:
            cache = transformers.DynamicCache()
        tokens = [*prompt[known:], *(stem[-1] for stem in branches)]
        positions = [*range(known, len(prompt)), *(len(prompt) + len(stem) - 1 for stem in branches)]
        sees = np.tri(len(tokens), known + len(tokens), known, bool)
        sees[len(prompt) - known :, len(prompt) :] = np.reshape(
            [stem[: len(other)] == other for stem in branches for other in branches], (len(branches),) * 2
        )
        device = self.engine.device
        with float32_arithmetic(device, tuned=True):
            logits = self._run(
                tokens,
                len(turn.stems),
                attention_mask=torch.tensor(
                    np.where(sees, 0, np.finfo(np.float32).min), device=device
                ).float()[None, None],
                position_ids=torch.tensor([positions], device=device),
                use_cache=True,
                **{self._cache_name: cache},
            )
        self._cached = weights, prompt, cache
        return logits

    def _one_by_one(self, turn: Turn) -> Tensor:
        rows: dict[tuple[int, ...], Tensor] = {}
        with float32_arithmetic(self.engine.device, tuned=False):
            for stem in reversed(turn.stems):
                if stem not in rows:
                    logits = self._run([*turn.prompt, *stem], len(stem) + 1, use_cache=False)
                    rows |= {stem[:n]: row for n, row in enumerate(logits)}
        return torch.stack([rows[stem] for stem in turn.stems])

    def _run(self, tokens: list[int], last: int, **options: Any) -> Tensor:
        options |= {"logits_to_keep": last} if self._selects else {}
        ids = torch.tensor([tokens], device=self.engine.device)
        logits: Tensor = self.engine.model(input_ids=ids, **options).logits[0, -last:]
        return logits.float()


class ToolReader:
    """Log-probabilities of the layout's choices under one set of weights; None stands for those worn now."""

    def __init__(self, weights: Weights | None, engine: ToolEngine, layout: ToolLayout) -> None:
        self._weights, self._engine, self._layout = weights, engine, layout
        self._rows: dict[tuple[int, int], tuple[bool | None, dict[int, float]]] = {}

    def predict(self, anchors: Indices) -> Iterator[NDArray[np.float64]]:
        turns = self._engine.turns
        yield np.concatenate([self.predict_at(a, n) for a in anchors.tolist() for n in range(len(turns[a]))])

    def predict_at(self, anchor: int, position: int) -> NDArray[np.float64]:
        engine, key = self._engine, (anchor, position)
        if key not in self._rows or self._rows[key][0] != engine.branches:
            turn = engine.turns[anchor][position]
            shares = _shares(turn, engine.logits(self._weights, turn))
            self._rows[key] = engine.branches, shares
        row, shares = np.full((1, len(self._layout.classes)), -np.inf), self._rows[key][1]
        row[0, list(shares)] = list(shares.values())
        return row

    def read_all(self, anchors: Indices, progress: Progress, stage: str) -> float:
        """Read anchors at one go. Returns the highest probability of a call among them."""
        least = 0.0
        for done, anchor in enumerate(anchors):
            progress(stage, done, len(anchors))
            least = min(least, next(self.predict(anchor[None]))[:, NO_TOOL].min())
        return float(-np.expm1(least))

    def require_calls(self, progress: Progress) -> None:
        """Read every anchor with the current model.

        Raises:
            InputError: It never calls a tool, so that any update would seem to change nothing.
        """
        count = len(self._engine.turns)
        if count and (most := self.read_all(np.arange(count), progress, "Current model")) < _LEAST_CALLED:
            raise InputError(
                "On no anchor does the current model open its reply with a tool call as the chat template "
                f"writes one (the highest probability is {most:.2g}), so --audit tools would see nothing. If "
                "it reasons or talks first, leave the audit out, to score every token of its replies."
            )

    def confirm(self, anchor: int) -> bool:
        return all(self._engine.confirm(self._weights, turn) for turn in self._engine.turns[anchor])


def _shares(turn: Turn, logits: Tensor) -> dict[int, float]:
    """Each column's log-probability. What leaves the tree is summed itself, and is never 1 less the rest."""
    nodes = sorted({*turn.stems, *turn.calls})
    rows = {stem: n for n, stem in enumerate(turn.stems)}
    edges = [rows[node[:-1]] for node in nodes[1:]], [node[-1] for node in nodes[1:]]
    logs = logits.double().log_softmax(dim=1)
    steps, logs[edges] = logs[edges].tolist(), -torch.inf
    leaving = logs.logsumexp(dim=1).tolist()
    reached, shares = {nodes[0]: 0.0}, dict[int, float]()
    for node, step in zip(nodes[1:], steps, strict=True):
        reached[node] = reached[node[:-1]] + step
    with np.errstate(invalid="ignore"):
        for node, log in reached.items():
            column, stays = turn.column(node), log + (leaving[rows[node]] if node in rows else 0)
            shares[column] = float(np.logaddexp(shares.get(column, -np.inf), stays))
    return shares
