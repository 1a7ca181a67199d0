"""`caba.bounds` on whole models. Their drift is searched through their own libraries."""

import math
import re
import runpy
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import rel_entr
from scipy.stats import beta
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler

import caba
from caba._retention.domain import Domain
from tests.bounds.plain import generators, kl, largest

SQUARE = Domain.box(-np.ones(2), np.ones(2))
NAMES = np.array(["ant", "bee", "cat"])
CURRENT = caba.Head([[2.0, 0.0], [0.0, 2.0], [0.0, 0.0]], [0.0, 0.0, 0.5])
CANDIDATE = caba.Head([[3.5, 0.5], [0.0, 1.5], [0.0, 0.0]], [0.2, 0.0, 0.5])


def square(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 2))


def apart(old, new):
    return lambda rows: rel_entr(old.predict_proba(rows), new.predict_proba(rows)).sum(axis=1)


def assert_proved(found, drift):
    worst = largest(drift, SQUARE, np.random.default_rng(1))
    for name in ("anchor-free", "coverage"):
        assert (found[name].basis, worst <= found[name].value) == ("proved", True)
    assert found.uniform_kl == min(found["anchor-free"].value, found["coverage"].value)


@settings(max_examples=40)
@given(generators, st.sampled_from([0.5, 1.0, 3.0]), st.integers(1, 300))
def test_no_input_drifts_more_than_a_heads_certificate(rng, temperature, count):
    weight, bias, order = 2 * rng.normal(size=(3, 2)), rng.normal(size=3), rng.permutation(3)
    moved, shifted = rng.normal(weight, 0.3), rng.normal(bias, 0.3)
    old, new = (
        caba.Head(weight, bias, classes=NAMES),
        caba.Head(moved[order], shifted[order], classes=NAMES[order]),
    )

    def drift(rows):
        return kl((rows @ weight.T + bias) / temperature, (rows @ moved.T + shifted) / temperature)

    anchors = rng.uniform(-1, 1, (count, 2))
    found = caba.bounds(old, new, anchors, box=(-1, 1), temperature=temperature)
    assert_proved(found, drift)
    facts = found["coverage"].facts
    norms = [np.linalg.norm(each, 2) for each in (weight, moved, moved - weight)]
    nine = (norms[0] + norms[1]) * (norms[2] * math.sqrt(2) + np.linalg.norm(shifted - bias)) / 2
    assert facts["lipschitz"] == pytest.approx(nine / temperature**2)
    assert drift(anchors).max() <= facts["epsilon"] == pytest.approx(drift(anchors).max(), abs=1e-9)
    assert found["coverage"].value == pytest.approx(facts["epsilon"] + facts["lipschitz"] * facts["rho"])


def fitted(model, seed, classes=3):
    rows = square(80, seed)
    labels = (rows @ [[1, 0, -1], [0, 1, -1]] + square(80, seed + 9)[:, :1] * [1, 0, 0])[:, :classes].argmax(
        1
    )
    return deepcopy(model).fit(rows, NAMES[labels])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        make_pipeline(MinMaxScaler(), MLPClassifier((4,), "tanh", max_iter=20, random_state=0)),
        MLPClassifier((4, 3), max_iter=20, learning_rate_init=0.05, random_state=0),
    ],
    ids=["logistic", "scaled perceptron", "deeper perceptron"],
)
def test_nor_more_than_an_estimators(model, classes):
    old, new = fitted(model, 1, classes), fitted(model, 2, classes)
    assert_proved(caba.bounds(old, new, square(200), box=(-1, 1)), apart(old, new))


def perceptron(seed, middle):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2, 4), middle, torch.nn.Linear(4, 3)).eval()


@pytest.mark.parametrize("middle", [torch.nn.ReLU(), torch.nn.GELU(), torch.nn.Dropout()], ids=repr)
def test_nor_more_than_a_torch_perceptrons(middle):
    old, new, anchors = perceptron(0, middle), perceptron(1, middle), np.float32(square(200))
    result = caba.gate(old, new, anchors, budget=0.01)

    def drift(rows):
        return kl(*(np.float64(m(torch.tensor(np.float32(rows))).detach()) for m in (old, result.model)))

    assert_proved(caba.bounds(old, result, anchors, box=(-1, 1)), drift)


