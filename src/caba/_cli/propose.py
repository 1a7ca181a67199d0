"""`caba propose`."""

from typing import Any

import click

from caba._cli.output import progress_bar
from caba._cli.repair_options import repair_options
from caba._cli.retention_options import candidate_argument
from caba._cli.store_options import device_option, open_store, reason_option, trust_option, writing
from caba._cli.store_view import finish
from caba._cli.utility_options import by_task


@click.command("propose")
@candidate_argument
@click.option(
    "--utility", metavar="FILE", help="Labelled examples: caba scores the models, and turns both keys."
)
@click.option("--new-task", metavar="NAME", help="The task that must gain. With none, this is maintenance.")
@click.option(
    "--items",
    metavar="[TASK=]N",
    multiple=True,
    callback=by_task(int, "200"),
    help="How many items you will evaluate.  [default: from caba.toml]",
)
@click.option(
    "--intends",
    metavar="TAG",
    multiple=True,
    help="Exempt the anchors with this tag: they are meant to change.",
)
@reason_option(required=False)
@click.option("--trace", is_flag=True, help="Measure every step in full. Slower; the same answer.")
@click.option("--blind", is_flag=True, help="Name no anchor, so that the output can go to whoever trains.")
@click.option("--distil", metavar="FILE", help="Inputs on which to distil a mixture of too many models.")
@click.option("--repair", is_flag=True, help="Repair the candidate first, on --task and --rehearsal.")
@repair_options(required=False)
@device_option
@trust_option
@writing
def command(root: str | None, key: str | None, as_json: bool, **arguments: Any) -> None:
    """Gate a candidate, and stage the step that fits.

    The request for evidence is printed, and written to .caba/request.json. With --utility, or in a
    retention-only store, the update is decided in one go. Exits 0 if staged or accepted, 3 on a
    rejection and 4 on a defer.
    """
    with progress_bar() as progress:
        outcome = open_store(root, key).propose(**arguments, progress=progress)
    finish(outcome, as_json=as_json)
