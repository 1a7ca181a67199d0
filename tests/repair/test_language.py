import json

import pytest
import torch
from safetensors.torch import load_file

import caba
from tests.repair.chat import accuracy, records
from tests.retention.language import jitter, load, make_adapter, make_model, plain_drift, save_model, worst


def held_out(pairs):
    from caba._anchors.sets import content_digests
    from caba._anchors.texts import read_texts
    from caba._repair.job import Job

    rows = Job(0.05, 0, None).split(content_digests(read_texts(records(pairs))), most_held_out=999)[1]
    return [pairs[n] for n in rows]


def assert_measured_as_written(result, current, written, chat):
    assert 0 < result.after.worst_kl < result.before.worst_kl
    expected = worst(plain_drift(current, written, held_out(chat.old)))
    assert result.after.worst_kl == pytest.approx(expected, rel=0.02, abs=1e-6)


def test_the_gate_ships_the_skill_only_after_repair(chat, recipe, tmp_path):
    recipe(steps=60, later_steps=30, rounds=2, rate=0.02, later_rate=0.01)
    anchors = records(chat.anchors)
    assert accuracy(load(chat.lora, chat.base), chat.test) == 1
    assert accuracy(caba.gate(chat.base, chat.lora, anchors, grid=0.01).model, chat.test) == 0
    result = caba.repair(chat.base, chat.lora, **chat.data, out=tmp_path / "out")
    assert_measured_as_written(result, load(chat.base), load(tmp_path / "out", chat.base), chat)
    assert accuracy(caba.gate(chat.base, tmp_path / "out", anchors).model, chat.test) >= 0.8
    assert (result.before.accuracy, result.untouched.accuracy, result.conflict) == (1, 0, False)
    written, given = (load_file(f / "adapter_model.safetensors") for f in (tmp_path / "out", chat.lora))
    assert {k: v.shape for k, v in written.items()} == {k: v.shape for k, v in given.items()}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_decoys_guard_text_on_the_subject_that_rehearsal_lacks(chat, recipe):
    topical = [
        (user, f"{reply[:2]}{word[:3]}#{reply[2:]}")
        for (user, reply), (word, _) in zip(chat.anchors, chat.test, strict=False)
    ]

    def leak(**decoys):
        recipe(steps=60, rate=0.02, **decoys)
        result = caba.repair(chat.base, chat.lora, **chat.data)
        assert result.after.accuracy >= 0.8
        return worst(plain_drift(load(chat.base), result.model, topical))

    assert leak(spliced_decoys=100) < leak(spliced_decoys=0, answered_requests=0) / 1.5


@pytest.mark.usefixtures("recipe")
@pytest.mark.parametrize("settings", [{"r": 2}, {"r": 6}, {"r": 6, "use_dora": True}], ids=str)
def test_a_current_adapter_is_kept_whether_or_not_it_leaves_ranks_free(chat, tmp_path, settings):
    current = make_adapter(chat.base, tmp_path / "current", target_modules="all-linear", **settings)
    result = caba.repair(current, chat.lora, **chat.data, out=tmp_path / "out")
    assert_measured_as_written(result, load(current, chat.base), load(tmp_path / "out", chat.base), chat)
    assert result.after.worst_kl < 0.02 * worst(plain_drift(load(current, chat.base), load(chat.base)))
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["r"] == 6


@pytest.mark.usefixtures("recipe")
def test_each_repair_takes_a_third_of_the_ranks_and_leaves_earlier_ones_alone(chat, tmp_path):
    def update(folder):
        factors = load_file(folder / "adapter_model.safetensors")
        prefix = "base_model.model.model.layers.1.mlp.up_proj"
        return factors[f"{prefix}.lora_B.weight"] @ factors[f"{prefix}.lora_A.weight"]

    caba.repair(chat.base, chat.lora, **chat.data, out=tmp_path / "one")
    caba.repair(tmp_path / "one", chat.lora, **chat.data, out=tmp_path / "two", seed=1)
    one, two = update(tmp_path / "one"), update(tmp_path / "two")
    assert [int(torch.linalg.matrix_rank(each, rtol=1e-4)) for each in (one, two, two - one)] == [2, 4, 2]


