"""Scoring a model of any kind on labelled examples."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.sets import AnchorSet
from caba._errors import InputError, some
from caba._models.kinds import kind_named, kind_of
from caba._models.update import Settings


@dataclass(frozen=True)
class Examples:
    """Inputs with their right answers, and each one's task: its `task`, or else its `tag`."""

    anchors: AnchorSet
    tasks: list[str | None]


def read_examples(file: Any, like: str) -> Examples:
    """Read examples, in the format of anchors, for a model of the kind `like`.

    Raises:
        InputError: There are none, or one lacks its label or reply.
    """
    kind = kind_named(like)
    examples = kind.read_anchors(file)
    if not len(examples):
        raise InputError(f"{examples.source}: there are no examples. Give some, with their right answers.")
    kind.check_examples(examples)
    return Examples(examples, [task or examples.tag(n) for n, task in enumerate(examples.tasks)])


def correctness(
    model: Any, examples: Examples, settings: Settings, unlearnt: Collection[str] = ()
) -> NDArray[np.float64]:
    """1 for each example that the model gets right, else 0.

    In the tasks `unlearnt`, a label may be a class that the model does not have yet. Elsewhere that is a
    mistake, by which two models would tie at 0.

    Raises:
        InputError: The model cannot be loaded, or the examples do not fit it.
    """
    anchors: Any = examples.anchors
    scores = kind_of(model).score(model, anchors, settings)
    if rows := [n for n in np.flatnonzero(np.isnan(scores)).tolist() if examples.tasks[n] not in unlearnt]:
        labels = anchors.labels
        raise InputError(
            f"{anchors.source}: the labels {some(sorted({labels[n] for n in rows}))} are not among the "
            f"classes of {getattr(model, 'name', 'the model')}. Use its class names, or their numbers from 0 "
            "if it has none. New classes belong to a new task."
        )
    return np.nan_to_num(scores)
