"""One training step: match the candidate on a few task inputs, and the current model on hard old ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caba._models.language.tokens import shared_length
from caba._repair.language.correction import Correction, hooks
from caba._repair.language.curvature import Blocks
from caba._repair.language.student import Exercise, Reading, Student
from caba._repair.penalty import hardness, penalty
from caba._retention.scores import Indices

# What one step reads.
_TASK_TOKENS, _REHEARSAL_TOKENS, _PROMPT_TOKENS, _DECOY_TOKENS, _FEWEST_POSITIONS = 240, 110, 110, 130, 12
# The head costs half as much as all the trained layers, so it runs on few positions.
_MOST_TASK_POSITIONS, _EXACT_POSITIONS = 128, 32
_ROUGH_WEIGHT, _LABEL_SHARE, _LEAST_SCALE = 2, 0.5, 0.85


class Pool:
    """Exercises to draw from.

    Attributes:
        weights: In proportion to each one's chance of being drawn.
    """

    def __init__(self, exercises: Sequence[Exercise]) -> None:
        self.exercises, self.weights = exercises, torch.ones(len(exercises), dtype=torch.float64)

    def draw(self, tokens: int, rng: np.random.Generator, *, cut: bool = False) -> dict[int, Exercise]:
        """About this many tokens' worth, not counting the opening that they share.

        With `cut`, each ends after a random number of scored positions. That is mostly few, since a late
        position costs all the tokens before it.
        """
        drawn: dict[int, Exercise] = {}
        order = np.argsort(rng.exponential(size=len(self.exercises)) / self.weights.numpy()).tolist()
        for n in order:
            own = self.exercises[n]
            drawn[n] = own = own.first(int(_FEWEST_POSITIONS / (1 - rng.random()))) if cut else own
            other = self.exercises[order[-1]].passage.tokens
            tokens -= len(own.passage.tokens) - shared_length(own.passage.tokens[:-1], other)
            if tokens <= 0:
                break
        return drawn


@dataclass(frozen=True)
class Teacher:
    """The candidate on the task.

    Attributes:
        features: For each exercise, at its scored positions.
        readout: From those to logits.
        labelled: Whether each exercise's own tokens are the right answer.
    """

    features: Sequence[Tensor]
    readout: Callable[[Tensor], Tensor]
    labelled: Sequence[bool]


@dataclass
class Trainer:
    """Takes steps. `head` is the mean curvature of KL in what the head gets."""

    student: Student
    corrections: Mapping[str, Correction]
    teacher: Teacher
    task: Pool
    rehearsal: Pool
    prompts: Pool
    decoys: Pool
    head: Blocks
    budget: float

    def __post_init__(self) -> None:
        self.usual_norm = torch.tensor(math.inf)

    def state(self) -> dict[str, Tensor]:
        """A copy of everything that steps change."""
        return {name: value.clone() for name, value in self._tensors().items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self._tensors().items():
            value.copy_(state[name])
        with self.student.engine.arithmetic():
            for correction in self.corrections.values():
                correction.unwhiten()

    def _tensors(self) -> dict[str, Tensor]:
        own = {name: getattr(self, name).weights for name in ("rehearsal", "prompts", "decoys")}
        own["norm"] = self.usual_norm
        for layer, correction in self.corrections.items():
            own |= {f"{layer}/{name}": value for name, value in correction.state.items()}
        return own

    def step(self, rng: np.random.Generator, *, rate: float, weight: float) -> None:
        """Take one step, of this length, under a penalty of this weight."""
        self._learn(rng)
        self._rehearse(rng, weight)
        with self.student.engine.arithmetic():
            gradients = [correction.gradients() for correction in self.corrections.values()]
            norm = torch.stack([each.norm() for pair in gradients for each in pair]).norm().cpu()
            # One batch with a far outlier would otherwise steer the next ten steps.
            clipped = torch.minimum(norm, 2 * self.usual_norm)
            share = float(clipped / norm) if 0 < norm < math.inf else 0.0
            if share:
                self.usual_norm = self.usual_norm.lerp(clipped, 0.1) if self.usual_norm.isfinite() else norm
            for correction, pair in zip(self.corrections.values(), gradients, strict=True):
                scaled = [share * each.nan_to_num(0, 0, 0) for each in pair]
                correction.step(scaled, rate / math.sqrt(len(gradients)))

    def _learn(self, rng: np.random.Generator) -> None:
        teacher, device = self.teacher, self.student.engine.device
        drawn = list(self.task.draw(_TASK_TOKENS, rng))
        exercises = [self.task.exercises[n] for n in drawn]
        # The gate may keep less than the whole repair, and the skill should survive that.
        scale = rng.uniform(_LEAST_SCALE, 1)
        for reading in self.student.read(exercises, hooks(self.corrections, scale)):
            members = [drawn[n] for n in reading.members]
            passages = [self.task.exercises[n].passage for n in members]
            places = np.concatenate(reading.scored)
            chosen = rng.permutation(len(places))[:_MOST_TASK_POSITIONS]
            labels = np.concatenate([p.tokens[p.scored + 1] for p in passages])[chosen]
            labelled = np.repeat([teacher.labelled[n] for n in members], list(map(len, reading.scored)))
            share = torch.as_tensor(_LABEL_SHARE * labelled[chosen], dtype=torch.float32, device=device)
            features = torch.cat([teacher.features[n] for n in members])[chosen].to(device)
            targets = teacher.readout(features).softmax(-1).mul_(1 - share[:, None])
            targets[np.arange(len(chosen)), labels] += share
            with torch.enable_grad():
                logs = self._logs(reading.outputs[places[chosen]])
                loss = -(targets * logs).sum() / len(chosen) * len(members) / len(drawn)
            self._descend(loss)

    def _rehearse(self, rng: np.random.Generator, weight: float) -> None:
        pools = (
            (self.rehearsal, _REHEARSAL_TOKENS),
            (self.prompts, _PROMPT_TOKENS),
            (self.decoys, _DECOY_TOKENS),
        )
        drawn = [
            (pool, *pair)
            for pool, tokens in pools
            for pair in pool.draw(tokens, rng, cut=pool is self.rehearsal).items()
        ]
        exercises = [exercise for *_, exercise in drawn]
        for reading in self.student.read(exercises, hooks(self.corrections, 1.0)):
            with torch.enable_grad():
                # At an average position's curvature. It counts a change even where this one's KL hides it.
                change = reading.outputs - reading.before
                rough = (self.head(change) * change).sum(-1) / 2
                kl, owners = self._hardest(reading, rough.detach().cpu().numpy())
                exact_cost, rough_cost = (penalty(each, self.budget).sum() for each in (kl, rough))
                loss = weight * (exact_cost + _ROUGH_WEIGHT * rough_cost)
            self._descend(loss)
            worst = np.zeros(len(reading.members))
            np.maximum.at(worst, owners, kl.detach().nan_to_num(0).cpu().numpy())
            for member, own in zip(reading.members, worst.tolist(), strict=True):
                pool, n, _ = drawn[member]
                pool.weights[n] = hardness(own, self.budget)

    def _hardest(self, reading: Reading, rough: NDArray[np.float32]) -> tuple[Tensor, Indices]:
        """KL at each first scored position and where it looks largest, with the member that has each."""
        places, counts = np.concatenate(reading.scored), np.array(list(map(len, reading.scored)))
        urgency = rough[places]
        urgency[counts.cumsum() - counts] = np.inf
        chosen = np.argsort(-urgency, kind="stable")[: len(counts) + _EXACT_POSITIONS]
        with torch.no_grad():
            before = self._logs(reading.before[places[chosen]])
        kl = (before.exp() * (before - self._logs(reading.outputs[places[chosen]]))).sum(-1)
        return kl, np.repeat(np.arange(len(counts)), counts)[chosen]

    def _logs(self, features: Tensor) -> Tensor:
        logits = self.student.engine.readout(gradients=features.requires_grad)(features)
        return logits.log_softmax(-1).clamp(min=-1e4)

    def _descend(self, loss: Tensor) -> None:
        with self.student.engine.arithmetic():
            factors = [factor for correction in self.corrections.values() for factor in correction.factors]
            torch.autograd.backward(loss, inputs=factors)
