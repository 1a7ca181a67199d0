"""Two language models and a repair's data, loaded and made ready to train on."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._models.language.engine import Weights
from caba._models.language.policy import LanguagePolicy
from caba._models.language.sources import locate_pair
from caba._models.language.tokenizers import read_template, ships_tokenizer
from caba._models.language.tokens import tokens_digest
from caba._models.language.update import make_ready, path_between
from caba._models.update import Settings
from caba._repair.job import Job
from caba._repair.language.correction import Correction
from caba._repair.language.curvature import Survey
from caba._repair.language.lessons import divide
from caba._repair.language.recipe import Recipe
from caba._repair.language.student import Student
from caba._repair.language.training import Pool, Teacher, Trainer
from caba._repair.language.writing import Text, Writer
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
        self._tokenizer, encoded, row = make_ready(path, self.sources, both, settings)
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
        self._writer = Writer(
            self._old, self._task, engine, self._tokenizer, read_template(settings), job.seed
        )
        self.trial = Trial(
            OldInputs(old_held_out.sample(engine, self._tokenizer, row, self._progress), path.current),
            NewInputs(task_held_out.sample(engine, self._tokenizer, row, self._progress), path.candidate),
            job.budget,
        )

    def write(self, recipe: Recipe) -> tuple[list[Text], list[Text]]:
        """Have the current model write more rehearsal: prompts, and answers to the task's requests."""
        self.path.engine.wear(self.path.current)
        writer, progress = self._writer, self._progress
        return writer.write(recipe.written_prompts, progress), writer.answer(
            recipe.answered_requests, progress
        )

    def prepare(self, written: Sequence[Text], answers: Sequence[Text], recipe: Recipe) -> None:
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
        prompts = self._writer.prompts(written, recipe.borrowed_prompts)
        decoys = self._writer.decoys(answers, recipe.spliced_decoys)
        exercises = self._student.study([*task, *old, *prompts, *decoys], self._progress)
        cuts = np.cumsum([0, len(task), len(old), len(prompts), len(decoys)])
        self._exercises = [exercises[start:end] for start, end in pairwise(cuts)]
        rng, quotas = np.random.default_rng(self._job.seed), (0.3, 0.5, 0.25, 0.25)
        new_part, *old_parts = (
            list(Pool(own).draw(int(share * recipe.surveyed_tokens), rng).values())
            for own, share in zip(self._exercises, quotas, strict=True)
        )
        self._survey = Survey(self._student, [*chain(*old_parts)], new_part, self._job.seed, self._progress)

    def trainer(self) -> Trainer:
        """A trainer that starts from the current model."""
        room, rng = self.path.room(), torch.Generator().manual_seed(self._job.seed)
        with self.path.engine.arithmetic():
            corrections = {
                name: Correction(geometry, *room[name], rng)
                for name, geometry in self._survey.geometries().items()
            }
        task, old, prompts, decoys = map(Pool, self._exercises)
        return Trainer(
            self._student,
            corrections,
            self._teacher,
            task,
            old,
            prompts,
            decoys,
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
