import click
import numpy as np
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from studies._study import Table, estimate, seeds_option, study, with_interval


def test_a_table_is_markdown_with_figures_to_the_right():
    text = str(Table("Title", ["Name", "Figure"], [["a", 10], ["b", None]]))
    assert '<td style="text-align:right">10</td>' in MarkdownIt("js-default").render(text)
    assert len({len(line) for line in text.splitlines()[2:]}) == 1


def test_an_interval_is_about_two_standard_errors_wide_each_way():
    values = np.random.default_rng(0).normal(size=400)
    low, high = estimate(values)["interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * values.std() / 20, rel=0.1)
    assert with_interval(estimate([1.0])) == "1.0"
    assert with_interval({"value": None, "interval": None}) == "undefined"


@pytest.fixture
def counting():
    @study("counting", tables=lambda r: [Table("Seeds", ["Last"], [[r["last"]]])], draw=lambda *_: None)
    @seeds_option(2, first=100)
    def main(seeds):
        click.echo("ran", err=True)
        return {"last": seeds[-1]}

    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)))


def test_a_figure_that_cannot_be_written_does_not_cost_the_result(counting, tmp_path):
    (tmp_path / "file").touch()
    outcome = counting("--seeds", 3, "--figure", tmp_path / "file" / "figure.svg")
    assert outcome.exit_code == 2
    assert "| 102 " in outcome.stdout
    assert "cannot be written" in outcome.stderr


@pytest.mark.parametrize("arguments", [("--figure", "figure.txt"), ("--seeds", 0)])
def test_a_bad_option_is_refused_before_the_work(counting, arguments):
    outcome = counting(*arguments)
    assert outcome.exit_code == 2
    assert "ran" not in outcome.stderr.splitlines()
