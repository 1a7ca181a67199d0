import json

import pytest
from click.testing import CliRunner

import caba
from caba._admission.rules import FILE_RULES
from caba._cli import main
from tests.utility.scores import rows, tasks, write_csv


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def files(tmp_path):
    def write(results):
        return [
            write_csv(tmp_path / f"{name}.csv", rows(side)) for name, side in zip("bc", results, strict=True)
        ]

    return write


@pytest.mark.parametrize(
    ("old", "verdict", "status"),
    [((1, 298, 1), "accept", 0), ((0, 50, 50), "reject", 3), ((0, 9, 0), "defer", 4)],
)
def test_verdicts_and_exit_status(files, old, verdict, status):
    paths = files(tasks(old=old, new=(30, 69, 1)))
    text, as_json = (invoke("compare", *paths, "--new-task", "new", *flag) for flag in ([], ["--json"]))
    assert (text.exit_code, as_json.exit_code) == (status, status)
    assert text.stdout.startswith(verdict.upper())
    assert "new: lost q99; won q0" in text.stdout
    assert "in this one comparison" in " ".join(text.stdout.split())
    assert json.loads(as_json.stdout) == caba.compare(*paths, new_task="new").to_dict()


@pytest.mark.parametrize("rule", FILE_RULES)
def test_options_reach_the_verdict(files, rule):
    paths = files(({"a": [1, 0], "cost=x": [-50, 0]}, {"a": [1, 1], "cost=x": [0, 0]}))
    options = (
        "--range cost=x=-50:0 --margin 0.1 --margin cost=x=5 --lower-is-better cost=x --attempt 3 --json"
    )
    printed = json.loads(invoke("compare", *paths, "--rule", rule, *options.split()).stdout)
    assert (printed["rule"], printed["attempt"]) == (rule, 3)
    assert [(task["threshold"], task["difference"]) for task in printed["tasks"]] == [(-0.1, 0.5), (-5, -25)]


def test_every_fault_is_reported_with_counts_and_examples(tmp_path):
    baseline = write_csv(tmp_path / "b.csv", rows({"a": [1] * 10}))
    faulty = rows({"a": [1, "", 7, 1, 1]})
    result = invoke("compare", baseline, write_csv(tmp_path / "c.csv", [*faulty, faulty[0]]))
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.replace(f"{tmp_path}/", "").count("c.csv") == 4
    for part in (
        "1 item duplicated",
        "'q0' (line 7)",
        "1 item unscored",
        "'q1' (line 3)",
        "'q2' = 7 (line 4)",
    ):
        assert part in result.stderr
    assert "5 items of" in result.stderr
    assert "a 'q7' (line 9) and 2 more" in result.stderr


@pytest.mark.parametrize(
    "options",
    ["--new-task b", "--margin x", "--margin 0.1 --margin 0.2", "--range 5", "--rule betting", "--delta 5"],
)
def test_bad_usage_exits_2(files, options):
    result = invoke("compare", *files(tasks(a=(1, 1, 1))), *options.split(), "--json")
    assert (result.exit_code, list(json.loads(result.stdout))) == (2, ["error"])


@pytest.mark.parametrize(
    ("name", "content"), [("x.json", "{"), ("x.json", "{}"), ("x.json", "[]"), ("x.eval", ""), ("x", None)]
)
def test_files_that_are_not_results_exit_2(tmp_path, name, content):
    path = tmp_path / name
    path.mkdir() if content is None else path.write_text(content)
    for given in (path, tmp_path / "absent.csv", f"{path}::0"):
        result = invoke("compare", given, given)
        assert (result.exit_code, str(tmp_path) in result.stderr) == (2, True)


def test_names_stay_text(files):
    name = "[red]\x1b[2J:smile:"
    paths = files(({name: [0, 1]}, {name: [1, 0]}))
    for command in (["compare", *paths], ["plan", "--margin", 0, "--pilot", *paths]):
        assert "[red]\\x1b[2J:smile:" in invoke(*command).stdout


def test_a_long_list_shows_the_worst(files):
    paths = files(tasks(**{f"t{n:02}": (0, 80, 40 * (n == 49)) for n in range(50)}))
    short, whole = (invoke("compare", *paths, *flag).stdout for flag in ([], ["--all"]))
    assert "and 20 more, of which 20 pass" in short
    assert ("t49 " in short, "t48 " in short, "t48 " in whole) == (True, False, True)


def test_a_pool_names_its_files(files):
    baseline, candidate = files(tasks(a=(0, 100, 100)))
    assert f"Candidate 1, {candidate}: reject" in invoke("compare", baseline, candidate, baseline).stdout


def test_plan(files):
    options = ["plan", "--protected", 2, "--gain", 0.2, "--min-gain", 0.05, "--budget", 2000]
    assert "1,578 episodes" in " ".join(invoke(*options).stdout.split())
    expected = caba.plan(protected=2, gain=0.2, min_gain=0.05, budget=2000).to_dict()
    assert json.loads(invoke(*options, "--json").stdout) == expected
    piloted = invoke("plan", "--pilot", *files(tasks(a=(0, 10, 0))), "--json")
    assert json.loads(piloted.stdout)["rules"]["gaffke"]["pairs"] == 71
