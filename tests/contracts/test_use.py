import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from scipy.optimize import brentq

import caba
from tests.contracts.plain import CONTRACTS, DIVERGENCES, figure

CLASSES = ["ant", "bee", "cat"]


@pytest.fixture
def case():
    """A poor head, a better one, and labelled anchors with two tags."""
    rng = np.random.default_rng(1)
    truth, rows = 2 * rng.normal(size=(3, 4)), rng.normal(size=(60, 4))
    old, new, labels = truth + 0.6 * rng.normal(size=truth.shape), truth, (rows @ truth.T).argmax(1)
    for name, weight in (("old", old), ("new", new)):
        np.savez(name, weight=weight, bias=np.zeros(3), classes=CLASSES)
    tags = ["safety" if n % 3 == 0 else "chat" for n in range(60)]
    frame = pl.DataFrame(rows).with_columns(label=pl.Series(np.array(CLASSES)[labels]), tag=pl.Series(tags))
    frame.write_csv("anchors.csv")

    def plain(weight, contract="worst-position", divergence="forward-kl", among=range(60), start=old):
        anchors = [[(start @ rows[n], weight @ rows[n], labels[n])] for n in among]
        return figure(contract, divergence, anchors, **CONTRACTS[contract])

    files = ["old.npz", "new.npz", "anchors.csv"]
    gate = ["gate", *files[:2], "--anchors", files[2], "--out", "out"]
    return SimpleNamespace(**locals())


def flags(contract):
    return ["--contract", contract, *(x for k, v in CONTRACTS[contract].items() for x in (f"--{k}", v))]


@pytest.mark.parametrize("contract", CONTRACTS)
def test_the_receipt_names_the_contract_and_has_the_figure_of_what_shipped(cli, case, contract):
    run = cli(*case.gate, *flags(contract), "--divergence", "reverse-kl", "--trace")

    assert run.status == 0
    record = caba.verify("out").receipt["predicate"]
    assert (record["contract"]["name"], record["contract"]["divergence"]) == (contract, "reverse-kl")
    (budget,) = record["budgets"]
    assert budget["score"] == pytest.approx(
        case.plain(np.load("out/model.npz")["weight"], contract, "reverse-kl")
    )
    assert f"is {budget['score']:.3g}" in run.out
    assert f"{budget['score']:.3g}" in cli("report", "out", "--markdown").out
    whole = cli("drift", *case.gate[1:5], *flags(contract), "--json").json
    assert whole["score"] == pytest.approx(case.plain(case.new, contract))
    assert whole["tag_scores"]["safety"] == pytest.approx(
        case.plain(case.new, contract, among=range(0, 60, 3))
    )


def test_corrections_are_shown_beside_breakages_and_can_be_free(cli, case):
    was, is_now = ((case.rows @ weight.T).argmax(1) == case.labels for weight in (case.old, case.new))
    fixed, broken = (is_now & ~was).sum(), (was & ~is_now).sum()
    assert fixed > broken
    assert f"{fixed} fixed, {broken} broken" in cli("drift", *case.gate[1:5]).out
    assert caba.gate(*case.files, contract="free-corrections").step > caba.gate(*case.files).step
    assert caba.drift(*case.files[:2], case.rows).fixed is None


def test_a_tag_has_its_own_budget(cli, case):
    run = cli(*case.gate, "--budget", 5, "--tag-budget", "safety=0.01", "--json").json
    fits = [
        k / 20
        for k in range(1, 21)
        if case.plain(case.old + k / 20 * (case.new - case.old), among=range(0, 60, 3)) <= 0.01
    ]
    assert run["step"] == max(fits) < 1
    assert "for the tag 'safety'" in run["reason"]
    assert "safety" in cli("report", "out", "--markdown").out


@pytest.mark.parametrize("contract", ["worst-position", "quantile", "mean"])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_a_continuous_step_is_the_root_of_the_curve(case, contract, divergence):
    def excess(step):
        return case.plain(case.old + step * (case.new - case.old), contract, divergence) - 0.004

    result = caba.gate(
        *case.files,
        budget=0.004,
        divergence=divergence,
        continuous=True,
        contract=contract,
        out="out",
        **CONTRACTS[contract],
    )

    assert result.step == pytest.approx(brentq(excess, 0, 1), abs=2e-6 + 10 * result.allowance)
    assert case.plain(result.model.weight, contract, divergence) <= 0.004
    assert caba.verify("out").verdict == "accept"


def test_a_continuous_step_is_confirmed_on_the_rounded_weights(case):
    old, new = (caba.Head(np.float16(w), np.zeros(3, np.float16)) for w in (case.old, case.new))
    result = caba.gate(old, new, case.rows, continuous=True)
    shipped = case.plain(np.float64(result.model.weight), start=np.float64(old.weight))
    assert result.model.weight.dtype == np.float16
    assert shipped == pytest.approx(result.worst_kl)
    assert shipped <= 0.05
    assert result.step >= caba.gate(old, new, case.rows).step


