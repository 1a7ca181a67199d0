import numpy as np
import pytest

from caba._models.kept import Shelf, prune_kept
from caba._models.kinds import open_update
from caba._models.language.reading import Keeper
from caba._models.stored import model_files
from caba._models.update import Settings
from caba._workflow.retention import decide
from tests.retention.language import ANCHORS, make_adapter
from tests.retention.test_references import terms


def run(current, candidate, kept, anchors=ANCHORS, secret=b"ours"):
    """A decision, and whether the current model had to read anchors for it."""
    stages = set()
    update = open_update(
        current, candidate, anchors, Settings(kept=kept, kept_secret=secret), allow_empty=False
    )
    decision = decide(update, terms(0.05), lambda stage, *_: stages.add(stage))
    return decision, "Current model" in stages, update.provenance()


def assert_same(one, other):
    assert one.outcome.step == other.outcome.step > 0
    np.testing.assert_allclose(one.scores.kl, other.scores.kl, atol=1e-5)


def test_a_second_decision_does_not_run_the_current_model(base, lora, tmp_path):
    (cold, ran_cold, _), (warm, ran_warm, _) = (run(base, lora, tmp_path / "kept") for _ in range(2))
    assert (ran_cold, ran_warm) == (True, False)
    assert_same(cold, warm)
    assert (tmp_path / "kept").stat().st_mode & 0o077 == 0
    assert run(base, lora, tmp_path / "kept", [*ANCHORS, {"text": "A new anchor"}])[1]


def test_what_ships_is_kept_for_the_next_decision(base, lora, tmp_path):
    (tmp_path / "v1").mkdir()
    run(base, lora, tmp_path / "kept")[0].policy.save(tmp_path / "v1")
    candidate = make_adapter(base, tmp_path / "next", seed=5, scale=0.1)

    warm, ran, _ = run(tmp_path / "v1", candidate, tmp_path / "kept")

    assert not ran
    assert_same(warm, run(tmp_path / "v1", candidate, None)[0])


@pytest.mark.parametrize("harm", ["edited", "swapped", "another key", "wrong but authentic", "pruned"])
def test_outputs_that_cannot_be_trusted_are_computed_again(base, lora, tmp_path, monkeypatch, harm):
    kept = tmp_path / "kept"
    with monkeypatch.context() as patch:
        if harm == "wrong but authentic":
            put = Keeper.put
            patch.setattr(
                Keeper,
                "put",
                lambda self, content, *key: put(self, content if len(key) > 1 else bytes(len(content)), *key),
            )
        cold = run(base, lora, kept)[0]
    one, other, *_ = (path for path in kept.glob("*/*") if path.parent.name != "shared")
    if harm == "edited":
        one.write_bytes(one.read_bytes()[:-4] + b"\0\0\0\0")
    elif harm == "swapped":
        one.write_bytes(other.read_bytes())
    elif harm == "pruned":
        assert prune_kept(kept, [one.parent.name]) == 0 < prune_kept(kept, [])

    again, ran, _ = run(base, lora, kept, secret=b"theirs" if harm == "another key" else b"ours")

    assert ran
    assert_same(cold, again)


def test_a_reply_is_written_once_and_its_author_remembered(base, lora, tmp_path):
    prompts = [{"prompt": "Once"}, {"prompt": "Twice"}]
    first = run(base, lora, tmp_path / "kept", prompts)[2]
    later = run(lora, make_adapter(base, tmp_path / "next", seed=5), tmp_path / "kept", prompts)[2]
    assert (later.tokens, later.replies) == (first.tokens, first.replies)
    assert first.current.files == model_files(base).files != later.current.files


def test_a_full_disk_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    shelf = Shelf(tmp_path / "file", b"")
    shelf.put(b"outputs", "key")
    assert shelf.get("key") is None
