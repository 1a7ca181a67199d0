import json
import math

import numpy as np
import polars as pl
import pytest

import caba
from tests.utility.scores import rows, tasks


def test_the_three_verdicts():
    accept = caba.compare(*tasks(old=(2, 296, 2), new=(30, 68, 2)), new_task="new")
    reject = caba.compare(*tasks(old=(0, 240, 60), new=(30, 68, 2)), new_task="new")
    defer = caba.compare(*tasks(old=(0, 20, 0), new=(30, 68, 2)), new_task="new")
    assert [(r.verdict, bool(r)) for r in (accept, reject, defer)] == [
        ("accept", 1),
        ("reject", 0),
        ("defer", 0),
    ]
    new = accept["new"]
    assert (new.pairs, new.wins, new.losses, new.difference) == (100, 30, 2, pytest.approx(0.28))
    assert new.threshold == 0 < new.lower < new.difference < new.upper
    assert (new.lost, len(new.won), new.mean_scores) == (("98", "99"), 30, (0.7, 0.98))
    assert "old loses more than its margin" in reject.reason
    assert "attempt 2" in defer.reason
    for result in (accept, reject, defer):
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"] == result.verdict


def test_without_a_new_task_all_are_protected():
    results = tasks(a=(0, 100, 0), b=(0, 100, 0))
    assert caba.compare(*results).verdict == "accept"
    assert caba.compare(*results, new_task="a").verdict == "defer"
    assert caba.compare(*results, new_task="a", min_gain=0.1).verdict == "reject"
    assert caba.compare(*results, margin=0).verdict == "defer"


