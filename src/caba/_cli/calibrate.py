"""`caba calibrate`."""

from typing import Any

import click

from caba._cli.output import console, json_option, print_json, printable, progress_bar, table
from caba._cli.retention_options import MODELS_HELP, all_of, candidate_argument, setting_options


@click.command("calibrate", epilog=MODELS_HELP)
@click.argument("current")
@candidate_argument
@click.option(
    "--development", required=True, metavar="FILE", help="Old inputs in the form of anchors. Not the anchors."
)
@click.option("--task", metavar="FILE", help="Inputs of the new task, with labels if you have them.")
@click.option("--grid", type=float, help="The spacing of the steps.  [default: eight, closer near 0]")
@all_of(*setting_options(gating=True))
@json_option
def command(as_json: bool, **arguments: Any) -> None:
    """Show drift and task gain along the path, to choose a budget.

    It spends no anchors, and gives no verdict.
    """
    with progress_bar() as progress:
        from caba._workflow.calibrate import calibrate

        result = calibrate(**arguments, progress=progress)
    if as_json:
        print_json(vars(result))
        return
    shares = {"Flipped": "flipped", "Agreement with the candidate": "agreement", "Task accuracy": "accuracy"}
    shares = {title: name for title, name in shares.items() if getattr(result.steps[0], name) is not None}
    figures = table("Step", "Worst KL", "Mean KL", *shares, numeric=("Worst KL", "Mean KL", *shares))
    for change in (*result.steps, *result.yardsticks):
        values = (getattr(change, name) for name in shares.values())
        figures.add_row(
            printable(change.name),
            f"{change.worst_kl:.3g}",
            f"{change.mean_kl:.3g}",
            *("" if value is None else f"{value:.1%}" for value in values),
            end_section=change is result.steps[-1],
        )
    console().print(figures)
    console().print(
        f"\nA row's worst KL is the least budget that passes it on these {result.inputs:,} inputs; more "
        "inputs would find a worse one. If the gain comes only at a drift that you cannot accept, "
        "try caba repair."
    )