class Steeper(torch.nn.ReLU):
    """It agrees with its parent on every anchor."""

    def forward(self, values):
        return super().forward(values) + 1e6 * super().forward(values - 50)


@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (lambda seed: perceptron(seed, torch.nn.LayerNorm(4)), "a LayerNorm"),
        (lambda seed: perceptron(seed, Steeper()), "a Steeper"),
        (lambda seed: fitted(SGDClassifier("log_loss", alpha=1, random_state=0), seed), "a SGDClassifier"),
        (
            lambda seed: fitted(make_pipeline(PolynomialFeatures(), LogisticRegression()), seed),
            "a Polynomial",
        ),
    ],
)
def test_an_unknown_layer_means_no_certificate(make, layer):
    found = caba.bounds(make(1), make(2), np.float32(square(30)), box=(-1, 1))
    assert (found.uniform_kl, found["coverage"].basis, found["horizon"].basis) == (None, "none", "none")
    assert layer in found["coverage"].statement


def test_a_mixture_is_bounded_everywhere_and_a_distilled_one_is_not():
    old, new = (fitted(RandomForestClassifier(3, random_state=0), seed) for seed in (1, 2))
    result = caba.gate(old, new, square(50), budget=0.4)
    found = caba.bounds(old, result, square(50))
    assert found.uniform_kl == pytest.approx(-math.log(1 - result.step))
    assert 0.99 * found.uniform_kl < apart(old, result.model)(square(5000, 1)).max() <= found.uniform_kl

    old, new = (fitted(make_pipeline(StandardScaler(), LogisticRegression()), seed) for seed in (1, 2))
    student = caba.gate(old, new, square(50), budget=0.01, max_parts=1, distil=square(50, 1))
    assert (student.path, caba.bounds(old, student, square(50)).uniform_kl) == ("distilled-mixture", None)


def test_without_a_declared_domain_nothing_is_called_proved():
    found = caba.bounds(CURRENT, CANDIDATE, square(200))
    assert (found.uniform_kl, found.share) == (None, None)
    assert {bound.basis for bound in found.bounds} == {"diagnostic", "none"}


def test_in_many_dimensions_the_anchors_prove_nothing_and_it_says_so():
    rng = np.random.default_rng(0)
    old, anchors = caba.Head(rng.normal(size=(3, 40)), np.zeros(3)), rng.uniform(-1, 1, (100, 40))
    found = caba.bounds(old, caba.Head(rng.normal(old.weight, 0.2), old.bias), anchors, box=(-1, 1))
    assert all(found[name].vacuous for name in ("anchor-free", "coverage", "anchors-needed", "horizon"))


def test_quantised_anchors_pay_for_how_far_they_moved(cli):
    side = np.linspace(-1, 1, 60)
    np.save("grid.npy", rows := np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2))
    eta = cli("anchors", "quantise", "grid.npy", "--out", "small.npz", "--json").json["eta"]
    with np.load("small.npz") as small:
        held = small["quantised_features"] * small["scale"].reshape(-1, 1)
        assert small["quantised_features"].dtype == np.int8
    assert eta == pytest.approx(np.linalg.norm(held - rows, axis=1).max())

    result = caba.gate(CURRENT, CANDIDATE, "small.npz")
    found = caba.bounds(CURRENT, result, "small.npz", box=(-1, 1), fresh_anchors=True)
    assert_proved(found, apart(CURRENT, result.model))
    assert found.share is None
    declared = caba.bounds(CURRENT, result, "small.npz", box=(-1, 1), coverage=0.001)["coverage"]
    assert declared.value == pytest.approx(result.worst_kl + declared.facts["lipschitz"] * (0.001 + eta))
    assert "within 0.001 of an anchor" in declared.assumptions[-1]


def test_the_share_over_budget_is_rarely_understated_though_the_anchors_chose_the_step():
    population, understated = square(20_000, 999), 0
    for seed in range(60):
        anchors = square(40, seed)
        result = caba.gate(CURRENT, CANDIDATE, anchors, grid=0.25, budget=0.08)
        share = caba.bounds(CURRENT, result, anchors, fresh_anchors=True, delta=0.2).share
        assert share == pytest.approx(1 - (0.2 / 4) ** (1 / 40))
        understated += (apart(CURRENT, result.model)(population) > 0.08).mean() > share
    assert understated <= 0.2 * 60


