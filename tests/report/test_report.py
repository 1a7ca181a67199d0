"""What a report says, and what it leaves out."""

import math
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import caba
from tests.report.conftest import HOSTILE
from tests.store import world
from tests.store.world import evidence, head


def rendered(markdown):
    return MarkdownIt("commonmark").enable("table").render(markdown)


def test_the_figures_are_the_receipts(store):
    change, report = store.show().change, store.report(markdown=True)
    assert f"## ACCEPT: v1 ships, with {100 * change.gate.step:g}% of the update" in report
    assert f"| `{change.gate.measurement.worst_anchor}`" in report
    for claim in change.utility.claims:
        assert f"| v0 | 600 | {claim.wins} | {claim.losses} |" in report
        assert f"{claim.lower:+.3f} to {claim.upper:+.3f}".replace("-", "−") in report


def test_each_kind_of_decision_has_its_headline(store):
    def headline(**options):
        page = store.report(**options)
        (words,) = re.findall("<h1>(.*)</h1>", page)
        assert words in store.report(markdown=True, **options)
        return words

    store.propose(head(drift=50))
    assert headline() == "v1 stays: no step of the update fits"
    for rate, words in ((0.2, "is against the update"), (0.86, "does not decide")):
        store.propose(head(skill=1))
        assert headline().endswith("awaits evidence")
        store.admit(evidence(staged={"old": rate, "new": 1}, v0={"old": 1}, v1={"new": 1}))
        assert headline() == f"v1 stays: the evidence {words}"
    store.override(head(drift=50), reason="outage")
    assert headline() == "v2 shipped without either key"
    assert headline(entry=4).startswith("v1 ships")
    assert "v2 serves now" in store.report(entry=4)
    with pytest.raises(caba.InputError, match="Entry 1 is not a decision"):
        store.report(entry=1)
    assert "v0 serves" in caba.Store.init(head(), "new").report()


def test_error_spent_is_what_each_attempt_was_charged_at_its_own_delta(store):
    store.propose(head(skill=1))
    world.edit_contract("delta = 0.05", "delta = 0.1")
    store.propose(head(skill=1))
    w1, w2, w3 = (6 / (math.pi * n) ** 2 for n in (1, 2, 3))
    spent = 0.05 * (0.1 * w1 + 0.1 * w2 + 0.9 * w1) + 0.1 * (0.1 * w3 + 0.9 * w2)
    assert f"Error spent: {100 * spent:.3g}% of δ = 10%, in 3 attempts" in store.report(markdown=True)


@pytest.mark.parametrize("markdown", [False, True])
def test_a_blind_report_names_no_anchor(store, markdown):
    store.mark_anchors("quarantine", "first/3")
    store.propose(head(drift=50))
    for entry in (4, 6):
        assert "first/" in store.report(entry=entry, markdown=markdown)
        assert "first/" not in store.report(entry=entry, markdown=markdown, blind=True)


def test_a_one_off_gate_and_the_files_that_may_be_replaced(cli):
    step = caba.gate(head(), head(drift=1), world.anchors(), out="shipped").step
    for _ in range(2):
        assert cli("report", "shipped").status == 0
    assert f"{100 * step:g}% of the update may ship" in Path("report.html").read_text(encoding="utf-8")
    Path("notes.md").write_text("mine")
    assert (cli("report", "shipped", "--out", "notes.md").status, Path("notes.md").read_text()) == (2, "mine")
    world.saved(head(), "shipped/model.npz")
    assert cli("report", "shipped").status == 5


def test_hostile_text_stays_text_and_anchor_text_can_be_left_out(hostile, cli):
    for line in (
        "status",
        "log",
        "show 5",
        "show 6",
        "show 7",
        "anchors list",
        "anchors list --all",
        "tasks list",
    ):
        run = cli(*line.split())
        assert (run.status, "\x1b" in run.out, "\x07" in run.out) == (0, False, False)
        assert r"\x1b[2J" in run.out, line
    assert "[bold red]" in cli("tasks", "list").out
    assert "\x1b" not in cli("anchors", "remove", "--tag", "x").err

    markdown = hostile.report(markdown=True, anchor_text=True)
    for page in (hostile.report(), rendered(markdown)):
        assert not re.search(r"<(script|img|a |em>)|<strong>b|<h1>e|\x1b", page)
        cells = [re.sub("<[^>]*>", "", cell).strip() for cell in re.findall("<td.*?</td>", page, re.DOTALL)]
        assert not [cell for cell in cells if re.match(r"[=@]|[+-]\D", cell)]
    assert HOSTILE[0].replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;") in rendered(markdown)

    (context, *_) = (anchor["context"] for anchor in hostile.details(5)["worst"])
    assert context
    assert 'class="mono context"' in hostile.report()
    assert 'class="mono context"' not in hostile.report(anchor_text=False)
    assert ("After the text" in markdown, "After the text" in hostile.report(markdown=True)) == (True, False)
