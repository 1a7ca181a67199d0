"""The options that `compare` and `plan` share. Each is named after its Python argument."""

from collections.abc import Callable

import click

from caba._cli.retention_options import all_of


def score_range(text: str) -> tuple[float, float]:
    """Parse LOW:HIGH."""
    low, high = text.split(":")
    return float(low), float(high)


def by_task(parse: Callable[[str], object], example: str) -> Callable[..., dict[str, object] | None]:
    """A callback that collects [TASK=]VALUE options."""

    def collect(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, object] | None:
        values: dict[str, object] = {}
        for text in given:
            task, _equals, value = text.rpartition("=")
            if (task or "*") in values:
                raise click.BadParameter(f"given twice for {task or 'every task'}. Give it once.")
            try:
                values[task or "*"] = parse(value)
            except ValueError:
                raise click.BadParameter(f"{text!r} is not like {example} or TASK={example}.") from None
        return values or None

    return collect


_OPTIONS = [
    click.option(
        "--new-task", metavar="NAME", help="The task that must gain. Every other task is protected."
    ),
    click.option(
        "--margin",
        metavar="[TASK=]X",
        multiple=True,
        callback=by_task(float, "0.05"),
        help="The loss allowed on a protected task, in its units.  [default: 0.05 for scores from 0 to 1]",
    ),
    click.option("--min-gain", metavar="X", default=0.0, help="The gain that the new task must show."),
    click.option("--attempt", metavar="N", default=1, help="Which try this is. Later ones are stricter."),
    click.option("--delta", metavar="X", default=0.05, help="The error rate over all attempts."),
    click.option(
        "--range",
        "score_range",
        metavar="[TASK=]LOW:HIGH",
        multiple=True,
        callback=by_task(score_range, "0:100"),
        help="The scores that are possible.  [default: 0:1]",
    ),
    click.option(
        "--clip",
        metavar="[TASK=]X",
        multiple=True,
        callback=by_task(float, "50"),
        help="Cap each paired difference, and judge that quantity instead.",
    ),
    click.option(
        "--lower-is-better", metavar="TASK", multiple=True, help="A task scored by error; '*' for all."
    ),
    click.option("--task", "tasks", metavar="NAME", multiple=True, help="Judge only the tasks named."),
    click.option("--metric", metavar="NAME", multiple=True, help="Judge only the metrics or columns named."),
    click.option("--cluster", metavar="FIELD", help="Count items that share this field as one pair."),
    click.option(
        "--slice", "slice_by", metavar="FIELD", help="Also protect each value of this field by itself."
    ),
    click.option(
        "--references",
        metavar="RESULTS",
        help="Compare the tasks in these results with them, not the baseline.",
    ),
]
utility_options = all_of(*_OPTIONS)
"""The options that set the contract and choose what to read."""
