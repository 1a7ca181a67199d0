import json

import numpy as np
import pytest
from scipy import stats

import caba
from caba._admission import betting, gaffke
from caba._admission.inversion import probability_not_positive
from caba._admission.power import least_pairs
from caba._admission.rules import BETTING, FILE_RULES, GAFFKE
from caba._admission.sample import Sample
from tests.utility.scores import at_most, tasks

ALL_RULES = [*FILE_RULES.values(), BETTING]
ALPHA = 0.9 * 0.05 * 6 / np.pi**2


def plain_gaffke(x, q):
    """The whole table of the quadratic recursion, an anti-diagonal at a time."""
    a, b = x[x > q] - q, np.append(q - x[x < q], 1 + q)
    table = np.zeros((len(a) + 1, len(b) + 1))
    table[0, 1:] = 1
    for diagonal in range(2, len(a) + len(b) + 1):
        i = np.arange(max(1, diagonal - len(b)), min(len(a), diagonal - 1) + 1)
        j = diagonal - i
        table[i, j] = (b[j - 1] * table[i - 1, j] + a[i - 1] * table[i, j - 1]) / (a[i - 1] + b[j - 1])
    return table[-1, -1]


def counted(wins, ties, losses):
    return Sample.of_outcomes(wins=wins, ties=ties, losses=losses)


@pytest.fixture
def values(shared):
    return json.loads((shared / "spec/admission-values.json").read_text())


def test_specified_points(values):
    assert betting.BETS.tolist() == values["conventions"]["bets"]
    assert betting.WEIGHTS.tolist() == values["conventions"]["weights"]
    names = {"paired_cp": "clopper-pearson", "hoeffding": "hoeffding", "empirical_bernstein": "bernstein"}
    for point in values["points"]:
        sample = counted(point["wins"], point["n"] - point["wins"] - point["losses"], point["losses"])
        level = point["level"]
        assert sample.mean == pytest.approx(point["mean"], abs=1e-12)
        for key, name in names.items():
            bounds = FILE_RULES[name].lower(sample, level / 2), -FILE_RULES[name].lower(-sample, level / 2)
            assert bounds == pytest.approx(point[key], abs=1e-9)
        assert GAFFKE.lower(sample, level) == pytest.approx(point["gaffke_lower"], abs=1e-9)
        for q, p in point["gaffke_p"].items():
            assert gaffke.p_value(sample, float(q)) == pytest.approx(p, rel=1e-9, abs=0)
        for q, e in point["betting_e"].items():
            assert np.exp(betting.log_e_value(sample, float(q))) == pytest.approx(e, rel=1e-9, abs=0)


def test_specified_real_values(values):
    for point in values["real_valued"]:
        sample, q = Sample.of(np.array(point["differences"])), point["q"]
        assert gaffke.p_value(sample, q) == pytest.approx(point["gaffke_p"], rel=1e-9)
        assert np.exp(betting.log_e_value(sample, q)) == pytest.approx(point["betting_e"], rel=1e-9)


def test_specified_feasibility(values):
    for row in values["feasibility_paper"]:
        account = caba.ErrorAccount(attempts=row["t"] - 1)
        level = account.levels("paper", comparisons=row["m"], protected=row["m"]).accept
        assert 2 * row["m"] * level == pytest.approx(row["alpha_t"], rel=1e-12)
        rules = caba.plan(protected=row["m"], disagreement=0, attempt=row["t"]).rules
        assert rules["bernstein"].least_pairs == row["empirical_bernstein_pairs"]
        for key, name in (("hoeffding", "hoeffding"), ("paired_cp", "clopper-pearson")):
            assert rules[name].least_pairs == row[f"{key}_pairs"]
            assert rules[name].least_episodes == row[f"{key}_episodes"]
    for row in values["feasibility_default"]:
        account = caba.ErrorAccount(attempts=30, unaccepted=row["k"])
        level = account.levels(comparisons=7, protected=6).accept
        assert level == pytest.approx(row["alpha"], rel=1e-12)
        assert least_pairs(GAFFKE, -0.05, level) == row["file_pairs"]
        assert least_pairs(BETTING, -0.05, level) == row["live_pairs"]


