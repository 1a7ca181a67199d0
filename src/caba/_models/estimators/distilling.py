"""Fitting one estimator to a blend's probabilities. It sees the inputs that it is given, never an anchor."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from caba._errors import InputError
from caba._models.estimators.boosters import BoosterClassifier, is_xgboost
from caba._models.estimators.coefficients import features_of, joined, split
from caba._models.rows.blends import Blend, Mixture
from caba._models.rows.classes import places

_NEGLIGIBLE = 1e-4
_ITERATIONS = 100
# Toward the template's coefficients, in the directions that the inputs leave open.
_PULL = 1e-3


def distil(blend: Blend, inputs: Any, probabilities: NDArray[np.float64]) -> Any:
    """A model with the fitted preprocessing and the family of the part that counts most.

    Raises:
        InputError: That part cannot be trained on probabilities.
    """
    template = _foremost(blend)
    last = split(template)[1]
    fit = _linear if "coef_" in vars(last) else _weighted
    return joined(template, fit(last, features_of(template, inputs), probabilities, blend.classes_))


def _foremost(model: Any) -> Any:
    """A mixture's heaviest part, or the part of a graft that knows the new classes."""
    if isinstance(model, Mixture):
        model = model.flattened()
        return _foremost(model.parts[int(np.argmax(model.weights))])
    return _foremost(model.parts[-1]) if isinstance(model, Blend) else model


def _linear(template: Any, features: Any, targets: NDArray[np.float64], classes: NDArray[Any]) -> Any:
    """Softmax regression on the probabilities, from the template's coefficients."""
    matrix = features.to_numpy(np.float64) if hasattr(features, "columns") else features
    start, known = np.zeros((matrix.shape[1] + 1, len(classes))), places(template.classes_, classes.tolist())
    coefficients = template.coef_.toarray() if hasattr(template.coef_, "toarray") else template.coef_
    start[:-1, known[-len(coefficients) :]] = coefficients.T
    start[-1, known[-len(coefficients) :]] = template.intercept_

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        move = flat.reshape(start.shape)
        weights = start + move
        found = special.log_softmax(matrix @ weights[:-1] + weights[-1], axis=1)
        error = np.exp(found) - targets
        gradient = np.vstack([matrix.T @ error, error.sum(axis=0)]) + _PULL * move
        return _PULL / 2 * float(flat @ flat) - float(np.vdot(targets, found)), gradient.ravel()

    best = optimize.minimize(
        loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS, "maxcor": 5}
    )
    weights = (start + best.x.reshape(start.shape)).T
    weights = weights[1:] - weights[:1] if len(classes) == 2 else weights
    student = clone(template) if type(template) is LogisticRegression else LogisticRegression()
    student.coef_, student.intercept_, student.classes_ = (
        weights[:, :-1].copy(),
        weights[:, -1].copy(),
        classes,
    )
    vars(student).update(
        {k: v for k, v in vars(template).items() if k in ("n_features_in_", "feature_names_in_")}
    )
    return student


def _weighted(template: Any, features: Any, targets: NDArray[np.float64], classes: NDArray[Any]) -> Any:
    """A model like the template, trained on each input once a class, weighted by its probability."""
    student = _untrained(template)
    if student is None or not has_fit_parameter(student, "sample_weight"):
        raise InputError(
            f"A {type(template).__name__} takes no sample weights to distil with. Raise --max-parts."
        )
    # Drawing rows at random would part an input from its other classes.
    plain = {"bootstrap": False, "oob_score": False, "class_weight": None, "early_stopping": False}
    plain |= {"early_stopping_rounds": None, "scale_pos_weight": None} if is_xgboost(student) else {}
    student.set_params(**{name: plain[name] for name in plain.keys() & student.get_params().keys()})
    rows, columns = np.nonzero(
        (targets > _NEGLIGIBLE) | (np.arange(len(targets))[:, None] == targets.argmax(axis=0))
    )
    with warnings.catch_warnings(action="ignore"):  # The gate judges whether it has converged enough.
        student.fit(_safe_indexing(features, rows), classes[columns], sample_weight=targets[rows, columns])
    if not isinstance(template, BoosterClassifier):
        return student
    return BoosterClassifier(student.get_booster() if is_xgboost(student) else student.booster_)


def _untrained(template: Any) -> Any:
    if not isinstance(template, BoosterClassifier):
        return clone(template) if hasattr(template, "get_params") else None
    if is_xgboost(template.booster):
        from xgboost import XGBClassifier

        return XGBClassifier(enable_categorical=True)
    from lightgbm import LGBMClassifier

    return LGBMClassifier(verbose=-1)
