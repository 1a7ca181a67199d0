"""The utility key over many attempts."""

import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import caba
from caba._anchors.sets import content_digests
from tests.store import world
from tests.store.world import evidence, examples, head


def weight(index):
    return 6 / (math.pi * index) ** 2


def stage(store, **options):
    outcome = store.propose(head(skill=1, drift=0.001 * (store.status()["entries"])), **options)
    assert outcome.verdict == "staged"
    return outcome.request


def account(store):
    return store.state().account.attempts, store.state().account.unaccepted


def test_one_command_turns_both_keys(store):
    data = examples()
    outcome = store.propose(head(skill=1), utility=data)
    assert (outcome.verdict, outcome.version, outcome.utility.produced_by) == ("accept", 1, "caba")
    new = data.filter(task="new")
    right = [
        (m.predict(new.select("^x.*$")) == new["label"].to_numpy()).mean() for m in (head(), head(skill=1))
    ]
    claim = outcome.utility.claims[0]
    assert (claim.task, claim.role) == ("new", "new")
    assert [claim.baseline_score, claim.candidate_score] == pytest.approx(right)
    assert store.state().protected == {"old": 0, "new": 1}
    assert store.verify(recompute=True).recomputed == [3, 4]


def test_the_request_fixes_models_tasks_items_and_levels(store):
    request = stage(store, new_task="new", items={"new": 120})
    assert request == json.loads(Path(".caba/request.json").read_text())
    assert {task: each["items"] for task, each in request["tasks"].items()} == {"new": 120, "old": 200}
    assert request["models"]["staged"]["digest"] == store.export("staged", "staged")["digest"]
    assert request["levels"] == pytest.approx({"accept": 0.045 * weight(1), "promote": 0.005 * weight(1)})
    assert store.status()["version"] == 0


def test_levels_follow_the_account_which_survives_everything(store):
    def level(kind="accept"):
        return stage(store)["levels"][kind]

    assert store.propose(head(drift=50)).verdict == "reject"
    with pytest.raises(caba.InputError, match="needs at least 71"):
        store.propose(head(skill=1), items=70)
    assert account(store) == (0, 0)
    assert level() == pytest.approx(0.045 * weight(1))
    assert level() == pytest.approx(0.045 * weight(2))  # The first is superseded.
    store.withdraw()
    assert level() == pytest.approx(0.045 * weight(3))
    assert store.admit(evidence(staged={"old": 0.9}, v0={"old": 0.9})).verdict == "accept"
    assert account(store) == (3, 2)
    store.rollback()
    world.edit_contract("delta = 0.05", "delta = 0.02")
    assert stage(store)["levels"] == pytest.approx(
        {"accept": 0.018 * weight(3), "promote": 0.002 * weight(4)}
    )
    assert store.log(kind="contract")[0].change.changed == ["utility.delta from 0.05 to 0.02"]


@pytest.mark.parametrize(("rate", "verdict"), [(0.9, "accept"), (0.86, "defer"), (0.6, "reject")])
def test_the_verdict_is_that_of_compare_and_is_given_once(store, rate, verdict):
    stage(store, new_task="new")
    results = evidence(staged={"old": rate, "new": 0.8}, v0={"old": 0.9, "new": 0.3})
    alone = caba.compare(results["v0"], results["staged"], new_task="new")
    outcome = store.admit(results)
    assert outcome.verdict == alone.verdict == verdict
    assert [c.lower for c in outcome.utility.claims] == [task.lower for task in alone.tasks]
    assert (outcome.version, outcome.utility.produced_by) == (verdict == "accept", "user")
    assert ("new" in store.state().protected) == (verdict == "accept")
    with pytest.raises(caba.InputError, match="only once"):
        store.admit(results)


def test_a_model_that_loses_a_margin_at_every_update_is_stopped(store):
    verdicts, rates = [], [0.9]
    for _ in range(4):
        stage(store, items=3000)
        results = evidence(3000, staged={"old": rates[-1] - 0.03}, v0={"old": 0.9}, last={"old": rates[-1]})
        # Against the version before it, every one of these would pass.
        assert caba.compare(results.pop("last"), results["staged"]).verdict == "accept"
        verdicts.append(store.admit(results).verdict)
        rates += [rates[-1] - 0.03] * (verdicts[-1] == "accept")
    assert verdicts == ["accept", "reject", "reject", "reject"]
    assert store.state().protected == {"old": 0}


