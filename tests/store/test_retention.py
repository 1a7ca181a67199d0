"""Drift over many updates."""

import json

import numpy as np
import pytest

import caba
from tests.store import world
from tests.store.world import head, kl, rows, served

FIRST = rows("old", 60, 1)


def test_the_step_is_the_largest_that_fits_and_is_what_ships(plain):
    start, far = head(), head(drift=1)
    outcome = plain.propose(far)

    def at(step):
        return caba.Head(start.weight + step * (far.weight - start.weight), start.bias)

    largest = max(step for step in np.arange(1, 21) / 20 if kl(start, at(step), FIRST).max() <= 0.05)
    assert (outcome.verdict, outcome.step, outcome.version) == ("accept", largest, 1)
    drift = kl(start, served(plain), FIRST)
    assert outcome.worst_kl == pytest.approx(drift.max())
    assert outcome.worst_anchor == f"first/{drift.argmax()}"


def test_one_far_candidate_proposed_25_times_never_passes_the_reference_budget(plain):
    far, drifts, outcomes = head(drift=1), [], []
    for _ in range(25):
        outcomes.append(plain.propose(far))
        drifts.append(kl(head(), served(plain), FIRST).max())
    assert 0.4 < max(drifts) <= 0.5 < kl(head(), far, FIRST).max()
    assert [outcome.proposed_before for outcome in outcomes] == list(range(25))
    assert "24 times before" in outcomes[-1].notes[0]
    assert outcomes[-1].verdict == "reject"
    assert "from its reference, v0" in outcomes[-1].reason
    queries = [entry.change.gate.anchors for entry in plain.log(kind="proposal")]
    assert queries[-1].earlier_queries == sum(each.queries for each in queries[:-1])
    assert len(plain.verify(recompute=[2, 26]).recomputed) == 2

    plain.repin_anchors("first", reason="reviewed")
    assert plain.propose(far).verdict == "accept"


def test_without_the_reference_the_same_candidate_ships_whole(plain):
    world.edit_contract("# reference_budget = 0.5", "reference_budget = 1000")
    assert any(plain.propose(head(drift=1)).step == 1 for _ in range(25))


def test_a_batchs_anchors_protect_only_after_its_own_update(plain):
    plain.add_anchors(world.anchors("new", seed=2), group="batch", after_update=True)
    assert plain.propose(head(skill=1)).step == 1
    assert plain.state().groups["batch"].reference == 1
    forgetting = plain.propose(head(skill=0))
    assert forgetting.step < 0.5
    assert forgetting.worst_anchor.startswith("batch/")


def test_an_intended_change_is_exempt_named_and_repinned(plain):
    plain.add_anchors(rows("new", 20, 3), group="policy", tag="refunds")
    assert plain.propose(head(skill=30)).verdict == "reject"
    with pytest.raises(caba.InputError, match="Did you mean 'refunds'"):
        plain.propose(head(skill=30), intends="refund", reason="new policy")
    with pytest.raises(caba.InputError, match="needs a --reason"):
        plain.propose(head(skill=30), intends="refunds")
    with pytest.raises(caba.InputError, match="nothing would be protected"):
        plain.propose(head(skill=30), intends=["refunds", "even", "odd"], reason="all")
    assert plain.propose(head(skill=30, drift=20), intends="refunds", reason="no").verdict == "reject"
    assert plain.state().groups["policy"].repinned == {}

    assert plain.propose(head(skill=30), intends="refunds", reason="new policy").step == 1
    intent = plain.show().change.intent
    assert (intent.reason, intent.anchors) == ("new policy", [f"policy/{n}" for n in range(20)])
    after = plain.propose(head(skill=30, drift=0.01))
    assert (after.step, [(r.name, r.anchors) for r in after.references]) == (1, [("v0", 60), ("v1", 20)])
    assert plain.propose(head(skill=-300, drift=0.01)).verdict == "reject"


def test_no_anchors_is_an_error_unless_the_contract_allows_it(storage):
    store = caba.Store.init(head(), retention_only=True, **storage)
    with pytest.raises(caba.InputError, match="no anchors"):
        store.propose(head(drift=1))
    world.edit_contract("allow_empty_anchors = false", "allow_empty_anchors = true")
    assert "unchecked" in store.propose(head(drift=1)).reason
    assert store.verify(recompute=True).version == 1


def test_the_serving_model_is_rejected_as_no_change(plain):
    assert "changes no weight" in plain.propose(head()).reason


@pytest.mark.parametrize("drift", [0.3, 50])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_blind_output_names_no_anchor(cli, drift, flags):
    store = caba.Store.init(head(), retention_only=True)
    store.add_anchors(
        world.frame(FIRST, id=[f"secret{n}" for n in range(60)], tag=["hush"] * 60), group="vault"
    )
    run = cli("propose", world.saved(head(drift=drift), "candidate.npz"), "--blind", *flags)
    assert run.status == (0 if drift < 1 else 3)
    assert not any(word in run.out + run.err for word in ("secret", "hush", "vault"))
    assert "secret" in cli("show").out


def test_trace_gives_every_step(plain):
    outcome = plain.propose(head(drift=1), trace=True)
    assert len(outcome.trace) == 20
    assert outcome.trace[0].kl == pytest.approx(kl(head(), head(drift=1), FIRST).max())
    json.dumps(outcome.to_dict())


def test_a_changed_backbone_makes_anchors_stale_until_refreshed(storage):
    store = caba.Store.init(head(features="encoder-1"), retention_only=True, **storage)
    store.add_anchors(FIRST, group="first")
    with pytest.raises(caba.InputError, match="its features are not those"):
        store.propose(head(drift=0.01, features="encoder-2"))
    store.override(head(features="encoder-2"), reason="new encoder")
    assert "stale" in store.status()["warnings"][0]
    with pytest.raises(caba.InputError, match="another backbone"):
        store.propose(head(drift=0.01, features="encoder-2"))
    with pytest.raises(caba.InputError, match="another backbone"):
        store.repin_anchors("first")
    store.remove_anchors("first")
    store.add_anchors(rows("old", 60, 9))
    assert store.propose(head(drift=0.01, features="encoder-2")).verdict == "accept"


def test_a_copy_that_is_left_out_does_not_lose_its_tags_budget():
    store = caba.Store.init(head(), retention_only=True)
    contract = store.root / "caba.toml"
    contract.write_text(contract.read_text().replace("# tag_budgets", "tag_budgets"))
    store.add_anchors(FIRST, group="first")
    with pytest.raises(caba.InputError, match="would miss the budget for 'safety'"):
        store.add_anchors(np.vstack([FIRST[:1], FIRST[:1] / 9]), tag="safety")
    assert store.add_anchors(np.vstack([FIRST[:1], FIRST[:1] / 9]), tag="march").change.count == 1
