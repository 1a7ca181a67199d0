"""What a gate costs for each kind of model, in forward passes over the anchors.

    python benchmarks/kinds.py [--anchors 2000] [NAME ...]

A forward pass is the mean of the two models' own predictions for all anchors, with no caba. The gate's time
is its result's `seconds`, the work after the models are loaded; the whole call also copies them. Each is the
least of several runs. Each case keeps part of an update, so the search has larger steps to refute.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import caba


@dataclass
class Case:
    """Two models, their anchors, how to run one without caba, and any options of the gate."""

    current: Any
    candidate: Any
    anchors: Any
    forward: Callable[[Any, Any], Any] = lambda model, anchors: model.predict_proba(anchors)
    options: dict[str, Any] = field(default_factory=dict)


CASES: dict[str, Callable[[int], Case]] = {}


def case(name):
    """Add a function from the number of anchors to a `Case`."""
    return lambda build: CASES.setdefault(name, build)


def points(count, seed, width=40, classes=6):
    rng, centres = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(classes, width))
    labels = rng.integers(classes, size=count)
    return 3 * centres[labels] / np.sqrt(width) + rng.normal(size=(count, width)), labels


def requests(count, seed, intents=45):
    """Eight words each, of which four belong to the intent."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(intents, size=count)
    own, others = (
        20 * labels[:, None] + rng.integers(30, size=(count, 4)),
        rng.integers(2500, size=(count, 4)),
    )
    return [" ".join(f"word{n}" for n in words) for words in np.hstack([own, others])], labels


def customers(count, seed):
    values, labels = points(count, seed)
    towns = (labels + np.random.default_rng(seed).integers(9, size=count)).astype(str)
    return pd.DataFrame(values).add_prefix("x").assign(town=np.char.add("town", towns)), labels


def retrained(model, draw, count):
    return Case(*(deepcopy(model).fit(*draw(3000, seed)) for seed in (1, 2)), draw(count, 3)[0])


ROUTER = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10))


@case("Text router, refitted")
def _(count):
    return retrained(ROUTER, requests, count)


@case("Text router, new intents")
def _(count):
    found = retrained(ROUTER, requests, count)
    found.candidate.fit(*requests(4000, 2, intents=60))
    return found


@case("Text router, same vocabulary")
def _(count):
    found, (texts, labels) = retrained(ROUTER, requests, count), requests(3000, 2)
    found.candidate = deepcopy(found.current)
    found.candidate[-1].fit(found.current[0].transform(texts), labels)
    return found


@case("Data frame pipeline")
def _(count):
    columns = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
    return retrained(make_pipeline(columns, LogisticRegression()), customers, count)


@case("Random forest")
def _(count):
    return retrained(RandomForestClassifier(random_state=0), points, count)


@case("XGBoost")
def _(count):
    return retrained(XGBClassifier(), points, count)


@case("LightGBM")
def _(count):
    return retrained(LGBMClassifier(verbose=-1), points, count)


@case("MLPClassifier")
def _(count):
    current = MLPClassifier((256, 256), early_stopping=True, random_state=0).fit(*points(3000, 1))
    candidate = deepcopy(current).set_params(early_stopping=False)
    candidate.best_loss_ = np.inf
    return Case(current, candidate.partial_fit(*points(3000, 2)), points(count, 3)[0])


@case("LogisticRegression")
def _(count):
    return retrained(LogisticRegression(C=0.001), lambda n, seed: points(n, seed, width=561), count)


@case("Linear head")
def _(count):
    found = CASES["LogisticRegression"](count)
    return Case(*(caba.Head(m.coef_, m.intercept_) for m in (found.current, found.candidate)), found.anchors)


def least(function, *, seconds=1.0):
    """The least that the function returns, over three runs or a second of them."""
    found, end = [], time.perf_counter() + seconds
    while len(found) < 3 or time.perf_counter() < end:
        found.append(function())
    return np.min(found, axis=0)


def measure(name, count):
    own, results = CASES[name](count), []

    def forward():
        start = time.perf_counter()
        for model in (own.current, own.candidate):
            own.forward(model, own.anchors)
        return (time.perf_counter() - start) / 2

    def gate():
        start = time.perf_counter()
        results[:] = [caba.gate(own.current, own.candidate, own.anchors, **own.options)]
        return results[0].seconds, time.perf_counter() - start

    one, (gated, whole) = least(forward), least(gate)
    print(
        f"| {name} | {results[0].path} | {results[0].step:g} | {1000 * one:.3g} | {1000 * gated:.3g} "
        f"| {gated / one:.1f} | {1000 * whole:.3g} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="Only the cases whose names hold this.")
    parser.add_argument("--anchors", type=int, default=2000)
    given = parser.parse_args()
    print(
        "| Model | Path | Step | Forward pass, ms | Gate, ms | Passes | Whole call, ms |\n" + "|---" * 7 + "|"
    )
    for name in CASES:
        if not given.names or any(part.lower() in name.lower() for part in given.names):
            measure(name, given.anchors)
