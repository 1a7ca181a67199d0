"""Giving anchors to an estimator in the form that it was trained on: text, a matrix or a data frame."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.inputs import as_text
from caba._anchors.names import DESCRIPTIONS
from caba._errors import InputError, import_extra, some
from caba._models.estimators.boosters import booster_of, is_xgboost

# A feature that has a description's name, such as "group", is given as "input.group".
_ESCAPE = "input."
Columns = Mapping[str, NDArray[Any]]


def steps_of(model: Any) -> list[Any]:
    """A Pipeline's steps in order, however they are nested; any other model is one step."""
    if not isinstance(getattr(model, "steps", None), list):
        return [model]
    return [own for _, step in model.steps if step not in (None, "passthrough") for own in steps_of(step)]


def presented(model: Any, inputs: Any) -> Any:
    """Anchors' columns or array as the model takes them. Anything else is the caller's, and left alone.

    Raises:
        InputError: A column that the model takes is missing.
    """
    if not isinstance(inputs, dict | np.ndarray):
        return inputs
    first = steps_of(model)[0]
    names = _feature_names(first)
    if isinstance(inputs, dict):
        return _frame(_chosen(inputs, names, first), first) if names else _unnamed(inputs, first)
    if names and inputs.shape[1:] in ((len(names),), () if len(names) == 1 else None):
        return _frame(dict(zip(names, inputs.reshape(len(inputs), -1).T, strict=True)), first)
    if inputs.ndim == 1:
        return inputs.tolist() if inputs.dtype == object else inputs[:, None]
    return inputs


def _feature_names(step: Any) -> list[str]:
    names = list(getattr(step, "feature_names_in_", ()))
    return [] if names == [f"Column_{n}" for n in range(len(names))] else names  # LightGBM's for none.


def _unnamed(columns: Columns, first: Any) -> Any:
    """For a model that does not name its features."""
    only = next(iter(columns.values())) if len(columns) == 1 else None
    if type(first).__name__ == "DictVectorizer" and (only is None or not isinstance(only[0], dict)):
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return [{k: v for k, v in zip(columns, row, strict=True) if v is not None and v == v} for row in rows]
    if _reads_text(first):
        text = next((values for name, values in columns.items() if name.lower() == "text"), only)
        if text is None:
            raise InputError(
                f"The model takes text, and the inputs have the columns {some(columns)}. Name one 'text'."
            )
        return [cell or "" for cell in (text if text.dtype == object else as_text(text)).tolist()]
    if only is not None and only.ndim > 1:
        return only
    if hasattr(first, "n_features_in_"):
        return np.column_stack(list(columns.values()))
    return only.tolist() if only is not None and only.dtype == object else _frame(columns, first)


def _chosen(columns: Columns, names: Sequence[str], first: Any) -> Columns:
    def key(name: str) -> str:
        return re.sub(r"\s", "_", name.casefold().removeprefix(_ESCAPE))  # LightGBM does so to spaces.

    if len(columns) == 1 and (only := next(iter(columns.values()))).shape[1:] == (len(names),):
        return dict(zip(names, only.T, strict=True))
    offered = {key(name): values for name, values in columns.items()}
    needed = (
        {name for _, used in _branches(first) for name in used} if hasattr(first, "transformers_") else names
    )
    if missing := [name for name in names if name in needed and key(name) not in offered]:
        fix = (
            f"A column named {missing[0]!r} describes a row; give the feature as '{_ESCAPE}{missing[0]}'."
            if missing[0].lower() in DESCRIPTIONS
            else f"They have {some(columns, 6)}."
        )
        raise InputError(f"The model takes the columns {some(missing)}, which the inputs lack. {fix}")
    return {name: columns.get(name, offered[key(name)]) for name in names if key(name) in offered}


def _frame(columns: Columns, first: Any) -> Any:
    """A data frame with each column of the type that the model knows, which a file's text does not say."""
    pandas = import_extra("pandas", extra="sklearn", purpose="A model that takes a data frame")
    columns = dict(columns)
    for name, textual in _known_types(first):
        if name in columns and textual != (columns[name].dtype == object):
            columns[name] = as_text(columns[name]) if textual else _numbers(columns[name], name)
    frame = pandas.DataFrame(
        {
            name: np.where(pandas.isna(v), np.nan, v) if v.dtype == object else v
            for name, v in columns.items()
        },
        copy=False,
    )
    if (booster := booster_of(first)) is None:
        return frame
    if is_xgboost(booster):
        declared = [n for n, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    else:
        given = booster.params.get("categorical_column") or booster.params.get("categorical_feature")
        declared = given if booster.pandas_categorical and given else []
    chosen = [name for n, (name, v) in enumerate(columns.items()) if v.dtype == object or n in declared]
    return frame.astype(dict.fromkeys(chosen, "category")) if chosen else frame


def _numbers(values: NDArray[Any], name: str) -> NDArray[Any]:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model takes numbers in the column {name!r} ({error}). Mend that value."
        ) from error


def _known_types(first: Any) -> Iterator[tuple[str, bool]]:
    """Columns, and whether the model knows each as text. To an encoder, 12 is not "12"."""
    if is_xgboost(booster := booster_of(first)) and booster.feature_types:
        declared = zip(booster.feature_names or (), booster.feature_types, strict=False)
        yield from ((name, False) for name, kind in declared if kind != "c")
    for branch, names in _branches(first):
        steps = steps_of(branch)
        if steps and _reads_text(steps[0]):
            yield from ((name, True) for name in names)
        known = next((step.categories_ for step in steps if hasattr(step, "categories_")), ())
        if len(known) == len(names) and all(
            hasattr(s, "categories_") or hasattr(s, "statistics_") for s in steps[:1]
        ):
            yield from ((n, isinstance(values[0], str)) for n, values in zip(names, known, strict=True))


def _branches(first: Any) -> list[tuple[Any, list[str]]]:
    """Each transformer that takes raw columns, with their names."""
    names = np.array(_feature_names(first), object)
    if not hasattr(first, "transformers_") or not len(names):
        return [(first, names.tolist())]

    def listed(used: Any) -> list[str]:
        if isinstance(used, slice):
            return list(names) if isinstance(used.start or used.stop, str) else list(names[used])
        cells = np.atleast_1d(used).tolist()
        return list(cells if all(isinstance(cell, str) for cell in cells) else names[cells])

    return [(branch, listed(used)) for _, branch, used in first.transformers_ if branch != "drop"]


def _reads_text(step: Any) -> bool:
    branches = getattr(step, "transformer_list", None)
    return (
        any(_reads_text(steps_of(b)[0]) for _, b in branches) if branches else hasattr(step, "build_analyzer")
    )