@pytest.mark.parametrize("settings", [{"min_step": 0.9}, {"budget": 0}])
def test_a_continuous_gate_can_reject(case, settings):
    assert not caba.gate(*case.files, continuous=True, out="out", **settings)
    assert caba.verify("out").verdict == "reject"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--tag-budget", "saftey=0.01"], "'chat', 'safety'"),
        (["--tag-budget", "safety"], "safety=0.01"),
        (["--tag-budget", "safety=nan"], "finite"),
        (["--violations", 60], "any update would pass"),
        (["--violations", 20, "--tag-budget", "safety=0.01"], "covers only 20"),
        (["--violations", -1], "from 0"),
        (["--quantile", 99], "such as 0.99"),
        (["--contract", "quantile"], "needs its number"),
        (["--contract", "mean", "--violations", 1], "Drop one"),
        (["--contract", "exact-match", "--budget", 5], "never above 1"),
        (["--divergence", "total-variation", "--budget", 1], "any update would pass"),
        (["--contract", "bits", "--continuous"], "not monotone"),
        (["--divergence", "euclidean"], "Choose from: forward-kl"),
    ],
)
def test_terms_that_would_protect_nothing_or_make_no_sense_are_refused(cli, case, given, message):
    run = cli(*case.gate, *given)
    assert (run.status, Path("out").exists()) == (2, False)
    assert message in run.err


def test_a_contract_that_reads_labels_needs_them_to_be_classes(case):
    with pytest.raises(caba.InputError, match="no anchor has a right answer"):
        caba.gate(*case.files[:2], case.rows, contract="free-corrections")
    numbered = case.frame.with_columns(label=pl.Series(case.labels))
    with pytest.raises(caba.InputError, match="anchor '0' is not one of the model's classes"):
        caba.gate(*case.files[:2], numbered, contract="bits")
    assert caba.gate(*case.files[:2], numbered).drift.fixed is None


@pytest.mark.parametrize(
    "forge",
    [
        lambda record: record["budgets"].pop(),
        lambda record: record["budgets"][1].update(budget=5),
        lambda record: record["budgets"][1].update(score=0.02),
        lambda record: record["budgets"][0].update(allowance=-1),
        lambda record: record["witnesses"][0].update(score=0.001),
        lambda record: record["witnesses"][0].update(tag="another"),
        lambda record: record["contract"].update(quantile=0.5),
        lambda record: record["measurement"].update(worst_kl="NaN"),
    ],
)
def test_a_receipt_whose_figures_deny_its_verdict_fails(cli, case, forge):
    statement = caba.gate(*case.files, quantile=0.8, tag_budgets={"safety": 0.01}, out="out").receipt
    forge(statement["predicate"])
    Path("out/receipt.json").write_text(json.dumps(statement))
    assert cli("verify", "out").status == 5


def set_terms(text):
    contract = Path("caba.toml")
    contract.write_text(contract.read_text().replace("[retention]\n", f"[retention]\n{text}\n"))


@pytest.mark.parametrize("contract", ["violations", "mean", "bits", "free-corrections"])
def test_a_store_decides_under_the_contract_in_its_file(cli, case, contract):
    store = caba.Store.init("old.npz", retention_only=True)
    store.add_anchors("anchors.csv")
    numbers = "".join(f"\n{name} = {value}" for name, value in CONTRACTS[contract].items())
    set_terms(
        f'contract = "{contract}"\ndivergence = "jensen-shannon"\ntag_budgets = {{ safety = 0.002 }}{numbers}'
    )
    terms = {"divergence": "jensen-shannon", "tag_budgets": {"safety": 0.002}, **CONTRACTS[contract]}
    alone = caba.gate(*case.files, contract=contract, **terms)

    first, second = store.propose("new.npz"), cli("propose", "new.npz")

    assert (first.step, first.contract.name) == (alone.step, contract)
    assert [(b.reference, b.tag, b.budget) for b in first.budgets] == [
        (None, None, 0.05),
        (None, "safety", 0.002),
        ("v0", None, 0.5),
        ("v0", "safety", 0.02),
    ]
    assert second.status in {0, 3}
    assert [
        cli(*c).status for c in (["verify", "--recompute"], ["status"], ["report", "--out", "r.html"])
    ] == [0] * 3
    assert contract in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('contract = "median"', "No contract is named 'median'"),
        ("contract = 3", "text in quotes"),
        ("quantile = 0.9\nviolations = 1", "Drop one"),
        ('violations = "three"', "whole number"),
        ('tag_budgets = { safety = "low" }', "tag_budgets"),
        ("tag_budgets = { saftey = 0.01 }", "no anchor has"),
    ],
)
@pytest.mark.usefixtures("case")
def test_a_mistake_in_the_file_is_named(cli, text, message):
    caba.Store.init("old.npz", retention_only=True).add_anchors("anchors.csv")
    set_terms(text)
    run = cli("propose", "new.npz")
    assert run.status == 2
    assert message in run.err
