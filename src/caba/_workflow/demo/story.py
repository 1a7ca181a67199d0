"""Four weekly updates, each made the same way for a model that ships everything and for one in a store."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caba._errors import InputError
from caba._models.linear.files import HeadFile
from caba._models.linear.head import Head
from caba._progress import Progress
from caba._workflow.demo.digits import CLASSES, WIDTH, Digits, train
from caba._workflow.store.api import Store

_TRAINING, _ANCHORS = 700, 200


@dataclass(frozen=True)
class Week:
    """One update, and each model's accuracy after it on digits that neither was trained on."""

    update: str
    verdict: str | None
    step: float | None
    ungated: dict[str, float]
    gated: dict[str, float]
    reason: str | None = None


@dataclass(frozen=True)
class Story:
    """The start and each week after it, and where the store and its report are."""

    weeks: list[Week]
    store: Path
    report: Path


def tell(folder: Path, progress: Progress) -> Story:
    """Run the month in a new store in `folder`.

    Raises:
        InputError: The folder is in use.
    """
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder}: the demo needs a new or empty folder.")
    digits = Digits.load()
    known, anchors, unseen = digits[:_TRAINING], digits[_TRAINING:][:_ANCHORS], digits[_TRAINING + _ANCHORS :]
    shifted = (known.labels + 1) % CLASSES
    updates: dict[str, Callable[[Head], Head]] = {
        "Fine-tune on negatives": lambda head: train(head, known.negatives, known.labels),
        "Again, rehearsing scans": lambda head: train(
            head, known.negatives, known.labels, rehearse=known.scans
        ),
        "And once more": lambda head: train(head, known.negatives, known.labels, rehearse=known.scans),
        "A bug: labels off by one": lambda head: train(head, known.negatives, shifted),
    }
    ungated = gated = train(Head(np.zeros((CLASSES, WIDTH)), np.zeros(CLASSES)), known.scans, known.labels)
    folder.mkdir(parents=True, exist_ok=True)
    store = Store.init(gated, folder, key=folder / "demo-key.pem")
    store.add_anchors(anchors.scans, group="scans")
    store.add_task("scans")
    weeks = [Week("Trained on scans", None, None, unseen.accuracy(ungated), unseen.accuracy(gated))]
    for week, (name, update) in enumerate(updates.items()):
        progress(name, week, len(updates))
        # Each week is judged on digits that no earlier week used.
        evidence = unseen[week :: len(updates)].examples()
        outcome = store.propose(update(gated), utility=evidence, new_task="negatives", trace=True)
        store.export(folder / "serving")
        ungated, gated = update(ungated), HeadFile.read(folder / "serving", "serving").head
        accuracies = unseen.accuracy(ungated), unseen.accuracy(gated)
        weeks.append(Week(name, outcome.verdict, outcome.step, *accuracies, outcome.reason))
    store.verify()
    store.report(folder / "report.html")
    return Story(weeks, folder, folder / "report.html")
