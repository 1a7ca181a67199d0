import json

import numpy as np
import pytest

import caba

# Valid; forgets; gains too little; both.
POOL = {"gains": [0.2, 0.2, 0.01, 0.0], "changes": [[0, 0.5 - 0.55], [0, -0.2], [0, 0], [-0.3, 0]]}


def test_counts():
    rounds = [caba.Round(seed=0, adopted=adopted, episodes=100, **POOL) for adopted in (0, 1, 2, 3, None)]
    rounds.append(caba.Round(seed=1, adopted=None, gains=[0.0], episodes=40))
    record = caba.audit(rounds, min_gain=0.05)
    found = {name: (v["count"], v["total"]) for name, v in record.to_dict().items() if isinstance(v, dict)}
    assert found == {
        "admissions": (4, 6),
        "opportunities": (5, 6),
        "missed": (4, 5),
        "violations": (3, 4),
        "retention_violations": (2, 4),
        "gain_violations": (2, 4),
        "episodes": (540, 6),
    }
    assert json.loads(json.dumps(record.to_dict()))["episodes"]["value"] == 90


def test_a_ratio_over_nothing_is_undefined():
    record = caba.audit(caba.Round(seed=seed, adopted=None, changes=[[-1.0]]) for seed in range(3))
    assert (record.admissions.value, record.missed.value, record.violations.value) == (0, None, None)
    assert record.missed.interval is None


def test_a_rounds_own_margins():
    entry = {"seed": 0, "adopted": 0, "changes": [[-20.0, 0.0]]}
    assert [caba.audit([caba.Round(**entry, margins=m)]).violations.count for m in ([25, 0.05], None)] == [
        0,
        1,
    ]


def test_the_bootstrap_resamples_whole_seeds():
    # Rounds within a seed agree, so 32 seeds are worth 32 coins, not 256.
    rounds = [caba.Round(seed=s, adopted=0 if s % 2 else None, **POOL) for s in range(32) for _ in range(8)]
    half_width = 1.96 * 0.5 / np.sqrt(32)
    assert caba.audit(rounds).admissions.interval == pytest.approx(
        (0.5 - half_width, 0.5 + half_width), abs=0.03
    )
    assert caba.audit(rounds[::-1]) == caba.audit(rounds)
    assert caba.audit(rounds[:8]).admissions.interval is None


@pytest.mark.parametrize(
    "fields",
    [
        {"adopted": None},
        {"adopted": 4, **POOL},
        {"adopted": -1, **POOL},
        {"adopted": True, **POOL},
        {"adopted": 0, "gains": [np.nan]},
        {"adopted": 0, "gains": [0.1], "changes": [[0], [0]]},
        {"adopted": 0, "changes": [0.0, 0.0]},
        {"adopted": 0, "margins": [1, 2, 3], **POOL},
    ],
)
def test_rounds_that_do_not_fit(fields):
    with pytest.raises(caba.InputError, match="Round 0"):
        caba.audit([caba.Round(seed=0, **fields)])
