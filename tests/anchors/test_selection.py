from itertools import combinations

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import chisquare

import caba
from caba._anchors import coverage, embedding
from caba._anchors.selection import select
from caba._anchors.sets import concatenate, read_anchors, subset


def points(count, width=3, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width))


def plain_greedy(rows, count, chosen):
    chosen = list(chosen) or [cdist(rows, rows.mean(axis=0, keepdims=True)).argmin()]
    while len(chosen) < count:
        chosen.append(cdist(rows, rows[chosen]).min(axis=1).argmax())
    return sorted(chosen), cdist(rows, rows[chosen]).min(axis=1).max()


def test_a_reservoir_is_uniform():
    anchors = read_anchors(points(20))
    kept = np.concatenate([select(anchors, 5, seed=seed).kept for seed in range(1000)])
    assert chisquare(np.bincount(kept, minlength=20)).pvalue > 0.01


def test_a_reservoir_filled_week_by_week_equals_one_filled_at_once():
    weeks = [(f"{week}/", read_anchors(points(30, seed=week))) for week in range(5)]
    held = read_anchors([])
    for week in weeks:
        held = concatenate([("", held), week])
        held = subset(held, select(held, 12).kept)
    whole = concatenate(weeks)
    assert held.ids == subset(whole, select(whole, 12).kept).ids


@pytest.mark.parametrize("shortlist", [1, 16, 512])
@pytest.mark.parametrize("pinned", [[], [7, 300]])
def test_coverage_is_the_plain_greedy_choice(monkeypatch, shortlist, pinned):
    monkeypatch.setattr(coverage, "_SHORTLIST", shortlist)
    rows = points(400) + 1e7
    result = select(read_anchors(rows), 60, method="coverage", pinned=pinned)
    kept, radius = plain_greedy(rows, 60, pinned)
    assert (result.kept.tolist(), result.radius) == (kept, pytest.approx(radius))


@pytest.mark.parametrize("seed", range(5))
def test_the_radius_is_at_most_twice_the_best(seed):
    rows = points(12, seed=seed)
    best = min(cdist(rows, rows[list(trio)]).min(axis=1).max() for trio in combinations(range(12), 3))
    assert best - 1e-12 <= select(read_anchors(rows), 3, method="coverage").radius <= 2 * best


def test_coverage_fills_its_capacity_among_duplicates():
    result = select(read_anchors(np.repeat(points(3), 300, axis=0)), 5, method="coverage")
    assert (len(set(result.kept)), set(result.kept // 300), result.radius) == (5, {0, 1, 2}, 0)


def test_coverage_finds_the_rare_text():
    texts = [f"Pay my electricity bill of {n} dollars" for n in range(50)] + [
        "请把这句话翻译成英文",
        "def f(x): return x",
    ]
    result = select(read_anchors(texts), 3, method="coverage")
    assert {50, 51} < set(result.kept)
    assert 0 < result.radius < 0.7
    assert "letter triples" in result.metric


def test_conflict_keeps_the_pinned_and_then_the_highest():
    result = select(read_anchors(points(5)), 3, method="conflict", conflict=[0, 3, np.nan, 1, 2], pinned=[0])
    assert (result.kept.tolist(), result.dropped.tolist()) == ([0, 1, 2], [3, 4])


@pytest.mark.parametrize("method", ["reservoir", "coverage", "conflict"])
def test_room_for_all_drops_none(method):
    assert select(read_anchors(points(4)), 9, method=method, conflict=np.ones(4)).kept.tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pinned": [0, 1, 2]}, "at least 3"),
        ({"method": "conflict"}, "one score for each"),
        ({"method": "best"}, "one of reservoir"),
        ({"method": "coverage"}, "takes 3 of these at most"),
    ],
)
def test_an_impossible_request(monkeypatch, options, cause):
    monkeypatch.setattr(embedding, "MOST_VALUES", 9)
    with pytest.raises(caba.InputError, match=cause):
        select(read_anchors(points(5)), 2, **options)
