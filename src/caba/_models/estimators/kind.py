"""Anything with `predict_proba`, as a kind. A model is always run whole, on raw inputs, by its own code."""

from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, import_extra
from caba._models.estimators import boosters, files
from caba._models.estimators.feeding import presented, steps_of
from caba._models.rows.blends import Blend, Mixture
from caba._models.rows.kind import Line, RowKind
from caba._models.rows.reading import log
from caba._models.update import Settings

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_PART = "caba_part_"
_THRESHOLDED = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")


class Estimators(RowKind):
    """Coefficients are interpolated where all else is the same. Other pairs are mixed or grafted."""

    name = "estimator"
    description = (
        "scikit-learn estimators and Pipelines, XGBoost, LightGBM and anything with predict_proba: in "
        "memory, as .skops or the boosters' own files, or as pickles under --trust-pickle"
    )
    line_name = "coefficients"
    batch_size = 65536  # A Pipeline spends milliseconds on each call.

    def recognises(self, model: Any) -> bool:
        if isinstance(model, Path):
            return files.format_of(model) is not None
        return hasattr(model, "predict_proba") or hasattr(model, "get_params") or boosters.is_raw(model)

    def read(self, path: Path) -> Any:
        return self.read_with(path, Settings())

    def read_with(self, path: Path, settings: Settings) -> Any:
        return _classifier(files.read(path, trusted=settings.trust_pickle), str(path))

    def copy(self, model: Any) -> Any:
        return _classifier(deepcopy(model), "The model")

    def save(self, model: Any, folder: Path) -> None:
        files.write(model, folder, None)

    def save_like(self, model: Any, folder: Path, like: Path | None) -> None:
        files.write(model, folder, like)

    def logits(self, model: Any, inputs: Any) -> NDArray[np.float64]:
        return log_probabilities(model.predict_proba(presented(model, inputs)))

    def line(self, current: Any, candidate: Any) -> Line | None:
        if not all(_library(steps_of(model)[-1]) == "sklearn" for model in (current, candidate)):
            return None
        line: Line | None = _with_sklearn("coefficients").line(current, candidate)
        return line

    def distil(self, blend: Blend, inputs: Any, probabilities: NDArray[np.float64]) -> Any:
        return _with_sklearn("distilling").distil(blend, inputs, probabilities)

    def pack(self, model: Any) -> Any:
        """A mixture of scikit-learn's models, with the same classes, is its own soft `VotingClassifier`."""
        if not isinstance(model, Mixture) or not all(
            _library(part) == "sklearn" and part.classes_.tolist() == list(model.classes)
            for part in model.parts
        ):
            return model
        from sklearn.ensemble import VotingClassifier
        from sklearn.preprocessing import LabelEncoder

        named = {f"{_PART}{n}": part for n, part in enumerate(model.parts)}
        voting = VotingClassifier(list(named.items()), voting="soft", weights=list(model.weights))
        voting.estimators_, voting.named_estimators_, voting.le_ = (
            list(model.parts),
            named,
            LabelEncoder(),
        )
        voting.classes_ = voting.le_.classes_ = model.parts[0].classes_
        return voting

    def unpack(self, model: Any) -> Any:
        names = list(getattr(model, "named_estimators_", ()))
        if not names or names != [f"{_PART}{n}" for n in range(len(names))] or model.voting != "soft":
            return model
        classes, weights = model.classes_.tolist(), np.array(model.weights or [1.0] * len(names))
        columns = [list(range(len(classes)))] * len(names)
        return Mixture(self, model.estimators_, classes, columns, (weights / weights.sum()).tolist())

    def libraries_of(self, model: Any) -> tuple[str, ...]:
        used = {_library(part) for part in (model, *steps_of(model), boosters.booster_of(model))}
        return ("numpy", *(_distribution(module) for module in _LIBRARIES if module in used))


def log_probabilities(found: Any) -> NDArray[np.float64]:
    """The logarithm of what `predict_proba` returned.

    Raises:
        InputError: It is not one distribution a row.
    """
    values = np.asfortranarray(found)
    if values.ndim != 2 or (np.abs(values.sum(axis=1) - 1) > 1e-3).any() or (values < 0).any():
        raise InputError(
            f"predict_proba gives values of shape {values.shape} that are not one distribution a row, "
            "summing to 1. With several labels or outputs, gate each one's classifier by itself."
        )
    return log(values)


def _classifier(model: Any, name: str) -> Any:
    model = boosters.BoosterClassifier(model) if boosters.is_raw(model) else model
    if not hasattr(model, "predict_proba"):
        raise InputError(
            f"{name} is a {type(steps_of(model)[-1]).__name__} with no predict_proba, and drift is "
            "measured on probabilities. caba reads classifiers that give them: train with a loss such as "
            "log_loss, or wrap the model in CalibratedClassifierCV."
        )
    if (last := type(steps_of(model)[-1]).__name__) in _THRESHOLDED:
        raise InputError(
            f"{name} is a {last}, whose threshold changes its answers and not its probabilities. Gate the "
            "classifier inside it, estimator_, and apply the threshold to what ships."
        )
    return model


def _library(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def _distribution(module: str) -> str:
    from importlib.metadata import distributions

    if module == "xgboost" and next(iter(distributions(name="xgboost-cpu")), None):
        return "xgboost-cpu"
    return "scikit-learn" if module == "sklearn" else module


def _with_sklearn(module: str) -> ModuleType:
    return import_extra(f"caba._models.estimators.{module}", extra="sklearn", purpose="This model")
