"""Ways in which two classifiers look nearer than they are."""

import json
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC

import caba
from tests.kinds import zoo
from tests.kinds.zoo import NAMES, by_class, divergences, points, sentences

ANCHORS = points(150, 3)[0]
STEPS = [k / 20 for k in range(20, 0, -1)]


def path_of(result):
    return result.receipt["predicate"]["contract"]["path"]


def test_a_refitted_vectoriser_of_the_same_width_is_never_interpolated():
    current, candidate = (zoo.router(*sentences(200, seed), max_features=100) for seed in (1, 2))
    assert current[-1].coef_.shape == candidate[-1].coef_.shape
    texts, labels = sentences(100, 3)
    result = caba.gate(current, candidate, texts, budget=caba.drift(current, candidate, texts).worst_kl / 3)
    assert (path_of(result), 0 < result.step < 1) == ("mixture", True)
    assert (result.model.predict(texts) == NAMES[labels]).mean() > 0.95
    with pytest.raises(caba.InputError, match=r"no path 'coefficients'.*'mixture'"):
        caba.gate(current, candidate, texts, path="coefficients")


def test_equal_coefficients_behind_another_scaler_are_drift():
    current = make_pipeline(StandardScaler(), LogisticRegression()).fit(*points(100, 1))
    candidate = deepcopy(current)
    candidate[0].mean_ += [2, 0, 0, 0]
    expected = divergences(by_class(current, ANCHORS), by_class(candidate, ANCHORS)).max()
    assert caba.drift(current, candidate, ANCHORS).worst_kl == pytest.approx(expected)
    assert path_of(caba.gate(current, candidate, ANCHORS)) == "mixture"


def test_a_vectoriser_fitted_alike_is_the_same_one():
    texts, labels = sentences(200, 1)
    current, candidate = (
        zoo.router(texts, labels),
        zoo.router(texts, np.where(np.arange(200) < 60, 0, labels)),
    )
    result = caba.gate(current, candidate, sentences(50, 3)[0])
    assert (path_of(result), type(result.model)) == ("coefficients", type(current))


def test_classes_are_matched_by_name():
    data = points(100, 1)
    current, reordered = zoo.Centroids(*data, (0, 1, 2)), zoo.Centroids(*data, (2, 0, 1))
    assert caba.drift(current, reordered, ANCHORS).worst_kl < 1e-12
    renamed = deepcopy(current)
    renamed.classes_ = renamed.classes_[::-1]
    assert caba.drift(current, renamed, ANCHORS).flips > 80
    with pytest.raises(caba.InputError, match="matched by name"):
        caba.gate(current, LogisticRegression().fit(*data), ANCHORS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        SGDClassifier("log_loss", alpha=0.01, random_state=0),
        SGDClassifier("modified_huber", alpha=30, random_state=0),
        MLPClassifier((6,), max_iter=30, learning_rate_init=0.02, random_state=0),
    ],
    ids=["softmax", "one-versus-rest", "huber", "mlp"],
)
def test_each_estimator_is_read_through_its_own_link_as_in_an_exhaustive_loop(model, classes):
    current, candidate = (deepcopy(model).fit(*points(n, n, classes)) for n in (30, 300))
    names = ("coefs_", "intercepts_") if hasattr(current, "coefs_") else ("coef_", "intercept_")

    def worst(step):
        between = deepcopy(candidate)
        for name in names:
            parts = [
                a + step * (b - a)
                for a, b in zip(getattr(current, name), getattr(candidate, name), strict=True)
            ]
            setattr(between, name, parts if name.endswith("s_") else np.array(parts))
        return divergences(by_class(current, ANCHORS), by_class(between, ANCHORS)).max()

    budget = worst(0.4) + 1e-4
    result = caba.gate(current, candidate, ANCHORS, budget=budget)
    assert result.step == next(step for step in STEPS if worst(step) <= budget)
    assert (result.worst_kl, type(result.model)) == (pytest.approx(worst(result.step)), type(model))


@pytest.fixture(scope="module")
def forests():
    features, labels = points(200, 1, spread=1.5)
    return [RandomForestClassifier(10, random_state=seed).fit(features, labels) for seed in (0, 1)]