def test_a_missing_comparator_is_refused_and_the_attempt_stays_open(store):
    store.propose(head(skill=1), utility=examples())
    stage(store)
    both = {"old": 0.9, "new": 0.9}
    with pytest.raises(caba.InputError, match="no results of v0"):
        store.admit(evidence(staged=both, serving=both))
    with pytest.raises(caba.InputError, match="no results for 'old'"):
        store.admit(evidence(staged=both, v1=both, v0={"new": 0.9}))
    with pytest.raises(caba.InputError, match="no results for 'new'"):
        store.admit(evidence(staged={"old": 0.9}, v1=both, v0=both))
    with pytest.raises(caba.InputError, match="request fixed the tasks"):
        store.admit(evidence(staged=both | {"other": 1}, v1=both, v0=both))
    with pytest.raises(caba.InputError, match="fixed 200 items"):
        store.admit(evidence(250, staged=both, v1=both, v0=both))
    assert store.admit(evidence(staged=both, v1=both, v0=both)).verdict == "accept"


def test_promotion_needs_proof_of_no_loss_and_retirement_frees_the_reference(store):
    stage(store)
    assert store.admit(evidence(staged={"old": 0.81}, v0={"old": 0.8})).utility.promoted == []
    stage(store)
    assert store.admit(evidence(staged={"old": 0.95}, v0={"old": 0.8})).utility.promoted == ["old"]
    assert store.state().protected == {"old": 2}
    store.retire_task("old", reason="discontinued")
    assert list(stage(store, new_task="new")["tasks"]) == ["new"]
    with pytest.raises(caba.InputError, match="nothing to test"):
        stage(store)


def test_a_protected_task_that_must_gain_faces_both_comparators(store):
    stage(store)
    store.admit(evidence(staged={"old": 0.8}, v0={"old": 0.8}))
    stage(store, new_task="old")
    outcome = store.admit(evidence(staged={"old": 0.7}, v1={"old": 0.5}, v0={"old": 0.9}))
    assert [(c.comparator, c.status) for c in outcome.utility.claims] == [(1, "pass"), (0, "fail")]


def test_reused_items_are_never_fresh(store):
    data = examples()
    assert store.propose(head(skill=-1), utility=data).verdict == "reject"
    one_again = pl.concat([examples(), data.tail(1)]).reverse()
    with pytest.raises(caba.InputError, match="1 of these items were scored before"):
        store.propose(head(skill=1), utility=one_again)
    assert account(store) == (1, 1)

    def hashed(batch):
        results = evidence(batch=batch, staged={"old": 0.9}, v0={"old": 0.9})
        return results | {"v0": results["v0"].with_columns(item_hash=pl.int_range(200).cast(pl.String))}

    stage(store)
    store.admit(evidence(batch="ids", staged={"old": 0.9}, v0={"old": 0.9}))
    stage(store)
    for again in (evidence(batch="ids", staged={"old": 0.9}, v0={"old": 0.9}), hashed("ids")):
        with pytest.raises(caba.InputError, match="200 of these items"):
            store.admit(again)
    assert store.admit(hashed("a")).verdict == "accept"
    stage(store)
    with pytest.raises(caba.InputError, match="200 of these items"):
        store.admit(hashed("renamed"))


def test_copies_of_an_item_count_once(store):
    with pytest.raises(caba.InputError, match="old cannot pass on 20 items"):
        store.propose(head(skill=1), utility=pl.concat([examples(20)] * 10))
    stage(store)
    copies = pl.int_range(200).mod(20).cast(pl.String)
    results = evidence(staged={"old": 1}, v0={"old": 1})
    outcome = store.admit({name: rows.with_columns(item_hash=copies) for name, rows in results.items()})
    assert (outcome.verdict, outcome.utility.claims[0].pairs) == ("defer", 20)


def test_evidence_may_not_overlap_anchors(store):
    data = examples()
    store.add_anchors(data.head(2).drop("label", "task"))
    with pytest.raises(caba.InputError, match="2 of these items are also anchors"):
        store.propose(head(skill=1), utility=data)
    stage(store)
    hashes = pl.Series([content_digests(store.anchor_set())[0], *map(str, range(199))])
    results = evidence(staged={"old": 1}, v0={"old": 1})
    with pytest.raises(caba.InputError, match="1 of these items are also anchors"):
        store.admit({name: rows.with_columns(item_hash=hashes) for name, rows in results.items()})


