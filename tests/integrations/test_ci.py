"""JUnit as a stock parser reads it, and the GitHub workflows: linted, and their scripts run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from junitparser import JUnitXml

import caba
from caba._receipts.signing import new_key_pair
from tests.integrations.conftest import ROOT
from tests.report.conftest import HOSTILE
from tests.store import world
from tests.store.world import head

WORKFLOWS = ROOT / "examples" / "github"
needs_shell = pytest.mark.skipif(not all(map(shutil.which, ["bash", "jq"])), reason="needs bash and jq")


def cases(path):
    (suite,) = JUnitXml.fromfile(str(path))
    found = {case.name: type(case.result[0]).__name__ if case.result else "Pass" for case in suite}
    results = list(found.values())
    assert (suite.tests, suite.failures, suite.skipped) == (
        len(found),
        *map(results.count, ["Failure", "Skipped"]),
    )
    return found


def test_junit_fails_exactly_when_nothing_ships(cli, store):
    def report():
        assert cli("report", "--out", "junit.xml").status == 0
        return cases("junit.xml")

    names = ["the update ships", "drift from the current model", "new gains", "old is kept"]
    assert dict.fromkeys(names, "Pass").items() <= report().items()
    store.propose(head(drift=50))
    assert [report()[name] for name in (*names[:2], "tasks")] == ["Failure", "Failure", "Skipped"]
    store.override(reason="an outage")
    assert "Failure" not in report().values()
    store.rollback()
    store.propose(head(skill=1.1))
    assert report()["the update ships"] == "Skipped"
    store.admit(world.evidence(staged={"old": 1, "new": 0.2}, v0={"old": 1}, v1={"new": 1}))
    assert [report()[name] for name in (*names[:2], "new is kept")] == ["Failure", "Pass", "Failure"]
    assert cli("report", "--junit").out == Path("junit.xml").read_text(encoding="utf-8")
    assert cli("report", "--markdown", "--out", "junit.xml").status == 2


def test_a_comparison_reports_in_every_format_and_names_stay_text(cli):
    tasks = [*HOSTILE, "]]>\ufffe&"]
    world.scores(batch=1, **dict.fromkeys(tasks, 0.5)).write_parquet("old.parquet")
    world.scores(batch=1, **dict.fromkeys(tasks, 0.5) | {tasks[0]: 0.46}).write_parquet("new.parquet")
    reports = [word for suffix in ("xml", "md", "html") for word in ("--report", f"r.{suffix}")]

    assert cli("compare", "old.parquet", "new.parquet", *reports).status == 4
    found = cases("r.xml")
    assert (found["the update ships"], found[f"{tasks[0]} is kept"]) == ("Failure", "Failure")
    assert found[r"]]>\ufffe& is kept"] == "Pass"
    assert "DEFER: The evidence does not decide" in Path("r.md").read_text(encoding="utf-8")
    page = Path("r.html").read_text(encoding="utf-8")
    assert ("against baseline" in page, "<script" in page) == (True, False)


def test_actionlint_passes_the_workflows_and_would_catch_a_mistake():
    path = os.pathsep.join([str(ROOT / ".venv/actionlint/bin"), os.environ["PATH"]])
    if not (actionlint := shutil.which("actionlint", path=path)):
        pytest.skip("actionlint is not installed, and `make test` could not install it")
    Path("bad.yml").write_text((WORKFLOWS / "weekly.yml").read_text().replace("github.actor", "github.acter"))
    for files, status in ((sorted(WORKFLOWS.iterdir()), 0), (["bad.yml"], 1)):
        run = subprocess.run([actionlint, *files], capture_output=True, env=os.environ | {"PATH": path})
        assert run.returncode == status, run.stdout


def run_step(workflow, name, **secrets):
    """Run a step's script as GitHub does. Returns its status, and what it added to the summary."""
    (job,) = yaml.safe_load((WORKFLOWS / workflow).read_text())["jobs"].values()
    (step,) = [step for step in job["steps"] if step.get("name") == name]
    (summary := Path("summary")).write_text("")
    environment = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "GITHUB_STEP_SUMMARY": str(summary),
        **{name: secrets[name] for name in step.get("env", ()) if name in secrets},
    }
    run = subprocess.run(["bash", "-e", "-c", step["run"]], env=environment, stdout=subprocess.DEVNULL)
    return run.returncode, summary.read_text(encoding="utf-8")


@needs_shell
def test_a_pull_request_that_fits_only_in_part_fails_with_its_summary():
    for side, model in {"current": head(), "candidate": head(drift=0.4)}.items():
        Path(side, "model").mkdir(parents=True)
        world.saved(model, f"{side}/model/model.npz")
    world.anchors().write_csv("current/anchors.csv")
    assert run_step("pull-request.yml", "Gate")[0] == 3
    status, summary = run_step("pull-request.yml", "Report")
    assert (status, "## REJECT" in summary, cases("reports/junit.xml")["the update ships"]) == (
        0,
        True,
        "Failure",
    )


@needs_shell
def test_a_week_ships_and_an_error_never_shows_last_weeks_accept(tmp_path, monkeypatch):
    secrets = {
        "CABA_DATABASE": f"sqlite:///{tmp_path}/shared.sqlite",
        "CABA_ARTIFACTS": str(tmp_path / "shared"),
        "CABA_SIGNING_KEY": new_key_pair()[0].decode(),
    }
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    store = caba.Store.init(head())
    store.add_anchors(world.anchors(), group="first")
    store.add_task("old")
    shutil.rmtree(".caba")
    Path("candidate").mkdir()
    world.saved(head(skill=1), "candidate/model.npz")
    world.examples(300, seed=3).write_csv("examples.csv")

    assert run_step("weekly.yml", "Fetch the serving model", **secrets)[0] == 0
    status, summary = run_step("weekly.yml", "Decide", **secrets)
    assert (status, "## ACCEPT: v1 ships" in summary, "first/" in summary) == (0, True, False)
    assert caba.verify("serving").verdict == "accept"
    assert set(cases("reports/junit.xml").values()) == {"Pass"}
    assert run_step("weekly.yml", "Decide", **secrets) == (2, "")
