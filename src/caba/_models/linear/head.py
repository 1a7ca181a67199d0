"""A linear softmax head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caba._errors import InputError
from caba._retention.divergence import softmax


class Head:
    """The classifier softmax(weight · features + bias). With one row of weights it is a logistic one.

    It keeps read-only copies of its arrays, in their own floating type.

    Args:
        weight: Classes × features.
        bias: One value a class. −∞ rules a class out.
        classes: The classes' names. Where both heads have them, classes are matched by name.
        features: The features' names, or one string that fingerprints whatever computes them. Where both
            heads have them, they must agree.

    Raises:
        InputError: The shapes disagree, or a value is NaN or infinite.

    Example:
        >>> head = Head([[1.0, 0.0], [0.0, 1.0]], [0.0, 0.0], classes=["cat", "dog"])
        >>> head.predict([[0.0, 2.0]]).tolist()
        ['dog']
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike,
        *,
        classes: Sequence[Any] | None = None,
        features: Sequence[str] | str | None = None,
    ) -> None:
        self.weight, self.bias = _floating(weight, "weight"), _floating(bias, "bias")
        self.classes = None if classes is None else tuple(np.ravel(classes).tolist())
        self.features = (
            features if features is None or isinstance(features, str) else tuple(map(str, features))
        )
        if self.weight.ndim != 2 or not self.weight.size or self.bias.shape != self.weight.shape[:1]:
            raise InputError(
                f"weight has shape {self.weight.shape} and bias {self.bias.shape}. "
                "A head needs weight as classes × features, and one bias a class."
            )
        if not np.isfinite(self.weight).all() or not (self.bias.astype(np.float64) < np.inf).all():
            raise InputError("weight or bias holds NaN or infinity. Check whether training diverged.")
        if self.classes is not None and not len(set(self.classes)) == len(self.classes) == self.choices:
            raise InputError(f"classes must give {self.choices} different names, one for each class.")
        if isinstance(self.features, tuple) and len(self.features) != self.weight.shape[1]:
            raise InputError(
                f"features must give {self.weight.shape[1]} names, or be one fingerprint string."
            )

    @property
    def choices(self) -> int:
        """The number of classes."""
        return max(2, len(self.bias))

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes' names if it has them, else their numbers, as scikit-learn gives them."""
        return np.array(self.classes or range(self.choices))

    def predict_proba(self, features: ArrayLike) -> NDArray[np.float64]:
        """Each row's class probabilities."""
        return softmax(
            affine_logits(self.weight, self.bias, [np.atleast_2d(np.asarray(features, np.float64))])
        )

    def predict(self, features: ArrayLike) -> NDArray[Any]:
        """Each row's likeliest class: its name if the head has names, else its number."""
        likeliest: NDArray[Any] = self.classes_[self.predict_proba(features).argmax(axis=1)]
        return likeliest

    def __repr__(self) -> str:
        return f"Head({self.choices} classes × {self.weight.shape[1]} features, {self.weight.dtype})"


def affine_logits(
    weight: NDArray[Any], bias: NDArray[Any], pieces: Sequence[NDArray[np.float64]]
) -> NDArray[np.float64]:
    """Float64 logits, rows × classes, for consecutive pieces of a feature matrix."""
    weight = weight.astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        # Classes come first in memory: NumPy reduces slowly along a short last axis.
        logits = np.asfortranarray(np.concatenate([piece @ weight.T for piece in pieces]))
        logits += bias.astype(np.float64, copy=False)
    return np.concatenate([np.zeros_like(logits), logits], axis=1) if len(bias) == 1 else logits


def _floating(values: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}).") from error
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise InputError(f"{name} holds {array.dtype} values. Give floating-point numbers.")
    array = array.astype(np.float64 if array.dtype.kind in "iu" else array.dtype, order="C")
    array.flags.writeable = False
    return array