def test_a_benchmark_is_compared_exactly_and_may_not_change(store):
    store.add_task("old", evidence="benchmark")

    def judged(rate, batch="fixed"):
        stage(store)
        return store.admit(evidence(20, batch, staged={"old": rate}, v0={"old": 0.9}))

    at_the_margin = judged(0.85)
    assert (at_the_margin.verdict, at_the_margin.utility.promoted) == ("accept", [])
    assert "benchmark's own items" in at_the_margin.utility.guarantee
    assert "probability" not in at_the_margin.utility.guarantee
    assert judged(0.8).verdict == "reject"
    with pytest.raises(caba.InputError, match="not the items of the benchmark"):
        judged(0.9, "other")
    store.add_task("old", evidence="benchmark")
    assert judged(0.9, "other").utility.promoted == ["old"]
    assert not store.verify(recompute=True).not_recomputed


def test_a_new_benchmark_task_must_really_gain(store):
    store.add_task("new", pending=True, evidence="benchmark")
    for gain, verdict in ((0, "reject"), (0.005, "accept")):
        stage(store, new_task="new")
        fresh, fixed = (
            evidence(staged={"old": 1}, v0={"old": 1}),
            evidence(batch="b", staged={"new": 0.5 + gain}, v0={"new": 0.5}),
        )
        assert store.admit(fresh, fixed).verdict == verdict


def test_a_sampled_benchmark_is_drawn_after_the_attempt_is_recorded(store):
    store.add_task("old", evidence="sampled", pool=30)
    first, draws = (stage(store)["tasks"]["old"]["draws"] for _ in range(2))
    assert [draw["seed"] for draw in first] != [draw["seed"] for draw in draws]
    assert 20 < len({draw["index"] for draw in draws}) <= 30 > max(draw["index"] for draw in draws)
    with pytest.raises(caba.InputError, match="request's draws"):
        store.admit({name: {"old": {draw["item"]: 1 for draw in first}} for name in ("staged", "v0")})
    assert store.admit({name: {"old": {draw["item"]: 1 for draw in draws}} for name in ("staged", "v0")})


def test_scores_in_their_own_units_and_slices(store):
    with pytest.raises(caba.InputError, match="margin in its own units"):
        store.add_task("cost", score_range=(0, 1000))
    store.add_task("cost", score_range=(0, 1000), margin=100, lower_is_better=True)
    store.add_task("old", slice_by="label", items=2000)
    stage(store)
    results = evidence(2000, staged={"old": 0.98}, v0={"old": 1})
    labelled = {name: rows.with_columns(label=pl.int_range(2000) >= 1960) for name, rows in results.items()}
    costs = {"staged": {"cost": [300.0] * 200}, "v0": {"cost": [500.0] * 200}}
    claims = store.admit(labelled, costs).utility.claims
    assert {(c.task, c.slice): c.status for c in claims} == {
        ("cost", None): "pass", ("old", None): "pass", ("old", "false"): "pass", ("old", "true"): "fail",
    }  # fmt: skip
    assert claims[0].difference == pytest.approx(200)


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.add_anchors(world.rows("old", 5, 7)),
        lambda store: store.mark_anchors("quarantine", "first/0"),
        lambda store: store.add_task("old", margin=0.5),
        lambda _: world.edit_contract("margin = 0.05", "margin = 0.5"),
    ],
)
def test_a_stale_proposal_stays_charged_and_is_never_rebased(store, change):
    stage(store)
    change(store)
    with pytest.raises(caba.InputError, match="stale"):
        store.admit(evidence(staged={"old": 1}, v0={"old": 1}))
    assert store.status()["staged"]["stale"]
    assert (store.status()["version"], account(store)) == (0, (1, 1))


def test_anchors_that_wait_for_the_staged_update_leave_it_valid(store):
    stage(store)
    store.add_anchors(world.anchors("new"), group="batch", after_update=True)
    assert store.admit(evidence(staged={"old": 1}, v0={"old": 1}))
    assert store.state().groups["batch"].reference == 1


def test_results_of_a_superseded_model_are_not_taken_for_the_next(store):
    stage(store)
    store.export("mine", "staged")
    stage(store)
    results = evidence(staged={"old": 1}, v0={"old": 1})
    with pytest.raises(caba.InputError, match="attempt 2 has staged another"):
        store.admit(results)
    with pytest.raises(caba.InputError, match="Attempt 1 is not open"):
        store.admit(results, attempt=1)
    assert store.admit(results, attempt=2)


