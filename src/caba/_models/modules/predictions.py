"""What a module's output means, as rows that the gate can compare."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributions

from caba._errors import InputError
from caba._models.modules.running import Traced
from caba._retention.outputs import Actions, Categorical, Gaussian, Output

_ONE_TO_ONE = (distributions.AffineTransform, distributions.SigmoidTransform, distributions.TanhTransform)


@dataclass(frozen=True)
class Predictions:
    """A model's outputs on some inputs.

    Attributes:
        values: Inputs × scored positions × the width of a row.
        frame: Whatever else must be equal for two models' rows to mean the same.
        classifies: They came as plain scores, one row of classes an input.
    """

    output: Output
    values: NDArray[Any]
    frame: Any = None
    classifies: bool = False

    @classmethod
    def join(cls, parts: Iterable["Predictions"]) -> "Predictions":
        """One from several calls."""
        first, *_ = listed = list(parts)
        values = np.concatenate([part.values for part in listed])
        return cls(first.output, values, first.frame, first.classifies)


def rows(output: Output, values: Tensor, frame: Any = None) -> Predictions:
    """Predictions of one scored position an input."""
    return Predictions(output, values.reshape(len(values), 1, -1).numpy(force=True), frame)


def gaussian(mean: Tensor, spread: Tensor, frame: Any = None) -> Predictions:
    """Independent normal distributions, from their means and standard deviations."""
    columns = [part.reshape(len(mean), -1).double() for part in (mean, spread.expand_as(mean))]
    return rows(Gaussian(), torch.cat([columns[0], columns[1].log()], dim=1), frame)


def switches(logits: Tensor) -> Predictions:
    """Independent choices of two, from one logit each."""
    logits = logits.reshape(len(logits), -1)
    pairs = torch.stack([-logits, logits], dim=2).clamp(max=0)  # So that an infinite logit stays a number.
    return rows(Categorical((2,) * logits.shape[1]), pairs)


def predictions(found: Any, *, actions: bool) -> Predictions:
    """Read a tensor or a distribution; with `actions`, as what a deterministic server would execute.

    Raises:
        InputError: It is of a form that cannot be compared.
    """
    if isinstance(found, distributions.Distribution):
        return rows(Actions(), mode(found).double()) if actions else _law(found)
    if actions:
        return rows(Actions(), found.values if isinstance(found, Traced) else found)
    logits = found.logits if isinstance(found, Traced) else found
    if not logits.is_floating_point() or logits.dim() not in (1, 2):
        raise InputError(
            f"The module returns {logits.dtype} values of shape {tuple(logits.shape)}. A classifier returns "
            "logits, inputs × classes. For several predictions an input, return "
            "torch.distributions.Categorical(logits=...) with the classes last; for actions, give "
            "--audit actions."
        )
    logits = logits.reshape(len(logits), -1)
    if isinstance(found, Traced) and found.function == "sigmoid" and logits.shape[1] > 1:
        return switches(logits)
    values = switches(logits) if logits.shape[1] == 1 else rows(Categorical(), logits)
    return Predictions(Categorical(), values.values, classifies=True)


def could_be_probabilities(outputs: Iterable[Any]) -> bool:
    """Whether outputs lie between 0 and 1, with nothing to show what their logits are."""
    return all(isinstance(found, Tensor) and not ((found < 0) | (found > 1)).any() for found in outputs)


def _law(law: Any) -> Predictions:
    joint, frame = False, []
    while isinstance(law, distributions.Independent | distributions.TransformedDistribution):
        joint |= isinstance(law, distributions.Independent)
        # One and the same invertible map on both sides leaves KL as it is.
        frame += [_settings(transform) for transform in getattr(law, "transforms", [])]
        law = law.base_dist
    if isinstance(law, distributions.Normal):
        return gaussian(law.loc, law.scale, frame)
    if isinstance(law, distributions.Bernoulli) and not frame:
        return switches(_bernoulli_logits(law))
    if isinstance(law, distributions.OneHotCategorical):
        law = law._categorical
    if isinstance(law, distributions.Categorical) and not frame:
        # Logits that torch derives from probabilities are clamped, which would hide a choice's removal.
        logits = law.probs.log() if law._param is vars(law).get("probs") else law.logits
        logits = logits.reshape(len(logits), -1, logits.shape[-1])
        if joint:
            return rows(Categorical((logits.shape[2],) * logits.shape[1]), logits)
        return Predictions(Categorical(), logits.numpy(force=True))
    raise InputError(
        f"The module returns a {type(law).__name__} distribution. caba compares Categorical, Bernoulli and "
        "Normal ones, the last also through tanh. For any other, give --audit actions."
    )


def _bernoulli_logits(law: Any) -> Tensor:
    logits: Tensor = law.probs.double().logit() if law._param is vars(law).get("probs") else law.logits
    return logits


def _settings(transform: Any) -> Any:
    if not isinstance(transform, _ONE_TO_ONE):
        raise InputError(
            f"The module's distribution has a {type(transform).__name__}. caba knows tanh, sigmoid and "
            "affine transforms. For any other, give --audit actions."
        )
    numbers = (torch.as_tensor(getattr(transform, name, 0)) for name in ("loc", "scale"))
    return [type(transform).__name__, *(each.tolist() for each in numbers)]


def mode(law: Any) -> Any:
    """What a deterministic server executes; a choice comes as one-hot."""
    if isinstance(law, distributions.Independent):
        return mode(law.base_dist)
    if isinstance(law, distributions.TransformedDistribution):
        return distributions.ComposeTransform(law.transforms)(mode(law.base_dist))
    if isinstance(law, distributions.Categorical):
        return one_hot(law.logits)
    return law.mode


def one_hot(scores: Tensor) -> Tensor:
    """The best choice along the last axis as an action. NaN stays NaN."""
    chosen = torch.nn.functional.one_hot(scores.argmax(dim=-1), scores.shape[-1]).float()
    return torch.where(scores.isnan().any(dim=-1, keepdim=True), torch.nan, chosen)
