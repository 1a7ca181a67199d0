import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caba import InputError
from caba._retention.contracts import Limit
from caba._retention.grid import grid_steps
from caba._retention.rules import Rule
from caba._retention.scores import Peak, Scores
from caba._retention.search import Search


def search(table, probe, budget, allowance, count):
    return Search(probe, [Limit(Rule(), budget, allowance, count)], count).down(list(table))


class TableProbe:
    """Answers from a table of step → anchor → positions, and counts the anchors that it scores."""

    def __init__(self, table, batch=2):
        self.table, self.batch, self.cost = table, batch, 0

    def __call__(self, step, anchors):
        for start in range(0, len(anchors), self.batch):
            own = anchors[start : start + self.batch]
            rows = [self.table[step][anchor] for anchor in own]
            self.cost += len(own)
            kl = np.concatenate(rows)
            yield Scores(own, np.array([len(row) for row in rows]), kl, kl > 1)

    def revisit(self, step, peak):
        self.cost += 1
        return Peak(peak.anchor, peak.position, self.table[step][peak.anchor][peak.position])


@st.composite
def curves(draw):
    """No relation at all between one step and the next."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    counts = draw(st.lists(st.integers(1, 4), max_size=30))
    bad = draw(st.sampled_from([0.0, 0.01, 0.05, 0.3]))
    values, chances = [0.0, 0.5, 0.9, 0.95, 1.0, 2.0, np.inf, np.nan], [(1 - bad) / 3] * 3 + [bad / 5] * 5
    steps = grid_steps(grid=draw(st.sampled_from([1, 0.3, 0.1, 0.05])))
    return {step: [rng.choice(values, count, p=chances) for count in counts] for step in steps}, len(counts)


@given(curves(), st.integers(1, 8))
def test_the_answer_is_that_of_exhaustive_search(drawn, batch):
    table, count = drawn
    passing = [step for step, rows in table.items() if all(kl + 0.1 <= 1 for row in rows for kl in row)]

    outcome = search(table, TableProbe(table, batch), 1.0, 0.1, count)

    assert outcome.step == max(passing, default=0)
    assert list(outcome.witnesses) == [step for step in table if step > outcome.step]
    for step, witness in outcome.witnesses.items():
        np.testing.assert_equal(witness.kl, table[step][witness.anchor][witness.position])
        assert not witness.kl + 0.1 <= 1
    if outcome.step:
        assert outcome.scores.kl.tolist() == [kl for row in table[outcome.step] for kl in row]


@pytest.mark.parametrize("seed", range(5))
def test_a_rising_curve_costs_at_most_two_passes(seed):
    slopes = np.random.default_rng(seed).exponential(size=500)
    table = {step: (slopes * step**2)[:, None] for step in grid_steps(grid=0.01)}
    probe = TableProbe(table, batch=8)

    outcome = search(table, probe, 0.05, 0, 500)

    assert outcome.step == np.floor(100 * np.sqrt(0.05 / slopes.max())) / 100
    assert probe.cost <= 2 * 500 + 2 * len(table)


def test_a_probe_that_skips_an_anchor_cannot_cause_an_accept():
    class Skipping(TableProbe):
        def __call__(self, step, anchors):
            return super().__call__(step, anchors[:-1])

    table = {1.0: [np.zeros(1), np.zeros(1), np.ones(1)]}
    with pytest.raises(RuntimeError, match="every anchor"):
        search(table, Skipping(table), 0.5, 0, 3)


def test_peaks_put_nan_first_and_break_ties_by_order():
    scores = Scores(np.arange(4), np.array([2, 1, 2, 1]), np.array([0, 3, 3, 1, np.nan, np.inf]), np.zeros(6))
    assert [(peak.anchor, peak.position) for peak in scores.peaks(3)] == [(2, 1), (3, 0), (0, 1)]


def test_steps_are_built_from_integers():
    assert grid_steps(grid=0.05) == [k / 20 for k in range(20, 0, -1)]
    assert grid_steps(grid=0.3) == [1, 0.9, 0.6, 0.3]
    assert grid_steps(grid=1 / 3) == [1, 2 / 3, 1 / 3]
    assert grid_steps(grid=0.1, min_step=0.7) == [1, 0.9, 0.8, 0.7]


@pytest.mark.parametrize(("grid", "min_step"), [(0, 0), (1e-9, 0), (2, 0), (np.nan, 0), (0.1, -1), (0.1, 2)])
def test_a_senseless_grid_is_refused(grid, min_step):
    with pytest.raises(InputError):
        grid_steps(grid=grid, min_step=min_step)