@pytest.mark.parametrize(
    ("rule", "comparisons", "attempt", "episodes"),
    [
        ("clopper-pearson", 3, 1, 117 * 6),
        ("hoeffding", 3, 1, 4229 * 6),
        ("clopper-pearson", 10, 8, 4440),
        ("hoeffding", 10, 8, 170_380),
        ("gaffke", 3, 1, 71 * 6),
        ("gaffke", 10, 8, 152 * 20),
    ],
)
def test_the_papers_figures_are_the_edge_of_acceptance(rule, comparisons, attempt, episodes):
    def judge(pairs):
        unchanged = tasks(**{f"t{n}": (0, pairs, 0) for n in range(comparisons)})
        return caba.compare(*unchanged, rule=rule, attempt=attempt)

    enough = judge(episodes // (2 * comparisons))
    assert (enough.verdict, enough.episodes) == ("accept", episodes)
    assert judge(episodes // (2 * comparisons) - 1).verdict == "defer"


def test_gaffke_matches_its_definition():
    random = np.random.default_rng(0)
    x = np.array([0.9, 0.4, 0.4, -0.3, 0.1, 0.7])
    means = random.dirichlet(np.ones(7), 400_000) @ np.append(x, -1)
    assert gaffke.p_value(Sample.of(x), 0.05) == pytest.approx((means <= 0.05).mean(), abs=0.003)


@pytest.mark.parametrize(("wins", "losses"), [(9, 2), (300, 250), (20_400, 20_000)])
def test_gaffke_at_zero_is_mcnemar(wins, losses):
    exact = stats.binomtest(wins, wins + losses, alternative="greater").pvalue
    assert gaffke.p_value(counted(wins, 1000, losses), 0.0) == pytest.approx(exact, rel=1e-9)


DRAWS = {
    "uniform": lambda random, n: random.uniform(-1, 1, n),
    "narrow": lambda random, n: random.normal(0, 10 ** random.uniform(-4, -1), n),
    "pass/fail": lambda random, n: random.choice([-1.0, 0, 1], n, p=random.dirichlet([1, 3, 1])),
    "spikes": lambda random, n: np.where(random.random(n) < 0.05, random.uniform(-1, 1, n), 1e-9),
    "skewed": lambda random, n: 2 * random.beta(5, 0.3, n) - 1,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_fast_routes_match_the_recursion_and_err_upwards(kind):
    random = np.random.default_rng(1)
    for _ in range(30):
        x = DRAWS[kind](random, random.integers(20, 500))
        q = float(np.clip(x.mean() - random.choice([0.002, 0.02, 0.1, 0.4, -0.02]), -0.99, 0.99))
        exact = plain_gaffke(x, q)
        if exact < 0.99:
            weights = np.append(x, -1) - q
            for p in (
                gaffke.p_value(Sample.of(x), q),
                probability_not_positive(weights, np.ones(len(weights))),
            ):
                assert exact * (1 - 1e-11) <= p <= exact * (1 + 1e-8)
        else:
            assert exact * (1 - 1e-11) <= gaffke.p_value(Sample.of(x), q) <= 1


def test_an_integral_cut_short_still_errs_upwards(monkeypatch):
    monkeypatch.setattr("caba._admission.inversion._DIGITS", 2.0)
    random, excess = np.random.default_rng(2), []
    for _ in range(200):
        x = random.uniform(-0.5, 1, random.integers(3, 30))
        excess.append(
            probability_not_positive(np.append(x, -1), np.ones(len(x) + 1)) / plain_gaffke(x, 0) - 1
        )
    assert min(excess) >= 0
    assert max(excess) > 0.01


def test_the_ends_of_the_range_err_upwards():
    spread = np.linspace(-0.01, 0.01, 5000)
    assert 0 < gaffke.p_value(Sample.of(spread + 0.9), 0.0) < 1e-300
    assert gaffke.p_value(Sample.of(spread - 0.005), 0.005) == 1
    assert gaffke.p_value(Sample.of(spread * 1e-9), 0.0) == 1


def test_inversion_at_a_million_pairs():
    # Two gamma variables: the probability is a beta distribution's.
    p = probability_not_positive(np.array([0.3, -0.7]), np.array([701_500.0, 300_000.0]))
    assert p == pytest.approx(stats.beta(701_500, 300_000).cdf(0.7), rel=1e-8)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("rule", [GAFFKE, BETTING], ids=lambda rule: rule.name)
def test_a_bound_is_the_last_threshold_that_passes(rule, kind):
    random = np.random.default_rng(3)
    for size in (1, 2, 10, 300, 5000):
        sample, level = Sample.of(DRAWS[kind](random, size)), 10 ** random.uniform(-7, -1)
        bound = rule.lower(sample, level)
        assert bound == -1 or rule.passes(sample, bound, level)
        assert not rule.passes(sample, bound + 1e-8, level)


@pytest.mark.parametrize("rule", ALL_RULES, ids=lambda rule: rule.name)
def test_no_pairs_show_nothing(rule):
    assert not rule.passes(Sample.of(np.array([])), -0.9, 0.2)


@pytest.mark.parametrize("rule", ALL_RULES, ids=lambda rule: rule.name)
@pytest.mark.parametrize(("size", "q"), [(8, -0.5), (25, 0.0), (40, 0.2), (71, -0.05)])
def test_level_by_enumeration(rule, size, q):
    every = np.array([(w, size - w - v, v) for w in range(size + 1) for v in range(size + 1 - w)])
    passing = every[[rule.passes(counted(*counts), q, ALPHA) for counts in every]]
    laws = [((d + q) / 2, 1 - d, (d - q) / 2) for d in np.linspace(abs(q), 1, 41)]
    worst = max(stats.multinomial.pmf(passing, size, law).sum() if len(passing) else 0 for law in laws)
    assert worst <= ALPHA
    if rule is GAFFKE:
        assert worst > ALPHA / 2


@pytest.mark.parametrize(
    ("draw", "mean", "size"),
    [
        (lambda random, n: random.uniform(-1, 1, n), 0.0, 30),
        (lambda random, n: random.uniform(-1, 1, n), 0.0, 200),
        (lambda random, n: 2 * random.beta(0.3, 0.2, n) - 1, 0.2, 60),
        (lambda random, n: np.where(random.random(n) < 0.05, -1, random.uniform(0, 0.1, n)), -0.0025, 70),
    ],
)
def test_level_by_simulation(draw, mean, size):
    random, trials = np.random.default_rng(4), 2500
    passes = sum(GAFFKE.passes(Sample.of(draw(random, size)), mean, ALPHA) for _ in range(trials))
    assert 0 < passes <= at_most(ALPHA, trials)
