"""XGBoost's and LightGBM's own boosters and files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._errors import InputError, import_extra

# One-versus-all objectives give scores that do not sum to 1.
_OBJECTIVES = ("binary:logistic", "multi:softprob", "binary", "cross_entropy", "multiclass")


class BoosterClassifier:
    """A library's bare `Booster` as a classifier. Its files hold no class names, so classes are numbers.

    Attributes:
        booster: The library's own object, whose `predict` gives the probabilities.

    Raises:
        InputError: Its objective gives no class probabilities.
    """

    def __init__(self, booster: Any) -> None:
        self.booster = booster
        if is_xgboost(booster):
            learner = json.loads(booster.save_config())["learner"]
            objective, count = learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
            names, self.n_features_in_ = booster.feature_names, booster.num_features()
        else:
            head = booster.dump_model(num_iteration=1)
            objective, count = head.get("objective", "custom").split()[0], head["num_class"]
            names, self.n_features_in_ = booster.feature_name(), booster.num_feature()
        if objective not in _OBJECTIVES:
            raise InputError(
                f"The booster's objective is {objective!r}, which gives no class probabilities. caba reads "
                f"{', '.join(_OBJECTIVES)}."
            )
        self.classes_ = np.arange(max(2, count))
        if names:
            self.feature_names_in_ = names

    def predict_proba(self, inputs: Any) -> NDArray[Any]:
        """Each input's class probabilities."""
        booster = self.booster
        found: NDArray[Any] = (
            booster.inplace_predict(inputs) if is_xgboost(booster) else booster.predict(inputs)
        )
        return np.stack([1 - found, found], axis=1) if found.ndim == 1 else found

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Each input's likeliest class."""
        likeliest: NDArray[Any] = self.predict_proba(inputs).argmax(axis=1)
        return likeliest


def is_xgboost(model: Any) -> bool:
    """Whether it is an object of XGBoost's."""
    return type(model).__module__.startswith("xgboost.")


def is_raw(model: Any) -> bool:
    """Whether it is either library's `Booster`."""
    return type(model).__name__ == "Booster" and type(model).__module__.startswith(("xgboost.", "lightgbm."))


def booster_of(model: Any) -> Any:
    """The `Booster` inside a classifier, or None."""
    if isinstance(model, BoosterClassifier):
        return model.booster
    return model.get_booster() if is_xgboost(model) else getattr(model, "booster_", None)


def read_xgboost(path: Path) -> Any:
    """An `XGBClassifier` if one saved the file, since that stops at the best iteration; else a `Booster`."""
    xgboost = import_extra("xgboost", extra="boosters", purpose=f"{path}")
    content = bytearray(path.read_bytes())
    booster = xgboost.Booster(model_file=content)
    if "classifier" not in (booster.attr("scikit_learn") or ""):
        return booster
    classifier = xgboost.XGBClassifier()
    classifier.load_model(content)
    return classifier


def read_lightgbm(path: Path) -> Any:
    """A `Booster`.

    Raises:
        InputError: The file is cut short, on which the library would abort the process.
    """
    text = path.read_text(encoding="utf-8")
    if "\nend of trees\n" not in text:
        raise InputError(f"{path}: it ends before its last tree. Save it again.")
    return import_extra("lightgbm", extra="boosters", purpose=f"{path}").Booster(model_str=text)
