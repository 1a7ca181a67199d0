"""The examples in docstrings and in the gate's pages, and the demo."""

import doctest
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import caba

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = [name for name in caba.__all__ if ">>>" in getattr(caba, name).__doc__]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(sys.modules[getattr(caba, name).__module__])
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/audit.md",
        "docs/bounds.md",
        "docs/contracts.md",
        "docs/gate.md",
        "docs/guide-classifier.md",
        "docs/live-evaluation.md",
        "docs/models.md",
        "docs/utility.md",
    ],
)
def test_examples_hold_what_they_assert(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        assert "assert " in example
        exec(example, {})


@pytest.mark.parametrize("page", ["docs/guide-policy.md", "docs/torch-models.md"])
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, section in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if section:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_demo_keeps_the_old_skill_and_learns_the_new_one(cli, tmp_path):
    from caba._workflow.demo.digits import Digits

    story = cli("demo", "--out", tmp_path / "demo", "--json").json

    first, *weeks = story["weeks"]
    assert [week["verdict"] == "accept" for week in weeks] == [False, True, True, False]
    assert max(week["ungated"]["scans"] for week in weeks) < 0.8 < first["ungated"]["scans"]
    assert min(week["gated"]["scans"] for week in weeks) > first["gated"]["scans"] - 0.02
    unseen = Digits.load()[900:]
    with np.load(tmp_path / "demo" / "serving" / "model.npz") as archive:
        shipped = dict(archive)
    right = (unseen.negatives @ shipped["weight"].T + shipped["bias"]).argmax(1) == unseen.labels
    assert right.mean() == weeks[-1]["gated"]["negatives"] > 0.9
    assert "<svg" in Path(story["report"]).read_text(encoding="utf-8")
    assert cli("demo", "--out", tmp_path / "demo").status == 2


def test_the_readme_shows_what_the_demo_prints(cli, tmp_path):
    (shown,) = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert " ".join(shown.split()) in " ".join(cli("demo", "--out", tmp_path).out.split())
