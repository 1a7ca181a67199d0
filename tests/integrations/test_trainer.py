"""Against the real Trainer, on a tiny model."""

import json
from pathlib import Path

import pytest

import caba
from tests.integrations.conftest import example

pytest.importorskip("accelerate")
language = pytest.importorskip("tests.retention.language")
torch, transformers, peft = language.torch, language.transformers, language.peft
GateCallback = pytest.importorskip("caba.integrations.transformers").GateCallback

DEV_PAIRS = [("Why?", "Because."), ("Where to?", "North")]
DEV = [
    {"messages": [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]}
    for user, reply in DEV_PAIRS
]


@pytest.fixture(autouse=True)
def base():
    language.save_model(language.make_model(), "base")


def make_trainer(*, lora=True, rate=2e-3, **settings):
    torch.manual_seed(0)
    tokenizer = language.make_tokenizer()
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    if lora:
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], lora_dropout=0.3)
        model = peft.get_peft_model(model, config)
    rows = [tokenizer.encode(f"u:{n} + {n}?</s>a:{n}{n}</s>") for n in range(4)]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "run", per_device_train_batch_size=2, num_train_epochs=2, learning_rate=rate, logging_steps=1,
        **quiet | settings,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)


def logged(trainer, name):
    return {row["step"]: row[name] for row in trainer.state.log_history if name in row}


def test_it_tracks_and_gates_as_stock_libraries_measure_and_leaves_training_alone():
    (alone := make_trainer(rate=0.03)).train()
    callback = GateCallback(watched := make_trainer(rate=0.03), "base", language.ANCHORS, dev=DEV)
    watched.train()

    assert logged(watched, "loss") == logged(alone, "loss")
    assert all(map(torch.equal, alone.model.parameters(), watched.model.parameters()))
    base, drifts = language.load("base"), logged(watched, "drift_worst_kl")
    whole = language.plain_drift(base, language.load("run/gate/candidate", "base"), DEV_PAIRS)
    assert list(drifts) == [0, 2, 4]
    assert (drifts[0], drifts[4]) == pytest.approx((0, language.worst(whole)), rel=1e-3, abs=1e-6)
    shipped = language.worst(language.plain_drift(base, language.load("run/gate/shipped", "base")))
    assert shipped == pytest.approx(callback.result.worst_kl, rel=1e-3)
    assert 0 < callback.result.step == logged(watched, "gate_step")[4] < 1
    assert caba.verify("run/gate/shipped").verdict == "accept"
    assert "Text left out" in Path("run/gate/report.html").read_text(encoding="utf-8")


def test_a_full_fine_tune_that_is_rejected_keeps_its_candidate():
    trainer = make_trainer(lora=False, rate=0.05)
    callback = GateCallback(trainer, "base", language.ANCHORS, dev=DEV, every=3, min_step=1)
    trainer.train()
    assert (callback.result.verdict, list(logged(trainer, "drift_flips"))) == ("reject", [0, 3])
    assert list(logged(trainer, "loss")) == [1, 2, 3, 4]
    assert all(map(torch.equal, language.load("run/gate/candidate").parameters(), trainer.model.parameters()))
    with pytest.raises(caba.InputError, match="not empty"):
        trainer.train()


def test_it_proposes_to_a_store_and_queries_the_anchors_only_then():
    store = caba.Store.init("base", retention_only=True)
    store.add_anchors(language.ANCHORS, group="g")
    callback = GateCallback(trainer := make_trainer(), store, dev=DEV, every=4, blind=True)
    trainer.train()
    assert (callback.result.version, callback.result.worst_anchor, store.state().groups["g"].queries) == (
        1,
        None,
        1,
    )
    assert caba.verify("run/gate/shipped").verdict == "accept"
    assert logged(trainer, "drift_worst_kl")[4] > 0


def test_mistakes_are_found_before_the_first_step():
    trainer = make_trainer()
    for current, anchors, options, words in [
        (trainer.model.get_base_model(), language.ANCHORS, {}, "as a folder"),
        ("base", None, {}, "Give anchors"),
        ("base", language.ANCHORS, {"buget": 1}, "Did you mean 'budget'"),
        ("base", "missing.jsonl", {}, "missing.jsonl"),
        ("base", language.ANCHORS, {"dev": [*DEV, {"prompt": "name a colour"}]}, "holds anchors, at 'row 2'"),
    ]:
        with pytest.raises(caba.InputError, match=words):  # noqa: PT012
            GateCallback(trainer, current, anchors, **options)
            trainer.train()
        trainer.remove_callback(GateCallback)
        assert trainer.state.global_step == 0


def test_the_pages_example():
    for name, records in {"anchors": language.ANCHORS, "dev": DEV}.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    Path("base").rename("serving")
    Path("base").symlink_to("serving")
    deployed = []
    exec(example("GateCallback"), {"trainer": make_trainer(), "deploy": deployed.append})
    assert caba.verify(deployed[0]).verdict == "accept"
