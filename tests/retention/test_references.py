import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caba
from caba._models.kinds import open_update
from caba._models.update import Settings
from caba._progress import silent
from caba._workflow.retention import Reference, Terms, decide
from tests.retention.language import (
    ANCHORS,
    PAIRS,
    jitter,
    load,
    make_adapter,
    plain_drift,
    save_model,
    worst,
)
from tests.retention.test_heads import blend, plain_kl


def terms(budget):
    return Terms(budget, grid=0.05, min_step=0, temperature=1, allow_empty_anchors=False, trace=False)


@given(st.integers(0, 2**32), st.sampled_from([0.01, 0.1, 0.3]))
def test_a_step_fits_every_reference_as_in_an_exhaustive_loop(seed, budget):
    rng = np.random.default_rng(seed)
    old = {"weight": rng.normal(size=(3, 4)), "bias": rng.normal(size=3)}
    new = {k: v + 0.2 * rng.normal(size=v.shape) for k, v in old.items()}
    # References near the path make small steps fail where larger ones pass.
    pinned = [
        {k: v + 0.05 * rng.normal(size=v.shape) for k, v in blend(old, new, s).items()} for s in (0.6, -0.1)
    ]
    rows, groups = rng.normal(size=(20, 4)), [np.arange(0, 20, 2), np.arange(15, 20)]

    def drifts(step):
        shipped = blend(old, new, step)
        return plain_kl(old, shipped, rows).max(), [
            plain_kl(p, shipped, rows[g]).max() for p, g in zip(pinned, groups, strict=True)
        ]

    update = open_update(caba.Head(**old), caba.Head(**new), rows, Settings(), allow_empty=False)
    references = [Reference(f"r{n}", caba.Head(**pinned[n]), groups[n], budget) for n in range(2)]
    decision = decide(update, terms(0.1), silent, references)

    passing = [k / 20 for k in range(1, 21) if drifts(k / 20)[0] <= 0.1 and max(drifts(k / 20)[1]) <= budget]
    assert decision.outcome.step == max(passing, default=0)
    own, others = drifts(decision.outcome.step or 1)
    assert [decision.drift.worst_kl, *(r.worst_kl for r in decision.references)] == pytest.approx(
        [own, *others]
    )
    for step, witness in decision.outcome.witnesses.items():
        start = pinned[int(witness.limit.reference[1])] if witness.limit.reference else old
        assert witness.kl == pytest.approx(plain_kl(start, blend(old, new, step), rows)[witness.anchor])


@pytest.mark.parametrize("kind", ["the base", "an adapter", "another checkpoint", "the current model"])
def test_a_language_model_of_any_kind_can_be_the_reference(base, lora, tmp_path, kind):
    current = make_adapter(base, tmp_path / "current", seed=2, modules_to_save=["lm_head"])
    folder = {
        "the base": lambda: base,
        "an adapter": lambda: make_adapter(base, tmp_path / "pinned", seed=3, modules_to_save=["lm_head"]),
        "another checkpoint": lambda: save_model(jitter(load(base), 0.01), tmp_path / "pinned"),
        "the current model": lambda: current,
    }[kind]()
    pinned = load(folder, base if (folder / "adapter_config.json").exists() else None)
    budget = 0.8 * worst(plain_drift(pinned, load(lora, base), PAIRS[2:5]))

    update = open_update(current, lora, ANCHORS, Settings(), allow_empty=False)
    decision = decide(update, terms(100), silent, [Reference("old", folder, np.arange(2, 5), budget)])

    assert 0 < decision.outcome.step < 1
    assert {witness.limit.reference for witness in decision.outcome.witnesses.values()} == {"old"}
    shipped = decision.policy.model()
    assert decision.references[0].worst_kl == pytest.approx(
        worst(plain_drift(pinned, shipped, PAIRS[2:5])), rel=1e-3
    )
    assert decision.drift.worst_kl == pytest.approx(
        worst(plain_drift(load(current, base), shipped)), rel=1e-3
    )
