"""Repair's penalty, for people who would rather train with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caba._anchors.texts import read_texts
from caba._errors import InputError
from caba._models.language.encoding import encode
from caba._models.language.tokens import Passage
from caba._repair.job import require_budget
from caba._repair.penalty import hardness, penalty

_KEPT_TOKENS = 64
_IGNORED = -100


class RetentionLoss:
    """A penalty on a causal language model's drift from what it was when this object was made.

    It keeps the 64 likeliest tokens at each scored position of the rehearsal set, and the rest as one, so
    training needs no second model. KL over these is a little under the gate's exact figure.

    Args:
        model: The model that will be trained, still as it serves: call this before training.
        tokenizer: Its tokenizer.
        rehearsal: Conversations or texts with their replies, in the form of anchors. Never the anchors.
        budget: The KL, in nats, near which a position weighs most.
        weight: Of the penalty, beside the task's mean loss.
        batch_size: How many rehearsal inputs each call reads. Those that drifted most are drawn most.
        seed: Of that draw.

    Raises:
        InputError: The rehearsal set is empty or malformed, or a prompt has no reply.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        rehearsal: Any,
        *,
        budget: float = 0.05,
        weight: float = 30.0,
        batch_size: int = 4,
        seed: int = 0,
    ) -> None:
        require_budget(budget)
        if not (weight >= 0 and batch_size >= 1):
            raise InputError(f"Give a weight from 0 and a batch size from 1, not {weight} and {batch_size}.")
        self._model, self._budget, self._weight = model, budget, weight
        self._passages = _passages(rehearsal, tokenizer)
        self._batch_size, self._rng = min(batch_size, len(self._passages)), np.random.default_rng(seed)
        self._hardness = np.ones(len(self._passages))
        with torch.no_grad():
            self._before = [self._snapshot(passage) for passage in self._passages]

    def penalty(self) -> Tensor:
        """The weighted penalty on a few rehearsal inputs, to add to any loss."""
        chances = self._hardness / self._hardness.sum()
        drifts = []
        for n in self._rng.choice(len(chances), self._batch_size, replace=False, p=chances).tolist():
            logs = self._logs(self._passages[n])
            tokens, before = (kept.to(logs.device) for kept in self._before[n])
            drifts.append((before.exp() * (before - _pooled(logs, tokens))).sum(-1))
            self._hardness[n] = hardness(float(drifts[-1].detach().max()), self._budget)
        cost: Tensor = self._weight * penalty(torch.cat(drifts), self._budget).mean()
        return cost

    def __call__(self, outputs: Any, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        """Next-token cross-entropy plus the penalty, as `Trainer(compute_loss_func=...)` asks for it."""
        logits, labels = outputs["logits"][:, :-1], labels[:, 1:].to(outputs["logits"].device)
        counted = labels != _IGNORED
        task = torch.nn.functional.cross_entropy(logits[counted].float(), labels[counted], reduction="sum")
        # Accumulated calls add up to one penalty. Evaluation reports the task alone.
        total = task + counted.sum() * self.penalty() if torch.is_grad_enabled() else task
        return total / (counted.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)

    def _snapshot(self, passage: Passage) -> tuple[Tensor, Tensor]:
        logs = self._logs(passage)
        tokens = logs.topk(min(_KEPT_TOKENS, logs.shape[-1] - 1)).indices
        return tokens.cpu(), _pooled(logs, tokens).cpu()

    def _logs(self, passage: Passage) -> Tensor:
        tokens = torch.as_tensor(passage.tokens[: passage.scored[-1] + 1], device=self._model.device)
        with _without_dropout(self._model):
            logits = self._model(input_ids=tokens[None], use_cache=False).logits[0]
        logs: Tensor = logits[passage.scored].float().log_softmax(-1).clamp(min=-1e4)
        return logs


def _pooled(logs: Tensor, tokens: Tensor) -> Tensor:
    """The log-probabilities of these tokens, and of all the rest together."""
    return torch.cat([logs.gather(-1, tokens), logs.scatter(-1, tokens, -torch.inf).logsumexp(-1, True)], -1)


def _passages(rehearsal: Any, tokenizer: Any) -> list[Passage]:
    data = read_texts(rehearsal)
    if not len(data):
        raise InputError(f"{data.source}: the rehearsal set is empty. Give inputs that should not change.")
    encoded = [encode(item, tokenizer, None) for item in data.items]
    if bare := [item for item, own in zip(data.items, encoded, strict=True) if not own.passages]:
        raise InputError(f"{bare[0].place}: this prompt has no reply to rehearse. Add one, or remove it.")
    return list(chain.from_iterable(own.passages for own in encoded))


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    """Dropout's noise would count as drift."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
