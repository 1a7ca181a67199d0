"""`caba plan`."""

from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import console, json_option, print_json, printable, table
from caba._cli.utility_options import utility_options

if TYPE_CHECKING:
    from caba._admission.planning import Plan


@click.command(short_help="How many episodes would decide, and can a budget decide anything?")
@click.option("--protected", metavar="N", type=int, help="How many tasks are protected.  [default: 1]")
@click.option(
    "--disagreement",
    metavar="X",
    type=float,
    help="The share of pairs that differ by chance.  [default: 0.05]",
)
@click.option("--gain", metavar="X", type=float, help="The true gain on the new task, if there is one.")
@click.option("--pilot", metavar="BASELINE CANDIDATE", nargs=2, help="Take the tasks and rates from results.")
@click.option("--power", metavar="X", default=0.8, help="The chance of acceptance to plan for.")
@click.option("--budget", metavar="N", type=int, help="The episodes available. A pair costs two.")
@utility_options
@json_option
def command(as_json: bool, **settings: Any) -> None:
    """Say how many episodes each rule needs, and what a budget can decide.

    State the rates that you expect, or give a pilot's results. Options that describe results need a pilot.
    """
    from caba._workflow.plan import plan

    result = plan(**settings)
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result)


def _show(plan: "Plan") -> None:
    def number(value: int | None) -> str:
        return "-" if value is None else f"{value:,}"

    at_budget = [] if plan.budget is None else ["Chance at budget"]
    numeric = ("Pairs each", "Episodes", "Mean spent", "With no noise", *at_budget)
    rows = table("Rule", *numeric, numeric=numeric)
    for cost in plan.rules.values():
        rows.add_row(
            "betting (live)" if cost.rule == "betting" else cost.rule,
            *map(number, (cost.pairs, cost.episodes, cost.mean_episodes, cost.least_episodes)),
            *([] if cost.power_at_budget is None else [f"{cost.power_at_budget:.0%}"]),
        )
    out = console()
    out.print(printable(plan.reason), end="\n\n")
    out.print(rows)
    out.print()
    if plan.floor is not None:
        out.print(f"No rule with this error rate and power can average under {plan.floor:,} episodes.")
    for note in plan.notes:
        out.print(printable(note), style="dim")
