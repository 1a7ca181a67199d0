from dataclasses import replace

import numpy as np
import pytest

from studies import proxy

SETTINGS = proxy.Settings()


@pytest.mark.parametrize("displacement", [0.3, 0.52, 0.6, 0.65, 0.66, 0.75, 0.8])
def test_success_is_the_share_of_targets_reached(displacement):
    targets = np.linspace(0.57, 0.73, 100_001)
    expected = np.mean(np.abs(displacement - targets) <= 0.06)
    assert proxy.success(displacement, SETTINGS) == pytest.approx(expected, abs=1e-4)


def test_only_fresh_feedback_rewards_asking_the_same_question_again():
    stuck = replace(SETTINGS, pushes=(0.65, 0.65))
    reused, fresh = ([s for _, s in proxy.search(0, 1.0, "random", kind, stuck)] for kind in proxy.FEEDBACKS)
    assert len(set(reused)) == 1
    assert fresh == sorted(fresh)
    assert fresh[-1] > 0.85 > proxy.success(0.65, SETTINGS)


def test_curvature_makes_the_model_gap_and_queries_the_selection_gap(command):
    result = command(proxy, "--seeds", 8)
    assert result["searches"] == 2 * 2 * 2 * 4 * 8
    for cell in result["cells"]:
        score, _, true, model, selection = (cell[name]["value"] for name in proxy.FIGURES)
        assert score - true == pytest.approx(model + selection)
        if cell["curvature"] == 0:
            assert abs(model) < 2
        elif cell["queries"] == 256:
            assert model > 30
        if (cell["queries"], cell["feedback"]) == (256, "fresh"):
            assert selection > 8
