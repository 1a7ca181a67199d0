"""Two language models and a repair's data, loaded and made ready to train on."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._models.language.engine import Weights
from caba._models.language.policy import LanguagePolicy
from caba._models.language.reading import choose_shortcuts, row_length
from caba._models.language.sources import locate_pair
from caba._models.language.tokenizers import encode_for_both, read_template, ships_tokenizer
from caba._models.language.tokens import tokens_digest
from caba._models.language.update import path_between
from caba._models.update import Settings
from caba._repair.job import Job
from caba._repair.language.correction import Correction
from caba._repair.language.curvature import Survey
from caba._repair.language.lessons import divide
from caba._repair.language.recipe import Recipe
from caba._repair.language.student import Student
from caba._repair.language.training import Pool, Teacher, Trainer
from caba._repair.language.writing import Writer
from caba._repair.trial import NewInputs, OldInputs, Trial


class Workshop:
    """Loads the models, and divides the data.

    Attributes:
        trial: Measures weights on the part that is held out.
        digest: Of all the data, as tokens.

    Raises:
        InputError: The models cannot be loaded or repaired, or the data does not fit them.
    """

    def __init__(
        self, current: Any, candidate: Any, task: TextAnchors, old: TextAnchors, job: Job, settings: Settings
    ) -> None:
        self._job, self._progress = job, settings.progress
        self.sources = start, end = locate_pair(current, candidate)
        self.path = path = path_between(start, end, settings)
        engine = path.engine
        if path.at(1.0) is None:
            raise InputError(
                f"{end.name} changes no weight of {start.name}. Check that it is the model you meant."
            )
        both = TextAnchors(task.source, [*task.items, *old.items])
        self._tokenizer, encoded = encode_for_both(both, engine, start, end, path.base, settings)
        row = row_length(engine, encoded, both.items)
        engine.wear(path.current)
        choose_shortcuts(engine, self._tokenizer, row, start.name, None)
        if not engine.is_plain_causal:
            raise InputError(
                f"{end.name}: caba repairs causal models whose output head can be run apart from the rest, "
                "and this is not one. Train the candidate with old inputs mixed in, and gate it."
            )
        self._student = Student(engine, path.current, path.room())
        (self._old, old_held_out), (self._task, task_held_out) = (
            divide(data, own, author, engine, self._tokenizer, job, settings)
            for data, own, author in (
                (old, encoded[len(task) :], path.current),
                (task, encoded[: len(task)], path.candidate),
            )
        )
        self._task, task_held_out = (own.spoken(self._tokenizer) for own in (self._task, task_held_out))
        self.digest = tokens_digest(
            [p for own in (self._old, self._task, old_held_out, task_held_out) for p in own.passages]
        )
        self._writer = Writer(self._old, engine, self._tokenizer, read_template(settings), job.seed)
        self.trial = Trial(
            OldInputs(old_held_out.sample(engine, self._tokenizer, row, self._progress), path.current),
            NewInputs(task_held_out.sample(engine, self._tokenizer, row, self._progress), path.candidate),
            job.budget,
        )

    def write_prompts(self, recipe: Recipe) -> list[list[int]]:
        """Have the current model write more rehearsal."""
        self.path.engine.wear(self.path.current)
        return self._writer.write(recipe.written_prompts, self._progress)

    def prepare(self, written: Sequence[list[int]], recipe: Recipe) -> None:
        """Read the training data with both models, and survey the layers."""
        engine, (task, labelled), (old, _) = self.path.engine, self._task.flat(), self._old.flat()
        engine.wear(self.path.candidate)
        features = dict[int, torch.Tensor]()
        for members, _ in engine.rows(task):
            self._progress("Reading the task", len(features), len(task))
            features |= zip(
                members, (f.cpu() for f in engine.features([task[n] for n in members])), strict=True
            )
        self._teacher = Teacher([features[n] for n in range(len(task))], engine.readout(), labelled)
        prompts = self._writer.passages(written, recipe.borrowed_prompts)
        exercises = self._student.study([*task, *old, *prompts], self._progress)
        cuts = np.cumsum([0, len(task), len(old), len(prompts)])
        self._exercises = [exercises[start:end] for start, end in pairwise(cuts)]
        rng, quotas = np.random.default_rng(self._job.seed), (0.3, 0.6, 0.4)
        new_part, old_part, prompt_part = (
            list(Pool(own).draw(int(share * recipe.surveyed_tokens), rng).values())
            for own, share in zip(self._exercises, quotas, strict=True)
        )
        self._survey = Survey(self._student, old_part + prompt_part, new_part, self._job.seed, self._progress)

    def trainer(self) -> Trainer:
        """A trainer that starts from the current model."""
        room, rng = self.path.room(), torch.Generator().manual_seed(self._job.seed)
        with self.path.engine.arithmetic():
            corrections = {
                name: Correction(geometry, *room[name], rng)
                for name, geometry in self._survey.geometries().items()
            }
        task, old, prompts = map(Pool, self._exercises)
        return Trainer(
            self._student,
            corrections,
            self._teacher,
            task,
            old,
            prompts,
            self._survey.head,
            self._job.budget,
        )

    def weights(self, corrections: Mapping[str, Correction], scale: float = 1.0) -> Weights:
        """The current model with a share of the corrections, as it would be written."""
        with self.path.engine.arithmetic():
            return self.path.amended({name: own.update(scale) for name, own in corrections.items()})

    def policy(self, weights: Weights) -> LanguagePolicy:
        """Weights, ready to save or load."""

        def finish(_: LanguagePolicy, folder: Path) -> None:
            if ships_tokenizer(*self.sources):
                self._tokenizer.save_pretrained(folder)

        layout: Any = self.trial.old.sample.layout
        return LanguagePolicy(weights, self.path.engine, layout, finish)
