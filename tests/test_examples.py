"""The manual: its examples, its links, the pages that are written from the code, and the demo."""

import doctest
import json
import re
import runpy
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import caba
from tests.store.conftest import home  # noqa: F401 - Every test works in an empty folder.

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = [name for name in caba.__all__ if ">>>" in getattr(caba, name).__doc__]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(block):
    return [shlex.split(line[2:], comments=True) for line in block.splitlines() if line.startswith("$ ")]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(sys.modules[getattr(caba, name).__module__])
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/anchors.md",
        "docs/audit.md",
        "docs/bounds.md",
        "docs/contracts.md",
        "docs/gate.md",
        "docs/guide-classifier.md",
        "docs/live-evaluation.md",
        "docs/models.md",
        "docs/repair.md",
        "docs/utility.md",
    ],
)
def test_examples_hold_what_they_assert(page):
    examples = blocks(page, "python")
    assert examples
    for example in examples:
        assert "assert " in example
        exec(example, {})


@pytest.mark.parametrize("page", ["docs/guide-policy.md", "docs/torch-models.md"])
def test_a_page_runs_from_top_to_bottom(page):
    pytest.importorskip("torch")
    code = "".join(blocks(page, "python"))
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_shown_has_the_options_shown(page, cli):
    for program, *words in commands("".join(blocks(page, "console"))):
        if program.endswith("caba"):
            shown = cli(*words[: 1 + (words[0] in ("anchors", "tasks"))], "--help")
            assert {word for word in words if word.startswith("--")} <= set(shown.out.split()), words


def test_the_reference_is_current_and_short():
    for name, text in runpy.run_path(ROOT / "docs" / "reference.py")["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "Run make reference."
        assert len(text.split()) < 4500
    assert len(caba.__all__) <= 25


def test_the_readme_reaches_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text(encoding="utf-8")))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_language_guide_ships_two_weeks_from_fresh_runners(cli, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    from tests.tool_calling import TOOLS, Traffic, fit, write_base

    page, traffic = "docs/guide-language.md", Traffic()
    once, weekly = map(commands, blocks(page, "console"))
    monkeypatch.setenv("CABA_DATABASE", f"sqlite:///{tmp_path / 'ledger'}")
    monkeypatch.setenv("CABA_ARTIFACTS", str(tmp_path / "artifacts"))
    write_base("my-model", traffic)
    traffic.write("traffic.jsonl", TOOLS[:1], 40)
    assert [cli(*words[1:]).status for words in once] == [0] * len(once)

    def train(old):
        new = map(json.loads, Path("week/train.jsonl").read_text().splitlines())
        with warnings.catch_warnings(action="ignore"):
            exec(*blocks(page, "python"), script := {})
            fit(script["model"], [*new, *old], 60).save_pretrained("candidate")

    for week in (1, 2):
        last = Path.cwd()
        (runner := tmp_path / f"runner{week}").mkdir()
        shutil.copy("caba.toml", runner)
        monkeypatch.chdir(runner)
        shutil.rmtree(last)
        traffic.write("week.jsonl", [TOOLS[week]], 60)
        traffic.write("test.jsonl", TOOLS[: week + 1], 80)
        for program, *words in weekly:
            if program == "python":
                train(traffic.take(TOOLS[:week], 60))
            else:
                done = cli(*(TOOLS[week] if word == "timer" else word for word in words))
                assert done.status == 0, done.out + done.err
        assert f"v{week} ships" in Path("decision.md").read_text(encoding="utf-8")
    assert cli("verify", "--recompute").status == 0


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
    (shown,) = blocks("README.md", "text")
    assert " ".join(shown.split()) in " ".join(cli("demo", "--out", tmp_path / "demo").out.split())