@pytest.mark.usefixtures("recipe")
@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_a_checkpoint_gets_a_low_rank_correction(chat, tmp_path, kind, dtype):
    model = make_model(kind).to(dtype)
    current, candidate = (
        save_model(model, tmp_path / "old"),
        save_model(jitter(model, 0.05), tmp_path / "new"),
    )
    result = caba.repair(current, candidate, **chat.data, out=tmp_path / "out")
    assert_measured_as_written(result, load(current), load(tmp_path / "out"), chat)
    assert {t.dtype for t in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}


@pytest.mark.usefixtures("recipe")
def test_bare_prompts_and_plain_text_need_no_labels(chat):
    task, old = (
        [{"prompt": user} for user, _ in chat.task[:20]],
        [user + reply for user, reply in chat.old[:20]],
    )
    result = caba.repair(chat.base, chat.lora, task=task, rehearsal=old, max_new_tokens=3)
    assert (result.before.agreement, result.before.accuracy, result.written) == (1, None, 12)
    assert 0 < worst(plain_drift(load(chat.base), result.model)) < result.before.worst_kl


def test_an_interrupted_repair_writes_no_model_and_goes_on_to_the_same_one(
    chat, recipe, tmp_path, monkeypatch
):
    recipe(steps=4, later_steps=3, rounds=2, room=1e-9)
    monkeypatch.setattr("caba._repair.language.rounds._SECONDS_BETWEEN_SAVES", -1)
    steps, out = [], tmp_path / "out"

    def run(*, stop=None, **options):
        def progress(stage, done, _):
            if (stage, done) == stop:
                raise KeyboardInterrupt
            steps.extend([done] * stage.startswith("Training"))

        return caba.repair(chat.base, chat.lora, **chat.data, progress=progress, **{"out": out} | options)

    run(out=tmp_path / "whole")
    assert run(time_limit=1e-9).ending == "time"
    partial = (out / "adapter_model.safetensors").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        run(stop=("Training, round 2", 1))
    assert (out / "adapter_model.safetensors").read_bytes() == partial
    assert run().rounds == 2
    assert steps == [0, 1, 2, 3, 0, 1, 2] * 2
    resumed, whole = (load_file(f / "adapter_model.safetensors") for f in (out, tmp_path / "whole"))
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


@pytest.mark.parametrize("content", ["", "{not json\n", '{"question": "Hi"}\n'])
@pytest.mark.parametrize("role", ["task", "rehearsal"])
def test_a_bad_file_exits_2_before_any_model_is_loaded(cli, chat, tmp_path, monkeypatch, role, content):
    monkeypatch.delattr("caba._repair.language.rounds.Workshop")
    for name, data in chat.data.items():
        (tmp_path / f"{name}.jsonl").write_text(content if name == role else "\n".join(map(json.dumps, data)))
    files = ["--task", tmp_path / "task.jsonl", "--rehearsal", tmp_path / "rehearsal.jsonl"]
    run = cli("repair", chat.base, chat.lora, *files, "--out", tmp_path / "out")
    assert (run.status, (tmp_path / "out").exists()) == (2, False)
    assert f"{role}.jsonl" in run.err


def test_a_candidate_with_nothing_to_correct_is_refused(chat, tmp_path):
    head_only = make_adapter(chat.base, tmp_path / "lora", target_modules=["embed_tokens"])
    with pytest.raises(caba.InputError, match="no linear layer"):
        caba.repair(chat.base, head_only, **chat.data)
    with pytest.raises(caba.InputError, match="changes no weight"):
        caba.repair(chat.lora, chat.lora, **chat.data)
