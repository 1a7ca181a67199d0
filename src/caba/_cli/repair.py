"""`caba repair`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caba._cli.output import console, json_option, print_json, printable, progress_bar, table
from caba._cli.repair_options import repair_options
from caba._cli.retention_options import all_of, setting_options

if TYPE_CHECKING:
    from caba._workflow.repair import RepairResult

_FOR_LANGUAGE_MODELS = {"max_rank", "device", "tokenizer", "chat_template", "max_new_tokens"}


@click.command("repair")
@click.argument("current")
@click.argument("candidate")
@repair_options(required=True)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new folder for the model and repair.json.",
)
@click.option("--budget", default=0.05, help="The most KL, in nats, at any scored position.")
@all_of(*setting_options(gating=True, among=_FOR_LANGUAGE_MODELS))
@json_option
def command(as_json: bool, **arguments: Any) -> None:
    """Train a candidate that keeps its new skill and drifts less.

    For linear heads, LoRA adapters and checkpoints of causal language models. Never give it anchors.
    The result is no verdict: gate it next. If it is interrupted, the same command goes on.
    """
    with progress_bar() as progress:
        from caba._workflow.repair import repair

        result = repair(**arguments, progress=progress)
    if as_json:
        print_json(result.record | {"model": str(arguments["out"])})
        return
    _show(result)
    out = printable(arguments["out"])
    console().print(
        f"\nWrote the repaired model to {out} ({result.seconds:.3g} s). Gate it next, on the anchors."
    )


def _show(result: "RepairResult") -> None:
    """Print the outcome, and the held-out figures before and after."""
    console().print(printable(result.reason), soft_wrap=not console().is_terminal)
    models = ("Current", "Candidate", "Repaired")
    figures = table("Held out", *models, numeric=models)
    skills, drifts = (result.untouched, result.before, result.after), (result.before, result.after)
    figures.add_row("Worst KL", "0", *(f"{each.worst_kl:.3g}" for each in drifts))
    figures.add_row("Mean KL", "0", *(f"{each.mean_kl:.3g}" for each in drifts))
    over = f"Over budget, of {result.held_out['rehearsal']:,} old inputs"
    figures.add_row(over, "0%", *(f"{each.over_budget:.1%}" for each in drifts))
    figures.add_row("Agreement with the candidate", *(f"{each.agreement:.1%}" for each in skills))
    if result.after.accuracy is not None:
        right = f"Accuracy, of {result.held_out['task']:,} task inputs"
        figures.add_row(right, *(f"{each.accuracy:.1%}" for each in skills))
    console().print()
    console().print(figures)
