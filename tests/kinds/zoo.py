"""Small trained models of every sort, and a way to serve what ships that uses nothing of caba's."""

import json
import pickle
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import skops.io
import xgboost
from scipy.special import expit, logit, rel_entr, softmax
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import caba

NAMES = np.array(["bill", "card", "loan", "taxi"])
FEATURES = ["a", "b", "c", "d"]


def points(count, seed, classes=3, spread=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    return 3.5 * np.eye(4)[labels] + spread * rng.normal(size=(count, 4)), labels


def table(count, seed, classes=3):
    """Numbers with gaps, a category, and a code that only looks like a number."""
    values, labels = points(count, seed, classes)
    rng = np.random.default_rng(seed)
    values[rng.random(count) < 0.05, 3] = np.nan
    town = np.array(["ely", "rye", "wem", "usk"])[np.where(rng.random(count) < 0.3, 3, labels)]
    return pd.DataFrame(values, columns=FEATURES).assign(
        town=town, code=(10 + labels // 2).astype(str)
    ), labels


def sentences(count, seed, classes=3):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    words = [[f"{NAMES[n]}{k}" for k in rng.integers(12, size=3)] for n in labels]
    return [" ".join([*own, *(f"word{k}" for k in rng.integers(300, size=3))]) for own in words], labels


def router(texts, labels, **options):
    return make_pipeline(TfidfVectorizer(**options), LogisticRegression(C=10)).fit(texts, NAMES[labels])


def head(features, labels):
    fitted = LogisticRegression().fit(features, NAMES[labels])
    return caba.Head(fitted.coef_, fitted.intercept_, classes=fitted.classes_)


class Centroids:
    """A classifier of no library, whose classes are in its own order."""

    def __init__(self, features, labels, order):
        self.classes_ = NAMES[list(order)]
        self.centres = np.array([features[labels == n].mean(axis=0) for n in order])

    def predict_proba(self, features):
        return softmax(-((np.asarray(features)[:, None] - self.centres) ** 2).sum(axis=2) / 2, axis=1)


@dataclass
class Pair:
    """Two models, the path that they should take, and where their inputs come from."""

    current: Any
    candidate: Any
    path: str
    draw: Any
    suffix: str = ".skops"
    numbered: bool = False

    def rows(self, count, seed, classes=3):
        """Inputs as the models take them, and as a labelled table."""
        inputs, labels = self.draw(count, seed, classes)
        frame = pd.DataFrame({"text": inputs} if isinstance(inputs, list) else inputs)
        frame.columns = FEATURES if isinstance(inputs, np.ndarray) else frame.columns
        return inputs, frame.assign(label=labels if self.numbered else NAMES[labels])

    def files(self):
        return [
            save(model, Path(name + self.suffix))
            for name, model in (("current", self.current), ("candidate", self.candidate))
        ]

    @property
    def trust(self):
        return ["--trust-pickle"] * (self.suffix == ".pkl")


def save(model, path):
    if path.suffix == ".skops":
        skops.io.dump(model, path)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
    elif path.suffix == ".npz":
        np.savez(path, weight=model.weight, bias=model.bias, classes=model.classes)
    else:
        model.save_model(path)
    return path


def _categories(count, seed, classes=3):
    frame, labels = table(count, seed, classes)
    return frame.drop(columns="code").astype({"town": "category"}), labels


def _twice(train, draw, path, **options):
    return Pair(train(*draw(40, 1)), train(*draw(300, 2)), path, draw, **options)


def _frame_pipeline():
    frame, _ = table(200, 0)
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((numbers, FEATURES), (encoder, ["town", "code"])).fit(frame)

    def train(frame, labels):
        fitted = make_pipeline(FrozenEstimator(columns), LogisticRegression()).fit(frame, NAMES[labels])
        return make_pipeline(columns, fitted[-1])

    return _twice(train, table, "coefficients")


def _lightgbm(frame, labels):
    options = {
        "objective": "multiclass",
        "num_class": 3,
        "verbose": -1,
        "min_data_in_leaf": 3,
        "num_threads": 1,
    }
    return lightgbm.train(
        options | {"min_data_per_group": 1}, lightgbm.Dataset(frame, labels), len(frame) // 15
    )


def _xgboost(frame, labels):
    return xgboost.XGBClassifier(n_estimators=len(frame) // 30, enable_categorical=True, n_jobs=1).fit(
        frame, labels
    )


def _forest(features, labels):
    return RandomForestClassifier(8, random_state=0).fit(features, NAMES[labels])


def _one_versus_rest(features, labels):
    return SGDClassifier("log_loss", alpha=0.01, random_state=0).fit(features, NAMES[labels])


_PAIRS = {
    "one-versus-rest": lambda: _twice(_one_versus_rest, points, "coefficients"),
    "frame pipeline": _frame_pipeline,
    "refitted router": lambda: _twice(router, sentences, "mixture"),
    "forest": lambda: _twice(_forest, points, "mixture"),
    "xgboost": lambda: _twice(_xgboost, _categories, "mixture", suffix=".json", numbered=True),
    "lightgbm": lambda: _twice(_lightgbm, _categories, "mixture", suffix=".txt", numbered=True),
    "own class": lambda: Pair(
        Centroids(*points(15, 1), (0, 1, 2)), Centroids(*points(300, 2), (2, 0, 1)), "mixture", points, ".pkl"
    ),
    "new intent": lambda: Pair(router(*sentences(200, 1)), router(*sentences(260, 2, 4)), "graft", sentences),
    "new class in a head": lambda: Pair(
        head(*points(200, 1)), head(*points(260, 2, 4)), "graft", points, ".npz"
    ),
}
SORTS = list(_PAIRS)


@cache
def pair(sort):
    return _PAIRS[sort]()


def served(path, inputs):
    """A file's or a folder's probabilities by class, from stock libraries and the documented recipe."""
    if path.is_dir() and (path / "blend.json").exists():
        return _blend(path, "", inputs)
    (file,) = [file for file in path.iterdir() if file.name != "receipt.json"] if path.is_dir() else [path]
    if file.suffix == ".npz":
        with np.load(file) as own:
            return pd.DataFrame(
                softmax(inputs @ own["weight"].T + own["bias"], axis=1), columns=own["classes"]
            )
    if file.suffix == ".txt":
        return pd.DataFrame(lightgbm.Booster(model_file=file).predict(inputs))
    if file.suffix in (".json", ".ubj"):
        return pd.DataFrame(xgboost.Booster(model_file=file).inplace_predict(inputs).astype(float))
    if file.suffix == ".pkl":
        model = pickle.loads(file.read_bytes())
    else:
        model = skops.io.load(file, trusted=skops.io.get_untrusted_types(file=file))
    return pd.DataFrame(model.predict_proba(inputs), columns=model.classes_)


def _blend(folder, prefix, inputs):
    recipe = json.loads((folder / f"{prefix}blend.json").read_text())
    parts = [
        _blend(folder, own, inputs)
        if (folder / f"{own}blend.json").exists()
        else served(next(folder.glob(f"{own}model.*")), inputs)
        for own in (f"{prefix}{n}." for n in range(len(recipe["columns"])))
    ]
    wide = [part.reindex(columns=recipe["classes"], fill_value=0.0) for part in parts]
    if recipe["blend"] == "mixture":
        return sum(weight * part for weight, part in zip(recipe["weights"], wide, strict=True))
    new = parts[1].drop(columns=parts[0].columns)
    mass = new.sum(axis=1)
    share = expit(recipe["sharpness"] * logit(mass.clip(0, 1)) - recipe["threshold"])
    return pd.concat([parts[0].mul(1 - share, axis=0), new.mul(share / mass, axis=0).fillna(0)], axis=1)


def divergences(before, after):
    """Each row's KL, between two tables of probabilities by class."""
    return rel_entr(before, after.reindex(columns=before.columns, fill_value=0.0)).sum(axis=1).to_numpy()


def by_class(model, inputs):
    return pd.DataFrame(model.predict_proba(inputs), columns=model.classes_)