@pytest.mark.parametrize("form", ["named", "files", "folder", "column", "unclear"])
def test_ways_to_say_whose_results_are_whose(cli, form):
    store = caba.Store.init(head())
    store.add_anchors(world.anchors())
    stage(store, new_task="new")
    results = evidence(staged={"new": 0.9}, v0={"new": 0.5})
    Path("runs").mkdir()
    for (name, rows), other in zip(results.items(), "ab", strict=True):
        rows.write_csv(f"runs/{name}.csv")
        rows.write_csv(f"{other}.csv")
    pl.concat(rows.with_columns(Model=pl.lit(name)) for name, rows in results.items()).write_csv("all.csv")
    arguments = {
        "named": ["baseline=b.csv", "staged=a.csv"],
        "files": ["runs/v0.csv", "runs/staged.csv"],
        "folder": ["runs"],
        "column": ["all.csv"],
        "unclear": ["b.csv", "a.csv"],
    }
    run = cli("admit", *arguments[form], "--json")
    if form == "unclear":
        assert (run.status, "caba admit staged=FILE v0=FILE" in run.err) == (2, True)
    else:
        assert (run.status, run.json["utility"]["claims"][0]["wins"]) == (0, 80)


def episode(policy, task, seed):
    x = world.rows(task, 1, seed)
    return policy.predict(x)[0] == np.argmax(x @ world.TRUTH.T)


def test_live_evaluation_pauses_and_resumes_within_one_attempt(store):
    stage(store, new_task="new", live=True)
    with pytest.raises(caba.InputError, match="live"):
        store.admit(evidence(staged={"old": 1}, v0={"old": 1}))
    assert store.admit_live(episode, budget=40).verdict == "defer"
    outcome = caba.Store().admit_live(episode, budget=20_000)
    assert (outcome.verdict, outcome.utility.rule, account(store)) == ("accept", "betting", (1, 0))
    assert outcome.utility.episodes > 40
    assert store.verify(recompute=True).not_recomputed.keys() == {5, 7}


def test_live_episodes_cannot_be_drawn_again(store):
    stage(store, live=True)
    seeds = []

    def interrupted(policy, task, seed):
        seeds.append(seed)
        if len(seeds) == 11:
            raise KeyboardInterrupt
        return episode(policy, task, seed)

    with pytest.raises(KeyboardInterrupt):
        store.admit_live(interrupted, budget=100)
    assert store.admit_live(interrupted, budget=2).utility.claims[0].pairs == 6
    assert seeds[-1] == seeds[10]
    with pytest.raises(caba.InputError, match="must give a number"):
        store.admit_live(lambda *_: 7, budget=2)
    with pytest.raises(caba.InputError, match="never reported"):
        store.admit_live(episode, budget=1000)


def test_opportunities_finds_the_valid_update_that_was_missed(store, cli):
    assert store.propose(head(skill=1, drift=50), utility=examples()).step == 0
    store.propose(head(skill=1), new_task="new")
    store.withdraw()
    store.propose(head(skill=-1), new_task="new")
    assert store.admit(evidence(staged={"old": 1, "new": 1}, v0={"old": 1, "new": 0}))  # A false attestation.
    assert [each["models"] for each in store.opportunities()["rounds"]] == [
        ["candidate-3", "v0"], ["staged-4", "v0"], ["staged-6", "v0"],
    ]  # fmt: skip
    truth = examples(500)
    truth.write_parquet("truth.parquet")
    found = cli("opportunities", "--utility", "truth.parquet", "--json").json
    assert [(each["valid"], each["missed"], each["violation"]) for each in found["rounds"]] == [
        ([], False, False), (["staged-4"], True, False), ([], False, True),
    ]  # fmt: skip
    assert "Missed 1 of 1" in cli("opportunities", "--utility", "truth.parquet").out
    with pytest.raises(caba.InputError, match="not fresh"):
        store.propose(head(skill=1), utility=truth)


def test_opportunities_from_results_in_a_retention_only_store(plain):
    plain.propose(head(drift=50))
    results = evidence(v0={"a": 0.5, "b": 0.5}, **{"candidate-2": {"a": 0.9, "b": 0.45}})
    assert plain.opportunities(results)["audit"]["missed"]["count"] == 1
    results = evidence(v0={"a": 0.5, "b": 0.5}, **{"candidate-2": {"a": 0.9, "b": 0.44}})
    assert plain.opportunities(results)["audit"]["opportunities"]["count"] == 0
