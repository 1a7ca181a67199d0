"""`caba.repair`: a candidate that keeps the new skill and drifts less."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from caba._anchors.features import FeatureAnchors
from caba._anchors.overlap import overlap
from caba._anchors.sets import content_digests
from caba._display import card
from caba._errors import InputError, import_extra, some
from caba._files.manifest import manifest_digest
from caba._models.kind import Kind
from caba._models.kinds import common_kind
from caba._models.settings import Settings
from caba._models.update import Identity
from caba._progress import Progress, silent
from caba._repair.job import FEWEST_INPUTS, Ending, Job, Repaired
from caba._repair.trial import Figures, Skill
from caba._workflow.repair_output import require_replaceable, require_same_models, resume_file, write_repair

# Losing less of the candidate's skill than both of these is the price of retention, not a conflict.
_TOLERATED_LOSS, _TOLERATED_SHARE_OF_GAIN = 0.1, 0.25


@dataclass(frozen=True)
class RepairResult:
    """A repaired candidate. It is no verdict: gate it like any other.

    Every figure is from the task and rehearsal inputs that were held out of training.

    Attributes:
        reason: The outcome in plain words, with what to do next.
        fits: Whether the held-out worst KL is within the budget.
        conflict: Whether fitting the budget costs much of the skill, though training ran its course.
        untouched: The current model's skill.
        before: The candidate's drift and skill.
        after: The repaired model's.
        weight: Of the penalty on drift.
        rounds: How many weights were tried.
        ending: Why it stopped: it "fits" with room to spare, or ran out of "rounds" or "time".
        held_out: The numbers of "task" and "rehearsal" inputs.
        written: How many more rehearsal inputs the current model wrote.
        inputs: The SHA-256 of the "current" and "candidate" models, and of the "task" and "rehearsal" data.
    """

    reason: str
    fits: bool
    conflict: bool
    budget: float
    seed: int
    untouched: Skill
    before: Figures
    after: Figures
    weight: float
    rounds: int
    ending: Ending
    held_out: dict[str, int]
    written: int
    inputs: dict[str, str] = field(repr=False)
    seconds: float
    _repaired: Repaired = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """The repaired model, as its own library's object."""
        return self._repaired.model()

    def _repr_html_(self) -> str:
        models = {"Candidate": self.before, "Repaired": self.after}
        rows = [{"Held out": name, **vars(own), "hardest": None} for name, own in models.items()]
        return card("repair", self.reason, {"Budget": self.budget, "Rounds": self.rounds}, rows)

    @property
    def record(self) -> dict[str, Any]:
        """The fields above as JSON data, as in `repair.json`."""
        return {
            name: asdict(value) if isinstance(value, Skill) else value
            for name, value in vars(self).items()
            if name not in {"_repaired", "model"}
        }

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the model and `repair.json` to a folder.

        Raises:
            InputError: The folder holds something else, or cannot be written.
        """
        write_repair(Path(out), self._repaired.save, self.record)


def repair(
    current: Any,
    candidate: Any,
    *,
    task: Any,
    rehearsal: Any,
    task_labels: Sequence[Any] | None = None,
    rehearsal_labels: Sequence[Any] | None = None,
    budget: float = 0.05,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: Progress = silent,
    **options: Any,
) -> RepairResult:
    """Train a model that acts like the candidate on the task, and like the current model elsewhere.

    Never give it anchors: the gate's answer means something only on inputs that took no part in training.

    Args:
        current: The model in service: a linear head or a causal language model, as `caba.gate` takes it.
        candidate: The updated model.
        task: Inputs that the update is meant to change, in any form that anchors take. Labels or replies
            are used where given.
        rehearsal: Inputs on which nothing should change, as varied as you have them.
        task_labels: For a head, a class for each task row, if `task` does not hold them.
        rehearsal_labels: Likewise.
        budget: The most forward KL, in nats, at any scored position.
        out: A folder for the model and `repair.json`. With it, a language model's repair that was
            interrupted or ran out of time goes on from where it was.
        seed: Of every random choice.
        time_limit: After this many seconds, stop training and keep the best model so far.
        progress: Called with a stage's name, the units done and their total.
        options: As for `caba.gate`: `device`, `max_rank`, `tokenizer`, `chat_template`, `max_new_tokens`.

    Raises:
        InputError: A model, the data, the folder or a setting cannot be used.

    Example:
        >>> import caba, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> old, new, anchors = (rng.normal([0, at], [1, 0.1], (200, 2)) for at in (0, 2, 0))
        >>> current, candidate = caba.Head([[2.0, 0]], [0.0]), caba.Head([[-1.0, 3]], [2.0])
        >>> caba.gate(current, candidate, anchors).step
        0.15
        >>> repaired = caba.repair(current, candidate, task=new, rehearsal=old)
        >>> caba.gate(current, repaired.model, anchors).step > 0.8, repaired.after.agreement > 0.9
        (True, True)
    """
    folder = None if out is None else Path(out)
    job = Job(budget, seed, time_limit)
    settings, kind = Settings.of(options, progress, gating=True), common_kind(current, candidate)
    new, old = read_lessons(kind, task, "task"), read_lessons(kind, rehearsal, "rehearsal")
    new, old = _labelled(new, task_labels, "task"), _labelled(old, rehearsal_labels, "rehearsal")
    if folder:
        require_replaceable(folder, (current, candidate))
        job = replace(
            job, resume=resume_file(folder), admit=lambda *both: require_same_models(folder, _digests(*both))
        )

    def write(result: RepairResult, _: Repaired) -> None:
        if folder:
            result.save(folder)

    return repaired(kind, current, candidate, new, old, job, settings, write)


def read_lessons(kind: Kind, source: Any, role: str) -> Any:
    """Read task or rehearsal data.

    Raises:
        InputError: This kind of model has no repair, or the data is malformed or too little.
    """
    if kind.name not in {"head", "language"}:
        raise InputError(
            f"Models of the kind {kind.name!r} cannot be repaired: caba repairs linear heads and causal "
            "language models. Train the candidate with old inputs mixed in, and gate it."
        )
    try:
        data = kind.read_anchors(source)
    except InputError as error:
        raise InputError(f"The {role} data cannot be used. It is read as anchors are. {error}") from error
    if (count := len(set(content_digests(data)))) < FEWEST_INPUTS:
        name = source if isinstance(source, str | os.PathLike) else role
        raise InputError(
            f"{name}: the {role} data has {count} distinct inputs. A repair holds a fifth of them out, and "
            f"needs at least {FEWEST_INPUTS}; a few hundred work well."
        )
    return data


def repaired(
    kind: Kind,
    current: Any,
    candidate: Any,
    task: Any,
    rehearsal: Any,
    job: Job,
    settings: Settings,
    write: Callable[[RepairResult, Repaired], object],
) -> RepairResult:
    """Repair on data from `read_lessons`. Its saved progress goes only once `write` has kept the result."""
    if kind.name == "head":
        from caba._repair.heads import repair_head

        found = repair_head(current, candidate, task, rehearsal, job, settings.progress)
    else:
        language = import_extra("caba._repair.language.rounds", extra="llm", purpose="A language model")
        found = language.repair_language_model(current, candidate, task, rehearsal, job, settings)
    gain, loss = (found.before.level - other.level for other in (found.untouched, found.fitting))
    conflict = found.ending != "time" and loss > max(_TOLERATED_LOSS, _TOLERATED_SHARE_OF_GAIN * gain)
    result = RepairResult(
        _conflict(found, task, rehearsal) if conflict else _outcome(found, job),
        found.after.worst_kl <= job.budget,
        conflict,
        job.budget,
        job.seed,
        found.untouched,
        found.before,
        found.after,
        found.weight,
        found.rounds,
        found.ending,
        dict(zip(("task", "rehearsal"), found.held_out, strict=True)),
        found.written,
        _digests(found.current, found.candidate) | {"task": task.digest, "rehearsal": rehearsal.digest},
        job.seconds,
        found,
    )
    write(result, found)
    if job.resume and result.ending != "time":
        job.resume.unlink(missing_ok=True)
    return result


def _digests(current: Identity, candidate: Identity) -> dict[str, str]:
    return {"current": manifest_digest(current.files), "candidate": manifest_digest(candidate.files)}


def _labelled(data: Any, labels: Sequence[Any] | None, role: str) -> Any:
    if labels is None:
        return data
    if not isinstance(data, FeatureAnchors):
        raise InputError(f"{role}_labels is for linear heads. A language model's labels are its replies.")
    return data.with_labels(labels)


def _skill_kept(found: Repaired) -> str:
    measure = "agreement with the candidate" if found.after.accuracy is None else "accuracy"
    beside = "" if found.after.accuracy is None else f" (the candidate has {found.before.level:.0%})"
    return f"{found.fitting.level:.0%} {measure}{beside}"


def _outcome(found: Repaired, job: Job) -> str:
    drift = f"The worst held-out KL went from {found.before.worst_kl:.3g} to {found.after.worst_kl:.3g}"
    if found.after.worst_kl <= job.budget:
        state = f"{drift}, within the budget of {job.budget:g}, at {_skill_kept(found)}."
    else:
        state = f"{drift}, over the budget of {job.budget:g}. Scaled to fit, it keeps {_skill_kept(found)}."
    if found.ending != "time":
        return state
    further = "Run the same command to go on." if job.resume and job.resume.exists() else "Allow more time."
    return f"{state} The time limit was reached. {further}"


def _conflict(found: Repaired, task: Any, rehearsal: Any) -> str:
    shared = [match.anchor for match in overlap(task, rehearsal).matches if match.how != "quoted"]
    cause = (
        f"{len(shared):,} of the rehearsal inputs are task inputs too ({some(shared)}): keep each in one set"
        if shared
        else f"The rehearsal inputs that drift most are {some(found.after.hardest)}: if such inputs are "
        "meant to change, take them out of the rehearsal set and the anchors. Otherwise give more rehearsal "
        "inputs like them, make the task's inputs easier to tell apart, or raise the budget"
    )
    return (
        "The task and the rehearsal set conflict: within the budget, the repair keeps only "
        f"{_skill_kept(found)}. {cause}."
    )
