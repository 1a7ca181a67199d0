import itertools
import os
import sys
from pathlib import Path

import pytest

import caba


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_same_two_models_may_be_gated_again_into_one_folder(cli, heads):
    assert cli(*heads.gate).status == 0
    assert cli(*heads.gate, "--budget", 1e-9).status == 3
    assert sorted(path.name for path in heads.out.iterdir()) == ["receipt.json"]


@pytest.mark.parametrize("change", ["other inputs", "its own model", "a note", "an edited model"])
def test_an_earlier_result_that_could_not_be_made_again_is_kept(cli, heads, change):
    cli(*heads.gate)
    if change == "other inputs":
        heads.gate[1:3] = heads.candidate, heads.current
    elif change == "its own model":
        heads.gate[1] = heads.out / "model.npz"
    else:
        (heads.out / ("notes.md" if change == "a note" else "model.npz")).write_text("mine")
    before = contents(heads.out)

    assert cli(*heads.gate).status == 2
    assert contents(heads.out) == before


def test_the_working_folder_is_never_replaced(cli, heads, monkeypatch):
    heads.out.mkdir()
    monkeypatch.chdir(heads.out)
    assert "working folder" in cli(*heads.gate).err


@pytest.mark.parametrize("platform", [sys.platform, "one that cannot swap two folders"])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_write_leaves_the_old_result_or_the_new(
    heads, tmp_path, monkeypatch, failure, platform
):
    old = caba.gate(heads.current, heads.candidate, heads.anchors, out=heads.out)
    new = caba.gate(heads.current, heads.candidate, heads.anchors, budget=0.01)
    entries, steps_found = sorted(path.name for path in tmp_path.iterdir()), []
    for failing_call in itertools.count():
        calls = itertools.count()

        def failing(real, calls=calls, failing_call=failing_call):
            def call(*arguments):
                if next(calls) == failing_call:
                    raise failure
                return real(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            for owner, name in ((Path, "write_bytes"), (Path, "rename"), (os, "fsync")):
                patch.setattr(owner, name, failing(getattr(owner, name)))
            try:
                new.save(heads.out)
                break
            except (caba.InputError, KeyboardInterrupt):
                pass
        steps_found.append(caba.verify(heads.out).step)
        assert sorted(path.name for path in tmp_path.iterdir()) == entries
    assert steps_found == [old.step] * (5 if platform == "linux" else 7) + [new.step]