def test_zero_probabilities_are_infinitely_far_and_a_mixture_is_not(forests):
    assert caba.drift(*forests, ANCHORS).worst_kl == math.inf
    assert caba.gate(*forests, ANCHORS, path="whole").verdict == "reject"
    before, after = (by_class(forest, ANCHORS) for forest in forests)
    expected = next(s for s in STEPS if divergences(before, (1 - s) * before + s * after).max() <= 0.05)
    result = caba.gate(*forests, ANCHORS)
    assert result.step == expected > 0.05
    assert "no evidence" not in result.reason


def test_a_step_that_any_candidate_would_pass_is_called_no_evidence(forests):
    features, labels = points(200, 1)
    wrong = RandomForestClassifier(10, random_state=0).fit(features, (labels + 1) % 3)
    assert caba.gate(forests[0], wrong, ANCHORS).verdict == "reject"
    result = caba.gate(forests[0], wrong, ANCHORS, grid=0.01)
    assert result.step == 0.04
    assert "no evidence" in result.reason
    assert any("no evidence" in limit for limit in result.receipt["predicate"]["limits"])


def test_a_graft_learns_a_new_class_where_a_mixture_cannot():
    models = zoo.pair("new intent")
    anchors, (texts, labels) = sentences(100, 3)[0], sentences(200, 4, classes=4)
    new = [text for text, label in zip(texts, labels, strict=True) if label == 3]
    graft = caba.gate(models.current, models.candidate, anchors, budget=0.02)
    mixture = caba.gate(models.current, models.candidate, anchors, budget=0.02, path="mixture")
    assert (
        (graft.model.predict(new) == "taxi").mean()
        > 0.9
        > 0.5
        > (mixture.model.predict(new) == "taxi").mean()
    )
    assert graft.drift.flips == 0
    assert graft.path_facts["threshold"] == pytest.approx(graft.model.threshold)


def test_new_classes_are_never_padded_into_the_current_head():
    models, (features, labels) = zoo.pair("new class in a head"), points(400, 4, classes=4)
    old, anchors, new = models.current, ANCHORS[:60], features[labels == 3]

    def padded(bias):
        return caba.Head(np.vstack([old.weight, np.zeros(4)]), [*old.bias, bias], classes=NAMES)

    assert caba.drift(old, padded(0.0), anchors).worst_kl > 0.05
    timid, graft = (caba.gate(start, models.candidate, anchors) for start in (padded(-1e3), old))
    assert (timid.path, graft.path) == ("weights", "graft")
    assert (graft.model.predict(new) == "taxi").mean() > 0.8
    assert not (timid.model.predict(new) == "taxi").any()


def test_a_class_that_is_dropped_is_infinitely_far():
    current, candidate = (LogisticRegression().fit(*points(100, 1, classes)) for classes in (4, 3))
    assert caba.drift(current, candidate, ANCHORS).worst_kl == math.inf


def test_adding_a_domain_to_a_clinc150_router_keeps_most_of_its_accuracy():
    folder = Path(__file__).parents[3] / "shared" / "data" / "clinc150"
    if not folder.is_dir():
        pytest.skip("CLINC150 is not in ../shared/data/clinc150")
    from benchmarks.new_domains import add_domain

    found = add_domain(folder, "travel")
    assert (found["new_intents"], found["flips"]) == (15, 0)
    assert found["worst_kl"] <= 0.05
    assert found["gated"] >= 0.8


def test_flat_logits_flip_choices_within_budget_and_the_flips_are_shown():
    current, candidate = (LogisticRegression().fit(*points(n, n, spread=2)) for n in (12, 300))
    flips = (current.predict(ANCHORS) != candidate.predict(ANCHORS)).sum()
    flat = caba.gate(current, candidate, ANCHORS, temperature=100)
    assert (flat.step, flat.drift.flips) == (1, flips) != (1, 0)
    assert flat.receipt["predicate"]["contract"]["temperature"] == 100

    sharp = [by_class(model, ANCHORS) ** 2 for model in (current, candidate)]
    expected = divergences(*(each.div(each.sum(axis=1), axis=0) for each in sharp)).max()
    assert caba.drift(current, candidate, ANCHORS, temperature=0.5).worst_kl == pytest.approx(expected)


def test_labelled_anchors_show_corrections_beside_breaks():
    models = zoo.pair("one-versus-rest")
    inputs, frame = models.rows(200, 3)
    was, now = (model.predict(inputs) == frame["label"] for model in (models.current, models.candidate))
    found = caba.drift(models.current, models.candidate, frame)
    assert (found.fixed, found.broken) == ((now & ~was).sum(), (was & ~now).sum()) != (0, 0)


