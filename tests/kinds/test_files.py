"""Estimators' files, and what they are trusted to run."""

import pickle
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

import caba
from caba._models.stored import model_files
from tests.kinds import zoo
from tests.kinds.zoo import NAMES, by_class, divergences, points

ANCHORS = points(40, 3)[0]


@pytest.fixture(autouse=True)
def anchors():
    np.save("anchors.npy", ANCHORS)


def leave_a_mark(values):
    Path("mark").touch()
    return values


class Marking:
    def __reduce__(self):
        return leave_a_mark, (LogisticRegression().fit(*points(30, 1)),)


@pytest.mark.parametrize("name", ["model.pkl", "model.joblib", "model.skops"])
def test_a_file_runs_code_only_when_it_is_trusted(name, cli):
    if name.endswith("skops"):
        model = make_pipeline(FunctionTransformer(leave_a_mark), LogisticRegression()).fit(*points(30, 1))
        skops.io.dump(model, name)
        Path("mark").unlink()
    else:
        Path(name).write_bytes(pickle.dumps(Marking()))
    arguments = ["drift", name, name, "--anchors", "anchors.npy"]
    for run in (cli(*arguments), cli("init", name)):
        assert (run.status, "--trust-pickle" in run.err, name in run.err) == (2, True, True)
    assert not Path("mark").exists()
    assert cli(*arguments, "--trust-pickle").status == 0
    assert Path("mark").exists()


def test_a_store_never_trusts_its_own_pickles(cli):
    current, candidate = zoo.pair("own class").files()
    store = caba.Store.init(current, retention_only=True, trust_pickle=True)
    store.add_anchors(ANCHORS)
    store.propose(candidate)
    assert cli("verify").status == cli("export", "out").status == 0
    run = cli("verify", "--recompute")
    assert (run.status, "--trust-pickle" in run.err) == (2, True)
    contract = Path("caba.toml")
    contract.write_text(contract.read_text().replace("[retention]", "[retention]\ntrust_pickle = true"))
    assert cli("propose", candidate).status == 2


def test_what_ships_has_the_candidates_format():
    models = zoo.pair("one-versus-rest")
    joblib.dump(models.candidate, "candidate.joblib", compress=3)
    result = caba.gate(
        models.current, "candidate.joblib", ANCHORS, budget=0.001, trust_pickle=True, out="out"
    )
    assert np.array_equal(joblib.load("out/model.joblib").coef_, result.model.coef_)


@pytest.mark.parametrize(
    "model",
    [
        HistGradientBoostingClassifier(max_iter=3),
        KNeighborsClassifier(),
        CalibratedClassifierCV(LinearSVC(), cv=2),
        GridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2),
        lightgbm.LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_ordinary_classifiers_need_no_trust_and_keep_their_names(model):
    features, labels = points(90, 1)
    current = LogisticRegression().fit(features, NAMES[labels])
    result = caba.gate(current, model.fit(features, NAMES[labels]), ANCHORS, budget=0.1, out="out")
    found = divergences(by_class(current, ANCHORS), by_class(caba.load("out"), ANCHORS))
    assert result.worst_kl == pytest.approx(found.max())


def test_one_model_in_memory_always_has_one_digest():
    texts, labels = zoo.sentences(60, 1)
    model = zoo.router(texts, labels, max_features=50)
    first = model_files(model).files
    model.predict(texts)
    assert model_files(model).files == first != model_files(zoo.router(texts, labels)).files


def test_xgboost_stops_where_the_object_that_saved_it_would():
    features, labels = points(200, 1, classes=2, spread=3)
    model = xgboost.XGBClassifier(n_estimators=30, early_stopping_rounds=20, learning_rate=1, n_jobs=1)
    model.fit(features, labels, eval_set=[points(100, 2, classes=2, spread=3)], verbose=False)
    model.save_model("wrapped.ubj")
    bare = model.get_booster().copy()
    bare.save_model("bare.json")
    assert np.allclose(caba.load("wrapped.ubj").predict_proba(ANCHORS), model.predict_proba(ANCHORS))
    assert np.allclose(caba.load("bare.json").predict_proba(ANCHORS)[:, 1], bare.inplace_predict(ANCHORS))
    assert caba.drift("wrapped.ubj", "bare.json", ANCHORS).worst_kl > 0.01


def test_boosters_that_give_no_probabilities_are_refused():
    features, labels = points(60, 1)
    xgboost.XGBRegressor(n_estimators=1).fit(features, labels).save_model("regressor.json")
    ranker = lightgbm.train({"objective": "regression", "verbose": -1}, lightgbm.Dataset(features, labels), 1)
    for model in ("regressor.json", ranker):
        with pytest.raises(caba.InputError, match="gives no class probabilities"):
            caba.drift(model, model, ANCHORS)


@pytest.mark.parametrize("sort", ["forest", "xgboost", "lightgbm"])
def test_a_file_cut_short_or_missing_is_bad_input(sort, cli):
    current, candidate = zoo.pair(sort).files()
    candidate.write_bytes(candidate.read_bytes()[:2000])
    for damaged in (candidate, f"gone{candidate.suffix}"):
        run = cli("drift", current, damaged, "--anchors", "anchors.npy")
        assert (run.status, str(damaged) in run.err) == (2, True)


def test_a_lambda_is_measured_but_cannot_ship():
    current, candidate = (
        make_pipeline(FunctionTransformer(lambda x: 2 * x), LogisticRegression()).fit(*points(60, n))
        for n in (1, 2)
    )
    assert caba.drift(current, candidate, ANCHORS).worst_kl > 0
    with pytest.raises(caba.InputError, match="holds a lambda"):
        caba.gate(current, candidate, ANCHORS, out="out")