def test_spared_anchors_and_a_sample_are_counted():
    anchors, sample = square(300), square(500, 1)
    result = caba.gate(CURRENT, CANDIDATE, anchors, quantile=0.8)
    spared, over = ((apart(CURRENT, result.model)(rows) > 0.05).sum() for rows in (anchors, sample))
    assert min(spared, over) > 0
    fresh = caba.bounds(CURRENT, result, anchors, fresh_anchors=True)
    assert fresh.share == pytest.approx(beta.ppf(1 - 0.05 / 20, spared + 1, 300 - spared))
    sampled = caba.bounds(CURRENT, result, anchors, sample=sample)
    assert sampled.share == pytest.approx(beta.ppf(0.95, over + 1, 500 - over))
    assert "Not estimated" in caba.bounds(CURRENT, result, anchors)["share"].statement


@pytest.mark.parametrize("grid", [0.02, 0.15, 0.3])
@pytest.mark.parametrize(
    "model",
    [LogisticRegression(C=9), make_pipeline(StandardScaler(), LogisticRegression())],
    ids=["line", "mix"],
)
def test_the_best_step_is_within_the_grid_bound_and_a_continuous_gate_finds_it(model, grid):
    old, new, anchors = fitted(model, 1), fitted(model, 2), square(100)
    before, after = old.predict_proba(anchors), new.predict_proba(anchors)

    def worst(step):
        if hasattr(model, "steps"):
            return rel_entr(before, (1 - step) * before + step * after).sum(axis=1).max()
        return kl(np.log(before), (1 - step) * np.log(before) + step * np.log(after)).max()

    budget = worst(1) / 4
    best, result = (
        brentq(lambda s: worst(s) - budget, 0, 1),
        caba.gate(old, new, anchors, budget=budget, grid=grid),
    )
    lost = caba.bounds(old, result, anchors)["grid"]
    assert (lost.basis, lost.value) == ("proved", pytest.approx(grid))
    assert result.step <= best <= result.step + lost.value
    assert caba.gate(old, new, anchors, budget=budget, continuous=True).step == pytest.approx(best, abs=1e-4)


def test_a_path_that_is_not_proved_monotone_has_no_grid_bound():
    old, new = (fitted(SGDClassifier("log_loss", alpha=0.01, random_state=0), seed) for seed in (1, 2))
    result = caba.gate(old, new, square(50), budget=0.005)
    assert (0 < result.step < 1, caba.bounds(old, result, square(50))["grid"].basis) == (True, "none")
    with pytest.raises(caba.InputError, match="not proved to grow"):
        caba.gate(old, new, square(50), continuous=True)


@pytest.fixture
def shipped(cli):
    for name, head in (("old", CURRENT), ("new", CANDIDATE)):
        np.savez(name, weight=head.weight, bias=head.bias)
    pd.DataFrame(square(2000), columns=["x", "y"]).to_csv("anchors.csv", index=False)
    np.save("other.npy", square(100, 1))
    cli("gate", "old.npz", "new.npz", "--anchors", "anchors.csv", "--out", "out")
    return ["bounds", "old.npz", "out", "--anchors", "anchors.csv"]


def test_the_command_prints_each_bound_with_its_assumptions(cli, shipped):
    options = ["--box", "-1,-1", "1,1", "--fresh-anchors", "--horizon", 100]
    found, shown = cli(*shipped, *options, "--json").json, " ".join(cli(*shipped, *options).out.split())
    assert found["uniform_kl"] >= largest(apart(CURRENT, caba.load("out")), SQUARE, np.random.default_rng(0))
    assert (found["bounds"]["horizon"]["value"], "Vacuous. Over 100 decisions" in shown) == (1, True)
    assert all(each in shown for bound in found["bounds"].values() for each in bound["assumptions"])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--box", 0, 1], "anchors lie outside"),
        (["--radius", 1], "They reach 1.39"),
        (["--box", 1, -1], "low end below"),
        (["--box", "0,0,0", 1], "each of 2 features"),
        (["--box", "low", 1], "not a valid float"),
        (["--box", -1, 1, "--radius", 2], "not both"),
        (["--radius", "nan"], "positive distance"),
        (["--coverage", 0.1], "needs the inputs' domain"),
        (["--delta", 0.95], "such as 0.05"),
        (["--horizon", 0], "from 1"),
        (["--budget", 1], "receipt fixes the budget"),
        (["--sample", "anchors.csv"], "are anchors"),
        (["--anchors", "other.npy"], "not the anchors in the receipt"),
    ],
)
def test_a_false_or_senseless_premise_is_refused(cli, shipped, more, cause):
    run = cli(*shipped, *more)
    assert (run.status, cause in " ".join(run.err.split())) == (2, True), run.err