class Sampling(zoo.Centroids):
    def predict_proba(self, features):
        return super().predict_proba(features + np.random.default_rng().normal(size=features.shape))


class Diverged(zoo.Centroids):
    def predict_proba(self, features):
        return np.where(features[:, :1] > 5, np.nan, super().predict_proba(features))


def test_nan_never_passes():
    data = points(100, 1)
    result = caba.gate(zoo.Centroids(*data, (0, 1, 2)), Diverged(*data, (0, 1, 2)), ANCHORS, budget=9)
    assert (result.verdict, "NaN" in result.reason) == ("reject", True)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda x, y: LinearSVC().fit(x, y), "LinearSVC with no predict_proba"),
        (lambda x, y: LinearRegression().fit(x, y), "LinearRegression with no predict_proba"),
        (lambda *_: LogisticRegression(), "NotFittedError"),
        (lambda x, y: LogisticRegression().fit(x[:, :3], y), "expecting 3 features"),
        (lambda x, y: MultiOutputClassifier(LogisticRegression()).fit(x, np.c_[y, y]), "several"),
        (lambda x, y: Sampling(x, y, (0, 1, 2)), "asked twice"),
        (lambda *_: object(), "object is not a kind of model"),
    ],
)
def test_what_gives_no_repeatable_distribution_is_refused(make, cause):
    model = make(*points(60, 1))
    with pytest.raises(caba.InputError, match=cause):
        caba.gate(model, model, ANCHORS)


def test_an_unsupported_file_exits_2_and_lists_what_is_supported(cli):
    Path("model.onnx").write_bytes(b"\x08\x07")
    pd.DataFrame(ANCHORS).to_csv("anchors.csv", index=False)
    for arguments in (
        ["drift", "model.onnx", "model.onnx", "--anchors", "anchors.csv"],
        ["init", "model.onnx"],
    ):
        run = cli(*arguments)
        assert run.status == 2
        assert all(
            word in run.err for word in ("model.onnx", "linear heads", "XGBoost", "language", "RowKind")
        )


def test_training_on_after_the_gate_changes_nothing_that_ships():
    current, candidate = (SGDClassifier("log_loss", random_state=0).fit(*points(200, n)) for n in (1, 2))
    expected = candidate.predict_proba(ANCHORS)
    result = caba.gate(current, candidate, ANCHORS, budget=1e6)
    candidate.partial_fit(ANCHORS, np.zeros(len(ANCHORS), int))
    result.save("out")
    assert result.step == 1
    assert np.array_equal(caba.load("out").predict_proba(ANCHORS), expected)
    assert json.loads(Path("out/receipt.json").read_text())["subject"][0]["name"] == "model.skops"


def test_grafted_heads_must_still_agree_on_their_features():
    old, new = zoo.pair("new class in a head").current, zoo.pair("new class in a head").candidate
    current = caba.Head(old.weight, old.bias, classes=old.classes, features="encoder-1")
    with pytest.raises(caba.InputError, match="features are not those"):
        caba.gate(
            current, caba.Head(new.weight, new.bias, classes=new.classes, features="encoder-2"), ANCHORS
        )


def test_a_threshold_that_probabilities_do_not_show_is_refused():
    rows, labels = points(200, 3)
    current, candidate = (
        make_pipeline(FixedThresholdClassifier(LogisticRegression(), threshold=at)).fit(
            rows, labels == labels[0]
        )
        for at in (0.5, 0.001)
    )
    assert (current.predict(ANCHORS) != candidate.predict(ANCHORS)).mean() > 0.05
    with pytest.raises(caba.InputError, match="threshold"):
        caba.gate(current, candidate, ANCHORS)


def scaled_columns(rows, scales):
    return np.column_stack([rows[:, column] * scale for column, scale in scales.items()])


def test_preprocessing_that_differs_only_in_order_is_other_preprocessing():
    step = FunctionTransformer(scaled_columns, kw_args={"scales": {0: 1.0, 1: 2.0}})
    current = make_pipeline(step, LogisticRegression()).fit(*points(200, 3))
    candidate = deepcopy(current)
    candidate[0].kw_args = {"scales": {1: 2.0, 0: 1.0}}
    candidate[1].intercept_ += 1e-3
    result = caba.gate(current, candidate, ANCHORS)
    assert (path_of(result), result.step < 1) == ("mixture", True)
