import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import caba
from caba._cli import main
from tests.report.conftest import HOSTILE
from tests.store import world
from tests.store.world import head


def shown(page, result):
    page.set_content(result._repr_html_())
    assert page.locator("script, img, a, style").count() == 0
    return page.inner_text("body")


def test_each_result_shows_its_verdict_and_figures_and_names_stay_text(browser, store):
    anchors = world.frame(world.rows("old", 3, 1), id=HOSTILE)
    result = caba.gate(head(), head(drift=0.4), anchors)
    scores = {name: [1] * 200 for name in (*HOSTILE, *"abcdefghijklmnopqrstuvwxyz")}
    expected = [
        (result, ["ACCEPT", f"Step {result.step:g}", f"{result.worst_kl:.3g}", HOSTILE[0], r"\x1b[2J"]),
        (result.drift, ["DRIFT", f"Mean {result.drift.mean_kl:.3g}"]),
        (
            caba.compare(scores, scores | {"z": [0] * 200}),
            ["REJECT", "z\tprotected\t200\t0\t200", "and 9 more"],
        ),
        (caba.plan(budget=200), ["PLAN", "gaffke", "Chance at budget"]),
        (store, ["v1 serves", "first\t60\tv0"]),
        (store.propose(head(skill=1.1)), ["STAGED", "Serving v1", "first/"]),
    ]
    page = browser.new_page(offline=True)
    for subject, parts in expected:
        text = shown(page, subject)
        assert [part for part in parts if part not in text] == []
    assert "first/" not in shown(page, store.propose(head(drift=50), blind=True))


def test_a_card_holds_no_anchors_text():
    language = pytest.importorskip("tests.retention.language")
    language.save_model(language.make_model(), "base")
    anchors = [{"id": "only", "prompt": "a secret", "completion": "~~~~"}]
    result = caba.gate("base", language.make_adapter("base", "lora"), anchors)
    assert "secret" in result.drift.worst[0].context
    card = result._repr_html_()
    assert ("only" in card, "secret" in card, "Moved most" in card) == (True, False, False)
    assert "secret" in result.report()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("caba ro", ["plain,rollback"]),
        ("caba anchors quar", ["plain,quarantine"]),
        ("caba gate --min", ["plain,--min-step"]),
        ("caba gate a b --contract anchor-", ["plain,anchor-mean", "plain,anchor-sum"]),
        ("caba gate mo", ["file,mo"]),
        ("caba gate a b --anchors he", ["file,he"]),
        ("caba anchors add he", ["file,he"]),
        ("caba propose a --new-task ba", []),
    ],
)
def test_completions(line, offered):
    asked = {"_CABA_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert CliRunner().invoke(main, prog_name="caba", env=asked).stdout.split() == offered


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_itself_completes():
    script = """eval "$(caba completion bash)"; COMP_WORDS=(caba wi); COMP_CWORD=1
        _caba_completion caba; echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert run.stdout == "withdraw\n"


def test_a_mistyped_command_gets_a_suggestion(cli):
    run = cli("propse")
    assert (run.status, "Did you mean 'propose'?" in run.err) == (2, True)
