import pytest

from studies import gates


@pytest.fixture
def result(command, toy_file, brisk, monkeypatch):
    monkeypatch.setattr(gates, "Settings", lambda: brisk)
    # What repair may see is tested apart, and it is the slowest part.
    monkeypatch.delitem(gates.CANDIDATES, "repaired")
    return command(gates, "--data", toy_file, "--seeds", 1)


def test_each_gate_holds_its_own_figure_and_only_that(result):
    for design in ("identical", "end-to-end"):
        for own in result[design].values():
            assert own["unrestricted"]["step"]["value"] == 1
            assert own["worst-anchor"]["worst_kl"]["value"] <= 0.05
            assert own["mean-kl"]["mean_kl"]["value"] <= 0.05
            assert own["mean-kl-0.001"]["mean_kl"]["value"] <= 0.001
        assert result[design]["plain"]["mean-kl"]["worst_kl"]["value"] > 0.05
    whole = {name: own["unrestricted"]["mean_kl"]["value"] for name, own in result["identical"].items()}
    assert whole["kl-penalised"] < whole["replay"] < whole["plain"]
    # The identical candidates are those of the plain, ungated stream.
    assert whole["plain"] == result["end-to-end"]["plain"]["unrestricted"]["mean_kl"]["value"]


def test_every_gate_is_offered_the_same_head_and_candidate(stream, monkeypatch):
    offers, commit = {}, gates.commit

    def recording(gate, update, candidate):
        offers.setdefault(gate, []).append((update.current, candidate))
        return commit(gate, update, candidate)

    monkeypatch.setattr(gates, "commit", recording)
    monkeypatch.setattr(gates, "CANDIDATES", {"replay": gates.replay})
    gates.identical(stream)
    assert list(offers) == list(gates.GATES)
    assert len({tuple(own) for own in offers.values()}) == 1