@pytest.mark.parametrize("counts", [(0, 30, 0), (3, 54, 3), (1, 25, 4)])
@pytest.mark.parametrize("rule", ["gaffke", "clopper-pearson"])
def test_the_forecast_of_pairs_would_decide(counts, rule):
    first = caba.compare(*tasks(a=counts), rule=rule)
    assert first.more_pairs == first["a"].pairs_needed - sum(counts)
    random = np.random.default_rng(0)

    def share_decided(pairs):
        draws = random.multinomial(pairs, np.array(counts) / sum(counts), 200)
        return np.mean([caba.compare(*tasks(a=c), rule=rule, attempt=2).verdict != "defer" for c in draws])

    assert share_decided(first["a"].pairs_needed) > 0.7
    assert share_decided(first["a"].pairs_needed // 2) < 0.65


def test_no_forecast_at_the_threshold():
    result = caba.compare(*tasks(a=(0, 95, 5)))
    assert (result.verdict, result.more_pairs) == ("defer", None)
    assert "would not decide" in result.reason


def test_units_and_direction_do_not_change_the_test():
    random = np.random.default_rng(1)
    before = random.uniform(0.2, 0.8, 300)
    after = before + random.normal(0, 0.03, 300)
    unit = caba.compare({"a": before}, {"a": after}, margin=0.02)["a"]
    cost = caba.compare(
        {"a": 100 - 1000 * before},
        {"a": 100 - 1000 * after},
        score_range={"a": (-900, 100)},
        margin={"*": 999, "a": 20},
        lower_is_better="a",
    )["a"]
    assert (cost.status, cost.wins) == (unit.status, unit.wins)
    assert (cost.difference, cost.lower, cost.upper) == pytest.approx(
        (1000 * unit.difference, 1000 * unit.lower, 1000 * unit.upper)
    )


def test_a_clip_is_another_quantity():
    before, after = {"a": [-200.0] * 100}, {"a": [-170.0] * 99 + [-1500.0]}
    assert caba.compare(before, after, score_range=(-1700, 0), new_task="a").verdict == "defer"
    result = caba.compare(before, after, clip=50, new_task="a")
    assert (result.verdict, result["a"].difference) == ("accept", pytest.approx(29.2))
    assert "clipped" in result.reason


def test_a_slice_catches_a_lost_class():
    results = [
        rows(side, label=lambda n: "rare" if n >= 1980 else "common") for side in tasks(a=(0, 1980, 20))
    ]
    assert caba.compare(*results).verdict == "accept"
    sliced = caba.compare(*results, slice_by="label")
    assert (sliced.verdict, sliced["a [rare]"].losses, sliced["a [common]"].status) == ("reject", 20, "pass")


def test_a_slice_that_may_have_slipped_blocks_promotion():
    results = [rows(side, label=lambda n: n // 200) for side in tasks(a=(100, 300, 0))]
    assert caba.compare(*results).promoted == ("a",)
    sliced = caba.compare(*results, slice_by="label")
    assert (sliced.verdict, sliced.promoted) == ("accept", ())


def test_a_slice_for_every_item_is_refused():
    frame = pl.DataFrame({"task": "a", "item": range(10_000), "score": 1})
    with pytest.raises(caba.InputError, match="over 10,000 comparisons"):
        caba.compare(frame, frame, slice_by="item")


def test_a_pool_adopts_its_best_accepted_candidate():
    baseline = {"old": [1] * 200, "new": [0] * 200}
    pool = [
        {"old": np.arange(200) < kept, "new": np.arange(200) < won}
        for kept, won in [(200, 40), (100, 200), (200, 90)]
    ]
    result = caba.compare(baseline, *pool, new_task="new")
    assert (result.verdict, result.candidate) == ("accept", 2)
    assert [member.verdict for member in result.pool] == ["accept", "reject", "accept"]
    assert result.levels.accept == pytest.approx(caba.compare(baseline, pool[0]).levels.accept / 3)


def test_row_order_changes_nothing():
    random = np.random.default_rng(2)
    sides = [
        pl.DataFrame(
            {
                "task": np.repeat(["a", "b"], 300),
                "item": np.arange(600) // 3,
                "repeat": np.arange(600) % 3,
                "cluster": np.arange(600) // 12,
                "slice": np.arange(600) // 3 % 2,
                "score": random.random(600),
            }
        )
        for _ in range(2)
    ]
    expected = caba.compare(*sides).to_dict()
    assert expected["tasks"][0]["pairs"] == 25
    for seed in range(3):
        shuffled = [side.sample(fraction=1, shuffle=True, seed=seed + 10 * n) for n, side in enumerate(sides)]
        assert caba.compare(*shuffled).to_dict() == expected


def test_every_form_of_results_agrees():
    arrays = tasks(a=(5, 90, 2), b=(0, 80, 0))
    by_item = [{task: dict(enumerate(scores)) for task, scores in side.items()} for side in arrays]
    frames = [pl.DataFrame(rows(side)).with_columns(pl.col("item").str.strip_prefix("q")) for side in arrays]
    expected = caba.compare(*arrays).to_dict()
    for baseline, candidate in (
        by_item,
        frames,
        (frames[0].lazy(), arrays[1]),
        ({"a": frames[0], "b": by_item[0]["b"]}, by_item[1]),
    ):
        assert caba.compare(baseline, candidate).to_dict() == expected


def test_reusing_an_array_does_not_change_a_result():
    scores = np.ones(100)
    result = caba.compare({"a": np.ones(100)}, {"a": scores})
    scores[:] = 0
    assert result["a"].mean_scores == (1, 1)


@pytest.mark.parametrize(
    ("candidate", "settings", "message"),
    [
        ({"a": [1, 1]}, {}, "1 item of baseline missing from candidate: a '2'"),
        ({"a": [1, 1, 1], "b": [1]}, {}, "1 item of candidate missing from baseline: b '0'"),
        ({"b": [1, 1, 1]}, {}, "3 items of baseline missing"),
        ({"a": [1, math.nan, None]}, {}, "2 items unscored in candidate"),
        ({"a": [1, 1, math.inf]}, {"clip": 1, "margin": 0.1}, "1 item unscored"),
        ({"a": [1, 1, 1.5]}, {}, "1 item outside the range 0 to 1 in candidate: a '2' = 1.5"),
        ({"a": []}, {}, "has no scores"),
        ({"a": [[1, 1, 1]]}, {}, r"shape \(1, 3\)"),
        ({}, {}, "no task"),
        ([1, 1, 1], {}, "is not results"),
        (None, {"new_task": "A"}, "1 unknown task: 'A'.\nThe tasks are 'a'"),
        (None, {"margin": {"b": 0.1}}, "margin setting names 1 unknown task"),
        (None, {"lower_is_better": ["b"]}, "lower-is-better setting names"),
        (None, {"tasks": ["a", "b"]}, "1 of the tasks named, 'b'"),
        (None, {"references": {"b": [1]}}, "1 item of references missing from candidate"),
        (None, {"margin": 5}, "5 points of accuracy is 0.05"),
        (None, {"margin": -0.1}, "at least 0"),
        (None, {"margin": math.nan}, "at least 0"),
        (None, {"min_gain": 0.1}, "applies to the new task"),
        (None, {"score_range": (0, 100)}, "needs a margin in its own units"),
        (None, {"score_range": (1, 0)}, "lowest first"),
        (None, {"clip": 0}, "positive difference"),
        (None, {"attempt": 0}, "from 1"),
        (None, {"attempt": 2, "account": caba.ErrorAccount()}, "one or the other"),
        ({"a": [1, 1, 0.5]}, {"rule": "clopper-pearson"}, "needs pass/fail"),
    ],
)
def test_refusals(candidate, settings, message):
    baseline = {"a": [1, 1, 1]}
    with pytest.raises(caba.InputError, match=message):
        caba.compare(baseline, baseline if candidate is None else candidate, **settings)
