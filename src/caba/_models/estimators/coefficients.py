"""The path between two scikit-learn models that differ only in their last step's coefficients."""

from copy import copy
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline

from caba._models.estimators.feeding import presented
from caba._models.estimators.kind import log_probabilities
from caba._models.networks import is_softmax
from caba._models.rows.kind import Line

_COEFFICIENTS = ("coef_", "intercept_", "coefs_", "intercepts_")
# With another value of one of these, equal coefficients mean something else.
_MEANING = ("classes_", "feature_names_in_", "loss", "activation", "out_activation_")
_CACHES = {"_stop_words_id"}
_FEW_ROWS = 256


def line(current: Any, candidate: Any) -> Line | None:
    """None unless the type, the classes and every fitted step before the last are the same."""
    (before, old), (after, new) = split(current), split(candidate)
    start, end = (
        {name: vars(last)[name] for name in _COEFFICIENTS if name in vars(last)} for last in (old, new)
    )
    if (
        type(old) is not type(new)
        or not {"coef_", "coefs_"} & end.keys()
        or _shapes(start) != _shapes(end)
        or any(map(sparse.issparse, (*start.values(), *end.values())))
        or not all(same(vars(old).get(name), vars(new).get(name)) for name in _MEANING)
        or not same([step for _, step in before], [step for _, step in after])
    ):
        return None

    def at(step: float) -> Any:
        last = copy(new)
        vars(last).update({name: _between(start[name], end[name], step) for name in end})
        return joined(candidate, last)

    def tip(model: Any, features: Any, rows: Any) -> Any:
        predict = split(model)[1].predict_proba
        return log_probabilities(predict(features) if rows is None else _on_rows(predict, features, rows))

    def stem(anchors: Any) -> Any:
        # An earlier step might write to its input. scikit-learn's last one does not.
        return features_of(current, anchors.inputs(slice(None), copy=bool(before)))

    return Line(at, stem, tip, monotone=is_softmax(old) and is_softmax(new))


def split(model: Any) -> tuple[list[tuple[str, Any]], Any]:
    """A Pipeline's named steps before its last, and that one. A subclass could predict in its own way."""
    return (model.steps[:-1], model.steps[-1][1]) if type(model) is Pipeline else ([], model)


def joined(model: Any, last: Any) -> Any:
    """The model with another last step."""
    if type(model) is not Pipeline:
        return last
    pipeline = copy(model)
    pipeline.steps = [*model.steps[:-1], (model.steps[-1][0], last)]
    return pipeline


def features_of(model: Any, inputs: Any) -> Any:
    """What the model's last step takes."""
    features = presented(model, inputs)
    for _, step in split(model)[0]:
        features = features if step in (None, "passthrough") else step.transform(features)
    if sparse.issparse(features):
        return features.tocsr()
    return features if hasattr(features, "shape") else np.array(features)


def same(one: Any, other: Any) -> bool:
    """Whether two fitted objects hold the same values throughout. When in doubt, they do not."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        if one.dtype == object:
            return same(one.tolist(), other.tolist())
        return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    if sparse.issparse(one):
        return bool(one.shape == other.shape and not (one != other).nnz)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, dict):
        # A step may make its columns in the order of a mapping's keys.
        whole = all(isinstance(value, int | np.integer) for side in (one, other) for value in side.values())
        values = list(one.values()), list(other.values())
        return list(one) == list(other) and (values[0] == values[1] if whole else same(*values))
    if hasattr(one, "get_params") or type(one).__module__.startswith("sklearn."):
        return same(_state(one), _state(other))
    return bool(np.all(one == other)) or (isinstance(one, float) and np.isnan(one) and np.isnan(other))


def _on_rows(predict: Any, features: Any, rows: Any) -> Any:
    """Copying rows costs a linear model more than predicting them, so a nearly whole run is not copied."""
    wraps = np.flatnonzero(np.diff(rows) < 0) + 1  # A search goes round the end of the anchors once.
    if len(wraps) == 1 and len(rows) > _FEW_ROWS:
        return np.concatenate([_on_rows(predict, features, part) for part in np.split(rows, wraps)])
    table, first, last = getattr(features, "iloc", features), int(rows.min()), int(rows.max())
    if last - first >= 1.1 * len(rows):
        return predict(table[rows])
    return predict(table[first : last + 1])[rows - first]


def _state(part: Any) -> Any:
    state = vars(part) if hasattr(part, "__dict__") else part.__getstate__()
    return (
        {name: state[name] for name in sorted(state.keys() - _CACHES)}
        if isinstance(state, dict)
        else state or object()
    )


def _shapes(arrays: dict[str, Any]) -> dict[str, Any]:
    return {
        name: list(map(np.shape, v)) if isinstance(v, list) else np.shape(v) for name, v in arrays.items()
    }


def _between(start: Any, end: Any, step: float) -> Any:
    if isinstance(end, list):
        return [_between(*pair, step) for pair in zip(start, end, strict=True)]
    moved = np.subtract(end, start, dtype=np.float64)
    moved *= step
    moved += start
    return moved.astype(np.result_type(end), copy=False)
