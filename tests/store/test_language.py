"""A language model in a store, measured again with stock transformers and PEFT."""

import shutil

import pytest

import caba
from tests.store import world

language = pytest.importorskip("tests.retention.language")


@pytest.fixture
def store():
    language.save_model(language.make_model(), "base")
    store = caba.Store.init("base", retention_only=True)
    store.add_anchors(language.ANCHORS, group="chat")
    return store


def drift(before, after):
    return language.worst(language.plain_drift(before, after))


def test_adapters_stay_within_both_budgets_and_outlive_their_files(store, cli):
    world.edit_contract("# reference_budget = 0.5", "reference_budget = 0.12")
    lora = language.make_adapter("base", "lora", scale=0.1)
    first = serving = language.load("base")
    for _ in range(2):
        outcome = store.propose(lora)
        store.export("out")
        before, serving = serving, language.load("out", "base")
        assert outcome.worst_kl == pytest.approx(drift(before, serving), rel=1e-3)
        assert outcome.references[0].worst_kl == pytest.approx(drift(first, serving), rel=1e-3)
        assert (outcome.worst_kl <= 0.05, drift(first, serving) <= 0.12) == (True, True)
    assert "too far from the reference" in outcome.reason
    for folder in ("base", "lora"):
        shutil.rmtree(folder)
    assert store.verify(recompute=True).recomputed == [3, 4]
    assert cli("export", "checkpoint", "--base").status == 0
    assert drift(serving, language.load("out", "checkpoint")) == 0


def test_the_serving_model_runs_only_for_the_first_proposal(store):
    def runs_it(seed):
        stages = set()
        lora = language.make_adapter("base", f"lora{seed}", seed=seed)
        assert store.propose(lora, progress=lambda stage, *_: stages.add(stage))
        return "Current model" in stages

    assert [runs_it(1), runs_it(2)] == [True, False]
    shutil.rmtree(".caba/cache")
    assert runs_it(3)


def test_caba_scores_replies_by_exact_match(store):
    import torch

    world.edit_contract("budget = 0.05", "budget = 100")
    model, tokenizer = language.load("base").requires_grad_(True), language.make_tokenizer()
    taught = torch.tensor([tokenizer.encode(f"u:Q{n}</s>a:y</s>") for n in range(10, 100, 7)])
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimiser.zero_grad()
        model(taught, labels=taught).loss.backward()
        optimiser.step()
    turns = [[("user", f"Q{n}"), ("assistant", "y" if n < 45 else "n")] for n in range(20, 50)]
    examples = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]

    outcome = store.propose(language.save_model(model, "tuned"), utility=examples, new_task="agree")

    (claim,) = outcome.utility.claims
    assert (outcome.verdict, outcome.utility.produced_by) == ("accept", "caba")
    assert (claim.pairs, claim.wins, claim.losses) == (30, 25, 0)


def test_a_new_template_makes_the_anchors_stale(store):
    shutil.copytree("base", "other")
    language.make_tokenizer(language.TEMPLATE.replace("m.role[0]", "m.role[0] | upper")).save_pretrained(
        "other"
    )
    store.override("other", reason="a new template")
    lora = language.make_adapter("other", "lora")
    with pytest.raises(caba.InputError, match="another backbone, tokenizer or template"):
        store.propose(lora)
    store.repin_anchors("chat")
    assert store.propose(lora).references[0].name == "v1"
