"""Outputs that look nearer than they are when read as one row of logits."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import caba

ROWS = np.float32(np.random.default_rng(0).normal(size=(40, 4)))


class Ending(nn.Module):
    def __init__(self, bias, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(4, len(bias)), ending
        self.layer.weight.data.fill_(0.01)
        self.layer.bias.data = torch.tensor(bias)

    def forward(self, x):
        return self.ending(self.layer(x))


def clamped(x):
    return x.sigmoid().clamp(1e-6, 1 - 1e-6)


def positive_class(x):
    return x.softmax(1)[:, 1]


def two_heads(x):
    return x.view(-1, 2, 2).softmax(2).view(-1, 4)


def mean_and_spread(x):
    return x, torch.zeros(2)


@pytest.mark.parametrize(
    ("ending", "before", "after"),
    [
        (clamped, [-1.0], [1.0]),
        (clamped, [-3.0, -3.0], [3.0, 3.0]),
        (positive_class, [1.0, 0.0], [0.0, 1.0]),
        (two_heads, [9.0, 0.0, -9.0, -13.0], [9.0, 0.0, -13.0, -9.0]),
        (mean_and_spread, [-5.0, -5.0], [5.0, 5.0]),
    ],
)
def test_an_update_that_changes_every_answer_is_never_passed_whole(ending, before, after):
    with pytest.raises(caba.InputError, match=r"look like probabilities|cannot tell what it predicts"):
        caba.gate(Ending(before, ending), Ending(after, ending), ROWS)


def test_a_scripted_sigmoid_is_not_taken_for_a_logit():
    current = nn.Sequential(Ending([-1.0], nn.Identity()).layer, nn.Sigmoid())
    candidate = copy.deepcopy(current)
    candidate[0].bias.data += 2
    with warnings.catch_warnings(action="ignore"):
        scripted = [torch.jit.script(model) for model in (current, candidate)]
        with pytest.raises(caba.InputError, match="look like probabilities"):
            caba.gate(*scripted, ROWS)
    assert caba.gate(current, candidate, ROWS).step < 0.5


def test_a_caller_in_inference_mode_gets_the_same_step():
    current, candidate = (Ending([bias, 0.0], nn.Identity()) for bias in (-1.0, 1.0))
    with torch.inference_mode():
        inside = caba.gate(current, candidate, ROWS).step
    assert inside == caba.gate(current, candidate, ROWS).step < 1


def test_logits_that_happen_to_lie_between_0_and_1_are_logits():
    current, candidate = (Ending([bias], torch.flatten) for bias in (0.4, 0.6))
    assert caba.gate(current, candidate, ROWS).step == 1