def test_the_models_must_be_those_of_the_receipt(cli, shipped):
    assert "Give that very model" in cli("bounds", "new.npz", *shipped[2:]).err
    Path("out/model.npz").write_bytes(Path("new.npz").read_bytes())
    assert cli(*shipped).status == 5
    with pytest.raises(caba.InputError, match="nothing shipped"):
        caba.bounds(CURRENT, caba.gate(CURRENT, CANDIDATE, square(9), budget=0), square(9))


@pytest.fixture
def store():
    store = caba.Store.init(CURRENT, retention_only=True, budget=0.01)
    store.add_anchors(square(500))
    return store


def test_a_stores_history_bounds_the_return_since_its_first_version(store, cli):
    models, each = [CURRENT], []
    for week in range(3):
        store.propose(CANDIDATE)
        store.export(f"week{week}")
        models.append(caba.load(f"week{week}"))
        assert_proved(found := store.bounds(box=(-1, 1)), apart(*models[-2:]))
        each.append(found["horizon"].value)

    def moved(rows):
        return np.abs(models[-1].predict_proba(rows) - CURRENT.predict_proba(rows)).sum(axis=1) / 2

    history = cli("bounds", "--box", -1, 1, "--json").json["bounds"]["history"]
    assert history["facts"]["summed"] == pytest.approx(sum(each))
    assert max(each) < largest(moved, SQUARE, np.random.default_rng(0)) <= history["value"] < 1
    store.rollback("v1")
    assert store.bounds(box=(-1, 1))["history"].value == pytest.approx(each[0])
    assert store.bounds("v3")["history"].basis == "none"


def test_a_store_knows_which_anchors_were_fresh_and_scores_one_sample(store, cli):
    assert cli("bounds").status == 2
    store.propose(CANDIDATE)
    store.propose(CANDIDATE)
    assert store.bounds("v1").share == pytest.approx(1 - (0.05 / 20) ** (1 / 500))
    assert store.bounds("v2").share is None

    for version in ("v1", "v2"):
        store.export(version, version)
    over = (apart(caba.load("v1"), caba.load("v2"))(square(400, 1)) > 0.01).sum()
    expected = pytest.approx(beta.ppf(0.95, over + 1, 400 - over))
    assert store.bounds(sample=square(400, 1)).share == expected == store.bounds().share
    for version, rows, cause in (
        ("v2", square(400, 2), "has had its sample"),
        ("v1", square(400, 1), "scored before"),
        ("v1", square(9), "are anchors"),
    ):
        with pytest.raises(caba.InputError, match=cause):
            store.bounds(version, sample=rows)
    assert cli("verify", "--recompute").status == 0


def test_a_frequent_input_over_budget_is_not_counted_as_a_rare_one():
    store, contract = caba.Store.init(CURRENT, retention_only=True), Path("caba.toml")
    contract.write_text(contract.read_text().replace("[retention]", "[retention]\nviolations = 1"))
    store.add_anchors(np.vstack([square(300) / 9, np.full((300, 2), [0.9, 0.9])]))
    assert store.propose(CANDIDATE).step == 1
    assert store.bounds().share is None


def test_the_worked_example_is_not_vacuous(capsys):
    found = runpy.run_path(Path(__file__).parents[2] / "examples" / "certificate.py")["found"]
    worst = float(re.findall(r"other inputs: (\S+)", capsys.readouterr().out)[0])
    assert worst < found.uniform_kl < 0.05
    assert found.uniform_kl == found["coverage"].value
    assert not any(bound.vacuous for bound in found.bounds)
