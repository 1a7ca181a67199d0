"""Scoring a model on labelled examples: accuracy for a head, exact match for a language model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.feature_files import read_features
from caba._anchors.features import FeatureAnchors
from caba._anchors.texts import TextAnchors, read_texts
from caba._errors import InputError
from caba._models.kinds import language_support
from caba._models.linear.update import head_accuracy
from caba._models.update import Settings


@dataclass(frozen=True)
class Examples:
    """Inputs with their right answers, and each one's task: its `task`, or else its `tag`."""

    anchors: FeatureAnchors | TextAnchors
    tasks: list[str | None]


def read_examples(file: Any, like: str) -> Examples:
    """Read examples, in the format of anchors, for a model of the kind `like`.

    Raises:
        InputError: There are none, or one lacks its label or reply.
    """
    examples = read_features(file) if like == "head" else read_texts(file)
    if not len(examples):
        raise InputError(f"{examples.source}: there are no examples. Give some, with their right answers.")
    if isinstance(examples, FeatureAnchors):
        if bare := [n for n, label in enumerate(examples.labels) if not label]:
            raise InputError(
                f"{examples.source}: example {examples.id(bare[0])!r} has no label. Give each a 'label'."
            )
    else:
        for item in examples.items:
            roles = [message["role"] for message in item.messages]
            if not (item.prompt and item.completion) and not (
                roles[-1:] == ["assistant"] and roles[-2:-1] not in ([], ["assistant"])
            ):
                raise InputError(
                    f"{item.place}: there is no reply to match. End 'messages' with the assistant's "
                    "answer to "
                    "the turn before, or give 'prompt' and 'completion'."
                )
    return Examples(examples, [task or examples.tag(n) for n, task in enumerate(examples.tasks)])


def correctness(model: Any, examples: Examples, settings: Settings) -> NDArray[np.float64]:
    """1 for each example that the model gets right, else 0.

    Raises:
        InputError: The model cannot be loaded, or the examples do not fit it.
    """
    if isinstance(examples.anchors, FeatureAnchors):
        return head_accuracy(model, examples.anchors)
    scores: NDArray[np.float64] = language_support("scoring").exact_matches(model, examples.anchors, settings)
    return scores
