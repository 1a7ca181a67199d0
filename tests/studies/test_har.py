from dataclasses import replace

import numpy as np
import pytest

import caba
from studies import gates, har
from studies._sensors.data import Rows, load
from studies._sensors.stream import (
    Decision,
    Settings,
    Stream,
    Update,
    accuracy,
    gated,
    kl,
    kl_penalised,
    plain,
    summarise,
    unrestricted,
)


def test_training_is_torchs_adam_on_cross_entropy_and_kl(toy):
    torch = pytest.importorskip("torch")
    stream = Stream(toy, 0, Settings(batch=1000, epochs=20, learning_rate=0.02))
    update = Update(stream, 1, stream.first)
    # With one rehearsal row, every draw is that row.
    rehearsed, rows, layer = update.old.train[:1], update.new.train, torch.nn.Linear(8, 6)
    layer.load_state_dict(
        {"weight": torch.tensor(stream.first.weight), "bias": torch.tensor(stream.first.bias)}
    )
    kept, optimiser = (
        layer(torch.tensor(rehearsed.features)).softmax(1).detach(),
        torch.optim.Adam(layer.parameters(), 0.02),
    )
    for _ in range(20):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            layer(torch.tensor(rows.features)), torch.tensor(rows.labels)
        )
        logs = layer(torch.tensor(rehearsed.features)).log_softmax(1)
        (loss + 10 * torch.nn.functional.kl_div(logs, kept, reduction="batchmean")).backward()
        optimiser.step()
    assert np.allclose(kl_penalised(update, rehearsed).weight, layer.weight.detach(), atol=1e-3)


@pytest.mark.parametrize("propose", gates.CANDIDATES.values(), ids=gates.CANDIDATES)
def test_no_gated_candidate_depends_on_an_anchor_or_a_test_row(propose, toy, brisk, stream):
    blind = Stream(toy, 0, brisk)
    for group in blind.groups:
        group.anchors.features[:] = np.nan
    blind.groups = [
        replace(group, test=Rows(group.test.features * np.nan, group.test.labels)) for group in blind.groups
    ]
    assert np.array_equal(*(propose(Update(own, 2, own.first)).weight for own in (stream, blind)))


def test_blocks_keep_an_anchors_neighbours_out_of_training(toy):
    def neighbours(split):
        group = Stream(toy, 0, Settings(split=split, epochs=1)).groups[0]
        train, held = (
            np.flatnonzero(np.isin(toy[0][0].features[:, 0], p.features[:, 0]))
            for p in (group.train, group.anchors)
        )
        return np.abs(train[:, None] - held).min()

    assert (neighbours("row"), neighbours("block")) == (1, 2)


def test_the_gate_keeps_the_largest_step_by_the_studys_own_arithmetic(stream):
    decisions = stream.run(plain, gated)
    assert any(0 < decision.step < 1 for decision in decisions)
    for decision in decisions:
        before, after, fitting = decision.update.current, decision.candidate, [0.0]
        for step in np.arange(1, 21) / 20:
            blend = caba.Head(
                *((1 - step) * getattr(before, n) + step * getattr(after, n) for n in ("weight", "bias"))
            )
            fitting += [step] * bool(kl(before, blend, decision.update.old.anchors).max() <= 0.05)
        assert decision.step == max(fitting)


def test_forgetting_is_the_fall_from_a_groups_best_since_its_arrival(stream):
    *kept, last = stream.run(plain, unrestricted)
    ruined = caba.Head(np.zeros((6, 8)), np.arange(6.0))
    heads = [stream.first, *(decision.shipped for decision in kept)]
    bests = [max(accuracy(head, stream.groups[k].test) for head in heads[k:]) for k in range(4)]
    summary = summarise([*kept, Decision(last.update, ruined, ruined, 1.0)])
    assert summary["accuracy"] == pytest.approx(100 / 6)
    assert summary["forgetting"] == pytest.approx(sum(best - 100 / 6 for best in bests) / 5)


def test_the_json_maps_each_method_to_its_figures(command, toy_file):
    result = command(har, "--data", toy_file, "--seeds", 2)
    assert list(result) == ["finetune", "replay", "caba", "frozen", "caba-0.02", "caba-repair"]
    for record in result.values():
        assert record["accuracy"] == np.mean([own["accuracy"] for own in record["by_seed"]])
    assert result["frozen"]["forgetting"] == result["frozen"]["worst_kl"] == 0


def test_the_papers_four_methods_come_within_a_point_of_it(real_file, monkeypatch):
    monkeypatch.setattr(har, "METHODS", {name: har.METHODS[name] for name in har.PAPER})
    result = har.run(load(real_file), range(3), Settings())
    for name, figures in har.PAPER.items():
        assert {field: result[name][field] for field in figures} == pytest.approx(figures, abs=1)
